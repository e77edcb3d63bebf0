"""Builds a template: the migrated, seeded database that every worker starts from.

Read `TemplateBuilder.fill` first. It leaves three jobs to others:

- `Recipe` knows which steps and files there are, and runs any of them on a given database.
- `_ResultName` names the result of the steps after everything that went into it.
- `TemplateCache`, in cache.py, keeps results on disk under those names.

Postgres and MySQL each subclass `TemplateBuilder` and `Recipe`. Both get these guarantees:

- A saved result is never stale. When a step, or anything that it was seen to use, changes, so does the name.
- The migrations run once. Other workers wait under a lock, and then copy the result.
- A copy equals the original. Where a dump does not bring everything back, the steps run instead.
- A SQL seed that may read the clock is never saved. It runs again in each run, with the steps after it.
"""

import hashlib
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar

from seamkit.config.env_files import find_env_files
from seamkit.config.settings import Settings
from seamkit.config.validation import invalid
from seamkit.core.errors import SeamkitError
from seamkit.spi import LeaseRequest, Traits
from seamkit.sql import inputs, programs
from seamkit.sql.cache import Arcs, NotStorable, Record, TemplateCache
from seamkit.sql.programs import Announce, Usage
from seamkit.sql.steps import Script, ScriptError, SqlConfig, Step

ConfigT = TypeVar("ConfigT", bound=SqlConfig, covariant=True)
#: The form in which a server holds a result: a database to clone, or text to load.
SavedT = TypeVar("SavedT")

#: Any mention of the clock, and the ways to run code whose text is not there to read.
_MAY_READ_THE_CLOCK = re.compile(
    r"""(?ix)(?:\b|(?<=\\[tn]))(?:
        now | today | tomorrow | yesterday | timeofday | sysdate | cur(?:date|time) | local_?time(?:stamp)?
      | (?:current|utc)_(?:date|time|timestamp) | (?:clock|statement|transaction|unix)_timestamp
      | age(?="?\s*[(/-]) | uuid(?:_short|_generate_v[17]\w*|v7)?(?="?\s*\()
      | pg_\w+_time | pg_stat_\w+ | (?:performance|information)_schema
      | execute(?!\s+(?:function|procedure|on)\b) | extension | program | u(?=&)
    )\b | @@(?:\w+\.)?timestamp"""
)


class LoadedStep(NamedTuple):
    """A step whose SQL has been read. `stage` is "migrations" or "seed". A program has no scripts."""

    stage: str
    step: Step
    scripts: list[Script]


class TableWatcher(Protocol):
    """Asks a server which tables each migration file changes, for the gate."""

    def announce(self, files: Sequence[str] | None) -> None:
        """Count changes from now on against these files. None stands for seamkit's own work."""

    def finish(self) -> dict[str, list[str]] | None:
        """Return the changed tables by file, or None if the server could not tell."""


