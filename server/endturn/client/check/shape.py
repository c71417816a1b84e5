"""Probes whose effect shows in the shape of a single reply."""

from endturn.client.check.finding import Finding, Verdict, ignored, inconclusive, works
from endturn.client.check.subject import QUESTION, Subject
from endturn.client.endpoint import RefusedError

UNKNOWN_FIELD = "no_such_parameter"
# No model would answer the question like this unprompted.
SCHEMA = {
    "type": "object",
    "properties": {"pet": {"type": "string", "enum": ["owl"]}},
    "required": ["pet"],
    "additionalProperties": False,
}
CONFORMING = '{"pet":"owl"}'


def logprobs(subject: Subject, name: str) -> Finding:
    reply = subject.ask(QUESTION, 4, {**subject.steady(), name: True})
    if reply.alternatives:
        return works(f"{len(reply.alternatives)} tokens came with a logprob")
    if reply.answer:
        return ignored("the reply has no logprobs")
    return inconclusive("the reply has no answer text to carry logprobs")


def top_logprobs(subject: Subject, name: str) -> Finding:
    if not subject.honours("logprobs"):
        return inconclusive("testing it takes a working logprobs")
    # Two counts, since a server's default could equal either.
    fields = {**subject.seeded(1), "logprobs": True}
    few, many = (
        max(subject.ask(QUESTION, 4, {**fields, name: count}).alternatives, default=0)
        for count in (2, 5)
    )
    evidence = f"asked for 2 and 5 alternatives, got {few} and {many}"
    if few < many:
        return works(evidence)
    # A server that lists only the tokens left after truncation may have had no more to show.
    return inconclusive(evidence) if many in (1, 2) else ignored(evidence)


def response_format(subject: Subject, name: str) -> Finding:
    wanted = {
        "type": "json_schema",
        "json_schema": {"name": "pet", "strict": True, "schema": SCHEMA},
    }
    reply = subject.ask(QUESTION, 24, {**subject.steady(), name: wanted})
    evidence = f"a JSON schema gave {subject.quote(reply.answer)}"
    # Grammars allow any whitespace, and a model can spend all its tokens on that.
    compact = "".join(reply.answer.split())
    if compact.startswith(CONFORMING[: len('{"pet"')]):
        return works(evidence)
    thinking = compact.startswith("<")  # A grammar may start only after the reasoning.
    if thinking or CONFORMING.startswith(compact):
        return inconclusive(evidence)
    return ignored(evidence)


def unknown_fields(subject: Subject) -> Finding:
    try:
        subject.ask(QUESTION, 4, {UNKNOWN_FIELD: 1})
    except RefusedError as refusal:
        return Finding(Verdict.REFUSED, str(refusal))
    if UNKNOWN_FIELD in subject.endpoint.admitted:
        return ignored(f"'{UNKNOWN_FIELD}' was served, and named in X-Endturn-Ignored")
    return Finding(Verdict.SWALLOWED, f"'{UNKNOWN_FIELD}' was served without a word")
