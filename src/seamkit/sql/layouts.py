"""Recognises which tool a migrations folder belongs to, and orders its files as that tool would.

Every file is run in that tool's order, or known to be irrelevant, or named in a `ScriptError`. Each tool has
a function here, which returns None for a folder that is not that tool's. `_LAYOUTS`, at the end, lists them.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from seamkit.config.limits import Unreadable
from seamkit.config.yaml_reader import read_values
from seamkit.sql.sqlfiles import (
    Reader,
    by_number,
    forward_files,
    has_several_statements,
    plain_entries,
    refuse_other_steps,
)
from seamkit.sql.steps import Script, ScriptError, blanked


def read_scripts(
    path: Path, root: Path, placeholders: Mapping[str, str] | None = None, suffix: str = ".sql"
) -> list[Script]:
    """What runs of a file or folder, in order. Scripts are named by their paths from `root`."""
    scripts = _read(path, Reader(root, suffix, placeholders or {}))
    return [part for script in scripts for part in _liquibase_changesets(script)]


def _read(path: Path, reader: Reader) -> list[Script]:
    if not path.is_dir():
        script = reader.script(path)
        return [_in_transaction(script) if path.name == "up.sql" else script]  # Diesel's or Hasura's.
    for layout in _LAYOUTS:
        if (scripts := layout(path, reader)) is not None:
            return list(map(_in_transaction, scripts)) if layout in _WITH_TRANSACTIONS else scripts
    return [script for entry in plain_entries(path, reader) for script in _read(entry, reader)]


def _in_transaction(script: Script) -> Script:
    """The script of a tool that begins a transaction for each file, unless the file asks for none."""
    return replace(script, in_transaction=script.in_transaction is not False)


def _as_one_query(script: Script) -> Script:
    """The script of a tool that sends each file whole. Postgres runs several statements in a transaction."""
    return _in_transaction(script) if has_several_statements(script.text) else script


Scripts = list[Script] | None


def _sqitch(folder: Path, reader: Reader) -> Scripts:
    """The deploy scripts of the changes in the plan."""
    top = folder.parent if folder.name == "deploy" else folder
    plans = [file for file in reader.children(top) if file.suffix == ".plan"]
    if len(plans) != 1 or not (top / "deploy").is_dir():
        if (top / "deploy").is_dir() and (top / "revert").is_dir() and (top / "verify").is_dir():
            why = "This is a Sqitch project, but no single plan beside it gives the order."
            raise reader.refusal(top / "deploy", why, "sqitch deploy")
        return None
    names = re.findall(r"(?m)^[ \t]*\+?[ \t]*([^\s%#]\S*)", reader.text(plans[0]))
    files = []
    for position, name in enumerate(names):
        if name[0] == "-":
            raise reader.refusal(plans[0], "This Sqitch plan reverts a change.", "sqitch deploy")
        if name[0] != "@":
            # A change that is reworked later keeps its script under a tag between the two.
            later = names[position + 1 :]
            tags = [tag for tag in later[: later.index(name)] if tag[0] == "@"] if name in later else [""]
            choices = [top / "deploy" / f"{name}{tag}.sql" for tag in tags]
            if not any(map(Path.exists, choices)):
                raise reader.refusal(plans[0], f"Sqitch's change {name} has no script.", "sqitch deploy")
            files.append(next(filter(Path.exists, choices)))
    return [replace(reader.script(file), in_transaction=False) for file in files]


def _drizzle(folder: Path, reader: Reader) -> Scripts:
    """The entries of the journal."""
    journal = folder / "meta" / "_journal.json"
    if not journal.exists():
        return None
    try:
        files = [folder / f"{entry['tag']}.sql" for entry in json.loads(reader.text(journal))["entries"]]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise reader.refusal(journal, f"The journal is unusable: {error!r}", "drizzle-kit migrate") from None
    for file in forward_files(folder, reader):
        if file not in files:
            why = "Drizzle's journal does not list this file, so Drizzle would not run it."
            raise reader.refusal(file, why, "drizzle-kit migrate")
    return [reader.script(file) for file in files]


def _prisma(folder: Path, reader: Reader) -> Scripts:
    """Each subfolder's migration.sql, in the order of the names as text."""
    if (folder / "schema.prisma").exists() and (folder / "migrations" / "migration_lock.toml").exists():
        folder /= "migrations"
    if not (folder / "migration_lock.toml").exists():
        return None
    if stray := forward_files(folder, reader):
        raise reader.refusal(stray[0], "Prisma would not run a file in this place.", "prisma migrate deploy")
    files = [path / "migration.sql" for path in reader.children(folder)]
    return [_as_one_query(reader.script(file)) for file in files if file.exists()]


