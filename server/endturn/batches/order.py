"""Order a file's lines so that those whose prompts start alike run one after another.

The engine then needs each prefix in its cache only for a moment. The order is a depth-first walk
of the tree of prefixes, which takes a fork's branches in the order of their first lines. So a file
that is grouped already, or that shares nothing, keeps its own order.
"""

import logging
import sqlite3
import zlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from endturn.batches.prompts import model_of, sketch
from endturn.core.concurrency import stop_if_abandoned

log = logging.getLogger(__name__)

BLOCK_BYTES = 128
"""Prompts are compared in whole blocks of this size, which is about 30 tokens."""
_HASH_BYTES = array("I").itemsize

_Branch = tuple[int, int, int]
"""The start and end of a branch's lines among the sorted ones, and the depth of its fork."""


@dataclass(frozen=True, slots=True)
class Order:
    """When each line runs. Lines are known by their index among those that were added."""

    indexes: Sequence[int]
    """The lines in the order to run them."""
    blocks: Sequence[int]
    """The length of each line's prompt."""
    shared: Sequence[int]
    """How many of those blocks a line that runs earlier has too."""


class Sorter:
    """Takes a file's lines one by one, and gives their order. Every method blocks.

    A line's key is the hash of each of its blocks. Keys grow with the prompts, so SQLite keeps
    and sorts them in temporary files, which it makes only once they outgrow its small cache.
    """

    def __init__(self) -> None:
        self._models, self._blocks = array("I"), array("I")
        self._failure: sqlite3.Error | None = None
        self._db = sqlite3.connect("")
        self._db.executescript("PRAGMA temp_store = FILE; CREATE TABLE keys (key BLOB)")

    def add(self, url: str, body: dict[str, Any]) -> None:
        model, text = model_of(url, body), sketch(body)
        # Lines for different models, or with different salts, share nothing in any cache.
        seed = hash((model, str(body.get("cache_salt") or ""))) & 0xFFFFFFFF
        ends = range(BLOCK_BYTES, len(text) + 1, BLOCK_BYTES)
        key = array("I", [zlib.crc32(text[end - BLOCK_BYTES : end], seed) for end in ends])
        self._models.append(model)
        self._blocks.append(len(key))
        try:
            if not self._failure:
                self._db.execute("INSERT INTO keys VALUES (?)", (key.tobytes(),))
        except sqlite3.Error as error:
            self._failure = error

    def order(self) -> Order:
        """Return the order, or the file's own if there is no room to sort."""
        count = len(self._blocks)
        indexes, shared = array("I"), array("I", [0]) * count
        try:
            lines, common = self._sorted()
        except sqlite3.Error as error:
            log.warning("The batch runs in its file's order, since sorting it failed: %s.", error)
            return Order(range(count), self._blocks, shared)
        for index, depth in _walk(lines, common):
            indexes.append(index)
            shared[index] = depth
        _interleave(np.asarray(indexes), np.asarray(self._models))
        return Order(indexes, self._blocks, shared)

    def close(self) -> None:
        self._db.close()

    def _sorted(self) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
        """Return the lines by key, and how many blocks each has in common with the one before."""
        if self._failure:
            raise self._failure
        lines, common, last = array("I"), array("I"), b""
        for index, key in self._db.execute("SELECT rowid - 1, key FROM keys ORDER BY key"):
            stop_if_abandoned()
            size = min(len(key), len(last))
            difference = int.from_bytes(key[:size]) ^ int.from_bytes(last[:size])
            lines.append(index)
            common.append((8 * size - difference.bit_length()) // (8 * _HASH_BYTES))
            last = key
        return np.asarray(lines), np.asarray(common)


def _walk(lines: NDArray[np.uint32], common: NDArray[np.uint32]) -> Iterator[tuple[int, int]]:
    """Yield each line of the tree, with the number of blocks that it shares with the last."""

    def branches(start: int, end: int) -> Iterator[_Branch]:
        depth = int(common[start + 1 : end].min())
        edges = np.flatnonzero(np.concatenate(([True], common[start + 1 : end] == depth, [True])))
        for i in np.minimum.reduceat(lines[start:end], edges[:-1]).argsort():
            yield start + edges.item(i), start + edges.item(i + 1), depth

    # A long conversation can fork at every turn, which is too deep for recursion.
    forks: list[Iterator[_Branch]] = [iter([(0, len(lines), 0)])]
    shared: int | None = None
    while forks:
        stop_if_abandoned()
        if not (branch := next(forks[-1], None)):
            forks.pop()
            continue
        start, end, depth = branch
        # The first fork that is taken after a line is where the next line parts from it.
        shared = depth if shared is None else shared
        if end - start > 1:
            forks.append(branches(start, end))
        else:
            yield lines.item(start), shared
            shared = None


def _interleave(indexes: NDArray[np.uint32], models: NDArray[np.uint32]) -> None:
    """Give each model the turns that it has in the file, so that no engine waits for another."""
    by_model = indexes[models[indexes].argsort(kind="stable")]
    indexes[models.argsort(kind="stable")] = by_model
