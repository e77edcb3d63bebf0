"""Adds to a failed test's report what its services saw, and masks the secrets in that report.

Servers' errors come first. Of each other exhibit the terminal gets the last lines, and the artefact folder
all of it. A service that the test did not touch is left out.
A test that passes pays nothing. One that failed on a wait's timeout is counted apart, as inconclusive.
"""

import dataclasses
import hashlib
import re
import shutil
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import pytest

from seamkit.core.errors import describe
from seamkit.core.oracles import OracleTimeout, eventually
from seamkit.core.redaction import Masker, forget_recognised, mask_secrets, presentable, redact
from seamkit.core.tasks import in_background
from seamkit.plugin.exports import NOT_STARTED
from seamkit.plugin.leases import TEST_LEASES, TestLeases
from seamkit.plugin.state import facts, facts_of
from seamkit.providers.inspection import (
    how_it_ended,
    log_mark,
    logged_errors,
    read_logs,
    send_signal,
    whole_log,
    why_it_died,
)
from seamkit.spi import Server

T = TypeVar("T")
_DEAD_END = re.compile(rf"""127\.0\.0\.1['"]?(:|, port[ =]|, )1\b|{NOT_STARTED}""")
_READ_TOO_EARLY = (
    "The application read an exported variable before its service had started, and got an address that "
    'leads nowhere. If it reads its settings at import, set start = "eager" under [tool.seamkit].'
)
#: How servers and SQLAlchemy say that something is missing. The one group that matches is its name.
_MISSING = re.compile(
    r"""(?ix) (?<![\w$.-]) ([\w$.-]++) \\?["']? (?: \([^()\n]*\) | [ ]of[ ]relation[ ]\S+ )?
        [ ]does(?:[ ]not|n\\?'t)[ ]exist
    | \b(?: unknown[ ](?:column|table) | no[ ](?:such[ ](?:key|index)|queue|exchange) | NoSuchTableError: )
        [ ]\\?['\[]? ([\w$.:-]+)"""
)
_REMOVED = (
    "Missing: {}. An earlier test or fixture made it, and a reset removed it. A library that makes it once "
    "for each process, as Celery does with its result tables, does not make it again.\n"
    "Make it before the tests begin: in the service's `migrations` or `seed`, or in a session-scoped fixture "
    "with autouse=True."
)
_LINES_SHOWN = 12
_WIDTH_SHOWN = 240
_PATIENCE = 20.0
_THREADS = "thread stacks"
_ERRORS = "errors"
_FAULTS = "faults"
_DEATH = "the server died"
_SHARED_LOG = "server log, of all workers"
_NO_EVIDENCE = "no evidence"
_ALWAYS_SHOWN = (_DEATH, _ERRORS, _FAULTS, _NO_EVIDENCE)
_MOST_ERRORS = 10
_LINES_OF_AN_ERROR = 20
_LONGEST_ERROR = 50_000
#: Beyond so many errors, those count as one kind that differ only in this.
_ALIKE = (
    (3, re.compile(r"\d+")),
    (_MOST_ERRORS, re.compile(r"""\n[ \t].*|\w*\d\w*|'.*?'|".*?"|\(.*?\)|\{.*\}""")),
)
_PROPERTY = ("seamkit.outcome", "INCONCLUSIVE")
_MASKING: pytest.StashKey["_Masking"] = pytest.StashKey()
_TEARDOWN_EVIDENCE: pytest.StashKey[list[tuple[str, str]]] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("seamkit").addoption(
        "--seamkit-keep", action="store_true", help="Keep a failed test's database, and print how to connect."
    )


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_MASKING] = _Masking()
    config.pluginmanager.register(config.stash[_MASKING])


def forget_last_tests_secrets(item: pytest.Item) -> None:
    """Start an attempt with no secrets but those of wide fixtures that have failed."""
    masking = item.config.stash[_MASKING]
    forget_recognised(but=masking.of_failed_fixtures)
    masking.masker = None


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    """Gather the evidence of a fixture's failed teardown. Innermost, because the reset follows."""
    __tracebackhide__ = True
    try:
        yield
    except (Exception, pytest.fail.Exception) as error:
        item.stash[_TEARDOWN_EVIDENCE] = _evidence(item, str(error))
        raise


