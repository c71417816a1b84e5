"""A short request to each route, for the models that can answer it."""

from collections.abc import Mapping
from typing import Any

from endturn.backends.examples import FIRST_FIELDS, FIRST_PROMPT, takes_chats
from endturn.backends.models import Models, ServedModel
from endturn.backends.remote import RemoteBackend
from endturn.dialects.adapters import AdapterBody, LoadAdapterBody, UnloadAdapterBody
from endturn.dialects.base import Body
from endturn.dialects.batches import BatchBody
from endturn.dialects.chat.body import ChatBody
from endturn.dialects.completions import CompletionBody
from endturn.dialects.fields.model import DialectModel
from endturn.dialects.messages.body import MessagesBody
from endturn.dialects.responses.body import ResponsesBody
from endturn.dialects.tasks.embeddings import EmbeddingBody
from endturn.dialects.tasks.scoring import RerankBody, ScoreBody
from endturn.dialects.tokens import DetokenizeBody, TokenizeBody

_CHAT, _PAIRS = FIRST_FIELDS["generate"], FIRST_FIELDS["score"]

FIELDS: Mapping[type[DialectModel], dict[str, Any]] = {
    ChatBody: {**_CHAT, "max_tokens": 256},
    MessagesBody: {**_CHAT, "max_tokens": 256},
    ResponsesBody: {"input": "Hello!", "max_output_tokens": 256},
    CompletionBody: {**FIRST_PROMPT, "max_tokens": 32},
    EmbeddingBody: FIRST_FIELDS["embed"],
    RerankBody: _PAIRS,
    ScoreBody: {"queries": _PAIRS["query"], "documents": _PAIRS["documents"]},
    TokenizeBody: FIRST_PROMPT,
    DetokenizeBody: {"tokens": [100, 101, 102]},
    BatchBody: {"input_file_id": "file-...", "endpoint": "/v1/chat/completions"},
    LoadAdapterBody: {"lora_name": "my-adapter", "lora_path": "my-adapter"},
    UnloadAdapterBody: {"lora_name": "my-adapter"},
}
"""The example of each JSON body, without its `model`."""

_NEED_A_TOKENIZER = (
    "/tokenize",
    "/detokenize",
    "/v1/messages/count_tokens",
    "/v1/responses/input_tokens",
)


def able_models(path: str, shape: type[Body], models: Models) -> list[str]:
    """Name the models that can answer a route, beginning with those made for its task."""
    able = [model for model in models if _can_answer(model, path, shape)]
    return [model.name for model in sorted(able, key=lambda m: m.backend.task != shape.TASK)]


def _can_answer(model: ServedModel, path: str, shape: type[Body]) -> bool:
    backend = model.backend
    if model.failure or not model.can(shape.TASK):
        return False
    if issubclass(shape, AdapterBody):
        return model.adapter_folder is not None
    is_remote = isinstance(backend, RemoteBackend)
    if path in _NEED_A_TOKENIZER and (is_remote or backend.task == "transcribe"):
        return False
    if shape is CompletionBody:
        return not isinstance(backend, RemoteBackend) or backend.engine.takes_prompts
    return shape.TASK != "generate" or takes_chats(backend)
