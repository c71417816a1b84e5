"""What a conversation brings again at every turn, kept so that it is worked out only once."""

import hashlib
import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache
from prometheus_client import Counter

ValueT = TypeVar("ValueT")

_QUERIES = Counter("endturn_cache_queries", "Tokens or images looked up.", ["cache"])
_HITS = Counter("endturn_cache_hits", "Tokens or images that were found.", ["cache"])
# A key, and its places in the cache's tables.
_ENTRY_BYTES = 512


def scoped_salt(scope: str, salt: str = "") -> str:
    """Combine an owner's cache scope with the caller's own salt. With no scope, that is unchanged.

    No two pairs give the same result, so no choice of salt reaches another scope's entries.
    """
    return hashlib.sha256(f"{len(scope)}:{scope}{salt}".encode()).hexdigest() if scope else salt


class Cache(Generic[ValueT]):
    """Bounded in bytes, and safe in threads.

    A hit shows in a reply's timing, so requests with different salts share nothing.
    """

    def __init__(self, name: str, max_bytes: int) -> None:
        self._entries: LRUCache[Hashable, tuple[ValueT, int]] = LRUCache(
            max_bytes, getsizeof=lambda entry: entry[1]
        )
        self._lock = threading.Lock()
        self._queries, self._hits = _QUERIES.labels(name), _HITS.labels(name)

    def get(self, salt: str | None, key: Hashable) -> ValueT | None:
        with self._lock:
            try:
                return self._entries[salt, key][0]
            except KeyError:
                return None

    def put(self, salt: str | None, key: Hashable, value: ValueT, size: int) -> None:
        """`size` is that of the key and the value."""
        size += _ENTRY_BYTES + len((salt or "").encode())
        if size <= self._entries.maxsize:
            with self._lock:
                self._entries[salt, key] = value, size

    def count(self, queries: int, hits: int) -> None:
        self._queries.inc(queries)
        self._hits.inc(hits)
