"""Follows the shell commands of a CI job through scripts, make targets and compose files. Nothing is run."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from seamkit.adoption.clues import UNKNOWN, Command, Job, container, expand
from seamkit.adoption.project_files import ProjectFiles
from seamkit.adoption.read_config import read_compose, read_dotenv, read_mounts
from seamkit.adoption.user_files import COMPOSE_FILE_NAMES
from seamkit.core.errors import ConfigError
from seamkit.spi.draft import StartedServer, Variable

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PLAIN_WRAPPERS = ("", UNKNOWN, "export", "env", "time", "exec", "then", "do", "else", "sudo", "xvfb-run")
_RUNNERS = ("uv", "poetry", "pipenv", "pdm", "rye", "pixi")
_OPTIONS_WITH_VALUE = ("-u", "--user", "--group", "--extra", "--with", "--python", "-p", "--env-file")
_INSTALLS = re.compile(r"(\S*(pip[x3]?|uv|poetry|conda|python\S* -m pip)) .*\b(install|add|sync)\b")
_RUNS_TESTS = re.compile(
    r"(^|[ /])(py\.?test|tox|nox|run_?tests\.py|unittest)( |$)|(manage(\.py)?|django(-admin)?`?) test\b"
    r"|^(make|just|hatch|inv|invoke|poe|task|pdm)\b.*\b(test|cov)|^docker.compose .*run .* tests?( |$)"
)
_STARTS_A_SERVER = re.compile(
    r"(systemctl|service|brew services|/etc/init\S+) .*\b(re)?start\b|(apt|apt-get|brew|apk|dnf) .*install"
)
_DOCKER_FLAGS = re.compile(r"-[dit]+|--(rm|detach|init|privileged|interactive|tty)|--.*=.*")
_LONG_OPTIONS = {"--env": "-e", "--publish": "-p", "--volume": "-v"}
_MAKE_VARIABLE = r"(?m)^(export +)?(\w+) *([:?]*)= *([^#\n]*)"

Variables = dict[str, Variable]


class Shell:
    """The state of a job as its commands go by. `runs` gets a `Job` each time that the tests are run."""

    def __init__(self, files: ProjectFiles, job: Job) -> None:
        self.job = job
        #: The variables that last from one step to the next.
        self.variables: Variables = {}
        self.servers: list[StartedServer] = []
        self.runs: list[Job] = []
        self._files = files
        self._setup: list[Command] = []
        #: The scripts and make targets that are being read, so that one which calls itself ends.
        self._open: set[object] = set()

    def run(self, script: str, path: Path, line: int, folder: Path, own: Variables | None = None) -> None:
        """Read a script that begins at that line of a file, and has its `own` variables besides the job's."""
        exported: Variables = self.variables | (own or {})
        local: Variables = {}
        for offset, written in _split_commands(script):
            where = f"{path}:{line + offset}"
            words = [expand("", word, "", exported | local).value for word in written]
            if words[0] == "echo" and re.search(r"GITHUB_ENV|BASH_ENV", written[-1]):
                self.variables |= _unwrap([word.removeprefix("export ") for word in words[1:2]], where)[0]
                continue
            assigned, words = _unwrap(words, where)
            if not words:
                is_exported = written[0] == "export" or assigned.keys() & exported.keys()
                (exported if is_exported else local).update(assigned)
            elif words[0] == "cd":
                folder = folder / "".join(words[1:2]).replace(UNKNOWN, ".")
            elif words[0] in ("cp", "mv", "ln") and Path(words[-1]).name == ".env":
                example = self._committed(folder / words[-2])
                self.variables, exported = example | self.variables, example | exported
            elif words[0] in ("source", ".") and "env" in Path(words[-1]).name:
                exported |= self._committed(folder / words[-1])
            else:
                self._record(Command(tuple(words), where, self._files.relative(folder)), exported | assigned)

    def _committed(self, path: Path) -> Variables:
        """Read an env file that CI has, and so holds no secret. A `.env` here may be the developer's own."""
        found = read_dotenv(self._files, self._files.relative(path)) if path.name != ".env" else {}
        return {name: replace(variable, private=False) for name, variable in found.items()}

    def _record(self, command: Command, variables: Variables) -> None:
        """Take a command as a start of servers, a run of the tests or a step before them."""
        words, text = command.words, command.text
        if _INSTALLS.match(text) or words[0] == "echo" or self._follow(command, variables):
            return
        if re.match(r"docker[ -]compose .*\b(up|run|exec)\b", text):
            command, variables = self._compose(command, variables)
        elif re.match(r"(docker|podman) run ", text):
            self.start_container(command, {})
        elif _STARTS_A_SERVER.match(text) or re.search("(-server|mongod)$", words[0]):
            names = tuple(
                re.sub(r".*/|(-server|-org|[-@][\d.]+|\.service|(?<=go)d)+$", "", word) for word in words
            )
            port = re.search(r"--port[ =](\d+)", text)
            self.servers.append(
                StartedServer(names, command.where, "", {}, {0: int(port[1])} if port else {}, text)
            )
            return
        if _RUNS_TESTS.search(command.text):
            run = replace(self.job, servers=tuple(self.servers), setup=tuple(self._setup))
            self.runs.append(replace(run, test=command, variables=variables))
        else:
            self._setup.append(replace(command, variables=tuple(variables.values())))

    def _follow(self, command: Command, variables: Variables) -> bool:
        """Read the project's script or make targets that a command names. Return whether that covers it."""
        named = (
            word for word in command.words if word not in ("bash", "sh", "source", ".") and word[:1] != "-"
        )
        script = self._files.relative(command.folder / next(named, ""))
        text, runs_before, were_open = self._files.text(script), len(self.runs), set(self._open)
        is_script = script not in self._open and (script.suffix == ".sh" or re.match(r"#!.*sh\b", text))
        if is_script:
            self._open.add(script)
            self.run(text, script, 1, command.folder, variables)
        elif command.words[0] == "make":
            self._make(command, variables)
        self._open = were_open
        return bool(is_script) or len(self.runs) > runs_before

    def _make(self, command: Command, variables: Variables) -> None:
        folder = next((value for option, value in pairwise(command.words) if option == "-C"), "")
        makefile = self._files.relative(command.folder / folder / "Makefile")
        text = self._files.text(makefile)
        given = {found[1]: found[2] for found in map(_ASSIGNMENT.fullmatch, command.words) if found}
        values = {"MAKE": "make"} | {name: variable.value for name, variable in variables.items()} | given

        def fill(written: str) -> str:
            filled = re.sub(r"(?<!\$)\$[({](\w+)[)}]", lambda found: values.get(found[1], UNKNOWN), written)
            return filled.replace("$$", "$")

        variables = variables | {name: Variable(name, value, command.where) for name, value in given.items()}
        for found, where in self._files.search(_MAKE_VARIABLE, [makefile]):
            exported, name, kind, value = found.groups()
            if not (name in given or (kind == "?" and name in values)):
                values[name] = fill(value.strip())
            if exported or name in variables or re.search(r"(?m)^(export *$|\.EXPORT_ALL_VARIABLES)", text):
                variables[name] = Variable(name, values[name], where)

        def read(target: str) -> None:
            rule = re.search(
                rf"(?m)^{re.escape(target)}\s*:(?!=)([^=\n]*(?:#.*)?)\n((?:[\t#].*\n?|\n)*)", text
            )
            if rule and (makefile, target) not in self._open:
                self._open.add((makefile, target))
                for earlier in fill(rule[1].partition("#")[0]).split():
                    read(earlier)
                recipe = fill(re.sub(r"(?m)^\t[@-]*", "", rule[2]))
                self.run(recipe, makefile, text.count("\n", 0, rule.start()) + 2, makefile.parent, variables)

        for target in command.words[1:]:
            read(target)

    def _compose(self, command: Command, variables: Variables) -> tuple[Command, Variables]:
        """Start a compose file's servers. Return what the application runs, and with which variables."""
        files, words = self._files, command.words
        named = [value for option, value in pairwise(words) if option in ("-f", "--file")]
        named = named or (variables["COMPOSE_FILE"].value.split(":") if "COMPOSE_FILE" in variables else [])
        folders = [command.folder, *([] if named else files.folders_up)]
        paths = [files.relative(folder / name) for folder in folders for name in named or COMPOSE_FILE_NAMES]
        paths = [path for path in paths if files.text(path)]
        # A file that cannot be read is reported where the project's compose files are read.
        with suppress(ConfigError, IndexError):
            project = read_compose(files, paths if named else paths[:1])
            started = project.started_by(words)
            if "exec" not in words:
                servers = (project.servers[name] for name in started if name in project.servers)
                self.servers += [server for server in servers if server not in self.servers]
            for name in started:
                inside = replace(command, words=(*words, *project.commands.get(name, "").split()))
                if name in project.applications and _RUNS_TESTS.search(inside.text):
                    return inside, project.applications[name]
        return command, variables

    def start_container(self, command: Command, variables: Variables) -> None:
        """Add the server of a `docker run`, which has these `variables` besides those of its options."""
        words = iter(command.words[2:])
        options: dict[str, list[str]] = defaultdict(list)
        for word in words:
            if word.startswith("-"):
                option, _, value = word.partition("=")
                value = value if _DOCKER_FLAGS.fullmatch(word) else next(words, "")
                options[_LONG_OPTIONS.get(option, option)].append(value)
                continue
            # That was the image, and the rest is its command.
            scripts, settings = read_mounts(self._files, command.folder, options["-v"])
            server = container(word, command.where, options["-p"], host="".join(options["--name"]))
            variables = _unwrap(options["-e"], command.where)[0] | variables
            # Two containers whose ports CI chooses at random must not seem to share one.
            taken = [port for other in self.servers for port in other.ports.values()]
            ports = {inner: max(taken) + 1 if port in taken else port for inner, port in server.ports.items()}
            server = replace(server, ports=ports, command=" ".join(words) + settings)
            self.servers.append(replace(server, variables=variables, init_scripts=scripts))


