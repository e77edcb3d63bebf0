"""Proposes the `export` tables: the variables that hold a service's address, and the job's other variables.

A variable is judged by its value. Its name only says which part a bare value is, or stands in where no file
gives a value. Two values that differ, such as the names of two databases, stay different.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from urllib.parse import quote

from seamkit.adoption.clues import UNKNOWN, Address, Login
from seamkit.adoption.draft import ServiceDraft
from seamkit.adoption.facts import ProjectFacts, leads_to, names_type
from seamkit.adoption.project_files import is_for_tests
from seamkit.adoption.read_config import pytest_variables
from seamkit.spi.draft import Variable
from seamkit.spi.traits import URL_ENDING

#: The ends of the names that share a prefix with the variable of a server's port or host.
_PARTS = {
    "host": "HOST|HOSTNAME|SERVER|ADDR|ADDRESS",
    "port": "PORT",
    "user": "USER|USERNAME",
    "password": "PASS|PASSWORD|PWD",
    "database": "DB|DATABASE|NAME|DBNAME|DB_NAME",
}
_FLAG = "(?i:true|false|yes|no|on|off|0|1)"
#: Options of a URL that ask for TLS, which no lease speaks, or that hold an address or a secret.
_DROPPED_OPTION = re.compile(r"(?i)^$|(ssl|tls)(?!.*=(disable|false|prefer|0))|pass|host|port|[^\w=.%+-]")
#: Variables that steer CI's own tools, and mean nothing or the wrong thing on another machine.
_OF_THE_RUNNER = re.compile(
    r"CI|PATH|HOME|PYTHONPATH|VIRTUAL_ENV|TOX.*|(PY|FORCE)_COLORS?|(PYTHON|NODE)_VERSION"
    r"|(LD|GITHUB|RUNNER|DOCKER|COMPOSE|UV|PIP|POETRY|COVERAGE|PYTEST|SEAMKIT)_.*"
)


@dataclass
class AddressVariable:
    """A variable that holds a service's address or a part of it, with its likeliest value or ""."""

    #: `{url}` for a whole address, else the part.
    template: str
    sample: Variable
    #: The service's addresses in the value, by the text of each.
    addresses: dict[str, Address]

    def __post_init__(self) -> None:
        self.name = self.sample.name
        self.part = self.template.strip("{}").replace("vhost", "database")
        self.has_port = self.part in ("url", "port", "bootstrap_servers")
        self.has_scheme = all(address.scheme for address in self.addresses.values())

    @property
    def login(self) -> Login:
        """What the value says of the login, without a secret or the names on a real server."""
        login = Login(self.sample.where)
        if self.part in ("user", "password", "database"):
            login = replace(login, **{self.part: self.sample.value})
        for address in list(self.addresses.values())[:1]:
            login = address.login(login.where) if address.is_local or "." not in address.host else login
        return replace(login, password="") if self.sample.private else login


def address_variables(draft: ServiceDraft) -> list[AddressVariable]:
    """Find the variables of the service's address, those of the weightiest source first."""
    unserved = [pattern for traits in draft.facts.types.values() for pattern in traits.unserved_variables]
    samples = [
        next(iter(values), None) or Variable(name, "", draft.reads[name][0].where)
        for name, values in draft.values.items()
        if name not in draft.taken and not any(re.search(pattern, name) for pattern in unserved)
    ]
    prefixes = dict(filter(None, (_prefix_owner(draft, sample) for sample in samples)))
    found = []
    for sample in samples:
        is_one = sample.value.count("://") == 1 and Address.parse(sample.value)
        texts = [sample.value] if is_one else re.findall(r"""[^,\s"'\[\];]+""", sample.value)
        addresses = {text: address for text in texts if (address := Address.parse(text))}
        own = {text: address for text, address in addresses.items() if _is_served(draft, sample, address)}
        template = "{url}" if own else _part_named(draft, sample.name, prefixes)
        if own or (template and _fits(draft, sample, template, list(addresses.values()))):
            found.append(AddressVariable(template, sample, own))
    # What nothing sets or needs, such as a replica's URL, would change the tests if it were exported.
    in_ci = draft.facts.job.test and draft.servers
    kept = [one for one in found if _is_needed(draft, one.name) or not (in_ci or one.part == "url")]
    return kept if in_ci or (draft.is_dedicated and any(one.part == "url" for one in kept)) else found


def _is_needed(draft: ServiceDraft, name: str) -> bool:
    return bool(draft.values[name]) or any(
        read.required or is_for_tests(read.path) for read in draft.reads[name]
    )


