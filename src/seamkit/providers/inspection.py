"""Reads the log of a server that seamkit started, finds the errors in it, or signals the server.

Any process of the run may do so. A bridged server has no log here, and gets no signal.
"""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from seamkit.core.clock import wall_time
from seamkit.core.leaks import process_fields
from seamkit.core.redaction import redact
from seamkit.network import ipc
from seamkit.providers.docker import EngineError, call, container_logs, inspect_container
from seamkit.spi import Server
from seamkit.spi.owner import start_time

_MOST_BYTES = 4 * 2**20
_MOST_BYTES_SEARCHED = 512 * 2**20
_ERROR_WORDS = (
    r"""\b(?:ERROR|SEVERE|CRITICAL|FATAL|PANIC)\b|(?i:\[error\]|\blevel"?[=:] ?"?(?:error|fatal))"""
    r"|^(?:Caused by: )?[\w.$]*(?:Error|Exception)\b|^panic: |^Exception in thread| panicked at "
)
#: A Python traceback with its last line, or a line that tells of an error with the indented ones below it.
_LOGGED_ERROR = re.compile(
    r"(?m)^.*Traceback \(most recent call last\):(?:\n[ \t].*)*(?:\n.+)?"
    rf"|^.*?(?:{_ERROR_WORDS}).*(?:\n[ \t].*)*"
)
#: How servers say why they end.
_DEADLY = re.compile(
    r"""(?i)\b(?:fatal|panic|panicked|boot failed|segmentation fault)\b|out ?of ?memory|cannot allocate"""
    r"|no space left|(?:by|got) signal|received sig|shutdown request|(?:requested|received) shutdown"
    r'|"s":"[FE]"'
)
#: Lines with such words that say nothing of the server: Postgres's statements, and its replies to one client.
_ROUTINE = re.compile(
    r"(?:ERROR|STATEMENT|DETAIL):  |LOG:  (?:statement|execute)|^\t"
    r"|FATAL:  (?:terminating|the database system|connection to client|password|role|database \S+ does not)"
)
#: The flag of a process that the kernel has begun to end.
_EXITING = 4


class LogMark(NamedTuple):
    """A place in a server's log: an offset in a file, or a time in a container's."""

    offset: int
    time: float


def log_mark(server: Server) -> LogMark:
    """The present end of the server's log. This is cheap enough to call before every test."""
    offset = 0
    if _has_log_on_runners_host(server):
        offset = ipc.ask("log_size", server.log_file, to=ipc.RUNNER_SOCKET)[0]
    elif server.log_file:
        with suppress(OSError):
            offset = os.stat(server.log_file).st_size  # noqa: PTH116
    return LogMark(offset, wall_time())


def read_logs(server: Server, since: LogMark | None = None, *, redacted: bool = True) -> str:
    """The log, or the part after `since`. Of a very long one, the last 4 MiB.

    Redacting that much takes seconds. A caller that shows only a little may redact that itself.
    """
    text = whole_log(server, since, _MOST_BYTES)
    return redact(text) if redacted else text


def whole_log(server: Server, since: LogMark | None, most: int = _MOST_BYTES_SEARCHED) -> str:
    """The log after `since`, not redacted, in which to search for errors."""
    if server.container:
        return _container_log(server.container, since and since.time)[-most:]
    offset = since.offset if since else 0
    if _has_log_on_runners_host(server):
        return str(ipc.ask("log_from", server.log_file, offset, most, to=ipc.RUNNER_SOCKET)[0])
    return _tail(Path(server.log_file), offset, most) if server.log_file else ""


def _has_log_on_runners_host(server: Server) -> bool:
    """Whether this process is in the runner, and the server is a native one outside it."""
    return bool(server.log_file and not server.pid and ipc.in_runner())


def read_log_file(path: Path, offset: int = 0) -> str:
    """A log from `offset` on, redacted; empty where there is none."""
    return redact(_tail(path, offset, _MOST_BYTES))


