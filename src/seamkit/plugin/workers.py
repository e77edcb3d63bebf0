"""Hands the controller's servers and settings to xdist workers."""

import os
import shlex
import sys
from collections.abc import Sequence
from typing import Any

import pytest

from seamkit.core.errors import ConfigError, SeamkitError
from seamkit.egress.inside import self_sealing_command, worker_command
from seamkit.egress.unsealed import how_to_get_own_ports
from seamkit.network.entrance import check_local_port
from seamkit.plugin.egress import worker_variables
from seamkit.plugin.sealing import SEALING, SEALS_ITSELF
from seamkit.plugin.state import RUN, WORKER_VARIABLE
from seamkit.runtime import sharing
from seamkit.runtime.run import Run


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config, specs: Sequence[Any]) -> None:
    """Give each worker on this machine the run's servers and, inside a seal, a loopback of its own."""
    run, sealing = config.stash[RUN], config.stash[SEALING]
    if not (sealing.is_own or sealing.workers_seal_themselves):
        _check_local_ports(run, sum(bool(spec.popen and not spec.via) for spec in specs))
    # A worker on another host inherits nothing, and cannot reach this one's unix socket.
    variables = {
        name: value for name, value in os.environ.items() if name.startswith("SEAMKIT_") or name == "CI"
    }
    variables.pop(sharing.VARIABLE, None)
    for spec in specs:
        role, shared = "1", {}
        if sealing.workers_seal_themselves:
            role = SEALS_ITSELF
            if spec.ssh or spec.vagrant_ssh:
                spec.python = self_sealing_command(spec.python or "python")
            elif spec.popen and not spec.via:
                spec.python = self_sealing_command(spec.python or shlex.quote(sys.executable))
        elif spec.popen and not spec.via:
            shared = worker_variables(config) | (run.share() if run.services else {})
            if sealing.is_own:
                spec.python = worker_command(spec.python)
        spec.env = {**variables, **shared, WORKER_VARIABLE: role, **spec.env}


def _check_local_ports(run: Run, workers: int) -> None:
    """Workers that share one loopback cannot each have the same port."""
    for key, service in run.services.items():
        if port := service.config.local_port:
            if key in run.leases:
                run.leases[key].entrance.close()  # the controller runs no test, and its worker needs the port
            try:
                if workers > 1:
                    raise ConfigError(
                        "INTEGRATION.LOCAL_PORT_UNAVAILABLE",
                        f"{key} has local_port = {port}, which {workers} workers cannot share",
                        remedy=how_to_get_own_ports(run.project.settings),
                    )
                check_local_port(key, port, service.traits.socket_files)
            except SeamkitError as error:
                raise pytest.UsageError(str(error)) from None
