"""What `egress = "auto"` does where there is no seal: Landlock if the kernel has it, and always the guard."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from seamkit.config.settings import EgressSettings, parse_allowed
from seamkit.egress.development import PreexistingListeners, forbidden_places, usual_ports
from seamkit.egress.endpoints import KnownTypes, address_of, endpoints_of, is_local
from seamkit.egress.errors import print_to_stderr
from seamkit.egress.guard import Guard, leave_parents_guard
from seamkit.egress.in_child import ParentGuard
from seamkit.egress.inside import debugger_endpoint
from seamkit.network import ipc, landlock
from seamkit.providers.docker import EngineError, docker_output
from seamkit.providers.docker import endpoint as engine_address
from seamkit.runtime.run import Run

_APPARMOR = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
_ALLOW_A_SEAL = "sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0"
_DNS_PORT, _SSH_PORT, _WEB_PORTS = 53, 22, {80, 443}
_LOOPBACK = (address_of("127.0.0.1"), address_of("::1"))


@dataclass
class Fallback:
    """How a run without a seal is kept from the machine's servers. xdist workers get their controller's."""

    root: str
    earlier: PreexistingListeners
    has_landlock: bool = False
    #: Ports of the machine's own servers that stay open, because an allowed host elsewhere has the same.
    shared_ports: list[int] = field(default_factory=list)
    #: Where `observer.py` logs what Landlock refuses. None where that cannot be seen.
    log_folder: str | None = None

    @property
    def log_file(self) -> Path | None:
        """The log of this process and its children."""
        if self.log_folder is None:
            return None
        from seamkit.egress.observer import log_file

        return log_file(Path(self.log_folder), os.getpid())


# The fallbacks of this process's runs, the latest last. Landlock lasts as long as the process does.
_entered: list[Fallback] = []


def enter(run: Run, parent: ParentGuard | None, *, live: bool = False, guard_only: bool = False) -> Fallback:
    """List the machine's servers, and close their ports to this thread and all that it starts.

    `live` says that tests may reach any outside host. `guard_only` leaves out Landlock, which cannot be
    undone.
    """
    outer = _fallback_of(parent)
    if parent and outer:
        landlock.closed_ports.update(parent.address["closed_ports"])
    if outer and outer.root == str(run.project.root) and (run.server_source or run.is_worker):
        fallback = outer
    else:
        known = KnownTypes(run.services.values())
        fallback = Fallback(str(run.project.root), PreexistingListeners.now(run, known))
        # A process can have one observer, which an outer or an earlier run may have started.
        logs = (other.log_folder for other in (outer, *_entered) if other and other.log_folder)
        fallback.log_folder = next(logs, None)
        if landlock.is_available() and not guard_only:
            _close_ports(run, known, fallback, live=live)
    _entered.append(fallback)
    return fallback


@dataclass
class CommandOutcome:
    """What the guard found while a command ran."""

    #: Whether a blocked attempt fails it. Known once it has ended.
    failed: bool = False


@contextmanager
def guarding(run: Run) -> Iterator[CommandOutcome]:
    """For `seamkit run` without a seal: guard the commands started in the block, and print refusals."""
    parent, outcome = leave_parents_guard(), CommandOutcome()
    fallback = enter(run, parent) if run.project.settings.egress == "auto" else None
    with closing(Guard(run, fallback=fallback, parent=parent)) as guard:
        guard.during = "the command"
        guard.development.read_all()
        yield outcome
        for refusal in guard.take_refusals():
            print_to_stderr(refusal.text)
            outcome.failed |= refusal.fails


def header(settings: EgressSettings, why_not: str, *, guard_only: bool = False) -> list[str]:
    """The header's lines for a run without a seal. `why_not` is empty if no seal was wanted."""
    if settings.egress == "off":
        return ["seamkit: egress: off (nothing is blocked)"]
    fallback = _entered[-1] if _entered and settings.egress == "auto" else None
    has_landlock = bool(fallback and fallback.has_landlock and not guard_only)
    why = "no seal" if fallback else "as the settings ask"
    if why_not:
        why = f"not sealed, because {why_not}"
    allowed = f"; allowed: {', '.join(settings.egress_allow)}" if settings.egress_allow else ""
    lines = [f"egress: {'landlock' if has_landlock else 'guard'} ({why}{allowed})"]
    lines.append(
        limits(has_landlock) if fallback else f"{limits(False)}, or tests from this machine's servers"
    )
    if fallback and fallback.shared_ports:
        ports = ", ".join(map(str, fallback.shared_ports))
        lines.append(f"they can also reach this machine's port {ports}, which an allowed host uses too")
    if has_landlock and fallback and not fallback.log_folder:
        lines.append("it cannot report what Landlock stops, because the kernel refuses it an observer")
    if fallback and (remedy := how_to_allow_a_seal()):
        lines.append(remedy)
    return [f"seamkit: {line}" for line in lines]


