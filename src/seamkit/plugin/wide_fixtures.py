"""What a wide fixture writes lasts exactly as long as that fixture.

A wide fixture is one whose scope is a class, a module, a package or the session.

The leases are observed before and after the fixture is set up, and each one that it wrote to takes a
checkpoint. `setUpClass` and `setup_module` are such fixtures to pytest.

Sometimes a fixture's writes lie on top of writes that must go first: those of a test that had begun, or of
a fixture that ends sooner. No server can remove the lower writes alone. So the fixture is torn down with
them, and set up again on clean leases for the next test.
"""

from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pytest

from seamkit.plugin import lazy, pytest_internals
from seamkit.plugin.leases import TEST_LEASES, TestLeases, current_leases, raise_first
from seamkit.plugin.needs import CURRENT_TEST, LEASE_FIXTURE, is_unit_test, lazy_processes
from seamkit.plugin.state import RUN, runs_tests
from seamkit.plugin.worker_leases import WORKER_LEASES, Writer
from seamkit.spi import Lease

#: The wide fixtures that are set up, each after those that it uses.
_ALIVE: pytest.StashKey[list["WideFixture"]] = pytest.StashKey()
#: The wide fixtures that are being set up just now, the innermost last.
_STARTING: pytest.StashKey[list["WideFixture"]] = pytest.StashKey()
#: The wide fixtures that were torn down before their scope had ended, in the same order.
_ENDED_EARLY: pytest.StashKey[list["WideFixture"]] = pytest.StashKey()


@dataclass(eq=False, kw_only=True)
class WideFixture(Writer):
    """A wide fixture, from one set-up to the teardown that follows it."""

    definition: Any
    request: pytest.FixtureRequest
    #: The wide fixtures that it names as arguments, or got from `getfixturevalue`.
    uses: list["WideFixture"] = field(default_factory=list)
    #: The keys of the leases that it was given, directly or through another fixture.
    leases: set[str] = field(default_factory=set)
    #: The keys of the leases to which its set-up sent a request.
    reached: set[str] = field(default_factory=set)
    #: The keys of the lazy processes that ran while it was set up.
    processes: set[str] = field(default_factory=set)

    @property
    def argname(self) -> str:
        """The name by which tests ask for it."""
        return str(self.definition.argname)

    def use(self, others: list["WideFixture"]) -> None:
        """Note that it was given these fixtures while it was set up, and so their leases too."""
        self.uses += [other for other in others if other not in self.uses]
        self.leases.update(*(other.leases for other in others))

    def depends_on(self, other: "WideFixture") -> bool:
        """Whether it is `other`, or uses `other` directly or through further fixtures."""
        return self is other or any(used.depends_on(other) for used in self.uses)

    def is_outdated_by(self, item: pytest.Item) -> bool:
        """Whether the test needs this fixture with another parameter."""
        if self.argname not in getattr(item, "fixturenames", ()):
            return False
        present = getattr(self.request, "param", None)
        wanted = item.callspec.params.get(self.argname) if hasattr(item, "callspec") else None
        try:
            is_same = present is wanted or bool(present == wanted)
        except (ValueError, RuntimeError):  # An array has no truth value.
            is_same = False
        return not is_same and self.definition in pytest_internals.fixture_definitions(item, self.argname)

    def can_start_for(self, item: pytest.Item) -> bool:
        """Whether a test that does not ask for it can be made to, and get the same fixture."""
        return (
            not hasattr(self.request, "param")
            and self.definition in pytest_internals.fixture_definitions(item, self.argname)
            and all(used.can_start_for(item) for used in self.uses)
        )


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_ALIVE], config.stash[_STARTING], config.stash[_ENDED_EARLY] = [], [], []
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    pytest_internals.watch_fixture_requests(patch, _note_fetched)


def pytest_collection_finish(session: pytest.Session) -> None:
    """Take a checkpoint of what was written at import, which lasts for the whole run."""
    run, worker = session.config.stash[RUN], session.config.stash[WORKER_LEASES]
    activities = {key: worker.observe(key) for key in run.leases}
    written = [key for key, activity in activities.items() if activity in ("written", "unknown")]
    worker.background.adopt_imported_threads()
    for key, lease in run.leases.items():
        if activities[key] != "none" and (error := worker.attempt(key, lease.adopt_clients)):
            raise error
    unsaved = set(written) - set(worker.checkpoint(written))
    # A type that takes no checkpoints shows it to the first test at least.
    worker.dirty_after_next_test, worker.dirty = unsaved, set()


def leases_of_live_fixtures(item: pytest.Item, names: Collection[str] | None = None) -> list[str]:
    """The keys of the leases that come with those of the test's fixtures, or of `names`, that are set up."""
    names = getattr(item, "fixturenames", ()) if names is None else names
    return [
        key for fixture in item.config.stash[_ALIVE] if fixture.argname in names for key in fixture.leases
    ]


