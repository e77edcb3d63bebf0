"""Works out the `[tool.seamkit]` table that `init` proposes.

`propose` chooses the services with `_choose`, fills in a table for each with `_fill_in`, copies the job's
other variables, and names what it left out. Every value is recorded with the place where it was found.
"""

import json
import pkgutil
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal, get_args, get_origin

from seamkit.adoption import propose_exports as exports
from seamkit.adoption.clues import UNKNOWN, Address
from seamkit.adoption.draft import ServiceDraft
from seamkit.adoption.facts import OTHER_SERVERS, ProjectFacts, leads_to
from seamkit.adoption.project_files import ProjectFiles
from seamkit.adoption.propose_login import propose_login, propose_route
from seamkit.adoption.propose_migrations import propose_migrations, sql_source
from seamkit.adoption.read_config import pytest_settings
from seamkit.adoption.user_files import table_text
from seamkit.config.validation import invalid, suggest
from seamkit.runtime.catalog import known_types, service_class
from seamkit.spi import Traits
from seamkit.spi.draft import StartedServer, Variable

#: Django's settings that leave the engine to a variable.
_OPEN_ENGINE = (
    r"""dj_database_url|\benv\.(db|dj_db_url)|(?i:db_url)|ENGINE["']:(?!\s*["'][\w.]+["']\s*[,}#\n])"""
)
_ORDERING_PLUGINS = r"pytest-(order|ordering|dependency|depends)"
#: An import of Testcontainers, or a fixture of pytest-docker and the plugins like it.
_STARTS_CONTAINERS = (
    r"(?m)^\s*(from|import) (testcontainers|pytest_docker\w*)\b"
    r"|^[^#\n]*\b(docker_services|(function|class|module|session)_scoped_container_getter)\b"
)


@dataclass
class Proposal:
    """The services, the top-level keys, and what to tell the user."""

    drafts: list[ServiceDraft]
    top: dict[str, Any]
    notes: list[str]
    #: Lines for the end of the table, on the servers that have no built-in type.
    comment: list[str]

    @property
    def table(self) -> dict[str, Any]:
        """The table `[tool.seamkit]`."""
        services = {draft.key: _table_of(draft) for draft in self.drafts}
        return {**self.top, "services": services} if services else self.top

    def sources(self) -> Iterator[str]:
        """Yield lines that say where each value was found. They show no password and no export's value."""
        for draft in self.drafts:
            rows = {draft.key: draft.sources.get("", "")}
            for key, value in draft.table.items():
                shown = f" = {value}" if key != "password" and isinstance(value, str | int) else ""
                rows[f"  {key}{shown}"] = draft.sources.get(key, "")
            rows |= {f"  export {name}": draft.sources.get(name, "") for name in draft.exports}
            yield from (f"  {what:<38} {where}".rstrip() for what, where in rows.items())


def _table_of(draft: ServiceDraft) -> dict[str, Any]:
    table = dict(draft.table)
    if isinstance(steps := table.get("migrations"), list) and len(steps) == 1:
        table["migrations"] = steps[0]
    return table | ({"export": dict(sorted(draft.exports.items()))} if draft.exports else {})


def propose(files: ProjectFiles, wanted: Sequence[str] = ()) -> Proposal:
    """Propose services of the types `wanted`, or else those that the tests need."""
    types = {kind: service for kind, service in known_types().items() if service.traits != Traits()}
    kinds = {}
    for kind in wanted:
        if ":" not in kind and kind not in types:
            raise invalid(f"--service cannot be {kind!r}. {suggest(kind, types)}")
        service = service_class(kind, "--service", files.root)
        key = _as_key(service.code) if ":" in kind else kind
        types[key], kinds[key] = service, kind
    facts = ProjectFacts(files, {key: service.traits for key, service in types.items()}, kinds)
    drafts = [ServiceDraft(key, types[key], facts) for key in types if key in kinds or not wanted]
    # SQL servers come first: a variable such as DB_HOST is theirs before it is another's.
    drafts.sort(
        key=lambda one: (one.traits.serves_stubs, not one.traits.assumed_unless, not one.traits.create_user)
    )
    finished: list[ServiceDraft] = []
    for draft in drafts if wanted else _choose(facts, drafts):
        draft.asked_for = draft.key in kinds
        if kinds.get(draft.key, draft.key) != draft.key:
            draft.table["type"] = kinds[draft.key]
        for instance in (draft, *_further_instances(draft)):
            instance.taken = {name for done in finished for name in (done.key, *done.exports, *done.table)}
            finished += _fill_in(instance)
    others = list(exports.other_variables(facts, {name for draft in finished for name in draft.exports}))
    for variable in others if finished else ():
        finished[0].export(variable.name, exports.literal(variable.value), variable.where)
    _order_the_start(finished)
    comment = _name_the_rest(facts)
    top = _top_level(facts, finished) if finished else {}
    if where := files.first(_STARTS_CONTAINERS, files.test_code + files.python):
        top["allow_docker"] = True
        facts.notes.append(f"{where} starts containers of its own, so allow_docker lets tests reach Docker.")
    return Proposal(finished, top, facts.notes, comment)