def add_to_report(item: pytest.Item, report: pytest.TestReport) -> None:
    """Mask secrets in a failure, and add the evidence to it."""
    if not report.failed:
        return

    if _DEAD_END.search(report.longreprtext):
        report.sections.append(("seamkit: an export led nowhere", _READ_TOO_EARLY))
    report.sections += _evidence(item, f"{report.longreprtext}\n{report.caplog}\n{report.capstderr}")
    if _TEARDOWN_EVIDENCE in item.stash:
        report.sections += item.stash[_TEARDOWN_EVIDENCE]
        del item.stash[_TEARDOWN_EVIDENCE]
    report.sections.sort(key=lambda section: not _tells_a_cause(section[0]))  # before the captured output too
    if item.config.getoption("seamkit_keep") and (test := item.stash.get(TEST_LEASES, None)):
        report.sections += _keep(test)
    # Only now, because the evidence tells which values are secrets.
    masking = item.config.stash[_MASKING]
    masking.masker = Masker()
    _mask_report(report, masking.masker)
    if report.when == "setup":
        masking.of_failed_fixtures = masking.masker.secrets


def _tells_a_cause(title: str) -> bool:
    """Whether the exhibit of this title has a server's errors, or says why it died."""
    return title.endswith((f": {_ERRORS}", f": {_DEATH}"))


class _Masking:
    """Masks the other parts of a failed test's report: its other phases, its subtests and its warnings."""

    def __init__(self) -> None:
        #: Set in the process that runs the test, from its first failure on.
        self.masker: Masker | None = None
        #: pytest shows a wide fixture's failure again for later tests, which have no evidence of it.
        self.of_failed_fixtures: set[str] = set()
        #: By xdist worker, the reports of the test that it is running.
        self._earlier: dict[object, list[pytest.TestReport]] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self.masker:
            _mask_report(report, self.masker)
        worker = getattr(report, "node", None)
        if report.when == "setup":
            self._earlier[worker] = []
        earlier = self._earlier.setdefault(worker, [])
        if report.failed:
            # A report repeats the output of the phases before it, which -rA would print unmasked.
            output = {title: text for title, text in report.sections if title.startswith("Captured ")}
            for passed in earlier:
                passed.sections = [(title, output.get(title, text)) for title, text in passed.sections]
        else:
            earlier.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        text = str(warning_message.message)
        if self.masker and (masked := self.masker.mask(text)) != text:
            warning_message.message = masked


def _evidence(item: pytest.Item, failure: str) -> list[tuple[str, str]]:
    """The sections for the test's leases. There are none once the leases have been reset."""
    if not (test := item.stash.get(TEST_LEASES, None)):
        return []
    exhibits = _gather(test, with_threads=facts(item).get("inconclusive", False))
    return _save(test, exhibits) + _blame_resets(test, "\n".join([failure, *exhibits.values()]))


def _blame_resets(test: TestLeases, output: str) -> list[tuple[str, str]]:
    """A section for each lease whose resets have removed something that `output` says is missing."""
    full_names = {found[1] or found[2] for found in _MISSING.finditer(output)}
    missing = full_names | {name.rpartition(".")[2] for name in full_names}
    return [
        (f"seamkit: {key}: removed by an earlier reset", _REMOVED.format(", ".join(sorted(names))))
        for key, lease in test.leases.items()
        if (names := missing & lease.removed)
    ]


def _keep(test: TestLeases) -> list[tuple[str, str]]:
    """For `--seamkit-keep`: set the test's data aside, and give sections that say how to reach it."""
    sections = []
    for key, lease in test.leases.items():
        try:
            advice = lease.keep()
        except Exception as error:
            advice = f"cannot keep it: {describe(error)}"
        if advice:
            if not lease.server.shared:
                test.run.keep_running(key)
            # A password that seamkit made up for a throwaway server is no secret; the user's own is.
            shown = mask_secrets(advice) if lease.server.provider == "bridge" else advice
            sections.append((f"seamkit: {key}: kept", shown))
    return sections


