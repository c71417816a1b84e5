"""The promises of a key's rate hold for any order of requests."""

import random

import pytest

from endturn.http.accounts import Accounts, TokenBucket
from endturn.http.auth import Owner
from endturn.http.settings import KeyLimits


@pytest.mark.parametrize("size", [1, 60, 1000, 10**7])
def test_no_period_admits_more_than_the_rate_and_the_stated_wait_is_exact(size):
    rng, now, taken, refusals = random.Random(size), 0.0, [], 0
    bucket = TokenBucket(lambda: now)
    bucket.resize(size)
    for _ in range(400):
        now += rng.choice([0, 0, 0.01, 1, 20, 200]) * rng.random()
        wanted = rng.randint(1, rng.choice([size, size // 10 + 1]))
        if (wait := bucket.seconds_until(wanted)) > 1e-6:
            refusals += 1
            now += wait * 0.9
            assert bucket.level < wanted
            now += wait * 0.1
        assert wanted - size * 1e-6 <= bucket.level <= size
        # A request may end with less than was set aside for it.
        unused = rng.choice([0, rng.randrange(wanted)])
        bucket.take(wanted)
        bucket.take(-unused)
        taken.append((now, wanted - unused))
        total = 0
        for since, tokens in reversed(taken):
            total += tokens
            assert total <= size * (1 + (now - since) / 60 + 1e-6)
    assert refusals


def test_debt_is_paid_before_anything_else_is_admitted():
    bucket = TokenBucket(lambda: 0)
    bucket.resize(600)
    bucket.take(1800)
    assert bucket.seconds_until(100) == 130


def test_usage_outlives_a_change_of_limits():
    def owner(rate):
        return Owner(b"name:web", "web", "", KeyLimits(None, 4, rate))

    accounts = Accounts()
    accounts.of(owner(1)).bucket.take(10**6)
    accounts.of(owner(1)).add_sequences(3, is_batched=False)
    account = accounts.of(owner(2))
    assert account.bucket.size == 2 and account.bucket.level < -999_000
    assert account.free_sequences(is_batched=False) == 1
    assert accounts.of(Owner(b"name:jobs", "jobs", "", KeyLimits(frozenset("m")))) is None
