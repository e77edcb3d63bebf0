"""The change that the gate judges: the files that differ from the base, and their changed statements."""

import ast
import io
import os
import shutil
import subprocess
import tempfile
import tokenize
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path

from seamkit.core.errors import ConfigError
from seamkit.gates.source import UNPARSABLE, Function, parse

_NOT_CODE = (tokenize.COMMENT, tokenize.NL, tokenize.ENCODING)
_WRITES_NOTHING = ("core.splitIndex=false", "core.fsmonitor=false", "core.hooksPath=/dev/null")


@dataclass(frozen=True)
class Change:
    """What happened to one file."""

    #: The file's name at the merge base; None for a new file.
    old_path: str | None
    deleted: bool = False


class Changes:
    """The work tree against its merge base with `base`. Paths are relative to `root`."""

    def __init__(self, root: Path, base: str) -> None:
        self._root = root
        self.head = self._text("rev-parse", "--verify", "HEAD")
        self.merge_base = self._find_merge_base(base)
        with tempfile.TemporaryDirectory() as folder:
            # `git diff` rewrites the index that it reads, so it gets a copy.
            index = Path(folder, "index")
            with suppress(FileNotFoundError):
                shutil.copy2(root / self._text("rev-parse", "--git-path", "index"), index)
            untracked = self._names(index, "ls-files", "--others", "--exclude-standard")
            # A loose match is safe: only statements that are the same in both files go unchecked.
            changed = self._names(
                index, "diff", "--name-status", "--relative", "-M30%", "-l0", self.merge_base
            )
            self.uncommitted = {*untracked, *self._names(index, "diff", "--name-only", "--relative", "HEAD")}
        self.files = {path: Change(None) for path in untracked}
        fields = iter(changed)
        for status in fields:
            old = next(fields)
            path = next(fields) if status[0] in "RC" else old
            self.files[path] = Change(None if status[0] in "AC" else old, deleted=status == "D")

    def versions(self, path: str) -> tuple[bytes, bytes]:
        """A changed file's content before and after, with the same line ends."""
        change, file = self.files[path], self._root / path
        old = (
            git(self._root, "cat-file", "blob", f"{self.merge_base}:./{change.old_path}")
            if change.old_path
            else b""
        )
        new = file.read_bytes() if file.is_file() else b""
        return old.replace(b"\r\n", b"\n"), new.replace(b"\r\n", b"\n")

    def _find_merge_base(self, base: str) -> str:
        commit = self._text(
            "rev-parse", "-q", "--verify", "--end-of-options", f"{base}^{{commit}}", check=False
        )
        if merge_base := commit and self._text("merge-base", commit, "HEAD", check=False):
            return merge_base
        cause = f"{base!r} and HEAD share no history here" if commit else f"git knows no commit {base!r}"
        remedy = "Check the name, and fetch it: `git fetch origin BRANCH`."
        if self._text("rev-parse", "--is-shallow-repository") == "true":
            cause += ", and this clone is shallow"
            remedy = "Check out with `fetch-depth: 0`, or run `git fetch --unshallow` and fetch the base."
        raise ConfigError("INTEGRATION.BASE_UNKNOWN", cause, remedy=remedy)

    def _names(self, index: Path, command: str, *arguments: str) -> list[str]:
        listed = git(self._root, command, "-z", *arguments, "--", index=index)
        return [os.fsdecode(name) for name in listed.split(b"\0") if name]

    def _text(self, *arguments: str, check: bool = True) -> str:
        return os.fsdecode(git(self._root, *arguments, check=check)).strip()


def git(folder: Path, *arguments: str, check: bool = True, index: Path | None = None) -> bytes:
    """The output of a git command. With `index`, it uses that file, and writes nothing in the repository."""
    settings = [word for setting in _WRITES_NOTHING for word in ("-c", setting)] if index else []
    env = os.environ | {"GIT_INDEX_FILE": str(index)} if index else None
    try:
        done = subprocess.run(["git", *settings, *arguments], cwd=folder, env=env, capture_output=True)
    except OSError as error:
        raise ConfigError("INTEGRATION.GIT_FAILED", f"cannot run git: {error.strerror}") from None
    if check and done.returncode:
        raise ConfigError(
            "INTEGRATION.GIT_FAILED",
            f"`git {arguments[0]}` failed in {folder}",
            evidence=done.stderr.decode(errors="replace"),
            remedy="Run this in a git checkout that has a commit.",
        )
    return done.stdout


def same_code(old: bytes, new: bytes) -> bool:
    """Whether two versions of a Python file differ in comments and layout only."""
    try:
        return ast.dump(parse(old)) == ast.dump(parse(new))
    except UNPARSABLE:
        return False


def changed_statements(old: bytes, new: bytes) -> set[int]:
    """The first lines of the statements in `new` that are not in `old`."""
    try:
        before = [words for _, words in _statements(old)]
    except (tokenize.TokenError, *UNPARSABLE):
        before = []
    after = _statements(new)
    matcher = SequenceMatcher(None, before, [words for _, words in after], autojunk=False)
    return {
        line
        for tag, _, _, start, end in matcher.get_opcodes()
        if tag != "equal"
        for line, _ in after[start:end]
    }


def _statements(source: bytes) -> list[tuple[int, tuple[object, ...]]]:
    """Each logical line: where it starts, and its depth and tokens."""
    found: list[tuple[int, tuple[object, ...]]] = []
    tokens: list[tokenize.TokenInfo] = []
    depth = 0
    for token in tokenize.tokenize(io.BytesIO(source).readline):
        if token.type == tokenize.INDENT:
            depth += 1
        elif token.type == tokenize.DEDENT:
            depth -= 1
        elif token.type == tokenize.NEWLINE and tokens:
            found.append((tokens[0].start[0], (depth, *(part.string for part in tokens))))
            tokens = []
        elif token.type not in _NOT_CODE:
            tokens.append(token)
    return found


def function_lines(source: bytes) -> set[int]:
    """The lines in the bodies of functions. All the others run on import."""
    lines: set[int] = set()
    for node in ast.walk(parse(source)):
        if isinstance(node, Function):
            first = min(
                start.lineno for start in (node.body[0], *getattr(node.body[0], "decorator_list", ()))
            )
            lines.update(range(max(first, node.lineno + 1), (node.end_lineno or first) + 1))
    return lines
