"""Every key of `[tool.seamkit]` except those of a service. `SEAMKIT_*` variables override them.

The comment above a key is its entry in docs/reference/settings.md.
"""

import os
import re
import sys
import tempfile
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, StringConstraints, field_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from seamkit.config.validation import Section

_ENTRY = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<host>(?:\*\.)?[\w-][\w.-]*))(?::(?P<port>\d{1,5}))?")


def parse_allowed(entry: str) -> tuple[str | IPv4Network | IPv6Network, int | None]:
    """An entry of `egress_allow`: its name or network, and its port if it has one."""
    entry = entry.strip().lower()
    with suppress(ValueError):
        return ip_network(entry, strict=False), None
    match = _ENTRY.fullmatch(entry)
    if not match or int(match["port"] or 0) > 65535:
        raise ValueError("write host, host:port, *.domain, [IPv6]:port or a network such as 10.0.0.0/8")
    host, port = match["v6"] or match["host"].rstrip("."), int(match["port"]) if match["port"] else None
    with suppress(ValueError):
        return ip_network(host), port
    return host, port


def _allowed(entry: str) -> str:
    parse_allowed(entry)
    return entry


def _plain_path(path: str) -> str:
    if "*" in path:
        raise ValueError("name a folder or a file, not a pattern")
    return path.replace("\\", "/")


class EgressSettings(Section):
    """The keys of `[tool.seamkit]` that say what tests may reach."""

    #: How tests are kept from the network. `auto` takes the strongest level that the machine allows,
    #: `sealed` insists on a network namespace, and `guard` checks Python's own connections only.
    egress: Literal["off", "guard", "sealed", "auto"] = "auto"
    #: Whether a blocked attempt fails its test. With `warn`, only a test that then skips fails.
    on_blocked: Literal["fail", "warn"] = "fail"
    #: What tests may reach all the same: `host`, `host:port`, `*.domain` or a network such as `10.0.0.0/8`.
    egress_allow: tuple[Annotated[str, AfterValidator(_allowed)], ...] = ()
    #: Whether tests may reach Docker's and Podman's sockets, and the containers that they start.
    allow_docker: bool = False
    #: Folders or files whose tests may use no service, driver connection or network.
    unit_paths: tuple[Annotated[str, AfterValidator(_plain_path)], ...] = ()
    #: The image for `seamkit run --runner`, in place of the pinned Python image.
    runner_image: str | None = None
    #: The shell command that installs the project's packages in the runner.
    runner_install: str | None = None


Reason = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
# ASCII only: a counted Unicode class takes tens of milliseconds to compile.
RunName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=100)]
Percent = Annotated[float, Field(ge=0, le=100)]
LintRule = Literal[
    "ERR_ASSERTION_FREE_TEST_DETECTED",
    "ERR_ARBITRARY_SLEEP",
    "ERR_IN_MEMORY_SUBSTITUTE",
    "ERR_TEST_LAYER_BOUNDARY_BREACH",
    "ERR_INTEG_UNCLASSIFIED_SEAM_RISK",
    "ERR_LINT_UNPARSABLE",
]
Rule = Literal[
    LintRule,
    "ERR_INTEG_COVERAGE_GATE_FAILED",
    "ERR_PYRAMID_BY_HABIT_REJECTED",
    "ERR_MIGRATION_FAILS_ON_DATA",
    "ERR_MIGRATION_DIVERGES",
    "ERR_MIGRATION_BLOCKS_WRITES",
    "ERR_MIGRATION_BREAKS_OLD_CODE",
    "ERR_CONTRACT_UNCHECKED",
    "ERR_CONTRACT_TEMPLATED",
    "ERR_CONTRACT_SPEC_FAULT",
    "ERR_CONTRACT_PAST_LIMIT",
    "ERR_CONTRACT_LIVE_NOT_REPLAYED",
    "ERR_CONTRACT_NOT_COMPARED",
]


class Seam(Section):
    """Source files that talk to a service."""

    #: Patterns of the files, from the project's root.
    paths: tuple[str, ...] = Field(min_length=1)
    #: The key of the service that they talk to.
    service: str
    #: How much harm a fault here could do.
    risk: Literal["low", "medium", "high", "critical"]
    #: Why the seam has this risk.
    reason: Reason


