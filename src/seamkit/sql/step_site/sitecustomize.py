"""Starts in each Python process of a migration step, and reports what the step uses.

Each file, folder, import and variable is reported at its first use, with a fingerprint of what it held
then. For the gate it also reports the project's lines that run, and says when a migration file begins and
ends. It may run under another Python than seamkit's, so it uses the standard library only.
"""

# pathlib would be slow on every `open`, and its own calls would be observed.
# ruff: noqa: PTH100, PTH110, PTH112, PTH114, PTH115, PTH116
# ruff: noqa: PTH118, PTH119, PTH120, PTH123, PTH204, PTH208

from __future__ import annotations

import dis
import functools
import hashlib
import importlib.machinery
import importlib.util
import io
import json
import os
import re
import stat
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

#: Names the step's folder. seamkit writes JOB there and reads REPORT. QUESTIONS and ANSWERS are pipes,
#: over which the tracer says which migration files are running and waits until seamkit has noted it.
FOLDER_VARIABLE = "SEAMKIT_STEP_FOLDER"
JOB, REPORT, QUESTIONS, ANSWERS = "job", "report", "questions", "answers"
#: What running the tests leaves in a project.
LEFT_BY_TESTS = ("__pycache__", ".seamkit", ".pytest_cache", ".hypothesis", ".coverage")

_HERE = os.path.dirname(__file__)
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_NEVER_INPUTS = ("/dev/", "/proc/", "/sys/", os.path.dirname(os.path.dirname(_HERE)) + "/")
_IMPORT_SYSTEM = (
    "importlib._boot",
    "_frozen_importlib",
    "importlib.metadata",
    "importlib_metadata",
    "pkg_res",
)
_STARTS_A_PROGRAM = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn")
#: These start programs such as `ldconfig` and `uname`, which read nothing of a project. They copy every
#: variable to do so.
_ASK_ABOUT_THE_MACHINE = ("ctypes.util", "platform", "uuid")
#: These go through all variables to prepare for HTTP requests. Django imports the first.
_COPY_FOR_THE_WEB = ("wsgiref.handlers", "urllib.request")
_DJANGO_MIGRATION = "/django/db/migrations/migration.py"


def fingerprint(kind: str, path: str) -> str:
    """What a "file" holds, what a "folder" lists, what is at a "path", or what an "import" would find."""
    try:
        if kind == "import":
            endings = ("", "/__init__.py", *importlib.machinery.all_suffixes())
            return " ".join(repr(ending) for ending in endings if os.path.exists(path + ending))
        if kind == "folder":
            names = sorted(name for name in os.listdir(path) if not is_left_by_tests(name))
            return hashlib.sha256(repr(names).encode()).hexdigest()
        mode = os.stat(path).st_mode
        if kind == "path" or not stat.S_ISREG(mode):
            return stat.filemode(mode)[0] + (os.readlink(path) if os.path.islink(path) else "")
        digest = hashlib.sha256()
        with io.FileIO(path) as file:  # Not `open`, which in a step gives a filtered `.env`.
            while block := file.read(1 << 16):
                digest.update(block)
        return digest.hexdigest()
    except (OSError, ValueError):
        return ""


def is_left_by_tests(name: str) -> bool:
    """Whether a file or folder of this name is a product of running the tests."""
    return name in LEFT_BY_TESTS or name.startswith(".coverage.")


def is_installed(path: str) -> bool:
    """Whether the path is in the standard library or among the installed packages."""
    return _is_in_a_package(path) or f"{path}/".startswith(f"{_STANDARD_LIBRARY}/")


def _is_in_a_package(path: str) -> bool:
    return "/site-packages/" in f"{path}/" or "/dist-packages/" in f"{path}/"