def _gather(test: TestLeases, *, with_threads: bool) -> dict[str, str]:
    """The evidence from the test's leases by title, errors first. A source that hangs hides no other."""
    found: dict[str, dict[str, str]] = {key: {} for key in test.leases}
    sources = {
        key: in_background("evidence", partial(_from_service, test, key, found[key], with_threads))
        for key in test.leases
    }
    exhibits = {f"test process: {_THREADS}": _python_threads()} if with_threads else {}
    wait(sources.values(), _PATIENCE)
    for key, source in sources.items():
        texts = found[key].copy()
        if not source.done():
            texts[_NO_EVIDENCE] = f"the server gave no answer in {_PATIENCE:.0f} s"
        elif error := source.exception():
            texts[_NO_EVIDENCE] = describe(error)
        else:
            test.observe(key)
            if key not in test.active:  # A server that is stuck may seem untouched, so its threads are saved.
                texts = {title: texts.get(title, "") for title in (*_ALWAYS_SHOWN, _THREADS)}
        exhibits |= {f"{key}: {title}": text for title, text in texts.items() if text.strip()}
    return presentable(dict(sorted(exhibits.items(), key=lambda exhibit: not _tells_a_cause(exhibit[0]))))


def _save(test: TestLeases, exhibits: Mapping[str, str]) -> list[tuple[str, str]]:
    """Write the exhibits to the test's folder, and return their short forms as report sections."""
    if not exhibits:
        return []
    # Where a type cannot tell whether it was touched, a test that did not ask for it gets only its errors.
    used = {*test.asked, *facts(test.item).get("services", ())}
    untouched = {
        key
        for key, lease in test.leases.items()
        if key not in test.active or not (lease.tells_activity or key in used)
    }
    sections = [
        (f"seamkit: {title}", _shorten(title, text))
        for title, text in exhibits.items()
        if title.partition(": ")[0] not in untouched or title.endswith(_ALWAYS_SHOWN)
    ]
    nodeid, project = test.item.nodeid, test.run.project
    try:
        folder = project.artifacts() / "evidence" / f"{_slug(nodeid)[-80:]}-{_digest(nodeid)}"
        if "evidence" not in facts(test.item):  # Else it is from an earlier phase of this attempt.
            shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        for title, text in exhibits.items():
            (folder / f"{_slug(title)}.txt").write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        return [*sections, ("seamkit: evidence", f"not saved: {error}")]
    shown = folder.relative_to(project.root) if folder.is_relative_to(project.root) else folder
    facts(test.item)["evidence"] = str(shown)
    return [*sections, ("seamkit: evidence", f"in full: {shown}")]


def _mask_report(report: pytest.TestReport, masker: Masker) -> None:
    """Mask the traceback with its arguments and locals, the captured output, and the JUnit properties."""
    report.longrepr = _masked(report.longrepr, masker)
    report.user_properties = _masked(report.user_properties, masker)
    # seamkit's own sections are safe already, and one of them gives a kept database's password on purpose.
    report.sections = [
        (title, text if title.startswith("seamkit: ") else masker.mask(text))
        for title, text in report.sections
    ]


def _masked(value: Any, masker: Masker) -> Any:
    """pytest's representation of a failure, with secrets masked in each string that it shows."""
    if isinstance(value, str):
        return masker.mask(value)
    if type(value) in (list, tuple):
        return type(value)(_masked(item, masker) for item in value)
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("_pytest."):
        for name in vars(value).keys() - {"path", "style"}:
            setattr(value, name, _masked(getattr(value, name), masker))
    elif isinstance(value, dict):
        return {name: _masked(item, masker) for name, item in value.items()}
    return value