def _is_served(draft: ServiceDraft, sample: Variable, address: Address) -> bool:
    if draft.facts.is_from_ci(sample) and draft.servers:
        is_near = draft.is_its_host(address.host.strip(UNKNOWN))
        return (
            is_near
            and address.port in ("", UNKNOWN, *map(str, draft.ports))
            and draft.is_its_address(address)
        )
    # Any web server may have that port.
    return draft.is_its_address(address) and bool(
        draft.servers or not address.scheme.startswith(("http", "ws"))
    )


def _prefix_owner(draft: ServiceDraft, sample: Variable) -> tuple[str, bool] | None:
    """Return the prefix of a variable that holds a server's port or host, and whether it is this server's."""
    found = re.fullmatch(f"(.+?)(?:(PORT)|{_PARTS['host']})", sample.name.upper())
    if not found or draft.names_another_type(sample.name):
        return None
    address = Address(port=sample.value) if found[2] else Address(host=sample.value)
    if any(leads_to(address, server) for server in draft.rivals):
        return found[1], False
    is_own = any(leads_to(address, server) for server in draft.servers) or draft.is_its_address(address)
    return (found[1], True) if is_own and draft.is_dedicated and address.port != "8000" else None


def _part_named(draft: ServiceDraft, name: str, prefixes: dict[str, bool]) -> str:
    """Return the export for which a variable's name asks, or ""."""
    traits, fields = draft.traits, ("host", "port", *draft.service.export_fields)
    if draft.names_another_type(name):
        return ""
    for prefix, is_own in prefixes.items():
        for part, ending in _PARTS.items():
            if part in fields and re.fullmatch(f"{prefix}({ending})", name.upper()):
                return f"{{{part}}}" if is_own else ""
    if draft.is_dedicated and traits.image_login.get(name) in fields:
        return f"{{{traits.image_login[name]}}}"
    patterns = {**traits.variables, **(traits.dedicated_variables if draft.is_dedicated else {})}
    for pattern, template in (patterns or {rf"{draft.key}(_\w+)?_({URL_ENDING}|ENDPOINT)": "{url}"}).items():
        if re.fullmatch(rf"(?i)(\w+_)?({pattern})", re.sub("_+", "_", name)):
            return template
    annotations = " ".join(read.annotation for read in draft.reads.get(name, ()))
    return "{url}" if any(names_type(traits, word) for word in re.findall(r"(\w+)Dsn", annotations)) else ""


def _fits(draft: ServiceDraft, sample: Variable, template: str, addresses: list[Address]) -> bool:
    """Whether the variable's value is of the kind for which its name asks."""
    value, kinds = sample.value, " ".join(read.annotation for read in draft.reads.get(sample.name, ()))
    if (
        re.fullmatch(_FLAG, value) or re.search(rf"\bbool\b|== '{_FLAG}'", kinds)
    ) and template != "{password}":
        return False
    if draft.facts.is_from_ci(sample) and value.strip(UNKNOWN):
        fits = {"{host}": draft.is_its_host(value), "{port}": value in map(str, draft.ports), "{url}": False}
        return fits.get(template, not addresses)
    # A default such as `sqlite://` gives way, but the address of another type's server does not.
    schemes = {scheme for traits in draft.facts.types.values() for scheme in traits.schemes}
    return all(address.protocol not in schemes for address in addresses)


def export_address(draft: ServiceDraft, variables: list[AddressVariable], others: list[Login]) -> None:
    """Export each variable in the form that the project gives it. `others` are not the lease's own."""
    kept = {(part, login.part(part)) for login in others for part in ("database", "user", "password")}
    kept = {pair for pair in kept if pair[1]}
    firsts: dict[str, Variable] = {}
    for found in variables:
        sample, template = found.sample, found.template
        if found.part == "url":
            template = "" if sample.private else literal(sample.value)
            for text, address in found.addresses.items():
                form = _shaped_like(draft, address, sample, kept)
                template = template.replace(literal(text), form) if literal(text) in template else form
            template = template if found.addresses else _whole_url(draft, _scheme(draft))
        elif (found.part, sample.value) in kept:
            template = literal(sample.value)
        elif found.part == "bucket" or (found.part == "database" and not sample.value):
            first = firsts.setdefault(found.part, sample)
            if first is not sample and not (first.value and first.value == sample.value):
                draft.note(
                    f"{found.name} may name another {found.part} than {first.name}, and is not served."
                )
                continue
        elif found.part == "host" and sample.value == "localhost" and "local_port" in draft.table:
            # Code that chooses its own port may do so by this name.
            template = template if draft.exports or any(one.has_port for one in variables) else sample.value
        draft.export(found.name, template, sample.where)


def literal(value: str) -> str:
    """Return the export that gives exactly this value."""
    return value.replace("{", "{{").replace("}", "}}")


