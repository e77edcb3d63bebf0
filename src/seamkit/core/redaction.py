"""Keeps secrets out of messages, logs and reports.

A secret is known in one of two ways. A registered one, such as a server's password, is masked for as long as
the process lives. A recognised one stood beside a credential's name in a text that `redact` was given, and
a `Masker` then masks it in the rest of that test's report.
"""

import json
import re
from base64 import b64decode
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from urllib.parse import quote, unquote_plus

from seamkit.core.credentials import Span, credentials_in
from seamkit.core.terminal import defuse

MASK = "***"
# Shorter secrets are often ordinary words ("postgres"): masking them everywhere would garble messages.
_SHORTEST = 10
_SHORTEST_WORD = 4
_MOST_ECHOED = 100
_NO_VALUE = ("", "none", "null", "true", "false")
_IN_QUOTES = r"""(?<=['"])""", r"""(?=\\?['"])"""
_URL_PASSWORD = re.compile(r"(://([^\s:/@]*):)([^\s/]+|(?!\d+\b)[\w+/=]{1,200})(?=@)")
_registered: set[str] = set()
_recognised: set[str] = set()


def register_secret(secret: str | None) -> None:
    """Mask `secret` wherever it appears from now on, in this process."""
    if secret and len(secret) >= _SHORTEST:
        _registered.add(secret)


def recognise(secret: str) -> None:
    """Mask `secret` in the whole report of the test that is running."""
    if secret.strip("* ").lower() not in _NO_VALUE:
        _recognised.add(secret)


def forget_recognised(but: Iterable[str] = ()) -> None:
    """Forget the recognised secrets except those in `but`. Each test begins with this."""
    _recognised.intersection_update(but)


def mask_secrets(text: str) -> str:
    """Mask registered secrets and passwords in URLs, and leave the rest of the user's text alone."""
    for secret in sorted(_registered, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return _URL_PASSWORD.sub(rf"\g<1>{MASK}", text)


def redact(text: str) -> str:
    """`mask_secrets`, and also whatever looks like a credential, wherever the text repeats it."""
    for _, user, password in _URL_PASSWORD.findall(text):
        if password != user:  # The user's name is shown, so there would be nothing to gain.
            recognise(password)
    text = mask_secrets(text)
    spans = list(credentials_in(text))
    secrets = {text[start:end] for start, end in spans}
    text = _with_masks(text, spans)
    for rank, secret in enumerate(sorted(secrets, key=len, reverse=True)):
        recognise(secret)
        if rank < _MOST_ECHOED and len(secret) >= _SHORTEST:
            text = text.replace(secret, MASK)
    return text


def presentable(exhibits: Mapping[str, str]) -> dict[str, str]:
    """All evidence passes through here. A credential that one exhibit names is masked in the others too."""
    redacted = {title: redact(text) for title, text in exhibits.items()}
    masker = Masker()
    return {defuse(title): defuse(masker.mask(text)) for title, text in redacted.items()}


class Masker:
    """Masks the secrets that are known when it is made, also where they are escaped, cut or wrapped."""

    def __init__(self) -> None:
        self.secrets = _recognised.copy()
        spellings = {spelling for secret in self.secrets for spelling in _spellings(secret)}
        #: Each run of `_SHORTEST` characters of a long secret, which finds it in a diff or over many lines.
        self._pieces = {
            secret[start : start + _SHORTEST]
            for secret in spellings
            for start in range(len(secret) - _SHORTEST + 1)
        }
        self._short = {secret for secret in spellings if 0 < len(secret) < _SHORTEST}
        lengths = range(_SHORTEST_WORD, _SHORTEST + 1)
        self._starts = {secret[:length] for secret in spellings for length in lengths}
        self._ends = {secret[-length:] for secret in spellings for length in lengths}

    def mask(self, text: str) -> str:
        """`mask_secrets`, and the recognised secrets too."""
        text = mask_secrets(text)
        return _with_masks(text, [*self._long_in(text), *self._short_in(text), *self._cut_in(text)])

    def _long_in(self, text: str) -> Iterator[Span]:
        for start in range(len(text) if self._pieces else 0):
            if text[start : start + _SHORTEST] in self._pieces:
                yield start, start + _SHORTEST

    def _short_in(self, text: str) -> Iterator[Span]:
        """As a whole word. The very short ones, which any text may hold, only between quotes."""
        for secret in self._short:
            if secret in text:
                is_word = len(secret) >= _SHORTEST_WORD
                before, after = (r"(?:(?<!\w)|(?<=\\[nrt]))", r"(?!\w)") if is_word else _IN_QUOTES
                yield from (found.span() for found in re.finditer(before + re.escape(secret) + after, text))

    def _cut_in(self, text: str) -> Iterator[Span]:
        """pytest shortens a long value to its start, three dots and its end."""
        for dots in re.finditer(r"\.\.\.", text):
            start, end = dots.span()
            for length in range(_SHORTEST_WORD, _SHORTEST + 1):
                if length <= start and text[start - length : start] in self._starts:
                    yield start - length, start
                if text[end : end + length] in self._ends:
                    yield end, end + length


def _spellings(secret: str) -> set[str]:
    """The ways in which Python, JSON, SQL and URLs write it, and what an Authorization header holds."""
    plain = {secret, unquote_plus(secret, errors="ignore"), secret.replace("''", "'")}
    with suppress(ValueError):
        plain.add(json.loads(f'"{secret}"'))
    scheme, _, token = secret.partition(" ")
    if scheme.lower() in ("basic", "bearer", "token"):
        plain.add(token)
        with suppress(ValueError):
            plain.add(b64decode(token, validate=True).decode().partition(":")[2])
    spellings = set(plain)
    for text in plain:
        encoded = text.encode(errors="replace")
        spellings |= {repr(text)[1:-1], repr(encoded)[2:-1], json.dumps(text)[1:-1], quote(encoded, safe="")}
    return spellings


def _with_masks(text: str, spans: Iterable[Span]) -> str:
    """One mask for each group of spans that overlap."""
    pieces, done = [], 0
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*pieces, text[done:]])
