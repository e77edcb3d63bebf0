"""Runs a migration command or function against the database that is being built.

The program cannot be led to the developer's database by the shell or by a `.env` file: every usual variable
names the template, and a program that would load such a file over them is refused. Each Python process of
the step loads step_site/sitecustomize.py, which reports what it uses. `run` returns that as a `Usage`.
"""

import json
import os
import re
import selectors
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

from seamkit.config import env_files
from seamkit.providers.inspection import last_lines, read_log_file
from seamkit.spi import LeaseRequest, ServiceConfig, Traits
from seamkit.spi.exports import fill, render_exports
from seamkit.spi.lease import Child
from seamkit.sql import inputs
from seamkit.sql.cache import Arcs
from seamkit.sql.step_site import sitecustomize as observer
from seamkit.sql.steps import ScriptError, Step

# In a child: an application imported here would keep the template's URL, and a pool connected to it.
_CALL = """
import asyncio, inspect, os, pkgutil, sys
sys.path[:0] = sys.argv[2:]
result = pkgutil.resolve_name(sys.argv[1])(os.environ["SEAMKIT_TEMPLATE_URL"])
if inspect.iscoroutine(result):
    asyncio.run(result)
"""
_EXPORT_IT = (
    "The program took its address from a variable of .env, which seamkit led nowhere to protect your"
    " database. Add that variable to the service's `export`."
)
#: In the host name that an unexported address gets, so that the program's own error explains it.
_NOT_EXPORTED = "seamkit-does-not-export"
_LOCAL = ("localhost", "127.0.0.1", "::1")
_FILE = r"""[\w./${}()"'-]*\.env\b"""
#: Ways outside Python to load such a file over the environment.
_OVERRIDES = re.compile(
    rf"""(?mx)(?:^|[\s;&|("'@])(?:source|\.|-?include|cat|grep[^|\n]*)[ \t]+{_FILE} | <[ \t]*{_FILE}
    | \bdotenv\b.*[ \t](?:-o|--override|--overload)\b | \b(?:env-cmd|godotenv\.Overload|Dotenv\.overload)\b
    | \b(?:config|dotenv)\([^)]*\b(?:override|overload)\s*:\s*true | ^set[ ]dotenv-override"""
)
#: The files that a launcher reads without being told.
_READ_BY = {
    "make|gmake": "Makefile makefile GNUmakefile",
    "just": "[jJ]ustfile",
    "npm|npx|yarn|pnpm|bun|node|knex|sequelize|prisma|drizzle-kit": "package.json *.js *.[cm]js *.ts",
}
_SCRIPT = re.compile(r"[^.]*|.*\.(sh|bash|mk|[cm]?js|ts|rb|go)")


class Target(Protocol):
    """The database that steps fill. It also has `host`, `port` and `password`."""

    @property
    def database(self) -> str:
        """The database's name."""

    @property
    def user(self) -> str:
        """The role that steps run as."""

    @property
    def url(self) -> str:
        """The database's URL, with the login."""


#: Called with the migration files that are running, whenever they change. None is seamkit's own work.
Announce = Callable[[Sequence[str] | None], None]


def announce_nothing(files: Sequence[str] | None) -> None:
    """The `Announce` for steps that the gate does not watch."""


@dataclass
class Usage:
    """What the Python processes of one step reported."""

    step: Step
    #: When the step began, by the clock of the file system.
    began: float
    #: Whether a program ran that is not Python, and so reported nothing.
    ran_unobserved: bool = True
    #: By kind and name. Files and folders have the fingerprint that they had at their first use.
    used: dict[tuple[str, str], str | None] = field(default_factory=dict)
    arcs: Arcs = field(default_factory=dict)


