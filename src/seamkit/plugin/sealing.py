"""Puts pytest inside the seal where it can, and says in the header which level is in force.

`enter_seal` runs before any conftest.py is imported. This file also offers the leases to a person at a
debugger, and has the supervisor stop its servers at the end. `egress/__init__.py` tells the whole story.
"""

import atexit
import os
import re
import sys
from argparse import Namespace
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import pytest

from seamkit.config.project import Project
from seamkit.core.errors import ConfigError
from seamkit.egress import development, linux, unsealed
from seamkit.egress.callers import frames_outwards
from seamkit.egress.endpoints import endpoints_in, is_local
from seamkit.egress.errors import cannot_seal, print_to_stderr, why_no_seal
from seamkit.egress.inside import (
    SealClient,
    debugger_follows_forks,
    debugger_is_attached,
    has_restarted,
    non_debugger_threads,
    offer_ports_of_later_debuggers,
    run_of_the_seal,
)
from seamkit.network import ipc
from seamkit.network.ipc import in_runner
from seamkit.network.sockets import listening_ports
from seamkit.plugin.closing import IS_LAST_RUN, is_needed_later, take_over
from seamkit.plugin.state import RUN, WORKER_VARIABLE, fail_session
from seamkit.runtime.run import Run, RunEnding
from seamkit.runtime.sharing import StackClient

if TYPE_CHECKING:
    from seamkit.egress.enter import Seal


#: The value of `WORKER_VARIABLE` for a worker that is to make a seal of its own.
SEALS_ITSELF = "seals-itself"
_WITHIN_A_SESSION = "a test has started it in its own process, which would stay sealed"
_REMOTE_WORKERS = "it must reach xdist workers on other hosts; each worker seals itself where it can"
#: By the id of its last run: a seal that a program is still in after `pytest.main()` has returned.
_idle_seals: dict[str | None, "Seal"] = {}
OUTSIDE_MARKERS = {
    "live": "reaches a real outside system; runs only with -m live",
    "paid": "reaches an outside system that charges; runs only with -m paid",
}


@dataclass
class Sealing:
    """Whether and how this pytest process is sealed."""

    #: Whether the process ends with this pytest session. `pytest.main()` returns to its caller.
    is_the_program: bool
    #: The connection to the supervisor. None outside a seal.
    client: SealClient | None = None
    #: Whether the seal is this run's, and not that of a test which started this pytest.
    is_own: bool = False
    #: Whether this process made the seal.
    made_seal: bool = False
    #: Why `auto` took the next level.
    why_not: str = ""
    #: Whether nothing may be done to this process that cannot be undone, as Landlock cannot.
    guard_only: bool = False
    #: Whether this is a controller whose workers each make a seal of their own.
    workers_seal_themselves: bool = False
    #: Whether the program had threads of its own before the seal, which stay outside it.
    threads_outside: bool = False
    #: What pytest will exit with, once the session has ended.
    exit_status: int | None = None
    #: By service: the address that works outside the seal while a debugger is open.
    offered: dict[str, str] = field(default_factory=dict)
    offers: ExitStack = field(default_factory=ExitStack)

    @property
    def is_sealed(self) -> bool:
        """By a network namespace, or by the runner's network."""
        return bool(self.client) or in_runner()


SEALING: pytest.StashKey[Sealing] = pytest.StashKey()


