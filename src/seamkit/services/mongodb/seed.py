"""The steps that fill a lease's database once: files of documents, a dump, or a program."""

import gzip
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import bson
from bson import json_util
from bson.errors import BSONError
from bson.raw_bson import RawBSONDocument
from pymongo.database import Database
from pymongo.errors import BulkWriteError, PyMongoError

from seamkit.config.validation import invalid
from seamkit.core.errors import SeamkitError
from seamkit.services.mongodb import MongoConfig
from seamkit.services.mongodb.admin import Address, collection_options
from seamkit.services.mongodb.reset import RAW, CollectionCopy, secondary_indexes
from seamkit.services.mongodb.traits import TRAITS
from seamkit.spi import LeaseRequest
from seamkit.sql import programs
from seamkit.sql.steps import ScriptError, Step

_FILE = re.compile(r"(?i)(?P<name>[^.].*?)\.(?P<kind>metadata\.json|json|jsonl|ndjson|bson)(?P<gzip>\.gz)?")
_BLANK = re.compile(r"\s*")
_FORMATS = 'Name .json files or a folder that mongodump wrote. For a script write { command = "..." }.'


class _SeedCollection(NamedTuple):
    file: str
    collection: str
    copy: CollectionCopy


class Seed:
    """A service's seed. Making one reads its files, so that a mistake shows before a server starts."""

    def __init__(self, key: str, config: MongoConfig, root: Path) -> None:
        self._key = key
        self._config = config
        self._root = root
        self._steps: list[Step | _SeedCollection] = []
        for step in config.seed:
            self._steps += self._read(step.path) if step.path else [step]

    def run(self, database: Database[Any], address: Address, request: LeaseRequest) -> None:
        """Load the files into `database`, and run the programs with `address` as their URL."""
        for step in self._steps:
            try:
                if isinstance(step, _SeedCollection):
                    _load(step, database)
                else:
                    programs.run(step, address, self._root, request, {}, self._config, TRAITS)
            except ScriptError as error:
                raise self._failed(error.where, error.message, error.remedy) from None

    def _read(self, name: str) -> list[_SeedCollection]:
        path, setting = self._root / name, f"tool.seamkit.services.{self._key}.seed"
        if not path.exists():
            raise invalid(f"{setting}: there is no file or folder {name!r} in {self._root}", _FORMATS)
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        if scripts := [file.name for file in files if file.suffix.lower() == ".js"]:
            raise invalid(f"{setting}: {scripts[0]} needs mongosh, which seamkit does not have", _FORMATS)
        # prelude.json is mongodump's note of the server's version.
        named = [
            (file, _FILE.fullmatch(file.name)) for file in files if not file.name.startswith("prelude.json")
        ]
        found = [(file, match) for file, match in named if match and file.is_file()]
        if not found:
            raise invalid(f"{setting}: {name!r} holds no documents", _FORMATS)
        parts = []
        # A collection's options must be there before its documents.
        for file, match in sorted(found, key=lambda pair: pair[1]["kind"] != "metadata.json"):
            shown = str(Path(name, file.name)) if path.is_dir() else name
            try:
                content = gzip.decompress(file.read_bytes()) if match["gzip"] else file.read_bytes()
                for collection, copy in _parse(match["name"], match["kind"].lower(), content):
                    parts.append(_SeedCollection(shown, collection, copy))
            except (OSError, EOFError, ValueError, TypeError, ArithmeticError, BSONError) as error:
                remedy = "Write it as mongoexport does: Extended JSON in UTF-8, with no comments."
                raise self._failed(shown, str(error), remedy) from None
        return parts

    def _failed(self, where: str, message: str, remedy: str) -> SeamkitError:
        cause = f"the seed of {self._key} failed at {where}"
        return SeamkitError("INTEGRATION.MONGODB.SEED_FAILED", cause, message, remedy)


def _parse(name: str, kind: str, content: bytes) -> Iterator[tuple[str, CollectionCopy]]:
    """The collections in one file, with their names. `name` is the file's own, without its ending."""
    if kind == "bson":
        yield name, CollectionCopy(documents=bson.decode_all(content, RAW))
        return
    values = list(_values(content.decode("utf-8-sig")))
    if kind == "metadata.json":
        [metadata] = values
        indexes = [
            {key: value for key, value in index.items() if key != "ns"}
            for index in secondary_indexes(metadata.get("indexes", ()))
        ]
        yield name, CollectionCopy(metadata.get("options", {}), indexes)
    elif kind == "json" and len(values) == 1 and _is_by_collection(values[0]):
        for collection, documents in values[0].items():
            yield collection, _copy_of_documents(documents)
    else:
        documents = []
        for value in values:
            documents += value if isinstance(value, list) else [value]
        yield name, _copy_of_documents(documents)


def _values(text: str) -> Iterator[Any]:
    """Each JSON value in a text. mongoexport writes one after another, unless it is asked for an array."""
    decoder = json.JSONDecoder(object_pairs_hook=json_util.object_pairs_hook)
    end = 0
    while (blank := _BLANK.match(text, end)) and blank.end() < len(text):
        value, end = decoder.raw_decode(text, blank.end())
        yield value


def _is_by_collection(value: object) -> bool:
    """Whether a file's one value has the form `{"collection": [document, ...], ...}`."""
    return isinstance(value, dict) and all(
        isinstance(items, list) and all(isinstance(item, dict) for item in items) for items in value.values()
    )


def _copy_of_documents(values: list[Any]) -> CollectionCopy:
    for number, value in enumerate(values, 1):
        if not isinstance(value, dict):
            raise ValueError(f"document {number} is not an object")
    return CollectionCopy(documents=[RawBSONDocument(bson.encode(value), RAW) for value in values])


def _load(part: _SeedCollection, database: Database[Any]) -> None:
    try:
        collection = database[part.collection]
        if existing := collection_options(database, part.collection):
            replace(part.copy, options=existing[part.collection]).fill(collection, part.copy.indexes)
        else:
            part.copy.create(collection)
    except BulkWriteError as error:
        first = error.details["writeErrors"][0]
        where = f"{part.file}, document {first['index'] + 1} of {part.collection}"
        raise ScriptError(where, first["errmsg"], "Correct that document.") from None
    except PyMongoError as error:
        raise ScriptError(part.file, str(error), "Correct the collection's name or options.") from None
