"""Reads SQL migration files, and leaves out whatever undoes a migration.

`Reader` lists and reads files. `plain_entries` orders a folder that belongs to no known tool, and
`forward_part` removes a file's down section. Where a file's purpose is in doubt, they raise an error.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from seamkit.sql.steps import PLACEHOLDER, Script, ScriptError, blanked

_NEVER_MIGRATIONS = ("__pycache__", "node_modules")
# The comments of dbmate, goose, sql-migrate, yoyo, Atlas, tern, sqlx and graphile-migrate.
_NO_TRANSACTION = r"""(?x)^[ \t]*--[-! \t]*(
    migrate:up\b.*\btransaction:false | \+goose[ ]no[ ]transaction | \+migrate[ ]up\b.*\bnotransaction
  | transactional\s*:\s*false | atlas:txmode[ ]none | tern:[ ]disable-tx | no-transaction )"""


class Reader:
    """Lists folders and reads scripts, each file once. `suffix` is the ending of a script's name."""

    def __init__(self, root: Path, suffix: str, placeholders: Mapping[str, str]) -> None:
        self.root = root
        self.suffix = suffix
        self.placeholders = placeholders
        self._texts: dict[Path, str] = {}

    def name(self, path: Path) -> str:
        """The path as messages show it, from the project's root."""
        return os.path.relpath(path, self.root)

    def children(self, folder: Path) -> list[Path]:
        """The folder's entries by name, without hidden ones. Empty where there is no such folder."""
        found = folder.iterdir() if folder.is_dir() else ()
        return sorted(path for path in found if path.name[0] != "." and path.name not in _NEVER_MIGRATIONS)

    def files(self, folder: Path) -> list[Path]:
        """The files in the folder and in its subfolders."""
        nested = (self.files(path) if path.is_dir() else [path] for path in self.children(folder))
        return [file for files in nested for file in files]

    def is_script(self, path: Path) -> bool:
        """Whether the path is a file in the server's language."""
        return path.suffix.lower() == self.suffix and not path.is_dir()

    def scripts_in(self, folder: Path) -> list[Path]:
        """The scripts directly in the folder."""
        return [path for path in self.children(folder) if self.is_script(path)]

    def text(self, file: Path) -> str:
        """The whole file."""
        if file not in self._texts:
            try:
                text = file.read_bytes().decode("utf-8-sig")  # A literal may hold a carriage return.
            except UnicodeDecodeError as error:
                raise ScriptError(self.name(file), f"The file is not UTF-8: {error}") from None
            except OSError as error:
                raise ScriptError(self.name(file), f"The file cannot be read: {error.strerror}") from None
            if "\0" in text:
                raise ScriptError(self.name(file), "The file is not UTF-8 text: it holds a NUL byte.")
            self._texts[file] = text
        return self._texts[file]

    def any_holds(self, files: list[Path], pattern: str) -> bool:
        """Whether a line of one of the files matches, whatever its case."""
        return any(re.search(pattern, self.text(file), re.I | re.M) for file in files)

    def script(self, file: Path, built_in: Mapping[str, str] | None = None) -> Script:
        """The part of the file that migrates forward, with its placeholders filled in.

        A tool that has placeholders passes those that it provides as `built_in`. Then any placeholder
        without a value is an error.
        """
        script = _with_goose_variables(
            forward_part(Script(self.name(file), self.text(file))), self.placeholders
        )
        if built_in is None and re.search(r"(?im)^--\s*property\b.*\bname:", script.text):
            built_in = {}
        values = {**(built_in or {}), **self.placeholders}
        known = {name.lower() for name in values}
        unknown = (found for found in PLACEHOLDER.finditer(script.text) if found[1].lower() not in known)
        if built_in is not None and (found := next(unknown, None)):
            raise ScriptError(
                script.place(found.start()),
                f"The placeholder {found[0]} has no value.",
                f'Give the step placeholders = {{ "{found[1]}" = "..." }}.'
                f' The value "{found[0]}" keeps the text as it is.',
            )
        if self._wants_no_transaction(file):
            script = replace(script, in_transaction=False)
        return script.filled(values) if values else script

    def _wants_no_transaction(self, file: Path) -> bool:
        """Whether a comment says so, or Flyway's or Diesel's settings for the file."""
        settings = filter(
            Path.is_file, (file.with_name(f"{file.name}.conf"), file.with_name("metadata.toml"))
        )
        return self.any_holds([file], _NO_TRANSACTION) or self.any_holds(
            list(settings), r"^\s*(executeInTransaction|run_in_transaction)\s*=\s*false"
        )

    def refusal(self, path: Path | str, why: str, command: str = "...") -> ScriptError:
        """The error for a file that only the project's own tool can run rightly."""
        return ScriptError(
            path if isinstance(path, str) else self.name(path),
            why,
            f'Run the folder with its own tool, in a step such as {{ command = "{command}" }}.'
            " Or list the files to run, each as a step.",
        )