def enter_seal(config: pytest.Config, project: Project) -> None:
    """Seal the process, where the settings and the machine allow it."""
    wanted, role = project.settings.egress, os.environ.get(WORKER_VARIABLE)
    sealing = config.stash[SEALING] = Sealing(bool(role) or _is_pytest_the_program())
    enclosing_run = run_of_the_seal()  # None unless this process is already in a seal
    stack = StackClient.inherited(project.root)
    sealing.is_own = bool(stack and stack.run == enclosing_run)
    sealing.guard_only = _is_within_a_session()
    if has_restarted():  # This process made the seal, and had to start again to enter it.
        from seamkit.egress.enter import Seal

        _keep_until_exit(Seal.after_restart(), sealing)
    elif (idle := _idle_seals.get(enclosing_run)) and idle.is_held:  # A second `pytest.main()`.
        idle.renew(Run(project), has_live_tests=asks_for_live_tests(config.known_args_namespace))
        _keep_for_next_session(config, _idle_seals.pop(enclosing_run))
        sealing.is_own = sealing.made_seal = True
    elif sealing.is_own and not (role or sealing.guard_only) and _local_ports_are_taken(project):
        # As under `seamkit run -- make test`, whose own leases have them. A worker's namespace has its own.
        with suppress(OSError):  # This process has threads. The lease then names the port.
            linux.join(ipc.ask("worker")[1])
    elif wanted not in ("auto", "sealed") or sealing.is_own:
        pass  # No seal is wanted, or the process is already inside the right one.
    elif in_runner() and not enclosing_run:
        pass  # `seamkit run` could make no seal in the container, whose own network has to do.
    elif role and role != SEALS_ITSELF:  # A local xdist worker, which its controller has placed.
        if wanted == "sealed" and not enclosing_run:
            raise cannot_seal("this xdist worker is outside its controller's seal", "Use local workers (-n).")
    elif sealing.guard_only and (enclosing_run or wanted == "auto"):
        sealing.why_not = _WITHIN_A_SESSION
    elif not role and _has_remote_workers(config.known_args_namespace):
        sealing.why_not, sealing.guard_only, sealing.workers_seal_themselves = _REMOTE_WORKERS, True, True
    else:  # The usual case: pytest seals itself.
        _make_seal(config, project, sealing, is_worker=bool(role))
    if enclosing_run or sealing.made_seal:
        sealing.threads_outside = sealing.made_seal and not sealing.is_the_program and _has_threads_outside()
        sealing.client = SealClient()
        config.add_cleanup(sealing.client.close)
        config.add_cleanup(sealing.offers.close)
        offer_ports_of_later_debuggers()
    # A local worker's namespace is its own. A worker that made its seal keeps it for the next one.
    has_own_namespace = role != SEALS_ITSELF if role else sealing.made_seal
    config.stash[IS_LAST_RUN] = sealing.is_the_program and (has_own_namespace or not sealing.client)


def _local_ports_are_taken(project: Project) -> bool:
    ports = [port for table in project.settings.services.values() if (port := table.get("local_port"))]
    return any(port in listening_ports() for port in ports if isinstance(port, int))


def _make_seal(config: pytest.Config, project: Project, sealing: Sealing, *, is_worker: bool) -> None:
    from seamkit.egress.enter import Seal
    from seamkit.egress.supervisor import check_bridges

    is_required = project.settings.egress == "sealed"
    # The supervisor inherits this `Run` at the fork. pytest makes its own afterwards.
    run = Run(project)
    capture = config.pluginmanager.get_plugin("capturemanager")
    may_restart = sealing.is_the_program and _is_pytest_the_command() and not debugger_is_attached()
    # A forked child has none of the program's threads. A debugger's come back if it follows the fork.
    loses_nothing = debugger_follows_forks() and not non_debugger_threads()

    def before_restart() -> None:
        os.chdir(config.invocation_params.dir)
        if capture:
            capture.stop_global_capturing()

    # The process that stays outside writes to the real terminal.
    with capture.global_and_fixture_disabled() if capture else nullcontext():
        if is_required and (error := check_bridges(run)):
            print_to_stderr(str(error))
            raise SystemExit(error.exit_status)
        try:
            new_seal = Seal(
                run,
                has_live_tests=asks_for_live_tests(config.known_args_namespace),
                may_fork=not is_worker and (is_required or loses_nothing),
                before_restart=before_restart if may_restart and not is_worker else None,
            )
        except ConfigError as error:
            if is_required:
                raise
            sealing.why_not = why_no_seal(error.cause)
            return
    _keep_until_exit(new_seal, sealing)
    if is_worker or not sealing.is_the_program:  # execnet's socket server runs one worker after another
        _keep_for_next_session(config, new_seal)


