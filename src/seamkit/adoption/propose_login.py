"""Chooses the fixed port and the login that an existing suite expects of its server.

Each source offers `Login`s. `propose_login` ranks them, and each key takes the first that states it.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from seamkit.adoption.clues import UNKNOWN, FixedAddress, Login
from seamkit.adoption.draft import ServiceDraft
from seamkit.adoption.project_files import is_for_tests
from seamkit.adoption.propose_exports import AddressVariable

#: The folders of programs that tests do not run.
_TOOL_FOLDERS = re.compile(r"(^|/)(scripts?|bin|tools?|migrations?|alembic|deploy\w*)/")
#: Databases that a server has for itself, and that cannot be a lease's.
SYSTEM_DATABASES = ("mysql", "sys", "template1", "admin")
_OPTION_WITH_VALUE = re.compile(r"-[hpUOTEl]|--(host|username|owner)")
#: The last words of a CI action's inputs, as in `postgresql db`.
_INPUTS = {
    "db": "database",
    "database": "database",
    "user": "user",
    "username": "user",
    "password": "password",
}
_CREATES = (
    r"(?i)\b(?:create\s+(database)|(?:create|alter)\s+(?:user|role))\s+(?:if\s+not\s+exists\s+)?"
    r"""\\?["'`]?(?!if\s)([A-Za-z_][\w.-]*)(?:[^;\n]*(?:password|identified.* by)\s+'([^']+)')?"""
)


def propose_route(draft: ServiceDraft, variables: list[AddressVariable]) -> list[FixedAddress]:
    """Set `local_port` unless variables carry the port. Return the written addresses that it serves."""
    facts, fallbacks = draft.facts, draft.traits.fallback_exports
    # A client that names no host and no port takes them from its driver's own variables.
    bare = [
        fixed
        for fixed in draft.written_addresses
        if fallbacks and not (fixed.address.host or fixed.address.port)
    ]
    relied_on = [found.sample.where for found in variables if found.name in fallbacks]
    relied_on += [fixed.where for fixed in bare]
    read = [found for found in variables if found.name in draft.reads]
    if facts.job.test and draft.servers:
        counted = [found for found in variables if facts.is_from_ci(found.sample)]
        # Where the job gives the host, the code's own default may give the port that goes with it.
        has_host = any(found.part == "host" for found in counted)
        counted += [one for one in read if one.sample in facts.stated or (has_host and one.part == "port")]
        is_carried = any(found.has_port for found in counted)
    else:
        # Where the code is not seen to read a host, it may read all of them in a way that cannot be seen.
        counted = read if any(found.template == "{host}" for found in read) else variables
        is_django = draft.traits.django_engines and facts.django_settings
        is_carried = any(
            (*(found.has_port for found in counted), is_django, draft.traits.driver_exports, relied_on)
        )
    readers = {place.path for found in read for place in draft.reads[found.name]}
    by_port: dict[int, list[FixedAddress]] = {}
    for fixed in (fixed for fixed in draft.written_addresses if fixed not in bare):
        port = int(fixed.address.port.strip(UNKNOWN) or next(iter(draft.traits.default_ports), 0))
        is_in_a_test = fixed.path in draft.files.tests
        if is_for_tests(fixed.path):
            # Where CI or a variable gives the address, a text in a test is data unless a driver gets it.
            is_data = is_in_a_test and (is_carried or facts.job.test)
            is_reached = not is_data or fixed.client.startswith(draft.traits.drivers)
        else:
            is_reached = not (is_carried or fixed.path in readers or _TOOL_FOLDERS.search(str(fixed.path)))
        # Only where nothing else states the port may code choose an odd one, and then not a test's.
        is_free = not (draft.servers or is_carried or is_in_a_test)
        known = draft.ports[:1] if facts.job.test and fixed.address.is_local else draft.ports
        if is_reached and (port in known or is_free) and 1024 <= port <= 65535:
            by_port.setdefault(port, []).append(fixed)
    port = min(by_port, key=lambda port: (port not in draft.ports, -len(by_port[port])), default=0)
    served = sorted(by_port.get(port, ()), key=lambda fixed: not is_for_tests(fixed.path))
    if served or (draft.ports and not is_carried):
        draft.set("local_port", port or draft.ports[0], served[0].where if served else "no variable gives it")
        for server in draft.servers:
            name = rf"""(?im)(@|://|(host\w*["']?\s*[:=]|\()\s*["']?){re.escape(server.host)}(["':/]|$)"""
            if server.host and (where := draft.files.first(name, [fixed.path for fixed in served])):
                draft.set("local_hosts", [server.host], where)
    if relied_on or not (is_carried or served or variables):
        for name, template in fallbacks.items():
            draft.export(name, template, next(iter(relied_on), "its drivers read it"))
    return served + bare