class TemplateBuilder(ABC, Generic[SavedT]):
    """Fills one database. `identity` holds what decides the result besides the steps, such as a version."""

    def __init__(self, recipe: "Recipe[SqlConfig]", prefix: str, identity: object) -> None:
        self.recipe = recipe
        #: Stands for all that is known of the result before the steps run.
        self.key = hashed_name(prefix, identity)
        self.result_name = _ResultName(recipe, self.key)

    def fill(self, *, save_on_server: bool) -> None:
        """Bring the database to its seeded state, running as few steps as possible."""
        if self.recipe.cacheable and save_on_server:
            self._copy_or_build()
        else:
            self.load_or_run()
        if self.recipe.watch:
            self.result_name.get()  # This hands the gate its record, also where no result is saved.
        if self.recipe.every_run:
            self.run_every_run_steps()

    def _copy_or_build(self) -> None:
        """Copy the result that the server holds. If it holds none, build it and leave it there."""
        with self.lock():
            name = self.result_name.get()
            saved = self.find_on_server(name) if name else None
            if saved is None:
                self.load_or_run()
                name = self.result_name.get()
                assert name
                self.save_on_server(name)
                return
        try:
            self.copy_from_server(saved)
        except NotStorable as error:
            self.recipe.notice(f"each worker runs its migrations, because {error}")
            self._run_cacheable_steps()

    def load_or_run(self) -> None:
        """Load the cacheable steps' result from disk. If it is not there, run them and store it."""
        if not self.recipe.cacheable:
            return
        cache = self._cache()
        if not (cache.is_used and self.can_use_cache()):
            self._run_cacheable_steps()
            return

        def build() -> None:
            self.prepare_dump()
            self._run_cacheable_steps()

        cache.fill(self.key, build, self.dump, self.load)

    def _run_cacheable_steps(self) -> None:
        steps = self.recipe.cacheable
        migrations = [loaded for loaded in steps if loaded.stage == "migrations"]
        usages: list[Usage] = []
        changed_tables = None
        request = self.recipe.request
        doing = f"{'migrating' if migrations else 'seeding'} {request.server.key}"
        with request.progress(doing), self.running_steps():
            if migrations and self.recipe.watch and (watcher := self.watch_tables()):
                usages += self.run_steps(migrations, watcher.announce)
                changed_tables = watcher.finish()
                steps = steps[len(migrations) :]
            usages += self.run_steps(steps, programs.announce_nothing)
        self.result_name.note_build(usages, changed_tables)

    def run_every_run_steps(self) -> None:
        """Run the steps whose result is never saved."""
        with self.running_steps():
            self.result_name.add_lines_run(self.run_steps(self.recipe.every_run, programs.announce_nothing))

    def _cache(self) -> TemplateCache:
        """The folders in which the result is stored. A bridged server has none."""
        recipe, request, settings = self.recipe, self.recipe.request, self.recipe.settings
        run_folder = folder = None
        if request.server.provider != "bridge":
            # A run with one process has nobody to share with.
            if not request.workspace or request.run_folder != request.workspace.folder:
                run_folder = request.run_folder
            wanted = recipe.config.template_cache
            if settings and (settings.template_cache if wanted is None else wanted):
                folder = settings.cache / "templates"
        return TemplateCache(
            run_folder, folder, recipe.rebuild, recipe.notice, lambda _: self.result_name.get()
        )

    # What each kind of server provides.

    def lock(self) -> AbstractContextManager[object]:
        """Keep other workers from building the same result on this server."""
        return nullcontext()

    @abstractmethod
    def find_on_server(self, name: str) -> SavedT | None:
        """Return the result that the server holds under this name."""

    @abstractmethod
    def save_on_server(self, name: str) -> None:
        """Leave a copy of the database on the server, for other workers and later runs."""

    @abstractmethod
    def copy_from_server(self, saved: SavedT) -> None:
        """Fill the database from a saved result. On `NotStorable` the database is left empty."""

    def can_use_cache(self) -> bool:
        """Whether a dump can be loaded on this server as it is now."""
        return True

    @abstractmethod
    def prepare_dump(self) -> None:
        """Note the server's state before the steps run, so that `dump` can tell what they made."""

    @abstractmethod
    def dump(self) -> str | None:
        """Return all that the steps made, as text. None where the server cannot tell what that is."""

    @abstractmethod
    def load(self, text: str) -> None:
        """Fill the database from a dump. On `NotStorable` the database is left empty."""

    @abstractmethod
    def running_steps(self) -> AbstractContextManager[None]:
        """Prepare the server for steps, and tidy up after them."""

    @abstractmethod
    def watch_tables(self) -> TableWatcher | None:
        """Start watching the database's tables, if the login may."""

    @abstractmethod
    def run_steps(self, steps: Sequence[LoadedStep], announce: Announce) -> list[Usage]:
        """Run these steps on the database, and return what the programs among them used."""


def hashed_name(prefix: str, identity: object) -> str:
    """A name for a database or a cache entry, which is the same for an equal `identity`."""
    return prefix + hashlib.sha256(repr(identity).encode()).hexdigest()[:24]


@dataclass
class GateWatch:
    """Gathers what migrations ran and changed. It exists only while `seamkit gate` measures a run."""

    #: The watch that the pytest plugin has set up in this process.
    current: ClassVar["GateWatch | None"] = None

    root: Path
    #: Returns the project's migration files that are written in Python.
    migrations: Callable[[], list[str]]
    #: The record of each service's build.
    records: dict[str, Record] = field(default_factory=dict)
    #: By alias and migration file, the SQL that Django sent where it migrated inside pytest.
    sent_by_django: dict[str, dict[str, list[str]]] = field(default_factory=dict)