def _from_service(test: TestLeases, key: str, found: dict[str, str], with_threads: bool) -> None:
    """Fill `found` step by step, so that a step which hangs or raises loses nothing of those before it."""
    lease, service, mark = test.leases[key], test.run.services[key], test.log_marks[key]
    server = lease.server
    if has_ended := how_it_ended(server):
        found[_DEATH] = why_it_died(server)
    if faults := lease.entrance.faults:
        found[_FAULTS] = faults.history()
    log = whole_log(server, mark)
    is_only_user = service.dedicated or not test.run.is_worker
    if not (lease.reports_own_log or has_ended):
        found["server log" if is_only_user else _SHARED_LOG] = read_logs(server, mark) if log else ""
    try:
        errors = lease.server_errors(log)
        found[_ERRORS] = _without_repeats(logged_errors(log) if errors is None and is_only_user else errors)
        found |= lease.evidence()
    except Exception as error:
        if server.container and test.run.diagnose(key):
            found[_DEATH] = why_it_died(server)
        elif not has_ended:
            found[_NO_EVIDENCE] = describe(error)
    if with_threads and service.jvm:
        found |= _jvm_threads(server)


def _without_repeats(errors: Sequence[str] | None) -> str:
    """Of many errors the first of each kind, so that a flood of one kind hides no other."""
    kinds = [[error] for error in errors or ()]
    for most, differences in _ALIKE:
        if len(kinds) > most:
            alike: dict[str, list[str]] = {}
            for kind in kinds:
                alike.setdefault(differences.sub("", kind[0]), []).extend(kind)
            kinds = list(alike.values())
    shown = []
    for first, *others in _ends_of(kinds, _MOST_ERRORS, [f"({len(kinds) - _MOST_ERRORS} other kinds)"]):
        # Redacted before it is cut, which could leave half a secret.
        lines = redact(first[:_LONGEST_ERROR]).splitlines()
        shown += _ends_of(lines, _LINES_OF_AN_ERROR, "    ...")
        shown += [f"    (and {len(others)} more like it)"] if others else []
    return "\n".join(shown)


def _ends_of(items: list[T], most: int, gap: T) -> list[T]:
    return items if len(items) <= most else [*items[: most // 2], gap, *items[-most // 2 :]]


def _python_threads() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "\n".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
    )


def _jvm_threads(server: Server) -> dict[str, str]:
    if not (server.pid or server.container):
        return {}
    mark = log_mark(server)
    send_signal(server, signal.SIGQUIT)
    with suppress(OracleTimeout):
        eventually(lambda: "JNI global ref" in read_logs(server, mark), timeout=5)
    return {_THREADS: read_logs(server, mark)}


def _shorten(title: str, text: str) -> str:
    lines = text.splitlines()
    if title.endswith((_THREADS, _SHARED_LOG)):
        return f"({len(lines)} lines, in the evidence folder)"
    if _tells_a_cause(title):
        return "\n".join(line[: 2 * _WIDTH_SHOWN] for line in lines)
    lines = [line for line in lines if not line.startswith("\tat ")]  # a JVM's stack
    left_out = [f"({len(lines) - _LINES_SHOWN} earlier lines left out)"] if len(lines) > _LINES_SHOWN else []
    return "\n".join(left_out + [line[:_WIDTH_SHOWN] for line in lines[-_LINES_SHOWN:]])


def _slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def mark_inconclusive(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """Mark a test that failed on an oracle's timeout."""
    if call.when == "setup" and _PROPERTY in item.user_properties:
        item.user_properties.remove(_PROPERTY)  # an earlier attempt's
    if call.excinfo and call.excinfo.errisinstance(OracleTimeout):
        facts(item)["inconclusive"] = True
        item.user_properties.append(_PROPERTY)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    plugins = session.config.pluginmanager
    if tests := _inconclusive(plugins.get_plugin("terminalreporter")):
        for plugin in plugins.get_plugins():
            if type(plugin).__name__ == "LogXML":
                plugin.add_global_property("seamkit.inconclusive", len(tests))


def pytest_terminal_summary(terminalreporter: Any) -> None:
    if tests := _inconclusive(terminalreporter):
        terminalreporter.section(f"seamkit: {len(tests)} of the failures INCONCLUSIVE", yellow=True)
        for test in tests:
            terminalreporter.line(f"INCONCLUSIVE {test}")


def _inconclusive(terminal: Any) -> list[str]:
    stats = terminal.stats if terminal else {}
    reports = [*stats.get("failed", []), *stats.get("error", [])]
    return sorted({report.nodeid for report in reports if facts_of(report).get("inconclusive")})
