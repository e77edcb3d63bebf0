import shutil
import subprocess

import pytest


@pytest.fixture
def run_program():
    """Runs one of the programs of .ci/clients/install, and skips the test where that is missing."""

    def run(program, *arguments, **options):
        if not shutil.which(program):
            pytest.skip(f"needs `{program}` on PATH, from .ci/clients/install")
        done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr

    return run