def _supabase(folder: Path, reader: Reader) -> Scripts:
    """The migrations in the order of their names as text. The project's own folder adds roles and a seed."""
    if folder.name == "supabase" and (folder / "migrations").is_dir():
        roles, seed = (
            [file] if file.exists() else [] for file in (folder / "roles.sql", folder / "seed.sql")
        )
        migrations = _supabase(folder / "migrations", reader) or []
        return [*map(reader.script, roles), *migrations, *map(reader.script, seed)]
    if folder.parts[-2:] != ("supabase", "migrations"):
        return None
    return [reader.script(file) for file in _flat_folder(folder, reader, "supabase migration up", r"\d+_")]


def _graphile_migrate(folder: Path, reader: Reader) -> Scripts:
    """What is committed, and then the current migration."""
    committed = reader.scripts_in(folder / "committed")
    current = [file for file in reader.scripts_in(folder) if file.name == "current.sql"]
    if not reader.any_holds(committed, r"^--! Hash:") and not (current and (folder / "committed").is_dir()):
        return None
    command = "graphile-migrate migrate"
    files = [*committed, *current, *by_number(reader.scripts_in(folder / "current"))]
    for file in filter(reader.is_script, reader.files(folder)):
        if file not in files and not file.is_relative_to(folder / "fixtures"):
            raise reader.refusal(file, "Only graphile-migrate's settings say when this file runs.", command)
        if file in files and reader.any_holds([file], r"^--!\s*include\s|(?<!:):DATABASE_[A-Z]"):
            raise reader.refusal(file, "It has an include or a placeholder of graphile-migrate.", command)
    return [reader.script(file) for file in files]


def _surrealdb_migrations(folder: Path, reader: Reader) -> Scripts:
    """Schemas, then events, then migrations."""
    parts = [folder / name for name in ("schemas", "events", "migrations")]
    found = [file for file in reader.files(folder) if reader.is_script(file)] if parts[0].is_dir() else []
    if reader.suffix != ".surql" or not found or not all(set(parts) & set(file.parents) for file in found):
        return None
    files = [file for part in parts[:2] for file in found if part in file.parents]
    return [reader.script(file) for file in (*files, *forward_files(parts[2], reader))]


def _atlas(folder: Path, reader: Reader) -> Scripts:
    """In the order of the names as text, from the latest checkpoint."""
    if not (folder / "atlas.sum").exists():
        return None
    files = _flat_folder(folder, reader, "atlas migrate apply")
    checkpoints = [i for i, file in enumerate(files) if reader.any_holds([file], r"^-- ?atlas:checkpoint\b")]
    return [reader.script(file) for file in files[max(checkpoints, default=0) :]]


def _yoyo(folder: Path, reader: Reader) -> Scripts:
    """In the order of the names as text, but each after those that it depends on."""
    needs = {file.stem: _yoyo_dependencies(reader.text(file)) for file in reader.scripts_in(folder)}
    # Comments that name no file may be prose.
    names_a_file = any(need in needs for needed in needs.values() for need in needed)
    settings = [file for above in (folder.parent, reader.root) for file in above.glob("yoyo.ini")]
    if not (names_a_file or reader.any_holds(settings, rf"^sources\s*=.*\b{re.escape(folder.name)}/?(\s|$)")):
        return None
    files = {file.stem: file for file in _flat_folder(folder, reader, "yoyo apply --batch")}
    ordered: list[str] = []
    while waiting := [name for name in files if name not in ordered]:
        waiting.sort(key=lambda name: name.startswith("post-apply"))
        ready = next((name for name in waiting if set(needs[name]).isdisjoint(waiting)), None)
        if ready is None:
            raise reader.refusal(files[waiting[0]], "Its dependencies form a circle.", "yoyo apply --batch")
        ordered.append(ready)
    return [reader.script(files[name]) for name in ordered]


