"""Build the token ids of a fill-in-the-middle (FIM) prompt."""

from endturn.core.errors import RequestError
from endturn.model.fim import FimFormat
from endturn.model.tokenizer.codec import Codec

NO_FIM = "this model has no fill-in-the-middle tokens."

# Code before the cursor says more about what comes next, so it gets the rest of a tight budget.
_SUFFIX_SHARE = 4
# No token joins this character to the next one.
_LEAD = "☺"


class FimEncoder:
    """Tokenizes the texts around a cursor, and places them between the model's markers.

    Each text is tokenized alone and the markers are added as ids, so a text cannot supply one.
    Of a text far over `limit` tokens, only the part near the cursor is tokenized.
    """

    def __init__(self, codec: Codec, format: FimFormat, limit: int) -> None:
        self.stop_ids = frozenset(token.id for token in format.stop_tokens)
        self._codec = codec
        self._markers = format.markers
        self._limit = limit
        plain, framed = (codec.encode("a", add_special_tokens=each) for each in (False, True))
        self._opening = framed[: framed.index(plain[0])]
        # SentencePiece puts a space before a text. Models were trained with that space before the
        # prefix, but not before the suffix, so something else goes first and is then removed.
        adds_space = codec.tokenizer.id_to_token(plain[0]).startswith(("▁", "Ġ"))
        self._lead = _LEAD if adds_space else ""
        self._lead_length = len(codec.encode(self._lead))
        # Escaping hides added tokens, but a marker may also be a piece of the ordinary vocabulary.
        self._spellings = {
            token.id: [i for c in token.text.replace("▁", " ") for i in self._unspaced(c)]
            for token in format.stop_tokens
            if token.id not in codec.added_ids
        }

    def asks_for_middle(self, ids: list[int]) -> bool:
        """Whether a caller's own prompt has the marker after which the model writes a middle."""
        return self._markers[-1].id in ids

    def encode_prefix(self, text: str, salt: str) -> list[int]:
        text = self._codec.escape_code(text)
        ids = self._codec.encode_tail(text, self._limit, add_special_tokens=False, salt=salt)
        return self._spelt_out(ids)

    def encode_suffix(self, text: str) -> list[int]:
        return self._spelt_out(self._unspaced(self._codec.escape_code(text)))

    def join(
        self, prefix: list[int], suffix: list[int], *, special: bool, keep: int | None = None
    ) -> list[int]:
        """Return the prompt. To fit in `keep` tokens, it loses the text far from the cursor."""
        ids = list(self._opening) if special else []
        if keep is not None:
            if (room := keep - len(ids) - len(self._markers)) < 0:
                reason = f"with a suffix it must be at least {keep - room}, to hold the markers."
                raise RequestError("truncate_prompt_tokens", reason)
            suffix = suffix[: max(room // _SUFFIX_SHARE, room - len(prefix))]
            prefix = prefix[max(len(prefix) + len(suffix) - room, 0) :]
        texts = {"prefix": prefix, "suffix": suffix, None: []}
        for marker in self._markers:
            ids += [marker.id, *texts[marker.before]]
        return ids

    def _unspaced(self, text: str) -> list[int]:
        return self._codec.encode_head(self._lead + text, self._limit)[self._lead_length :]

    def _spelt_out(self, ids: list[int]) -> list[int]:
        if self._spellings.keys().isdisjoint(ids):
            return ids
        return [each for i in ids for each in self._spellings.get(i, (i,))]