class Recipe(Generic[ConfigT]):
    """Reads and runs one service's steps: its migrations, and then its seed. It saves nothing."""

    #: The error code of a failure, for "migrations" and for "seed".
    codes: ClassVar[Mapping[str, str]]
    traits: ClassVar[Traits]
    #: Where tables go that name no schema. None where a database is its own one schema.
    default_schema: ClassVar[str | None] = None

    def __init__(
        self, request: LeaseRequest, config: ConfigT, root: Path, settings: Settings | None = None
    ) -> None:
        self.request = request
        self.config = config
        self.root = root
        self.settings = settings
        #: Whether a template that an earlier run made is built again.
        self.rebuild = bool(settings and settings.rebuild_templates)
        self.watch = GateWatch.current
        self._listed_files_before = ""

    @cached_property
    def steps(self) -> list[LoadedStep]:
        """Every step, in order. Files are read once, so what runs is what was hashed."""
        loaded = []
        for stage, steps in (("migrations", self.config.migrations), ("seed", self.config.seed)):
            with self.failing_as(stage):
                loaded += [LoadedStep(stage, step, self._read_scripts(stage, step)) for step in steps]
        return loaded

    @property
    def scripts(self) -> list[Script]:
        """The SQL of all the steps."""
        return [script for loaded in self.steps for script in loaded.scripts]

    @cached_property
    def cacheable(self) -> list[LoadedStep]:
        """The steps before the first SQL seed that may read the clock."""
        seeds = [
            index for index, loaded in enumerate(self.steps) if loaded.stage == "seed" and loaded.scripts
        ]
        if not seeds:
            return self.steps
        # A seed also reads the clock through the defaults, triggers and functions of earlier steps.
        for index, loaded in enumerate(self.steps):
            if _may_read_the_clock(loaded):
                return self.steps[: next((seed for seed in seeds if seed >= index), None)]
        return self.steps

    @property
    def every_run(self) -> list[LoadedStep]:
        """The steps after the cacheable ones."""
        return self.steps[len(self.cacheable) :]

    def run(
        self,
        steps: Sequence[LoadedStep],
        target: programs.Target,
        run_scripts: Callable[[list[Script]], None],
        variables: Mapping[str, str | None],
        announce: Announce,
    ) -> list[Usage]:
        """Run `steps` on `target`, and return what the programs among them used.

        `variables` tell the server's usual command-line clients where `target` is.
        """
        placeholders = {
            "flyway:database": target.database,
            "flyway:defaultSchema": self.default_schema or target.database,
            "flyway:user": target.user,
            "flyway:timestamp": time.strftime("%Y-%m-%d %H:%M:%S"),
        }
        usages = []
        for stage, step, scripts in steps:
            with self.failing_as(stage):
                if step.is_program:
                    usage = programs.run(
                        step,
                        target,
                        self.root,
                        self.request,
                        variables,
                        self.config,
                        self.traits,
                        self._traced_files,
                        announce,
                    )
                    usages.append(usage)
                else:
                    run_scripts([script.filled(placeholders) for script in scripts])
        return usages

    def digest(self) -> str:
        """A hash of the steps, the files that their `inputs` list, and the installed packages."""
        self._listed_files_before = self._hash_listed_files()
        facts: list[object] = [(stage, step.command, step.call, sql) for stage, step, sql in self.steps]
        facts += [self._listed_files_before, bool(self.watch)]
        if any(loaded.step.is_program for loaded in self.steps):
            # C code reads TZ, where nothing can observe it.
            facts += [inputs.installed_packages(), self.exports, os.environ.get("TZ"), self._traced_files]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def listed_files_changed(self) -> bool:
        """Whether a file that `inputs` lists has changed since `digest` was called."""
        return self._hash_listed_files() != self._listed_files_before

    @cached_property
    def exports(self) -> list[Mapping[str, str]]:
        """Every service's `export` table. Their variables are seamkit's, and differ from run to run."""
        tables = self.settings.services.values() if self.settings else ()
        return [self.config.export, *(table["export"] for table in tables if "export" in table)]

    @property
    def run_token(self) -> str:
        """Text that only the workers of one pytest run share. `seamkit run` may hold many such runs."""
        return f"{self.request.owner.run} {os.environ.get('PYTEST_XDIST_TESTRUNUID') or os.getpid()}"

    def notice(self, text: str) -> None:
        """Add a line about this service to the run's summary."""
        self.request.notice(f"seamkit: {self.request.server.key}: {text}")

    @contextmanager
    def failing_as(self, stage: str) -> Iterator[None]:
        """Turn a `ScriptError` into the error that users see, with the stage's code unless it has its own."""
        try:
            yield
        except ScriptError as error:
            cause = f"the {stage} of {self.request.server.key} failed at {error.where}"
            raise SeamkitError(error.code or self.codes[stage], cause, error.message, error.remedy) from None

    def _read_scripts(self, stage: str, step: Step) -> list[Script]:
        if not step.path:
            return [Script("the sql step", step.sql).filled(step.placeholders)] if step.sql else []
        path = self.root / step.path
        if not path.exists():
            raise invalid(
                f"{self._setting(stage)}: there is no file or folder {step.path!r} in {self.root}",
                'For a program write { command = "..." }; for a function, { call = "module:function" }.',
            )
        suffixes = {file.suffix.lower() for file in inputs.walk(path)}
        if ".py" in suffixes and ".sql" not in suffixes:
            raise invalid(
                f"{self._setting(stage)}: {step.path!r} holds Python files and no .sql file",
                'Name the program that runs them, such as { command = "alembic upgrade head" }.',
            )
        from seamkit.sql.layouts import read_scripts  # Projects that migrate with a program never need it.

        return read_scripts(path, self.root, step.placeholders)

    def _hash_listed_files(self) -> str:
        files = []
        for stage, step, _ in self.steps:
            for pattern in step.inputs:
                found = inputs.matching(pattern, self.root)
                if not found:
                    raise invalid(f"{self._setting(stage)}: inputs has {pattern!r}, which matches no file")
                files += found
        return inputs.digest_of_files(files, self.root)

    def _setting(self, stage: str) -> str:
        return f"tool.seamkit.services.{self.request.server.key}.{stage}"

    @cached_property
    def _traced_files(self) -> list[str] | None:
        return self.watch.migrations() if self.watch else None


