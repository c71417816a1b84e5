"""Probes of randomness. Each asks whether some setting makes replies agree or scatter."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations, zip_longest
from statistics import fmean

from endturn.client.check.finding import Finding, ignored, inconclusive, works
from endturn.client.check.subject import Fields, Subject
from endturn.client.endpoint import RefusedError

PROMPT = "Write one surprising sentence on any topic, with no introduction."
TOKENS = 10
FEW, MANY = 3, 6


@dataclass(frozen=True, slots=True)
class Draws:
    """Replies to one prompt. Those that are neither alike nor scattered prove nothing."""

    texts: tuple[str, ...]

    @property
    def distinct(self) -> int:
        return len(set(self.texts))

    @property
    def agreement(self) -> float:
        """How far two replies go before they part. Rounding noise parts them late and rarely."""
        return fmean(shared_start(*pair) for pair in combinations(self.texts, 2))

    @property
    def alike(self) -> bool:
        return self.agreement >= 0.8

    @property
    def scattered(self) -> bool:
        return self.distinct > len(self.texts) * 2 // 3 and self.agreement < 0.5

    def __str__(self) -> str:
        if self.distinct == 1:
            return f"{len(self.texts)} identical replies"
        return f"{self.distinct} different replies in {len(self.texts)}"


def shared_start(one: str, other: str) -> float:
    parted = (index for index, (a, b) in enumerate(zip_longest(one, other)) if a != b)
    return next((index / max(len(one), len(other)) for index in parted), 1.0)


def draw(subject: Subject, fields: Callable[[int], Fields], *, expect_alike: bool) -> Draws:
    """A few replies if they turn out as expected, and more before anything else is concluded."""
    for count in (FEW, MANY):
        replies = (subject.ask(PROMPT, TOKENS, fields(take), take) for take in range(count))
        draws = Draws(tuple(reply.text for reply in replies))
        if draws.distinct == 1 if expect_alike else draws.scattered:
            break
    return draws


def across_seeds(subject: Subject, fields: Fields, *, expect_alike: bool) -> Draws:
    # A new seed each time defeats response caches, and servers whose default seed is fixed.
    return draw(
        subject, lambda take: {**fields, **subject.seeded(take + 1)}, expect_alike=expect_alike
    )


def heat(subject: Subject) -> Fields:
    """The settings under which this server's replies vary the most."""
    hot = subject.accepted(temperature=1.3) or subject.accepted(temperature=1)
    if across_seeds(subject, hot, expect_alike=False).scattered:
        return hot
    # Some checkpoints default to a top_k of 1, under which no temperature can show.
    return {**hot, **subject.accepted(top_k=100), **subject.accepted(top_p=1)}


def hot(subject: Subject) -> Draws:
    return across_seeds(subject, heat(subject), expect_alike=False)


def cold(subject: Subject) -> Draws:
    return across_seeds(subject, {"temperature": 0}, expect_alike=True)


def repeats_itself(subject: Subject) -> bool:
    """A server that cannot would make every setting that narrows the choice look ignored."""
    return bool(subject.accepted(temperature=0)) and cold(subject).alike


def temperature(subject: Subject, name: str) -> Finding:
    low, high = cold(subject), hot(subject)
    evidence = f"{low} at 0, {high} at {heat(subject).get(name, 'the default')}"
    if not any(low.texts):
        return inconclusive("the replies have no text to compare")
    if low.alike and (high.scattered or set(low.texts).isdisjoint(high.texts)):
        return works(evidence)
    if low.scattered and low.agreement < high.agreement + 0.25:
        return ignored(evidence)
    if name in heat(subject) and len({*low.texts, *high.texts}) == 1:
        return ignored(f"{evidence}, all the same text")
    return inconclusive(evidence)


def seed(subject: Subject, name: str) -> Finding:
    fields = {**heat(subject), name: 1}
    same = draw(subject, lambda _: fields, expect_alike=True)
    different = hot(subject)
    if different.distinct == 1 and subject.honours("temperature"):
        return ignored(f"the server samples, yet gave {different} with different seeds")
    if not different.scattered:
        return inconclusive(f"replies hardly vary: {different} with different seeds")
    return judge_narrowing(subject, same, f"{same} with one seed, {different} with different seeds")


def truncation(subject: Subject, name: str, value: float) -> Finding:
    """At this value only the likeliest token is left, however high the temperature."""
    narrowed = across_seeds(subject, {**heat(subject), name: value}, expect_alike=True)
    free = hot(subject)
    if not free.scattered:
        return inconclusive(f"replies hardly vary even without it: {free}")
    return judge_narrowing(subject, narrowed, f"{narrowed} at {value}, {free} without it")


def judge_narrowing(subject: Subject, narrowed: Draws, evidence: str) -> Finding:
    if narrowed.alike:
        return works(evidence)
    if not narrowed.scattered:
        return inconclusive(evidence)
    if repeats_itself(subject):
        return ignored(evidence)
    return inconclusive(f"{evidence}, but the server does not repeat itself at temperature 0")


def n(subject: Subject, name: str) -> Finding:
    fields = {**heat(subject), **subject.seeded(1), name: 2}
    try:
        reply = subject.ask(PROMPT, 4, fields)
    except RefusedError as refusal:
        if hot(subject).scattered:
            raise
        # Servers that support n refuse it when decoding is greedy.
        return inconclusive(f"refused, perhaps because the server does not sample ({refusal})")
    evidence = f"asked for 2 choices, got {reply.choices}"
    if reply.choices == 2:
        return works(evidence)
    # A stream that we left early may have had the second choice still to come.
    return ignored(evidence) if subject.cap else inconclusive(evidence)
