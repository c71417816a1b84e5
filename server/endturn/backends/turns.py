"""Decide which models load and which give way, when they do not all fit. This does no I/O.

Waiting models are served in the order of their oldest request. A model that is in their way leaves
at once if it is idle. A busy one first has its turn, and then drains: it takes no new requests, and
leaves after its last. A later model may go ahead of one that waits, if it leaves that one its room.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, TypeVar

# A busy model stays this many times as long as it took to load, so loads take a fifth of the time.
TURN_PER_LOAD = 4
SHORTEST_TURN = 5.0
# A client that sends one request after another leaves gaps, in which its model is not yet idle.
LONGEST_GAP = 1.0
_ROUNDING = 1e-9


@dataclass(eq=False, slots=True, kw_only=True)
class Seat:
    """What the policy knows of one model. Times are in seconds, on one clock."""

    room: Mapping[int, float] = field(default_factory=dict)
    """The fraction that the model takes of each device's memory."""
    idle_timeout: float | None = None
    """With None, the model gives way to no other."""
    is_retired: bool = False
    """Whether the model gets no new requests, and so will leave unasked."""
    phase: Literal["out", "loading", "in", "leaving"] = "out"
    is_draining: bool = False
    """Whether new requests must wait for the model's next turn. `decide` sets this."""
    running: int = 0
    waiting_since: float | None = None
    """When the oldest of the requests that wait for the model came."""
    asked_at: float = 0
    """What `waiting_since` was when the latest load began."""
    load_seconds: float = 0
    loaded_at: float = 0
    used_at: float = 0

    def may_give_way(self, now: float, waiting_since: float) -> bool:
        """Say whether the model must start to make room for a request that came at that time."""
        if self.is_draining or self.asked_at > waiting_since:  # It went ahead of that request.
            return True
        turn = max(TURN_PER_LOAD * self.load_seconds, SHORTEST_TURN)
        is_idle = self.is_idle_for(min(self.load_seconds, LONGEST_GAP), now)
        return is_idle or (self.phase == "in" and now >= self.loaded_at + turn)

    def is_idle_for(self, seconds: float | None, now: float) -> bool:
        is_unused = self.phase == "in" and not self.running and self.waiting_since is None
        return is_unused and seconds is not None and now >= self.used_at + seconds


SeatT = TypeVar("SeatT", bound=Seat)


class Moves(NamedTuple, Generic[SeatT]):
    load: list[SeatT]
    unload: list[SeatT]


def decide(seats: Collection[SeatT], now: float, most_loaded: int | None) -> Moves[SeatT]:
    """Return the loads and unloads to begin now, and set those seats' phases.

    `most_loaded` limits the number of loaded models that have an idle timeout.
    """
    present = [seat for seat in seats if seat.phase != "out"]
    expired = [seat for seat in present if seat.is_idle_for(seat.idle_timeout, now)]
    # These are the models that will be loaded once every move that is planned so far is made.
    planned = [
        seat
        for seat in present
        if seat.phase != "leaving"
        and seat not in expired
        and not (seat.is_retired and seat.idle_timeout is None)
    ]
    draining: list[SeatT] = []
    ready: list[SeatT] = []
    absent = (seat for seat in seats if seat.phase == "out")
    queue = [(seat.waiting_since, seat) for seat in absent if seat.waiting_since is not None]
    for since, seat in sorted(queue, key=lambda entry: entry[0]):
        if (rivals := _in_the_way(seat, planned, now, since, most_loaded)) is None:
            continue
        if all(rival.may_give_way(now, since) for rival in rivals):
            draining += rivals
        planned = [*(each for each in planned if each not in rivals), seat]
        if not rivals:
            ready.append(seat)

    moves = Moves[SeatT]([], [])
    # vLLM sizes its cache by watching free memory, so nothing else may change it during a load.
    for seat in present:
        seat.is_draining = seat in draining
        must_go = seat in expired or (seat.is_draining and seat.phase == "in" and not seat.running)
        if must_go and not any(each.phase == "loading" for each in _beside(seat, present)):
            seat.phase, seat.is_draining = "leaving", False
            moves.unload.append(seat)
    for seat in ready:
        is_calm = all(each.phase == "in" for each in _beside(seat, present))
        if is_calm and fits(seat, present, most_loaded):
            seat.phase, seat.asked_at = "loading", seat.waiting_since or 0
            present.append(seat)
            moves.load.append(seat)
    return moves


def fits(seat: Seat, others: Collection[Seat], most_loaded: int | None) -> bool:
    """Say whether the model may be loaded beside the others.

    Where no other would ever leave, it may try, since the shares are only estimates.
    """
    count = sum(other.idle_timeout is not None for other in others)
    if seat.idle_timeout is not None and most_loaded and count >= most_loaded:
        return False
    for device, share in seat.room.items():
        here = [other for other in others if device in other.room]
        is_full = share + sum(other.room[device] for other in here) > 1 + _ROUNDING
        if is_full and any(other.idle_timeout is not None or other.is_retired for other in here):
            return False
    return True


def _in_the_way(
    seat: SeatT, planned: Sequence[SeatT], now: float, since: float, most_loaded: int | None
) -> list[SeatT] | None:
    """Return the models that should leave for this one, or None if its room is promised."""

    def cost(other: Seat) -> tuple[bool, bool, bool, float]:
        may_go = other.may_give_way(now, since)
        turn_ends = other.loaded_at + TURN_PER_LOAD * other.load_seconds
        is_busy = bool(other.running) or other.phase == "loading"
        return not other.is_draining, not may_go, is_busy, turn_ends if is_busy else other.used_at

    def fits_without(gone: Collection[SeatT]) -> bool:
        return fits(seat, [other for other in planned if other not in gone], most_loaded)

    movable = (each for each in planned if each.idle_timeout is not None and each.phase != "out")
    rivals = sorted(movable, key=cost)
    if not fits_without(rivals):
        return None
    for spared in reversed(rivals.copy()):  # Those that cost the most to move are spared first.
        if fits_without(fewer := [other for other in rivals if other is not spared]):
            rivals = fewer
    return rivals


def _beside(seat: Seat, others: Iterable[Seat]) -> list[Seat]:
    return [other for other in others if other is not seat and other.room.keys() & seat.room.keys()]
