"""Puts back the settings, role, LISTENs, cursors and PREPAREs of the connections that outlive a test.

The server shows no session's settings to another session. So a connection of this process is asked directly,
and for any other the statements in the server's log are "replayed": read to work out what they set. Where
that log is a file, it also tells which connections need not be asked, so the usual test costs no round trip.

What a new connection has committed before it first uses a table is its pool's set-up, and stays. A connection
that cannot be put back is reported, and the caller ends it.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from psycopg.sql import Identifier

from seamkit.providers.inspection import log_mark, read_logs
from seamkit.services.postgres.activity import TrafficMonitor, completed_statements
from seamkit.services.postgres.admin import Connection, array, texts
from seamkit.services.postgres.reset.transactions import ConnectionFinder, LocalConnection, Unreachable
from seamkit.services.postgres.reset.undo import ResetOutcome

#: What a session has set, by name. An object of the session is named by its command, as in `listen news`.
SessionSettings = Mapping[str, str]
#: The commands that make an object, each with the one that ends it and the words for a warning.
_OBJECTS = {
    "listen": ("unlisten", "listening on"),
    "declare": ("close", "with the cursor"),
    "prepare": ("deallocate", "with the prepared statement"),
}
_MADE_BY = {ending: command for command, (ending, _) in _OBJECTS.items()}
#: The objects that are never part of a pool's set-up.
_CONSUMERS = ("listen", "declare")
_IDENTITY = ("session_authorization", "role")
#: A log this long may have lost its beginning.
_LONG_LOG = 4_000_000

_SETS = re.compile(
    r"(?i)set_config|\b(?:listen|prepare)\s|\bwith\s+hold\b"
    r"|(?:^|[;'/$]|\b(?:begin|then|else|loop)|--.*\n)\s*set\s+(?!constraints|transaction)"
)
# Drivers and pools set a connection up before it first uses a table of the application's.
_USES_A_TABLE = re.compile(
    r"(?is)(?!.*\bpg_|\s*prepare\s).*?\b(?:from|insert\s+into|update|truncate|copy|execute)\s"
)
_CLEARS = re.compile(r"(?i)\b(?:reset|discard|unlisten|close|deallocate)\b")
# pg_settings leaves out an application's own settings, such as app.tenant. They can only be asked by name.
_OWN_NAME = re.compile(
    r"""(?i)(?:(?:current_setting|set_config)\s*\(\s*'+|\bset\s+(?:session\s+|local\s+)?"?)(\w+\.[\w.]+)""",
    re.ASCII,
)
_STORED_CODE = """
    select is_code, text from (
        select true, coalesce(pg_get_function_sqlbody(oid), prosrc) from pg_proc p where oid >= 16384
        and pronamespace <> 'information_schema'::regnamespace and not exists (
            select from pg_depend where classid = 'pg_proc'::regclass and objid = p.oid and deptype = 'e')
        union all select false, concat(pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid))
        from pg_policy
        union all select false, pg_get_expr(adbin, adrelid) from pg_attrdef where adbin ~ 'funcid (2077|3294)'
        union all select false, pg_get_ruledef(oid) from pg_rewrite
        where oid >= 16384 and ev_action ~ 'funcid (2077|3294)'
    ) stored (is_code, text) where text ~* 'set|listen'
"""
# In hexadecimal, which reads the same in every client encoding.
_READ = """
    select encode(convert_to(coalesce(json_object_agg(name, setting), '{{}}')::text, 'UTF8'), 'hex') from (
        select name, setting from pg_catalog.pg_settings where source = 'session' and name !~ '^transaction_'
        union all select name, current_setting(name, true) from unnest({names}) name
        where current_setting(name, true) <> ''
        union all select 'role', current_setting('role') where current_setting('role') <> 'none'
        union all select 'session_authorization', current_setting('session_authorization')
        from pg_stat_get_activity(pg_backend_pid())
        where pg_get_userbyid(usesysid) <> current_setting('session_authorization')
        union all select 'listen ' || channel, '' from pg_listening_channels() channel
        union all select 'declare ' || name, '' from pg_catalog.pg_cursors where is_holdable
        union all select 'prepare ' || name, '' from pg_catalog.pg_prepared_statements where from_sql
    ) session
"""
_COMMAND = re.compile(
    r"""(?ix) (?:^|;|\*/) \s* (?:
        (?P<begin> begin | start\s+transaction) \b | (?P<commit> commit | end) \b
        | (?P<rollback> rollback | abort) \b (?!\s+to\b) | (?P<discard> discard\s+all)
        | (?P<verb> set | reset | listen | unlisten | declare | close | prepare | deallocate)
          \s+ (?!local\s|constraints\s|transaction\s) (?:session\s+(?!authorization) | prepare\s+)?
          (?P<name> session\s+authorization | time\s+zone | "[^"]+" | [\w.*]+) \s* (?:to\b|=)?
          (?P<value> [^;]*)
    ) | set_config\s*\(\s* '(?P<parameter>[^']+)'[^,]*, (?P<given>.+?) , \s* (?:false|'f(?:alse)?')"""
)
_SPELLINGS = {
    "session authorization": "session_authorization",
    "time zone": "timezone",
    "schema": "search_path",
    "names": "client_encoding",
}


@dataclass
class _Client:
    """One connection, as it was at the last look."""

    #: Changes with each of its statements: see `TrafficSample.clients`.
    mark: str = ""
    settings: SessionSettings = field(default_factory=dict)
    #: What it goes back to, once it has outlived a test or a fixture.
    usual: SessionSettings | None = None
    #: Until then, a replay of its statements, whose `usual` is its pool's set-up.
    replayed: "_Client | None" = None
    #: In a replay, what a rollback would bring back.
    before_transaction: SessionSettings | None = None


class PooledConnections:
    """Follows the settings of the application's connections to one database."""

    def __init__(self, traffic: TrafficMonitor, local: ConnectionFinder) -> None:
        self._traffic = traffic
        self._local = local
        self._clients: dict[int, _Client] = {}
        self._log_mark = self._last_restore = log_mark(traffic.server)
        self._names: set[str] = set()
        #: The fingerprint of the definitions that were read, and whether a function of theirs sets anything.
        self._catalog: str | None = None
        self._functions_set = False

    def look(self, own: Connection, marks: Mapping[int, str], catalog: str, kept: Collection[int]) -> bool:
        """Update what is known of each connection. Returns whether a reset has something to put back.

        `own` is seamkit's connection, `marks` come from the last traffic sample, and `catalog` is the
        fingerprint of the definitions. `kept` are the connections whose transaction is a wide fixture's.
        """
        self._clients = {pid: self._clients.get(pid) or _Client() for pid in marks}
        self._local.keep_only(self._traffic.last.clients)
        used = {pid: client for pid, client in self._clients.items() if client.mark != marks[pid]}
        if not marks:
            self._log_mark = log_mark(self._traffic.server)
        if not used:
            return False
        self._read_definitions(own, catalog)
        before = {pid: client.settings for pid, client in used.items()}
        statements, suspects = self._suspects(own, used, marks)
        local = self._local.find(suspects)
        for pid, client in used.items():
            client.mark = marks[pid]
            if client.usual is None:
                _replay_first_test(client, statements.get(pid, ()), may_have_set=pid in suspects)
            if pid not in local or not self._ask(pid, local[pid], may_roll_back=pid not in kept):
                _replay(client, statements.get(pid, ()))
        return any(
            client.settings != before[pid]
            and (client.usual is not None or _made_by(_CONSUMERS, client.settings))
            for pid, client in used.items()
        )

    def note_marks(self, marks: Mapping[int, str]) -> None:
        """Accept the new marks of the connections that only seamkit has used."""
        for pid in self._traffic.used_by_seamkit & marks.keys() & self._clients.keys():
            self._clients[pid].mark = marks[pid]
        self._traffic.used_by_seamkit.clear()

    def adopt(self, *, with_channels: bool = False) -> None:
        """Take each new connection's present settings as its usual ones."""
        for client in self._clients.values():
            if client.usual is None:
                client.usual = _without(() if with_channels else _CONSUMERS, client.settings)

    def capture(self) -> dict[int, SessionSettings]:
        """The settings of each connection at the last `look`, for a checkpoint."""
        self.adopt()
        return {pid: client.settings for pid, client in self._clients.items()}

    def restore(
        self, saved: Mapping[int, SessionSettings], kept: Collection[int], outcome: ResetOutcome
    ) -> set[int]:
        """Give each connection what it has in `saved`, or else what it usually has.

        Returns those that could not be put back and must be ended, and describes them in `outcome`.
        """
        for pid, client in self._clients.items():
            # What a new connection has set in a transaction that it left open is not its set-up.
            if client.usual is None and client.settings and "transaction" in client.mark and pid not in kept:
                with suppress(Unreachable, KeyError):
                    self._roll_back(pid)
            if client.usual is None:
                if client.settings and self._traffic.server.container:
                    self._replay_container_log(pid)
                client.usual = _set_up_of(client)
        self._last_restore = log_mark(self._traffic.server)
        stuck = set()
        for pid, client in self._clients.items():
            wanted = saved.get(pid, client.usual or {})
            if client.settings == wanted:
                continue
            with suppress(Unreachable, KeyError):
                connection = self._local.find([pid])[pid]
                self._traffic.used_by_seamkit.add(pid)
                if connection.in_transaction and pid not in kept:
                    self._roll_back(pid)  # Else a later rollback would undo the repair.
                _put_back(connection, client.settings, wanted)
                client.settings = wanted
            differing = _differing(client.settings, wanted)
            if names := sorted(differing - _made_by(_OBJECTS, differing)):
                stuck.add(pid)
                outcome.settings_left.append(f"connection {pid} has another {', '.join(names)}")
            else:
                for command, name in (left.split(" ", 1) for left in sorted(differing - wanted.keys())):
                    stuck.add(pid)
                    outcome.ended.append(f"connection {pid} was left {_OBJECTS[command][1]} {name}")
        return stuck

    def _replay_container_log(self, pid: int) -> None:
        """Find out when a new connection made its settings. This log is too slow to read after every test."""
        log = read_logs(self._traffic.server, since=self._last_restore, redacted=False)
        statements = completed_statements(log, self._traffic.database, [pid]).get(pid, ())
        self._clients[pid].replayed = None
        _replay_first_test(self._clients[pid], statements, may_have_set=True)

    def _roll_back(self, pid: int) -> None:
        connection = self._local.find([pid])[pid]
        connection.roll_back()
        self._ask(pid, connection, may_roll_back=False)

    def _read_definitions(self, own: Connection, catalog: str) -> None:
        """Find out whether the user's functions set anything, and which custom settings they name."""
        if catalog != self._catalog:
            found = own.execute(_STORED_CODE).fetchall()
            self._functions_set = any(is_code and _SETS.search(text) for is_code, text in found)
            self._learn_names(text for _, text in found)
            self._catalog = catalog

    def _suspects(
        self, own: Connection, used: Mapping[int, _Client], marks: Mapping[int, str]
    ) -> tuple[dict[int, list[str]], set[int]]:
        """Return each connection's known statements, and the connections whose settings may have changed."""
        server, statements, is_complete = self._traffic.server, {}, False
        if not self._traffic.has_log_file:
            # One that was closed a moment ago has gone by now, which saves the search for it.
            query = f"select pid, query from pg_stat_get_activity(null) where pid = any ({array(used)})"
            statements = {pid: [text or ""] for pid, text in own.execute(query)}
        suspects = set(used if self._traffic.has_log_file else statements)
        if self._traffic.has_log_file or (server.container and suspects - self._local.find(suspects).keys()):
            since, self._log_mark = self._log_mark, log_mark(server)
            log = read_logs(server, since=since, redacted=False)
            statements = completed_statements(log, self._traffic.database, used)
            is_complete = self._traffic.has_log_file and len(log) < _LONG_LOG
        self._learn_names(text for sent in statements.values() for text in sent)
        if is_complete and not self._functions_set:
            suspects = {
                pid
                for pid, client in used.items()
                if "aborted" in marks[pid]
                or any(map(_SETS.search, statements.get(pid, ())))
                or (client.settings != (client.usual or {}) and pid in statements)
                or (client.settings and any(map(_CLEARS.search, statements.get(pid, ()))))
            }
        return statements, suspects

    def _learn_names(self, statements: Iterable[str]) -> None:
        self._names |= {name.lower() for text in statements for name in _OWN_NAME.findall(text)}

    def _ask(self, pid: int, connection: LocalConnection, *, may_roll_back: bool) -> bool:
        """Read a connection's settings through it. Returns False if it cannot answer."""
        client, query = self._clients[pid], _READ.format(names=texts(sorted(self._names)))
        self._traffic.used_by_seamkit.add(pid)
        with suppress(Unreachable):
            if may_roll_back and "aborted" in client.mark:
                connection.roll_back()
            client.settings = json.loads(bytes.fromhex(connection.ask(query)))
            return True
        return False


def _made_by(commands: Collection[str], names: Iterable[str]) -> set[str]:
    return {name for name in names if name.partition(" ")[0] in commands}


def _without(commands: Collection[str], settings: SessionSettings) -> SessionSettings:
    return {name: settings[name] for name in settings.keys() - _made_by(commands, settings)}


def _differing(now: SessionSettings, wanted: SessionSettings) -> set[str]:
    return {name for name in now.keys() | wanted.keys() if now.get(name) != wanted.get(name)}


def _replay_first_test(client: _Client, statements: Iterable[str], *, may_have_set: bool) -> None:
    """Replay a new connection's statements, and note what it had committed when it first used a table."""
    client.replayed = client.replayed or _Client()
    replayed = client.replayed
    for text in statements:
        if replayed.usual is None and _USES_A_TABLE.match(text):
            committed = replayed.before_transaction
            replayed.usual = replayed.settings if committed is None else committed
        if may_have_set:
            _replay(replayed, [text])


def _set_up_of(client: _Client) -> SessionSettings:
    """The settings of a connection that this test opened, without what the test went on to set."""
    settings, replayed = dict(client.settings), client.replayed
    if replayed and replayed.usual is not None:
        # The server spells some names with capitals, such as TimeZone.
        changed = _differing(replayed.settings, replayed.usual)
        for name in [name for name in settings if name.lower() in changed]:
            if name.lower() in replayed.usual:
                settings[name] = replayed.usual[name.lower()]
            else:
                del settings[name]
    return _without(_CONSUMERS, settings)


def _put_back(connection: LocalConnection, now: SessionSettings, wanted: SessionSettings) -> None:
    differing = _differing(now, wanted)
    # The login has the right to change the others, and a borrowed role may not.
    statements = ["reset session authorization", "reset role"]
    for name in [*sorted(differing - set(_IDENTITY)), *(name for name in _IDENTITY if name in wanted)]:
        command, _, own_name = name.partition(" ")
        quoted = Identifier(own_name or name).as_string(None)
        if command in _OBJECTS:
            if name not in wanted:
                statements.append(f"{_OBJECTS[command][0]} {quoted}")
            elif command == "listen":  # The others cannot be made again, and their next use fails.
                statements.append(f"listen {quoted}")
        elif name in wanted:
            text = f"convert_from(decode('{wanted[name].encode().hex()}', 'hex'), 'UTF8')"
            statements.append(f"select pg_catalog.set_config('{name}', {text}, false)")
        else:
            statements.append(f"reset {quoted}")
    connection.run("; ".join(statements))
    channels = _made_by(["listen"], differing - wanted.keys())
    connection.forget_listeners([name.removeprefix("listen ") for name in channels])


def _replay(client: _Client, statements: Iterable[str]) -> None:
    """Work out from these statements what the client has set."""
    for command in (command for text in statements for command in _COMMAND.finditer(text)):
        if command["begin"] and client.before_transaction is None:
            client.before_transaction = client.settings
        elif command["commit"] or command["rollback"]:
            if command["rollback"] and client.before_transaction is not None:
                client.settings = client.before_transaction
            client.before_transaction = None
        elif command["discard"]:
            client.settings = {}
        elif not command["begin"]:
            client.settings = dict(_settings_after(command, client.settings))
            outlasts_rollback = (command["verb"] or "").lower() in ("prepare", "deallocate", "close")
            if outlasts_rollback and client.before_transaction is not None:
                client.before_transaction = dict(_settings_after(command, client.before_transaction))


def _settings_after(command: re.Match[str], settings: SessionSettings) -> Iterator[tuple[str, str]]:
    """The settings after a SET, RESET or `set_config`, or a command that makes or ends an object."""
    verb, name = (command["verb"] or "set").lower(), command["name"] or command["parameter"]
    name = name.strip('"') if name.startswith('"') else " ".join(name.lower().split())
    maker = _MADE_BY.get(verb, verb)
    name = f"{maker} {name}" if maker in _OBJECTS else _SPELLINGS.get(name, name)
    value = re.sub(r"""::\w+|['"\s]""", "", command["value"] or command["given"] or "")
    cleared = {name}
    if name in ("listen *", "declare all", "prepare all"):
        cleared = _made_by([maker], settings)
    elif name == "all":
        cleared = _without(_OBJECTS, settings).keys() - set(_IDENTITY)
    yield from ((other, text) for other, text in settings.items() if other not in cleared)
    if verb in ("listen", "prepare") or (verb == "declare" and "withhold" in value.lower()):
        yield name, ""
    elif verb == "set" and value.lower() not in ("", "default", "none"):
        yield name, value