_UNDO = "(?:down|downgrade|undo|rollback|revert)"
_UNDO_STEM = re.compile(rf"(?i)(^|\.){_UNDO}$|^\d+\.undo\.|^U\d[\d._]*__")
_UNDO_WORD = re.compile(rf"(?i)(?<![a-z]){_UNDO}(?![a-z])")
_FORWARD_WORD = re.compile(r"(?i)(?<![a-z])(up|upgrade|do|apply|deploy|forward)(?![a-z])")
_UNDO_FOLDER = re.compile(rf"(?i)_?{_UNDO}s?")
_SHELVED_FOLDER = re.compile(r"(?i)_*(archived?|old|backups?|deprecated|drafts?|disabled)")
_OTHER_FOLDER = re.compile(r"(?i)tests?|verify|callbacks|(run)?(before|after)[a-z]+")
_TEARDOWN_NAME = re.compile(r"(?i)(drop|teardown|clean(up)?|reset|uninstall)([_-].*)?\.\w+")
_DIALECT = re.compile(
    r"(?i)(?<![a-z])(postgres(ql)?|pg|mysql|mariadb|sqlite3?|h2|mssql|oracle|cockroach)(?![a-z])"
)
_VERSION = re.compile(r"(?i)v?(\d+(?:[._]\d+)*)")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d(?:-\d+)?|\d{8,}")

_NUMBERED = re.compile(r"(?i)\d|[VB]\d[\d._]*__|R__|(\w|version|migration)?_?\d{3}|(up|migration)\.")
_NEVER_RUN = re.compile(
    r"(?i).*(\.(md|txt|rst|adoc|html|pdf|png|svg|jpe?g|log|out|bak|orig|rej|swp|pyc|map|d\.ts|sum|md5|sha256"
    r"|skip|disabled|example|conf)|~|snapshot\.json|_test\.go)"
)
_OTHER_SQL = re.compile(r"(?i).*\.(psql|pgsql|plpgsql|ddl|dml|dump|sql\.\w+)")
CODE_SUFFIXES = (".py", ".js", ".cjs", ".mjs", ".ts", ".go", ".rb", ".java", ".kt", ".sh")
MIGRATION_CODE = re.compile(
    rb"(?m)^from yoyo import .*\bstep\b|^(steps ?= ?\[\s*)?(yoyo\.)?step\("
    rb"|\bMigrationInterface\b|\basync up\(|\bup ?: ?(async|function|\()"
    rb"|^down_revision\b|^(async )?def (up|upgrade)\("
    rb"|\(migrations\.Migration\)|\bBaseJavaMigration\b|<<-?\W?EOSQL"
    rb"|\bexports\.up\b|^export (async )?(function|const) up\b|\bgoose\.Add"
)


def plain_entries(folder: Path, reader: Reader) -> list[Path]:
    """The folder's forward scripts and its subfolders, in order."""
    refuse_other_steps(reader.children(folder), reader)
    folders = [
        path
        for path in reader.children(folder)
        if path.is_dir() and not _UNDO_FOLDER.fullmatch(path.name) and not _holds_snapshots(path, reader)
    ]
    for path in folders:
        if _SHELVED_FOLDER.fullmatch(path.name) and _has_scripts(path, reader):
            raise reader.refusal(path, "This folder seems to hold migrations that no longer run.")
        if _OTHER_FOLDER.fullmatch(path.name) and _has_scripts(path, reader):
            raise reader.refusal(path, "This folder seems to hold checks or hooks, and no migrations.")
    for path in (folder / "schema.sql", folder / "structure.sql"):
        if path.exists() and _has_scripts(folder / "migrations", reader):
            raise reader.refusal(path, "This may be the start or the result of the migrations beside it.")
    databases = [path for path in folders if any(path.glob(f"{'[0-9]' * 13}_*/up.sql"))]
    if len(databases) > 1:
        why = f"This and {databases[0].name} are Hasura's migrations for two databases. Name one of them."
        raise reader.refusal(databases[1], why, "hasura migrate apply")
    ordered = _with_timestamps_checked(by_number([*forward_files(folder, reader), *folders]), reader)
    for before, path in pairwise(ordered):
        is_named = reader.is_script(path) and _TEARDOWN_NAME.fullmatch(path.name)
        if is_named and not reader.any_holds([path], r"^\s*create\s"):
            raise reader.refusal(path, f"This has no number, and may undo {before.name}.")
    return ordered


