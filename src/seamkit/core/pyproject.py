"""Finds and reads `[tool.seamkit]`. Every pytest run pays for this module, so it imports little."""

from pathlib import Path
from typing import Any

_DEEPEST = 50


def find_table(start: Path) -> tuple[Path, dict[str, Any]] | None:
    """The nearest folder at or above `start` whose pyproject.toml has the table, and the table.

    The search ends at the nearest pyproject.toml: a project never inherits its parent's services.
    """
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        if path.is_file():
            raw = path.read_bytes()
            table = _parse(path, raw) if b"seamkit" in raw.replace(b"\0", b"") else None
            return None if table is None else (folder, table)
    return None


def _parse(path: Path, raw: bytes) -> dict[str, Any] | None:
    import tomllib

    try:
        tools = tomllib.loads(raw.decode("utf-8-sig")).get("tool")
        table = tools.get("seamkit") if isinstance(tools, dict) else None
        if _is_deeper_than(table, _DEEPEST):
            problem = "it is nested too deeply"
        elif table is None or isinstance(table, dict):
            return table
        else:
            problem = "tool.seamkit must be a table"
    except UnicodeDecodeError as error:
        problem = f"it is not UTF-8 ({error})"
    except RecursionError:
        problem = "it is nested too deeply"
    except ValueError as error:
        problem = str(error)
    from seamkit.core.errors import ConfigError

    raise ConfigError("INTEGRATION.CONFIG_INVALID", f"cannot read {path}: {problem}")


def _is_deeper_than(value: object, levels: int) -> bool:
    """Dotted keys nest tables without making the parser recurse."""
    if isinstance(value, dict):
        value = list(value.values())
    return levels < 0 or (
        isinstance(value, list) and any(_is_deeper_than(item, levels - 1) for item in value)
    )
