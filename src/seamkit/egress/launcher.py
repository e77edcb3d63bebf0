"""A script that enters a namespace and then replaces itself with a command: `launcher.py STEP COMMAND...`.

Only a process with one thread can do that, so it happens before the real interpreter starts. The step
`worker` gives an xdist worker a new namespace inside the present seal. The step `users` prepares a worker
that will make a seal of its own. Any other step lists the descriptors of namespaces to join.
"""

import os
import posix
import sys


def _prepare_own_seal() -> None:
    from seamkit.egress import linux, namespace

    if os.geteuid() != 0 and not namespace.why_impossible():
        namespace.unshare_with_users()
        linux.keep_power_to_seal()


def _join(step: str) -> None:
    sys.path.append(__file__.rsplit(os.sep, 3)[0])  # started without `site`, to be quick
    from seamkit.egress import linux
    from seamkit.network import ipc

    try:
        linux.join(ipc.ask("worker")[1] if step == "worker" else list(map(int, step.split(","))))
    except OSError as error:
        sys.exit(f"seamkit: cannot give this process a network of its own: {error}")


if __name__ == "__main__":
    step, *command = sys.argv[1:]
    if hasattr(os, "original_execvp"):
        # pydevd has started its threads in this script. It adds itself to the command and then calls this.
        launcher = [sys.executable, *([] if step == "users" else ["-S"]), "-P", __file__, step]
        os.original_execvp = lambda _, debugged: posix.execv(sys.executable, [*launcher, *debugged])
    elif step == "users":
        _prepare_own_seal()
    else:
        _join(step)
    os.execvp(command[0], command)
