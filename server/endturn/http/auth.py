"""Who may call: the API key, and which web pages may make a browser do so."""

import hashlib
import hmac
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from endturn.errors import shorten
from endturn.http.errors import HttpError
from endturn.http.settings import Settings

Headers = Mapping[bytes, bytes]


class Access:
    def __init__(self, settings: Settings) -> None:
        # Digests have one length, so comparing them reveals nothing of a key, not even that.
        self._digests = [_digest(key.encode()) for key in settings.api_keys]
        self._origins = settings.allowed_origins
        self._trusts_locality = is_loopback(settings.host) and not settings.api_keys

    def check_key(self, headers: Headers) -> bytes:
        """The digest of the caller's key, which owns what the caller stores."""
        if not self._digests:
            return b""
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        offered = (
            bearer.strip() if scheme.lower() == b"bearer" else b"",
            headers.get(b"x-api-key"),
        )
        digests = [_digest(key) for key in offered if key]
        valid = [a for a in digests for b in self._digests if hmac.compare_digest(a, b)]
        if not valid:
            raise HttpError(
                401,
                "invalid_api_key",
                "The API key is missing or wrong. "
                "Send it as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'.",
            )
        return valid[0]

    def check_origin(self, headers: Headers) -> None:
        """We take bodies of any content type, which a foreign page can post without a preflight."""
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
        """A page can point its own DNS name at loopback, and so pass for the same origin."""
        try:
            return self._trusts_locality and not is_loopback(urlsplit(origin).hostname or "")
        except ValueError:
            return True


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