class _Observer:
    """Reports the inputs of this process. It uses an audit hook, an import hook, and patches of `os`."""

    def __init__(self, folder: str, job: dict[str, Any]) -> None:
        self._folder = folder
        self._search_path = set(job["search_path"])
        self._noted: set[tuple[str, str]] = set()
        #: Files and folders that the step made. What it reads back from them is no input.
        self._made: set[str] = set()
        #: The threads that are inside the observer, whose own reading does not count.
        self._busy: set[int] = set()

    def start(self) -> None:
        self.report("started", "", os.getpid())
        sys.addaudithook(self._on_event)
        sys.meta_path.insert(0, self)
        for name in ("stat", "lstat", "access", "readlink"):
            self._watch_function(name)
        environment = type(os.environ)
        look_up, list_names = environment.__getitem__, environment.__iter__

        def watched_look_up(variables: Any, name: Any) -> Any:
            if isinstance(name, (str, bytes)):
                self._on_variable("variable", os.fsdecode(name))
            return look_up(variables, name)

        def watched_list_names(variables: Any) -> Any:
            self._on_variable("environment", "")
            return list_names(variables)

        environment.__getitem__ = watched_look_up  # type: ignore[method-assign]
        environment.__iter__ = watched_list_names  # type: ignore[method-assign]

    def report(self, *fields: object) -> None:
        """Append a line to the report at once, because a program may end without its exit handlers."""
        with suppress(FileNotFoundError), open(f"{self._folder}/{REPORT}", "ab", buffering=0) as report:
            report.write(json.dumps(fields).encode() + b"\n")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """Note where an import looks. A module that appears there later would change the step."""
        for folder in map(os.path.abspath, sys.path if path is None else path):
            if is_installed(folder):
                continue
            if path is None and folder in self._search_path:
                self._note("module", name)
            else:
                self._note_path("import", os.path.join(folder, name.rpartition(".")[2]))

    def _watch_function(self, name: str) -> None:
        """Python has no audit event for asking whether a file is there."""
        original = getattr(os, name)

        def watched(*arguments: Any, **options: Any) -> Any:
            if options.get("dir_fd") is None:
                self._note_path("path", arguments[0] if arguments else options.get("path"))
            return original(*arguments, **options)

        # A partial, because a plain function would become a method in a class that holds it.
        replacement = functools.update_wrapper(functools.partial(watched), original)
        setattr(os, name, replacement)
        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in functions:
                functions.add(replacement)

    def _on_variable(self, kind: str, name: str) -> None:
        """Some libraries copy every variable and use few, which would tie a template to one shell."""
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__") in (
            "os",
            "collections.abc",
            "_collections_abc",
        ):
            frame = frame.f_back
        reader = frame.f_globals.get("__name__")
        if (
            reader == "dotenv.main"
            and frame.f_code.co_name == "resolve_variables"
            and "value" in frame.f_locals
        ):
            for expanded in re.findall(r"\$\{([^}:]*)", frame.f_locals["value"]):
                self._note("variable", expanded)
        elif reader not in (*_COPY_FOR_THE_WEB, *_ASK_ABOUT_THE_MACHINE):
            self._note(kind, name)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._on_open(_absolute(arguments[0]), arguments[2])
        elif event in ("os.listdir", "os.scandir"):
            if not any(module.startswith(_IMPORT_SYSTEM) for module in _callers()[:1]):
                self._note_path("folder", arguments[0] or ".")
        elif event == "os.mkdir":
            if not os.path.isdir(_absolute(arguments[0])):
                self._made.add(_absolute(arguments[0]))
        elif event == "os.rename":
            self._note_path("file", arguments[0])
            self._made.add(_absolute(arguments[1]))
        elif event == "import":  # It has a file's name for a compiled extension.
            self._note_path("file", arguments[1])
        elif event == "sqlite3.connect":
            self._note_path("file", arguments[0])
        elif event in _STARTS_A_PROGRAM and set(_callers()).isdisjoint(_ASK_ABOUT_THE_MACHINE):
            self._note("program", "")

    def _on_open(self, path: str, flags: int) -> None:
        if flags & (os.O_TRUNC | os.O_EXCL):
            self._made.add(path)
        elif flags & os.O_WRONLY:
            return
        elif path.endswith(".pyc") and _callers()[0].startswith(_IMPORT_SYSTEM):
            self._on_bytecode(path)
        else:
            self._note_path("file", path)

    def _on_bytecode(self, path: str) -> None:
        try:
            source = importlib.util.source_from_cache(path)
        except ValueError:  # A module that was shipped without its source.
            source = path
        self._note_path("file", source)
        # Python compares whole seconds, and so would run the old code after a quick edit.
        if not is_installed(source) and os.path.getmtime(source) > os.path.getmtime(path):
            raise FileNotFoundError(path)

    def _note_path(self, kind: str, given: object) -> None:
        path = ancestor = _absolute(given)
        is_standard = is_installed(path) and not _is_in_a_package(path)
        if not path or is_standard or path.startswith((*_NEVER_INPUTS, self._folder)):
            return
        while ancestor != os.path.dirname(ancestor):
            if ancestor in self._made or os.path.basename(ancestor) == "__pycache__":
                return
            ancestor = os.path.dirname(ancestor)
        self._note(kind, path, functools.partial(fingerprint, kind, path))

    def _note(self, kind: str, name: str, look: Callable[[], str | None] = lambda: None) -> None:
        thread = threading.get_ident()
        if thread in self._busy or (kind, name) in self._noted:
            return
        self._noted.add((kind, name))
        self._busy.add(thread)
        try:
            self.report(kind, name, look())
        finally:
            self._busy.discard(thread)


