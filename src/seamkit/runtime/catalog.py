"""Turns `[tool.seamkit.services]` into `Service` objects, and chooses the provider for each.

A configuration that cannot work is refused here, before anything starts.
"""

import keyword
import pkgutil
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from seamkit import services as built_in
from seamkit.config.project import Project
from seamkit.config.validation import invalid, suggest, validate
from seamkit.core.errors import ConfigError, describe, install_remedy
from seamkit.core.schedule import layers
from seamkit.providers.docker import compose_problem, engine_answers, seems_out_of_reach
from seamkit.spi import Service
from seamkit.spi.exports import check_exports

_RESERVED = ("request", "correlation_id", "clean_slate", "pytestconfig", "relay")


Provider = Literal["compose", "native"]


def built_in_types() -> list[str]:
    """The names of seamkit's own service types."""
    return [module.name for module in pkgutil.iter_modules(built_in.__path__)]


def known_types(project: Project | None = None) -> dict[str, type[Service[Any]]]:
    """The classes of all built-in types and of the project's own. This is too slow for a test run."""
    tables = project.settings.services if project else {}
    kinds = {kind: kind for kind in built_in_types()} | {
        str(table.get("type", key)): key for key, table in tables.items()
    }
    root = project.root if project else Path.cwd()
    return {kind: service_class(kind, f"tool.seamkit.services.{key}", root) for kind, key in kinds.items()}


def load_services(project: Project) -> dict[str, Service[Any]]:
    """The project's services by key. Refuses cycles, and two claims to one export or port."""
    services = {key: load_service(key, table, project) for key, table in project.settings.services.items()}
    layers(dependency_graph(services), services)
    holders: dict[str, str] = {}
    for key, service in services.items():
        claims = [f"export {name}" for name in service.config.export]
        if service.config.local_port:
            claims.append(f"have local_port {service.config.local_port}")
        for claim in claims:
            if holders.setdefault(claim, key) != key:
                raise invalid(f"the services {holders[claim]} and {key} both {claim}")
    return services


def dependency_graph(services: dict[str, Service[Any]]) -> dict[str, Sequence[str]]:
    return {key: service.config.depends_on for key, service in services.items()}


def load_service(key: str, table: dict[str, Any], project: Project) -> Service[Any]:
    """Validate one table of `[tool.seamkit.services]`, and make its service."""
    where = f"tool.seamkit.services.{key}"
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", key) or len(key) > 24:
        raise invalid(
            f"{where}: {key!r} cannot be a service's key",
            "It names a fixture: use up to 24 lower-case letters, digits and single underscores.",
        )
    if key in _RESERVED or keyword.iskeyword(key):
        raise invalid(f"{where}: the name {key!r} is reserved", "Choose another key.")
    kind = table.get("type", key)
    service_type = service_class(kind, where, project.root)
    config = validate(service_type.config_class, {**table, "type": kind}, where)
    service = service_type(key, config, project)
    _check_server_keys(service, where)
    check_exports(config.export, ("url", "host", "port", *service.export_fields), where)
    return service


def require_drivers(service: Service[Any]) -> None:
    """Import the service's drivers, or say which extra brings them."""
    for module, extra in service.requires.items():
        try:
            import_module(module)
        except ImportError as error:
            state = f"cannot be imported ({error})" if find_spec(module) else "is not installed"
            raise ConfigError(
                "INTEGRATION.MISSING_EXTRA",
                f"{service.key} needs the module {module}, which {state}",
                remedy=install_remedy(extra),
            ) from None


def import_drivers(service: Service[Any]) -> None:
    """Import the drivers before threads start: two that import one package can get it half made."""
    # Starting the server meets the same error, and reports it.
    with suppress(Exception):
        require_drivers(service)


def import_lease(service: Service[Any]) -> None:
    """Import a built-in type's slow lease module early, while its server starts."""
    if (package := type(service).__module__).startswith("seamkit.services."):
        with suppress(Exception):  # Making the lease meets the same error, and reports it.
            import_module(f"{package}.lease")


def _check_server_keys(service: Service[Any], where: str) -> None:
    written = service.config.model_fields_set
    for_dedicated = sorted(written & set(service.dedicated_keys))
    if for_dedicated and not service.dedicated:
        cause = f"{where}.{for_dedicated[0]} is for a server of the worker's own"
        raise invalid(cause, 'Add server = "dedicated".')
    for_servers = sorted(written & {"server", "local_port", "faults"})
    if for_servers and not service.has_server:
        raise invalid(f"{where}.{for_servers[0]} is for a type that has a server")


def service_class(kind: object, where: str, root: Path) -> type[Service[Any]]:
    """The class of a built-in type's name, or of `pkg.module:Class`. `where` names the table, for errors."""
    if isinstance(kind, str) and ":" in kind:
        return _third_party_class(kind, where, root)
    if not (isinstance(kind, str) and kind.isidentifier() and kind in built_in_types()):
        raise invalid(
            f"{where}.type cannot be {kind!r}. {suggest(kind, built_in_types())}",
            "`type` defaults to the table's key. A type of your own is written 'pkg.module:Class'.",
        )
    found: type[Service[Any]] = import_module(f"{built_in.__name__}.{kind}").SERVICE
    return found


def _third_party_class(kind: str, where: str, root: Path) -> type[Service[Any]]:
    sys.path.append(str(root))
    try:
        found = pkgutil.resolve_name(kind)
    except Exception as error:
        raise invalid(f"{where}.type: cannot import {kind}: {describe(error)}") from None
    finally:
        sys.path.remove(str(root))
    if not (isinstance(found, type) and issubclass(found, Service)):
        raise invalid(f"{where}.type: {kind} is not a subclass of seamkit.Service")
    if missing := sorted(found.__abstractmethods__) + ([] if hasattr(found, "code") else ["code"]):
        raise invalid(f"{where}.type: {kind} does not define {', '.join(missing)}")
    return found


def choose_provider(service: Service[Any]) -> Provider:
    """The provider of a new server: the `provider` setting, unless the type allows only one."""
    if not service.runs_natively:
        return "compose"
    provider = service.project.settings.provider
    if service.compose_profile() is None:
        return "native"
    if provider == "auto":
        is_usable = engine_answers() and not (
            seems_out_of_reach(service.project.settings) or compose_problem()
        )
        return "compose" if is_usable else "native"
    return provider


def pin_of(service: Service[Any], provider: Provider) -> str:
    """A description of the version, and the digest or lock, that `provider` would run."""
    profile = service.compose_profile()
    if provider == "native" or profile is None:
        from seamkit.providers.native.server import native_pin

        return native_pin(service)
    if profile.file:
        return f"{profile.name} in {profile.file.name}"
    from seamkit.providers.compose.files import image_of

    return image_of(service, profile)
