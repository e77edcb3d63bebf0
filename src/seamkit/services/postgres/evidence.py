"""Writes a failed test's errors, SQL trace and locks for its report, with secrets redacted.

`table_names` also reads statements, to tell the gate which tables a test used.
"""

import re
import reprlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import psycopg

from seamkit.core.credentials import is_secret_name, with_column_names
from seamkit.core.redaction import recognise, redact
from seamkit.network.error_replies import ErrorForm
from seamkit.services.postgres.activity import log_entries
from seamkit.services.postgres.admin import Connection
from seamkit.spi.lease import OWN_PREFIX

#: Gives the columns of a table.
ColumnsOf = Callable[[str], Sequence[str]]
#: How many statements a trace has, and how many characters of each and in all.
TRACE_LENGTH = 1000
_LONGEST = 2000
_MOST_CHARACTERS = 100_000
_FAILING_ROW = re.compile(r'relation ("[^"\n]+").*\nDETAIL:  Failing row contains \((.*)\)\.')
_ERROR = ("ERROR:", "FATAL:", "PANIC:")
_ERROR_DETAIL = ("DETAIL:", "HINT:", "QUERY:", "CONTEXT:", "STATEMENT:")
#: The fields of an error's reply that the log would show too.
_FIELDS = {"D": "DETAIL", "H": "HINT", "q": "QUERY", "W": "CONTEXT"}
#: These end every connection, whichever database they come from.
_CRASH = re.compile(r"PANIC:|LOG:  .* \(PID \d+\) was terminated by signal")
_COLUMNS = """
    select attname from pg_attribute where attnum > 0 and not attisdropped and attrelid in (
        select oid from pg_class where relname = (parse_ident(%(table)s))[cardinality(parse_ident(%(table)s))]
        order by oid = to_regclass(%(table)s) desc nulls last limit 1)
    order by attnum
"""
_SESSIONS = """
    select pid, application_name, state, round(extract(epoch from clock_timestamp() - xact_start), 1), query,
        pg_blocking_pids(pid),
        array(select distinct mode || ' on ' || coalesce(relation::regclass::text, locktype) from pg_locks l
              where l.pid = a.pid and granted and locktype in ('relation', 'advisory')
              and mode <> 'AccessShareLock' and relation::regclass::text is distinct from %s
              and not exists (select from pg_index where indexrelid = relation))
    from pg_stat_activity a
    where datname = current_database() and usesysid is not null and pid <> pg_backend_pid() order by pid
"""
_NOT_CODE = re.compile(r"""("[^"]*")|\be'(?:[^'\\]|\\.)*+'|'[^']*+'|--[^\n]*|/\*.*?(?:\*/|\Z)""", re.S)
_SELECT_LIST = re.compile(r'(?<!")\bselect\b(?:"[^"]*"|[^";])*?(?=\b(?:from|select)\b|;|\Z)')
_TABLE_PLACE = re.compile(
    r"(?:\b(?:from|join|into|update|table|view|truncate|copy|using|only|lock)\b|,)"
    r'(?=[\s(]*+(?:(?:"[^"]+"|[\w$]+)\.)*+("[^"]+"|[\w$]+))'
)
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200
_SHORT.maxlist = _SHORT.maxtuple = _SHORT.maxdict = 50


def table_names(statement: str) -> list[str]:
    """The words that stand where a table's name can, in lower case. Literals and comments are skipped."""
    code = _NOT_CODE.sub(lambda found: found[1] or " ", statement.lower())
    return _TABLE_PLACE.findall(_SELECT_LIST.sub("select ", code))


def columns_of(connection: Connection, table: str) -> list[str]:
    """The columns of a table, named as a statement names it. Empty where there is no such table."""
    with suppress(psycopg.Error):
        return [name for (name,) in connection.execute(_COLUMNS, {"table": table})]
    return []


def logged_errors(log: str, database: str | None, columns: ColumnsOf) -> list[str]:
    """The errors of every connection to `database`, or to any, each with its details and its statement."""
    errors: list[list[str]] = []
    # By process: the error whose details may follow, and the latest statement with its parameters.
    unfinished: dict[int, list[str]] = {}
    latest: dict[int, list[str]] = {}
    for time, pid, its_database, text, is_statement in log_entries(log):
        is_ours = its_database and database in (None, its_database)
        if _CRASH.match(text) or (is_ours and text.startswith(_ERROR)):
            unfinished[pid] = [f"{time} [{pid}] {text}"]
            errors.append(unfinished[pid])
        elif pid in unfinished and text.startswith(_ERROR_DETAIL):
            statement, *parameters = latest.get(pid, [""])
            # A statement whose parameters are refused is not logged, so those would be an earlier one's.
            has_run = text == f"STATEMENT:  {statement}" and "portal" not in unfinished[pid][-1]
            unfinished[pid] += [text, *(parameters if has_run else [])]
        elif pid in latest and text.lower().startswith("detail:  parameters:"):
            latest[pid].append(text)
        else:
            unfinished.pop(pid, None)
            if is_statement:
                latest[pid] = [text]
    texts = [text for error in errors if f"STATEMENT:  {OWN_PREFIX}" not in (text := "\n".join(error))]
    return _safe_to_show(texts, columns)


