"""`seamkit contracts check`, `diff` and `scaffold`."""

import os
from contextlib import ExitStack, closing
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from seamkit.core.errors import ConfigError

if TYPE_CHECKING:
    from seamkit.config.project import Project
    from seamkit.contracts.check import OlderSpec
    from seamkit.contracts.partners import Partner
    from seamkit.contracts.report import PartnerResult


class Format(StrEnum):
    """How findings are printed."""

    TEXT = "text"
    JSON = "json"
    JUNIT = "junit"
    GITHUB = "github"


Spec = Annotated[Path | None, typer.Option(metavar="FILE", help="A spec, in place of the partners.")]
Stubs = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The folder that holds mappings/ and __files/.")
]
Prefix = Annotated[str, typer.Option(help="A prefix that the stubs carry and the spec lacks.")]
Overlay = Annotated[
    Path | None, typer.Option(metavar="FILE", help="An OpenAPI Overlay that corrects the spec.")
]
Key = Annotated[
    str | None, typer.Option("--partner", metavar="KEY", help="The service, where there are several.")
]
Style = Annotated[Format, typer.Option("--format", help="How to print the findings.")]
Junit = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML here.")]
Accept = Annotated[
    bool, typer.Option("--update-baseline", help="Accept today's findings, so that only new ones block.")
]


def register(app: typer.Typer) -> None:
    """Add the commands."""
    contracts = typer.Typer(help="Check stubs against partners' OpenAPI specs.", no_args_is_help=True)
    for command in (check, diff, scaffold):
        contracts.command()(command)
    app.add_typer(contracts, name="contracts")


def check(
    spec: Spec = None,
    stubs: Stubs = None,
    strip_prefix: Prefix = "",
    overlay: Overlay = None,
    key: Key = None,
    live: Annotated[
        bool, typer.Option("--live", help="Also replay each stub against real WireMock.")
    ] = False,
    changed: Annotated[
        str | None,
        typer.Option(
            metavar="REF", help="Only partners that differ from this git revision, and what changed."
        ),
    ] = None,
    require_portfolio: Annotated[
        bool, typer.Option("--require-portfolio", help="Make a missing error stub an error.")
    ] = False,
    details: Annotated[
        bool,
        typer.Option("--details", "--verbose", "-v", help="List the missing error stubs of each operation."),
    ] = False,
    update_baseline: Accept = False,
    style: Style = Format.TEXT,
    junit: Junit = None,
) -> None:
    """Report every stub that disagrees with its partner's spec."""
    from seamkit.config.project import Project
    from seamkit.contracts.check import check_partner, error_stub_settings
    from seamkit.contracts.revisions import Revision, has_changed, older_spec
    from seamkit.gates.drift import recorded_uses, with_baseline
    from seamkit.gates.runs import Sent

    given = bool(spec or stubs or strip_prefix or overlay)
    project = Project.find(required=not given)
    if given:
        partners = [_partner_from_options(spec, stubs, strip_prefix, overlay)]
    else:
        partners = _configured_partners(project, key)
    results = []
    for partner in partners:
        older = None
        if changed is not None:
            base = Revision.where_head_left(partner.folder if given else project.root, changed)
            older = older_spec(partner, base, None if given else project.root)
            if not (older or has_changed(partner, base)):
                continue
        settings = error_stub_settings(project, partner)
        if require_portfolio:
            settings = settings.model_copy(update={"required": True})
        sent = Sent.load(project) if older else Sent()
        recorded = recorded_uses(project, partner, sent)
        results.append(check_partner(partner, settings, older, recorded, has_whole_run=sent.has_whole_run))
    if live:
        results = [
            check_live(project, result.partner, result) if result.partner.has_stub_files else result
            for result in results
        ]
    results = with_baseline(project, results, update=update_baseline, compared=changed is not None, live=live)
    _report_and_exit(results, style, junit, details=details)