def _yoyo_dependencies(text: str) -> list[str]:
    """Only the comments before the first statement count."""
    lines = takewhile(lambda line: line.strip()[:2] in ("", "--"), text.splitlines())
    return " ".join(re.findall(r"(?m)^\s*--\s*depends\s*:(.*)", "\n".join(lines))).split()


def _mybatis(folder: Path, reader: Reader) -> Scripts:
    """The bootstrap script, and then the others by number."""
    if not reader.any_holds(reader.scripts_in(folder), r"^--\s*//\s*@UNDO"):
        return None
    files = by_number(_flat_folder(folder, reader, "migrate up"))
    files.sort(key=lambda file: file.name != "bootstrap.sql")
    return [reader.script(file, {"changelog": "CHANGELOG"}) for file in files]


def _tern(folder: Path, reader: Reader) -> Scripts:
    """The numbered files. Any other is there for templates to include."""
    files = [file for file in reader.scripts_in(folder) if re.match(r"\d+_", file.name)]
    if not files or not ((folder / "tern.conf").exists() or reader.any_holds(files, "^---- create above / ")):
        return None
    scripts = [reader.script(file) for file in by_number(files)]
    for script in scripts:
        if found := re.search(r"\{\{-?\s*([.$]|(template|env|if|range|install_snapshot)\b)", script.text):
            raise reader.refusal(script.place(found.start()), "This is a template of tern's.", "tern migrate")
    return scripts


def _by_comments_or_names(folder: Path, reader: Reader) -> Scripts:
    """dbmate, goose, sql-migrate and golang-migrate, which read no subfolder."""
    files, sent = reader.scripts_in(folder), _in_transaction
    if reader.any_holds(files, r"^--\s*migrate:up\b"):
        return [sent(reader.script(file)) for file in _flat_folder(folder, reader, "dbmate up", r"\d")]
    if reader.any_holds(files, r"^--\s*\+goose up\b"):
        command, named = "goose up", r"\d+_"
    elif reader.any_holds(files, r"^--\s*\+migrate up\b"):
        command, named = "sql-migrate up", ""
    elif any(re.fullmatch(r"\d+_.*\.up\.sql", file.name) for file in files):
        command, named, sent = "migrate -path migrations -database {url} up", r"\d+_", _as_one_query
    else:
        return None
    return [sent(reader.script(file)) for file in by_number(_flat_folder(folder, reader, command, named))]


def _flat_folder(folder: Path, reader: Reader, command: str, named: str = "") -> list[Path]:
    """The forward scripts of a tool that reads no subfolder, and only names that begin as `named` does."""
    refuse_other_steps(reader.children(folder), reader, command)
    files = forward_files(folder, reader)
    for file in files:
        if not re.match(named, file.name):
            raise reader.refusal(file, "The folder's own tool would not run a file with this name.", command)
    return files


_FLYWAY = "flyway migrate"
_FLYWAY_NAME = re.compile(
    r"""(?x)(?:
        (?P<kind>[VBU])(?P<version>\d+(?:[._]\d+)*) | (?P<repeatable>R)(?=__)
      | (?P<event>createSchema | (?:before|after)
            (?:Each)?(?:Migrate|Undo|Clean|Info|Validate|Baseline|Repair|Connect|Versioned|Repeatables
              |CreateSchema|Deploy|Prepare)(?:[A-Z][a-z]+)*)
    )(?:__(?P<description>.*))?"""
)
_ONE_STATEMENT = ("beforeEachMigrateStatement", "afterEachMigrateStatement")
_NO_PLACEHOLDERS = re.compile(rb"(?im)^[^#\n]*placeholder-?replacement\s*[=:]\s*false")
#: The recipe fills these in when the database is known.
_FILLED_AT_RUN_TIME = {
    f"flyway:{name}": f"${{flyway:{name}}}" for name in ("database", "defaultSchema", "user", "timestamp")
}