def run(
    step: Step,
    target: Target,
    root: Path,
    request: LeaseRequest,
    variables: Mapping[str, str | None],
    config: ServiceConfig,
    traits: Traits,
    migrations: Sequence[str] | None = None,
    announce: Announce = announce_nothing,
) -> Usage:
    """Run the step's program. `variables` are those that the server's clients read; None unsets one.

    With `migrations`, which are the project's migration files, the step's lines are traced for the gate.
    """
    shown = step.call or step.command or ""
    where = f"`{shown if isinstance(shown, str) else shlex.join(shown)}`"
    try:
        argv = _argv(step, target, root)
    except ValueError as error:
        raise ScriptError(where, str(error)) from None
    # Every usual way to name a database names the template, whatever the user's shell had.
    own = {
        **request.upstream,
        "SEAMKIT_TEMPLATE_URL": target.url,
        "DATABASE_URL": target.url,
        **variables,
        **render_exports(request.export, target),
    }
    shielded = _shield_from_env_files(own, () if step.call else argv, root, config, traits)
    merged = {
        **os.environ,
        # The virtual environment need not be activated for its `alembic` to be found.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "SEAMKIT_PROJECT_PATH": os.pathsep.join(_project_path(root)),
        **shielded,
    }
    env = {name: value for name, value in merged.items() if value is not None}
    env["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(Path(observer.__file__).parent), env.get("PYTHONPATH")])
    )
    assert request.workspace
    with tempfile.TemporaryDirectory(dir=request.workspace.folder) as name:
        folder = Path(name)
        env[observer.FOLDER_VARIABLE] = name
        job = {"root": str(root), "search_path": inputs.search_path(root), "migrations": migrations}
        (folder / observer.JOB).write_text(json.dumps(job))
        (folder / observer.REPORT).touch()
        os.mkfifo(folder / observer.QUESTIONS)
        os.mkfifo(folder / observer.ANSWERS)
        child = request.workspace.spawn(argv, cwd=root, env=env, log=folder / "log")
        if status := _answer_until_exit(child, folder, announce):
            output = last_lines(read_log_file(folder / "log"), 40)
            remedy = _EXPORT_IT if _NOT_EXPORTED in output else ""
            raise ScriptError(f"{where}, with exit status {status}", output, remedy)
        usage = _read_usage(step, folder, child.pid)
    for variable in shielded:
        usage.used.pop(("variable", variable), None)
    # A shell script that ends by becoming Python has done its own reading before.
    if not _is_python(argv[0], root, env["PATH"]):
        usage.ran_unobserved = True
    return usage


def named_files(step: Step, root: Path) -> list[Path]:
    """The files that a command has as its program or its arguments."""
    words = step.command.split() if isinstance(step.command, str) else step.command or ()
    paths = [root / word.strip("'\"") for word in words if not Path(word).is_absolute()]
    return list(filter(os.path.isfile, paths))


def _answer_until_exit(child: Child, folder: Path, announce: Announce) -> int:
    """Answer the child's tracer until the child ends, and give its exit status."""
    # Each pipe is opened at both ends, so that it neither blocks nor ends while no child has it open.
    with (
        (folder / observer.QUESTIONS).open("r+b", buffering=0) as questions,
        (folder / observer.ANSWERS).open("r+b", buffering=0) as answers,
        selectors.DefaultSelector() as pipes,
    ):
        pipes.register(questions, selectors.EVENT_READ)
        while (status := child.exit_status()) is None:
            if pipes.select(0.005):
                announce(json.loads(questions.readline()))
                answers.write(b".")
    return status


def _read_usage(step: Step, folder: Path, pid: int) -> Usage:
    usage = Usage(step, (folder / observer.JOB).stat().st_ctime)
    for line in (folder / observer.REPORT).read_bytes().splitlines():
        kind, name, detail = json.loads(line)
        if kind == "arc":
            usage.arcs.setdefault(name, []).append(detail)
        elif kind == "started":
            if detail == pid:
                usage.ran_unobserved = False
        else:
            usage.used.setdefault((kind, name), detail)
    if ("program", "") in usage.used:
        del usage.used["program", ""]
        usage.ran_unobserved = True
    return usage


def _is_python(program: str, root: Path, search_path: str) -> bool:
    """Whether the program is Python, or a script that names Python in its first lines as pip writes them."""
    file = root / program if "/" in program else Path(shutil.which(program, path=search_path) or program)
    if file.name.startswith(("python", "pypy")):
        return True
    with suppress(OSError), file.open("rb") as script:
        return bool(re.match(rb"#!(.*|/bin/sh\n'''exec' .*)(python|pypy)", script.read(1000)))
    return False


def _project_path(root: Path) -> list[str]:
    """The root, and the folders in it from which the tests import."""
    return [folder for folder in inputs.search_path(root) if Path(folder).is_relative_to(root)]


