"""Tokenize prompts so that a caller's text can never act as a control token."""

import itertools
import logging
import marshal
import re
import secrets
from collections.abc import Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, normalizers

from endturn.core.errors import RequestError
from endturn.model.chat.adapt.apply import TemplateMessage
from endturn.model.chat.samples import ANSWER, QUESTION, assistant, user
from endturn.model.chat.template import EncodedText
from endturn.model.checkpoint import Checkpoint
from endturn.model.tokenizer.batch import BatchEncoder
from endturn.model.tokenizer.pieces import PieceEncoder

log = logging.getLogger(__name__)

# Ordinary text has about four characters a token, so this window almost never needs to grow.
_WINDOW_CHARS_PER_TOKEN = 8
# A cut through the text can only disturb the few tokens next to it.
_CUT_MARGIN = 64
_MAX_TOKENS = 2**18
_MIN_CACHED_LENGTH = 2048


class Codec:
    """Tokenizes and decodes text, and escapes the control tokens in a caller's text.

    A template mixes its own control tokens with the caller's text in one string. To tell them
    apart, a random number (the wedge) is inserted into each control token that the caller wrote.
    The tokenizer then does not match the token, and its normalizer removes the wedge, so the ids
    are exactly those of the plain text.

    `tries_fastokens` spends time and memory at start-up to make long texts quicker.
    """

    def __init__(
        self, checkpoint: Checkpoint, cache_bytes: int = 0, *, tries_fastokens: bool = False
    ) -> None:
        self.tokenizer: Tokenizer = checkpoint.tokenizer.backend_tokenizer
        self._max_tokens = max(checkpoint.context_length or 0, _MAX_TOKENS)
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.tokenizer.encode_special_tokens = False
        added: dict[int, AddedToken] = self.tokenizer.get_added_tokens_decoder()
        self.added_ids = frozenset(added)
        self.vocab_size = max(self.tokenizer.get_vocab().values()) + 1
        """The tokenizer's vocabulary size. The model's may be larger or smaller."""
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        self.special_texts = _any_of([token for token in added.values() if token.special])
        self.is_byte_level = isinstance(self.tokenizer.decoder, decoders.ByteLevel)
        """Whether a token stands for the same bytes wherever it appears."""
        self.whole_texts: dict[int, str] = {}
        """A cache of the text of byte-level tokens that hold only whole characters."""

        ends = {token.id for token in checkpoint.end_tokens}
        self.other_end_ids = frozenset(ends - {checkpoint.tokenizer.eos_token_id})
        """The end tokens besides the tokenizer's own end of text."""
        structural = [t for i, t in added.items() if t.special or i in ends]
        written = _text_written_by_template(checkpoint)
        markup = [t for t in added.values() if t.content.strip() and t.content in written]
        # Past replies keep markup such as <think>: the model wrote it, and templates look for it.
        self._in_replies = _any_of(structural)
        self._elsewhere = _any_of(structural + markup)
        # Fill-in-the-middle tokens that are not special stay tokens in a chat, where some models
        # are meant to get them.
        fim_ids = [token.id for token in checkpoint.fim.stop_tokens] if checkpoint.fim else []
        controls = structural + markup + [added[i] for i in fim_ids if i in added]
        self._in_code = _any_of(controls) if fim_ids else self._elsewhere
        self._in_utf8 = re.compile(self._elsewhere.pattern.encode())
        self._wedge = str(10**23 + secrets.randbelow(10**23))
        self._plain = BatchEncoder(self.tokenizer, tries_fastokens=tries_fastokens)
        self._unwedging = BatchEncoder(_remover_of(self._wedge, self.tokenizer, controls))
        self._pieces = PieceEncoder(self.tokenizer, markup, cache_bytes) if cache_bytes else None
        if self._pieces and markup and not self._pieces.can_cut:
            log.info("Prompts cannot be split safely for this tokenizer, so tokens are not cached.")

    def escape_messages(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        if not self._may_need_escaping(messages):
            return messages
        return [
            self.escape(m, self._in_replies if m["role"] == "assistant" else self._elsewhere)
            for m in messages
        ]

    def escape_control_tokens(self, value: Any) -> Any:
        return self.escape(value, self._elsewhere) if self._may_need_escaping(value) else value

    def escape_code(self, text: str) -> str:
        """Escape a text that goes between fill-in-the-middle markers."""
        return str(self.escape(text, self._in_code))

    def _may_need_escaping(self, value: Any) -> bool:
        """Search all the value's strings at once, which is far quicker than walking it."""
        try:
            # marshal copies each string as UTF-8, where JSON would look at every character.
            return self._in_utf8.search(marshal.dumps(value)) is not None
        except ValueError:  # It has a type of its own, or is nested too deeply.
            return True

    def escape(self, value: Any, controls: re.Pattern[str]) -> Any:
        """Hide each match in the value's strings from the template and from the added tokens."""
        if isinstance(value, str):
            return controls.sub(lambda found: found[0][0] + self._wedge + found[0][1:], value)
        if isinstance(value, dict):
            return {self.escape(k, controls): self.escape(v, controls) for k, v in value.items()}
        if isinstance(value, list):
            return [self.escape(item, controls) for item in value]
        return value

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return self._encoder_for(text).encode([text], add_special_tokens)[0]

    def _encoder_for(self, text: str) -> BatchEncoder:
        return self._unwedging if self._wedge in text else self._plain

    def encode_tail(
        self, text: str, limit: int, *, add_special_tokens: bool, salt: str | None = None
    ) -> list[int]:
        """Tokenize a text. Of one far over `limit`, return just over `limit` ids from the end.

        Tokenizing takes a hundred times the text's size in memory, which would be wasted on a
        prompt that will be refused or truncated.
        """
        if isinstance(text, EncodedText):
            opening = self.encode("", add_special_tokens=add_special_tokens)
            return opening + (self._without_wedges(text.ids) if self._wedge in text else text.ids)
        window = (limit + _CUT_MARGIN) * _WINDOW_CHARS_PER_TOKEN
        if self._pieces and not add_special_tokens and _MIN_CACHED_LENGTH <= len(text) <= window:
            return self._pieces.encode(self._encoder_for(text), text, salt)
        while True:
            ids = self.encode(text[-window:], add_special_tokens=add_special_tokens)
            if window >= len(text) or len(ids) > limit + _CUT_MARGIN:
                return ids
            window *= 2

    def _without_wedges(self, ids: list[int]) -> list[int]:
        """Tokenize again each stretch between added tokens in which a renderer left a wedge."""
        clean: list[int] = []
        for _, group in itertools.groupby(ids, self.added_ids.__contains__):
            stretch = list(group)
            text = self.decode(stretch)
            clean += self.encode(text) if self._wedge in text else stretch
        return clean

    def encode_all(
        self, text: str, *, add_special_tokens: bool, salt: str | None = None
    ) -> list[int]:
        """Tokenize a whole text, even one far longer than the context, as counting requires."""
        ids = self.encode_tail(
            text, self._max_tokens, add_special_tokens=add_special_tokens, salt=salt
        )
        if len(ids) > self._max_tokens:
            reason = f"The text has over {self._max_tokens} tokens. Send it in pieces."
            raise RequestError(None, reason, code="limit_exceeded")
        return ids

    def join_around(self, texts: Sequence[str], placeholders: Sequence[str]) -> str:
        """Join the texts with a placeholder between each two, for an engine to find by its ids.

        A placeholder need not be a token, so it could merge with its neighbours. vLLM would then
        search for it by decoding and tokenizing the prompt again, which turns a caller's words into
        control tokens. A caller could also write it. Such a prompt is tokenized here, in parts.
        """
        pairs = list(itertools.zip_longest(texts, placeholders, fillvalue=""))
        whole = "".join(text + placeholder for text, placeholder in pairs)
        own = {placeholder: self.encode(placeholder) for placeholder in set(placeholders)}
        quoted = [each for each in own if any(each in text for text in texts)]
        if not quoted and all({ids[0], ids[-1]} <= self.added_ids for ids in own.values()):
            return whole
        ids: list[int] = []
        for text, placeholder in pairs:
            part = self.encode_all(text, add_special_tokens=False)
            for each in quoted:
                part = _replace(part, own[each], self._encode_differently(each))
            ids += part + own.get(placeholder, [])
        return EncodedText(whole, ids)

    def _encode_differently(self, text: str) -> list[int]:
        """Tokenize the text to ids other than its usual ones, if that is possible."""
        usual = self.encode(text)
        cuts = (self.encode(text[:i]) + self.encode(text[i:]) for i in range(1, len(text)))
        return next((ids for ids in cuts if ids != usual), usual)

    def encode_head(self, text: str, limit: int) -> list[int]:
        """Tokenize a text. Of one far over `limit`, return just over `limit` ids from the start."""
        window = (limit + _CUT_MARGIN) * _WINDOW_CHARS_PER_TOKEN
        while True:
            ids = self.encode(text[:window])
            if window >= len(text) or len(ids) > limit + _CUT_MARGIN:
                return ids
            window *= 2

    def decode(self, ids: list[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)
        return text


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


def _replace(ids: list[int], old: list[int], new: list[int]) -> list[int]:
    replaced: list[int] = []
    for token in ids:
        replaced.append(token)
        if token == old[-1] and replaced[-len(old) :] == old:
            replaced[-len(old) :] = new
    return replaced


def _text_written_by_template(checkpoint: Checkpoint) -> str:
    if (template := checkpoint.template) is None:
        return ""
    # A template may build a token from pieces, so its output counts as well as its source.
    sample = template.probe([user(QUESTION), assistant(ANSWER), user(QUESTION)])
    return template.source + template.tool_source + (sample or "")


def _any_of(tokens: list[AddedToken]) -> re.Pattern[str]:
    texts = sorted({t.content for t in tokens if len(t.content) > 1}, key=len, reverse=True)
    # Grouping by the first two characters keeps the regex fast with thousands of reserved tokens.
    tails: dict[str, list[str]] = {}
    for text in texts:
        tails.setdefault(text[:2], []).append(re.escape(text[2:]))
    groups = (f"{re.escape(head)}(?:{'|'.join(rest)})" for head, rest in tails.items())
    return re.compile("|".join(groups) or r"(?!)")


def _remover_of(wedge: str, original: Tokenizer, controls: list[AddedToken]) -> Tokenizer:
    """Return a copy of the tokenizer whose normalizer removes the wedge."""
    tokenizer = Tokenizer.from_str(original.to_str())
    steps = [normalizers.Replace(wedge, ""), tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    # A token that is matched after normalization would have lost its wedge by then.
    tokenizer.add_tokens(
        [
            AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
            for t in controls
            if t.normalized
        ]
    )
    return tokenizer