def _flyway(path: Path, reader: Reader) -> list[Script] | None:
    """Versions count across subfolders. The latest baseline takes the place of the versions up to it."""
    files = reader.files(path)
    names = {file: _FLYWAY_NAME.fullmatch(file.stem) for file in files if reader.is_script(file)}
    known = {file: name for file, name in names.items() if name}
    if not _is_flyways(path, known, len(names)):
        return None
    refuse_other_steps(files, reader, _FLYWAY)
    for file in files:
        name = _FLYWAY_NAME.fullmatch(file.stem)
        if file in names and not name:
            why = "The other files are Flyway's, and Flyway would not run one with this name."
            raise reader.refusal(file, why, _FLYWAY)
        if name and (name["event"] in _ONE_STATEMENT or (name["event"] and file.suffix in (".sh", ".py"))):
            raise reader.refusal(file, "seamkit does not run this kind of Flyway callback.", _FLYWAY)
    described = sorted(known, key=lambda file: (known[file]["description"] or "").replace("_", " "))
    replacing = not any(
        _NO_PLACEHOLDERS.search(file.read_bytes()) for file in _flyway_settings(path, reader.root)
    )

    def callbacks(*events: str) -> list[Path]:
        return [file for event in events for file in described if known[file]["event"] == event]

    def with_callbacks(migrations: list[Path]) -> list[list[Path]]:
        return [
            [*callbacks("beforeEachMigrate"), file, *callbacks("afterEachMigrate")] for file in migrations
        ]

    repeatable = [file for file in described if known[file]["repeatable"]]
    sessions = [
        callbacks("beforeValidate", "afterValidate", "beforeMigrate"),
        *with_callbacks(_flyway_versioned(known, reader)),
        callbacks("afterVersioned", "beforeRepeatables") if repeatable else callbacks("afterVersioned"),
        *with_callbacks(repeatable),
        callbacks("afterMigrateApplied", "afterMigrate"),
    ]
    return [
        replace(_flyway_script(file, reader, replacing), same_session=position > 0)
        for session in filter(None, sessions)
        for position, file in enumerate([*callbacks("afterConnect"), *session])
    ]


def _is_flyways(path: Path, known: dict[Path, re.Match[str]], scripts: int) -> bool:
    tops = {file.relative_to(path).parts[0] for file in known}
    if not known or (len(tops) == 1 and (path / tops.pop()).is_dir()):
        return False  # Where one subfolder has them all, that one is Flyway's.
    versioned = any(name["kind"] and name["description"] is not None for name in known.values())
    return versioned or len(known) == scripts


def _flyway_versioned(known: dict[Path, re.Match[str]], reader: Reader) -> list[Path]:
    by_kind: dict[str, dict[tuple[int, ...], Path]] = {"V": {}, "B": {}, "U": {}}
    for file, name in known.items():
        if name["kind"]:
            version = tuple(map(int, re.split("[._]", re.sub(r"([._]0+)+$", "", name["version"]))))
            if (other := by_kind[name["kind"]].setdefault(version, file)) != file:
                raise reader.refusal(file, f"{reader.name(other)} has the same version.", _FLYWAY)
    baseline = max(by_kind["B"], default=())
    for version, file in by_kind["U"].items():
        if version > baseline and version not in by_kind["V"]:
            raise reader.refusal(file, "To Flyway this undoes a missing version, but refinery would run it.")
    later = [file for version, file in sorted(by_kind["V"].items()) if version > baseline]
    return [by_kind["B"][baseline], *later] if baseline else later


def _flyway_script(file: Path, reader: Reader, replacing: bool) -> Script:
    own = file.with_name(f"{file.name}.conf")
    if own.exists():
        if reader.any_holds([own], r"^\s*shouldExecute\s*=(?!\s*true\s*$)"):
            raise reader.refusal(own, "seamkit does not evaluate shouldExecute.", _FLYWAY)
        replacing = replacing and not _NO_PLACEHOLDERS.search(own.read_bytes())
    built_in = {
        "flyway:table": "flyway_schema_history",
        "flyway:filename": file.name,
    }
    return reader.script(file, built_in | _FILLED_AT_RUN_TIME if replacing else None)


