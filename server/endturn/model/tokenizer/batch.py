"""Tokenize texts with `tokenizers`, or with fastokens where that is quicker and gives the same ids.

fastokens remembers the words that it has seen. That would let one caller learn from timing what
another has sent, and for some tokenizers its memory has no bound in bytes. So it is used only for
tokenizers whose words it keeps per thread, and each call gets a new thread.
"""

import json
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from tokenizers import Tokenizer, models

log = logging.getLogger(__name__)

# For fewer characters than this, a new thread's tables cost more than fastokens saves.
_MIN_FAST_LENGTH = 16_384
# These turn off fastokens' thread pool and its caches of prompts, which all callers would share.
_SETTINGS = {
    "FASTOKENS_BPE_THREADS": "1",
    "FASTOKENS_INPUT_CACHE": "0",
    "FASTOKENS_SEGMENT_CACHE": "0",
}

SAMPLES = (
    "The quick brown fox isn't LAZY, and they'LL say so: camelCase snake_case.",
    " def f(x):\n\t\treturn {'a': [1, 22, 333, 4444, 1234567.89]}  # ok\r\n\n\n        end  ",
    "Grüße, ça va? Привет! 你好\uff0c世界abc。こんにちは 안녕 ",
    "مرحبا नमस्ते e\u0301 🦊👩\u200d🔬 \u00a0½",
)
"""Texts on which a copy of a tokenizer must agree with the original."""
# Libraries class a character by their own version of Unicode. These are Latin-1, the odd spaces
# and cases, and a new letter and digit from each of the versions 14 to 17.
_ODD_CHARACTERS = (
    "".join(map(chr, range(0x20, 0x100)))
    + "\u017f\u01c5\u180e\u200b\u2028\u212a\u3000\ufeff"
    + "\u0870\U00016ac0\U00011f04\U00011f50\U0002ebf0\U000105c0\U00010d40\U00010940\U00011de0"
)


class BatchEncoder:
    """Tokenizes several texts in one call, during which the GIL is released."""

    def __init__(self, tokenizer: Tokenizer, *, tries_fastokens: bool = False) -> None:
        self._tokenizer = tokenizer
        self._fast: Any = _load_fastokens(tokenizer) if tries_fastokens else None
        if self._fast and not self._agree():
            self._fast = None
        if tries_fastokens and not self._fast:
            log.debug("fastokens is not used for this tokenizer.")

    @property
    def has_fastokens(self) -> bool:
        return self._fast is not None

    def encode(self, texts: Sequence[str], add_special_tokens: bool = False) -> list[list[int]]:
        if self._fast and sum(map(len, texts)) >= _MIN_FAST_LENGTH:
            # fastokens refuses a byte that the vocabulary lacks, where `tokenizers` skips it.
            with suppress(ValueError):
                return self._with_fastokens(texts, add_special_tokens)
        return self._with_tokenizers(texts, add_special_tokens)

    def _with_tokenizers(self, texts: Sequence[str], special: bool) -> list[list[int]]:
        # Unlike encode, this skips the offsets.
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=special)
        return [encoding.ids for encoding in encodings]

    def _with_fastokens(self, texts: Sequence[str], special: bool) -> list[list[int]]:
        with ThreadPoolExecutor(1, "fastokens") as thread:
            encodings = thread.submit(self._fast.encode_batch, texts, special).result()
        return [encoding.ids for encoding in encodings]

    def _agree(self) -> bool:
        """Whether both libraries give the same ids for samples of text and for each added token."""
        added = [token.content for token in self._tokenizer.get_added_tokens_decoder().values()]
        texts = [
            *SAMPLES,
            "".join(f"{c}'s a{c}b  {c}123 '{c}t\n" for c in _ODD_CHARACTERS),
            "".join(f"a{token}b {token} \n{token}" for token in added),
        ]
        try:
            return all(
                self._with_fastokens(some, special) == self._with_tokenizers(some, special)
                for some, special in ((texts, False), (SAMPLES, True))
            )
        except ValueError:
            return False


def _load_fastokens(tokenizer: Tokenizer) -> Any:
    """Return fastokens' copy of the tokenizer, or None if there can be none."""
    if not _is_plain_byte_level(tokenizer):
        return None
    os.environ.update(_SETTINGS)
    # Only with a normalizer does fastokens match `normalized` tokens after the others, as it must.
    spec = tokenizer.to_str().replace(
        '"normalizer":null', '"normalizer":{"type":"Sequence","normalizers":[]}', 1
    )
    try:
        import fastokens  # It is not installed on a platform for which it has no wheel.

        # fastokens has scanners for the usual patterns. Any other runs on a regex engine that is
        # not that of `tokenizers`. With this limit that engine fails, and so does the check.
        return fastokens.Tokenizer.from_json_str(spec, pcre2_match_limit=1)
    except (ImportError, ValueError):
        return None


def _is_plain_byte_level(tokenizer: Tokenizer) -> bool:
    """Whether this is BPE on the bytes of words that patterns find, after NFC at most."""
    model = tokenizer.model
    if not isinstance(model, models.BPE) or tokenizer.pre_tokenizer is None:
        return False
    if model.dropout is not None or model.continuing_subword_prefix or model.end_of_word_suffix:
        return False
    if tokenizer.normalizer is not None:
        normalizer = json.loads(tokenizer.normalizer.__getstate__())
        if any(step["type"] != "NFC" for step in normalizer.get("normalizers", [normalizer])):
            return False
    whole = json.loads(tokenizer.pre_tokenizer.__getstate__())
    *splits, last = whole.get("pretokenizers") or [whole]
    return (
        last["type"] == "ByteLevel"
        and not last["add_prefix_space"]
        and all(step["type"] == "Split" for step in splits)
        # Either ByteLevel stands alone with its own pattern, or the steps before it find the words.
        and (last is whole if last["use_regex"] else bool(splits))
    )
