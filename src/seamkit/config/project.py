"""A project: its root folder and its settings."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seamkit.config.settings import Settings
from seamkit.config.validation import invalid, validate
from seamkit.core.errors import ConfigError
from seamkit.core.pyproject import find_table

# Relative to the root, wherever pytest is run from.
_FOLDERS = ("native_locks", "cache_dir", "state_dir", "compose_dir")


@dataclass(frozen=True)
class Project:
    """The folder that holds pyproject.toml, and the checked `[tool.seamkit]` of that file."""

    root: Path
    settings: Settings

    @classmethod
    def from_table(cls, root: Path, table: Mapping[str, Any]) -> "Project":
        """Check the table, and raise `ConfigError` where it is wrong."""
        if sys.platform == "win32":
            raise ConfigError(
                "INTEGRATION.PLATFORM_UNSUPPORTED",
                "seamkit needs process groups and unix sockets, which Windows lacks",
                remedy="Run the tests under WSL 2.",
            )
        try:
            settings = validate(Settings, table, "tool.seamkit")
        except ValueError as error:  # SettingsError, which older releases do not export
            raise invalid(
                f"a SEAMKIT_* variable is unusable: {error}", "Give lists and tables as JSON."
            ) from None
        except ConfigError as error:
            raise _blame_variables(error) from None
        folders = {name: root / path.expanduser() for name in _FOLDERS if (path := getattr(settings, name))}
        return cls(root, settings.model_copy(update=folders))

    @classmethod
    def find(cls, start: Path | None = None, *, required: bool = True) -> "Project":
        """The project that holds `start`. Unless `required`, a folder with none gets the defaults."""
        start = (start or Path.cwd()).resolve()
        found = find_table(start)
        if found is None and required:
            raise ConfigError(
                "INTEGRATION.NOT_CONFIGURED",
                f"no pyproject.toml with [tool.seamkit] at or above {start}",
                remedy="Run `seamkit init` in the project's root.",
            )
        return cls.from_table(*(found or (start, {})))

    @property
    def repository(self) -> Path:
        """The top of the git repository that holds the project. Without one, the project's root."""
        # A repository in the home folder is for the user's own settings.
        above = (folder for folder in self.root.parents if str(folder) != os.environ.get("HOME"))
        return next((folder for folder in (self.root, *above) if (folder / ".git").exists()), self.root)

    def artifacts(self) -> Path:
        """The folder for reports and evidence. It is made on first use, and git ignores it."""
        folder = self.root / self.settings.artifacts
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / ".gitignore").write_text("*\n")
        return folder


def _blame_variables(error: ConfigError) -> ConfigError:
    """Point at the environment when the bad value came from there and not from the file."""
    names = [
        variable
        for name in Settings.model_fields
        if f"tool.seamkit.{name} " in error.cause and (variable := f"SEAMKIT_{name.upper()}") in os.environ
    ]
    return invalid(error.cause, f"The value comes from {', '.join(names)}.") if names else error
