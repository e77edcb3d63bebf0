"""One virtual environment for each contender, holding what its own docs tell a user to install."""

import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
HOME = REPOSITORY / ".venv-bench"
_COMMON = ["pytest", "psycopg[binary]", "redis"]
_PEERS = {
    "plain": ["pika"],
    "pytest-postgresql": ["pytest-postgresql==10.0.0"],
    "testcontainers": ["testcontainers[postgres,redis]==4.15.0"],
    "pytest-docker": ["pytest-docker==3.2.6"],
    "seamkit": ["seamkit[postgres,redis,kafka,s3,mysql,mongodb,rabbitmq,tls] @ {repository}"],
}
_UV = [sys.executable, "-m", "uv", "--quiet", "--native-tls"]


def prepare() -> None:
    """The first call needs the network. Later ones only rebuild seamkit from the checkout."""
    for name, packages in _PEERS.items():
        if not (HOME / name / ".ready").exists():
            subprocess.run([*_UV, "venv", "--clear", "--python", sys.executable, HOME / name], check=True)
            wanted = [each.format(repository=REPOSITORY.as_uri()) for each in _COMMON + packages]
            _install(name, "--constraints", REPOSITORY / "requirements-dev.lock", *wanted)
            (HOME / name / ".ready").touch()
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", HOME], cwd=REPOSITORY, check=True
    )
    _install("seamkit", "--offline", "--no-deps", "--reinstall", max(HOME.glob("seamkit-*.whl")))


def prepare_wagtail() -> None:
    """Apart from the others, since it is large and few groups need it."""
    subprocess.run(
        [*_UV, "venv", "--allow-existing", "--python", sys.executable, HOME / "wagtail"], check=True
    )
    wheel = max(HOME.glob("seamkit-*.whl"))
    _install("wagtail", "--reinstall-package=seamkit", f"{wheel}[postgres]", "wagtail", "pytest-django")


def program(venv: str, name: str) -> Path:
    return HOME / venv / "bin" / name


def _install(venv: str, *arguments: object) -> None:
    command = [*_UV, "pip", "install", "--compile-bytecode", "--python", program(venv, "python"), *arguments]
    subprocess.run([str(each) for each in command], check=True)
