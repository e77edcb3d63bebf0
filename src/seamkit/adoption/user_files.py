"""Edits a user's pyproject.toml and compose files in place, for `seamkit init` and `seamkit pin`.

An edit keeps the rest of the file as it is, with its comments, quoting, line endings and byte-order mark.
A file is replaced whole, so a write that fails leaves the old one.
"""

import re
import shutil
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from textwrap import wrap
from typing import Any

import tomlkit
from yaml import Node

from seamkit.config.limits import Unreadable
from seamkit.config.yaml_reader import node_entries, node_items, node_text, one_line, read_nodes
from seamkit.core.errors import ConfigError

COMPOSE_FILE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_USUAL_LINE = 90
_LONGEST_LINE = 190
_DIGEST = re.compile(r"@sha256:[0-9a-f]{64}$")
_WITH_DEFAULT = re.compile(r"\$\{\w+:?-(.+)\}")
_NAME_AND_TAG = re.compile(r"\w[\w.:/-]*")


@dataclass(frozen=True)
class Image:
    """An image as a file names it, with its place in that file."""

    #: Such as `compose.yaml:12`.
    where: str
    reference: str

    @classmethod
    def written_as(cls, text: str, where: str) -> "Image":
        """Read a reference. Of `${VARIABLE:-image}` take the default, which runs unless it is overridden."""
        text = text.strip()
        while variable := _WITH_DEFAULT.fullmatch(text):
            text = variable[1]
        return cls(where, text)

    @property
    def is_pinned(self) -> bool:
        """Whether the reference has a digest."""
        return bool(_DIGEST.search(self.reference))

    @property
    def tag(self) -> str | None:
        """The `name:tag` to ask a registry for. None if the reference has a variable, or only a digest."""
        name, at, _ = self.reference.partition("@")
        if not _NAME_AND_TAG.fullmatch(name):
            return None
        if ":" in name.rpartition("/")[2]:
            return name
        return None if at else f"{name}:latest"


class UserFile:
    """A user's text file. `text` has the file's own line endings, and no byte-order mark."""

    def __init__(self, path: Path, *, missing_ok: bool = False) -> None:
        self.path = path
        try:
            raw = "" if missing_ok and not path.exists() else path.read_bytes().decode("utf-8")
        except OSError as error:
            raise self.unusable(error.strerror or str(error)) from None
        except UnicodeDecodeError as error:
            raise self.unusable(f"it is not UTF-8 ({error})") from None
        self.text = raw.removeprefix("\ufeff")
        self._byte_order_mark = raw.removesuffix(self.text)

    def unusable(self, reason: str) -> ConfigError:
        """Return the error that says why this file cannot be used."""
        return ConfigError("INTEGRATION.FILE_UNUSABLE", f"cannot use {self.path}: {reason}")

    def save(self, text: str) -> None:
        """Replace the file whole, so that a failure leaves the old one."""
        if text == self.text:
            return
        target = self.path.resolve()
        partial = target.with_name(f".{target.name}.seamkit")
        try:
            partial.write_bytes((self._byte_order_mark + text).encode())
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise self.unusable(error.strerror or str(error)) from None
        self.text = text


