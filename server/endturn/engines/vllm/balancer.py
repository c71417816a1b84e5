"""Chooses a data-parallel rank for each prompt, so that a conversation stays with its cache.

A table remembers which prefixes each rank has been sent. A prompt's fork is the end of its longest
known prefix. Few prompts fork at one point of a conversation, while every new conversation forks
at the end of a common system prompt. So a prompt follows a rare fork to its rank, and is otherwise
placed as a new conversation.

This module does not import vLLM, and reads no clock.
"""

import hashlib
import multiprocessing
import secrets
import zlib
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from endturn.core.request import Routing

Hashes = NDArray[np.uint64]

_BLOCK = 16
# Each rank has this many slots of 4 bytes, which cover about 8 million tokens.
_PREFIX_SLOTS = 2**19
_NOTE_SLOTS = 2**16
_NOTE = np.dtype([("tag", np.uint32), ("uses", np.uint16), ("rank", np.uint16)])
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)

MAX_FOLLOWERS = 3
"""Once this many prompts have followed a fork or a cache key, it counts as common to many."""
# Another conversation may match this many more tokens by chance, so such a lead does not outweigh
# an id. The id's rank also holds the last answer, which the table does not know.
_CHANCE_MATCH = 64
# A rank is overloaded when it runs this share more sequences than the others do on average, and
# a few more. Each `_TOKENS_PER_SEQUENCE` that a move would compute again add one to those few, so
# short conversations leave first.
_TOLERANCE = 0.25
_SPARE_SEQUENCES = 4
_TOKENS_PER_SEQUENCE = 8192
# A conversation runs nothing between its turns, so about this many of a rank's latest
# conversations also count as its load. They weigh more than a sequence, or the ranks whose agents
# happen to be between turns would get too many.
_RECENT_CONVERSATIONS = 4
_RECENT_WEIGHT = 2


class RankTable:
    """The memory that all front ends of one engine share. Pass it to them as they are spawned.

    It has no lock, which a dying process could keep. Each front end counts its sequences in its
    own row, and a write that is lost anywhere else costs at most one poor choice.
    """

    def __init__(self, ranks: int, front_ends: int = 1) -> None:
        allocate = multiprocessing.get_context("spawn").RawArray
        self.ranks = ranks
        self.secret = secrets.token_bytes(16)
        """Keys the hashes, so that no caller can make a prompt that matches another scope's."""
        self.prefixes: Any = allocate("I", _PREFIX_SLOTS * ranks)
        self.notes: Any = allocate("B", _NOTE_SLOTS * _NOTE.itemsize)
        self.running: Any = allocate("q", front_ends * ranks)
        self.recent: Any = allocate("d", ranks)


class _Match(NamedTuple):
    """What the table knows of a prompt."""

    depths: NDArray[np.int64]
    """For each rank, how many of the prompt's first tokens it has been sent."""
    forks: int
    """How many earlier prompts had the same fork."""
    has_advanced: bool
    """Whether an earlier prompt forked from a shorter prefix of this one."""