def _argv(step: Step, target: Target, root: Path) -> list[str]:
    if step.call:
        return [sys.executable, "-c", _CALL, step.call, str(root), *sys.path]
    words = shlex.split(step.command) if isinstance(step.command, str) else list(step.command or ())
    needs_a_shell = isinstance(step.command, str) and {"&&", "||", "|", ";", "<", ">"} & set(words)
    if not words or needs_a_shell:
        raise ValueError("No shell runs it. List several steps, or write sh -c '...'")
    if words[0] == "python":
        words[0] = sys.executable
    elif words[0].endswith(".py"):
        words.insert(0, sys.executable)
    # Any other brace is the command's own.
    escaped = [word.replace("{", "{{").replace("}", "}}") for word in words]
    fields = r"\{(\{(?:url|host|port|database|user|password)\})\}"
    return [fill(re.sub(fields, r"\1", word), target) for word in escaped]


def _shield_from_env_files(
    own: Mapping[str, str | None], argv: Sequence[str], root: Path, config: ServiceConfig, traits: Traits
) -> dict[str, str | None]:
    """Return `own`, the variables that name the template, with those that keep `.env` files from winning.

    Raises where a program that is not Python would load such a file over them.
    """
    pinned = dict(own)
    contested: list[tuple[Path, str]] = []
    for file in env_files.find_env_files(root):
        for written, value in env_files.read_env_file(file).items():
            name = written if written in own else written.upper()
            elsewhere = _unreachable_address(name, value, config, traits)
            if elsewhere:
                pinned.setdefault(name, elsewhere)
            if elsewhere or (name in own and own[name] != value and not config.local_port):
                contested.append((file, name))
    is_given_the_url = any(
        own["SEAMKIT_TEMPLATE_URL"] in word for word in argv if own["SEAMKIT_TEMPLATE_URL"]
    )
    if contested and not is_given_the_url and (where := _find_env_override(argv, root)):
        file, name = contested[0]
        raise ScriptError(
            where,
            f"It loads a file over its environment, and {os.path.relpath(file, root)} sets {name}, so the"
            " step could migrate your own database. It was not run.",
            "Let variables that are already set win, or pass the address as an argument with {url}.",
        )
    return pinned | env_files.child_env_overrides(pinned)


def _unreachable_address(name: str, value: str, config: ServiceConfig, traits: Traits) -> str | None:
    """An address of the same shape that leads nowhere, if `value` is one for this kind of server."""
    host = f"{_NOT_EXPORTED}-{name.lower().replace('_', '-')}"[:63].rstrip("-") + ".invalid"
    with suppress(ValueError):
        url = urlsplit(value)
        if (port := traits.schemes.get(url.scheme.partition("+")[0])) and "://" in value:
            served = (url.hostname or "localhost") in _LOCAL and (url.port or port) == config.local_port
            return None if served else f"{url.scheme}://{host}/none"
    hosts = [pattern for pattern, export in traits.variables.items() if export == "{host}"]
    if not any(re.fullmatch(rf"(\w+_)?({pattern})", name) for pattern in hosts):
        return None
    # With the name of the database exported, the file's host may well be that of a bridged server.
    partly = any("{database}" in export for export in config.export.values())
    return None if partly or (config.local_port and value in _LOCAL) else host


def _find_env_override(argv: Sequence[str], root: Path) -> str | None:
    """Where the command, or a script that it leads to, loads an env file over its environment."""
    pending = [("its command", " ".join(argv))]
    seen: set[Path] = set()
    while pending:
        name, text = pending.pop()
        text = re.sub(r"(?m)^[ \t]*(#|//).*", "", text)
        if found := _OVERRIDES.search(text):
            line = text.count("\n", 0, found.end()) + 1
            return f"{name}:{line}" if seen else name
        words = set(re.findall(r"[\w./-]+", text))
        files = [root / word.lstrip("/") for word in words if _SCRIPT.fullmatch(Path(word).name)]
        for launchers, patterns in _READ_BY.items():
            if any(re.fullmatch(launchers, Path(word).name) for word in words):
                files += [file for pattern in patterns.split() for file in root.glob(pattern)]
        for file in sorted(set(filter(os.path.isfile, files)) - seen):
            seen.add(file)
            pending.append((os.path.relpath(file, root), file.read_text(errors="replace")))
    return None
