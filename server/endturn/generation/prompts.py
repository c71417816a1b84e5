"""A request's chats, texts or token ids, as token ids that fit the context."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from endturn.errors import RequestError, did_you_mean, first_line, shorten
from endturn.model.checkpoint import Checkpoint
from endturn.model.codec import Codec
from endturn.model.template import ChatTemplate
from endturn.params import GenerationParams, is_empty
from endturn.request import Chat, Objections


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: list[int]
    text: str | None
    """What the ids spell, unless they were given as ids or truncated."""


class Prompter:
    def __init__(
        self,
        codec: Codec,
        checkpoint: Checkpoint,
        context_length: int,
        template_kwargs: Mapping[str, Any],
    ) -> None:
        self._codec = codec
        self._template = checkpoint.template
        self._template_kwargs = template_kwargs
        self._vocab_size = checkpoint.vocab_size
        self._context_length = context_length

    def build(
        self, source: Chat | str | list[int], params: GenerationParams, objections: Objections
    ) -> Prompt:
        field = "messages" if isinstance(source, Chat) else "prompt"
        text = None
        if isinstance(source, list):
            ids = source
        else:
            text = self.render(source, objections) if isinstance(source, Chat) else source
            # A template writes its own BOS.
            special = params.add_special_tokens
            ids = self._codec.encode_tail(
                text,
                self._context_length,
                add_special_tokens=isinstance(source, str) if special is None else special,
            )
        keep = self._kept_length(params)
        if keep is not None and len(ids) > keep:
            ids, text = ids[-keep:], None
        if not ids:
            raise RequestError(field, "the prompt is empty. It needs at least one token.")
        self.check_length(field, len(ids))
        check_token_ids(field, ids, self._vocab_size)
        return Prompt(ids, text)

    def check_length(self, field: str, length: int) -> None:
        if length >= self._context_length:
            raise RequestError(
                field,
                f"the prompt is too long: it has {length} tokens or more, and this model's maximum "
                f"context length is {self._context_length} tokens, the answer included. "
                "Shorten it, or set truncate_prompt_tokens.",
                code="context_length_exceeded",
            )

    def render(self, chat: Chat, objections: Objections) -> str:
        template = self._template
        if template is None:
            raise RequestError(
                "messages",
                "this model has no chat template. Use /v1/completions, "
                "or start the server with --chat-template.",
                code="no_chat_template",
            )
        variables = {**self._template_kwargs, **_template_variables(chat, template, objections)}
        messages = chat.messages
        if not template.knows_developer_role:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        try:
            return template.render(
                self._codec.shield_messages(messages),
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                variables=self._codec.shield(variables),
            )
        except Exception as error:
            raise RequestError(
                "messages",
                f"the chat template refused them: {first_line(error)}",
                code="template_error",
            ) from None

    def _kept_length(self, params: GenerationParams) -> int | None:
        if params.truncate_prompt_tokens == -1:
            return max(self._context_length - (params.max_tokens or 1), 1)
        return params.truncate_prompt_tokens


def check_token_ids(field: str, ids: Iterable[int], vocab_size: int) -> None:
    if (highest := max(ids, default=0)) >= vocab_size:
        raise RequestError(
            field,
            f"token id {highest} is outside this model's vocabulary (0 to {vocab_size - 1}).",
        )


def _template_variables(
    chat: Chat, template: ChatTemplate, objections: Objections
) -> dict[str, Any]:
    variables = {}
    for name, value in chat.template_kwargs.items():
        field = f"chat_template_kwargs.{shorten(name)}"
        if name in template.variables:
            variables[name] = value
        elif value is False:
            objections.ignore(field)
        elif not is_empty(value):
            hint = did_you_mean(name, template.variables)
            objections.unsupported(field, f"this model's chat template does not take it.{hint}")
    return variables