def error_form(database: str) -> ErrorForm:
    """Finds the errors that a bridged server sends to the clients of `database`."""
    client = rf"(?!.*\0application_name\0seamkit\0).*\0database\0{re.escape(database)}\0"
    return ErrorForm(client, start=r"\0V(?=ERROR\0|FATAL\0)", rest=r"(.*?)\0\0")


def replied_errors(replies: Iterable[str], columns: ColumnsOf) -> list[str]:
    """What `error_form` has found, as the log would have it. A reply does not hold the statement."""
    texts = []
    for reply in replies:
        severity, *rest = reply.split("\0")
        fields = {field[:1]: field[1:] for field in rest}
        details = [f"{name}:  {fields[letter]}" for letter, name in _FIELDS.items() if letter in fields]
        texts.append("\n".join([f"{severity}:  {fields.get('M', '')}", *details]))
    return _safe_to_show(texts, columns)


def _safe_to_show(texts: list[str], columns: ColumnsOf) -> list[str]:
    _recognise_failing_rows("\n".join(texts), columns)
    return [_naming_secret_columns(text, columns).replace("\n", "\n    ") for text in texts]


def logged_statements(log: str, database: str, columns: ColumnsOf) -> str:
    """The SQL trace from the server's log, which covers every connection to `database`."""
    found = list(log_entries(log, database))
    _recognise_failing_rows("\n".join(entry.text for entry in found[-TRACE_LENGTH:]), columns)
    return _last_that_fit([f"{entry.time} [{entry.pid}] {entry.text}" for entry in found], columns)


def _recognise_failing_rows(text: str, columns: ColumnsOf) -> None:
    """The server shows a refused row whole and without its columns' names, also after a COPY or an UPDATE."""
    for table, row in _FAILING_ROW.findall(text):
        names, values = columns(table), row.split(", ")
        if len(names) != len(values):  # A value has a comma, so any part may be the secret.
            values = [row] * len(names)
        for name, value in zip(names, values, strict=True):
            if is_secret_name(name):
                recognise(value.removesuffix("..."))


def traced_statements(trace: Iterable[tuple[str, Any]], columns: ColumnsOf) -> str:
    """The SQL trace of the lease's own connections, for a server whose log cannot be read."""
    lines = []
    for sql, params in trace:
        _recognise_parameters(with_column_names(sql, columns), params)
        lines.append(sql.strip() + (f"  -- {_SHORT.repr(params)}" if params else ""))
    return _last_that_fit(lines, columns)


def _recognise_parameters(sql: str, params: Any) -> None:
    """Write the values into the statement, where `redact` can tell which of them are secrets."""
    if isinstance(params, list | tuple | dict):
        values = dict(params) if isinstance(params, dict) else dict(enumerate(params))
        positions = count()

        def literal(placeholder: re.Match[str]) -> str:
            text = str(values.get(placeholder[1] or next(positions), ""))
            return "'" + text.replace("'", "''") + "'"

        redact(re.sub(r"%(?:\((\w+)\))?[sbt]", literal, sql)[:_MOST_CHARACTERS])


def _last_that_fit(statements: list[str], columns: ColumnsOf) -> str:
    """Join the last statements that fit in a report. Only those are redacted, because that is slow."""
    shown, room = [], _MOST_CHARACTERS
    for text in reversed(statements[-TRACE_LENGTH:]):
        text = _naming_secret_columns(text, columns)
        if len(text) > _LONGEST:  # Redacted before the cut, which could leave half a secret.
            text = f"{redact(text[: 2 * _LONGEST])[:_LONGEST]} ... ({len(text)} characters)"
        room -= len(text)
        if room < 0:
            break
        shown.append(text)
    if len(shown) < len(statements):
        shown.append("(earlier statements are left out)")
    return redact("\n".join(reversed(shown)))


def _naming_secret_columns(text: str, columns: ColumnsOf) -> str:
    """Add the column names to an INSERT that gives none, if one of them is a secret's."""
    return with_column_names(
        text, lambda table: columns(table) if any(map(is_secret_name, columns(table))) else []
    )


def locks(connection: Connection, hidden_table: str, columns: ColumnsOf) -> dict[str, str]:
    """The report's sections on blocked queries, and on connections that hold locks."""
    sessions = connection.execute(_SESSIONS, [hidden_table]).fetchall()
    blockers = {pid for session in sessions for pid in session[5]}
    blocked, holders = [], []
    for pid, application, state, seconds, query, blocked_by, held in sessions:
        query = _naming_secret_columns(query or "", columns)
        who = f"connection {pid}" + (f" ({application})" if application else "")
        if blocked_by:
            blocked.append(f"{who} has waited {seconds} s for {', '.join(map(str, blocked_by))}: {query}")
        elif held or pid in blockers:
            holders.append(f"{who}, {state}, holds {', '.join(held) or 'a lock'}; last statement: {query}")
    return {"blocked queries": "\n".join(blocked), "lock holders": "\n".join(holders)}
