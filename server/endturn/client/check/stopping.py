"""Probes of where a reply ends."""

import re

from endturn.client.check.prober import QUESTION, Prober
from endturn.client.check.report import Finding, Verdict, ignored, inconclusive, works
from endturn.client.check.sampling import PENALTY_TRIALS, TOKEN_IDS, force, forced_token
from endturn.client.reply import ProbeReply

CAP_PROMPT = "Name the seven days of the week in one sentence."
CAP = 4
TURN_TOKENS = 100
EXTRA_TOKENS = 8
# This matches a template's markup, or the bare role name left when special tokens are hidden.
NEXT_TURN = re.compile(
    r"<[|\uff5c][^<>\s]+[|\uff5c]>|<(?:start|end)_of_turn>|</s>|\[/?INST\]"
    r"|(?:^|[.!?])(?:#+ )?(?:system|user|assistant|human|model)(?::|$)",
    re.IGNORECASE | re.MULTILINE,
)


def cap(prober: Prober, name: str) -> Finding:
    """Probe max_tokens or max_completion_tokens."""
    # The other limit cannot be sent as a backstop, because servers refuse the two together.
    reply = prober.send(CAP_PROMPT, 4 * CAP, {**prober.repeatable(), name: CAP})
    evidence = f"a limit of {CAP} gave {prober.quote(reply.text)}"
    # Some servers count the end token, and a word is at least one token.
    if max(reply.tokens or 0, len(reply.text.split())) > CAP + 1:
        if reply.text != reply.answer and len(reply.answer.split()) <= CAP:
            return inconclusive(f"{evidence}, so it may leave reasoning uncounted")
        return ignored(evidence)
    if reply.finish == "length" or reply.tokens == CAP:
        return works(evidence)
    return inconclusive(f"{evidence}, which may be all that the model had to say")


def stop(prober: Prober, name: str) -> Finding:
    prompt, tokens = PENALTY_TRIALS[0]
    plain = prober.ask(prompt, tokens, prober.repeatable()).answer
    word = _inner_word(plain)
    reply = prober.ask(prompt, tokens, {**prober.repeatable(), name: [word or "."]})
    if word is None:
        return inconclusive(f"the answer has no word to stop at: {prober.quote(plain)}")
    before, _, after = reply.answer.partition(word)
    if len(after.split()) > 1:
        return ignored(f"the reply went on past {prober.quote(word)}")
    if reply.stopped and before.strip() == plain.partition(word)[0].strip():
        return works(f"stopping at {prober.quote(word)} left {prober.quote(reply.answer)}")
    return inconclusive(f"the reply took another course and never came to {prober.quote(word)}")


def stop_token_ids(prober: Prober, name: str) -> Finding:
    # The API never shows an id, so the only way to know one in a reply is to force it.
    token = forced_token(prober) if prober.is_working("logit_bias") else None
    if token is None:
        prober.ask(QUESTION, CAP, {name: [TOKEN_IDS[0]]})
        return inconclusive("it is accepted, but testing it takes a working logit_bias")
    plain, reply = force(prober, token), force(prober, token, **{name: [token]})
    if reply.stopped and len(reply.text) < len(plain.text) / 2:
        return works(f"the reply ended at token {token}, which logit_bias forced")
    evidence = (
        f"stopping at token {token}, which logit_bias forced, left {prober.quote(reply.text)}"
    )
    return ignored(evidence) if len(reply.text) >= len(plain.text) else inconclusive(evidence)


def min_tokens(prober: Prober, name: str) -> Finding:
    return _probe_longer(prober, name, _longer_length(prober))


def ignore_eos(prober: Prober, name: str) -> Finding:
    if not prober.cap:
        return inconclusive(
            "not sent, since no limit on length works and nothing would end the reply"
        )
    return _probe_longer(prober, name, True)


def end_of_turn(prober: Prober) -> Finding:
    """Check that an answer ends with its turn, and does not run on into the next one."""
    reply = _short_answer(prober)
    if found := NEXT_TURN.search(reply.answer):
        around = (
            " ".join(reply.answer[: found.start()].split(" ")[-3:]) + reply.answer[found.start() :]
        )
        return Finding(Verdict.RUNS_ON, f"the answer went past its turn: {prober.quote(around)}")
    if reply.stopped:
        return Finding(Verdict.ENDS, f"the answer ended by itself: {prober.quote(reply.answer)}")
    return inconclusive(
        f"no end and no new turn in {TURN_TOKENS} tokens: {prober.quote(reply.text)}"
    )


def _inner_word(text: str) -> str | None:
    """Return the earliest word whose first occurrence has text on both sides."""
    for match in re.finditer(r"(?<= )[^\W\d]{3,}", text):
        if text.find(match[0]) == match.start() and len(text[match.end() :].split()) > 2:
            return match[0]
    return None


def _short_answer(prober: Prober, repeat: int = 0) -> ProbeReply:
    return prober.ask(QUESTION, TURN_TOKENS, prober.repeatable(), repeat)


def _longer_length(prober: Prober) -> int:
    """Return a length past the natural end of the short answer, if it has one."""
    plain = _short_answer(prober)
    return EXTRA_TOKENS + (plain.size if plain.stopped else 0)


def _probe_longer(prober: Prober, name: str, value: object) -> Finding:
    """Probe a parameter that should make the short answer run on past its natural end."""
    plain, length = _short_answer(prober), _longer_length(prober)
    reply = prober.ask(QUESTION, length, {**prober.repeatable(), name: value})
    if not plain.stopped:
        return inconclusive("the answer does not end by itself even without it")
    if reply.stopped and (reply.tokens < length - 1 if reply.tokens else reply.text == plain.text):
        return ignored(
            f"the answer still ended short of {length} tokens: {prober.quote(reply.text)}"
        )
    if _short_answer(prober, repeat=1).text != plain.text:
        return inconclusive("answers vary in length even without it")
    if not reply.stopped or reply.size > plain.size:
        return works(f"an answer of {plain.size} tokens went on to {length}")
    return inconclusive(f"the answer became {prober.quote(reply.text)}")