def _shaped_like(draft: ServiceDraft, address: Address, sample: Variable, kept: set[tuple[str, str]]) -> str:
    """Return an export with the form of one of the project's own addresses. The parts in `kept` stay."""
    scheme, traits, fields = address.scheme, draft.traits, draft.service.export_fields
    path = address.path if re.fullmatch(r"/?\d*" if sample.private else r"[\w/%.-]*", address.path) else ""
    if scheme in ("", "ws"):
        return f"{scheme}://{{host}}:{{port}}{path}".removeprefix("://")
    if not traits.schemes or "password" not in fields:
        return "{url}" + path.rstrip("/")
    if scheme.endswith("+srv") or (scheme[:-1] in traits.schemes and scheme.endswith("s")):
        scheme = next(iter(traits.schemes))  # Its form without TLS.
    if UNKNOWN in scheme or ("+" not in scheme and not draft.is_dedicated):
        scheme = _scheme(draft, is_plain=UNKNOWN not in scheme)
    options = (option for option in address.query.split("&") if not _DROPPED_OPTION.search(option))
    query = "" if sample.private else "&".join(options)
    user = address.user if ("user", address.user) in kept else "{user}"
    password = quote(address.password, safe="") if ("password", address.password) in kept else "{password}"
    login = f"{user}:{password}@" if "user" in traits.image_login.values() else ":{password}@"
    if draft.table.get("password") == "" == traits.default_login.get("password"):
        login = ""
    # An address with no database keeps that form, since the application may add one of its own.
    if ("database", address.path.strip("/")) in kept:
        path = address.path
    elif address.path.strip("/") and "database" in fields:
        path = "/{database}"
    return _whole_url(draft, scheme, query, f"{login}{{host}}:{{port}}{path}" if draft.is_dedicated else "")


def _whole_url(draft: ServiceDraft, scheme: str, query: str = "", rest: str = "") -> str:
    usual = "{user}:{password}@{host}:{port}/{database}"
    is_plain = scheme == next(iter(draft.traits.schemes), "") and not query
    if rest in ("", usual) and (is_plain or not draft.traits.create_database):
        return "{url}"
    return f"{scheme}://{rest or usual}" + (query and f"?{query}")


def _scheme(draft: ServiceDraft, *, is_plain: bool = False) -> str:
    """Return the URL scheme with a SQLAlchemy driver that the project requires, as it may lack the default.

    That default is synchronous, so a URL that `is_plain` in the project's files gets a synchronous driver.
    """
    files, scheme = draft.files, next(iter(draft.traits.schemes), "")
    drivers = (
        draft.traits.sqlalchemy_drivers if files.requires("(flask-)?sqlalchemy|sqlmodel|alembic") else ()
    )
    present = [name for name in drivers if files.requires(rf"{name}(-binary)?|\[({scheme}-)?{name}\]")]
    if present[1:] and (is_plain or not files.first("create_async_engine", files.python)):
        present.sort(key=lambda name: name.startswith(("async", "aio")))
    return "+".join([scheme, *present[:1]])


def other_variables(facts: ProjectFacts, exported: set[str]) -> Iterator[Variable]:
    """Yield the rest of the job's variables, to be exported as they are, and note those that cannot be."""
    passed_over = []
    files, topics = facts.files, {name.partition("_")[0] for name in exported}
    # An export would come back over what the tests set for themselves.
    assigned = files.search(r"""(?m)^os\.environ\[["'](\w+)["']\] = """, files.test_code)
    exported |= {match[1] for match, _ in assigned} | {
        one.name for one, wins in pytest_variables(files) if wins
    }
    for variable in {variable.name: variable for variable in reversed(facts.stated)}.values():
        name, value, reads = variable.name, variable.value, facts.reads.get(variable.name, ())
        if name in exported or name not in facts.values or variable in facts.set_by_pytest:
            continue
        if UNKNOWN in value or (
            _OF_THE_RUNNER.fullmatch(name) and not ("_" in name and files.first(name, files.python))
        ):
            passed_over += [name] if facts.is_from_ci(variable) else []
        elif variable.private:  # It may be a secret, unless it is a switch that goes with an address.
            if re.fullmatch(_FLAG, value) and name.partition("_")[0] in topics:
                yield variable
        elif (
            facts.is_from_ci(variable)
            or (facts.has_suite and facts.is_required(name))
            or (
                facts.has_suite
                and not (re.search("^$|^/|://", value) or any(is_for_tests(read.path) for read in reads))
            )
        ):
            yield variable
    if passed_over:
        names = ", ".join(reversed(passed_over))
        facts.notes.append(f"Passed over what only CI can know or use: {names}. Set any that tests need.")
