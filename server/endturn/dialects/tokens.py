"""The requests of `/tokenize` and `/detokenize`, in vLLM's format."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field

from endturn.core.params import Items
from endturn.dialects.base import Body
from endturn.dialects.chat.body import Conversation
from endturn.dialects.chat.messages import ChatMessage
from endturn.dialects.completions import TokenIds
from endturn.dialects.unknown_fields import UnsupportedField, ignorable


class TokenizeBody(Body, Conversation):
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        "mm_processor_kwargs": UnsupportedField("images are counted with the server's settings."),
        "response_format": ignorable("it does not change the prompt."),
    }

    prompt: str | None = None
    messages: Items[ChatMessage] = Field(default_factory=list)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: TokenIds
