"""Makes, marks and removes a worker's namespace.

The namespace's comment is its owner's mark, and a namespace is reaped only if its name and mark agree.
Migrations and queries run with a token of the access method `seamkit`, which has rights in that namespace
alone.
"""

import hmac
import json
import secrets
from base64 import urlsafe_b64encode
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from seamkit.core.redaction import register_secret
from seamkit.services.surrealdb.admin import Root
from seamkit.spi import Owner
from seamkit.spi.owner import Resource, reap_abandoned

_ACCESS = "seamkit"
_YEAR_2100 = 4_102_444_800
_REMOVE = "REMOVE NAMESPACE IF EXISTS $name;"
# One transaction: no client finds the namespace missing, and no kill leaves it unmarked.
_RENEW = f"""
    BEGIN;
    {_REMOVE}
    DEFINE NAMESPACE $name COMMENT $mark;
    USE NS $name;
    DEFINE ACCESS {_ACCESS} ON NAMESPACE TYPE JWT ALGORITHM HS512 KEY $key;
    {{user}}
    DEFINE DATABASE `{{database}}`;
    COMMIT;
"""


class Namespace:
    """A worker's namespace, with one database whose name must need no escaping between backticks."""

    def __init__(self, root: Root, name: str, owner: Owner, database: str, *, with_user: bool) -> None:
        self.name = name
        self.database = database
        self._root = root
        self._owner = owner
        self._key = secrets.token_hex(32)
        # A user would cost a password hash at each renewal, and its tokens would not outlive one.
        token = _sign(
            {"ns": name, "ac": _ACCESS, "rl": ["Owner"], "sub": _ACCESS, "exp": _YEAR_2100}, self._key
        )
        register_secret(self._key)
        register_secret(token)
        self._headers = {"Authorization": f"Bearer {token}", "Surreal-NS": name, "Surreal-DB": database}
        #: With `with_user`, the name and password of a user who has rights in this namespace alone.
        self.login: tuple[str, str] | None = None
        self._define_user = ""
        if with_user:
            self.login = (_ACCESS, secrets.token_hex(16))
            register_secret(self.login[1])
            # Hashed once, because that is slow by design.
            [hashed] = root.query("RETURN crypto::argon2::generate($password)", password=self.login[1])
            self._define_user = (
                f"DEFINE USER {_ACCESS} ON NAMESPACE PASSHASH {json.dumps(hashed)} ROLES OWNER;"
            )

    def renew(self) -> None:
        """Replace the namespace, and all that is in it, by one with an empty database."""
        self._root.query(
            _RENEW.format(database=self.database, user=self._define_user),
            name=self.name,
            mark=self._owner.mark(),
            key=self._key,
        )

    def query(self, text: str, variables: Mapping[str, object]) -> list[Any]:
        """Run `text` with rights in this namespace only, so that a `USE NS` in it can harm no other."""
        return self._root.endpoint.query(text, variables, self._headers)


def reap(root: Root, *, dry_run: bool) -> list[str]:
    """Remove dead runs' namespaces. SurrealDB has no locks, so only this machine can prove an owner dead."""
    return reap_abandoned(_marked_namespaces(root), dry_run=dry_run)


def _marked_namespaces(root: Root) -> Iterator[Resource]:
    for namespace in root.query("INFO FOR ROOT STRUCTURE")[0]["namespaces"]:
        name, owner = namespace["name"], Owner.from_mark(namespace.get("comment"))
        if owner and name.startswith(f"{owner.name('')}_"):
            yield Resource(f"namespace {name}", owner, partial(remove_namespace, root, name))


def remove_namespace(root: Root, name: str) -> None:
    """Remove a namespace, with all that is in it."""
    root.query(_REMOVE, name=name)


def _sign(claims: Mapping[str, object], key: str) -> str:
    """A JSON Web Token."""
    signed = ".".join(_base64(json.dumps(part).encode()) for part in ({"alg": "HS512", "typ": "JWT"}, claims))
    return f"{signed}.{_base64(hmac.digest(key.encode(), signed.encode(), 'sha512'))}"


def _base64(data: bytes) -> str:
    return urlsafe_b64encode(data).decode().rstrip("=")
