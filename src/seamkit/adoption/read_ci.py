"""Reads the jobs that run a project's tests on GitHub Actions, GitLab CI or CircleCI.

Each system's reader hands a job's containers, variables and scripts to a `Shell` of `read_shell.py`, which
gives a `Job` for each run of the tests.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from typing import Any

from seamkit.adoption.clues import UNKNOWN, Command, Job, container, expand
from seamkit.adoption.project_files import ProjectFiles, command_text, items, line_of, read_yaml, table, text
from seamkit.adoption.read_shell import Shell, split_words
from seamkit.core.errors import ConfigError
from seamkit.gates.source import UNPARSABLE
from seamkit.spi.draft import StartedServer, Variable

#: GitHub's own limit on a matrix.
_MOST_ROWS = 256
#: How deep files and tables may refer to each other. It ends a circle of references.
_DEEPEST = 5


def find_test_jobs(files: ProjectFiles, notes: list[str]) -> list[Job]:
    """Return CI's runs of the tests. In a monorepo, prefer those that test this project's folder."""
    top, folder = files.folders_up[-1], files.folder
    jobs: list[Job] = []
    readers = {
        ".github/workflows/*.y*ml": _github_jobs,
        ".gitlab-ci.yml": _gitlab_jobs,
        ".circleci/config.y*ml": _circleci_jobs,
    }
    for pattern, read in readers.items():
        for path in files.glob(top, pattern):
            try:
                jobs += read(files, path)
            except ConfigError as error:
                notes.append(f"Passed over a file: {error.cause}")
    if top == folder:
        return jobs
    named = re.compile(rf"\b{re.escape((files.root / folder).name)}\b")
    here = [job for job in jobs if job.test and (job.test.folder == folder or named.search(job.command))]
    return here or [job for job in jobs if job.test and job.test.folder in (top, Path())]


def _rows(matrix: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each combination of values that a matrix gives."""
    axes = {name: items(axis) for name, axis in matrix.items() if name not in ("include", "exclude") and axis}
    combinations = islice(product(*axes.values()), _MOST_ROWS) if axes else ()
    rows = [dict(zip(axes, values, strict=True)) for values in combinations]
    excluded = [entry for entry in items(matrix.get("exclude")) if table(entry)]
    rows = [row for row in rows if not any(_fits(entry, row) for entry in excluded)]
    further = []
    for entry in map(table, items(matrix.get("include"))):
        fitting = [row for row in rows if all(row[name] == entry[name] for name in axes.keys() & entry)]
        for row in fitting:
            row.update(entry)
        if not fitting:
            further.append(entry)
    return rows + further or [{}]


def _fits(part: object, whole: object) -> bool:
    """Whether `whole` has every value that `part` names."""
    if isinstance(part, dict):
        return all(_fits(value, table(whole).get(name)) for name, value in part.items())
    return part == whole


def _github_jobs(files: ProjectFiles, path: Path) -> Iterator[Job]:
    workflow = read_yaml(files, path)
    on_changes = re.search("push(?!.*tags')|branches|pull_request|_call", str(workflow.get("on", "push")))
    is_routine = bool(on_changes) and not re.search("bench|perf|nightly|release|deploy|e2e", path.stem)
    for name, job in table(workflow.get("jobs")).items():
        for row in _rows(table(table(table(job).get("strategy")).get("matrix"))):
            shell = Shell(files, Job(f"{path}:{line_of(name)}", row=row, is_routine=is_routine))
            _GithubJob(files, shell).read(path, workflow, table(job))
            yield from shell.runs