def diff(
    old: Annotated[str, typer.Argument(help="The older spec: a file, or REVISION:FILE for one in git.")],
    new: Annotated[Path, typer.Argument(help="The newer spec.")],
    stubs: Stubs = None,
    strip_prefix: Prefix = "",
    overlay: Overlay = None,
    key: Key = None,
    update_baseline: Accept = False,
    style: Style = Format.TEXT,
    junit: Junit = None,
) -> None:
    """Report what changed between two specs, where the stubs or the tests' requests depend on it."""
    from seamkit.config.project import Project
    from seamkit.contracts.check import diff_partner
    from seamkit.gates.drift import recorded_uses, with_baseline
    from seamkit.gates.runs import Sent

    project, older = Project.find(required=stubs is None), _older_spec(old)
    if stubs or strip_prefix:
        partner = _partner_from_options(new, stubs, strip_prefix, overlay)
    else:
        partner = _only(_partners_for_specs(_configured_partners(project, key), [older.spec, new]))
        partner = replace(partner, spec=new.absolute(), overlay=overlay or partner.overlay)
    if partner.overlay and older.files.exists(partner.overlay):
        older = replace(older, overlay=partner.overlay)
    sent = Sent.load(project)
    recorded = recorded_uses(project, partner, sent)
    result = diff_partner(partner, older, recorded, has_whole_run=sent.has_whole_run)
    results = with_baseline(project, [result], update=update_baseline, checked=False, compared=True)
    _report_and_exit(results, style, junit)