class Waiver(Section):
    """One entry of `[[tool.seamkit.waivers]]`: a rule that does not hold for some paths."""

    #: The rule that is waived.
    code: Rule
    #: Patterns of the files for which it is waived.
    paths: tuple[str, ...] = Field(min_length=1)
    #: Why the rule does not hold there.
    reason: Reason


class Rules(Section):
    """`[tool.seamkit.gate]`, which the lint reads too."""

    #: Rules that are switched off for the whole project.
    disable: tuple[Rule, ...] = ()
    #: Patterns of files that the lint and the gate pass over.
    exclude: tuple[str, ...] = ()
    #: Patterns of the files that hold tests.
    test_files: tuple[str, ...] = ("**/test_*.py", "**/*_test.py", "**/tests.py")
    #: Patterns of the folders that hold integration tests.
    integration_paths: tuple[str, ...] = ("**/integration", "**/integration_tests", "**/integ")
    #: Names or patterns of your own functions that count as an assertion.
    assertion_helpers: tuple[str, ...] = ()
    #: Further modules that talk to a service.
    drivers: tuple[str, ...] = ()
    #: Further modules that are in-memory stand-ins for a service.
    substitutes: tuple[str, ...] = ()
    #: Patterns of the folders that hold migrations.
    migrations: tuple[str, ...] = ("**/migrations", "**/alembic/versions")
    #: Patterns of the files that hold message schemas.
    schemas: tuple[str, ...] = ("**/*.proto", "**/*.avsc", "**/*.avdl", "**/*.schema.json")
    #: Whether a changed migration needs a passed test that touched its tables.
    touch_migrated: bool = True
    #: The percentage of a seam's changed lines that integration tests must run.
    seam_coverage: Percent = 100
    #: By pattern of paths, the lowest line coverage in percent.
    floors: dict[str, Percent] = Field(default_factory=dict)
    #: The file of findings that were accepted when the gate was adopted.
    baseline: str = "seamkit-baseline.json"


class GateSettings(Section):
    """The top-level keys of the gate, the budgets and the run report."""

    #: The source files that talk to services. The gate wants integration tests for changes to them.
    seams: tuple[Seam, ...] = ()
    #: Rules that do not hold for some paths.
    waivers: tuple[Waiver, ...] = ()
    #: The rules of the lint and the gate.
    gate: Rules = Rules.model_construct()

    #: The seconds that a test may take, unless it is marked `slow`.
    test_budget: PositiveFloat = 5.0
    #: The seconds that the whole run may take.
    suite_budget: PositiveFloat = 480.0
    #: Whether a blown budget fails the run. The gate blocks on it either way.
    strict_budgets: bool = False
    #: The most retries that a `flaky` marker may ask for.
    max_retries: PositiveInt = 3
    #: After how many days an entry of quarantine.json is reported as stale.
    quarantine_days: PositiveInt = 30
    #: Whether to measure which tests run the seams. `pytest --seamkit-coverage` sets it.
    coverage: bool = False
    #: The name of the run report. Give each suite of a project its own.
    run_name: RunName = "run"


class PortfolioSettings(Section):
    """`[tool.seamkit.error_portfolio]`: the error stubs that each stubbed operation should have."""

    #: The statuses that should have a stub, where the spec lists them.
    statuses: tuple[Annotated[int, Field(ge=400, le=599)], ...] = (400, 401, 403, 422, 500, 502, 503, 504)
    #: Whether a missing error stub is an error for every partner.
    required: bool = False
    #: A partner seam of this risk or above must have its error stubs.
    required_from: Literal["none", "low", "medium", "high", "critical"] = "high"


class ContractSettings(Section):
    """The top-level keys of the contract checks."""

    #: Whether a request must carry the credentials that the spec asks for.
    check_security: bool = True
    #: The error stubs that each stubbed operation should have.
    error_portfolio: PortfolioSettings = Field(default_factory=PortfolioSettings)