class _GithubJob:
    """Reads one job of a GitHub workflow, for one row of its matrix."""

    def __init__(self, files: ProjectFiles, shell: Shell) -> None:
        self._files, self._top, self.shell = files, files.folders_up[-1], shell

    def read(self, path: Path, workflow: dict[str, Any], job: dict[str, Any]) -> None:
        folder = ""
        for level in (workflow, table(job.get("container")), job):
            self.shell.variables |= self._variables(path, level.get("env"))
            folder = text(table(table(level.get("defaults")).get("run")).get("working-directory")) or folder
        for key, service in table(job.get("services")).items():
            image, given = table(service).get("image", service), table(service)
            # Its keys stand for the options of a `docker run`.
            words = ["docker", "run", "--name", key, *split_words(self._filled(given.get("options")))]
            for option, name in (("-p", "ports"), ("-v", "volumes")):
                words += [part for entry in items(given.get(name)) for part in (option, self._filled(entry))]
            words += [self._filled(image), self._filled(given.get("command"))]
            command = Command(tuple(words), f"{path}:{line_of(image)}", self._top)
            self.shell.start_container(command, self._variables(path, given.get("env")))
        self._steps(path, job.get("steps"), folder, {})

    def _steps(self, path: Path, steps: object, folder: str, outer: dict[str, Variable]) -> None:
        for step in map(table, items(steps)):
            condition = re.sub(r"^\s*\$\{\{|\}\}\s*$", "", text(step.get("if")))
            if condition and self._evaluate(condition) in ("", "false"):
                continue
            own, action = outer | self._variables(path, step.get("env")), text(step.get("uses"))
            if action.startswith("./") and path.stem != "action":
                for file in self._files.glob(self._top / action, "action.y*ml"):
                    self._steps(file, table(read_yaml(self._files, file).get("runs")).get("steps"), "", own)
            elif action:
                self._action(path, action, self._variables(path, step.get("with")), own)
            here = self._filled(step.get("working-directory", folder)).replace(UNKNOWN, ".")
            script = step.get("run")
            self.shell.run(self._filled(script), path, line_of(script), self._top / here, own)

    def _action(self, path: Path, action: str, inputs: dict[str, Variable], own: dict[str, Variable]) -> None:
        """Record an action as a possible server, as `someone/setup-redis` is, or as a run of the tests."""
        names = re.split(r"[-_/]", action.partition("@")[0].partition("/")[2].lower())
        version = next((variable.value for name, variable in inputs.items() if "version" in name), "")
        published = (found.value for name, found in inputs.items() if re.search("(?<!container.)port$", name))
        port, where = next(filter(str.isdigit, published), ""), f"{path}:{line_of(action)}"
        self.shell.servers.append(
            StartedServer(tuple(names), where, version, inputs, {0: int(port)} if port else {})
        )
        if {"tox", "nox", "pytest"}.intersection(names):
            # Like tox, it runs the tests after steps that cannot be seen.
            self.shell.run("tox", path, line_of(action), self._top, own)
        elif "compose" in names and "setup" not in names:
            self.shell.run("docker compose up", path, line_of(action), self._top, own)

    def _variables(self, path: Path, given: object) -> dict[str, Variable]:
        return {
            name: Variable(str(name), self._filled(value).strip(), f"{path}:{line_of(name)}")
            for name, value in table(given).items()
        }

    def _filled(self, value: object) -> str:
        """Return the text with each `${{ expression }}` filled in."""
        return re.sub(r"(?s)\$\{\{(.*?)\}\}", lambda match: self._evaluate(match[1]), text(value))

    def _evaluate(self, expression: str) -> str:
        """Return the value of an expression, or `UNKNOWN`. With its names filled in, it is Python."""

        def as_python(match: re.Match[str]) -> str:
            operator = {"&&": " and ", "||": " or ", "!": " not "}.get(match[0])
            return operator or repr(match[1] if match[1] is not None else self._look_up(match[0]))

        tokens = r"'([^']*)'|&&|\|\||!(?!=)|\b[\w.-]++(?:\[[^\]]*\])*+(?!\()"
        try:
            return _value_of(ast.parse(f"({re.sub(tokens, as_python, expression)})", mode="eval").body)
        except UNPARSABLE:
            return UNKNOWN

    def _look_up(self, dotted: str) -> str:
        names = re.findall(r"[\w-]+", dotted)
        if re.fullmatch(r"true|false|[\d.]+", dotted):
            return dotted
        if names[:2] == ["job", "services"] and names[3:4] == ["ports"] and names[-1].isdigit():
            published = (server.ports for server in self.shell.servers if server.host == names[2])
            return str(next(published, {}).get(int(names[-1]), names[-1]))
        env = {name: found.value for name, found in self.shell.variables.items()}
        value: Any = {"matrix": self.shell.job.row, "env": env, "runner": {"os": "Linux"}}
        if not names or names[0] not in value:
            return "" if dotted == "null" else UNKNOWN
        for name in names:
            value = table(value).get(name)
        return UNKNOWN if "${{" in text(value) else text(value)