class _Tracer:
    """Reports the project's lines as coverage.py's arcs, and says which migration files are running."""

    def __init__(self, folder: str, job: dict[str, Any], observer: _Observer) -> None:
        self._folder = folder
        self._root = os.path.realpath(job["root"]) + "/"
        self._migrations = set(job["migrations"])
        self._observer = observer
        self._running: list[str] = []
        self._arcs: set[tuple[str, int, int]] = set()
        self._project_path = functools.lru_cache(maxsize=None)(self._find_project_path)

    def start(self) -> None:
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    def _find_project_path(self, filename: str) -> str:
        if is_installed(filename) or not filename.endswith(".py"):
            return ""
        path = os.path.realpath(filename)
        return path[len(self._root) :] if path.startswith(self._root) else ""

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if frame.f_trace:  # A generator or a coroutine goes on.
            return frame.f_trace
        code = frame.f_code
        if code.co_name == "apply" and code.co_filename.endswith(_DJANGO_MIGRATION):
            # Django's migration files only list operations, which this method carries out.
            module = sys.modules[type(frame.f_locals["self"]).__module__]
            return self._follow(frame, "", self._project_path(module.__file__ or ""))
        path = self._project_path(code.co_filename)
        return self._follow(frame, path, path) if path else None

    def _follow(self, frame: FrameType, source: str, migration: str) -> Any:
        edge = previous = -frame.f_code.co_firstlineno
        begins = migration in self._migrations and migration not in self._running
        if begins:
            self._running.append(migration)
            self._announce()

        def on_event(frame: FrameType, event: str, argument: object) -> Any:
            nonlocal previous
            if event == "line":
                self._note_arc(source, previous, frame.f_lineno)
                previous = frame.f_lineno
            elif event == "return" and not _is_suspended(frame):
                self._note_arc(source, previous, edge)
                if begins:
                    self._running.remove(migration)
                    self._announce()
            return on_event

        return on_event

    def _note_arc(self, source: str, start: int, end: int) -> None:
        if source and (source, start, end) not in self._arcs:
            self._arcs.add((source, start, end))
            self._observer.report("arc", source, [start, end])

    def _announce(self) -> None:
        """Wait for the answer, so that seamkit has read the server's clock before the next statement."""
        with open(f"{self._folder}/{ANSWERS}", "rb", buffering=0) as answers:
            with open(f"{self._folder}/{QUESTIONS}", "w") as questions:
                questions.write(json.dumps(self._running) + "\n")
            answers.read(1)


def _is_suspended(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("YIELD_VALUE", "YIELD_FROM", "RESUME")


def _absolute(path: object) -> str:
    """The absolute path, or "" for what is no path, such as a file descriptor."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        return ""
    text = os.fsdecode(path)
    folder, step_up, rest = text.rpartition("/../")
    with suppress(OSError, ValueError):
        # After a link, ".." leads to the parent of the link's target.
        return os.path.abspath(os.path.join(os.path.realpath(folder or "/"), "..", rest) if step_up else text)
    return ""


def _callers() -> list[str]:
    """The modules on the stack, the innermost first, without this one."""
    modules = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals is not globals():
            modules.append(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    return modules or [""]


def _start(folder: str) -> None:
    with open(f"{folder}/{JOB}") as file:
        job = json.load(file)
    observer = _Observer(folder, job)
    observer.start()
    if job["migrations"] is not None:
        _Tracer(folder, job, observer).start()


def _run_hidden_sitecustomize() -> None:
    """Python loads only the first module of this name, so run the one that it would have loaded."""
    sys.path[:] = [folder for folder in sys.path if folder != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if FOLDER_VARIABLE in os.environ:
        _start(os.environ[FOLDER_VARIABLE])
    _run_hidden_sitecustomize()
