"""Which tables and views a change to a migration concerns.

The server says which tables each file changed. The text is read only for what the server cannot say: which
of those an edit is about, and which belong to a file that some other code carried out.
"""

import ast
import re
from collections.abc import Iterator, Mapping, Set

from seamkit.gates.changes import changed_statements
from seamkit.gates.source import parse
from seamkit.sql.sqlfiles import forward_part
from seamkit.sql.steps import Script, ScriptError

_DOWN_FILE = re.compile(
    r"(?i)(^|/)((down|revert|verify|rollback)[/.]|U\d[\d._]*__)|[._](down|rollback|undo)\.\w+$"
)
_NOT_CODE = re.compile(r"--[^\n]*|/\*.*?(?:\*/|\Z)|'(?:[^']|'')*+'|(\$\w*\$).*?(?:\1|\Z)", re.S)
_HIDES_ITS_TABLES = re.compile(r"(do|select|call|with|execute|perform)\b")
_PART = r'(?:"[^"]+"|`[^`]+`|\w+)'
_NAME = rf"(?:{_PART}\.)*({_PART})"
_KIND = r"(?:table|(?:materialized )?view)"
_IF = r"(?:if (?:not )?exists |overwrite )?(?:only )?"
_RENAME = re.compile(rf"alter {_KIND} {_IF}{_NAME} rename to {_NAME}")
_DROP = re.compile(rf"(?:drop|remove) {_KIND} {_IF}(.*)")
_TRUNCATE = re.compile(r"truncate (?:table )?(?:only )?(.*?)(?: restart| continue| cascade| restrict|$)")
_DO_BLOCK = re.compile(r"(?ims)^[ \t]*do\s+(\$\w*\$)(.*?)\1")
_STEP_IN_BLOCK = re.compile(r"(?i)\b(begin|then|else|loop)\b")
_TEMPORARY = re.compile(rf"create (?:\w+ )?temp(?:orary)? {_KIND} {_IF}{_NAME}")
_CHANGES = tuple(
    re.compile(pattern + _NAME)
    for pattern in (
        rf"create table {_IF}\S+ partition of ",
        rf"(?:create (?:or replace |unlogged |foreign |recursive )*|alter |define ){_KIND} {_IF}",
        r"(?:create (?:or replace |unique |constraint )*|alter |drop )(?:index|trigger|policy) "
        r"(?:.*? )??on (?:only )?",
        r"define (?:field|index|event) .*? on (?:table )?",
        r"(?:insert into|delete from|update|merge into) (?:only )?",
    )
)
# A migration tool's own records.
_BOOKKEEPING = re.compile(r"schema_(migrations?|versions?)|alembic_version|_?migrations?(_\w+)?")


class MigratedTables:
    """The tables that migrations name in their SQL.

    Add the migrations in their order. A table that a later one drops is forgotten, since no test can touch
    it.
    """

    def __init__(self) -> None:
        #: By path: lower-case names, without their schema.
        self.by_file: dict[str, set[str]] = {}

    def add(self, path: str, old: str, new: str) -> None:
        """Note the statements of `new` that `old` lacks."""
        names = self.by_file.setdefault(path, set())
        temporary: set[str] = set()
        for statement in _new_statements(old, new):
            gone = set()
            if found := _RENAME.match(statement):
                gone = {_unquoted(found[1])}
                names.add(_unquoted(found[2]))
            elif found := _DROP.match(statement):
                gone = {_unquoted(name) for name in re.findall(_NAME, found[1])}
            elif found := _TRUNCATE.match(statement):
                names |= {_unquoted(name) for name in re.findall(_NAME, found[1])} - temporary
            elif found := _TEMPORARY.match(statement):
                temporary.add(_unquoted(found[1]))
            elif found := next(filter(None, (change.match(statement) for change in _CHANGES)), None):
                name = _unquoted(found[1])
                if not _BOOKKEEPING.fullmatch(name) and name not in temporary:
                    names.add(name)
            for tables in self.by_file.values():
                tables -= gone


def sql_in(path: str, source: bytes) -> str:
    """The SQL that a migration may run forward. In Python, that is its strings."""
    if path.endswith(".py"):
        return ";\n".join(_strings(parse(source)))
    return "" if _DOWN_FILE.search(path) else source.decode("utf-8-sig", errors="replace")


def changed_tables(
    path: str, old: bytes, new: bytes, named: set[str], seen: Mapping[str, set[str]] | None
) -> set[str]:
    """The tables that a test must touch for this change to a migration.

    `named` are those that the new SQL names. `seen` gives, by file, those that the server saw change, and
    is None if no server watched.
    """
    if seen is None:
        return named
    own = seen.get(path, set())
    changed = {name for name in own or seen.get("", set()) if not _BOOKKEEPING.fullmatch(name)}
    if own and not old:
        return changed
    if path.endswith(".py"):
        lines = changed_statements(old, new)
        strings = {text.lower() for text in _strings(parse(new), lines)}
        return changed & (named | strings) or (changed if own else set())
    before, after = sql_in(path, old), sql_in(path, new)
    if any(map(_HIDES_ITS_TABLES.match, _new_statements(before, after))):
        added = "\n".join(set(after.splitlines()) - set(before.splitlines()))
        named = named | {name for name in changed if mentions(_words(added), name)}
        named |= {name for name in own & changed if not mentions(_words(after), name)}
    # Where the file ran as a step, the server knows better than the text.
    return named & changed if path in seen else named


def _words(text: str) -> set[str]:
    """The words of a text, in lower case."""
    return set(re.findall(r"[^\W\d][\w$]*", text.lower()))


def mentions(found: Set[str], table: str) -> bool:
    """Whether the table is among these words or names. A quoted name can have several words."""
    return table in found or _words(table) <= found


def _strings(node: ast.AST, lines: Set[int] | None = None, statement: int = 0) -> Iterator[str]:
    """The string literals outside any function that undoes the migration.

    With `lines`, only those of the statements that start on these lines.
    """
    if isinstance(node, ast.stmt):
        statement = node.lineno
        if getattr(node, "name", "") in ("downgrade", "down", "rollback"):
            return
    if (
        isinstance(node, ast.Constant)
        and isinstance(node.value, str)
        and (lines is None or statement in lines)
    ):
        yield node.value
    for child in ast.iter_child_nodes(node):
        yield from _strings(child, lines, statement)


def _new_statements(old: str, new: str) -> list[str]:
    known = set(_statements(old))
    return [statement for statement in _statements(new) if statement not in known]


def _statements(source: str) -> Iterator[str]:
    """The forward statements of a script, in lower case and without comments."""
    try:
        text = forward_part(Script("", source)).text
    except ScriptError:
        text = ""  # There is no telling which part runs.
    # A DO block runs at once, so its statements count as the file's own.
    text = _DO_BLOCK.sub(lambda block: _STEP_IN_BLOCK.sub(";", block[2]), text)
    # A literal stands in by its hash, so that a change to it is a change, and a semicolon in it is none.
    code = _NOT_CODE.sub(lambda found: " " if found[0][0] in "-/" else f" '{hash(found[0])}' ", text)
    return (" ".join(statement.lower().split()) for statement in code.split(";"))


def _unquoted(name: str) -> str:
    return name.strip('"`')