def _as_key(name: str) -> str:
    return "_".join(re.findall(r"[a-z][a-z0-9]*", name.lower()))[:24].rstrip("_")


def _further_instances(draft: ServiceDraft) -> Iterator[ServiceDraft]:
    """Yield a draft for each further server of the type that a variable leads to, and note the others."""
    servers = [rival for rival in draft.rivals if draft.facts.type_of(rival) == draft.key]
    for number, server in enumerate(servers, 2):
        further = draft.another(f"{draft.key}_{number}", server.where)
        further.servers = [server]
        if draft.service.dedicated_keys and _exports_for(server, draft.facts):
            yield further
        else:
            draft.note(f"Left out the further {draft.key} server of {server.where}: no variable leads to it.")


def _exports_for(server: StartedServer, facts: ProjectFacts) -> dict[str, str]:
    """Return an export for each of the job's variables that holds a server's address, port or host."""
    found = {}
    for name, variable in facts.job.variables.items():
        value = "" if variable.private else exports.literal(variable.value)
        if (address := Address.parse(value)) and leads_to(address, server):
            found[name] = "{host}:{port}".join(value.rsplit(f"{address.host}:{address.port}".strip(":"), 1))
        elif "PORT" in name and leads_to(Address(port=value), server):
            found[name] = "{port}"
        elif "HOST" in name and leads_to(Address(host=value), server):
            found[name] = "{host}"
    return found


def _choose(facts: ProjectFacts, drafts: list[ServiceDraft]) -> list[ServiceDraft]:
    """Keep the types that the job starts. With no job, keep those that the project shows signs of."""
    for draft in drafts:
        draft.sources[""] = "" if draft.traits.serves_stubs else _sign_of_use(draft)
    used = [draft for draft in drafts if draft.sources[""]]
    reasons = {draft: "" if draft.servers else _why_not_needed(draft, used) for draft in used}
    # A server with no client would stop the others' tests. Where all lack one, nothing is installed yet.
    if facts.has_suite and any(_has_a_client(draft) for draft in used if not reasons[draft]):
        for draft in used:
            if not (reasons[draft] or _has_a_client(draft)):
                reasons[draft] = "no client for it is installed"
    for draft in filter(reasons.get, used):
        draft.note(f"Left out {draft.key}, which {draft.sources['']} suggests: {reasons[draft]}.")
    return [draft for draft in drafts if draft.traits.serves_stubs or reasons.get(draft) == ""]


def _has_a_client(draft: ServiceDraft) -> bool:
    own = [name for name in draft.traits.drivers if "." not in name and not name.startswith("sql")]
    is_wanted = draft.facts.job.test or draft.files.requires(draft.traits.requirements)
    return all(map(find_spec, draft.service.requires)) or bool(is_wanted and any(map(find_spec, own)))


def _sign_of_use(draft: ServiceDraft) -> str:
    """Return the weightiest place that shows that the project uses this type, or ""."""
    facts, files, traits = draft.facts, draft.files, draft.traits
    started = [server for job in (facts.job, *facts.compose_jobs, *facts.ci_jobs) for server in job.servers]
    places = [server.where for server in started if facts.type_of(server) == draft.key]
    if where := next(iter(places), "") or files.requires(traits.requirements) or _stated_address(draft):
        return where
    if traits.assumed_unless and (schema := files.named("alembic.ini") or sql_source(files)):
        has_another = any(server.matches(traits.assumed_unless) for server in started)
        return "" if has_another or files.requires(traits.assumed_unless) else str(schema)
    return traits.code_signs and files.first(traits.code_signs, files.python)


def _stated_address(draft: ServiceDraft) -> str:
    """Return the place of a variable that holds a URL of this type, and leads to no other server, or ""."""
    job = draft.facts.job
    for variable in job.variables.values() if job.test else draft.facts.stated:
        address = Address.parse(variable.value)
        if address and address.protocol in draft.traits.schemes and draft.is_its_host(address.host):
            return "" if any(leads_to(address, server) for server in job.servers) else variable.where
    return ""


