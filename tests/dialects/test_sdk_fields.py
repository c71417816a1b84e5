"""Each field that the installed SDKs can send has been classified, at any depth."""

from functools import cache
from typing import Literal, get_args, get_origin

import pytest
from anthropic.types import message_count_tokens_params as count_tokens
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from openai.types import completion_create_params as completions
from openai.types import embedding_create_params as embeddings
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses
from typing_extensions import TypedDict, get_type_hints, is_typeddict

from endturn.core.params import ALIASES, GenerationParams, RequestModel
from endturn.dialects.chat.body import ChatBody
from endturn.dialects.completions import CompletionBody
from endturn.dialects.messages.body import MessagesBody
from endturn.dialects.pooling import EmbeddingBody
from endturn.dialects.responses.body import ResponsesBody
from endturn.dialects.unknown_fields import DialectModel

hints_of = cache(get_type_hints)


def within(annotation, is_wanted):
    """Find the wanted types in an annotation, looking inside unions and lists."""
    if is_wanted(annotation):
        return [annotation]
    return [found for part in get_args(annotation) for found in within(part, is_wanted)]


def is_ours(annotation):
    return isinstance(annotation, type) and issubclass(annotation, RequestModel)


def fields_of(model):
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def classified_by(model):
    names = set(fields_of(model))
    if issubclass(model, DialectModel):
        names |= {*model.HINTS, *model.UNSUPPORTED}
    if issubclass(model, GenerationParams):
        names |= {*ALIASES, *model.RENAMED}
    return names


def is_judged_whole(model, hints):
    """Whether the keys go unchecked: an unsupported type, or our own output sent back."""
    tags = {k: get_args(v)[0] for k, v in hints.items() if get_origin(v) is Literal}
    return getattr(model.model_construct(**tags), "allows_unknown_keys", False)


def unclassified(theirs, ours, path="", above=()):
    models = within(ours, is_ours)
    for shape in within(theirs, is_typeddict):
        hints = hints_of(shape)
        if not models or shape in above or any(is_judged_whole(m, hints) for m in models):
            continue
        for name, hint in hints.items():
            if not any(name in classified_by(model) for model in models):
                yield f"{path}{name} ({shape.__name__})"
            inner = tuple(fields_of(model).get(name) for model in models)
            yield from unclassified(hint, tuple[inner], f"{path}{name}.", (*above, shape))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (chat.CompletionCreateParamsStreaming, ChatBody),
        (completions.CompletionCreateParamsStreaming, CompletionBody),
        (embeddings.EmbeddingCreateParams, EmbeddingBody),
        (responses.ResponseCreateParamsStreaming, ResponsesBody),
        (messages.MessageCreateParamsStreaming, MessagesBody),
        (beta_messages.MessageCreateParamsStreaming, MessagesBody),
        (count_tokens.MessageCountTokensParams, MessagesBody),
    ],
)
def test_no_field_is_unclassified(theirs, ours):
    assert sorted(set(unclassified(theirs, ours))) == []


def test_new_field_would_be_found():
    class Message(TypedDict):
        role: Literal["user"]
        mood: str

    class Request(TypedDict):
        messages: list[Message]

    assert list(unclassified(Request, ChatBody)) == ["messages.mood (Message)"]
