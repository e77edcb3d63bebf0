"""Proposes a SQL server's `migrations`: what the job does to the server before the tests.

A program is proposed only where it is seen to take its address from an exported variable. Otherwise it could
migrate a development database.
"""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seamkit.adoption.clues import UNKNOWN, Command, Login
from seamkit.adoption.draft import ServiceDraft
from seamkit.adoption.project_files import ProjectFiles, is_for_tests
from seamkit.adoption.propose_login import SYSTEM_DATABASES
from seamkit.sql.layouts import read_scripts
from seamkit.sql.steps import ScriptError

Step = str | dict[str, Any]
#: Steps, each with its place. None stands for a step that was left out with a note.
Steps = Iterator[tuple[Step | None, str]]

_SQL_FOLDER = re.compile(r"migrations?|migrate|schema|sql|ddl|initdb(\.d)?|docker-entrypoint-initdb\.d")
_SQL_FILES = ("schema.sql", "structure.sql", "init.sql")
_RUNS_ALEMBIC = r"alembic\b.*\bupgrade|flask\b.*\bdb upgrade"
_RUNS_MIGRATOR = (
    r"(aerich|yoyo|piccolo|pw_migrate|dbmate|prisma|goose|sqitch|flyway|atlas|migrate) "
    r".*\b(up|upgrade|apply|forwards|migrate|deploy|push)\b"
)
#: A program of the project's own that makes tables, or fills them.
_PREPARES = r"(python\S*|flask) .*(migrat|schema|seed|init\w*[_-]?(db|data)|create[_-]?(db|tables|all))"
_BUILDS_SCHEMA = r"create_all|create_tables|generate_schemas|\bupgrade\(|alembic|apply_(migrations|schema)"
_ADDS_A_SUFFIX = r"""(?i:ur[il]|dsn|db|database)\w*["'\])]*(?:\}|\s*\+=?\s*["'])(_test(?:s|ing)?)["']"""
#: What a shell script can use only inside the server's container.
_NEEDS_THE_CONTAINER = r"(?m)^[^#\n]*(\s/(?!dev/|bin/|usr/bin/)\w|PGDATA|docker_\w+|apt-get|apk |pg_ctl)"
# Alembic's own env.py takes the URL from alembic.ini, where it names someone's development database.
_ALEMBIC_WITH_OUR_URL = """\
import os
from alembic import command, config
settings = config.Config({files})
settings.set_main_option('sqlalchemy.url', os.environ[{variable!r}].replace('%', '%%'))
command.upgrade(settings, 'head')
"""


def propose_migrations(draft: ServiceDraft, others: list[Login]) -> None:
    """Set `migrations`. `others` are the databases and users that the server has besides the lease's."""
    scripts = list(_init_scripts(draft))
    # Django makes its own schema, and of two servers the project's migrations are taken for the first one's.
    has_schema = "django" not in draft.table and "migrations" not in draft.taken
    earlier = scripts + ((list(_from_ci(draft, others)) or list(_from_files(draft))) if has_schema else [])
    steps = [pair for pair in (*_further_logins(draft, others, earlier), *earlier) if pair[0]]
    if steps:
        places = dict.fromkeys(where for _, where in steps)
        draft.set("migrations", [step for step, _ in steps], ", ".join(places))


def sql_source(files: ProjectFiles) -> Path | None:
    """Return the folder or file that most likely holds the schema."""
    scripts = [path for path in files.paths if path.suffix.lower() == ".sql"]
    folders = [
        folder for path in scripts for folder in path.parents[:2] if _SQL_FOLDER.fullmatch(folder.name)
    ]
    # A folder named `sql` may hold queries, so it comes last.
    ranked = [folder for folder in folders if folder.name.startswith("migrat")]
    ranked += [path for path in scripts if path.name in _SQL_FILES and path.parent not in folders]
    return next(iter(ranked + folders), None)


