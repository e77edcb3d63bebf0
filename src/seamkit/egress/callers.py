"""Reads the call stack to tell who is connecting: seamkit, a tool, a pytest plugin or the project.

The guard exempts the first three from some rules, and names the project's line in its errors.
"""

import linecache
import os
import sys
import threading
from collections.abc import Callable, Container, Iterator
from contextvars import ContextVar
from itertools import chain, takewhile
from pathlib import Path
from types import FrameType

from seamkit.core.urls import hosts_of

_TOOLS = ("execnet", "xdist", "debugpy", "pydev", "_pydev", "pytest_rerunfailures", "pudb", "remote_pdb")
_OWN_FOLDER = str(Path(__file__).parent) + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
# In these hooks a plugin runs the project's code, or that of a library on its behalf.
_RUNNING_HOOKS = ("pytest_fixture_setup", "pytest_pyfunc_call")
# Only in these hooks does a conftest.py count as a plugin. Elsewhere it is a part of the tests.
_REPORTING_HOOKS = (
    "pytest_runtest_log",
    "pytest_runtest_makereport",
    "pytest_collectreport",
    "pytest_terminal_summary",
)
_OWN_CLIENTS = (
    "seamkit.services.",
    "seamkit.sql.",
    "seamkit.runtime.",
    "seamkit.providers.",
    "seamkit.network.",
)
#: Set while a Python child's attempt is judged: the module, file and line of its callers, the nearest first.
child_stack: ContextVar[list[tuple[str, str, int]] | None] = ContextVar("child_stack", default=None)


def is_tooling() -> bool:
    """Whether the caller is one of seamkit's threads, xdist or a debugger."""
    if stack := child_stack.get():
        modules = (module for module, _, _ in stack if not _is_stdlib_or_guard(module))
        return next(modules, "").startswith((*_TOOLS, "seamkit."))
    return threading.current_thread().name.startswith("seamkit-") or is_tool()


def is_tool() -> bool:
    """Whether the caller is xdist or a debugger."""
    # Only the nearest caller counts: a debugger or xdist is at the bottom of every stack.
    return next(
        (_package(frame) for frame in frames_outwards(sys._getframe()) if _is_third_party(frame)), ""
    ).startswith(_TOOLS)


def is_seamkit(drivers: Container[str], service_modules: Container[str]) -> bool:
    """Whether a service's own code is connecting, by itself or through one of `drivers`."""
    frames = filter(_is_third_party, frames_outwards(sys._getframe()))
    module = next((_module(frame) for frame in frames if _package(frame) not in drivers), "")
    return module.startswith(_OWN_CLIENTS) or module in service_modules


def is_plugin(plugin_modules: Callable[[], Container[str]], drivers: Container[str], root: Path) -> bool:
    """Whether a pytest plugin is connecting for its own ends, in a hook or on a thread of its own."""
    frames = list(takewhile(lambda frame: _package(frame) != "pluggy", frames_outwards(sys._getframe())))
    callers = [frame for frame in frames if _is_third_party(frame)]
    if not callers or any(_package(frame) in drivers or _package(frame) == "importlib" for frame in frames):
        return False
    first, package = callers[-1], _package(callers[-1])
    if package in ("_pytest", "seamkit") or first.f_code.co_name in _RUNNING_HOOKS:
        return False
    if any(_is_project_frame(frame, root) and _package(frame) != package for frame in callers):
        return False
    is_conftest = _module(first).rpartition(".")[2] == "conftest"
    if is_conftest and "." not in first.f_code.co_qualname:
        return first.f_code.co_name.startswith(_REPORTING_HOOKS)
    # The application may have pluggy hooks of its own.
    in_a_hook = frames[-1].f_back is not None and first.f_code.co_name.startswith("pytest_")
    return (
        in_a_hook
        or "pytest" in package.split("_")
        or (_module(first) in plugin_modules() and not is_conftest)
    )


def calling_line(root: Path) -> str:
    """The project's line that caused the attempt, as `path:number: source`.

    asyncio and thread pools connect for code that waits elsewhere, so waiting tasks and the main thread are
    searched too.
    """
    if stack := child_stack.get():
        lines = [(path, number) for module, path, number in stack if not _is_stdlib_or_guard(module)]
        own = (line for line in lines if _is_in_project(line[0], root))
        path, number = next(own, lines[0] if lines else stack[-1][1:])
        text = linecache.getline(path, number).strip()
        return f"{path.removeprefix(f'{root}{os.sep}')}:{number}, in a child process: {text}".rstrip(": ")
    here = list(frames_outwards(sys._getframe()))
    main = list(frames_outwards(sys._current_frames().get(threading.main_thread().ident or 0)))
    for frame in chain(
        takewhile(lambda frame: not _runs_a_loop(frame), here), _waiting_tasks(here + main), here, main
    ):
        if _is_project_frame(frame, root):
            return _describe_line(frame, os.path.relpath(frame.f_code.co_filename, root))
    nearest = next(filter(_is_third_party, here), here[-1])
    return _describe_line(nearest, nearest.f_code.co_filename)


def requested_host() -> str | None:
    """The host that an HTTP client wants to reach through a proxy, read from the client's local variables."""
    for frame in reversed(list(frames_outwards(sys._getframe()))):
        if _package(frame) in ("httpx", "requests", "urllib", "urllib3", "aiohttp", "botocore"):
            names = frame.f_locals
            url = names.get("url") or names.get("fullurl") or getattr(names.get("request"), "url", None)
            text = str(getattr(url, "full_url", url))
            if text.startswith(("http://", "https://")):
                return hosts_of(text)
    return None


def frames_outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame`, then its caller, and so on."""
    while frame:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def _is_project_frame(frame: FrameType, root: Path) -> bool:
    return _is_in_project(frame.f_code.co_filename, root) and _is_third_party(frame)


def _is_in_project(path: str, root: Path) -> bool:
    return path.startswith(f"{root}{os.sep}") and not any(folder in path for folder in _INSTALLED)


def _is_stdlib_or_guard(module: str) -> bool:
    package = module.partition(".")[0]
    return package == "_seamkit" or package in sys.stdlib_module_names


def _is_third_party(frame: FrameType) -> bool:
    return _package(frame) not in sys.stdlib_module_names and not frame.f_code.co_filename.startswith(
        _OWN_FOLDER
    )


def _runs_a_loop(frame: FrameType) -> bool:
    return _package(frame) == "asyncio" and frame.f_code.co_name == "run_forever"


def _waiting_tasks(frames: list[FrameType]) -> Iterator[FrameType]:
    """The frames of the tasks of any event loop that runs in `frames`, the innermost of each first."""
    for frame in frames:
        if _runs_a_loop(frame):
            for task in sys.modules["asyncio"].all_tasks(frame.f_locals["self"]):
                stack, step = [], task.get_coro()
                while inner := getattr(step, "cr_frame", None):
                    stack.append(inner)
                    step = step.cr_await
                yield from reversed(stack)


def _describe_line(frame: FrameType, path: str) -> str:
    return f"{path}:{frame.f_lineno}: {linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()}"
