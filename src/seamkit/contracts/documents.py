"""Loads the files of one spec, and resolves the `$ref`s between them. Nothing is ever fetched."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from seamkit.config.limits import PastLimit, Unreadable, decode_text, read_bytes, require_shallow
from seamkit.config.yaml_reader import Trail, read_as_json
from seamkit.contracts import lenient_json
from seamkit.contracts.findings import ContractFinding, unchecked, warning
from seamkit.core.errors import ConfigError, install_remedy

_INVALID = "INTEGRATION.CONTRACTS.SPEC_INVALID"
_VERSION = re.compile(r"[23](\.|$)")
_REMOTE = re.compile(r"(?i)[a-z][a-z0-9+.-]*://|//|\\\\")
# Their values are sample data, where "$ref" may be an ordinary key.
_DATA = frozenset({"example", "examples", "default", "enum", "const", "description"})
# Their keys are names that the author chose, and not keywords.
_NAMED = frozenset({"properties", "responses", "headers", "schemas", "definitions", "$defs", "parameters"})


class Files:
    """Reads a spec's files from disk. The subclass `Revision` reads them from a git commit."""

    def exists(self, path: Path) -> bool:
        """Whether there is such a file."""
        return path.is_file()

    def read(self, path: Path) -> bytes:
        """The file's content. Raises `Unreadable`."""
        return read_bytes(path)

    def name(self, path: Path) -> str:
        """The file's name in messages."""
        return str(path)

    def load(self, path: Path, code: str, lines: dict[Trail, int] | None = None) -> Any:
        """The document, or a `ConfigError` with `code`. `lines` gets the line of each value near the top."""
        try:
            text = decode_text(self.read(path))
            return _load_json(text, lines) if path.suffix.lower() == ".json" else read_as_json(text, lines)
        except PastLimit as problem:
            cause = f"refused {self.name(path)}: {problem}"
            raise ConfigError("INTEGRATION.CONTRACTS.PAST_LIMIT", cause) from None
        except Unreadable as problem:
            raise ConfigError(code, f"cannot read {self.name(path)}: {problem}") from None


ON_DISK = Files()


def _load_json(text: str, lines: dict[Trail, int] | None) -> Any:
    if lines is None:
        try:
            document = json.loads(text)
        except (ValueError, RecursionError):
            lines = {}
        else:
            require_shallow(document)
            return document
    # The slower reader takes comments, and knows lines.
    return lenient_json.Parser(text, lines=lines).parse()


@dataclass(eq=False, slots=True)
class Node:
    """A value of the spec, and its location. A part that is missing or malformed reads as empty."""

    value: Any
    #: Relative to the main file's folder; empty for the main file.
    file: str = ""
    path: str = ""

    @property
    def pointer(self) -> str:
        """The location, as `file#/json/pointer`."""
        return f"{self.file}#{self.path}"

    @property
    def ref_name(self) -> str:
        """The last step of the node's `$ref`, such as `Pet`. Empty if it has none."""
        return str(self.get("$ref") or "").rpartition("/")[2]

    def get(self, key: str) -> Any:
        """The plain value of a member."""
        return self.value.get(key) if isinstance(self.value, dict) else None

    def __getitem__(self, key: str) -> "Node":
        return self._child(key, self.get(key))

    def members(self) -> dict[str, "Node"]:
        """The members by name. Empty unless the value is an object."""
        return {key: self[key] for key in self.value} if isinstance(self.value, dict) else {}

    def elements(self) -> list["Node"]:
        """The items. Empty unless the value is a list."""
        items = self.value if isinstance(self.value, list) else []
        return [self._child(str(index), item) for index, item in enumerate(items)]

    def strings(self) -> list[str]:
        """The strings in a list. A single string counts as a list of one."""
        items = self.value if isinstance(self.value, list) else [self.value]
        return [item for item in items if isinstance(item, str)]

    def _child(self, key: str, value: Any) -> "Node":
        return Node(value, self.file, f"{self.path}/{key.replace('~', '~0').replace('/', '~1')}")


def dangling(name: str, node: Node, at: Trail) -> ContractFinding:
    """The finding that `name` could not be checked, because the `$ref` of `node` leads nowhere."""
    message = f"{name} was not checked: in the spec, $ref {node.get('$ref')!r} leads nowhere"
    return unchecked(message, node.pointer, at, "ERR_CONTRACT_SPEC_FAULT")


