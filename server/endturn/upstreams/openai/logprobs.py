"""OpenAI's two shapes of logprobs, as scored tokens."""

from collections.abc import Iterator

from endturn.chunk import Token
from endturn.upstreams.transport import Json


def scored_tokens(logprobs: Json) -> Iterator[tuple[Token, list[Token]]]:
    """Each token with its alternatives, from the best down."""
    # The shape does not follow from the route: llama-server uses the chat one on both.
    for entry in logprobs.get("content") or ():
        yield _from_entry(entry), _ranked(list(map(_from_entry, entry.get("top_logprobs") or ())))
    for i, text in enumerate(logprobs.get("tokens") or ()):
        top = logprobs["top_logprobs"][i] if logprobs.get("top_logprobs") else None
        alternatives = [_token(*pair) for pair in (top or {}).items()]
        yield _token(text, logprobs["token_logprobs"][i]), _ranked(alternatives)


def _from_entry(entry: Json) -> Token:
    return _token(entry["token"], entry["logprob"], entry.get("bytes"))


def _token(text: str, logprob: float | None, raw: list[int] | None = None) -> Token:
    # The wire has no ids or ranks, and only prompt_logprobs would show them.
    return Token(id=-1, text=text, bytes=bytes(raw or text.encode()), logprob=logprob, rank=0)


def _ranked(tokens: list[Token]) -> list[Token]:
    possible = [token for token in tokens if token.logprob is not None]
    return sorted(possible, key=lambda token: -(token.logprob or 0))
