"""The policy by which models take turns, run against a simulated clock."""

import random
from collections import deque
from dataclasses import dataclass, field

import pytest

from endturn.backends.turns import LONGEST_GAP, SHORTEST_TURN, TURN_PER_LOAD, Seat, decide

TICK, LONGEST_REQUEST, UNLOAD = 0.25, 3, 0.5


@dataclass(eq=False, slots=True, kw_only=True)
class Simulated(Seat):
    takes: float
    """The seconds that a load takes."""
    moved_by: float = 0
    waiting: deque = field(default_factory=deque)
    ends: list = field(default_factory=list)
    loads: int = 0
    longest_wait: float = 0


def model(share=0.6, takes=2, devices=(0,), idle_timeout=600):
    return Simulated(room=dict.fromkeys(devices, share), takes=takes, idle_timeout=idle_timeout)


def simulate(seats, asks, seconds, most_loaded=None, lasts=lambda: 1):
    """Do what the pool does, and check the room at each step. `asks` says who gets a request."""

    def admit(seat):
        while seat.waiting:
            seat.longest_wait = max(seat.longest_wait, now - seat.waiting.popleft())
            seat.ends.append(now + lasts())
        seat.running, seat.waiting_since = len(seat.ends), None

    for step in range(int(seconds / TICK)):
        now = step * TICK
        for seat in seats:
            if any(end <= now for end in seat.ends):
                seat.ends, seat.used_at = [end for end in seat.ends if end > now], now
            if asks(seat, now):
                seat.waiting.append(now)
            if seat.phase == "leaving" and now >= seat.moved_by:
                seat.phase = "out"
            if seat.phase == "loading" and now >= seat.moved_by:
                seat.phase, seat.load_seconds = "in", seat.takes
                seat.loaded_at = seat.used_at = now
                admit(seat)
            if seat.phase == "in" and not seat.is_draining:
                admit(seat)
            seat.running, seat.waiting_since = len(seat.ends), next(iter(seat.waiting), None)
        moves = decide(seats, now, most_loaded)
        for seat in moves.load:
            seat.moved_by, seat.loads = now + seat.takes, seat.loads + 1
        for seat in moves.unload:
            assert not seat.ends
            assert seat.idle_timeout is not None
            seat.moved_by = now + UNLOAD
        present = [seat for seat in seats if seat.phase != "out"]
        assert sum(seat.idle_timeout is not None for seat in present) <= (most_loaded or len(seats))
        for device in (0, 1):
            here = [seat for seat in present if device in seat.room]
            assert sum(seat.room[device] for seat in here) <= 1 + 1e-6
            phases = [seat.phase for seat in here if seat.phase != "in"]
            assert "loading" not in phases or len(phases) == 1
    for seat in seats:
        seat.longest_wait = max(seat.longest_wait, now - next(iter(seat.waiting), now))


def turn_of(seat):
    return max(TURN_PER_LOAD * seat.takes, SHORTEST_TURN)


@pytest.mark.parametrize("seed", range(40))
def test_models_never_exceed_the_room_and_nobody_starves(seed):
    rng = random.Random(seed)
    places = [(0,), (0,), (1,), (0, 1)]
    seats = [
        model(rng.uniform(0.1, 0.8), rng.choice([0.5, 2, 5]), rng.choice(places), timeout)
        for timeout in rng.choices([2, 600], k=rng.randint(2, 6))
    ]
    resident = Simulated(room={0: 0.2}, takes=0, phase="in")
    rates = {seat: rng.choice([0.01, 0.2, 1]) for seat in (*seats, resident)}

    def asks(seat, _):
        return rng.random() < rates[seat]

    most_loaded = rng.choice([None, 1, 2])
    simulate([*seats, resident], asks, 400, most_loaded, lambda: rng.uniform(0, LONGEST_REQUEST))
    one_round = sum(s.takes + turn_of(s) + LONGEST_REQUEST + UNLOAD + 4 * TICK for s in seats)
    assert max(seat.longest_wait for seat in seats) <= one_round
    assert (resident.phase, resident.longest_wait) == ("in", 0)


@pytest.mark.parametrize("seed", range(10))
def test_busy_models_spend_at_most_a_fifth_of_the_time_loading(seed):
    rng = random.Random(seed)
    seats = [model(takes=rng.choice([1, 3, 10])) for _ in range(rng.randint(2, 4))]

    def one_after_another(seat, now):  # Such a client leaves a gap after each answer.
        return not (seat.waiting or seat.ends) and now >= seat.used_at + 2 * TICK

    simulate(seats, one_after_another, 600)
    assert min(seat.loads for seat in seats) >= max(seat.loads for seat in seats) - 1 > 0
    assert sum((seat.loads - 1) * seat.takes for seat in seats) <= 600 / (1 + TURN_PER_LOAD)


def test_idle_model_gives_way_at_once_and_the_least_recently_used_goes_first():
    seats = old, recent, new = [model(0.4, takes=30) for _ in range(3)]
    times = {old: [0], recent: [0, 62], new: [70]}
    simulate(seats, lambda seat, now: now in times[seat], 110)
    assert [seat.phase for seat in seats] == ["out", "in", "in"]
    assert new.longest_wait <= new.takes + UNLOAD + LONGEST_GAP


def test_model_that_fits_does_not_wait_behind_one_that_does_not():
    seats = busy, large, small = model(takes=20), model(), model(0.1)
    since = {busy: 0, large: 25, small: 30}
    simulate(seats, lambda seat, now: now >= since[seat], 60)
    assert [seat.phase for seat in seats] == ["in", "out", "in"]


def test_new_model_waits_for_the_room_of_one_that_a_reload_has_replaced():
    old, new = Simulated(room={0: 0.9}, takes=0, phase="in", is_retired=True), model()
    simulate([old, new], lambda *_: True, 60)
    assert (old.phase, new.phase) == ("in", "out")
    old.phase = "out"
    assert decide([old, new], 60, None).load == [new]