class Settings(BaseSettings, EgressSettings, GateSettings, ContractSettings):
    """The whole of `[tool.seamkit]`. A service's table is checked later, by its type's own model."""

    model_config = SettingsConfigDict(env_prefix="SEAMKIT_", env_nested_delimiter="__", env_ignore_empty=True)

    #: A table for each service. Its name is the service's key, and names its fixture.
    services: dict[str, dict[str, Any]] = Field(default_factory=dict)
    #: Chooses nothing. `2` is accepted because tables copied from the manual have it.
    edition: int = 2
    #: Chooses nothing. `keep` is accepted for the same reason.
    wide_fixtures: str = "keep"
    #: Whether every test starts on clean leases, or only those that ask for a lease.
    reset: Literal["on_request", "every_test"] = "every_test"
    #: Whether migrated templates are kept on disk between runs.
    template_cache: bool = True
    #: Whether to run the migrations whatever is cached. `pytest --seamkit-rebuild` sets it.
    rebuild_templates: bool = False
    #: Where servers run: in containers, as local processes, or wherever this machine can run them.
    provider: Literal["auto", "compose", "native"] = "auto"
    #: `eager` starts every service and sets the exports before conftest.py is imported.
    start: Literal["lazy", "eager"] = "lazy"
    #: What happens to the tests of a service that cannot start. With `auto` they fail, except that one
    #: which calls `skip_if_unavailable` skips where `CI` is not set.
    on_unavailable: Literal["auto", "skip", "fail"] = "auto"
    #: Whether `INTEGRATION.LEAK_DETECTED` fails the run.
    strict_leaks: bool = False
    #: Whether to remove in the background what dead runs left.
    reap: bool = True
    #: The folder for evidence and run reports. git ignores it by itself.
    artifacts: Path = Path(".seamkit")

    #: `path` takes native servers from `PATH`, and downloads nothing.
    binaries: Literal["pinned", "path"] = "pinned"
    #: A folder of locks that come before the shipped ones.
    native_locks: Path | None = None
    #: The folder for downloads and cached templates. The default is `~/.cache/seamkit`, which follows
    #: `XDG_CACHE_HOME`, and `/var/cache/seamkit` for root on Linux.
    cache_dir: Path | None = None
    #: The folder for the data of live runs and warm stacks. The default is `/tmp/seamkit-<uid>`.
    state_dir: Path | None = None
    #: The URL of a mirror of conda-forge.
    conda_mirror: str | None = None
    #: The URL of a mirror of Maven Central.
    maven_mirror: str | None = None

    #: A folder of compose profiles that come before the shipped ones.
    compose_dir: Path | None = None
    #: The image of the relay that publishes a container's port, for a mirror.
    relay_image: str | None = None
    #: Whether an image may have no digest.
    allow_unpinned_images: bool = False
    #: Where tests reach published ports. The default follows `DOCKER_HOST`.
    docker_address: str | None = None

    @field_validator("edition", "wide_fixtures")
    @classmethod
    def _refuse_removed_behaviour(cls, value: object) -> object:
        if value not in (2, "keep"):
            raise ValueError("there is one set of defaults. Delete the key, and see 0.2.0 in CHANGELOG.md")
        return value

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings

    @property
    def cache(self) -> Path:
        """Where downloads are kept between runs."""
        if self.cache_dir:
            return self.cache_dir
        # Root's servers run as another user, who cannot read root's home.
        if os.geteuid() == 0 and sys.platform == "linux":
            return Path("/var/cache/seamkit")
        if chosen := os.environ.get("XDG_CACHE_HOME"):
            return Path(chosen, "seamkit")
        home = Path(os.path.expanduser("~"))  # noqa: PTH111 - Path raises for a user without a name
        # Docker gives such a user `/` for a home.
        has_home = os.access(home, os.W_OK) or os.access(home / ".cache", os.W_OK)
        return home / ".cache/seamkit" if has_home else self.state / "cache"

    @property
    def state(self) -> Path:
        """Where each live run, and each warm stack, has a folder."""
        # Not under TMPDIR, of which `nix develop` and others give each shell its own.
        common = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
        return self.state_dir or Path(common, f"seamkit-{os.geteuid()}")

    @property
    def skips_on_request(self) -> bool:
        """Whether `skip_if_unavailable` may skip a test. Where it may not, the test fails."""
        if self.on_unavailable == "auto":
            return os.environ.get("CI", "").lower() in ("", "0", "false")
        return self.on_unavailable == "skip"