class PyprojectFile(UserFile):
    """A project's pyproject.toml."""

    def __init__(self, path: Path, *, missing_ok: bool = False) -> None:
        super().__init__(path, missing_ok=missing_ok)
        try:
            self.values = tomllib.loads(self.text)
        except tomllib.TOMLDecodeError as error:
            raise self.unusable(str(error)) from None
        except RecursionError:
            raise self.unusable("it is nested too deeply") from None
        if not (isinstance(self.values.get("tool", {}), dict) and isinstance(self.table, dict | None)):
            raise self.unusable("tool.seamkit must be a table")

    @property
    def table(self) -> dict[str, Any] | None:
        """The table `[tool.seamkit]`, or None if the file has none."""
        table: dict[str, Any] | None = self.values.get("tool", {}).get("seamkit")
        return table

    def add_table(self, table: Mapping[str, Any], comment: Sequence[str] = ()) -> None:
        """Add `[tool.seamkit]`, or fill an empty one, and then the lines of a comment."""
        addition = "[tool.seamkit]\n" + table_text(table)
        if self.table is None:
            # At the end, where it cannot come between a comment and what the comment is about.
            text = (self.text.removesuffix("\n") + "\n\n" if self.text else "") + addition
        else:
            document: Any = tomlkit.parse(self.text)
            filled: Any = tomlkit.parse(addition)
            document["tool"]["seamkit"].update(filled["tool"]["seamkit"])
            text = tomlkit.dumps(document)
        parts = (
            part for line in comment for part in wrap(line, _LONGEST_LINE, drop_whitespace=False) or [""]
        )
        lines = "".join(f"# {part}".rstrip() + "\n" for part in parts)
        self._save_valid(text if lines in text.replace("\r", "") else f"{text}\n{lines}")

    def set(self, key: str, value: str) -> None:
        """Give `[tool.seamkit]` a top-level key."""
        document: Any = tomlkit.parse(self.text)
        document["tool"]["seamkit"][key] = value
        self._save_valid(tomlkit.dumps(document))

    def images(self) -> list[Image]:
        """Return the images that the `image` and `*_image` keys name."""
        return [image for _, _, image in self._images_in(self.table or {})]

    def pin(self, pins: Mapping[Image, str]) -> None:
        """Replace each of these images by its pinned reference."""
        document: Any = tomlkit.parse(self.text)
        for table, key, image in list(self._images_in(document["tool"]["seamkit"])):
            if image in pins:
                table[key] = pins[image]
        self.save(tomlkit.dumps(document))

    def _images_in(self, top: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, Image]]:
        """Yield the table, the key and the image of each key that names an image."""
        services = {f"services.{key}.": table for key, table in top.get("services", {}).items()}
        for prefix, table in {"": top, **services}.items():
            for key, value in table.items():
                if key == "image" or key.endswith("_image"):
                    yield table, key, Image(f"{self.path}: tool.seamkit.{prefix}{key}", str(value))

    def _save_valid(self, text: str) -> None:
        is_all_crlf = "\r\n" in self.text and "\n" not in self.text.replace("\r\n", "")
        if is_all_crlf:
            text = re.sub(r"\r?\n", "\r\n", text)
        try:
            self.values = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise self.unusable(f"[tool.seamkit] cannot be added to it as it is written ({error})") from None
        self.save(text)


def table_text(table: Mapping[str, Any]) -> str:
    """Lay out what follows the heading `[tool.seamkit]` as the docs do, in lines short enough to review."""

    def entries(values: Mapping[str, Any], *skipped: str) -> str:
        pairs = ((tomlkit.key(name).as_string(), values[name]) for name in values if name not in skipped)
        return "".join(f"{name} = {_value_text(value)}\n" for name, value in pairs)

    text = entries(table, "services", "seams")
    for key, service in table.get("services", {}).items():
        # An inline table must stay on one line, so a long one gets a heading instead.
        long = [name for name in ("settings", "export") if len(str(service.get(name))) > _USUAL_LINE]
        text += f"\n[tool.seamkit.services.{key}]\n{entries(service, *long)}"
        text += "".join(f"\n[tool.seamkit.services.{key}.{name}]\n{entries(service[name])}" for name in long)
    return text + "".join(f"\n[[tool.seamkit.seams]]\n{entries(seam)}" for seam in table.get("seams", ()))