class Balancer:
    """One front end's view of a `RankTable`."""

    def __init__(self, table: RankTable, front_end: int = 0) -> None:
        self._ranks, self._secret = table.ranks, table.secret
        self._prefixes = np.frombuffer(table.prefixes, np.uint32).reshape(-1, table.ranks)
        self._notes = np.frombuffer(table.notes, _NOTE)
        self._running = np.frombuffer(table.running, np.int64).reshape(-1, table.ranks)
        self._recent = np.frombuffer(table.recent, np.float64)
        self._front_end = front_end
        random = np.random.default_rng(list(table.secret))
        self._weights = random.integers(2**64, size=_BLOCK, dtype=np.uint64)

    def count(self, rank: int | None, change: int) -> None:
        """Count a sequence that starts on a rank with 1, and one that ends there with -1."""
        if rank is not None and 0 <= rank < self._ranks:
            self._running[self._front_end, rank] += change

    def forget(self) -> None:
        """Forget where every prompt went, after the ranks have emptied their caches."""
        self._prefixes.fill(0)
        self._notes.fill(0)

    def choose(
        self,
        ids: Sequence[int],
        routing: Routing,
        *,
        is_opening: bool = False,
        namespace: tuple[str | None, ...] = (),
        images: Iterable[tuple[int, str]] = (),
    ) -> int:
        """Return the rank for a prompt, and remember that it went there.

        `is_opening` says that the prompt is a chat with no answer in it yet. `namespace` is
        whatever else divides the engine's cache, and `images` has each image's offset and hash.
        """
        rank = routing.data_parallel_rank
        if rank is not None and not 0 <= rank < self._ranks:
            return rank  # vLLM refuses it.
        tokens = np.frombuffer(array("I", ids), np.uint32).astype(np.uint64)
        for offset, image_hash in images:  # Different images have the same placeholder tokens.
            tokens[offset] = zlib.crc32(image_hash.encode())
        scope = (routing.cache_scope, *namespace)
        hashes = _PrefixHashes(tokens, self._weights, self._hash(scope))
        match = self._match(hashes)

        session = (routing.session_id, routing.agent_ids)
        name = session if any(session) else routing.cache_key
        key = self._hash((scope, name)) if name else None
        uses, keyed = self._note(key) if key else (0, None)
        if rank is None:
            # Many callers may send one cache key, while a session id is one caller's.
            if uses >= MAX_FOLLOWERS and not any(session):
                keyed = None
            rank = self._decide(match, len(ids), keyed, is_opening)
            uses += keyed is not None and not _continues(match, is_opening)
        if key:
            self._write_note(key, uses, rank)
        known = np.concatenate((hashes.of_blocks, hashes.within(len(ids) // _BLOCK)[-1:]))
        self._prefixes[_slots(known, _PREFIX_SLOTS), rank] = known >> _HALF
        return rank

    def _decide(self, match: _Match, length: int, keyed: int | None, is_opening: bool) -> int:
        depths, running = match.depths, self._running.sum(axis=0)
        load = running + self._recent
        least = int(load.argmin())
        slack = _TOLERANCE * running.sum() / self._ranks
        home = keyed
        if continues := _continues(match, is_opening):
            if keyed is None or depths[keyed] + _CHANCE_MATCH < depths.max():
                home = int(np.lexsort((load, -depths))[0])
        elif is_opening and keyed is not None and running[keyed] > running.min() + slack:
            home = None

        if home is None:
            # On a busy server, questions about one document may gather where it is cached.
            saves = (load <= load[least] + slack) & (depths - depths[least] > length / 2)
            rank = int(np.lexsort((load, ~saves))[0])
        else:
            others = (running.sum() - running[home]) / (self._ranks - 1)
            lost = max(depths[home] - depths[least], 0)
            limit = others * (1 + _TOLERANCE) + _SPARE_SEQUENCES + lost / _TOKENS_PER_SEQUENCE
            rank = least if running[home] > limit else home
        if rank != home or not continues or match.forks:  # The rank has one more conversation.
            self._recent *= 1 - 1 / (_RECENT_CONVERSATIONS * self._ranks)
            self._recent[rank] += _RECENT_WEIGHT
        return rank

    def _match(self, hashes: "_PrefixHashes") -> _Match:
        """Look a prompt up, and count its fork."""
        blocks = self._depths(hashes.of_blocks)
        deepest = int(blocks.max())
        # An earlier prompt may have ended inside the next block, and may differ from others only
        # there.
        within = hashes.within(deepest)
        extra = self._depths(within)
        path = np.concatenate((hashes.of_blocks[:deepest], within[: extra.max()]))
        depths = np.where(extra, deepest * _BLOCK + extra, blocks * _BLOCK)
        if not len(path):
            return _Match(depths, 0, has_advanced=False)
        fork, earlier = int(path[-1]), path[:-1]
        forks, _ = self._note(fork)
        self._write_note(fork, forks + 1, 0)
        tags = self._notes["tag"][_slots(earlier, _NOTE_SLOTS)]
        return _Match(depths, forks, bool((tags == earlier >> _HALF).any()))

    def _depths(self, hashes: Hashes) -> NDArray[np.int64]:
        """Return, for each rank, the position of the last of these hashes that it has, from 1.

        A hash stands for a whole prefix, so it does not matter if earlier ones were overwritten.
        """
        tags = hashes >> _HALF
        found = tags == self._prefixes[_slots(hashes, _PREFIX_SLOTS)].T
        depths: NDArray[np.int64] = (found * np.arange(1, len(hashes) + 1)).max(axis=1, initial=0)
        return depths

    def _note(self, key: int) -> tuple[int, int | None]:
        """Return how often a fork or a key has been followed, and a key's last rank."""
        tag, uses, rank = self._notes[key % _NOTE_SLOTS].item()
        return (uses, rank) if tag == key >> 32 else (0, None)

    def _write_note(self, key: int, uses: int, rank: int) -> None:
        self._notes[key % _NOTE_SLOTS] = key >> 32, min(uses, MAX_FOLLOWERS), rank

    def _hash(self, value: object) -> int:
        digest = hashlib.blake2b(ascii(value).encode(), digest_size=8, key=self._secret).digest()
        return int.from_bytes(digest)


def _continues(match: _Match, is_opening: bool) -> bool:
    """Return whether a prompt's longest known prefix is its own conversation's history."""
    if is_opening:
        # Some agents keep their history in one growing message, whose fork moves on at each turn.
        return match.has_advanced and not match.forks
    return bool(match.depths.any()) and match.forks < MAX_FOLLOWERS


class _PrefixHashes:
    """Hashes a prompt's prefixes. A prefix's hash is the sum of the hashes of its blocks."""

    def __init__(self, tokens: Hashes, weights: Hashes, seed: int) -> None:
        self._tokens, self._weights = tokens, weights
        count = len(tokens) // _BLOCK
        self._seeds = np.arange(count + 1, dtype=np.uint64) * _MIXER + np.uint64(seed)
        sums = tokens[: count * _BLOCK].reshape(count, _BLOCK) @ weights
        self.of_blocks = _mix(sums + self._seeds[:count]).cumsum()
        """The hash of the prefix that ends with each whole block."""

    def within(self, block: int) -> Hashes:
        """Return the hash of the prefix that ends with each token of one block."""
        tokens = self._tokens[block * _BLOCK : (block + 1) * _BLOCK]
        hashes = _mix((tokens * self._weights[: len(tokens)]).cumsum() + self._seeds[block])
        return hashes + self.of_blocks[block - 1] if block else hashes


def _mix(values: Hashes) -> Hashes:
    values = (values ^ values >> _HALF) * _MIXER
    return values ^ values >> _HALF


def _slots(hashes: Hashes, count: int) -> NDArray[np.int64]:
    return hashes.view(np.int64) & (count - 1)
