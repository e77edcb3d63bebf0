"""How seamkit recognises MongoDB in a project, and what `seamkit init` proposes for it."""

import re
import shutil
from typing import TYPE_CHECKING

from seamkit.spi.traits import URL_ENDING, Traits

if TYPE_CHECKING:
    from seamkit.spi.draft import Draft

_MONGO = r"MONGO(_?DB)?"

TRAITS = Traits(
    drivers=("pymongo", "motor", "mongoengine", "flask_pymongo"),
    connects=r"(Async)?MongoClient|(AsyncIO)?MotorClient|PyMongo|register_connection",
    stand_ins=("mongomock", "mongomock_motor"),
    interceptors=("mongomock", "mongomock_motor"),
    requirements=r"(flask-)?(pymongo|mongoengine)|motor|beanie|bunnet|odmantic|umongo|pytest-mongo"
    r"|django-mongodb-backend|\[mongo(db)?\]",
    images=r"mongo(db)?(-(community|enterprise)-server|-atlas-local|-github-action)?",
    schemes={"mongodb": 27017},
    socket_files=("/tmp/mongodb-{port}.sock",),
    variables={
        rf"{_MONGO}(_\w+)?_({URL_ENDING}|CONNECTION_STRING)": "{url}",
        rf"{_MONGO}(_\w+)?_(DB|DATABASE|DBNAME|DB_NAME|DATABASE_NAME)|MONGO_?DB_NAME": "{database}",
    },
    usual_exports={"MONGODB_URL": "{url}"},
    dedicated_variables={
        rf"{_MONGO}(_\w+)?_(HOST|HOSTNAME|SERVER)": "{host}",
        rf"{_MONGO}(_\w+)?_PORT": "{port}",
        rf"{_MONGO}(_\w+)?_USER(NAME)?": "{user}",
        rf"{_MONGO}(_\w+)?_PASS(WORD)?": "{password}",
    },
    image_login={
        "MONGO_INITDB_DATABASE": "database",
        "MONGO_INITDB_ROOT_USERNAME": "user",
        "MONGO_INITDB_ROOT_PASSWORD": "password",
    },
    default_login={"password": ""},
    proposer="seamkit.services.mongodb.traits:propose",
)

_REPLICA_SET_NAME = r"""(?i)\breplica_?set["']?\s*[=:]\s*["']([\w-]+)["']|[?&]replicaSet=([\w-]+)"""
_ADDS_A_PATH = r"""(?i)mongo\w*(ur[il]|string)["')\]]*(\}|\s*\+\s*f?["'])/"""


def propose(draft: "Draft") -> list["Draft"]:
    """Keep the URLs, the port, the replica set's name and the init scripts that a suite expects."""
    files = draft.files
    # Only the lease's own URL tells a driver not to look for the replica set's other members. An address
    # that must keep its own form gets the usual port, at which a driver finds the one member.
    by_parts = []
    for name, template in draft.exports.items():
        is_its_own = "{database}" in template or re.search(r"\{port\}/?(\?|$)", template)
        if (
            "://" in template
            and is_its_own
            and not (draft.is_dedicated and files.first(_ADDS_A_PATH, files.python))
        ):
            draft.exports[name] = "{url}"
        elif "://" in template and not is_its_own:  # Another database of the same server.
            options = "authSource=admin&directConnection=true" if "@" in template else "directConnection=true"
            draft.exports[name] = f"{template.partition('?')[0]}?{options}"
        elif "{port}" in template:
            by_parts.append(name)
    if not draft.is_dedicated:
        return [draft]
    if by_parts and "local_port" not in draft.table:
        draft.set("local_port", draft.ports[0], draft.sources[by_parts[0]])
    stated = [
        (value.value, value.where) for name in draft.exports for value in draft.values.get(name, ())[:1]
    ]
    names = [
        (found[1], where) for text, where in stated if (found := re.search(r"replicaSet=([\w-]+)", text))
    ]
    names += [
        (match[1] or match[2], where)
        for match, where in files.search(_REPLICA_SET_NAME, files.test_code + files.python)
    ]
    if names:
        draft.set("replica_set", *names[0])
    for server in draft.servers:
        scripts = [path.as_posix() for path in server.init_scripts]
        steps = [{"command": ["mongosh", "{url}", path]} for path in scripts if path.endswith(".js")]
        if len(steps) < len(scripts) or (steps and not shutil.which("mongosh")):
            draft.note(
                f"Left out {', '.join(scripts)}: only .js files can be a `seed`, and they need mongosh."
            )
        elif steps:
            draft.set("seed", steps, server.where)
    return [draft]
