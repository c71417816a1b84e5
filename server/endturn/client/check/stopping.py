"""Probes of where a reply ends."""

import re

from endturn.client.check.finding import Finding, Verdict, ignored, inconclusive, works
from endturn.client.check.penalties import TOKEN_IDS, TRIALS, force, forced_token
from endturn.client.check.subject import QUESTION, Subject
from endturn.client.reply import Reply

CAP_PROMPT = "Name the seven days of the week in one sentence."
CAP = 4
TURN_TOKENS = 100
EXTRA_TOKENS = 8
# A template's own markup, or the bare role name that is left when special tokens are hidden.
NEXT_TURN = re.compile(
    r"<[|\uff5c][^<>\s]+[|\uff5c]>|<(?:start|end)_of_turn>|</s>|\[/?INST\]"
    r"|(?:^|[.!?])(?:#+ )?(?:system|user|assistant|human|model)(?::|$)",
    re.IGNORECASE | re.MULTILINE,
)


def cap(subject: Subject, name: str) -> Finding:
    # The other cap cannot go along as a backstop: servers refuse the two together.
    reply = subject.send(CAP_PROMPT, 4 * CAP, {**subject.steady(), name: CAP})
    evidence = f"a limit of {CAP} gave {subject.quote(reply.text)}"
    # Some servers count the end token, and a word is at least one token.
    if max(reply.tokens or 0, len(reply.text.split())) > CAP + 1:
        if reply.text != reply.answer and len(reply.answer.split()) <= CAP:
            return inconclusive(f"{evidence}, so it may leave reasoning uncounted")
        return ignored(evidence)
    if reply.finish == "length" or reply.tokens == CAP:
        return works(evidence)
    return inconclusive(f"{evidence}, which may be all that the model had to say")


def stop(subject: Subject, name: str) -> Finding:
    prompt, tokens = TRIALS[0]
    plain = subject.ask(prompt, tokens, subject.steady()).answer
    word = inner_word(plain)
    reply = subject.ask(prompt, tokens, {**subject.steady(), name: [word or "."]})
    if word is None:
        return inconclusive(f"the answer has no word to stop at: {subject.quote(plain)}")
    before, _, after = reply.answer.partition(word)
    if len(after.split()) > 1:
        return ignored(f"the reply went on past {subject.quote(word)}")
    if reply.stopped and before.strip() == plain.partition(word)[0].strip():
        return works(f"stopping at {subject.quote(word)} left {subject.quote(reply.answer)}")
    return inconclusive(f"the reply took another course and never came to {subject.quote(word)}")


def inner_word(text: str) -> str | None:
    """The earliest word that first appears with text on both sides of it."""
    for match in re.finditer(r"(?<= )[^\W\d]{3,}", text):
        if text.find(match[0]) == match.start() and len(text[match.end() :].split()) > 2:
            return match[0]
    return None


def stop_token_ids(subject: Subject, name: str) -> Finding:
    # The API never shows an id, so the only way to know one in a reply is to put it there.
    token = forced_token(subject) if subject.honours("logit_bias") else None
    if token is None:
        subject.ask(QUESTION, CAP, {name: [TOKEN_IDS[0]]})
        return inconclusive("it is accepted, but testing it takes a working logit_bias")
    plain, reply = force(subject, token), force(subject, token, **{name: [token]})
    if reply.stopped and len(reply.text) < len(plain.text) / 2:
        return works(f"the reply ended at token {token}, which logit_bias forced")
    evidence = (
        f"stopping at token {token}, which logit_bias forced, left {subject.quote(reply.text)}"
    )
    return ignored(evidence) if len(reply.text) >= len(plain.text) else inconclusive(evidence)


def short_answer(subject: Subject, take: int = 0) -> Reply:
    return subject.ask(QUESTION, TURN_TOKENS, subject.steady(), take)


def min_tokens(subject: Subject, name: str) -> Finding:
    return prolong(subject, name, length_for(subject))


def ignore_eos(subject: Subject, name: str) -> Finding:
    if not subject.cap:
        return inconclusive(
            "not sent, since no limit on length works and nothing would end the reply"
        )
    return prolong(subject, name, True)


def length_for(subject: Subject) -> int:
    """A length past the natural end of the short answer, if it has one."""
    plain = short_answer(subject)
    return EXTRA_TOKENS + (plain.size if plain.stopped else 0)


def prolong(subject: Subject, name: str, value: object) -> Finding:
    plain, length = short_answer(subject), length_for(subject)
    reply = subject.ask(QUESTION, length, {**subject.steady(), name: value})
    if not plain.stopped:
        return inconclusive("the answer does not end by itself even without it")
    if reply.stopped and (reply.tokens < length - 1 if reply.tokens else reply.text == plain.text):
        return ignored(
            f"the answer still ended short of {length} tokens: {subject.quote(reply.text)}"
        )
    if short_answer(subject, take=1).text != plain.text:
        return inconclusive("answers vary in length even without it")
    if not reply.stopped or reply.size > plain.size:
        return works(f"an answer of {plain.size} tokens went on to {length}")
    return inconclusive(f"the answer became {subject.quote(reply.text)}")


def end_of_turn(subject: Subject) -> Finding:
    reply = short_answer(subject)
    if found := NEXT_TURN.search(reply.answer):
        around = (
            " ".join(reply.answer[: found.start()].split(" ")[-3:]) + reply.answer[found.start() :]
        )
        return Finding(Verdict.RUNS_ON, f"the answer went past its turn: {subject.quote(around)}")
    if reply.stopped:
        return Finding(Verdict.ENDS, f"the answer ended by itself: {subject.quote(reply.answer)}")
    return inconclusive(
        f"no end and no new turn in {TURN_TOKENS} tokens: {subject.quote(reply.text)}"
    )
