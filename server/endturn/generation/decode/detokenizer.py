"""Convert token ids to text one at a time, without ever splitting a character."""

from collections.abc import Set

from tokenizers.decoders import DecodeStream

from endturn.model.tokenizer.codec import Codec

# This much of the prompt lets the first token keep its leading space.
_CONTEXT_TOKENS = 5
# Each step decodes all that is pending, so a run of broken bytes must not grow without bound.
_MAX_PENDING = 32


class Detokenizer:
    __slots__ = ("_after_special", "_codec", "_hidden", "_pending", "_spaced", "_stream")

    def __init__(
        self, codec: Codec, context: list[int], hidden: Set[int], *, spaced: bool = False
    ) -> None:
        """`hidden` ids give no text. `spaced` puts a space between adjacent special tokens."""
        self._codec = codec
        self._hidden = hidden
        self._spaced = spaced
        self._after_special = False
        self._pending: list[int] = []
        context = [] if codec.is_byte_level else context[-_CONTEXT_TOKENS:]
        if context and codec.decode(context).endswith("\ufffd"):
            context = []  # The stream would repeat the prompt's unfinished character.
        self._stream = DecodeStream(ids=context, skip_special_tokens=False)

    def step(self, token_id: int) -> str:
        if token_id in self._hidden:
            return ""
        known = None if self._pending else self._codec.whole_texts.get(token_id)
        text = known or self._decode(token_id)
        if self._spaced:
            was_special = self._after_special
            self._after_special = token_id in self._codec.special_ids
            if was_special and self._after_special:
                return " " + text
        return text

    def _decode(self, token_id: int) -> str:
        try:
            text: str | None = self._stream.step(self._codec.tokenizer, token_id)
        except Exception:  # tokenizers raises a bare Exception if a token changes earlier text.
            self._pending.append(token_id)
            return self.flush()
        if text is None:
            self._pending.append(token_id)
            return self.flush() if len(self._pending) > _MAX_PENDING else ""
        if self._pending:
            self._pending = []
        elif self._codec.is_byte_level:
            self._codec.whole_texts[token_id] = text
        return text

    def flush(self) -> str:
        """Return what is left of an unfinished character."""
        if not self._pending:
            return ""
        pending, self._pending = self._pending, []
        self._stream = DecodeStream(skip_special_tokens=False)
        return self._codec.decode(pending)
