"""Probes of the settings that move logits, and so change a reply that is otherwise steady."""

from endturn.client.check.finding import Finding, ignored, inconclusive, works
from endturn.client.check.subject import Subject
from endturn.client.endpoint import RefusedError
from endturn.client.reply import Reply

# The first is enough for most servers that apply a penalty. An accusation takes all of them.
TRIALS = (
    ("Describe the sea in two sentences.", 16),
    ("Describe a walk in the park in three sentences.", 48),
    ("Explain in three sentences why cats sleep so much.", 48),
)
# Any ids will do that are past the control tokens and inside every vocabulary.
TOKEN_IDS = (1500, 2500)
FORCED_PROMPT = "Write a sentence about the sea."
FORCED_TOKENS = 6


def penalty(subject: Subject, name: str, values: tuple[float, float]) -> Finding:
    """A confident model can shrug off a penalty, but not the matching reward as well."""
    steady = subject.steady()
    unmoved = 0
    for trial, (prompt, tokens) in enumerate(TRIALS):
        plain = subject.ask(prompt, tokens, steady).text
        for value in values if trial else values[:1]:
            try:
                changed = subject.ask(prompt, tokens, {**steady, name: value}).text
            except RefusedError:
                if trial == 0:
                    raise
                return inconclusive(f"{values[0]} changed nothing, and {value} is refused")
            if changed == plain:
                unmoved += repeats_words(plain)
                continue
            plain_again = subject.ask(prompt, tokens, steady, take=1).text
            changed_again = subject.ask(prompt, tokens, {**steady, name: value}, take=1).text
            if plain_again != plain or changed_again == plain:
                return inconclusive("replies vary even without it")
            before, after = map(subject.quote, parting(plain, changed))
            return works(f"at {value}, {before} became {after}")
    if unmoved < len(values):
        return inconclusive("the replies repeat too few words for it to act on")
    return ignored(
        f"{len(TRIALS)} replies were the same without it as at {values[0]} or {values[1]}"
    )


def repeats_words(text: str) -> bool:
    words = text.split()
    return len(words) - len(set(words)) >= 2


def parting(one: str, other: str) -> tuple[str, str]:
    """The first few words in which two texts differ."""
    ones, others = one.split(" "), other.split(" ")
    pairs = enumerate(zip(ones, others, strict=False))
    start = next((index for index, (a, b) in pairs if a != b), 0)
    return " ".join(ones[start : start + 4]), " ".join(others[start : start + 4])


def force(subject: Subject, token: int, **fields: object) -> Reply:
    forcing = {**subject.steady(), "logit_bias": {str(token): 100}}
    return subject.ask(FORCED_PROMPT, FORCED_TOKENS, {**forcing, **fields})


def forced_token(subject: Subject) -> int | None:
    """An id that the model can be made to say over and over."""
    return next((token for token in TOKEN_IDS if stutters(force(subject, token).text)), None)


def stutters(text: str) -> bool:
    # Servers trim the space in front of the first token.
    text = "".join(text.split())
    return any(text[period:] == text[:-period] for period in range(1, len(text) // 3 + 1))


def logit_bias(subject: Subject, name: str) -> Finding:
    if (token := forced_token(subject)) is not None:
        return works(f"+100 on token {token} gave {subject.quote(force(subject, token).text)}")
    texts = [force(subject, token).text for token in TOKEN_IDS]
    evidence = f"+100 on token {TOKEN_IDS[0]} gave {subject.quote(texts[0])}"
    return ignored(evidence) if all(map(str.strip, texts)) else inconclusive(evidence)