def forward_files(folder: Path, reader: Reader) -> list[Path]:
    """The scripts directly in the folder, by name, without those that undo another."""
    files = reader.scripts_in(folder)
    others = [file.stem for file in files if not _UNDO_WORD.search(file.stem)]
    twins = {_without(_FORWARD_WORD, stem) for stem in others}
    twins |= {version[0] for stem in others if (version := re.match(r"\d+", stem))}
    # `7_scale_down.sql` is a migration, unless `7_scale_up.sql` or `7_scale.sql` is beside it.
    kept = [
        file
        for file in files
        if not _UNDO_STEM.search(file.stem)
        and not (_UNDO_WORD.search(file.stem) and _without(_UNDO_WORD, file.stem) in twins)
    ]
    for file in kept:
        if (number := re.match(rf"(?i)(\d+)[_.-]+{_UNDO}[_.-]", file.name)) and number[1] in twins:
            raise reader.refusal(file, "This seems to undo the migration that has the same number.")
    return kept


def by_number(paths: Iterable[Path]) -> list[Path]:
    """The paths by their version numbers, and then those that have no number."""
    return sorted(paths, key=_order)


def refuse_other_steps(paths: Iterable[Path], reader: Reader, command: str = "...") -> None:
    """Raise for a file that is a migration, but not in a form that seamkit runs, or for another server."""
    seen: dict[Path, Path] = {}
    for path in paths:
        if _DIALECT.search(path.name) and (reader.is_script(path) or _has_scripts(path, reader)):
            twin = seen.setdefault(path.with_name(_DIALECT.sub("*", path.name)), path)
            if twin != path:
                raise reader.refusal(path, f"This and {twin.name} are for different servers.", command)
        if path.is_file() and not reader.is_script(path) and _is_migration(path):
            why = f"This is a migration, but no {reader.suffix} file, so seamkit cannot run it."
            raise reader.refusal(path, why, command)


def _has_scripts(folder: Path, reader: Reader) -> bool:
    return any(map(reader.is_script, reader.files(folder)))


def _is_migration(file: Path) -> bool:
    if _NEVER_RUN.fullmatch(file.name) or _UNDO_STEM.search(file.stem):
        return False
    if (file.parent / "sqls" / f"{file.stem}-up.sql").exists():  # db-migrate's wrapper of that file.
        return False
    if _NUMBERED.match(file.name) or _OTHER_SQL.fullmatch(file.name):
        return True
    if file.suffix == ".sh" and "initdb" in file.parent.name:  # The Postgres image runs these.
        return True
    return file.suffix in CODE_SUFFIXES and bool(MIGRATION_CODE.search(file.read_bytes()))


def _holds_snapshots(folder: Path, reader: Reader) -> bool:
    named = folder.name in ("meta", "definitions", "snapshots")
    return named and all(file.suffix == ".json" for file in reader.files(folder))