class Documents:
    """A spec's main file with the overlay applied, and every file that it refers to."""

    def __init__(self, path: Path, overlay: Path | None = None, files: Files = ON_DISK) -> None:
        self._path = path
        self._source = files
        self.root = Node(files.load(path, _INVALID))
        if not _VERSION.match(str(self.root.get("openapi") or self.root.get("swagger"))):
            raise ConfigError(
                _INVALID,
                f"{files.name(path)} is not a Swagger 2.0 or OpenAPI 3 spec",
                remedy='Name the main file, which has `openapi: 3...` or `swagger: "2.0"`.',
            )
        stale = self._correct(overlay) if overlay else []
        #: By `Node.file`. None for one that does not exist.
        self.files: dict[str, Node | None] = {"": self.root}
        self._targets: dict[tuple[str, str], Node | None] = {}
        self._named: dict[str, Node] = {}
        self.faults = stale + self._scan()

    @property
    def paths(self) -> list[Path]:
        """The main file and every file that it refers to, whether or not that exists."""
        return [self._path.parent / (file or self._path.name) for file in self.files]

    def referred(self, node: Node) -> Node | None:
        """The node that the `$ref` of `node` points to. None if it has none, or that leads nowhere."""
        return self._target(node, ref) if isinstance(ref := node.get("$ref"), str) else None

    def follow(self, node: Node) -> Node:
        """The end of a chain of `$ref`s. Where the chain breaks, the node returned still has its `$ref`."""
        seen = set()
        while (target := self.referred(node)) and node.pointer not in seen:
            seen.add(node.pointer)
            node = target
        return node

    def _target(self, holder: Node, ref: str) -> Node | None:
        key = holder.file, ref
        if key not in self._targets:
            self._targets[key] = self._look_up(holder, ref)
        return self._targets[key]

    def _correct(self, overlay: Path) -> list[ContractFinding]:
        if find_spec("jsonpath") is None:
            raise ConfigError(
                "INTEGRATION.CONTRACTS.EXTRA_MISSING",
                "an overlay needs python-jsonpath, which is not installed",
                remedy=install_remedy("contracts"),
            )
        from seamkit.contracts.overlay import apply_overlay

        self.root.value, stale = apply_overlay(self.root.value, overlay, self._source)
        return stale

    def _look_up(self, holder: Node, ref: str) -> Node | None:
        address, _, fragment = ref.partition("#")
        node = self._named.get(address) or self._file(holder, address)
        if node is None or fragment in ("", "/"):
            return node
        if not fragment.startswith("/") and "/" not in fragment:
            return self._named.get(f"{node.file}#{fragment}") or _descend(node, [fragment])
        return _descend(node, unquote(fragment).removeprefix("/").split("/"))

    def _file(self, holder: Node, address: str) -> Node | None:
        if not address:
            return self.files[holder.file]
        if _REMOTE.match(address):
            raise ConfigError(
                "INTEGRATION.CONTRACTS.REMOTE_REF",
                f"{self._path} refers to {address}, and seamkit never fetches a $ref",
                evidence=f"at {holder.pointer}",
                remedy="Vendor the file: commit a copy beside the spec, and make the $ref a relative path.",
            )
        file = os.path.normpath(Path(holder.file).parent / unquote(address).replace("\\", "/"))
        file = "" if file == self._path.name else file
        if file not in self.files:
            path = self._path.parent / file
            self.files[file] = (
                Node(self._source.load(path, _INVALID), file) if self._source.exists(path) else None
            )
        return self.files[file]

    def _scan(self) -> list[ContractFinding]:
        """Read every file that the spec refers to, and report each `$ref` that leads nowhere."""
        faults: dict[tuple[str, str], ContractFinding] = {}
        seen: set[int] = set()
        pending = [self.root]
        while pending:
            for holder, ref in list(self._references(pending.pop(), seen, named=False)):
                if target := self._target(holder, ref):
                    pending.append(target)
                else:
                    fault = warning("ERR_CONTRACT_SPEC_FAULT", f"$ref {ref!r} leads nowhere", holder.pointer)
                    faults.setdefault((holder.file, ref), fault)
        return list(faults.values())

    def _references(self, node: Node, seen: set[int], *, named: bool) -> Iterator[tuple[Node, str]]:
        if id(node.value) in seen or not isinstance(node.value, dict | list):
            return
        seen.add(id(node.value))
        if isinstance(node.value, list):
            for item in node.elements():
                yield from self._references(item, seen, named=False)
            return
        for key, value in node.value.items():
            if isinstance(value, dict | list):
                if named or not (key in _DATA or key.startswith("x-")):
                    yield from self._references(node[key], seen, named=not named and key in _NAMED)
                elif key == "examples":
                    yield from _remote_examples(node[key])
                if key == "mapping" and node.path.endswith("/discriminator"):
                    yield from ((node, ref) for to in node[key].members().values() for ref in _as_ref(to))
            elif key == "$ref" and isinstance(value, str):
                yield node, value
            elif key == "$anchor":
                self._named[f"{node.file}#{value}"] = node
            elif key == "$id" and isinstance(value, str) and value:
                self._named[value] = node


def _remote_examples(examples: Node) -> Iterator[tuple[Node, str]]:
    """No check reads an example, but schemathesis would fetch one when it generates requests."""
    for example in examples.members().values():
        yield from ((example, ref) for ref in example["$ref"].strings() if _REMOTE.match(ref))


def _as_ref(mapped: Node) -> list[str]:
    """A discriminator's mapping holds references, or else bare names of schemas."""
    return [text for text in mapped.strings() if "/" in text or text.endswith((".json", ".yaml", ".yml"))]


def _descend(node: Node, steps: list[str]) -> Node | None:
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(node.value, dict) and key in node.value:
            node = node[key]
        elif isinstance(node.value, list) and key.isdecimal() and int(key[:9]) < len(node.value):
            node = node.elements()[int(key[:9])]
        else:
            return None
    return node
