"""What a reset loads into the new namespace: the `.surql` scripts, and then a checkpoint's dump.

Scripts are read once, and run after each test. A dump is the server's own export, kept in this process.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from seamkit.config.validation import invalid
from seamkit.core.errors import SeamkitError
from seamkit.services.surrealdb.admin import Refused, Root
from seamkit.services.surrealdb.ownership import Namespace
from seamkit.spi import Owner
from seamkit.sql import layouts
from seamkit.sql.steps import ScriptError

# What INFO FOR ROOT calls each kind of login, and what REMOVE does.
_LOGINS = {"users": "USER", "accesses": "ACCESS"}
_EMPTY_DATABASE = "USE NS $ns; REMOVE DATABASE IF EXISTS $db; DEFINE DATABASE $db"

_CODES = {"migrations": "INTEGRATION.SURREALDB.MIGRATION_FAILED", "seed": "INTEGRATION.SURREALDB.SEED_FAILED"}
_STAY_INSIDE = "seamkit chooses the namespace and database: take out `USE`, and what needs a root user."


@dataclass(frozen=True)
class Script:
    """One `.surql` file of the service `key`. `stage` is "migrations" or "seed"."""

    key: str
    stage: str
    name: str
    text: str

    def run(self, namespace: Namespace) -> None:
        """Run the file in the namespace. It must end in the database that tests get."""
        try:
            results = namespace.query(self.text, {})
        except Refused as error:
            remedy = _STAY_INSIDE if error.kind == "NotAllowed" else ""
            raise self._failed(error.statement, str(error), remedy) from None
        # The server allows `USE DB shop`, but tests would then find their database empty.
        used = [result["database"] for result in results if _is_result_of_use(result)]
        if used and used[-1] != namespace.database:
            message = f"It ends in the database {used[-1]!r}, but tests get {namespace.database!r}."
            raise self._failed(None, message, _STAY_INSIDE)

    def _failed(self, statement: int | None, message: str, remedy: str) -> SeamkitError:
        where = f"{self.name}, statement {statement}" if statement else self.name
        cause = f"the {self.stage} of {self.key} failed at {where}"
        return SeamkitError(_CODES[self.stage], cause, message, remedy)


def read_scripts(key: str, stage: str, paths: Sequence[str], root: Path) -> list[Script]:
    """Read the files of one stage, in the order in which they run."""
    setting = f"tool.seamkit.services.{key}.{stage}"
    scripts = []
    for path in paths:
        if not (root / path).exists():
            raise invalid(f"{setting}: there is no file or folder {path!r} in {root}")
        try:
            found = layouts.read_scripts(root / path, root, suffix=".surql")
        except ScriptError as error:
            raise invalid(f"{setting}: {error.where}: {error.message}") from None
        if not found and any((root / path).rglob("*.sql")):
            raise invalid(f"{setting}: {path!r} holds .sql files and no .surql file", "Rename them.")
        scripts += [Script(key, stage, script.name, script.text) for script in found]
    return scripts


def _is_result_of_use(result: object) -> bool:
    return isinstance(result, dict) and result.keys() == {"namespace", "database"}


class Dump(NamedTuple):
    """The exported databases of some namespaces."""

    #: SurrealQL, by namespace and database.
    exports: dict[str, dict[str, str]]
    #: The kind and name of each root user and root access method. Only for a whole server.
    logins: frozenset[tuple[str, str]] = frozenset()


def dump_namespaces(root: Root, names: Iterable[str]) -> Dump:
    """Export every database of these namespaces."""
    databases = {ns: root.query("USE NS $ns; INFO FOR NS", ns=ns)[-1]["databases"] for ns in names}
    return Dump({ns: {db: root.export(ns, db) for db in databases[ns]} for ns in databases})


def dump_server(root: Root) -> Dump:
    """Export every database, and list the root logins."""
    namespaces, logins = _namespaces_and_logins(root)
    return dump_namespaces(root, namespaces)._replace(logins=logins)


def clear_server(root: Root, kept: Dump, but: str) -> None:
    """Remove every namespace `but` one, and the root logins that `kept` lacks, from a dedicated server."""
    namespaces, logins = _namespaces_and_logins(root)
    for name in namespaces - {but}:
        root.query("REMOVE NAMESPACE IF EXISTS $name", name=name)
    for kind, name in logins - kept.logins:
        root.query(f"REMOVE {kind} IF EXISTS $name ON ROOT", name=name)


def load_dump(root: Root, dump: Dump) -> None:
    """Replace each of the dump's databases with its export."""
    for ns, databases in dump.exports.items():
        root.query("DEFINE NAMESPACE IF NOT EXISTS $ns", ns=ns)
        for db, text in databases.items():
            root.query(_EMPTY_DATABASE, ns=ns, db=db)
            root.load(ns, db, text)


def outside_leases(root: Root) -> set[str]:
    """Name the root logins, and the namespaces that are no lease's, for an error message."""
    logins = {f"the root {kind.lower()} {name}" for kind, name in _namespaces_and_logins(root)[1]}
    return logins | {f"the namespace {name}" for name in _unmarked_namespaces(root)}


def holds_data(root: Root) -> bool:
    """Whether the server has a table outside the leases, or a root login besides the one in use."""
    if _namespaces_and_logins(root)[1] - {("USER", root.user)}:
        return True
    return any(
        root.query("USE NS $ns; USE DB $db; INFO FOR DB", ns=ns, db=db)[-1]["tables"]
        for ns in _unmarked_namespaces(root)
        for db in root.query("USE NS $ns; INFO FOR NS", ns=ns)[-1]["databases"]
    )


def _unmarked_namespaces(root: Root) -> list[str]:
    namespaces = root.query("INFO FOR ROOT STRUCTURE")[0]["namespaces"]
    return [namespace["name"] for namespace in namespaces if not Owner.from_mark(namespace.get("comment"))]


def _namespaces_and_logins(root: Root) -> tuple[set[str], frozenset[tuple[str, str]]]:
    [info] = root.query("INFO FOR ROOT")
    logins = frozenset((kind, name) for section, kind in _LOGINS.items() for name in info[section])
    return set(info["namespaces"]), logins