def _further_logins(draft: ServiceDraft, others: list[Login], steps: list[tuple[Step | None, str]]) -> Steps:
    """Yield a step for each further database and user, unless one of the `steps` or the tests make it."""
    files, traits, listed = draft.files, draft.traits, str(steps)
    paths = [path for path in files.paths if path.suffix in (".sql", ".sh") and f"'{path}'" in listed]
    scripts = "\n".join(map(files.text, paths))
    # A shell script may put its statements together, from its own words and the variables that it is given.
    shell = " ".join(files.text(path) + listed for path in paths if path.suffix == ".sh")
    tests_make_them = files.first(r"(?i)create[ _]?(database|db)", files.test_code)
    own = draft.table.get("database") or draft.table.get("user", "")
    names = {login.database: login.where for login in others if login.database}
    if "django" in draft.table and re.search(rf"\b{re.escape(own.removeprefix('test_'))}\b", scripts):
        names[own.removeprefix("test_")] = draft.servers[0].where  # The script knows it by that name.
    elif tests_make_them:
        names = {
            name: where for name, where in names.items() if where in (step.where for step in draft.setup)
        }
    elif own and "django" not in draft.table:
        helpers = [path for path in files.test_code if not path.name.startswith("test_")]
        names |= {own + match[1]: where for match, where in files.search(_ADDS_A_SUFFIX, helpers)}
    wanted = [
        ("database", traits.create_database, name, "", where) for name, where in names.items() if name != own
    ]
    wanted += [
        ("(user|role)", traits.create_user, one.user, one.password, one.where) for one in others if one.user
    ]
    for kind, template, name, password, where in wanted:
        built_in = SYSTEM_DATABASES if kind == "database" else ()
        word = rf"\b{re.escape(name)}\b"
        is_made = re.search(rf"(?i)create\s+{kind}\s+(if not exists\s+)?\W?{word}", scripts)
        if not (is_made or re.search(word, shell) or name in (*traits.default_login.values(), *built_in)):
            plain = re.sub('["`]', "", template) if re.fullmatch(r"[a-z][a-z0-9_]*", name) else template
            yield {"sql": plain.format(name=name, password=password.strip(UNKNOWN).replace("'", "''"))}, where


def _init_scripts(draft: ServiceDraft) -> Steps:
    """Yield a step for each script that the container runs at its first start."""
    for server, path in [(one, path) for one in draft.servers for path in one.init_scripts]:
        text = draft.files.text(path)
        if "django" in draft.table and re.search(r"(?i)create\s+table", text):
            continue  # Those tables are not in the database that Django makes for its tests.
        has_clients = all(map(shutil.which, re.findall(r"\b(psql|createdb|createuser|mysql)\s", text)))
        if path.suffix == ".sql":
            yield _sql_step(draft, path), server.where
        elif path.suffix == ".sh" and has_clients and not re.search(_NEEDS_THE_CONTAINER, text):
            given = {name: found.value for name, found in server.variables.items() if not found.private}
            given |= {name: f"{{{key}}}" for name, key in draft.traits.image_login.items()}
            used = [
                f"{name}={value}" for name, value in given.items() if name in text and UNKNOWN not in value
            ]
            yield _program(Path(), "env", *used, "bash", path.as_posix()), server.where
        elif re.search(r"\.(sh|sql\.\w+)$", path.name):
            draft.note(f"{path} needs the container, or a program that is not here. Add it to `migrations`.")


def _from_ci(draft: ServiceDraft, others: list[Login]) -> Steps:
    """Yield steps for the SQL files and migration programs that CI runs before the tests."""
    files = draft.files
    for command in draft.setup:
        paths = (files.relative(command.folder / re.sub("^<|^--file=", "", word)) for word in command.words)
        script = next((path for path in paths if path.suffix == ".sql" and files.text(path)), None)
        is_program = (
            re.match(f"{_RUNS_MIGRATOR}|{_PREPARES}", command.text) and "--check" not in command.words
        )
        if script and not any(login.database in command.words for login in others if login.database):
            yield _sql_step(draft, script), command.where
        elif re.search(_RUNS_ALEMBIC, command.text) and (settings := _alembic_settings(files)):
            yield _alembic(draft, settings, command), command.where
        elif is_program and _can_be_repeated(command) and _reads_the_lease(draft):
            yield _as_in_ci(draft, command), command.where
        elif script or is_program:
            draft.note(f"{command.where} prepares a database in a way of its own. Add that to `migrations`.")


def _can_be_repeated(command: Command) -> bool:
    return ".." not in command.folder.parts and not re.search(r"\0|://|^docker", command.text)


def _as_in_ci(draft: ServiceDraft, command: Command) -> Step:
    """Return the step for a command of CI's, with the variables that it has and the tests have not."""
    own = (found for found in command.variables if found not in draft.facts.job.variables.values())
    given = [f"{one.name}={one.value}" for one in own if not (one.private or one.name in draft.exports)]
    given = [pair for pair in given if not re.search(r"\0|://", pair)]
    return _program(command.folder, *(["env", *given] if given else []), *command.words)


def _program(folder: Path, *words: str) -> Step:
    change = ["sh", "-c", 'cd "$0" && exec "$@"', folder.as_posix()] if folder != Path() else []
    return {"command": [*change, *words]}


