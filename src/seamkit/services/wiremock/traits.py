"""How seamkit recognises a partner's HTTP API in a project, and what `seamkit init` proposes for it."""

import keyword
import re
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from seamkit.core.errors import ConfigError
from seamkit.spi.traits import URL_ENDING, Traits

if TYPE_CHECKING:
    from seamkit.spi.draft import Draft

TRAITS = Traits(
    drivers=(
        "requests", "httpx", "aiohttp.ClientSession", "aiohttp.client", "urllib3", "urllib.request",
        "http.client",
    ),
    connects=r"PoolManager|HTTPS?Connection(Pool)?|get|post|put|patch|delete|head|options|request|stream"
    r"|urlopen|urlretrieve",
    interceptors=(
        "responses", "respx", "requests_mock", "httpx_mock", "respx_mock", "aioresponses", "httpretty",
        "pook", "vcr",
    ),
    nix_packages=("wiremock",),
    serves_stubs=True,
    proposer="seamkit.services.wiremock.traits:propose",
)  # fmt: skip


def propose(draft: "Draft") -> list["Draft"]:
    """Propose one service for each folder of stubs. With no such folder, only if the user asked for one."""
    files = draft.files
    mappings = (path for path in files.paths if path.suffix == ".json" and "mappings" in path.parts)
    stubs = (path for path in mappings if '"request"' in files.text(path))
    folders = sorted({Path(*path.parts[: path.parts.index("mappings")]) for path in stubs})
    return [_partner(draft, folder) for folder in folders] or ([draft] if draft.asked_for else [])


def _partner(draft: "Draft", folder: Path) -> "Draft":
    # Every run loads this file, so the contract code is imported only here.
    from seamkit.contracts.partners import Partner

    key = _free_key(folder.name, draft)
    partner = draft.another(key, str(folder))
    try:
        Partner.locate(key, draft.files.root, folder)
        partner.table["contract"] = folder.as_posix()
    except ConfigError:
        partner.table["stubs"] = folder.as_posix()
        draft.note(
            f"To check the stubs of {key}, add {folder}/openapi.yaml and rename `stubs` to `contract`."
        )
    for name, reads in sorted(draft.reads.items()):
        if re.fullmatch(rf"(\w+_)?{key.upper()}(_\w+)?_({URL_ENDING}|ENDPOINT)", name):
            partner.export(name, "{url}", reads[0].where)
    if not partner.exports:
        partner.export(f"{key.upper()}_URL", "{url}", "its usual name")
    draft.taken |= {key, *partner.exports}
    return partner


def _free_key(name: str, draft: "Draft") -> str:
    """Turn a folder's name into a service key that can name a fixture and is not in use."""
    stem = "_".join(re.findall(r"[a-z][a-z0-9]*", name.lower()))[:20].rstrip("_")
    if not stem or keyword.iskeyword(stem) or stem in (*draft.type_names, "request", "relay", "database"):
        stem = draft.key
    candidates = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
    return next(key for key in candidates if key not in draft.taken)