def _without(word: re.Pattern[str], stem: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", word.sub("", stem)))


def _order(path: Path) -> tuple[object, ...]:
    version = _VERSION.match(path.name)
    numbers = [int(part) for part in re.split("[._]", version[1])] if version else []
    pieces = re.split(r"(\d+)", (path.name if path.is_dir() else path.stem).lower())
    natural = [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]
    return not version, numbers, natural, path.name


def _with_timestamps_checked(paths: list[Path], reader: Reader) -> list[Path]:
    """Tools disagree on timestamps of unlike lengths: some compare them as numbers, and some as text."""
    stamps = {path: found[0].replace("-", "") for path in paths if (found := _TIMESTAMP.match(path.name))}
    as_text = sorted(stamps, key=stamps.__getitem__)
    if as_text == list(stamps):
        return paths
    if len(stamps) == len(paths) and len(set(map(len, stamps.values()))) == 1:
        return as_text  # Diesel writes the same length with dashes and without.
    first, second = next(pair for pair in zip(stamps, as_text, strict=True) if pair[0] != pair[1])
    why = f"Its timestamp is before that of {second.name} as a number, but after it as text."
    raise reader.refusal(first, f"{why} Give both the same length.")


# The section markers of dbmate, goose and sql-migrate, Play, MyBatis and dbdeploy, and tern.
_TOOL_MARKER = re.compile(
    r"""(?imx)^[ \t]*(?:
        (?P<up> --\s*(?:migrate:|\+(?:goose|migrate)[ \t]+)up\b | (?:--|\#).*!Ups\b )
      | --\s*(?:migrate:|\+(?:goose|migrate)[ \t]+)down\b | (?:--|\#).*!Downs\b
      | --[ \t]*//[ \t]*@UNDO\b | ----[ ]create[ ]above[ ]/[ ]drop[ ]below[ ]----
    ).*"""
)
_ATLAS_ARCHIVE = re.compile(r"(?m)^-- (?:(?P<up>migration\.sql)|\S+) --\r?$")
# A comment that is no more than a heading, as node-pg-migrate and many small tools have them.
_HEADING = re.compile(
    r"""(?ix)/\*[ ]*(?:(?P<block>up)|down)[ ]*\*/ | --[^\w\n]*(?:
        (?:(?:migrat(?:e|ion)|micrate|rambler|\d+)[^\w\n]+)?
        (?:(?P<up>ups?|upgrade|apply|forward)|downs?|downgrade|undo|rollback|revert)
        (?:[ ](?:migration|script|section))?(?:[ ]\(\w+\))?[^\w\n]*$
      | down[ ]?[:(-].*$(?=\s*drop\b)
      | (?:(?P<node>up)|down)[ \t]+migration.*
    )""",
    re.MULTILINE,
)
# What is never closed runs to the end, or each further opener would search the whole rest again.
_COMMENT_OR_QUOTED = re.compile(
    r"--[^\r\n]*|/\*.*?(?:\*/|\Z)|'[^']*'|\$\$.*?\$\$|(\$[^\W\d]\w*\$).*?(?:\1|\Z)", re.DOTALL
)
_QUOTED_OR_RETURN = re.compile(rf"{_COMMENT_OR_QUOTED.pattern}|\r", re.DOTALL)
_MAY_BE_A_HEADING = re.compile(r"(?im)^[ \t]*(--|/\*).*(up|apply|forward|down|undo|rollback|revert)")
# These end a statement that has no semicolon.
_BREAKS = re.compile(r"(?im)--> statement-breakpoint|^--\s*\+(?:goose|migrate) StatementEnd\b.*")


def forward_part(script: Script) -> Script:
    """The script without its down sections."""
    text = script.text
    if "\n" not in text:  # Carriage returns alone may end its lines.
        text = _QUOTED_OR_RETURN.sub(lambda found: "\n" if found[0] == "\r" else found[0], text)
    text = _BREAKS.sub(";", text)
    script = replace(script, text=text)
    if re.match(r"\s*-- atlas:txtar\b", text):
        markers = list(_ATLAS_ARCHIVE.finditer(text))
    else:
        markers = list(_TOOL_MARKER.finditer(text)) or _headings(script)
    kept, position, forward = [], 0, True
    for marker in markers:
        part = text[position : marker.start()]
        kept += [part if forward else blanked(part), blanked(marker[0])]
        position, forward = marker.end(), _is_up(marker)
    text = "".join([*kept, text[position:] if forward else blanked(text[position:])])
    if any("!Ups" in marker[0] for marker in markers):
        # Play has comments of its own kind, and doubles a semicolon that ends no statement.
        text = re.sub(r"(?m)^#.*", "", text).replace(";;", ";")
    return replace(script, text=text)


def _headings(script: Script) -> list[re.Match[str]]:
    """The comments that divide a file into up and down. A lone "down" may be prose, so it raises."""
    text = script.text
    found = list(_outside_quotes(text)) if _MAY_BE_A_HEADING.search(text) else []
    if any(map(_is_up, found)):
        return found
    for heading in found:
        if _has_statements(text[: heading.start()]) and _has_statements(text[heading.start() :]):
            raise ScriptError(
                script.place(heading.start()),
                "The statements after this comment seem to undo the migration.",
                'If they do, write "-- migrate:down" here, or run the folder\'s own tool in a step such as'
                ' { command = "..." }. If they are meant to run, reword the comment.',
            )
    return []


def _outside_quotes(text: str) -> Iterator[re.Match[str]]:
    for token in _COMMENT_OR_QUOTED.finditer(text):
        start = token.start()
        heading = _HEADING.match(text, start)
        if heading and not text[text.rfind("\n", 0, start) + 1 : start].strip():
            yield heading


def _is_up(marker: re.Match[str]) -> bool:
    return any(map(marker.groupdict().get, ("up", "node", "block")))


def has_several_statements(text: str) -> bool:
    """Whether anything but comments follows the first statement."""
    return bool(re.search(r";\s*\w", _COMMENT_OR_QUOTED.sub("", text)))


def _has_statements(text: str) -> bool:
    return bool(re.search(r"\w", _COMMENT_OR_QUOTED.sub("", text)))


_ENVSUB = re.compile(r"(?i)--\s*\+goose\s+envsub (on|off)\s*$")
_ESCAPES = {"$$": "$", "\\$": "$", "\\\\": "\\\\"}
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
# An escape, `$NAME`, or `${...}` with up to two further levels inside.
_EXPANSION = re.compile(
    rf"\\\\|[\\$]\$|\${_NAME}|\$\{{(?:\\.|\$\{{(?:\$\{{[^}}]*\}}|[^}}])*+\}}|[^}}])*+\}}?"
)
_VARIABLE = re.compile(
    rf"""(?x)\$\{{? (?P<count>\#(?={_NAME}\}}))? (?P<name>{_NAME})
    (?: (?P<colon>:?)(?P<test>[-+?])(?P<word>.*)\}}
      | :[ ]*(?P<start>-?\d+)?(?::[ ]*(?P<length>-?\d+))?\}} | \}}? )"""
)


def _with_goose_variables(script: Script, placeholders: Mapping[str, str]) -> Script:
    """Fill in the environment's variables after `ENVSUB ON`, as goose does. A placeholder wins over one."""
    if not re.search(r"(?i)\benvsub on\b", script.text):
        return script
    given = {name.lower(): value for name, value in placeholders.items()}
    lines, is_on = script.text.split("\n"), False
    for index, line in enumerate(lines):
        if switch := _ENVSUB.match(line):
            is_on, lines[index] = switch[1].lower() == "on", ""  # It may stand inside a function's body.
        elif is_on and not line.lstrip().startswith("--"):
            try:
                lines[index] = _expand(line, lambda name: given.get(name.lower(), os.environ.get(name)))
            except ValueError as error:
                remedy = "Set the variable, or give it in the step's `placeholders`. Write $$ for a plain $."
                raise ScriptError(f"{script.name}:{index + 1}", str(error), remedy) from None
    return replace(script, text="\n".join(lines))


def _expand(text: str, look_up: Callable[[str], str | None]) -> str:
    def replacement(found: re.Match[str]) -> str:
        if found[0] in _ESCAPES:
            return _ESCAPES[found[0]]
        if not (variable := _VARIABLE.fullmatch(found[0])) or (found[0][1] == "{" and found[0][-1] != "}"):
            raise ValueError(f"goose cannot fill in {found[0]}.")
        value, test = look_up(variable["name"]), variable["test"]
        is_set = bool(value) if variable["colon"] else value is not None
        if test == "?" and not is_set:
            raise ValueError(f"The variable {variable['name']} has no value. {variable['word']}".strip())
        if test == ("+" if is_set else "-"):
            return _expand(variable["word"].replace("\\}", "}"), look_up)
        value, start = value or "", int(variable["start"] or 0)
        if variable["count"]:
            return str(len(value))
        if test == "+" or start < -len(value):
            return ""
        return value[start:][: int(variable["length"] or len(value))]

    return _EXPANSION.sub(replacement, text)