def _container_log(container: str, since: float | None) -> str:
    """A container's log. A seal hides the engine, so a sealed process asks the one outside."""
    if (text := ipc.container_log(container, since)) is not None:
        return text
    text = container_logs(container, since)
    with suppress(EngineError):
        # Added here, because only this process can ask the engine.
        if since is None and not (state := inspect_container(container).state).running:
            why = describe_container_exit(state.exit_code, state.oom_killed)
            text = f"{text.rstrip()}\nIts container {why}."
    return text


def _tail(path: Path, offset: int, most: int) -> str:
    with suppress(FileNotFoundError), path.open("rb") as log:
        log.seek(max(offset, path.stat().st_size - most))
        return log.read().decode(errors="replace")
    return ""


def last_lines(text: str, count: int = 20) -> str:
    """The last `count` lines of a text."""
    return "\n".join(text.splitlines()[-count:])


def logged_errors(log: str) -> list[str]:
    """The errors and tracebacks in any program's log. Of a stack of `at` lines, the first two are kept."""
    return [
        re.sub(r"((?:\n\s+at .*){2})(?:\n\s+at .*)+", r"\1", error) for error in _LOGGED_ERROR.findall(log)
    ]


def last_words(log: str) -> str:
    """The end of a failed program's log, after the earlier lines that may say why it failed."""
    lines = log.splitlines()[-2000:]
    notable = {line: number for number, line in enumerate(lines) if not _ROUTINE.search(line)}
    deadly = [number for line, number in notable.items() if _DEADLY.search(line)]
    errors = [number for line, number in notable.items() if re.search(_ERROR_WORDS, line)]
    reasons = sorted({*deadly[:1], *deadly[-3:], *errors[:1], *errors[-2:]})
    end = max(0, len(lines) - (10 if reasons else 20))
    earlier = [lines[number] for number in reasons if number < end]
    return "\n".join(line[:1000] for line in [*earlier, *(["..."] if earlier else []), *lines[end:]])


def describe_exit(status: int) -> str:
    """Words for an exit status. A negative one is a signal, and a shell adds 128 to a signal's number."""
    names = {number.value: number.name for number in signal.Signals}
    if status < 0:
        return f"was killed by signal {-status} ({names.get(-status, 'unnamed')})"
    return f"exited with status {status}" + (f" ({names[status - 128]})" if status - 128 in names else "")


def describe_container_exit(status: int | None, is_out_of_memory: bool | None) -> str:
    """Words for what the engine says of a container that has ended."""
    return describe_exit(status or 0) + (", out of memory" if is_out_of_memory else "")


def how_it_ended(server: Server) -> str:
    """A sentence on how a native server's process has ended. Empty while it runs."""
    if not server.pid:
        return ""
    with suppress(OSError, IndexError, ValueError):
        # Linux shows the status until the parent collects it, or 0 to a process that may not know it.
        fields = process_fields(server.pid)
        if int(fields[6]) & _EXITING and (status := int(fields[49])):
            return f"Its process {describe_exit(os.waitstatus_to_exitcode(status))}."
    return "" if start_time(server.pid) else "Its process has ended."


def why_it_died(server: Server) -> str:
    """All that is known of why a server does not answer: how its process ended, and its last words."""
    return f"{how_it_ended(server)}\n{last_words(read_logs(server))}".strip()


def send_signal(server: Server, number: int) -> None:
    """Signal a server that seamkit started, unless it has ended."""
    if container := server.container:
        if not ipc.signal_container(container, number):
            call(lambda docker: docker.container.kill(container, signal=int(number)))
    elif server.pid and server.log_file:
        import psutil

        with suppress(psutil.Error):
            process = psutil.Process(server.pid)
            # A later process with the same id would not be writing this server's log.
            if str(Path(server.log_file).resolve()) in (file.path for file in process.open_files()):
                process.send_signal(number)
