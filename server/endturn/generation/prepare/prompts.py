"""Turn a request's chat, text or token ids into token ids that fit the context."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from endturn.core.conversation import Chat
from endturn.core.errors import RequestError
from endturn.core.objections import Objections
from endturn.core.params import GenerationParams
from endturn.generation.prepare.chats import ChatRenderer
from endturn.generation.prepare.fim import FimEncoder
from endturn.model.tokenizer.codec import Codec

# This much of a prompt's end shows the state in which the reply starts, such as reasoning.
_TAIL_CHARACTERS = 2048


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: list[int]
    text: str | None = None
    """The prompt's text, kept for `echo` unless it was given as ids or truncated."""
    tail: str = ""
    media: object = None
    """The engine's own form of the prompt's images, audio and video."""
    end_ids: frozenset[int] = frozenset()
    """The tokens that end the answer to this prompt, besides the model's end tokens."""
    audio_seconds: float = 0


@dataclass(frozen=True, slots=True)
class PromptBuilder:
    """Renders, tokenizes and truncates a prompt, and refuses one that does not fit."""

    codec: Codec
    chats: ChatRenderer
    vocab_size: int
    context_length: int
    fim: FimEncoder | None = None

    def build_all(
        self,
        sources: Sequence[Chat | str | list[int]],
        params: GenerationParams,
        objections: Objections,
        salt: str,
    ) -> list[Prompt]:
        """Build a request's prompts. If it has a suffix, each of them asks for a middle."""
        if not params.suffix:
            return [self.build(source, params, objections, salt) for source in sources]
        assert self.fim
        suffix, prompts = self.fim.encode_suffix(params.suffix), []
        for source in sources:
            assert isinstance(source, str)
            special = adds_special_tokens(source, params.add_special_tokens)
            prefix = self.fim.encode_prefix(source, salt)
            ids = self.fim.join(prefix, suffix, special=special)
            if (keep := self._to_keep(len(ids), params)) is not None:
                ids = self.fim.join(prefix, suffix, special=special, keep=keep)
            self._check("suffix" if len(suffix) > len(prefix) else "prompt", ids, are_given=False)
            prompts.append(Prompt(ids, end_ids=self.fim.stop_ids))
        return prompts

    def build(
        self,
        source: Chat | str | list[int],
        params: GenerationParams,
        objections: Objections,
        salt: str,
    ) -> Prompt:
        field = "messages" if isinstance(source, Chat) else "prompt"
        text, tail = None, ""
        if isinstance(source, list):
            ids = source
        else:
            text = self.chats.render(source, objections) if isinstance(source, Chat) else source
            tail = text[-_TAIL_CHARACTERS:]
            special = adds_special_tokens(source, params.add_special_tokens)
            if params.truncation_side == "right":
                ids = self.codec.encode_all(text, add_special_tokens=special, salt=salt)
            else:
                ids = self.codec.encode_tail(
                    text, self.context_length, add_special_tokens=special, salt=salt
                )
        end_ids: frozenset[int] = frozenset()
        # Many editors write the fill-in-the-middle markers themselves.
        if self.fim and field == "prompt" and self.fim.asks_for_middle(ids):
            end_ids = self.fim.stop_ids
        keep = self._to_keep(len(ids), params)
        if keep is not None and len(ids) > keep:
            text = None
            if params.truncation_side == "right":
                ids, tail = ids[:keep], ""
            else:
                ids = ids[len(ids) - keep :]
        self._check(field, ids, are_given=isinstance(source, list))
        return Prompt(ids, text if params.echo else None, tail, end_ids=end_ids)

    def _check(self, field: str, ids: list[int], *, are_given: bool) -> None:
        if not ids:
            raise RequestError(field, "the prompt is empty. It needs at least one token.")
        if len(ids) >= self.context_length:
            raise too_long(field, len(ids), self.context_length)
        if are_given or self.codec.vocab_size > self.vocab_size:
            check_token_ids(field, ids, self.vocab_size)

    def _to_keep(self, length: int, params: GenerationParams) -> int | None:
        keep = params.truncate_prompt_tokens
        return self._fitting(length, params) if keep == -1 else keep

    def _fitting(self, length: int, params: GenerationParams) -> int:
        """Return how many prompt tokens to keep in order to leave room for the answer."""
        context, answer = self.context_length, params.max_tokens
        if answer is None or answer > context // 2:  # A large max_tokens is only a ceiling.
            answer = 1 if length < context else context // 2
        # A larger min_tokens is refused later.
        needed = params.min_tokens if params.min_tokens < context else 0
        return context - max(answer, needed, 1)


def adds_special_tokens(source: Chat | str, asked: bool | None) -> bool:
    return isinstance(source, str) if asked is None else asked  # A template writes its own BOS.


def too_long(field: str, length: int, context_length: int) -> RequestError:
    return RequestError(
        field,
        f"the prompt is too long: it has {length} tokens or more, and this model's maximum "
        f"context length is {context_length} tokens, any answer included. "
        "Shorten it, or set truncate_prompt_tokens.",
        code="context_length_exceeded",
    )


def check_token_ids(field: str, ids: Iterable[int], vocab_size: int) -> None:
    if (highest := max(ids, default=0)) >= vocab_size:
        raise RequestError(
            field,
            f"token id {highest} is outside this model's vocabulary (0 to {vocab_size - 1}).",
        )
