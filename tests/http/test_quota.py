"""The promises of a quota hold for any order of requests."""

import random
from types import SimpleNamespace

import pytest

from endturn.http.errors import HttpError
from endturn.http.quota import Quota

SIZE = 60


@pytest.mark.parametrize("owners", [1, 2, 3, 10])
def test_share_is_never_refused_and_the_total_is_bounded(owners):
    rng, quota, loans, refusals = random.Random(owners), Quota(SIZE, "places"), [], 0
    for _ in range(3000):
        if loans and rng.random() < 0.3:
            quota.give_back(*loans.pop(rng.randrange(len(loans))))
            continue
        caller = SimpleNamespace(owner=b"%d" % rng.randrange(owners), is_batched=rng.random() < 0.3)
        amount = rng.choice([1, 2, 5, 20, SIZE])
        alike = [(other.owner, n) for other, n in loans if other.is_batched == caller.is_batched]
        total = sum(n for _, n in alike) + amount
        own = sum(n for owner, n in alike if owner == caller.owner) + amount
        share = SIZE // len({caller.owner, *(owner for owner, _ in alike)})
        try:
            quota.take(caller, amount)
        except HttpError:
            assert total > SIZE and own > share
            refusals += 1
        else:
            assert total <= SIZE * sum(1 / k for k in range(1, owners + 1))
            loans.append((caller, amount))
    assert refusals
