"""`seamkit pin`: pins a project's images to digests, checks those pins, and refreshes the native locks.

An image that cannot be pinned is reported and left as it is. Registries are asked through the Docker
client, because it holds the user's logins.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from seamkit.adoption import stack_file
from seamkit.adoption.user_files import COMPOSE_FILE_NAMES, ComposeFile, Image, PyprojectFile
from seamkit.config.project import Project
from seamkit.core.errors import SeamkitError
from seamkit.core.findings import Finding
from seamkit.egress.endpoints import built_in_traits
from seamkit.providers.docker import STACK_FILE, DockerTimeout, EngineError, docker_bytes
from seamkit.providers.native import toolchains
from seamkit.runtime.catalog import load_services

ImageFile = ComposeFile | PyprojectFile
_LOCKS_FOLDER = "native-locks"
_TIMEOUT = 60
_ARCHITECTURES = ("amd64", "arm64")


def files_with_images(project: Project) -> list[ImageFile]:
    """Open the root's compose files, those of `compose_dir` and of the services, and pyproject.toml."""
    root, settings = project.root, project.settings
    names = [
        *COMPOSE_FILE_NAMES,
        *(name.replace(".", ".override.") for name in COMPOSE_FILE_NAMES),
        STACK_FILE,
    ]
    paths = [root / name for name in names if (root / name).is_file()]
    if settings.compose_dir:
        paths.append(root / settings.compose_dir)
    for named in (table.get("file", []) for table in settings.services.values()):
        paths += [root / str(name) for name in (named if isinstance(named, list) else [named])]
    files: list[ImageFile] = [*compose_files(Path(os.path.relpath(path)) for path in paths)]
    if (root / "pyproject.toml").is_file():
        pyproject = PyprojectFile(Path(os.path.relpath(root / "pyproject.toml")))
        files += [pyproject] if pyproject.images() else []
    return files


def compose_files(paths: Iterable[Path]) -> list[ComposeFile]:
    """Open those files, the compose files in those folders, and all that they include or extend."""
    files: dict[Path, ComposeFile] = {}
    pending = list(paths)
    while pending:
        path = pending.pop(0)
        if path.is_dir():
            pending += [child for child in sorted(path.glob("[!.]*.y*ml")) if ComposeFile(child).is_compose]
        elif path.resolve() not in files:
            files[path.resolve()] = file = ComposeFile(path)
            if not file.is_compose:
                raise file.unusable("it has no `services` or `include`, so it is not a compose file")
            pending += file.referenced_files()
    return list(files.values())


def check(files: Sequence[ImageFile]) -> Iterator[Finding]:
    """Find missing digests and healthchecks, and a stack's file that no longer fits, with no network."""
    for file in files:
        if isinstance(file, ComposeFile) and file.path.name == STACK_FILE:
            yield from stack_file.misfits(file)
        yield from (_unpinned(image) for image in file.images() if not image.is_pinned)
        if isinstance(file, ComposeFile):
            for service, line in file.without_healthcheck():
                message = (
                    f"{service} has no healthcheck. Add one, or `x-one-shot: true` if it runs and exits."
                )
                yield Finding(str(file.path), line, "ERR_HEALTHCHECK_MISSING", message)


def describe(finding: Finding) -> str:
    """Return the line that `seamkit pin` prints for a finding."""
    return f"{finding.place}: {finding.code}: {finding.message}"


def _unpinned(image: Image) -> Finding:
    remedy = (
        "Run `seamkit pin`." if image.tag else "Write it as name:tag or ${VARIABLE:-name:tag}, then pin it."
    )
    return Finding(image.where, 0, "ERR_IMAGE_UNPINNED", f"{image.reference} has no digest. {remedy}")


def pin(files: Sequence[ImageFile], *, keep_pinned: bool) -> tuple[dict[Image, str], list[str]]:
    """Pin the files' images. Return the new reference of each that changed, and a text for each problem."""
    # A stack's file follows the configuration, so it is written anew once that is pinned.
    stacks = [file.path for file in files if file.path.name == STACK_FILE]
    files = [file for file in files if file.path not in stacks]
    images = [image for file in files for image in file.images() if not (keep_pinned and image.is_pinned)]
    digests, problems = _digests_of(sorted({image.tag for image in images if image.tag}))
    changed = {}
    for image in images:
        if not (image.tag or image.is_pinned):
            problems.append(describe(_unpinned(image)))
        elif image.tag in digests and image.reference != f"{image.tag}@{digests[image.tag]}":
            changed[image] = f"{image.tag}@{digests[image.tag]}"
    for file in files:
        file.pin(changed)
    for path in stacks:
        stack_file.renew(Project.find(path.parent))
    return changed, problems