def limits(has_landlock: bool) -> str:
    """The sentence that says what Landlock, or the guard alone, cannot stop."""
    clients = "it cannot stop most C libraries, or programs that are not Python"
    return f"{clients}, from reaching other hosts, UDP ports or socket files" if has_landlock else clients


def how_to_allow_a_seal() -> str | None:
    """The command for Ubuntu, where AppArmor keeps ordinary users from making namespaces."""
    with suppress(OSError):
        if _APPARMOR.read_text().strip() == "1":
            return f"to allow a seal on this machine, run `{_ALLOW_A_SEAL}`"
    return None


def how_to_get_own_ports(settings: EgressSettings) -> str:
    """The remedy for workers that share one loopback, with a way to a seal only if it works here."""
    from seamkit.egress.namespace import why_impossible

    steps = ['set egress = "auto"'] if settings.egress in ("off", "guard") else []
    if not (reason := why_impossible()):
        steps = steps or ["start pytest as a command of its own"]
    elif how_to_allow_a_seal():
        steps.append(f"run `{_ALLOW_A_SEAL}`")
    elif sys.platform != "linux":
        steps.append("with Docker running, use `seamkit run --runner -- pytest -n auto`")
    elif "not permitted" in reason and Path("/.dockerenv").exists() and not ipc.in_runner():
        options = "--security-opt seccomp=unconfined --security-opt apparmor=unconfined"
        steps.append(f"start this container with `{options}`")
    else:
        steps = []
    remedy = "Run without -n, or give the address to the application with `export`."
    return f"{remedy} For each worker to have its own ports, {' and '.join(steps)}." if steps else remedy


def _fallback_of(parent: ParentGuard | None) -> Fallback | None:
    with suppress(OSError):  # Its run has ended, or is on another host.
        if parent and (fields := parent.ask("fallback")):
            return Fallback(**fields | {"earlier": PreexistingListeners(**fields["earlier"])})
    return None


def _close_ports(run: Run, known: KnownTypes, fallback: Fallback, *, live: bool) -> None:
    """Have Landlock close the ports of the machine's servers, except those that the run needs."""
    from seamkit.egress import observer

    settings = run.project.settings
    taken = {port for port, _ in fallback.earlier.sockets}
    here, elsewhere = _needed_ports(run, known, taken)
    allowed = [parse_allowed(entry) for entry in settings.egress_allow]
    for host, port in allowed:
        is_here = is_local(host) if isinstance(host, str) else any(own in host for own in _LOOPBACK)
        if is_here:
            here |= {port} if port else taken
        else:
            elsewhere |= {port} if port else _WEB_PORTS
    if live:
        elsewhere |= _WEB_PORTS
    # With these, a test may rightly find a server at a usual port: on another host, or in its own container.
    any_port = live or settings.allow_docker or any(port is None for _, port in allowed)
    usual = usual_ports(known) | {port for _, port in forbidden_places(run) if port}
    ports = (taken if any_port else taken | usual) - here - elsewhere
    fallback.shared_ports = sorted(taken & elsewhere - here)
    if fallback.log_folder is None and (folder := observer.start(ports)):
        fallback.log_folder = str(folder)
    with suppress(OSError):  # The kernel takes 16 limits, and the header then names the guard.
        if ports - landlock.closed_ports:
            landlock.close_ports(ports)
        fallback.has_landlock = True


def _needed_ports(run: Run, known: KnownTypes, taken: set[int]) -> tuple[set[int], set[int]]:
    """The ports of the services, the engine and the debugger: those on this machine, and those elsewhere."""
    here = {_DNS_PORT}
    elsewhere: set[int] = set()
    warm = run.stack.warm.servers if run.stack.warm else {}
    for server in (*run.bridged.values(), *warm.values()):
        for host, port in endpoints_of(server, known):
            if port and is_local(host):
                here.add(port)
            elif port:
                elsewhere.add(port)
    for service in run.services.values():
        # Where the developer's server has the port, the lease cannot be had and the port must stay closed.
        here |= {
            port for name, port in service.config if re.fullmatch(r"local_(\w+_)?port", name) and port
        } - taken
    if run.project.settings.provider != "native" and run.services.keys() - run.bridged.keys() - warm.keys():
        here |= _ports_of_plain_compose()
    if run.project.settings.allow_docker or run.project.settings.provider != "native":
        engine = urlsplit(engine_address())
        if engine.hostname:
            here.add(engine.port or _SSH_PORT)
    if (editor := debugger_endpoint()) and editor.port:
        here.add(editor.port)
    return here, elsewhere


def _ports_of_plain_compose() -> set[int]:
    """The ports of the shipped services that `docker compose up` has started, which a run may attach to."""
    with suppress(EngineError):
        rows = docker_output(
            "ps", "--format", '{{.Label "com.docker.compose.service"}} {{.Ports}}', timeout=10
        )
        relays = (row for row in rows.splitlines() if row.partition(" ")[0].endswith("-relay"))
        return {int(port) for row in relays for port in re.findall(r":(\d+)->", row)}
    return set()
