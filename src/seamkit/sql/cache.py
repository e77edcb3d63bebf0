"""Keeps what migrations made on disk: for the other workers of a run, and for later runs.

An entry takes its name only once it is whole, and has a checksum, so a kill leaves nothing that is used.
Old entries are deleted, but only from these folders and only if their names begin with `seamkit_`.
What a program reads is known only after it has run. So a record of each build lists its inputs, and a
result is used again only while all the inputs of its record are as they were.
"""

import gzip
import hashlib
import json
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from seamkit.core.clock import wall_time

MOST_BYTES = 1 << 30
MOST_ENTRIES = 100
MOST_RECORDS = 300
_SUFFIX = ".gz"
_RECORD_SUFFIX = ".json"
_HASH_LENGTH = 24
_NOT_STORABLE = "not storable: "

#: For each file of the project, the jumps from line to line that ran. coverage.py calls them arcs.
Arcs = dict[str, list[list[int]]]


class NotStorable(Exception):
    """Why a server's state cannot be stored, or does not come back the same."""


@dataclass
class Record:
    """The inputs that one build of a template used, and what the gate needs to know of that build."""

    #: The fingerprint of each input.
    inputs: dict[str, str] = field(default_factory=dict)
    arcs: Arcs = field(default_factory=dict)
    #: By migration file, the tables that the server saw change. None where the gate was not watching.
    tables: dict[str, list[str]] | None = None

    def name_for(self, key: str) -> str:
        """The name of the build's result: `key`, with another hash at its end."""
        digest = hashlib.sha256(json.dumps([key, self.inputs], sort_keys=True).encode()).hexdigest()
        return key[:-_HASH_LENGTH] + digest[:_HASH_LENGTH]

    def save(self, key: str, folders: Sequence[Path]) -> None:
        """Write the record to the first folder that takes it. Without one, the steps just run again."""
        name = f"{key}.{self.name_for(key)[-_HASH_LENGTH:]}{_RECORD_SUFFIX}"
        for folder in folders:
            with suppress(OSError):
                _write_atomically(folder / name, json.dumps(asdict(self)).encode())
                return

    @classmethod
    def find(cls, key: str, folders: Sequence[Path], fingerprint: Callable[[str], str]) -> "Record | None":
        """The latest record under `key` whose inputs are all as they were."""
        files = [file for folder in folders for file in _newest_first(folder, f"{key}.*{_RECORD_SUFFIX}")]
        for _, file in files:
            with suppress(OSError, ValueError, TypeError, AttributeError):  # It is gone, or damaged.
                record = cls(**json.loads(file.read_bytes()))
                if all(fingerprint(name) == recorded for name, recorded in record.inputs.items()):
                    with suppress(OSError):
                        os.utime(file)
                    return record
        return None


@dataclass(frozen=True)
class TemplateCache:
    """The folders in which one service's template is looked for."""

    #: Shared by this run's workers, where each has a server of its own.
    run_folder: Path | None
    #: Kept between runs.
    folder: Path | None
    #: Whether what earlier runs left is ignored.
    rebuild: bool
    notice: Callable[[str], None]
    #: Gives the name of the entry for a key, or None while the inputs of its steps are not known.
    full_name: Callable[[str], str | None] = lambda key: key

    @property
    def is_used(self) -> bool:
        """Whether results are stored at all."""
        return bool(self._folders)

    def fill(
        self, key: str, build: Callable[[], None], dump: Callable[[], str | None], load: Callable[[str], None]
    ) -> None:
        """Call `load` with the stored form, or else `build`, and store what `dump` recorded gives.

        `dump` and `load` may raise `NotStorable`; `load` must recorded leave the server ready for `build`.
        """
        stored = self._read(key)
        if stored is None:
            with self._lock(key):
                stored = self._read(key)
                if stored is None:
                    build()
                    self._store(key, dump)
                    return
        if stored.startswith(_NOT_STORABLE):
            self._explain(stored.removeprefix(_NOT_STORABLE))
        else:
            try:
                load(stored)
                return
            except NotStorable as error:
                self._note_not_storable(key, error)
        build()

    @property
    def _folders(self) -> list[Path]:
        return [folder for folder in (self.run_folder, self.folder) if folder]

    def _read(self, key: str) -> str | None:
        if (name := self.full_name(key)) is None:
            return None
        for folder in filter(None, (self.run_folder, None if self.rebuild else self.folder)):
            file = folder / f"{name}{_SUFFIX}"
            with suppress(OSError, EOFError, zlib.error):
                text = gzip.decompress(file.read_bytes()).decode()
                with suppress(OSError):
                    os.utime(file)  # The least recently used goes first.
                if text:
                    return text
        return None

    @contextmanager
    def _lock(self, key: str) -> Iterator[None]:
        """Make others wait while this process builds. The system frees the lock if it is killed."""
        from filelock import FileLock

        with ExitStack() as locks:
            for folder in self._folders:
                with suppress(OSError):  # Writing the entry will say so.
                    folder.mkdir(parents=True, exist_ok=True)
                    locks.enter_context(FileLock(folder / f"{key}.lock"))
            yield

    def _store(self, key: str, dump: Callable[[], str | None]) -> None:
        try:
            if text := dump():
                self._write(key, text)
        except NotStorable as error:
            self._note_not_storable(key, error)

    def _note_not_storable(self, key: str, error: NotStorable) -> None:
        """Store the reason in the dump's place, so that later runs do not try again."""
        self._write(key, f"{_NOT_STORABLE}{error}")
        self._explain(str(error))

    def _explain(self, reason: str) -> None:
        self.notice(f"its migrations run on each new server, because their result cannot be stored: {reason}")

    def _write(self, key: str, text: str) -> None:
        name, content = self.full_name(key), gzip.compress(text.encode(), compresslevel=1)
        for folder in self._folders:
            try:
                _write_atomically(folder / f"{name}{_SUFFIX}", content)
            except OSError as error:
                self.notice(f"its template could not be stored in {folder}: {error.strerror}")


def _write_atomically(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    # Private to the user: it holds the seed's rows, or hashes of passwords and variables.
    with tempfile.NamedTemporaryFile(
        dir=file.parent, prefix=file.stem, suffix=".draft", delete=False
    ) as draft:
        draft.write(content)
    Path(draft.name).replace(file)
    _prune(file.parent)


def _newest_first(folder: Path, pattern: str) -> list[tuple[os.stat_result, Path]]:
    files = []
    for file in folder.glob(pattern):
        with suppress(FileNotFoundError):  # Another run is pruning.
            files.append((file.stat(), file))
    return sorted(files, key=lambda found: -found[0].st_mtime)


def _prune(folder: Path) -> None:
    entries = records = size = 0
    for status, file in _newest_first(folder, "seamkit_*"):
        if file.suffix == _SUFFIX:
            entries, size = entries + 1, size + status.st_size
            unwanted = entries > MOST_ENTRIES or size > MOST_BYTES
        elif file.suffix == _RECORD_SUFFIX:
            records += 1
            unwanted = records > MOST_RECORDS
        else:
            unwanted = file.suffix in (".lock", ".draft") and wall_time() - status.st_mtime > 3600
        if unwanted:
            file.unlink(missing_ok=True)