def _reads_the_lease(draft: ServiceDraft) -> bool:
    """Whether the application's code takes the server's address from an exported variable."""
    addresses = {name for name, template in draft.exports.items() if re.search("{(url|port)}", template)}
    is_in_code = any(
        not is_for_tests(fixed.path) for fixed in draft.written_addresses if fixed.address.scheme
    )
    is_read = addresses & {*draft.reads, *draft.facts.job.variables}
    return bool(is_read) and not (is_in_code and "local_port" in draft.table)


def _from_files(draft: ServiceDraft) -> Steps:
    """Yield a step for Alembic, `manage.py` or a folder of SQL, unless the tests make their own tables."""
    facts, files = draft.facts, draft.files
    in_ci = facts.has_suite and facts.job.test and draft.servers
    if facts.has_suite and (where := files.first(_BUILDS_SCHEMA, files.test_code)):
        draft.note(f"The tests make their own tables ({where}), so {draft.key} has no migrations.")
        return
    setup = " ".join(command.text for command in draft.setup)
    if in_ci and facts.job.runs_tests_itself and not re.search(r"(?i)migrat|alembic|schema|[_ -]db\b", setup):
        return  # The tests pass in CI on an empty database.
    scripts = [path for server in draft.servers for path in server.init_scripts]
    if source := _alembic_settings(files):
        yield _alembic(draft, source, None), str(source)
    elif (source := files.named("manage.py")) and not facts.has_suite:
        if any(
            read.path in facts.django_settings for name in draft.exports for read in draft.reads.get(name, ())
        ):
            yield _program(Path(), source.as_posix(), "migrate", "--no-input"), str(source)
        else:
            draft.note("Once Django's settings read an export, add `manage.py migrate` as migrations.")
    elif source := sql_source(files):
        in_tests = facts.has_suite and files.first(
            rf"""["'/]{re.escape(source.name)}["'/]""", files.test_code
        )
        if not (in_ci or in_tests or any(path.is_relative_to(source) for path in scripts)):
            yield _sql_step(draft, source), str(source)
    elif not (scripts or in_ci):
        draft.note("Found no migrations, so each test's database is empty.")


def _sql_step(draft: ServiceDraft, source: Path) -> Step | None:
    root = draft.files.root
    try:
        read_scripts(root / source, root)
    except ScriptError as error:
        draft.note(f"{source} is not among the migrations. {error.where}: {error.message} {error.remedy}")
        return None
    return source.as_posix()


def _alembic_settings(files: ProjectFiles) -> Path | None:
    in_toml = "alembic" in files.pyproject.get("tool", {})
    return files.named("alembic.ini") or (Path("pyproject.toml") if in_toml else None)


def _alembic(draft: ServiceDraft, settings: Path, in_ci: Command | None) -> Step | None:
    """Return the step that runs Alembic on the lease, or leave a note that says why there is none."""
    files = draft.files
    location = re.search(r"(?m)^script_location\s*=\s*(\S+)", files.text(settings))
    folder = (
        settings.parent if location and settings.parent / location[1] / "env.py" in files.paths else Path()
    )
    ini = settings.relative_to(folder).as_posix()
    env = next(
        (path for path in files.python if path.name == "env.py" and "alembic" in files.text(path)), None
    )
    script = re.sub(r"(?m)^\s*#.*", "", files.text(env)) if env else ""
    takes_ini_url = re.search(r"engine_from_config|sqlalchemy\.url", script)
    sets_own_url = re.search(r"set_main_option|set_section_option|create_\w*engine|url['\"]\]\s*=", script)
    if takes_ini_url and not sets_own_url:
        urls = (
            name for name, template in draft.exports.items() if re.search("{url}|://.*{database}", template)
        )
        given = [repr(ini)] if settings.suffix == ".ini" else []
        given += (
            ["toml_file='pyproject.toml'"] if "[tool.alembic" in files.text(folder / "pyproject.toml") else []
        )
        program = _ALEMBIC_WITH_OUR_URL.format(files=", ".join(given), variable=next(urls, "DATABASE_URL"))
        return _program(folder, "python", "-c", program)
    has_own_address = any(fixed.path == env and fixed.address.scheme for fixed in draft.written_addresses)
    if has_own_address or not _reads_the_lease(draft):
        draft.note("Once Alembic's env.py reads an exported variable, add its command as migrations.")
        return None
    if in_ci and _can_be_repeated(in_ci):
        return _as_in_ci(draft, in_ci)
    if "current_app" in script:
        return _program(Path(), "flask", "db", "upgrade", "--directory", settings.parent.as_posix())
    return _program(folder, "alembic", "-c", ini, "upgrade", "head")
