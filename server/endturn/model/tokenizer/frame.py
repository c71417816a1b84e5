"""The special tokens that a tokenizer puts around one text, or around and between two."""

from tokenizers import Tokenizer


class Frame:
    """Adds a tokenizer's special tokens to lists of ids, so that texts can be truncated as ids.

    The tokenizer's own truncation is costly: it keeps every piece that it cuts off, and pairs each
    piece of one text with each piece of the other.
    """

    def __init__(self, tokenizer: Tokenizer, texts: int, add_special_tokens: bool = True) -> None:
        sample = tokenizer.encode(*["a"] * texts, add_special_tokens=add_special_tokens)
        places = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
        self._places: list[tuple[int | None, int, int]] = []
        for text, token_id, token_type in places:
            if text is None or text not in [each[0] for each in self._places]:
                self._places.append((text, token_id, token_type))
        self.size = len(self._places) - texts

    def around(self, *texts: list[int]) -> tuple[list[int], list[int]]:
        """Return the ids with the special tokens added, and the token type of each."""
        ids: list[int] = []
        types: list[int] = []
        for text, token_id, token_type in self._places:
            piece = [token_id] if text is None else texts[text]
            ids += piece
            types += [token_type] * len(piece)
        return ids, types