def _why_not_needed(draft: ServiceDraft, used: list[ServiceDraft]) -> str:
    """Return the reason why the tests need no server of a type that the job does not start, or ""."""
    facts, job = draft.facts, draft.facts.job
    if _stated_address(draft) and not (job.test and job.servers):
        return ""  # It is started in a way that cannot be seen.
    is_decided = job.test or any(facts.type_of(one) or one.names[0] in OTHER_SERVERS for one in job.servers)
    if facts.has_suite and is_decided:
        return f"the tests run without it in {job.where}" if job.test else f"{job.where} does not start it"
    for module in draft.traits.interceptors if facts.has_suite else ():
        if where := draft.files.first(rf"(import|from) {re.escape(module)}\b", draft.files.test_code):
            return f"{where} imitates it with {module}"
    databases = [other for other in used if other.traits.create_database]
    first = min(databases, key=lambda other: not (other.servers or _stated_address(other)), default=draft)
    return f"the project also supports {first.key}" if draft in databases and draft is not first else ""


def _fill_in(draft: ServiceDraft) -> list[ServiceDraft]:
    """Fill in one service's table. The type's proposer may turn it into several services, or none."""
    traits = draft.traits
    _propose_version(draft)
    variables = exports.address_variables(draft)
    databases = {variable.login.part("database") for variable in variables} - {""}
    if draft.is_dedicated or (len(databases) > 1 and traits.create_database):
        draft.is_dedicated = True
        reason = "the project has tests already" if draft.facts.has_suite else "it has several databases"
        draft.set("server", "dedicated", reason)
    if traits.django_engines:
        _propose_django(draft)
    others = propose_login(draft, variables, propose_route(draft, variables)) if draft.is_dedicated else []
    exports.export_address(draft, variables, others)
    if not (draft.exports or draft.table.keys() & {"local_port", "django"}):
        usual = traits.usual_exports or {f"{draft.key.upper()}_URL": "{url}"}
        for name, template in usual.items():
            unset = exports.AddressVariable(template, Variable(name, "", "its usual name"), {})
            exports.export_address(draft, [unset], [])
    for name, template in traits.driver_exports.items():
        draft.export(name, template, "its drivers read it")
    if traits.create_database:
        propose_migrations(draft, others)
    return list(pkgutil.resolve_name(traits.proposer)(draft)) if traits.proposer else [draft]


def _propose_version(draft: ServiceDraft) -> None:
    """Set the version of the job's first row that seamkit has, or else the nearest to the first row's."""
    facts, field = draft.facts, draft.service.config_class.model_fields.get("version")
    if not (field and get_origin(field.annotation) is Literal and draft.servers):
        return
    offered = {int(version.partition(".")[0]): version for version in get_args(field.annotation)}
    rows = [server for job in facts.ci_jobs if job.where == facts.job.where for server in job.servers]
    majors = []
    for server in (*draft.servers, *(server for server in rows if server.names == draft.servers[0].names)):
        # An extension's image has the server's version as in `0.8.1-pg17`.
        if found := re.search(r"\b[a-z]{2}(\d\d)\b", server.tag) or re.match(r"v?(\d+)(\.\d+)?", server.tag):
            majors.append((int(found[1]), "".join(found.groups("")), server.where))
    for major, tag, where in sorted(majors, key=lambda entry: entry[0] not in offered)[:1]:
        version = offered[min(offered, key=lambda number: abs(number - major))]
        draft.set("version", version, where)
        if not (f"{tag}.".startswith(f"{version}.") or version.startswith(f"{tag}.")):
            draft.note(f"{where} runs {draft.key} {tag}, which seamkit lacks. The nearest is {version}.")


def _top_level(facts: ProjectFacts, drafts: list[ServiceDraft]) -> dict[str, Any]:
    """Return the top-level keys that the project needs."""
    exported = [name for draft in drafts for name in draft.exports if name not in draft.traits.driver_exports]
    if facts.has_suite:
        top = {"start": "eager", "on_blocked": "warn"}
        if where := facts.files.requires(_ORDERING_PLUGINS):
            facts.notes.append(f"Tests may depend on each other ({where}), so none is reset unless it asks.")
            return top | {"reset": "on_request"}
        facts.notes.append(
            "Each test starts from clean services. If your tests depend on each other's rows, "
            'add reset = "on_request".'
        )
        return top
    if unread := [name for name in exported if name not in facts.reads]:
        facts.notes.append(
            f"Found no code that reads {', '.join(unread)}: make `export` name what yours reads."
        )
    for name in exported:
        if any(read.at_import for read in facts.reads.get(name, ())):
            facts.notes.append(f'{name} is read at import, so start = "eager" starts every service first.')
            return {"start": "eager"}
    return {}


