"""Finds and reads `.env` and its relatives, which name the developer's own servers.

It also gives the variables that keep a Python child from loading those addresses.
"""

import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from dotenv.main import resolve_variables
from dotenv.parser import parse_stream

#: Packages that read variables from a file. What they open is an env file, whatever its name.
LOADERS = ("dotenv", "environ", "environs", "envparse", "decouple", "pytest_env", "pytest_dotenv", "dynaconf")
_DOTENV = r"\.env([._-].+|rc)?|.+\.env|\.flaskenv|env\.(local|dev|development|test|testing)"
_NAME = re.compile(rf"{_DOTENV}|settings\.ini")
_CHILD_SITE = str(Path(__file__).with_name("child_site"))
_EXAMPLE = re.compile(r"example|sample|template|dist\b|\.tpl")
_DEPTH = 2


def is_env_file(name: str) -> bool:
    """Whether a file of this name is one that settings libraries load."""
    return bool(_NAME.fullmatch(name))


def find_env_files(root: Path) -> list[Path]:
    """The env files in `root`, above it and a little below it, without examples, which nothing loads."""
    paths = [path for folder in root.parents for path in _env_files_in(folder, 0)] + list(
        _env_files_in(root, _DEPTH)
    )
    return [path for path in paths if not _EXAMPLE.search(path.name)]


def read_env_file(path: Path) -> dict[str, str]:
    """The file's variables, with `${OTHERS}` filled in. Other lines are passed over, as loaders do."""
    with suppress(OSError):
        # An ini file may have a colon for the equals sign.
        text = re.sub(r"(?m)^([ \t]*\w+)[ \t]*:", r"\1=", path.read_text("utf-8-sig", errors="replace"))
        pairs = [(line.key, line.value) for line in parse_stream(io.StringIO(text)) if line.key]
        return {name: value for name, value in resolve_variables(pairs, override=True).items() if value}
    return {}


def child_env_overrides(values: Mapping[str, str | None]) -> dict[str, str]:
    """Variables under which Python children read these values from env files. None takes a line away."""
    return {**with_child_site(os.environ), "SEAMKIT_PINNED_VARIABLES": json.dumps([_DOTENV, values])}


def with_child_site(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables under which a Python child starts with child_site/sitecustomize.py."""
    folders = list(filter(None, variables.get("PYTHONPATH", "").split(os.pathsep)))
    others = [folder for folder in folders if folder != _CHILD_SITE]
    return {"PYTHONPATH": os.pathsep.join([_CHILD_SITE, *others]), "SEAMKIT_CHILD_SITE": _CHILD_SITE}


def protected_exports(exports: Mapping[str, str], root: Path) -> dict[str, str]:
    """`exports` for a child, with `child_env_overrides` where an env file could replace them."""
    names = {name.upper() for name in exports}
    files = find_env_files(root) if exports else []
    is_contested = any(name.upper() in names for path in files for name in read_env_file(path))
    return {**exports, **(child_env_overrides(exports) if is_contested else {})}


def _env_files_in(folder: Path, depth: int) -> Iterator[Path]:
    # cookiecutter-django keeps its env files in .envs.
    if depth:
        yield from filter(Path.is_file, folder.glob(".envs/*/.*"))
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if is_env_file(entry.name) and entry.is_file():
                yield Path(entry)
            elif depth and entry.name != "node_modules" and entry.name[0] != "." and entry.is_dir():
                yield from _env_files_in(Path(entry), depth - 1)