def _may_read_the_clock(loaded: LoadedStep) -> bool:
    return loaded.step.is_program or any(
        "${flyway:timestamp}" in script.text or _MAY_READ_THE_CLOCK.search(script.text)
        for script in loaded.scripts
    )


class _ResultName:
    """Names the result of a recipe's cacheable steps.

    For SQL the name is the key, which is a hash of the text. What a program uses is known only after it has
    run. So each build saves a `Record` of the inputs that it used, and the name also covers those.
    """

    def __init__(self, recipe: Recipe[SqlConfig], key: str) -> None:
        self._recipe = recipe
        self._key = key
        self._record: Record | None = None
        #: None until the steps have run in this process.
        self._usages: list[Usage] | None = None
        self._changed_tables: dict[str, list[str]] | None = None

    def get(self) -> str | None:
        """The name. None until the steps have run, unless an earlier build's inputs are all unchanged."""
        recipe, key, settings = self._recipe, self._key, self._recipe.settings
        has_programs = any(loaded.step.is_program for loaded in recipe.cacheable)
        if not (has_programs or (recipe.cacheable and recipe.watch)):
            return key
        folders = [settings.cache / "templates", settings.state] if settings else []
        if self._usages is None:
            self._record = Record.find(key, folders, self._inputs_before.fingerprint) or self._record
        elif self._record is None:
            self._record = self._make_record(self._usages)
            self._record.save(key, folders)
        if self._record and recipe.watch:
            recipe.watch.records[recipe.request.server.key] = self._record
        return self._record.name_for(key) if self._record else None

    def note_build(self, usages: list[Usage], changed_tables: dict[str, list[str]] | None) -> None:
        """The steps have run, so the name now comes from what they used and from no earlier record."""
        self._usages, self._changed_tables, self._record = usages, changed_tables, None

    def add_lines_run(self, usages: list[Usage]) -> None:
        """Tell the gate about the lines that programs ran outside the cacheable steps."""
        if watch := self._recipe.watch:
            # A result that has no cacheable steps has no record either.
            self._record = watch.records[self._recipe.request.server.key] = self._record or Record()
            for usage in usages:
                self._record.arcs = _joined(self._record.arcs, usage.arcs)

    def _make_record(self, usages: list[Usage]) -> Record:
        """Where an input changed while the steps ran, the record holds for this run only."""
        now = self._look_at_inputs()
        record = Record(tables=self._changed_tables)
        changed = ["a file of `inputs`"] if self._recipe.listed_files_changed() else []
        for usage in usages:
            record.arcs = _joined(record.arcs, usage.arcs)
            for (kind, name), at_first_use in usage.used.items():
                for key in now.names_for(kind, name):
                    if at_first_use in (None, now.fingerprint(key)):
                        record.inputs[key] = now.fingerprint(key)
                    else:
                        changed.append(name)
            if usage.ran_unobserved and not usage.step.inputs:
                if now.project_changed_after(usage.began):
                    changed.append("a file that git does not ignore")
                else:
                    record.inputs[inputs.PROJECT] = now.fingerprint(inputs.PROJECT)
        if changed:
            record.inputs[inputs.RUN] = self._recipe.run_token
            self._recipe.notice(
                f"the next run migrates again, because {changed[0]} changed while the steps ran"
            )
        return record

    @cached_property
    def _inputs_before(self) -> inputs.Inputs:
        return self._look_at_inputs()

    def _look_at_inputs(self) -> inputs.Inputs:
        recipe, settings, root = self._recipe, self._recipe.settings, self._recipe.root
        named = [file for loaded in recipe.steps for file in programs.named_files(loaded.step, root)]
        own_folders = [settings.state, settings.cache, root / settings.artifacts] if settings else []
        if recipe.request.workspace:
            own_folders.append(recipe.request.workspace.folder.parent)
        return inputs.Inputs(
            root,
            recipe.run_token,
            own_folders=own_folders,
            exports={name for table in recipe.exports for name in table},
            named=[*named, *find_env_files(root)],
        )


def _joined(first: Arcs, second: Arcs) -> Arcs:
    return {path: first.get(path, []) + second.get(path, []) for path in first | second}