def prepare_fixtures(item: pytest.Item) -> None:
    """Before the test's fixtures: end those whose parameter changes, and restart those that ended early."""
    __tracebackhide__ = True
    config, test = item.config, item.stash[TEST_LEASES]
    alive = config.stash[_ALIVE]
    # pytest would end them in the middle of the set-up, when it is too late to end any other.
    outdated = [fixture for fixture in reversed(alive) if fixture.is_outdated_by(item)]
    for fixture in outdated:
        pytest_internals.tear_down(fixture.definition, fixture.request)
    if outdated:
        end_displaced_fixtures(item)
        _make_clean(test)
    test.take(leases_of_live_fixtures(item))
    ended = config.stash[_ENDED_EARLY]
    ended[:] = [fixture for fixture in ended if fixture.request.node in item.listchain()]
    if ended and not is_unit_test(item):
        idle = set(lazy_processes(config)) - test.leases.keys()
        names = [old.argname for old in ended if old.can_start_for(item) and idle.isdisjoint(old.leases)]
        pytest_internals.set_up_first(item, names)


def end_displaced_fixtures(item: pytest.Item, nextitem: pytest.Item | None = None) -> None:
    """Tear down the fixtures whose writes the coming resets remove, after the fixtures that use them.

    So end those too that were set up beside a lazy process which `nextitem` does not need.
    """
    __tracebackhide__ = True
    config, failures = item.config, []
    alive, worker = config.stash[_ALIVE], config.stash[WORKER_LEASES]
    order, ended = list(alive), set()
    stopping = lazy.unwanted_processes(nextitem, leases_of_live_fixtures(nextitem)) if nextitem else set()

    def due() -> list[WideFixture]:
        displaced = [writer for writer in worker.displaced() if isinstance(writer, WideFixture)]
        return displaced + [fixture for fixture in alive if fixture.processes & stopping]

    while fixtures := due():
        latest = max(fixtures, key=order.index)
        if not latest.processes & stopping:
            config.stash[RUN].notice(
                f"seamkit: {latest.name} was torn down early, to be set up again on clean leases, because "
                "what it wrote could not be kept apart. Making it autouse usually saves that time."
            )
        for fixture in [fixture for fixture in reversed(alive) if fixture.depends_on(latest)]:
            ended.add(fixture)
            try:
                pytest_internals.tear_down(fixture.definition, fixture.request)
            except BaseException as failure:  # The other fixtures must end all the same.
                failures.append(failure)
    config.stash[_ENDED_EARLY] += [fixture for fixture in order if fixture in ended]
    if failures:
        raise failures[0]


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef: Any, request: pytest.FixtureRequest) -> Generator[None, object, object]:
    __tracebackhide__ = True
    item = request.config.stash.get(CURRENT_TEST, None)
    if item is None or not runs_tests(request.config.option):
        return (yield)
    test = item.stash[TEST_LEASES]
    if request.node is item:  # Outside a class, a fixture with the scope "class" also ends with the test.
        with _abandoning_on_failure(fixturedef):
            _start_lazy_processes(test, test.leases)
        test.has_own_state = True
        return (yield)
    is_observed = not (is_unit_test(item) or hasattr(fixturedef.func, LEASE_FIXTURE))
    if is_observed:
        with _abandoning_on_failure(fixturedef):
            given = leases_of_live_fixtures(item, fixturedef.argnames)
            if not (test.has_own_state or is_setting_up(request.config)):
                in_use = [key for other in request.config.stash[_ALIVE] for key in other.processes]
                lazy.hold_back(test, request.node, [*given, *in_use])
            _settle_earlier_writes(test)
            _start_lazy_processes(test, given)
    fixture = _track_fixture(fixturedef, request)
    request.config.stash[_STARTING].append(fixture)
    try:
        with test.worker.background.adopting() if is_observed else nullcontext():
            value = yield
    finally:
        request.config.stash[_ALIVE].append(request.config.stash[_STARTING].pop())
    if is_observed:
        fixture.processes = lazy.running_processes(test)
        request.addfinalizer(partial(_before_teardown, fixture))  # The last to be added runs first.
        _keep_writes(test, fixture)
    return value


