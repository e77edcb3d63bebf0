"""Ranks what a project says about its servers.

One `job` is the specification: CI's run of the tests, or with none, the compose file. Below it come the env
files, and last the code's own defaults. `values` lists each variable's candidates in that order.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from seamkit.adoption.clues import UNKNOWN, Address, FixedAddress, Job
from seamkit.adoption.project_files import ProjectFiles
from seamkit.adoption.read_ci import find_test_jobs
from seamkit.adoption.read_code import MAY_READ, PythonFile
from seamkit.adoption.read_config import (
    dotenv_variables,
    find_compose_projects,
    pytest_settings,
    pytest_variables,
    tox_variables,
)
from seamkit.gates.source import UNPARSABLE
from seamkit.spi import Traits
from seamkit.spi.draft import StartedServer, Variable, VariableRead

#: Servers with no built-in type, with their ports. This is how they are told among a step's words.
OTHER_SERVERS = {
    "mariadb": 3306, "mssql": 1433, "sqlserver": 1433, "oracle": 1521, "cockroach": 26257,
    "clickhouse": 8123, "elasticsearch": 9200, "memcached": 11211, "cassandra": 9042, "neo4j": 7687,
    "meilisearch": 7700, "solr": 8983, "nats": 4222, "localstack": 4566, "stripe-mock": 12111,
}  # fmt: skip
#: Options with which a job runs only some of the tests, so that the others may need more.
_SELECTS_TESTS = r"test\b.*( -[mk]|--ignore|--deselect|--exclude|unit)"
_URL_OR_PORT = (
    r"""(?mi)^[^#;$\n]{0,200}?(?:\b([a-z][\w+]*://[^\s"',]+)|port["']?\s*[:=]\s*["']?([0-9]{4,5})\b)"""
)
_DJANGO_VARIABLE = "DJANGO_SETTINGS_MODULE"
_SETTINGS_FILE = re.compile(
    r"(?!.*(compose|fixture|data\b|cassette|pytest)).*(config|settings|test)[^/]*\.(ini|cfg|conf|toml|ya?ml|json)"
)


def names_type(traits: Traits, text: str) -> bool:
    """Whether a word of the text, such as a variable's name or value, names one of a type's images."""
    return any(re.fullmatch(traits.images, word) for word in re.findall(r"[a-z][a-z0-9]*", text.lower()))


def leads_to(address: Address, server: StartedServer) -> bool:
    """Whether an address has a server's host name, or its port on this machine."""
    ports = server.ports.values() or [OTHER_SERVERS.get(name) for name in server.names]
    return address.port in map(str, ports) if address.is_local else address.host == server.host


