"""Hold a line back until its leader has ended, on engines where that saves prompt tokens.

A line's leader is the first line with its prefix. vLLM shares a prefix among requests that start
together, so waiting gains nothing there. Other servers cache it only once they have computed it,
and some never do. Which kind a model has is learnt from the cached tokens that its replies report.
"""

import asyncio
from dataclasses import dataclass, field

from cachetools import LRUCache

from endturn.batches.order import BLOCK_BYTES
from endturn.batches.outputs import count_tokens
from endturn.batches.prompts import model_of
from endturn.batches.requests import Line
from endturn.batches.results import Outcome

# A wait must save this share of a prompt, and this many of its blocks.
_MIN_SHARE, _MIN_BLOCKS = 0.2, 1024 // BLOCK_BYTES
_REPLIES_AVERAGED = 32
# A file may name any number of models that do not exist.
_MAX_MODELS = 256


@dataclass(slots=True)
class _Model:
    path: list[tuple[int, asyncio.Event]] = field(default_factory=list)
    """The lines that first had each part of the latest prompt: where it starts, and their end."""
    waste: dict[bool, float] = field(default_factory=lambda: {False: 0, True: 0})
    """The share of a prompt that was lately computed again, by whether lines were waiting."""


@dataclass(frozen=True, slots=True)
class Turn:
    """One line's place behind its leader, and ahead of the lines that it leads."""

    line: Line
    leader: asyncio.Event | None
    """The end of the line to wait for, if any."""
    _ended: asyncio.Event
    _model: _Model
    _do_lines_wait: bool

    def end(self, outcome: Outcome | None) -> None:
        """Let the lines that follow this one start, and learn from its reply."""
        self._ended.set()
        if not (outcome and outcome.status == 200 and self.line.blocks):
            return
        tokens = count_tokens(outcome.body.get("usage") or {})
        if tokens["input"]:
            # A leader that was overtaken gains what its follower lost, so the two cancel out.
            lost = self.line.shared / self.line.blocks - tokens["cached"] / tokens["input"]
            waste, kind = self._model.waste, self._do_lines_wait
            waste[kind] += (lost - waste[kind]) / _REPLIES_AVERAGED


class Leaders:
    """Finds the leader of each line. It must be given the lines in the order that they run in."""

    def __init__(self) -> None:
        self._models = LRUCache[int, _Model](_MAX_MODELS)

    def turn_of(self, line: Line) -> Turn:
        model = self._models.setdefault(model_of(line.url, line.body), _Model())
        while model.path and model.path[-1][0] >= line.shared:
            model.path.pop()
        # Waiting is taken to waste nothing until it is tried, so it is tried once there is waste.
        do_lines_wait = model.waste[False] - model.waste[True] > _MIN_SHARE
        # A leader that adds little is passed over, or a conversation's turns would run one by one.
        latest = line.shared - max(_MIN_SHARE * line.blocks, _MIN_BLOCKS)
        leaders = (ended for start, ended in reversed(model.path) if start <= latest)
        leader = next(leaders, None) if do_lines_wait else None
        model.path.append((line.shared, ended := asyncio.Event()))
        is_ahead = leader and not leader.is_set()
        return Turn(line, leader if is_ahead else None, ended, model, do_lines_wait)
