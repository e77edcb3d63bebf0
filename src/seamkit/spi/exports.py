"""Checks and fills the values of an `export` table: `"{url}"`, `"{host}:{port}"`, `"{topics[orders]}"`."""

import re
from collections.abc import Collection, Mapping
from string import Formatter
from urllib.parse import quote

from seamkit.config.validation import invalid, suggest

# A URL that is still open where the text ends. White space, a quote or a semicolon would have ended it.
_OPEN_URL = re.compile(r"""://(?P<authority>[^\s"';/?#]*)(?P<rest>[/?#][^\s"';]*)?\Z""")
_BEFORE_AN_AT_SIGN = re.compile(r"""[^\s"';/?#,]*@""")
# In a path these are one segment. Any other field there, such as a folder or a prefix, keeps its slashes.
_NAMES = ("database", "vhost", "namespace", "user", "password")


def render_exports(export: Mapping[str, str], lease: object) -> dict[str, str]:
    """Each variable of `export`, with the lease's fields filled in."""
    rendered = {}
    for name, template in export.items():
        try:
            rendered[name] = fill(template, lease)
        except (LookupError, AttributeError, ValueError, TypeError) as error:
            raise invalid(f"export.{name} = {template!r} cannot be filled in: {error!r}") from None
    return rendered


def fill(template: str, lease: object) -> str:
    """Put in the lease's fields. One that stands inside a URL is escaped as its place there requires."""
    formatter = Formatter()
    fields = {name: getattr(lease, name) for name in _fields(template)}
    parts = list(formatter.parse(template))
    # `shape` is the text so far with a letter for each value, so that no password is taken for a URL.
    text = shape = ""
    for number, (literal, field, spec, conversion) in enumerate(parts):
        text, shape = text + literal, shape + literal
        if field is None:
            continue
        value = formatter.get_field(field, (), fields)[0]
        value = format(formatter.convert_field(value, conversion), spec or "")
        if url := _OPEN_URL.search(shape):
            following = "".join(part[0] for part in parts[number + 1 :])
            value = _escape(field, value, url, following)
        text += value
        shape += value if not url and field.endswith("url") else "x"
    return text


def _escape(field: str, value: str, url: re.Match[str], following: str) -> str:
    if rest := url["rest"]:
        is_path = "?" not in rest and "#" not in rest
        return quote(value, safe="/" if is_path and field not in _NAMES else "")
    if _BEFORE_AN_AT_SIGN.match(following):
        return quote(value, safe="")
    if field != "host":  # A port, a list of hosts and ports, or the path of `file://{folder}`.
        return quote(value, safe="/:,[]")
    if ":" in value:
        return value if url["authority"].endswith("[") else f"[{value}]"
    return quote(value, safe="")  # It may be the folder of a socket file.


def check_exports(export: Mapping[str, str], fields: Collection[str], where: str) -> None:
    """Refuse a template that names no field of the lease, before any server is started."""
    for name, template in export.items():
        if not re.fullmatch(r"[^=\0\s]+", name):
            raise invalid(f"{where}.export: {name!r} cannot be the name of a variable")
        try:
            used = _fields(template)
        except ValueError as error:
            raise invalid(f"{where}.export.{name}: {error}", "Write a literal brace twice.") from None
        if not used.issubset(fields):
            unknown = min(used.difference(fields))
            raise invalid(
                f"{where}.export.{name} uses {{{unknown}}}, which is no field. {suggest(unknown, fields)}"
            )


def _fields(template: str) -> set[str]:
    return {re.split(r"[.\[]", name)[0] for _, name, _, _ in Formatter().parse(template) if name is not None}