def propose_login(
    draft: ServiceDraft, variables: list[AddressVariable], fixed: list[FixedAddress]
) -> list[Login]:
    """Set the type's `database`, `user` and `password`. Return the further databases and users."""
    traits, is_from_ci = draft.traits, draft.facts.is_from_ci
    keys = {*traits.image_login.values(), *traits.default_login} & {*draft.service.dedicated_keys}
    ranked = sorted(variables, key=lambda found: "TEST" not in found.name)
    in_ci = [found.login for found in ranked if is_from_ci(found.sample)]
    elsewhere = [found.login for found in ranked if not is_from_ci(found.sample)]
    made = list(_made_beforehand(draft))
    written = [place.address.login(place.where) for place in fixed]
    counts = Counter((login.user, login.database) for login in written)
    written.sort(key=lambda login: -counts[login.user, login.database])
    # Where CI says what its server has, any other name in the code is one that tests make or only parse.
    logins = [*in_ci, *made, *written] if draft.facts.job.test else [*written, *made]
    others: list[Login] = []
    if "database" in keys:
        if (
            draft.files.first(r"(?i)create[ _]database", draft.files.test_code)
            or "vhost" in draft.service.export_fields
        ):
            logins = [*in_ci, *made]
        others += _choose_database(draft, logins + elsewhere, in_ci, elsewhere, made)
    users = [login for login in (*in_ci, *written, *made, *elsewhere) if login.part("user")]
    if draft.facts.job.test:
        users.sort(key=lambda login: login in written and login.user not in (other.user for other in made))
    if "user" in keys and users:
        draft.set("user", users[0].user, users[0].where)
    stated = sorted(in_ci + made, key=lambda login: bool(login.part("password")))
    for name, login in {login.user: login for login in stated if traits.create_user}.items():
        if login.part("user") and name != draft.table.get("user"):
            # The image's administrator has the lease's password.
            others.append(
                Login(login.where, name, "" if name in traits.default_login.values() else login.password)
            )
    if "password" in keys:
        own = (login for login in in_ci + made if login.user in ("", draft.table.get("user", login.user)))
        known = next((login for login in own if login.part("password")), None)
        _choose_password(draft, known, variables, fixed, others)
    return others


def _made_beforehand(draft: ServiceDraft) -> Iterator[Login]:
    """Yield the logins that the server is started with, and those that CI's commands or its scripts make."""
    traits, administrator = draft.traits, draft.traits.default_login.get("user", "")
    for server in draft.servers:
        parts = {}
        for name, variable in server.variables.items():
            words = re.split(r"[-_ ]", name)
            key = traits.image_login.get(name) or _INPUTS.get(words[-1])
            if key and variable.value and not (key == "password" and variable.private):
                parts["root" if administrator in map(str.lower, words[1:]) else key] = variable.value
        for password in re.findall(
            rf"""{traits.password_option or "(?!)"}[ =]["']?([^\s"']+)""", server.command
        ):
            parts["password"] = password
        root = parts.pop("root", "")
        if root and "user" not in parts:
            parts["password"] = root
        yield Login(server.where, **{"user": administrator} | parts)
        if root:
            yield Login(server.where, administrator, root)
    for command in draft.setup:
        for program in traits.login_programs.keys() & command.words:
            pairs = pairwise(command.words[command.words.index(program) :])
            names = (
                word for before, word in pairs if word[:1] != "-" and not _OPTION_WITH_VALUE.fullmatch(before)
            )
            yield Login(command.where, **{traits.login_programs[program]: next(names, "")})
    for match, where in draft.setup_statements(_CREATES) if traits.create_database else ():
        yield Login(where, database=match[2]) if match[1] else Login(where, match[2], match[3] or "")


def _choose_database(
    draft: ServiceDraft, ranked: list[Login], in_ci: list[Login], elsewhere: list[Login], made: list[Login]
) -> list[Login]:
    """Set `database`, and return the other databases that the job makes or that variables name."""
    named = {login.database: login for login in (*in_ci, *elsewhere) if login.part("database")}
    if any(server.init_scripts for server in draft.servers) or (in_ci and made and made[0].database in named):
        ranked = [made[0], *ranked]  # The container's own database, in which its scripts run.
    chosen = next((one for one in ranked if one.part("database") not in ("", *SYSTEM_DATABASES)), None)
    if not chosen:
        return [Login(login.where, database=name) for name, login in named.items()]
    is_several = len(named) > 1
    if named and chosen.database not in named and not any(login.database for login in (*in_ci, *made[1:])):
        del named[next(iter(named))]  # The developer's name for the same database.
    name = chosen.database
    others = named | {login.database: login for login in made if login.part("database")}
    if "django" in draft.table and is_several:
        name = "test_default"  # Which is the default alias's cannot be told, so each keeps its name.
    else:
        others.pop(name, None)
    # Under Django it has the name that Django would give it, which some suites check before they empty it.
    draft.set(
        "database", f"test_{name}" if "django" in draft.table and "test" not in name else name, chosen.where
    )
    return [Login(login.where, database=name) for name, login in others.items()]


def _choose_password(
    draft: ServiceDraft,
    known: Login | None,
    variables: list[AddressVariable],
    fixed: list[FixedAddress],
    others: list[Login],
) -> None:
    """Set the password that the suite expects, or "" if it can be given none. Left unset, it is random."""
    traits, is_fixed = draft.traits, "local_port" in draft.table
    # A client that names no user may be given its password in another way.
    stated = {
        place.address.password: place.where for place in fixed if place.address.user or place.address.password
    }
    given = (found.value for server in draft.servers for found in server.variables.values())
    if known and draft.facts.job.test and "trust" not in given:
        stated = {}  # No other password works in CI.
    is_unclear = len(stated) > 1 or UNKNOWN in "".join(stated)
    templates = {found.template for found in variables}
    needed = {"{password}", "{user}"} if "user" in traits.image_login.values() else {"{password}"}
    is_split = templates & {"{host}", "{port}"} or any(not found.has_scheme for found in variables)
    is_given = templates >= needed if is_split else "{url}" in templates
    if traits.can_trust_anyone and (is_unclear or (is_fixed and any(login.user for login in others))):
        draft.set("password", "", "the suite has several logins")
    elif stated and not is_unclear and (traits.can_trust_anyone or not known):
        draft.set("password", *stated.popitem())
    elif known:
        draft.set("password", known.password, known.where)
    elif is_fixed or not (is_given or draft.exports or "django" in draft.table):
        draft.set("password", "", "no variable is seen to give the suite one")