def _value_text(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{tomlkit.key(name).as_string()} = {_value_text(item)}" for name, item in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        texts = [_value_text(item) for item in value]
        is_short = len("".join(texts)) < _USUAL_LINE
        return (
            f"[{', '.join(texts)}]" if is_short else "[\n" + "".join(f"    {text},\n" for text in texts) + "]"
        )
    text: str = tomlkit.item(value).as_string()
    if not isinstance(value, str) or (len(text) < _LONGEST_LINE - 50 and "\n" not in value):
        return text
    # TOML drops a backslash at the end of a line, and the white space after it.
    piece = rf"(?:\\u\w{{4}}|\\.|.){{1,{_USUAL_LINE}}}"
    lines = (tomlkit.item(line).as_string()[1:-1] for line in value.split("\n"))
    cut = ("\\\n".join(re.findall(piece, line)).replace("\n ", "\n\\u0020") for line in lines)
    return '"""\n' + "\n".join(cut) + '"""'


class ComposeFile(UserFile):
    """One compose file, without the files that it includes. Its values know their place in the text."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            self._top = node_entries(read_nodes(self.text))
            self.services = {
                name: node_entries(node) for name, node in node_entries(self._top.get("services")).items()
            }
        except Unreadable as error:
            raise self.unusable(one_line(error)) from None
        except RecursionError:
            raise self.unusable("it is nested too deeply") from None
        self.is_compose = bool(self._top.keys() & {"services", "include", "networks", "volumes"})

    def referenced_files(self) -> Iterator[Path]:
        """Yield the local files that this one includes or extends."""
        included = [
            node_items(node_entries(entry).get("path", entry))
            for entry in node_items(self._top.get("include"))
        ]
        extended = [
            node_items(node_entries(service.get("extends")).get("file")) for service in self.services.values()
        ]
        for name in map(node_text, chain(*included, *extended)):
            if name and not any(sign in name for sign in ("://", "git@", "$")):
                yield self.path.parent / name

    def images(self) -> list[Image]:
        """Return the images that come from a registry, in the file's order."""
        return [self._image(node) for node in self._image_nodes()]

    def pin(self, pins: Mapping[Image, str]) -> None:
        """Replace each of these images by its pinned reference."""
        text = self.text
        for node in reversed(self._image_nodes()):
            image = self._image(node)
            if image in pins:
                start = text.rfind(image.reference, node.start_mark.index, node.end_mark.index)
                if start < 0:
                    raise self.unusable(f"write the image at {image.where} on one line, with no escapes")
                text = text[:start] + pins[image] + text[start + len(image.reference) :]
        self.save(text)

    def without_healthcheck(self) -> Iterator[tuple[str, int]]:
        """Yield the name and line of each long-running service that has no healthcheck."""
        for name, service in self.services.items():
            start = service.get("image") or service.get("build") or service.get("extends")
            if start and not self._is_one_shot(name) and not self._has_healthcheck(name):
                yield name, start.start_mark.line + 1

    def _image_nodes(self) -> list[Node]:
        # Where there is a `build`, `image` names its result, which no registry need have.
        nodes = [service.get("image") for service in self.services.values() if "build" not in service]
        nodes += node_entries(self._top.get("x-versions")).values()
        return sorted(
            {node for node in nodes if node and node_text(node)}, key=lambda node: node.start_mark.index
        )

    def _image(self, node: Node) -> Image:
        return Image.written_as(node.value, f"{self.path}:{node.start_mark.line + 1}")

    def _is_one_shot(self, name: str) -> bool:
        """Whether the service is marked as one that runs and exits, or another waits for it to exit."""
        return node_text(self.services[name].get("x-one-shot")).lower() == "true" or any(
            node_text(node_entries(node_entries(other.get("depends_on")).get(name)).get("condition"))
            == "service_completed_successfully"
            for other in self.services.values()
        )

    def _has_healthcheck(self, name: str, seen: frozenset[tuple[Path, str]] = frozenset()) -> bool:
        service = self.services.get(name, {})
        check = node_entries(service.get("healthcheck"))
        if node_text(check.get("disable")).lower() == "true":
            return False
        if test := node_items(check.get("test")):
            return node_text(test[0]) not in ("", "NONE")
        this = (self.path.resolve(), name)
        if this in seen:
            return False
        path, parent = self._parent_of(name)
        return path.is_file() and ComposeFile(path)._has_healthcheck(parent, seen | {this})

    def _parent_of(self, name: str) -> tuple[Path, str]:
        """Return the file and service that `name` inherits from, by `extends` or as an override."""
        extends = self.services.get(name, {}).get("extends")
        if extends is None:
            return self.path.with_name(self.path.name.replace(".override.", ".")), name
        link = node_entries(extends)
        file_name = node_text(link.get("file")) or self.path.name
        return self.path.parent / file_name, node_text(link.get("service", extends))
