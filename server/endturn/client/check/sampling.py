"""Probes of the parameters that change which tokens are chosen.

The probes of randomness test whether a setting makes replies agree or scatter. The probes of
penalties and biases test whether it changes a reply that is otherwise repeatable.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations, zip_longest
from statistics import fmean

from endturn.client.check.prober import Fields, Prober
from endturn.client.check.report import Finding, ignored, inconclusive, works
from endturn.client.endpoint import RefusedError
from endturn.client.reply import ProbeReply

_PROMPT = "Write one surprising sentence on any topic, with no introduction."
_TOKENS = 10
_FEW, _MANY = 3, 6
# The first trial is enough for most servers that apply a penalty. "ignored" needs all of them.
PENALTY_TRIALS = (
    ("Describe the sea in two sentences.", 16),
    ("Describe a walk in the park in three sentences.", 48),
    ("Explain in three sentences why cats sleep so much.", 48),
)
# These ids are past the control tokens and inside every vocabulary.
TOKEN_IDS = (1500, 2500)
_FORCED_PROMPT = "Write a sentence about the sea."
_FORCED_TOKENS = 6


def temperature(prober: Prober, name: str) -> Finding:
    low, high = _cold_samples(prober), _hot_samples(prober)
    evidence = f"{low} at 0, {high} at {_hot_fields(prober).get(name, 'the default')}"
    if not any(low.texts):
        return inconclusive("the replies have no text to compare")
    if low.alike and (high.scattered or set(low.texts).isdisjoint(high.texts)):
        return works(evidence)
    if low.scattered and low.agreement < high.agreement + 0.25:
        return ignored(evidence)
    if name in _hot_fields(prober) and len({*low.texts, *high.texts}) == 1:
        return ignored(f"{evidence}, all the same text")
    return inconclusive(evidence)


def seed(prober: Prober, name: str) -> Finding:
    fields = {**_hot_fields(prober), name: 1}
    same = _sample(prober, lambda _: fields, expect_alike=True)
    different = _hot_samples(prober)
    if different.distinct == 1 and prober.is_working("temperature"):
        return ignored(f"the server samples, yet gave {different} with different seeds")
    if not different.scattered:
        return inconclusive(f"replies hardly vary: {different} with different seeds")
    return _judge_narrowing(prober, same, f"{same} with one seed, {different} with different seeds")


def truncation(prober: Prober, name: str, value: float) -> Finding:
    """Probe top_p, top_k or min_p with a `value` that leaves only the likeliest token."""
    narrowed = _across_seeds(prober, {**_hot_fields(prober), name: value}, expect_alike=True)
    free = _hot_samples(prober)
    if not free.scattered:
        return inconclusive(f"replies hardly vary even without it: {free}")
    return _judge_narrowing(prober, narrowed, f"{narrowed} at {value}, {free} without it")


def n(prober: Prober, name: str) -> Finding:
    fields = {**_hot_fields(prober), **prober.seeded(1), name: 2}
    try:
        reply = prober.ask(_PROMPT, 4, fields)
    except RefusedError as refusal:
        if _hot_samples(prober).scattered:
            raise
        # Servers that support n refuse it when decoding is greedy.
        return inconclusive(f"refused, perhaps because the server does not sample ({refusal})")
    evidence = f"asked for 2 choices, got {reply.choices}"
    if reply.choices == 2:
        return works(evidence)
    # If we closed the stream early, the second choice may have been still to come.
    return ignored(evidence) if prober.cap else inconclusive(evidence)


def penalty(prober: Prober, name: str, values: tuple[float, float]) -> Finding:
    """Probe a penalty with two values. A confident model may resist one, but not its opposite."""
    repeatable = prober.repeatable()
    unchanged = 0
    for trial, (prompt, tokens) in enumerate(PENALTY_TRIALS):
        plain = prober.ask(prompt, tokens, repeatable).text
        for value in values if trial else values[:1]:
            try:
                changed = prober.ask(prompt, tokens, {**repeatable, name: value}).text
            except RefusedError:
                if trial == 0:
                    raise
                return inconclusive(f"{values[0]} changed nothing, and {value} is refused")
            if changed == plain:
                unchanged += _repeats_words(plain)
                continue
            plain_again = prober.ask(prompt, tokens, repeatable, repeat=1).text
            changed_again = prober.ask(prompt, tokens, {**repeatable, name: value}, repeat=1).text
            if plain_again != plain or changed_again == plain:
                return inconclusive("replies vary even without it")
            before, after = map(prober.quote, _first_difference(plain, changed))
            return works(f"at {value}, {before} became {after}")
    if unchanged < len(values):
        return inconclusive("the replies repeat too few words for it to act on")
    return ignored(
        f"{len(PENALTY_TRIALS)} replies were the same without it as at {values[0]} or {values[1]}"
    )


def logit_bias(prober: Prober, name: str) -> Finding:
    if (token := forced_token(prober)) is not None:
        return works(f"+100 on token {token} gave {prober.quote(force(prober, token).text)}")
    texts = [force(prober, token).text for token in TOKEN_IDS]
    evidence = f"+100 on token {TOKEN_IDS[0]} gave {prober.quote(texts[0])}"
    return ignored(evidence) if all(map(str.strip, texts)) else inconclusive(evidence)


def force(prober: Prober, token: int, **fields: object) -> ProbeReply:
    """Get a reply with `logit_bias` set to force this token."""
    forcing = {**prober.repeatable(), "logit_bias": {str(token): 100}}
    return prober.ask(_FORCED_PROMPT, _FORCED_TOKENS, {**forcing, **fields})


def forced_token(prober: Prober) -> int | None:
    """Return a token id that `logit_bias` makes the model repeat, if there is one."""
    return next((token for token in TOKEN_IDS if _is_periodic(force(prober, token).text)), None)


@dataclass(frozen=True, slots=True)
class _Samples:
    """Replies to one prompt. If they are neither alike nor scattered, they prove nothing."""

    texts: tuple[str, ...]

    @property
    def distinct(self) -> int:
        return len(set(self.texts))

    @property
    def agreement(self) -> float:
        """The mean shared prefix of two replies. Rounding noise splits them late and rarely."""
        return fmean(_shared_prefix(*pair) for pair in combinations(self.texts, 2))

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


def _shared_prefix(one: str, other: str) -> float:
    """Return the common prefix's length, as a fraction of the longer text."""
    differing = (index for index, (a, b) in enumerate(zip_longest(one, other)) if a != b)
    return next((index / max(len(one), len(other)) for index in differing), 1.0)