def _value_of(node: ast.AST) -> str:
    """Evaluate a parsed expression of GitHub's. `secret || 'fallback'` gives the fallback."""
    parts = [_value_of(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    match node:
        case ast.Constant():
            return str(node.value)
        case ast.BoolOp(op=ast.And()):
            false = [part for part in parts if part in ("", "false")]
            return next(iter(false), UNKNOWN if UNKNOWN in parts else parts[-1])
        case ast.BoolOp():
            known = [part for part in parts if part not in ("", "false", UNKNOWN)]
            return next(iter(known), UNKNOWN if UNKNOWN in parts else parts[-1])
        case ast.UnaryOp() if UNKNOWN not in parts:
            return str(parts[0] in ("", "false")).lower()
        case ast.Compare(ops=[operator]) if UNKNOWN not in parts:
            return str((parts[0].lower() == parts[1].lower()) == isinstance(operator, ast.Eq)).lower()
        case ast.Call(func=ast.Name(id="contains" | "startsWith"), args=[_, _]) if UNKNOWN not in parts[1:]:
            return str(parts[2] in parts[1]).lower()
    return UNKNOWN


def _gitlab_jobs(files: ProjectFiles, path: Path) -> Iterator[Job]:
    pipeline: dict[str, Any] = read_yaml(files, path)
    for entry in items(pipeline.get("include")):
        name = text(table(entry).get("local", entry)).lstrip("/")
        for included in files.at(path.parent / name) if name and "://" not in name else ():
            pipeline = read_yaml(files, included) | pipeline
    pipeline = _with_references(pipeline, pipeline)
    shared = {key: pipeline[key] for key in ("services", "before_script") if key in pipeline}
    for name in pipeline:
        given = shared | table(pipeline.get("default")) | _gitlab_job_table(pipeline, name)
        if name.startswith(".") or "script" not in given:
            continue
        matrices = map(table, items(table(given.get("parallel")).get("matrix")))
        for row in [row for matrix in matrices for row in _rows(matrix)] or [{}]:
            shell = Shell(files, Job(f"{path}:{line_of(name)}", row=row))
            values = table(pipeline.get("variables")) | table(given.get("variables")) | row
            shell.variables = _gitlab_variables(path, values, {})
            services = items(given.get("services"))
            shell.servers = [_gitlab_server(path, service, shell.variables) for service in services]
            # One script, so that a `cd` lasts, with each entry at its line of the file.
            script = ""
            for line in map(text, items([given.get("before_script"), given["script"]])):
                script += "\n" * (line_of(line) - 1 - script.count("\n")) + line.rstrip("\n") + "\n"
            shell.run(script, path, 1, path.parent)
            yield from shell.runs


def _gitlab_job_table(pipeline: dict[str, Any], name: str, depth: int = 0) -> dict[str, Any]:
    """Return a job's table, merged over the tables that it `extends`."""
    own = table(pipeline.get(name))
    merged: dict[str, Any] = {}
    parents = map(text, items(own.get("extends"))) if depth < _DEEPEST else ()
    for layer in (*(_gitlab_job_table(pipeline, parent, depth + 1) for parent in parents), own):
        merged |= layer | {"variables": table(merged.get("variables")) | table(layer.get("variables"))}
    return merged


def _with_references(pipeline: dict[str, Any], value: Any, depth: int = 0) -> Any:
    """Put in what each `!reference [job, key]` names. The YAML reader gives that as a plain list."""
    if isinstance(value, dict):
        return {name: _with_references(pipeline, entry, depth) for name, entry in value.items()}
    if not isinstance(value, list):
        return value
    target: Any = pipeline if len(value) > 1 and depth < _DEEPEST else None
    for name in value:
        target = table(target).get(text(name))
    if target:
        return _with_references(pipeline, target, depth + 1)
    return [_with_references(pipeline, entry, depth) for entry in value]


def _gitlab_variables(path: Path, given: dict[str, Any], known: dict[str, Variable]) -> dict[str, Variable]:
    found = dict(known)
    # Twice, because a value may use one that is written below it.
    for name, value in [*given.items()] * 2:
        where = f"{path}:{line_of(name)}"
        found[name] = expand(str(name), text(table(value).get("value", value)), where, found)
    return found


def _gitlab_server(path: Path, service: object, known: dict[str, Variable]) -> StartedServer:
    written = text(table(service).get("name", service))
    image = expand("", written, "", known).value
    return container(
        image,
        f"{path}:{line_of(written)}",
        # GitLab gives a job's variables to its services too.
        variables=_gitlab_variables(path, table(table(service).get("variables")), known),
        command=command_text(table(service).get("command")),
        host=re.split("[:, ]", text(table(service).get("alias")) or image)[0].replace("/", "-"),
    )


def _circleci_jobs(files: ProjectFiles, path: Path) -> Iterator[Job]:
    """Yield the runs of each job, with its executor's containers. What an orb does cannot be seen."""
    config = read_yaml(files, path)
    for name, given in table(config.get("jobs")).items():
        shell = Shell(files, Job(f"{path}:{line_of(name)}"))
        chosen = table(given).get("executor")
        executor = table(table(config.get("executors")).get(text(table(chosen).get("name", chosen))))
        # The tests run in the first container, and find the others at localhost.
        own, *others = [*map(table, items(table(given).get("docker") or executor.get("docker")))] or [{}]
        for level in (own, executor, table(given)):
            shell.variables |= _circleci_variables(path, level)
        for other in others:
            image, command = other.get("image"), command_text(other.get("command"))
            server = container(_without_parameters(image), f"{path}:{line_of(image)}", command=command)
            shell.servers.append(replace(server, variables=_circleci_variables(path, other)))
        for run in _circleci_run_steps(table(given), table(config.get("commands"))):
            script, variables = table(run).get("command", run), _circleci_variables(path, table(run))
            shell.run(_without_parameters(script), path, line_of(script), files.folders_up[-1], variables)
        yield from shell.runs


def _circleci_run_steps(owner: dict[str, Any], commands: dict[str, Any]) -> Iterator[object]:
    """Yield the `run` steps of a job or command, and those of the commands that it calls."""
    for step in items(owner.get("steps")):
        name = next(iter(table(step)), text(step))
        if name == "run":
            yield table(step).get("run")
        elif commands.get(name):
            yield from _circleci_run_steps(table(commands[name]), commands | {name: None})


def _circleci_variables(path: Path, owner: dict[str, Any]) -> dict[str, Variable]:
    return {
        name: Variable(str(name), _without_parameters(value), f"{path}:{line_of(name)}")
        for name, value in table(owner.get("environment")).items()
    }


def _without_parameters(value: object) -> str:
    return re.sub(r"<< *[\w.-]+ *>>", UNKNOWN, text(value))
