"""Probes whose effect is visible in a single reply: logprobs, JSON output and unknown fields."""

from endturn.client.check.prober import QUESTION, Prober
from endturn.client.check.report import Finding, Verdict, ignored, inconclusive, works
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


def logprobs(prober: Prober, name: str) -> Finding:
    reply = prober.ask(QUESTION, 4, {**prober.repeatable(), name: True})
    if reply.alternatives:
        return works(f"{len(reply.alternatives)} tokens came with a logprob")
    if reply.answer:
        return ignored("the reply has no logprobs")
    return inconclusive("the reply has no answer text to carry logprobs")


def top_logprobs(prober: Prober, name: str) -> Finding:
    if not prober.is_working("logprobs"):
        return inconclusive("testing it takes a working logprobs")
    # Two counts are tried, since a server's default could equal either one.
    fields = {**prober.seeded(1), "logprobs": True}
    few, many = (
        max(prober.ask(QUESTION, 4, {**fields, name: count}).alternatives, default=0)
        for count in (2, 5)
    )
    evidence = f"asked for 2 and 5 alternatives, got {few} and {many}"
    if few < many:
        return works(evidence)
    # A server that lists only the tokens left after truncation may have had no more to show.
    return inconclusive(evidence) if many in (1, 2) else ignored(evidence)


def response_format(prober: Prober, name: str) -> Finding:
    wanted = {
        "type": "json_schema",
        "json_schema": {"name": "pet", "strict": True, "schema": SCHEMA},
    }
    reply = prober.ask(QUESTION, 24, {**prober.repeatable(), name: wanted})
    evidence = f"a JSON schema gave {prober.quote(reply.answer)}"
    # Grammars allow any whitespace, and a model can spend all its tokens on that.
    compact = "".join(reply.answer.split())
    if compact.startswith(CONFORMING[: len('{"pet"')]):
        return works(evidence)
    is_reasoning = compact.startswith("<")  # A grammar may start only after the reasoning.
    if is_reasoning or CONFORMING.startswith(compact):
        return inconclusive(evidence)
    return ignored(evidence)


def unknown_fields(prober: Prober) -> Finding:
    try:
        prober.ask(QUESTION, 4, {UNKNOWN_FIELD: 1})
    except RefusedError as refusal:
        return Finding(Verdict.REFUSED, str(refusal))
    if UNKNOWN_FIELD in prober.endpoint.ignored_fields:
        return ignored(f"'{UNKNOWN_FIELD}' was served, and named in X-Endturn-Ignored")
    return Finding(Verdict.SWALLOWED, f"'{UNKNOWN_FIELD}' was served without a word")