def _sample(prober: Prober, fields: Callable[[int], Fields], *, expect_alike: bool) -> _Samples:
    """Get a few replies, and get more if those are not as expected."""
    for count in (_FEW, _MANY):
        replies = (prober.ask(_PROMPT, _TOKENS, fields(repeat), repeat) for repeat in range(count))
        samples = _Samples(tuple(reply.text for reply in replies))
        if samples.distinct == 1 if expect_alike else samples.scattered:
            break
    return samples


def _across_seeds(prober: Prober, fields: Fields, *, expect_alike: bool) -> _Samples:
    # A new seed each time defeats response caches, and servers whose default seed is fixed.
    return _sample(
        prober, lambda repeat: {**fields, **prober.seeded(repeat + 1)}, expect_alike=expect_alike
    )


def _hot_fields(prober: Prober) -> Fields:
    """Return the settings under which this server's replies vary the most."""
    hot = prober.accepted(temperature=1.3) or prober.accepted(temperature=1)
    if _across_seeds(prober, hot, expect_alike=False).scattered:
        return hot
    # Some checkpoints default to a top_k of 1, which hides the effect of any temperature.
    return {**hot, **prober.accepted(top_k=100), **prober.accepted(top_p=1)}


def _hot_samples(prober: Prober) -> _Samples:
    return _across_seeds(prober, _hot_fields(prober), expect_alike=False)


def _cold_samples(prober: Prober) -> _Samples:
    return _across_seeds(prober, {"temperature": 0}, expect_alike=True)


def _is_deterministic(prober: Prober) -> bool:
    """Check that greedy replies agree. If not, every narrowing setting would look ignored."""
    return bool(prober.accepted(temperature=0)) and _cold_samples(prober).alike


def _judge_narrowing(prober: Prober, narrowed: _Samples, evidence: str) -> Finding:
    if narrowed.alike:
        return works(evidence)
    if not narrowed.scattered:
        return inconclusive(evidence)
    if _is_deterministic(prober):
        return ignored(evidence)
    return inconclusive(f"{evidence}, but the server does not repeat itself at temperature 0")


def _repeats_words(text: str) -> bool:
    words = text.split()
    return len(words) - len(set(words)) >= 2


def _first_difference(one: str, other: str) -> tuple[str, str]:
    """Return a few words of each text, from where they first differ."""
    ones, others = one.split(" "), other.split(" ")
    pairs = enumerate(zip(ones, others, strict=False))
    start = next((index for index, (a, b) in pairs if a != b), 0)
    return " ".join(ones[start : start + 4]), " ".join(others[start : start + 4])


def _is_periodic(text: str) -> bool:
    # Servers trim the space in front of the first token.
    text = "".join(text.split())
    return any(text[period:] == text[:-period] for period in range(1, len(text) // 3 + 1))
