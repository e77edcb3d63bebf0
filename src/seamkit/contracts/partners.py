"""Finds the configured partners and loads their stubs. A partner has one spec and one folder of stubs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seamkit.config.limits import PastLimit, Unreadable, read_text
from seamkit.config.project import Project
from seamkit.config.validation import invalid
from seamkit.config.yaml_reader import Trail
from seamkit.contracts.findings import ContractFinding, error
from seamkit.contracts.lenient_json import Parser
from seamkit.core.errors import ConfigError

if TYPE_CHECKING:
    from seamkit.spi import Service

#: WireMock's priority for a mapping that gives none. A lower number wins.
DEFAULT_PRIORITY = 5
#: The ways in which WireMock can break a connection.
FAULTS = ("CONNECTION_RESET_BY_PEER", "EMPTY_RESPONSE", "MALFORMED_RESPONSE_CHUNK", "RANDOM_DATA_THEN_CLOSE")
_SPEC_NAMES = [f"{stem}.{end}" for stem in ("openapi", "swagger", "spec") for end in ("yaml", "yml", "json")]
_KEYS = ("contract", "spec", "strip_prefix", "overlay")


@dataclass(frozen=True)
class Partner:
    """Where one partner's files are."""

    key: str
    #: Holds `mappings/` and `__files/`.
    folder: Path
    spec: Path
    strip_prefix: str = ""
    overlay: Path | None = None
    #: False for one with a spec alone, whose stubs the tests add.
    has_stub_files: bool = True

    @classmethod
    def locate(
        cls,
        key: str,
        root: Path,
        contract: str | Path,
        spec: str | Path | None = None,
        strip_prefix: str = "",
        overlay: str | Path | None = None,
    ) -> "Partner":
        """The partner that a service's keys describe. The paths are relative to `root`."""
        folder = root / contract
        if not folder.is_dir():
            raise ConfigError(
                "INTEGRATION.CONTRACTS.STUBS_MISSING",
                f"{key}: {folder} is not a folder",
                remedy="Name the folder that holds mappings/ and __files/.",
            )
        candidates = spec_candidates(root, contract, spec)
        for candidate in candidates:
            if candidate.is_file():
                return cls(key, folder, candidate, strip_prefix, root / overlay if overlay else None)
        raise ConfigError(
            "INTEGRATION.CONTRACTS.SPEC_MISSING",
            f"{key}: there is no spec at {candidates[0]}",
            remedy="Save the partner's OpenAPI spec there, or name its file with `spec` or --spec.",
        )


def spec_candidates(root: Path, contract: str | Path, spec: str | Path | None) -> list[Path]:
    """The paths at which to look for the spec, in order."""
    return [root / spec] if spec else [root / contract / name for name in _SPEC_NAMES]


def find_partners(project: Project, types: "Mapping[str, type[Service[Any]]] | None" = None) -> list[Partner]:
    """List the configured services that serve stubs and have a spec.

    `types` is the result of `known_types`. Without it, only built-in types count.
    """
    partners = []
    for key, table in project.settings.services.items():
        kind = str(table.get("type") or key)
        serves_stubs = types[kind].traits.serves_stubs if types and kind in types else ":" not in kind
        if serves_stubs and (table.get("contract") or table.get("spec")):
            partners.append(_partner(project.root, key, table))
    return partners


def _partner(root: Path, key: str, table: dict[str, Any]) -> Partner:
    keys = {name: table[name] for name in _KEYS if name in table}
    for name, value in keys.items():
        if not isinstance(value, str):
            raise invalid(f"tool.seamkit.services.{key}.{name} cannot be {value!r}: it must be a string.")
    partner = Partner.locate(key, root, **{"contract": "."} | keys)
    return replace(partner, has_stub_files=bool(keys.get("contract")))


@dataclass(frozen=True)
class Stub:
    """One WireMock mapping, and the file and line that it came from."""

    #: Its file's path under `mappings/`, with forward slashes.
    file: str
    index: int
    line: int
    #: As written. Empty when `problem` says why it could not be read.
    mapping: dict[str, Any]
    problem: ContractFinding | None = None
    lines: Mapping[Trail, int] = field(default_factory=dict, repr=False, compare=False)

    def line_of(self, finding: ContractFinding) -> int:
        """The line of the part of the mapping that the finding is about."""
        trails = (finding.at[:length] for length in range(len(finding.at), 0, -1))
        return next((self.lines[trail] for trail in trails if trail in self.lines), self.line)


def load_stubs(folder: Path) -> list[Stub]:
    """Every mapping under `folder/mappings`, by file and position. Bad files give stubs with a `problem`."""
    root = folder / "mappings"
    try:
        paths = sorted(_mapping_files(root, frozenset())) if root.is_dir() else []
    except OSError as problem:
        cause = f"cannot list {problem.filename}: {problem.strerror}"
        raise ConfigError("INTEGRATION.CONTRACTS.STUBS_MISSING", cause) from None
    return [stub for path in paths for stub in _load_file(path, path.relative_to(root).as_posix())]


def _mapping_files(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    # WireMock follows links to folders, which `rglob` does not.
    if (real := folder.resolve()) in above:
        return
    for path in folder.iterdir():
        if path.is_dir():
            yield from _mapping_files(path, above | {real})
        elif path.name.lower().endswith(".json") and path.is_file():
            yield path


def _load_file(path: Path, file: str) -> list[Stub]:
    if not file.endswith(".json"):
        reason = "WireMock loads only files that end in lower-case .json; rename this one"
        return [Stub(file, 0, 1, {}, error("ERR_CONTRACT_NEVER_MATCHES", reason))]
    try:
        parser = Parser(read_text(path), recover_in="mappings")
        document = parser.parse()
    except Unreadable as problem:
        return [_stub(file, 0, problem, {})]
    if not isinstance(document, dict) or document.get("mappings") is None:
        return [_stub(file, 0, document, parser.lines)]
    if not isinstance(document["mappings"], list):
        return [_stub(file, 0, Unreadable("mappings must be a list", parser.lines[("mappings",)]), {})]
    lines: dict[str | int, dict[Trail, int]] = {}
    for trail, line in parser.lines.items():
        if len(trail) > 1 and trail[0] == "mappings":
            lines.setdefault(trail[1], {})[trail[2:]] = line
    return [
        _stub(file, index, mapping, lines.get(index, {}))
        for index, mapping in enumerate(document["mappings"])
    ]


def _stub(file: str, index: int, value: object, lines: Mapping[Trail, int]) -> Stub:
    if isinstance(value, dict):
        return Stub(file, index, lines[()], value, lines=lines)
    if not isinstance(value, Unreadable):
        value = Unreadable('expected one mapping, or {"mappings": [...]}', lines[()])
    code = "ERR_CONTRACT_PAST_LIMIT" if isinstance(value, PastLimit) else "ERR_CONTRACT_BROKEN_MAPPING"
    return Stub(file, index, value.line or 1, {}, error(code, f"cannot read the mapping: {value}"))