def _order_the_start(drafts: list[ServiceDraft]) -> None:
    """Start a service before a migration program whose settings cannot be loaded without its exports."""
    for draft in drafts:
        if any(isinstance(step, dict) and "command" in step for step in draft.table.get("migrations", ())):
            others = (other for other in drafts if other is not draft and "migrations" not in other.table)
            if keys := [other.key for other in others if any(map(draft.facts.is_required, other.exports))]:
                draft.set("depends_on", keys, "its migrations need their exports")


def _name_the_rest(facts: ProjectFacts) -> list[str]:
    """Note the matrix's other rows and the servers that have no type. Return the comment on those."""
    job = facts.job
    rows: dict[object, str] = {}
    for run in (job, *(other for other in facts.ci_jobs if other.where == job.where)):
        differences = (f"{name}={value}" for name, value in run.row.items() if value != job.row.get(name))
        servers = tuple((facts.name_of(server), server.tag) for server in facts.used_by(run))
        rows.setdefault(servers, " ".join(text for text in differences if "pass" not in text.lower()))
    if left := "; ".join(filter(None, rows.values())):
        facts.notes.append(f"Took one row of the matrix of {job.where}, and left: {left}.")
    started = (server for run in reversed((job, *facts.ci_jobs)) for server in run.servers)
    comment = []
    for name, server in {facts.name_of(one): one for one in started if not facts.type_of(one)}.items():
        said = f"{server.where} starts {name}, which has no built-in type."
        limits = "needs Docker and is not reset between tests."
        lines = _as_compose_service(name, server, facts)
        comment += ["", f"{said} This service {limits}", *lines] if lines else []
        facts.notes.append(f"{said} A `compose` service{', see the comment,' if lines else ''} {limits}")
    return comment


def _as_compose_service(name: str, server: StartedServer, facts: ProjectFacts) -> list[str]:
    """Return the lines that would run a server on the job's own image, if its image and port are known."""
    export = {key: value for key, value in _exports_for(server, facts).items() if UNKNOWN not in value}
    ports = [*filter(None, server.ports), *filter(None, [OTHER_SERVERS.get(name)])]
    image, key = server.image or f"{name}:{server.tag or 'latest'}", _as_key(name) or "server"
    if not ports or UNKNOWN in image:
        return []
    table: dict[str, Any] = {"type": "compose", "file": f"compose.{key}.yaml", "port": ports[0]}
    fixed = {"local_port": server.ports.get(ports[0], ports[0])}
    table |= {"export": export} if "{port}" in str(export) else fixed
    lines = [f"Save this as {table['file']}, uncomment the table below, and run `seamkit pin`."]
    lines += ["  services:", f"    {key}:", f"      image: {image}"]
    given = [found for found in server.variables.values() if not (found.private or UNKNOWN in found.value)]
    if server.image and given:
        lines += ["      environment:", *(f"        {one.name}: {_in_yaml(one.value)}" for one in given)]
    if server.image and (command := server.command.partition("\n")[0].replace(UNKNOWN, "")):
        lines.append(f"      command: {_in_yaml(command)}")
    return lines + table_text({"services": {key: table}}).strip().splitlines()


def _in_yaml(value: str) -> str:
    return json.dumps(value.replace("$", "$$"))


def _propose_django(draft: ServiceDraft) -> None:
    """Make the service the default alias, unless the settings can only ever name another engine."""
    facts, files = draft.facts, draft.files
    settings = facts.django_settings if "django" not in draft.taken else []
    if not settings or not (facts.has_suite or files.requires("pytest-django")):
        return
    engines = rf"""["'][\w.]*\.({draft.traits.images})\w*["'.]|{_OPEN_ENGINE}"""
    if not (where := files.first(rf"(?m)^[^#\n]*({engines})", settings)):
        draft.note(f"Django stays on the database that {settings[0]} names, which cannot be {draft.key}.")
        return
    draft.set("django", "default", where)
    has_pytest = files.requires("pytest.*") or files.named("conftest.py") or pytest_settings(files)[0]
    if not has_pytest or re.search(r"(manage|django)\S* test", facts.job.command):
        draft.note("Run Django's tests with: seamkit run -- python manage.py test")
    elif not files.requires("pytest-django"):
        draft.note("Django's tests need the plugin pytest-django, which the project does not list.")
