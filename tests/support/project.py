"""Drives seamkit as a user does: files in a folder, and commands in child processes."""

import getpass
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest

from seamkit.core.clock import monotonic

_NOT_INHERITED = (
    "CI",
    "PYTEST_ADDOPTS",
    "PYTEST_CURRENT_TEST",
    "PYTEST_XDIST_WORKER",
    "PYTEST_XDIST_WORKER_COUNT",
)


class UserProject:
    """Runs on the native provider, unless `env` or the configuration says otherwise."""

    def __init__(self, root):
        self.root = root.resolve()
        self.root.mkdir(parents=True, exist_ok=True)
        self._children = []

    def configure(self, toml):
        return self.write("pyproject.toml", toml)

    def write(self, path, text):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text), encoding="utf-8")
        return file

    def environment(self, env=None):
        """A value of None in `env` removes the variable."""
        variables = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        variables |= {
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_PLUGINS": "seamkit.plugin",
            "COLUMNS": "200",
        }
        # Under AS_USER the user has no name, and pytest would share /tmp/pytest-of-unknown with strangers.
        variables.setdefault("LOGNAME", getpass.getuser())
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # compiling pytest anew for each run is slow
        config = self.root / "pyproject.toml"
        if not (config.exists() and b"provider" in config.read_bytes()):
            variables["SEAMKIT_PROVIDER"] = "native"
        return {name: str(value) for name, value in (variables | (env or {})).items() if value is not None}

    def pytest_command(self, *args):
        xdist = ["-p", "xdist"] if any(str(each).startswith(("-n", "--tx")) for each in args) else []
        return [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *xdist, *map(str, args)]

    def pytest(self, *args, env=None):
        return self.run(self.pytest_command(*args), env=env)

    def cli(self, *args, env=None):
        return self.run([sys.executable, "-m", "seamkit", *map(str, args)], env=env)

    def run(self, argv, env=None):
        began = monotonic()
        child = self.spawn(argv, env=env, stderr=subprocess.PIPE)
        out, err = child.communicate()
        print(f"$ {' '.join(map(str, argv))}\n{out}{err}")
        return pytest.RunResult(child.returncode, out.splitlines(), err.splitlines(), monotonic() - began)

    def spawn(self, argv, env=None, stderr=subprocess.STDOUT):
        """A child in a process group of its own, with its output on a pipe."""
        child = subprocess.Popen(
            argv,
            cwd=self.root,
            env=self.environment(env),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._children.append(child)
        return child

    def end_children(self):
        for child in self._children:
            if child.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
            with child:
                pass