@pytest.hookimpl(trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Once all fixtures are set up, no lazy process is held back any longer."""
    __tracebackhide__ = True
    _start_lazy_processes(item.stash[TEST_LEASES], item.stash[TEST_LEASES].leases)


def is_setting_up(config: pytest.Config) -> bool:
    """Whether a wide fixture is being set up just now, so that what is written will be kept for it."""
    return bool(config.stash[_STARTING])


@contextmanager
def _abandoning_on_failure(definition: Any) -> Iterator[None]:
    """If the block keeps a fixture from starting, let the next test start it afresh."""
    __tracebackhide__ = True
    try:
        yield
    except BaseException:
        pytest_internals.abandon_set_up(definition)
        raise


def _start_lazy_processes(test: TestLeases, keys: Collection[str]) -> None:
    """What one writes as it starts is removed, because a test that finds it running does not see that."""
    __tracebackhide__ = True
    if lazy.release(test, keys) and not (test.has_own_state or is_setting_up(test.item.config)):
        _make_clean(test)


def _track_fixture(definition: Any, request: pytest.FixtureRequest) -> WideFixture:
    alive, ended = request.config.stash[_ALIVE], request.config.stash[_ENDED_EARLY]
    ended[:] = [old for old in ended if old.definition is not definition]
    fixture = WideFixture(
        f"the {request.scope} fixture {definition.argname}", definition=definition, request=request
    )
    for name in definition.argnames:
        fixture.use([other for other in alive if other.argname == name])
    if hasattr(definition.func, LEASE_FIXTURE):
        fixture.leases.add(fixture.argname)

    def end() -> None:
        fixture.has_ended = True
        alive[:] = [other for other in alive if other is not fixture]
        _after_teardown(fixture)

    request.addfinalizer(end)  # The first to be added runs last, after the fixture's own teardown.
    return fixture


def _before_teardown(fixture: WideFixture) -> None:
    """Note what the test did, before the fixture's teardown adds requests of its own."""
    if test := _running_test(fixture):
        if test.is_ending:
            test.record_usage_once()
        for key in fixture.reached:
            if not test.worker.in_framework_transaction(key):
                test.late_errors.append(test.worker.attempt(key, test.run.leases[key].put_clients_back))
        if test.is_ending:  # A test that was skipped has started no process, and the teardown may call one.
            test.take(fixture.processes, asked=False)


def _after_teardown(fixture: WideFixture) -> None:
    """Keep the connections' settings as the teardown has left them, so that no reset undoes that."""
    if test := _running_test(fixture):
        for key in fixture.reached:
            test.late_errors.append(test.worker.attempt(key, test.run.leases[key].adopt_clients))


def _running_test(fixture: WideFixture) -> TestLeases | None:
    """The test during which the fixture is torn down. None at the end of an interrupted session."""
    item = fixture.request.config.stash.get(CURRENT_TEST, None)
    return item.stash[TEST_LEASES] if item else None


def _settle_earlier_writes(test: TestLeases) -> None:
    """Before a fixture starts: count the writes so far as another fixture's or the test's, or remove them."""
    __tracebackhide__ = True
    worker = test.worker
    if starting := test.item.config.stash[_STARTING]:
        _keep_writes(test, starting[-1])
    elif test.has_own_state:
        for key in _resettable(test):
            test.observe(key)
    else:
        _make_clean(test)
    for key in _resettable(test):
        if error := worker.check_checkpoints(key):
            raise error


def _make_clean(test: TestLeases) -> None:
    """Remove what ended fixtures, their teardowns and the late threads of earlier tests have written."""
    __tracebackhide__ = True
    worker = test.worker
    raise_first(worker.drop_ended_checkpoints())
    keys = [key for key in _resettable(test) if not worker.unsaved_writers(key)]
    for key in keys:
        test.observe_stray(key)
    raise_first(test.reset_midway([key for key in keys if key in worker.holds_test_writes]))


def _keep_writes(test: TestLeases, fixture: WideFixture) -> None:
    """Take a checkpoint of each lease that the fixture has written to since it was last observed."""
    __tracebackhide__ = True
    worker = test.worker
    activities = {key: test.observe_fixture(key) for key in _resettable(test)}
    reached = {key: test.run.leases[key] for key, activity in activities.items() if activity != "none"}
    # For a type that can neither tell nor save, all there is to go by is who was given its lease.
    written = [
        key
        for key, lease in reached.items()
        if activities[key] == "written"
        or (activities[key] == "unknown" and (_takes_checkpoints(lease) or key in fixture.leases))
    ]
    unmixed = [key for key in written if key not in worker.holds_test_writes]
    for key in written:
        worker.leave_unsaved(key, fixture)  # until its checkpoint has been taken
    fixture.reached.update(reached)
    for key, lease in reached.items():
        if error := worker.attempt(key, lease.adopt_clients):
            raise error
    worker.checkpoint(unmixed, fixture)


def _takes_checkpoints(lease: Lease) -> bool:
    return type(lease).checkpoint is not Lease.checkpoint


def _resettable(test: TestLeases) -> list[str]:
    return [
        key
        for key, lease in test.run.leases.items()
        if lease.resets_data and (key in test.leases or key in test.worker.wanted)
    ]


def _note_fetched(request: pytest.FixtureRequest, name: str) -> None:
    """Begin the test on a lease that it got from `request.getfixturevalue`, whose fixture ran long ago."""
    __tracebackhide__ = True
    config = request.config
    if _ALIVE not in config.stash or not config.stash.get(CURRENT_TEST, None):
        return
    fetched = [fixture for fixture in config.stash[_ALIVE] if fixture.argname == name]
    for asker in config.stash[_STARTING]:
        if asker.request is request:
            asker.use(fetched)
    if keys := {key for fixture in fetched for key in fixture.leases}:
        current_leases(config).take(keys)
        if is_setting_up(config):
            lazy.release(current_leases(config), keys)
