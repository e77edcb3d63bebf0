"""Reads the profiles in `compose/`, and chooses each one's image."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from seamkit.config.limits import Unreadable
from seamkit.config.settings import Settings
from seamkit.config.validation import invalid
from seamkit.config.yaml_reader import read_values
from seamkit.core.errors import ConfigError
from seamkit.spi import ComposeProfile, Service
from seamkit.spi.server import variable_name

_VARIABLE = re.compile(r"\$\$|\$\{(SEAMKIT_\w+)(?::?-([^}]*))?\}")
_WITH_DEFAULT = re.compile(r"\$\{SEAMKIT_\w+:?-(.+)\}")
_PINNED = re.compile(r"@sha256:[0-9a-f]{64}$")


def shipped_folder() -> Path:
    """The folder of seamkit's profiles: in the package for a wheel, and at the top of a checkout."""
    package = Path(__file__).parents[2]
    return package / "compose" if (package / "compose").is_dir() else package.parents[1] / "compose"


def read_profile(name: str, settings: Settings) -> dict[str, Any]:
    """Parse `<name>.yaml` from the project's `compose_dir`, or else from the shipped folder."""
    own = settings.compose_dir and settings.compose_dir / f"{name}.yaml"
    path = own if own and own.is_file() else shipped_folder() / f"{name}.yaml"
    try:
        document: dict[str, Any] = read_values(path.read_bytes(), fast=True)
        document["services"][name]["image"]
    except Unreadable as error:
        raise invalid(f"cannot read {path}: {error}") from None
    except (KeyError, TypeError):
        raise invalid(f"{path} must define the service {name!r}, with an image") from None
    return document


def fill_in(value: Any, variables: Mapping[str, str]) -> Any:
    """Replace `${SEAMKIT_X:-default}` throughout. Other variables are left for compose."""

    def substitute(match: re.Match[str]) -> str:
        name, default = match.groups()
        if not name:
            return "$$"
        given = variables.get(name) or os.environ.get(name)
        return given.replace("$", "$$") if given else default or ""

    return _substituted(value, substitute)


def rewrite_variables(value: Any, texts: Mapping[str, str]) -> Any:
    """Replace these `SEAMKIT_*` variables by texts that compose will read. The others stay."""
    return _substituted(value, lambda match: texts.get(match[1], match[0]))


def _substituted(value: Any, substitute: Callable[[re.Match[str]], str]) -> Any:
    if isinstance(value, dict):
        return {key: _substituted(item, substitute) for key, item in value.items()}
    if isinstance(value, list):
        return [_substituted(item, substitute) for item in value]
    return _VARIABLE.sub(substitute, value) if isinstance(value, str) else value


def without_variables(image: str) -> str:
    """The innermost default of an image that is written as `${SEAMKIT_X:-image}`."""
    found = _WITH_DEFAULT.fullmatch(image)
    return without_variables(found[1]) if found else image


def as_text(value: Any) -> Any:
    """Escape each `$`, so that compose reads no variable. `${SEAMKIT_X}` is left for `fill_in`."""
    if isinstance(value, Mapping):
        return {key: as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_text(item) for item in value]
    return re.sub(r"\$(?!\{SEAMKIT_\w+(:?-[^}]*)?\})", "$$", value) if isinstance(value, str) else value


def default_of(variable: str, document: Mapping[str, Any]) -> str | None:
    """The default that this document gives `variable`."""
    defaults = (match[2] for match in _VARIABLE.finditer(repr(document)) if match[1] == variable)
    return next(defaults, None)


def image_of(service: Service[Any], profile: ComposeProfile) -> str:
    """The image that the service runs."""
    chosen = filter(None, map(os.environ.get, _image_variables(service, profile)))
    image: str = next(chosen, None) or fill_in(_configured_image(service, profile), {})
    return image


def image_expression(service: Service[Any], profile: ComposeProfile) -> str:
    """The text by which plain compose chooses the image that `image_of` does."""
    text = _configured_image(service, profile)
    for variable in reversed(_image_variables(service, profile)):
        text = f"${{{variable}:-{text}}}"
    return text


def _image_variables(service: Service[Any], profile: ComposeProfile) -> list[str]:
    """The variables that replace the service's image. The first that is set wins.

    They are `SEAMKIT_<KEY>_IMAGE` and, unless there is an `image` key, `SEAMKIT_<PROFILE>_IMAGE`. For a
    version such as `17-debian`, `SEAMKIT_<PROFILE>_DEBIAN_IMAGE` comes before the profile's variable.
    """
    of_key, of_profile = variable_name(service.key, "IMAGE"), variable_name(profile.name, "IMAGE")
    if service.config.image:
        return [of_key]
    variables = [] if of_key == of_profile else [of_key]
    if variant := (profile.version or "").partition("-")[2].upper():
        variables.append(variable_name(profile.name, f"{variant}_IMAGE"))
    return [*variables, of_profile]


def _configured_image(service: Service[Any], profile: ComposeProfile) -> str:
    """The `image` key, or else the profile's pin for the version."""
    if own := service.config.image or profile.overrides.get("image"):
        return str(own)
    document = read_profile(profile.name, service.project.settings)
    default = without_variables(document["services"][profile.name]["image"])
    versions = {str(version): str(image) for version, image in document.get("x-versions", {}).items()}
    if profile.version in versions:
        return versions[profile.version]
    if profile.version is None or re.search(rf":v?{re.escape(profile.version)}\b", default):
        return default
    raise invalid(
        f"{service.key}: no image is pinned for version {profile.version!r}",
        "Give the service an `image` with a digest.",
    )


def relay_definition(settings: Settings) -> dict[str, Any]:
    """The compose service that every relay starts from."""
    overrides = {"SEAMKIT_RELAY_IMAGE": settings.relay_image or ""}
    relay: dict[str, Any] = fill_in(read_profile("relay", settings)["services"]["relay"], overrides)
    return relay


def require_pinned(image: str, settings: Settings) -> None:
    """Refuse an image with no digest, unless the settings allow it."""
    if not _PINNED.search(image) and not settings.allow_unpinned_images:
        raise ConfigError(
            "INTEGRATION.IMAGE_NOT_PINNED",
            f"the image {image} has no digest, so it can change under you",
            remedy="Add its digest, as `seamkit pin` does, or set allow_unpinned_images = true.",
        )
