"""The main function of a keeper (`runtime/keeper.py`), which `seamkit up` starts and `seamkit down` kills."""

import json
import os
import sys
import threading
from pathlib import Path

from seamkit.config.project import Project
from seamkit.core.errors import SeamkitError
from seamkit.egress.enter import Seal
from seamkit.network.tap import spare_taps
from seamkit.runtime.keeper import Keeper, ReservedPorts
from seamkit.runtime.run import Run
from seamkit.runtime.sharing import error_as_json
from seamkit.runtime.upkeep import KEEPER_IS_READY


def _keep(root: str, provider: str, *names: str) -> None:
    # What a service type of the user's prints must not mix with the reply to `seamkit up`.
    reply = os.dup(1)
    os.dup2(2, 1)
    try:
        project = Project.find(Path(root))
        run = Run(project)
        ports = {name: ReservedPorts() for name in names if provider == "native"}
        taps = {}
        if ports:
            seal = Seal(Run(project))
            taps = {name: spare_taps() for name in names}  # Only the supervisor has the right to open them.
            seal.end()  # With no supervisor, the namespace has no door.
        run.workspace.note_command(os.getpid())
        Keeper(run, names, ports, taps).start()
    except SeamkitError as error:
        os.write(reply, json.dumps(error_as_json(error)).encode())
        os._exit(1)  # The janitor removes what has started.
    # This fails if `seamkit up` was interrupted, and then nothing is kept.
    os.write(reply, KEEPER_IS_READY.encode())
    run.workspace.keep()
    with run.workspace.write_private("keeper.log", "").open("w") as log:
        os.dup2(log.fileno(), 2)
        os.dup2(log.fileno(), 1)
    os.close(reply)
    threading.Event().wait()


if __name__ == "__main__":
    _keep(*sys.argv[1:])
