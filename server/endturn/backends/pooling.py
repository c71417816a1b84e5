"""What embedders and cross-encoders share: tokenizing, truncation and the checkpoint's prompts."""

import asyncio
from functools import cached_property

from tokenizers import normalizers

from endturn.backends.base import Backend, PoolingOptions, Tokenizes
from endturn.core.conversation import Chat
from endturn.core.errors import RequestError, shorten
from endturn.core.metering import current_meter
from endturn.core.objections import Objections, unsupported_error
from endturn.core.request import Task
from endturn.engines.base import Encoded, PoolingEngine
from endturn.generation.prepare.chats import ChatRenderer
from endturn.generation.prepare.prompts import check_token_ids, too_long
from endturn.generation.run.pacing import pool_paced
from endturn.model.checkpoint import Checkpoint
from endturn.model.heads import Embedder, Scorer, TextSettings
from endturn.model.tokenizer.codec import Codec, Frame

# The names that sentence-transformers, Cohere and checkpoints give to the two sides of a search.
_QUERY = ("query", "search_query")
_DOCUMENT = ("document", "passage", "corpus", "search_document")
_COHERE_TASKS = ("classification", "clustering")
# Padded all at once, the inputs of a small body could take gigabytes with a long context.
_PADDED_AT_ONCE = 16


class ReadingBackend(Backend, Tokenizes):
    """The base of the backends that read a text and generate nothing."""

    engine: PoolingEngine
    context_length: int

    def __init__(self, checkpoint: Checkpoint, engine: PoolingEngine, task: Task) -> None:
        self.engine = engine
        self.checkpoint = checkpoint
        self.task = task
        self.context_length = engine.capabilities.context_length
        self.max_sequences = engine.capabilities.max_sequences
        self._vocab_size = checkpoint.vocab_size
        self._codec = Codec(checkpoint)
        self._template = checkpoint.template
        self._format = checkpoint.format

    async def tokenize(
        self, source: Chat | str, add_special_tokens: bool | None, objections: Objections, salt: str
    ) -> list[int]:
        if isinstance(source, Chat):
            source = await asyncio.to_thread(self._render, source, objections)
            add_special_tokens = bool(add_special_tokens)  # A template writes its own.
        special = add_special_tokens is not False
        return await asyncio.to_thread(self._codec.encode_all, source, add_special_tokens=special)

    async def detokenize(self, ids: list[int]) -> str:
        check_token_ids("tokens", ids, self._vocab_size)
        return await asyncio.to_thread(self._codec.decode, ids)

    @cached_property
    def _chats(self) -> ChatRenderer:
        return ChatRenderer(self._codec, self._template, self._format, {})

    def _render(self, chat: Chat, objections: Objections) -> str:
        if self._template is None:
            reason = "this model has no chat template. Send text, or give it a --chat-template."
            raise RequestError("messages", reason, code="no_chat_template")
        for message in chat.messages:
            if not isinstance(message.content, str):
                raise unsupported_error(f"{message.path}.content", "this model reads only text.")
        return self._chats.render(chat, objections)


class PoolingBackend(ReadingBackend):
    """The base of the embedders and cross-encoders whose inputs endturn prepares itself."""

    def __init__(self, checkpoint: Checkpoint, engine: PoolingEngine, truncate: int | None) -> None:
        """`truncate` is the operator's default for `truncate_prompt_tokens`."""
        assert isinstance(checkpoint.head, Embedder | Scorer)
        self._text = checkpoint.head.text
        tokenizer = checkpoint.tokenizer.backend_tokenizer
        if self._text.do_lower_case:
            steps = [normalizers.Lowercase(), tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        super().__init__(checkpoint, engine, checkpoint.task)
        self._truncate = truncate
        self._pad_id: int | None = checkpoint.tokenizer.pad_token_id
        texts = 1 if self.task == "embed" else 2
        self._frames = {special: Frame(tokenizer, texts, special) for special in (True, False)}

    async def _pool(
        self, batch: list[Encoded], options: PoolingOptions, objections: Objections
    ) -> tuple[list[list[float]], int]:
        """Return the engine's output for each input, and the number of tokens that it read."""
        if options.pads and self._pad_id is None:
            objections.reject_unless_warn("padding", "this model's tokenizer has no pad token.")
        if options.priority and "priority" not in self.engine.capabilities.params:
            reason = "it needs the vllm engine, started with --scheduling-policy priority."
            objections.reject_if_strict("priority", reason)
        elif options.priority:
            batch = [each._replace(priority=options.priority) for each in batch]
        pads = options.pads and self._pad_id is not None
        tokens = len(batch) * self.context_length if pads else sum(len(each.ids) for each in batch)
        if meter := current_meter.get():
            await meter.admit(tokens)
        if not pads:
            return await pool_paced(self.engine, batch), tokens
        outputs = []
        for first in range(0, len(batch), _PADDED_AT_ONCE):
            some = map(self._padded, batch[first : first + _PADDED_AT_ONCE])
            outputs += await pool_paced(self.engine, await asyncio.to_thread(list, some))
        return outputs, tokens

    def _padded(self, source: Encoded) -> Encoded:
        """Fill the context with pad tokens. As in vLLM, the model reads them like any other."""
        assert self._pad_id is not None
        count, types = self.context_length - len(source.ids), source.types
        ids = source.ids + [self._pad_id] * count
        return source._replace(ids=ids, types=types and types + types[-1:] * count)

    def _kept_length(self, truncate_to: int | None) -> int:
        """Return the number of tokens to keep of an input.

        Without truncation it is one more than the context, enough to show that an input is too
        long.
        """
        if truncate_to and truncate_to > self.context_length:
            reason = f"is over this model's context length, which is {self.context_length} tokens."
            raise RequestError("truncate_prompt_tokens", f"{reason} Use -1 to keep all that fit.")
        wanted = truncate_to or self._truncate
        if wanted is None:
            return self.context_length + 1
        return self.context_length if wanted == -1 else min(wanted, self.context_length)

    def _tokens(self, prompt: str, text: str, keep: int, most: int | None, side: str) -> list[int]:
        """Encode the prompt and enough of the text for `truncate` to keep `keep` tokens.

        `most` first limits the text to its start. The prompt does not count toward it.
        """
        codec, opening = self._codec, self._prompt_ids(prompt)
        if side == "right":
            ids = codec.encode_head(prompt + text, keep)
        elif most:
            ids = codec.encode_all(prompt + text, add_special_tokens=False)
        else:
            ids = codec.encode_tail(prompt + text, keep, add_special_tokens=False)
            return ids if len(ids) <= keep else opening + ids[len(opening) :]
        return ids[: most and most + len(opening)]

    def _prompt_ids(self, prompt: str) -> list[int]:
        # A space at the prompt's end usually joins the text's first token.
        return self._codec.encode(prompt.rstrip(" ")) if prompt else []

    def _check(self, param: str, ids: list[int]) -> None:
        if not ids:
            raise RequestError(param, "an input is empty.")
        if len(ids) > self.context_length:
            raise too_long(param, len(ids), self.context_length)
        check_token_ids(param, ids, self._vocab_size)


def truncate(ids: list[int], count: int, side: str, spared: int = 0) -> list[int]:
    """Keep `count` tokens. A cut on the left spares that many at the start, which are a prompt."""
    if side == "right" or len(ids) <= count:
        return ids[:count]
    spared = max(min(spared, count - 1), 0)
    return ids[:spared] + ids[len(ids) - count + spared :]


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
