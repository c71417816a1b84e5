"""What embedders and cross-encoders share: tokenizing, truncation and the checkpoint's prompts."""

import asyncio

from tokenizers import normalizers

from endturn.backends.base import Backend, PoolingOptions, Tokenizes
from endturn.core.conversation import Chat
from endturn.core.errors import RequestError, shorten
from endturn.core.objections import Objections
from endturn.engines.base import PoolingEngine
from endturn.generation.prepare.prompts import check_token_ids, too_long
from endturn.model.checkpoint import Checkpoint
from endturn.model.heads import Embedder, Scorer, TextSettings
from endturn.model.tokenizer.codec import Codec, Frame

# The names that sentence-transformers, Cohere and checkpoints give to the two sides of a search.
_QUERY = ("query", "search_query")
_DOCUMENT = ("document", "passage", "corpus", "search_document")
_COHERE_TASKS = ("classification", "clustering")


class PoolingBackend(Backend, Tokenizes):
    """The base of the backends that read a text and generate nothing."""

    engine: PoolingEngine
    context_length: int

    def __init__(self, checkpoint: Checkpoint, engine: PoolingEngine, truncate: int | None) -> None:
        """`truncate` is the operator's default for `truncate_prompt_tokens`."""
        self.engine = engine
        self.checkpoint = checkpoint
        self.task = checkpoint.task
        self.context_length = engine.capabilities.context_length
        self.max_sequences = engine.capabilities.max_sequences
        self._truncate = truncate
        self._vocab_size = checkpoint.vocab_size
        assert isinstance(checkpoint.head, Embedder | Scorer)
        self._text = checkpoint.head.text
        tokenizer = checkpoint.tokenizer.backend_tokenizer
        if self._text.do_lower_case:
            steps = [normalizers.Lowercase(), tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        self._codec = Codec(checkpoint)
        texts = 1 if self.task == "embed" else 2
        self._frames = {special: Frame(tokenizer, texts, special) for special in (True, False)}

    async def tokenize(
        self, source: Chat | str, add_special_tokens: bool | None, objections: Objections, salt: str
    ) -> list[int]:
        if isinstance(source, Chat):
            raise RequestError("messages", "this model takes a prompt, not a chat.")
        special = add_special_tokens is not False
        return await asyncio.to_thread(self._codec.encode_all, source, add_special_tokens=special)

    async def detokenize(self, ids: list[int]) -> str:
        check_token_ids("tokens", ids, self._vocab_size)
        return await asyncio.to_thread(self._codec.decode, ids)

    def _kept_length(self, truncate_to: int | None) -> int:
        """Return the number of tokens to keep of an input.

        Without truncation it is one more than the context, enough to show that an input is too
        long.
        """
        wanted = truncate_to or self._truncate
        if wanted is None:
            return self.context_length + 1
        return self.context_length if wanted == -1 else min(wanted, self.context_length)

    def _head(self, prompt: str, text: str, keep: int, most: int | None) -> list[int]:
        """Encode the prompt and the start of the text. The prompt does not count toward `most`."""
        ids = self._codec.encode_head(prompt + text, keep)
        if most and prompt:
            # A space at the prompt's end usually joins the text's first token.
            most += len(self._codec.encode(prompt.rstrip(" ")))
        return ids[:most]

    def _check(self, param: str, ids: list[int]) -> None:
        if not ids:
            raise RequestError(param, "an input is empty.")
        if len(ids) > self.context_length:
            raise too_long(param, len(ids), self.context_length)
        check_token_ids(param, ids, self._vocab_size)


def choose_prompt(text: TextSettings, options: PoolingOptions, objections: Objections) -> str:
    """Return the prompt that the request names, or else the checkpoint's default."""
    if options.prompt_name is not None:
        return _by_name(text, options.prompt_name)
    if not (kind := options.input_type):
        return text.default_prompt
    if prompt := text.prompts.get(kind):
        return prompt
    if kind in _QUERY + _DOCUMENT and (sides := search_prompts(text)):
        return sides[kind in _DOCUMENT]
    for name, prompt in text.prompts.items():
        if name.lower() == kind.lower():
            return prompt
    known = (*_QUERY, *_DOCUMENT, *_COHERE_TASKS)
    if kind not in known:
        names = ", ".join(dict.fromkeys([*text.prompts, *known]))
        raise RequestError("input_type", f"'{shorten(kind)}' is unknown. Use one of {names}.")
    objections.reject_if_strict("input_type", f"this model has no prompt for '{kind}'.")
    return text.default_prompt


def search_prompts(text: TextSettings) -> tuple[str, str] | None:
    """Return the prompts for a query and for a document, if the checkpoint has either."""
    query, document = (
        next(filter(None, map(text.prompts.get, names)), "") for names in (_QUERY, _DOCUMENT)
    )
    return (query, document) if query or document else None


def _by_name(text: TextSettings, name: str) -> str:
    # A checkpoint with a prompt for one side of a search may leave the other out.
    sides = dict(zip(("query", "document"), search_prompts(text) or (), strict=False))
    prompts = sides | dict(text.prompts)
    if name and name not in prompts:
        way_out = f"Use one of {', '.join(prompts)}." if prompts else "It has none, so remove this."
        raise RequestError("prompt_name", f"this model has no prompt '{shorten(name)}'. {way_out}")
    return prompts.get(name, "")