def _digests_of(tags: list[str]) -> tuple[dict[str, str], list[str]]:
    """Ask the registries in parallel. Return the digests by tag, and the error of each tag that has none."""
    if tags:
        _require_buildx()
    digests, errors = {}, []
    with ThreadPoolExecutor(4, "seamkit-pin") as pool:
        for tag, answer in [(tag, pool.submit(_index_digest, tag)) for tag in tags]:
            try:
                digests[tag] = answer.result()
            except SeamkitError as error:
                errors.append(str(error))
    return digests, errors


def _require_buildx() -> None:
    """Raise unless `docker buildx` runs."""
    try:
        docker_bytes("buildx", "version", timeout=_TIMEOUT)
    except (OSError, EngineError):
        raise SeamkitError(
            "INTEGRATION.PIN.NO_CLIENT",
            "`docker buildx`, which asks the registries, does not run here",
            remedy="Install the Docker client and its buildx plugin; no engine is needed. "
            "`--only native` leaves images alone.",
        ) from None


def _index_digest(tag: str) -> str:
    """Return the digest of the tag's index. That of a single image would run on one architecture only."""
    manifest = _manifest(tag)
    platforms = [entry.get("platform", {}) for entry in json.loads(manifest).get("manifests", [])]
    offered = {platform.get("architecture") for platform in platforms if platform.get("os") == "linux"}
    missing = [name for name in _ARCHITECTURES if name not in offered]
    is_excused = tag.startswith(_amd64_only_images()) and ("amd64" in offered or not platforms)
    if missing and not is_excused:
        raise SeamkitError(
            "INTEGRATION.PIN.NOT_MULTI_ARCH",
            f"{tag} has no linux/{missing[0]} image" if platforms else f"{tag} is one image, not an index",
            remedy="Choose a tag built for amd64 and arm64, or write its digest yourself. "
            "A tag that is being rebuilt can lack one for a while.",
        )
    return f"sha256:{hashlib.sha256(manifest).hexdigest()}"


def _amd64_only_images() -> tuple[str, ...]:
    return tuple(f"{name}:" for traits in built_in_traits().values() for name in traits.amd64_only_images)


def _manifest(tag: str) -> bytes:
    """Return the exact bytes of the tag's manifest, of which the digest is the hash."""
    try:
        return docker_bytes("buildx", "imagetools", "inspect", "--raw", "--", tag, timeout=_TIMEOUT)
    except DockerTimeout:
        evidence = f"no answer in {_TIMEOUT} s"
    except EngineError as error:
        evidence = str(error)
    raise SeamkitError(
        "INTEGRATION.PIN.UNRESOLVED",
        f"the registry gave no digest for {tag}",
        evidence,
        "Check the name and the tag. For a private registry, run `docker login` first.",
    )


def refresh_locks(project: Project) -> Iterator[str]:
    """Solve the project's native locks anew, and yield a line for each.

    A project that has no `native_locks` folder is given one.
    """
    needed = {toolchain for service in load_services(project).values() for toolchain in service.toolchains()}
    folder = project.settings.native_locks or project.root / _LOCKS_FOLDER
    settings = project.settings.model_copy(update={"native_locks": folder})
    # The solver's threads can crash an interpreter's shutdown, which a forked child skips.
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        for toolchain in sorted(needed, key=lambda toolchain: toolchain.name):
            path = pool.submit(toolchains.refresh, toolchain, folder, settings).result()
            yield f"{path.name}: {toolchains.find(toolchain, settings)}"
    if needed and not project.settings.native_locks:
        PyprojectFile(project.root / "pyproject.toml").set("native_locks", _LOCKS_FOLDER)
        yield f'Set native_locks = "{_LOCKS_FOLDER}" in pyproject.toml.'