def _flyway_settings(path: Path, root: Path) -> list[Path]:
    """Flyway's and Spring's own configuration files, from the folder up to the project's root."""
    folders = [path, *(parent for parent in path.parents if parent.is_relative_to(root))]
    patterns = ("flyway.conf", "flyway.toml", "application.properties", "application.y*ml")
    return [file for folder in folders for pattern in patterns for file in folder.glob(pattern)]


_LIQUIBASE = "liquibase update"
_LIQUIBASE_REMEDY = f'Run the folder with its own tool, in a step such as {{ command = "{_LIQUIBASE}" }}.'
_FORMATS = (".xml", ".yaml", ".yml", ".json")
_REMARKS = ("comment", "rollback", "validCheckSum", "tagDatabase")
#: Attributes by which Liquibase may leave a change out.
_CONDITIONS = {"dbms", "ignore", "context", "contexts", "contextFilter", "labels", "filter", "endsWithFilter"}
_FORMATTED = re.compile(r"(?i)\s*--\s*liquibase\s+formatted\s+sql")
_UNSUPPORTED = re.compile(
    r"(?im)^--\s*(ignoreLines:|include(All)?\s+(file|path):|changeset\s.*\s(context(Filter)?:\S*@|runWith:))"
)


class _Node(NamedTuple):
    """An element of a Liquibase changelog, whether that is XML, YAML or JSON."""

    tag: str
    attributes: dict[str, str]
    children: list["_Node"]


def _liquibase(folder: Path, reader: Reader) -> list[Script] | None:
    """The SQL files that the folder's main changelog includes."""
    logs = [file for file in reader.children(folder) if _is_changelog(file)]
    if not logs:
        return None
    try:
        reached = {log: list(_included(log, reader, set())) for log in logs}
    except RecursionError:
        raise reader.refusal(logs[0], "This changelog is nested too deeply.", _LIQUIBASE) from None
    main = [log for log in logs if not any(log in files[1:] for files in reached.values())]
    if len(main) != 1:
        raise reader.refusal(logs[-1], "The folder has several Liquibase changelogs.", _LIQUIBASE)
    scripts = [reader.script(file) for file in reached[main[0]] if reader.is_script(file)]
    # Where a changeset does without a transaction, each file's own statements decide.
    has_exception = reader.any_holds(reached[main[0]], r"runInTransaction\W+false")
    return scripts if has_exception else list(map(_in_transaction, scripts))


def _liquibase_changesets(script: Script) -> list[Script]:
    """A formatted SQL changelog as a script for each changeset that runs. Any other script stays whole."""
    if not _FORMATTED.match(script.text):
        return [script]
    if found := _UNSUPPORTED.search(script.text):
        raise ScriptError(
            script.place(found.start()), "seamkit does not evaluate this line.", _LIQUIBASE_REMEDY
        )
    parts: list[Script] = []
    before = ""
    for text in re.split(r"(?im)^(?=--\s*changeset\s)", script.text):
        heading = text.partition("\n")[0]
        options = {name.lower(): value for name, value in re.findall(r'\s(\w+):"?([^\s"]*)', heading)}
        if options.get("ignore") != "true":
            if delimiter := options.get("enddelimiter"):
                text = re.sub(rf"(?im)^[ \t]*{re.escape(delimiter)}[ \t\r]*$", ";", text)
            in_transaction = options.get("runintransaction") != "false"
            part = replace(
                script, text=before + text, same_session=bool(parts), in_transaction=in_transaction
            )
            parts.append(replace(part, only_if=_conditions(part, options.get("dbms"))))
        before += blanked(text)
    return parts


def _conditions(part: Script, dbms: str | None) -> tuple[tuple[str, str], ...]:
    """A changeset's `dbms` and preconditions, as the queries of `Script.only_if`."""
    conditions = []
    if dbms and dbms != "all":
        names = re.findall(r"!?\w+", dbms.lower())
        tests = {name: f"lower(version()) like '{name.lstrip('!')}%'" for name in names}
        wanted = " or ".join(test for name, test in tests.items() if name[0] != "!") or "true"
        unwanted = "".join(f" and not {test}" for name, test in tests.items() if name[0] == "!")
        conditions.append((f"select case when ({wanted}){unwanted} then 1 else 0 end", "1"))
    if re.search(r"(?im)^--\s*preconditions\s.*onFail:(MARK_RAN|CONTINUE)", part.text):
        for found in re.finditer(r"(?im)^--\s*precondition-([^\r\n]*)", part.text):
            check = re.fullmatch(r"""(?i)sql-check\s+expectedResult:(['"]?)(.*?)\1\s+(.*)""", found[1])
            if not check:
                raise ScriptError(
                    part.place(found.start()), "seamkit does not evaluate this line.", _LIQUIBASE_REMEDY
                )
            conditions.append((check[3], check[2]))
    return tuple(conditions)


