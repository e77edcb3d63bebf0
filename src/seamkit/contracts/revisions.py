"""Reads a partner's spec as it was at a git revision, and tells which partners have changed since then."""

import os
import subprocess
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from seamkit.config.limits import Unreadable, decode_text, require_small
from seamkit.contracts.check import OlderSpec
from seamkit.contracts.documents import Documents, Files
from seamkit.contracts.partners import Partner, spec_candidates
from seamkit.core.errors import ConfigError


class Revision(Files):
    """The files of the repository around `folder`, as they were at a commit."""

    def __init__(self, folder: Path, ref: str) -> None:
        self._top = Path(_text(folder, "rev-parse", "--show-toplevel"))
        self._commit = _text(self._top, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")

    @classmethod
    def where_head_left(cls, folder: Path, ref: str) -> "Revision":
        """The merge base of `ref` and HEAD."""
        return cls(folder, _text(folder, "merge-base", cls(folder, ref)._commit, "HEAD"))

    def exists(self, path: Path) -> bool:
        """Whether the commit has such a file."""
        return self._blob(path) is not None

    def read(self, path: Path) -> bytes:
        """The file's content at the commit. Raises `Unreadable`."""
        if (blob := self._blob(path)) is None:
            raise Unreadable("the commit has no such file")
        repository, name, size = blob
        require_small(size)
        return _git(repository, "cat-file", "blob", name)

    def name(self, path: Path) -> str:
        """The path and the commit, for messages."""
        return f"{path} at {self._commit[:10]}"

    def differs(self, paths: Sequence[Path]) -> bool:
        """Whether the work tree has changed at or under one of the paths. Untracked files count."""
        watched = {given.resolve() for given in paths} | {
            given.parent.resolve() / given.name for given in paths
        }
        # A submodule is reported as its folder alone.
        return any(
            path.is_relative_to(target) or target.is_relative_to(path)
            for path in self.changed
            for target in watched
        )

    @cached_property
    def changed(self) -> set[Path]:
        """The paths that differ in the work tree."""
        names = _git(self._top, "diff", "--name-only", "--no-renames", "-z", self._commit, "--")
        names += _git(self._top, "ls-files", "--others", "--exclude-standard", "-z")
        return {(self._top / os.fsdecode(name)).resolve() for name in names.split(b"\0") if name}

    def _blob(self, path: Path) -> tuple[Path, str, int] | None:
        """The file's repository, object name and size. Symbolic links are read from the commit."""
        repository, commit = self._top, self._commit
        path = Path(os.path.normpath(path.absolute()))
        path = path if path.is_relative_to(repository) else path.resolve()
        for folder in reversed(path.parents):
            if folder.is_relative_to(repository) and folder != repository and (folder / ".git").exists():
                entry = _text(repository, "ls-tree", commit, "--", str(folder.relative_to(repository)))
                if entry.startswith("160000 "):
                    repository, commit = folder, entry.split()[2]
        if not path.is_relative_to(repository):
            return None
        wanted = os.fsencode(f"{commit}:{path.relative_to(repository).as_posix()}\n")
        words = _git(repository, "cat-file", "--batch-check", "--follow-symlinks", given=wanted).split()
        return (repository, words[0].decode(), int(words[2])) if words[1:2] == [b"blob"] else None


def has_changed(partner: Partner, base: Revision) -> bool:
    """Whether the partner's stubs, body files or spec differ between the work tree and `base`."""
    folders = [partner.folder / "mappings", partner.folder / "__files"] if partner.has_stub_files else []
    return base.differs(folders) or _spec_has_changed(partner, base)


def older_spec(partner: Partner, base: Revision, root: Path | None = None) -> OlderSpec | None:
    """The partner's spec at `base`, or None if it is unchanged or did not exist.

    Given the project's `root`, the spec is the file that pyproject.toml named at that commit.
    """
    candidates, overlay = [partner.spec], partner.overlay
    if root and (table := _table_at_revision(partner.key, root, base)):
        candidates = spec_candidates(root, table.get("contract", "."), table.get("spec"))
        overlay = root / table["overlay"] if table.get("overlay") else None
    spec = next(filter(base.exists, candidates), None)
    if spec is None or (
        (spec, overlay) == (partner.spec, partner.overlay) and not _spec_has_changed(partner, base)
    ):
        return None
    return OlderSpec(spec, overlay if overlay and base.exists(overlay) else None, base)


def _table_at_revision(key: str, root: Path, base: Revision) -> dict[str, Any]:
    with suppress(Unreadable, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        settings = tomllib.loads(decode_text(base.read(root / "pyproject.toml")))
        table = settings["tool"]["seamkit"]["services"][key]
        return {name: value for name, value in table.items() if isinstance(value, str)}
    return {}


def _spec_has_changed(partner: Partner, base: Revision) -> bool:
    if base.differs([partner.spec, *filter(None, [partner.overlay])]):
        return True
    # Only reading the spec tells which other files it has, so do that last.
    return bool(base.changed) and base.differs(Documents(partner.spec, partner.overlay).paths)


def _text(folder: Path, *arguments: str) -> str:
    return os.fsdecode(_git(folder, *arguments)).rstrip("\n")


def _git(folder: Path, *arguments: str, given: bytes = b"") -> bytes:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, input=given, capture_output=True)
    except OSError as problem:
        raise _failed("git cannot be run", str(problem)) from None
    if done.returncode:
        raise _failed(f"`git {' '.join(arguments)}` failed in {folder}", done.stderr.decode(errors="replace"))
    return done.stdout


def _failed(cause: str, evidence: str) -> ConfigError:
    return ConfigError(
        "INTEGRATION.CONTRACTS.GIT_FAILED",
        f"comparing with a revision needs git's history: {cause}",
        evidence,
        "Name a revision that this clone has (in CI, fetch the whole history), or leave --changed out.",
    )
