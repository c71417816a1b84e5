"""Add each token's text and bytes to an engine's logprobs."""

from endturn.core.chunk import ScoredToken, Token
from endturn.engines.base import Score
from endturn.model.checkpoint import Checkpoint

# JSON has no infinity, and this is the figure that OpenAI sends in its place.
_LOWEST = -9999.0


class TokenLabels:
    def __init__(self, checkpoint: Checkpoint) -> None:
        import xgrammar  # It loads torch, which a remote engine does without.

        # Decoding one token gives text, which loses the bytes of a partial character.
        self._bytes: list[bytes] = xgrammar.TokenizerInfo.from_huggingface(
            checkpoint.tokenizer, stop_token_ids=[0]
        ).decoded_vocab

    def scored(
        self, token_id: int, score: Score | None, alternatives: int | None, offset: int
    ) -> ScoredToken:
        """Label a token and this many alternatives. With None, they are the caller's choice."""
        if score is None:
            return ScoredToken(self._token(token_id, None, 0), [], offset)
        token = self._token(token_id, score.logprob, score.rank)
        if alternatives is None:  # Engines do not rank these.
            top = [token, *(self._token(*pair, 0) for pair in score.top if pair[0] != token_id)]
        else:
            top = [
                self._token(other_id, logprob, rank)
                for rank, (other_id, logprob) in enumerate(score.top[:alternatives], start=1)
            ]
        return ScoredToken(token, top, offset)

    def _token(self, token_id: int, logprob: float | None, rank: int) -> Token:
        # An embedding matrix is often padded past the tokenizer's last id.
        data = self._bytes[token_id] if token_id < len(self._bytes) else b""
        try:
            text = data.decode()
        except UnicodeDecodeError:
            text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        if logprob is not None and not logprob > _LOWEST:
            logprob = _LOWEST
        return Token(token_id, text, data, logprob, rank)