def _keep_until_exit(new_seal: "Seal", sealing: Sealing) -> None:
    sealing.is_own = sealing.made_seal = True

    # After the handlers that the tests have registered, whose attempts count too.
    @atexit.register
    def end() -> None:
        if new_seal.end():
            fail_after_exit(sealing)


def _keep_for_next_session(config: pytest.Config, new_seal: "Seal") -> None:
    """Keep the seal for the next pytest session of this process, which can never leave it."""
    config.add_cleanup(new_seal.restore_variables)
    config.add_cleanup(partial(_idle_seals.__setitem__, run_of_the_seal(), new_seal))


def _has_threads_outside() -> bool:
    own = os.readlink("/proc/thread-self/ns/net")  # noqa: PTH115
    for thread in non_debugger_threads():
        with suppress(OSError):
            if os.readlink(f"/proc/self/task/{thread.native_id}/ns/net") != own:  # noqa: PTH115
                return True
    return False


def fail_after_exit(sealing: Sealing) -> None:
    """Turn an exit status that says all is well into 1, although pytest has already returned it."""
    if sealing.is_the_program and sealing.exit_status in (
        pytest.ExitCode.OK,
        pytest.ExitCode.NO_TESTS_COLLECTED,
    ):
        _fail_at_exit()


def pytest_report_header(config: pytest.Config) -> list[str]:
    """Name the level that is in force, and the reason for it."""
    settings, sealing = config.stash[RUN].project.settings, config.stash[SEALING]
    if not sealing.is_sealed:
        return unsealed.header(settings, sealing.why_not, guard_only=sealing.guard_only)
    how = "the runner's internal network" if in_runner() else "a network namespace"
    facts = [f"by {how}: C libraries and child processes too"]
    if not sealing.client:
        facts.append("no door can open, and only Python's attempts are reported")
    elif opened := [*settings.egress_allow, *(["Docker"] if settings.allow_docker else [])]:
        facts.append(f"allowed: {', '.join(opened)}")
    if sealing.threads_outside:
        facts.append("threads that the calling program started earlier have only the guard")
    return [f"seamkit: egress: sealed ({'; '.join(facts)})"]


def pytest_sessionstart(session: pytest.Session) -> None:
    """Have the summary name the level of an unsealed worker, since a worker's header is not shown."""
    run, sealing = session.config.stash[RUN], session.config.stash[SEALING]
    if run.is_worker and sealing.why_not and not sealing.is_sealed:
        first_line = unsealed.header(run.project.settings, sealing.why_not)[0]
        run.notice(f"{first_line}, in a worker on {os.uname().nodename}")


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    """Name the hidden socket files that were tried, since a client can only say that its server is down."""
    client, stats = config.stash[SEALING].client, terminalreporter.stats
    if client and any(stats.get(outcome) for outcome in ("failed", "error", "skipped")):
        for path in client.tried_sockets():
            advice = "It is a server of this machine, which is outside the seal."
            if path in development.engine_sockets():
                advice = "If the tests start containers, add `allow_docker = true` to [tool.seamkit]."
            terminalreporter.line(
                f"seamkit: a connection to the socket {path} was refused. {advice}", yellow=True
            )


def pytest_enter_pdb(config: pytest.Config) -> None:
    """Say how to reach each lease from another terminal."""
    with suppress(OSError):  # the supervisor has gone, which may be what is being debugged
        _offer_leases(config)
    for line in _describe_offers(config.stash[SEALING].offered):
        config.get_terminal_writer().line(line)


def pytest_leave_pdb(config: pytest.Config) -> None:
    """Withdraw the offered addresses, since a server may have no password."""
    if not debugger_is_attached():
        config.stash[SEALING].offers.close()
        config.stash[SEALING].offered.clear()


def offer_leases_to_debugger(item: pytest.Item) -> None:
    """Under an editor's debugger, which stops without telling pytest, print the leases' addresses now."""
    if debugger_is_attached() and (new := _offer_leases(item.config)):
        capture = item.config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            print("", *_describe_offers(new), sep="\n", file=sys.stderr)