def scaffold(
    operations: Annotated[
        list[str] | None,
        typer.Argument(
            help="operationIds, paths, or such as 'GET /pets/{id}'. Default: only missing error stubs."
        ),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every operation of the spec.")] = False,
    errors: Annotated[bool, typer.Option(help="Write the missing error stubs too.")] = True,
    spec: Spec = None,
    stubs: Stubs = None,
    strip_prefix: Prefix = "",
    overlay: Overlay = None,
    key: Key = None,
) -> None:
    """Write valid stubs from the spec, and the missing error stubs. No file is overwritten."""
    from seamkit.config.project import Project
    from seamkit.contracts.check import load_contract
    from seamkit.core.terminal import printable

    given = bool(spec or stubs or strip_prefix or overlay)
    project = Project.find(required=not given)
    if given:
        partners = [_partner_from_options(spec, stubs, strip_prefix, overlay, may_be_empty=True)]
    elif not (
        partners := [partner for partner in _configured_partners(project, key) if partner.has_stub_files]
    ):
        raise _usage_error("stubs need a folder", 'Add contract = "contracts/<partner>" to the service.')
    steps = []
    for partner in [_only(partners)] if operations or everything else partners:
        contract = load_contract(partner)
        from seamkit.contracts.scaffold import Scaffold

        writer = Scaffold(partner, contract, project.settings.error_portfolio)
        chosen = contract.operations if everything else writer.select(operations or ())
        for step in writer.write(chosen, errors=errors):
            where = f"wrote {os.path.relpath(step.path)}: " if step.path else ""
            typer.echo(printable(where + step.message), err=step.failed)
            steps.append(step)
    typer.echo(f"{sum(bool(step.path) for step in steps)} file(s) written")
    raise typer.Exit(1 if any(step.failed for step in steps) else 0)


def check_live(project: "Project", partner: "Partner", static: "PartnerResult") -> "PartnerResult":
    """Replay the partner's stubs on a WireMock of the project's provider. Add the findings to `static`."""
    from hypothesis.configuration import set_hypothesis_home_dir

    from seamkit.contracts.replay import replay
    from seamkit.runtime.catalog import known_types, load_service
    from seamkit.runtime.run import Run
    from seamkit.spi import LeaseRequest

    stub_types = [kind for kind, service in known_types(project).items() if service.traits.serves_stubs]
    services, key = project.settings.services, partner.key
    if key not in services or (kind := services[key].get("type", key)) not in stub_types:
        key = kind = stub_types[0]
        project = replace(project, settings=project.settings.model_copy(update={"services": {key: {}}}))
    with Run(project) as run, TemporaryDirectory(dir=run.workspace.folder) as scratch, ExitStack() as undo:
        # Else Hypothesis leaves its caches in the current folder.
        set_hypothesis_home_dir(scratch)
        undo.callback(set_hypothesis_home_dir, None)
        # A lease with the body files and no stubs: the replay loads each, so that one refusal stops no other.
        Path(scratch, "mappings").mkdir()
        Path(scratch, "__files").symlink_to(partner.folder.absolute() / "__files")
        service = load_service(key, {"type": kind, "stubs": scratch}, project)
        with closing(service.lease(LeaseRequest(run.server(key), run.owner))) as lease:
            return replay(lease.url, static)


def _report_and_exit(
    results: "list[PartnerResult]", style: Format, junit: Path | None, *, details: bool = False
) -> None:
    from seamkit.contracts import report

    typer.echo(report.render(results, style, details=details))
    if junit:
        try:
            junit.parent.mkdir(parents=True, exist_ok=True)
            junit.write_text(f"{report.as_junit(results)}\n")
        except OSError as problem:
            raise _usage_error(f"cannot write {junit}: {problem.strerror}") from None
    raise typer.Exit(1 if any(result.failed for result in results) else 0)


def _older_spec(name: str) -> "OlderSpec":
    from seamkit.contracts.check import OlderSpec
    from seamkit.contracts.revisions import Revision

    ref, colon, path = name.partition(":")
    if not colon or Path(name).exists():
        return OlderSpec(Path(name))
    return OlderSpec(Path(path), files=Revision(Path.cwd(), ref))


def _partner_from_options(
    spec: Path | None,
    stubs: Path | None,
    strip_prefix: str,
    overlay: Path | None,
    *,
    may_be_empty: bool = False,
) -> "Partner":
    from seamkit.contracts.partners import Partner

    if spec is None or stubs is None:
        raise _usage_error(
            "--spec and --stubs go together, and --strip-prefix and --overlay go with them",
            "Give both, or neither to use the configured partners.",
        )
    if not (may_be_empty or (stubs / "mappings").is_dir()):
        raise ConfigError(
            "INTEGRATION.CONTRACTS.STUBS_MISSING",
            f"{stubs} has no mappings folder",
            remedy="Name the folder that holds mappings/ and __files/.",
        )
    return Partner.locate(stubs.resolve().name, Path.cwd(), stubs, spec, strip_prefix, overlay)


def _configured_partners(project: "Project", key: str | None) -> list["Partner"]:
    from seamkit.gates.drift import partners_of

    if not (partners := partners_of(project)):
        raise ConfigError(
            "INTEGRATION.CONTRACTS.NO_PARTNERS",
            "no service has a `contract` or a `spec`, so there is nothing to check",
            remedy='Add contract = "contracts/<partner>" to a WireMock service, or give --spec and --stubs.',
        )
    if not (chosen := [partner for partner in partners if key in (None, partner.key)]):
        raise _usage_error(
            f"there is no partner {key!r}", f"Give one of {', '.join(partner.key for partner in partners)}."
        )
    return chosen


def _partners_for_specs(partners: list["Partner"], specs: list[Path]) -> list["Partner"]:
    """The partners whose spec is one of these files, else those whose spec lies beside one, else all."""
    paths = [spec.resolve() for spec in specs]
    exact = [partner for partner in partners if partner.spec.resolve() in paths]
    beside = [
        partner for partner in partners if partner.spec.resolve().parent in (path.parent for path in paths)
    ]
    return exact or beside or partners


def _only(partners: list["Partner"]) -> "Partner":
    if len(partners) > 1:
        keys = ", ".join(partner.key for partner in partners)
        raise _usage_error("several partners could be meant", f"Give --partner with one of {keys}.")
    return partners[0]


def _usage_error(cause: str, remedy: str = "") -> ConfigError:
    return ConfigError("INTEGRATION.CONTRACTS.USAGE", cause, remedy=remedy)
