"""Decide who may call, by the API key and by a browser's origin."""

import hashlib
import hmac
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from endturn.core.credentials import is_loopback
from endturn.core.errors import shorten
from endturn.http.errors import HttpError
from endturn.http.settings import KeyLimits, ServerSettings

Headers = Mapping[bytes, bytes]


@dataclass(frozen=True, slots=True)
class Owner:
    """Whoever holds a key. One name may have several secrets, and is still one owner."""

    id: bytes
    """The owner's id in the store: a named key's name, a plain key's digest, or empty."""
    name: str | None
    """A named key is a tenant. A plain key has no name, and is the operator's."""
    cache_scope: str
    limits: KeyLimits | None = None


class Access:
    """Finds the owner of a request's key, and checks the page that the request came from."""

    def __init__(self, settings: ServerSettings, before: "Access | None" = None) -> None:
        """`before` is the access that a reload replaces with this one."""
        digests = [_digest(key.encode()) for key in settings.api_keys]
        names = {_digest(key.encode()): name for name, key in settings.named_api_keys}
        self.named_digests = {digest: b"name:" + name.encode() for digest, name in names.items()}
        """The owner's id for the digest of each named key."""
        ids = {digest: self.named_digests.get(digest, digest) for digest in digests}
        # Caches outlive keys, so an owner needs a scope if there has ever been another.
        self._ever: set[bytes] = (set(ids.values()) or {b""}) | (before._ever if before else set())
        is_shared = settings.share_caches or len(self._ever) < 2
        limits = settings.key_limits or {}
        # Digests all have one length, so comparing them does not even reveal a key's length.
        self._keys: list[tuple[bytes, Owner]] = []
        for digest, id_ in ids.items():
            name, scope = names.get(digest), "" if is_shared else _cache_scope(id_)
            self._keys.append((digest, Owner(id_, name, scope, limits.get(name or ""))))
        self.owners = {owner.id: owner for _, owner in self._keys} or {b"": Owner(b"", None, "")}
        """Everyone who may call, by id."""
        self._origins = settings.allowed_origins
        self._trusts_locality = is_loopback(settings.host) and not settings.api_keys

    def check_key(self, headers: Headers) -> Owner:
        """Return the owner of the caller's key, or refuse the request."""
        if not self._keys:
            return self.owners[b""]
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        offered = (
            bearer.strip() if scheme.lower() == b"bearer" else b"",
            headers.get(b"x-api-key"),
        )
        digests = [_digest(key) for key in offered if key]
        valid = [owner for a in digests for b, owner in self._keys if hmac.compare_digest(a, b)]
        if not valid:
            raise HttpError(
                401,
                "invalid_api_key",
                "The API key is missing or wrong. "
                "Send it as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'.",
            )
        return valid[0]

    def owner_of(self, owner_id: bytes) -> Owner:
        """Return the owner of a stored batch, whose key may have been removed since."""
        return self.owners.get(owner_id) or Owner(owner_id, None, _cache_scope(owner_id))

    def check_origin(self, headers: Headers) -> None:
        """Refuse a foreign web page. Any content type is accepted, so it needs no preflight."""
        origin = headers.get(b"origin", b"").decode("latin-1")
        if not origin or origin in self._origins or "*" in self._origins:
            return
        host = headers.get(b"host", b"").decode("latin-1")
        if origin.partition("://")[2] == host and not self._is_rebound(origin):
            return
        raise HttpError(
            403,
            "origin_not_allowed",
            f"Requests from the web origin '{shorten(origin)}' are refused. "
            "To allow it, start the server with --allowed-origins.",
        )

    def _is_rebound(self, origin: str) -> bool:
        """Detect DNS rebinding: a page that points its name at loopback to pass as same-origin."""
        try:
            return self._trusts_locality and not is_loopback(urlsplit(origin).hostname or "")
        except ValueError:
            return True


def require_operator(key_name: str | None, action: str) -> None:
    """Refuse a tenant's key for an action that affects every caller."""
    if key_name:
        reason = (
            f"The named key '{key_name}' may not {action}. "
            "Use one of the server's plain keys (--api-key)."
        )
        raise HttpError(403, "permission_denied", reason)


def _cache_scope(owner_id: bytes) -> str:
    """Hash the owner's id. The scope reaches engines and upstreams, which must not learn the id."""
    return hashlib.sha256(b"cache scope:" + owner_id).hexdigest()[:32]


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