def _offer_leases(config: pytest.Config) -> dict[str, str]:
    """Make each lease reachable from the machine. Return the addresses that are new, by service."""
    run, sealing, new = config.stash[RUN], config.stash[SEALING], {}
    for key, lease in tuple(run.leases.items()):
        # No fault touches the direct address, but on a bridge it holds the bridge's own login.
        url = lease.direct_url if lease.entrance.faults and key not in run.bridged else lease.url
        if url and key not in sealing.offered:
            for host, port in endpoints_in(url) if sealing.client else ():
                if port and is_local(host):
                    offer = sealing.offers.enter_context(closing(ipc.SealRequest("offer_lease", host, port)))
                    url = url.replace(f"{host}:{port}", f"{host}:{offer.answer}")
            new[key] = sealing.offered[key] = url
    return new


def _describe_offers(addresses: dict[str, str]) -> list[str]:
    return [f"seamkit: from another terminal, {key} is at {url}" for key, url in addresses.items()]


def stop_servers(session: pytest.Session) -> None:
    """Have the supervisor stop its servers, and take over its errors, leaks and notices."""
    config, sealing = session.config, session.config.stash[SEALING]
    if not sealing.made_seal or is_needed_later(config):
        return
    try:
        report, _ = ipc.ask("stop_servers")
    except OSError:
        return  # it was killed, and its janitor cleans up
    ending = RunEnding(**report)
    take_over(config, ending)
    if ending.is_failure(strict_leaks=config.stash[RUN].project.settings.strict_leaks):
        fail_session(session)


def _has_remote_workers(options: Namespace) -> bool:
    """Whether pytest's options put an xdist worker on another host."""
    specs = getattr(options, "tx", None) or ()
    # A spec such as `2*popen//python=...` has its keys between double slashes.
    keys = [{part.partition("=")[0].rpartition("*")[2] for part in spec.split("//")} for spec in specs]
    return any("popen" not in spec_keys or "via" in spec_keys for spec_keys in keys)


def asks_for_live_tests(options: Namespace) -> bool:
    """Whether `-m` selects tests that may reach the outside."""
    return bool(asked_for(getattr(options, "markexpr", "") or "") & OUTSIDE_MARKERS.keys())


def asked_for(expression: str) -> set[str]:
    """The names that a `-m` expression mentions other than to exclude them."""
    asked = set()
    groups, negated = [False], False
    for word in re.findall(r"[()]|\"[^\"]*\"|'[^']*'|[^\s()]+", expression):
        if word == "not":
            negated = not negated
            continue
        if word == "(":
            groups.append(groups[-1] != negated)
        elif word == ")":
            groups = groups[:-1] or [False]
        elif groups[-1] == negated:
            asked.add(word)
        negated = False
    return asked


def _is_pytest_the_program() -> bool:
    """False where another program has called `pytest.main()`, and will go on after it."""
    frame: FrameType | None = sys._getframe()
    # The frames of pytest's start, up to whoever began it.
    while frame and frame.f_code.co_name != "_prepareconfig":
        frame = frame.f_back
    while frame and frame.f_back and frame.f_back.f_globals is frame.f_globals:
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name.endswith("console_main")


def _is_pytest_the_command() -> bool:
    """Whether the command line starts pytest and no script, so that it is safe to run it again."""
    program = Path(sys.argv[0])
    return program.name in ("pytest", "py.test") or program.parts[-2:] == ("pytest", "__main__.py")


def _is_within_a_session() -> bool:
    """Whether another pytest session of this process has started this one, as `pytester` does."""
    return any(frame.f_code.co_name == "wrap_session" for frame in frames_outwards(sys._getframe()))


@cache
def _fail_at_exit() -> None:
    """Exit with 1 from a C exit handler. Those run after Python's, which cannot change the status."""
    import ctypes

    libc = ctypes.CDLL(None)
    getattr(libc, "__cxa_atexit")(libc._exit, ctypes.c_void_p(1), None)
