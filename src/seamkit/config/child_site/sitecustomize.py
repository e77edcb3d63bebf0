"""Starts in each Python child that seamkit protects. It starts the guard there, and filters `.env` files.

Variables that name a database read as seamkit set them, so `override=True` cannot bring the developer's
back. It also lets a migration import what the tests can. It may run under another Python than
seamkit's, so it does not import the `seamkit` package.
"""

import builtins
import importlib.machinery
import importlib.util
import io
import json
import os
import re
import shlex
import sys
from pathlib import Path

_FILES, _VALUES = json.loads(os.environ.get("SEAMKIT_PINNED_VARIABLES", '["", {}]'))
_ASSIGNMENT = re.compile(r"(?m)^(\ufeff?[ \t]*(?:export[ \t]+)?)['\"]?(\w+)['\"]?[ \t]*=[^\r\n]*")
# What these modules open is an env file, whatever its name.
_LOADERS = ("dotenv.main", "environ.environ")
_real_open = io.open


def _with_overridden_value(line: "re.Match[str]") -> str:
    name = line[2].upper() if line[2].upper() in _VALUES else line[2]
    if name not in _VALUES:
        return line[0]
    return "" if _VALUES[name] is None else f"{line[1]}{line[2]}={shlex.quote(_VALUES[name])}"


def _open(file, mode="r", buffering=-1, encoding=None, errors=None, *others, **options):  # type: ignore[no-untyped-def]
    reads = mode in ("r", "rt", "rb") and isinstance(file, (str, os.PathLike))
    by_loader = sys._getframe().f_back and sys._getframe(1).f_globals.get("__name__") in _LOADERS
    if not (reads and (by_loader or re.fullmatch(_FILES, Path(os.fsdecode(file)).name))):
        return _real_open(file, mode, buffering, encoding, errors, *others, **options)
    with _real_open(file, encoding="utf-8", errors="surrogateescape", newline="") as real:
        content = io.BytesIO(
            _ASSIGNMENT.sub(_with_overridden_value, real.read()).encode(errors="surrogateescape")
        )
    content.name = os.fspath(file)
    return content if mode == "rb" else io.TextIOWrapper(content, encoding, errors)


def _start_the_guard() -> None:
    """The few modules that it needs use the standard library alone, and are loaded under another name."""
    package = sys.modules["_seamkit"] = type(sys)("_seamkit")
    package.__path__ = [str(Path(__file__).parents[2])]
    importlib.import_module("_seamkit.egress.in_child").start()


def _run_hidden_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != str(Path(__file__).parent)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if _VALUES:
        builtins.open = io.open = _open
    if ("SEAMKIT_GUARD" in os.environ or "SEAMKIT_DJANGO_LEASES" in os.environ) and sys.version_info >= (
        3,
        9,
    ):
        _start_the_guard()
    _run_hidden_sitecustomize()
    # Last, so that a folder of migrations named `alembic` does not hide the package.
    sys.path += filter(None, os.environ.get("SEAMKIT_PROJECT_PATH", "").split(os.pathsep))