def _is_changelog(file: Path) -> bool:
    return file.suffix in _FORMATS and file.is_file() and b"databaseChangeLog" in file.read_bytes()


def _included(file: Path, reader: Reader, seen: set[Path]) -> Iterator[Path]:
    if file in seen:
        return
    seen.add(file)
    yield file
    if reader.is_script(file):
        return
    pending = _nodes(file, reader)
    while pending:
        tag, attributes, children = pending.pop(0)
        if tag in _REMARKS:
            continue
        if tag not in ("changeSet", "include", "includeAll", "sqlFile") or _CONDITIONS & set(attributes):
            what = min(_CONDITIONS & set(attributes), default=tag)
            raise reader.refusal(file, f"seamkit does not run a Liquibase changelog with {what}.", _LIQUIBASE)
        if tag == "changeSet":
            pending[:0] = children
            continue
        path = _find_include(attributes.get("file") or attributes.get("path", ""), file, reader)
        found = sorted(reader.files(path), key=str) if path.is_dir() else [path]
        for inner in found:
            if reader.is_script(inner) or _is_changelog(inner) or inner == path:
                yield from _included(inner, reader, seen)


def _find_include(name: str, log: Path, reader: Reader) -> Path:
    """An included file, looked for beside the changelog and then in each folder above it."""
    relative = re.sub(r"^(classpath\*?:)?/?", "", name)
    for base in log.parents:
        if relative and (base / relative).exists():
            return base / relative
    raise reader.refusal(log, f"The changelog includes {name!r}, which seamkit cannot find.", _LIQUIBASE)


def _nodes(file: Path, reader: Reader) -> list[_Node]:
    try:
        if file.suffix == ".xml":
            return _from_xml(ElementTree.parse(file).getroot()).children
        return _from_yaml(read_values(reader.text(file))["databaseChangeLog"])
    except (ElementTree.ParseError, Unreadable, ValueError, TypeError, KeyError, AttributeError) as error:
        problem = " ".join(str(error).split())
        raise reader.refusal(file, f"seamkit cannot read this changelog: {problem}", _LIQUIBASE) from None


def _from_xml(element: ElementTree.Element) -> _Node:
    return _Node(element.tag.rpartition("}")[2], element.attrib, [_from_xml(child) for child in element])


def _from_yaml(entries: list[dict[str, Any]], *, in_change_set: bool = False) -> list[_Node]:
    """Nothing deeper than a change is looked at, since YAML's aliases can make that part enormous."""
    nodes = []
    for tag, body in (item for entry in entries for item in entry.items()):
        fields = body if isinstance(body, dict) else {}
        guards = [_Node(name, {}, []) for name in ("preConditions", "modifySql") if name in fields]
        attributes = {
            name: "" if isinstance(value, list | dict) else str(value) for name, value in fields.items()
        }
        if in_change_set and fields.get("changes"):
            raise ValueError("it has changes inside a change")
        changes = _from_yaml(fields.get("changes") or [], in_change_set=True)
        nodes.append(_Node(tag, attributes, guards + changes))
    return nodes


#: Tools that leave a file of their own come first, since the others are recognised by weaker signs.
_LAYOUTS = (
    _sqitch,
    _drizzle,
    _prisma,
    _supabase,
    _graphile_migrate,
    _surrealdb_migrations,
    _liquibase,
    _flyway,
    _atlas,
    _yoyo,
    _mybatis,
    _tern,
    _by_comments_or_names,
)
_WITH_TRANSACTIONS = (_drizzle, _graphile_migrate, _atlas, _yoyo, _mybatis, _tern)