class ProjectFacts:
    """What `init` has read about a project.

    `types` are the types to look for, by their service keys. A job that starts the `wanted` ones comes first.
    """

    def __init__(self, files: ProjectFiles, types: dict[str, Traits], wanted: Collection[str] = ()) -> None:
        self.files = files
        self._wanted = set(wanted)
        self.types = types
        #: For the user, who is shown them in this order.
        self.notes: list[str] = []
        self.ci_jobs = [self._with_servers_only(job) for job in find_test_jobs(files, self.notes)]
        self.compose_jobs = [project.as_job() for project in find_compose_projects(files, self.notes)]
        #: The specification, and the servers that it uses.
        self.job = self._choose_job()
        self.servers = self.used_by(self.job)
        self._code: dict[Path, PythonFile | None] = {}

    def type_of(self, server: StartedServer) -> str:
        """Return the key of a server's type, or "". An image like `postgres-ssl` must have its port too."""
        for key, traits in self.types.items():
            has_its_port = server.ports.keys() & set(traits.default_ports)
            if server.matches(traits.images) or (has_its_port and names_type(traits, server.names[0])):
                return key
        return ""

    def name_of(self, server: StartedServer) -> str:
        """Return what to call a server, or "" for a step that starts none."""
        others = (name for name in server.names if server.image or name in OTHER_SERVERS)
        return self.type_of(server) or next(others, "")

    def _with_servers_only(self, job: Job) -> Job:
        """Drop the steps that start no server, and those that only install or start one that is there."""
        servers: list[StartedServer] = []
        for server in sorted(job.servers, key=lambda one: not (one.image or one.ports or one.tag)):
            name = self.name_of(server)
            if name and (server.image or name not in map(self.name_of, servers)):
                servers.append(server)
        return replace(job, servers=tuple(servers))

    def used_by(self, job: Job) -> list[StartedServer]:
        """Return a run's servers, less each database that only other runs of the same job select."""
        runs = [_texts(other) for other in self.ci_jobs if other.where == job.where] or [_texts(job)]
        common = set.intersection(*runs)
        varying = set.union(*runs) - common

        def is_for_others(server: StartedServer) -> bool:
            traits = self.types.get(self.type_of(server))
            is_optional = (not traits or traits.create_database) and self._is_named(server, varying)
            return bool(is_optional) and not self._is_named(server, _texts(job) - common)

        return [server for server in job.servers if not is_for_others(server)]

    def _is_named(self, server: StartedServer, texts: set[str]) -> bool:
        text = " ".join(texts).lower()
        signs = {self.name_of(server), *map(str, server.ports.values())}
        traits = self.types.get(self.type_of(server), Traits())
        return names_type(traits, text) or not signs.isdisjoint(re.findall(r"[a-z0-9]+", text))

    def _choose_job(self) -> Job:
        """Return CI's best run, else the first compose file with a server. A tie goes to the earlier row."""

        def rank(job: Job) -> tuple[int, ...]:
            served = list(filter(self.type_of, self.used_by(job)))
            is_named = any(self._is_named(server, _texts(job)) for server in served)
            is_apart = (not served, not job.servers, not job.is_routine, job.command.startswith("docker"))
            kinds = set(map(self.type_of, served))
            return (
                len(self._wanted - kinds),
                *is_apart,
                -len(kinds),
                not is_named,
                not job.runs_tests_itself,
            )

        def is_whole(job: Job) -> bool:
            return self.has_suite and job.runs_tests_itself and not re.search(_SELECTS_TESTS, job.command)

        in_ci = [job for job in self.ci_jobs if job.servers or is_whole(job)]
        composed = iter(sorted(self.compose_jobs, key=lambda job: not any(map(self.type_of, job.servers))))
        return min(in_ci, key=rank) if in_ci else next(composed, Job())

    @cached_property
    def stated(self) -> list[Variable]:
        """The variables that the project's files set for its tests, the weightiest first."""
        job, files = self.job, self.files
        served = [self.types[key] for key in map(self.type_of, self.servers) if key]
        in_tox = [
            variable
            for variable, limit in sorted(tox_variables(files), key=lambda pair: not pair[1])
            if re.fullmatch(r"(py[\d{},]*)?", limit) or any(names_type(traits, limit) for traits in served)
        ]
        in_files = list(dotenv_variables(files))
        if not job.test:
            return [*self.set_by_pytest, *in_tox, *job.variables.values(), *in_files]
        # An example is not in effect in CI, but the developer's own `.env` will be on their machine.
        in_effect = [variable for variable in in_files if variable.private or self.is_required(variable.name)]
        in_tox = [] if job.runs_tests_itself else in_tox
        return [*job.variables.values(), *self.set_by_pytest, *in_tox, *in_effect]

    @cached_property
    def set_by_pytest(self) -> list[Variable]:
        """The variables that pytest's own settings give, and that so need no export."""
        settings, path = pytest_settings(self.files)
        found = [variable for variable, _ in pytest_variables(self.files)]
        module = settings.get(_DJANGO_VARIABLE.lower())
        return [*found, Variable(_DJANGO_VARIABLE, str(module), str(path))] if module else found

    @cached_property
    def values(self) -> dict[str, list[Variable]]:
        """Every variable that is set or read, with the values of `stated` and then the code's defaults."""
        reads = (read for reads in self.reads.values() for read in reads)
        defaults = (
            Variable(read.name, read.default, read.where) for read in reads if read.default.strip(UNKNOWN)
        )
        found: dict[str, list[Variable]] = {}
        for variable in (*self.stated, *defaults):
            found.setdefault(variable.name, []).append(variable)
        found |= {name: [] for name in self.reads if name not in found}
        return {name: values for name, values in found.items() if re.fullmatch(r"[A-Za-z_]\w*", name)}

    def is_from_ci(self, variable: Variable) -> bool:
        """Whether CI gives the variable this value, so that it is known to work as it is."""
        return bool(self.job.test and not variable.private) and variable in self.job.variables.values()

    def is_required(self, name: str) -> bool:
        """Whether the code reads the variable with no default."""
        return any(read.required for read in self.reads.get(name, ()))

    @cached_property
    def has_suite(self) -> bool:
        """Whether the project has tests that were written without seamkit's fixtures."""
        files = self.files
        if not files.tests or files.first(r"(?m)^\s*(from|import) seamkit\b", files.test_code):
            return False
        keys = "|".join(self.types)
        asked = {found[1] for found, _ in files.search(rf"def test\w*\([^)]*?\b({keys})\b", files.tests)}
        # A parameter that is named like a service is seamkit's, unless the project defines that name.
        definitions = (
            rf"""def {key}\(|name=["']{key}["']|["'][\w, ]*\b{key}\b[\w, ]*["'],|\b{key} = """
            for key in asked
        )
        return all(files.first(pattern, files.python) for pattern in definitions)

    @cached_property
    def reads(self) -> dict[str, list[VariableRead]]:
        """Where the code reads each variable, the tests' own reads first."""
        found: dict[str, list[VariableRead]] = {}
        for code in self._parsed(MAY_READ, [*self.files.test_code, *self.files.python]):
            for read in code.reads.values():
                found.setdefault(read.name, []).append(read)
        return found

    @cached_property
    def django_settings(self) -> list[Path]:
        """The files that may give the tests their `DATABASES`. There are none outside a Django project."""
        files = self.files
        paths = [path for path in files.python if re.search(r"\bDATABASES\b[^=\n]*=[^=]", files.text(path))]
        options = f"{pytest_settings(files)[0].get('addopts')} {self.job.command}"
        modules = re.findall(r"--(?:ds|settings)[= ]([\w.]+)", options)
        modules += [variable.value for variable in self.values.get(_DJANGO_VARIABLE, ())]
        if not (modules or files.named("manage.py") or files.requires("pytest-django")):
            return []
        own = [path for path in paths if modules and path.match(f"{modules[0].replace('.', '/')}.py")]
        return own if files.first(r"(?m)^DATABASES\b[^=\n\[]*=", own) else paths

    def fixed_addresses(self, traits: Traits, ports: Collection[int]) -> list[FixedAddress]:
        """Return the addresses in code and settings that may be of a type whose servers use `ports`."""
        files = self.files
        signs = [rf"{scheme}(\+\S*)?://" for scheme in traits.schemes] + [f":{port}" for port in ports]
        signs += [f"(import|from) {name}" for name in traits.drivers if not re.match("sql|django", name)]
        found = [
            fixed for code in self._parsed("|".join(signs), files.python) for fixed in code.fixed_addresses
        ]
        # What pytest-env sets replaces an export.
        texts = [(Path("pytest.ini"), one.value, one.where) for one, wins in pytest_variables(files) if wins]
        for path in (path for path in files.paths if _SETTINGS_FILE.fullmatch(path.as_posix())):
            texts += [
                (path, match[1] or f"localhost:{match[2]}", at)
                for match, at in files.search(_URL_OR_PORT, [path])
            ]
        for path, text, where in texts:
            if address := Address.parse(text):
                found.append(FixedAddress(address, path, where))
        return found

    def _parsed(self, sign: str, paths: list[Path]) -> Iterator[PythonFile]:
        """Parse and yield the files in which the pattern `sign` is found. Parsing all would be slow."""
        for path in dict.fromkeys(paths):
            if re.search(sign, self.files.text(path)):
                if path not in self._code:
                    self._code[path] = None
                    with suppress(*UNPARSABLE):
                        self._code[path] = PythonFile(self.files.root, path)
                if code := self._code[path]:
                    yield code


def _texts(job: Job) -> set[str]:
    """Return a run's values and its command, any of which may select a server."""
    return {job.command, *(found.value for found in job.variables.values()), *map(str, job.row.values())}
