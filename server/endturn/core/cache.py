"""An LRU cache for work that a conversation repeats at every turn, such as tokenizing."""

import hashlib
import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache
from prometheus_client import Counter

ValueT = TypeVar("ValueT")

_QUERIES = Counter("endturn_cache_queries", "Tokens or images looked up.", ["cache"])
_HITS = Counter("endturn_cache_hits", "Tokens or images that were found.", ["cache"])
# The approximate overhead of an entry: its key, and its slots in the cache's tables.
_ENTRY_BYTES = 512


def scoped_salt(scope: str, salt: str = "") -> str:
    """Combine an owner's cache scope with the caller's salt. With no scope, return the salt.

    No two pairs give the same result, so no choice of salt reaches another scope's entries.
    """
    return hashlib.sha256(f"{len(scope)}:{scope}{salt}".encode()).hexdigest() if scope else salt


class Cache(Generic[ValueT]):
    """A thread-safe LRU cache whose limit is in bytes.

    A hit shows in a reply's timing, so requests with different salts share no entries.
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
        """Store the value if it fits. `size` is the bytes of the key and the value together."""
        size += _ENTRY_BYTES + len((salt or "").encode())
        if size <= self._entries.maxsize:
            with self._lock:
                self._entries[salt, key] = value, size

    def count(self, queries: int, hits: int) -> None:
        """Add to the cache's Prometheus counters."""
        self._queries.inc(queries)
        self._hits.inc(hits)