def _unwrap(words: list[str], where: str) -> tuple[Variables, list[str]]:
    """Return the `NAME=value`s at the front of a command, and the rest without `sudo` and the like."""
    assigned = {}
    while words:
        if found := _ASSIGNMENT.fullmatch(words[0]):
            assigned[found[1]] = Variable(found[1], re.sub("`.*", UNKNOWN, found[2]), where)
        elif words[0] in _OPTIONS_WITH_VALUE or (words[0] in _RUNNERS and words[1:2] == ["run"]):
            words = words[1:]
        elif not (words[0] in _PLAIN_WRAPPERS or words[0].startswith("-")):
            # As in `${PREFIX}pytest`.
            return assigned, [words[0].lstrip(UNKNOWN), *words[1:]]
        words = words[1:]
    return assigned, words


def split_words(line: str) -> list[str]:
    """Return the words of the first command in a text."""
    return next((words for _, words in _split_commands(line)), [])


def _split_commands(script: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the words of each command in a script, with the number of lines before it."""
    pending, start = "", 0
    for number, line in enumerate(script.splitlines()):
        start = start if pending else number
        pending += line.removesuffix("\\") + " "
        if line.endswith("\\"):
            continue
        lexer = shlex.shlex(re.sub(r"\$\([^()]*\)", UNKNOWN, pending), posix=True, punctuation_chars=";&|")
        lexer.whitespace_split = True
        try:
            tokens = list(lexer)
        except ValueError:
            # A quotation goes on in the next line, unless this one is prose with an apostrophe.
            pending = pending if number - start < 20 else ""
            continue
        pending, words = "", []
        for token in (*tokens, ";"):
            if token.strip(";&|") or not token:
                words.append(token)
            elif words:
                yield start, words
                words = []
