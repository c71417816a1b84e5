"""The embeddings, rerank and score requests. Rerank takes vLLM's, Cohere's and Jina's formats."""

import base64
import json
import time
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import BeforeValidator, Field

from endturn.core.conversation import Chat
from endturn.core.errors import RequestError, missing
from endturn.core.objections import Objections
from endturn.core.params import Items, Text
from endturn.core.request import Pairs
from endturn.dialects.base import Body
from endturn.dialects.chat.messages import ChatMessage
from endturn.dialects.completions import Prompts, as_batch
from endturn.dialects.unknown_fields import (
    WITHOUT_A_CHAT,
    DialectModel,
    UnsupportedField,
    ignorable,
)
from endturn.dialects.vectors import ByteOrder, NumberType, pack

Chats = Items[ChatMessage] | Items[Annotated[Items[ChatMessage], Field(min_length=1)]]


class PoolingBody(Body):
    """The fields that the embeddings, rerank and score requests share."""

    HINTS = frozenset({"user"})
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        **WITHOUT_A_CHAT,
        "mm_processor_kwargs": UnsupportedField("the input must be text."),
    }

    truncate_prompt_tokens: Literal[-1] | Annotated[int, Field(ge=1)] | None = None
    truncation_side: Literal["left", "right"] = "right"
    padding: Literal["max_length", "do_not_pad"] = "do_not_pad"
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    prompt_name: Text | None = None
    cache_salt: Text = ""
    priority: int = Field(0, ge=-(2**63), lt=2**63)


class EmbeddingBody(PoolingBody):
    """An embeddings request. As in vLLM, chats may come in `messages` or in `input`."""

    TASK = "embed"

    input: Prompts | Chats | None = None
    messages: Chats = Field(default_factory=list)
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] = "float"
    embed_dtype: NumberType = "float32"
    endianness: ByteOrder = "native"
    dimensions: int | None = Field(None, ge=1)
    input_type: Text | None = None

    def to_inputs(self, objections: Objections) -> list[str] | list[list[int]] | list[Chat]:
        """Return what to embed, after objecting to the fields that cannot take effect."""
        if self.input_type and self.prompt_name not in (None, self.input_type):
            raise RequestError("input_type", "disagrees with 'prompt_name'. Send one of them.")
        for name, usual in (("embed_dtype", "float32"), ("endianness", "native")):
            if self.encoding_format == "float" and getattr(self, name) != usual:
                objections.reject_if_strict(name, "it needs encoding_format 'base64' or 'bytes'.")
        if self.messages and self.input:
            raise RequestError("messages", "cannot be combined with 'input'. Send one of them.")
        if (given := self.messages or self.input) is None:
            raise missing("input", "input", list(self.model_extra or ())[:64])
        batch: list[Any] = as_batch(cast("Prompts", given))
        if isinstance(batch[0], ChatMessage):
            return self._to_chats([batch], "", objections)
        if batch[0] and isinstance(batch[0][0], ChatMessage):
            return self._to_chats(batch, "[{}]", objections)
        reason = "it applies to messages, not to a text."
        if self.add_generation_prompt:
            objections.reject_if_strict("add_generation_prompt", reason)
        for name in ("continue_final_message", "chat_template_kwargs"):
            if getattr(self, name):
                objections.reject_unless_warn(name, reason)
        return batch

    def _to_chats(
        self, chats: list[list[ChatMessage]], index: str, objections: Objections
    ) -> list[Chat]:
        if self.continue_final_message and self.add_generation_prompt:
            reason = "cannot be combined with add_generation_prompt."
            raise RequestError("continue_final_message", reason)
        field = "messages" if self.messages else "input"
        objections.client_names |= {"input": field, "messages": field}
        return [
            Chat(
                [
                    message.to_message(f"{field}{index.format(i)}[{j}]", objections)
                    for j, message in enumerate(messages)
                ],
                template_kwargs=self.chat_template_kwargs,
                add_generation_prompt=self.add_generation_prompt,
                continue_final_message=self.continue_final_message,
            )
            for i, messages in enumerate(chats)
        ]

    def reply(
        self, request_id: str, model: str, vectors: list[list[float]], tokens: int
    ) -> dict[str, Any]:
        rows: list[Any] = vectors
        if self.encoding_format == "base64":
            packed = pack(vectors, self.embed_dtype, self.endianness)
            rows = [base64.b64encode(row).decode() for row in packed]
        data = [{"index": i, "object": "embedding", "embedding": row} for i, row in enumerate(rows)]
        return _listing(f"embd-{request_id}", model, data, tokens)

    def binary_reply(
        self, request_id: str, model: str, vectors: list[list[float]], tokens: int
    ) -> tuple[bytes, dict[str, str]]:
        """Return the vectors end to end, and the headers that say where each one is."""
        rows = pack(vectors, self.embed_dtype, self.endianness)
        if self.encoding_format == "bytes_only":
            return b"".join(rows), {}
        size = len(rows[0])
        form = {"embed_dtype": self.embed_dtype, "endianness": self.endianness}
        data = [
            {"index": i, **form, "start": i * size, "end": (i + 1) * size, "shape": [len(vector)]}
            for i, vector in enumerate(vectors)
        ]
        metadata = _listing(f"embd-{request_id}", model, data, tokens)
        return b"".join(rows), {"metadata": json.dumps(metadata, separators=(",", ":"))}


class Document(DialectModel):
    text: str


def _as_document(value: Any) -> Any:
    return {"text": value} if isinstance(value, str) else value


_Text = Annotated[Document, BeforeValidator(_as_document, json_schema_input_type=str | Document)]
Texts = str | Annotated[Items[_Text], Field(min_length=1)]


class ScoringBody(PoolingBody):
    TASK = "score"

    max_tokens_per_query: int = Field(0, ge=0)
    max_tokens_per_doc: int = Field(0, ge=0)
    instruction: str = ""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def to_pairs(self, objections: Objections) -> Pairs:
        queries, documents = map(_as_list, self._queries_and_documents(objections))
        if len(queries) not in (1, len(documents)):
            reason = f"there are {len(documents)} documents for {len(queries)} queries."
            raise RequestError("documents", f"{reason} Send one query, or one per document.")
        instruction = {"instruction": self.instruction} if self.instruction else {}
        return Pairs(
            queries,
            documents,
            self.truncate_prompt_tokens,
            self.max_tokens_per_query or None,
            self.max_tokens_per_doc or None,
            instruction | self.chat_template_kwargs,
        )

    @abstractmethod
    def _queries_and_documents(self, objections: Objections) -> tuple[Texts, Texts]: ...

    @abstractmethod
    def reply(
        self, request_id: str, model: str, scores: list[float], tokens: int
    ) -> dict[str, Any]: ...


class RerankBody(ScoringBody):
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        **ScoringBody.UNSUPPORTED,
        "rank_fields": UnsupportedField("a document is ranked only by its 'text'.", ["text"]),
        "max_chunks_per_doc": ignorable("documents are not split into chunks.", 1),
    }

    query: str
    documents: Texts
    top_n: int = Field(0, ge=0)
    return_documents: bool = True

    def _queries_and_documents(self, objections: Objections) -> tuple[Texts, Texts]:
        return self.query, self.documents

    def reply(
        self, request_id: str, model: str, scores: list[float], tokens: int
    ) -> dict[str, Any]:
        documents = [{"text": text, "multi_modal": None} for text in _as_list(self.documents)]
        best = sorted(range(len(scores)), key=lambda i: -scores[i])[: self.top_n or None]
        return {
            "id": f"score-{request_id}",
            "model": model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "results": [
                {"index": i, "relevance_score": scores[i]}
                | ({"document": documents[i]} if self.return_documents else {})
                for i in best
            ],
        }


class ScoreBody(ScoringBody):
    """A score request. It accepts each name that vLLM has used for queries and documents."""

    queries: Texts | None = None
    text_1: Texts | None = None
    data_1: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_2: Texts | None = None
    data_2: Texts | None = None

    def _queries_and_documents(self, objections: Objections) -> tuple[Texts, Texts]:
        first = self._one_of("queries", "text_1", "data_1")
        second = self._one_of("documents", "items", "text_2", "data_2")
        objections.client_names |= {"query": first, "documents": second}
        return getattr(self, first), getattr(self, second)

    def _one_of(self, *names: str) -> str:
        given = [name for name in names if getattr(self, name) is not None]
        if not given:
            reason = f"is required. It can also be sent as {' or '.join(names[1:])}."
            raise RequestError(names[0], reason, code="missing_parameter")
        if given[1:]:
            raise RequestError(given[1], f"is another name for '{given[0]}'. Send one of them.")
        return given[0]

    def reply(
        self, request_id: str, model: str, scores: list[float], tokens: int
    ) -> dict[str, Any]:
        data = [{"index": i, "object": "score", "score": score} for i, score in enumerate(scores)]
        return _listing(f"score-{request_id}", model, data, tokens)


def _listing(reply_id: str, model: str, data: list[Any], tokens: int) -> dict[str, Any]:
    usage = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
    return {
        "id": reply_id,
        "object": "list",
        "created": int(time.time()),
        "model": model,
        "data": data,
        "usage": usage | {"completion_tokens_details": None},
    }


def _as_list(texts: Texts) -> list[str]:
    return [texts] if isinstance(texts, str) else [each.text for each in texts]
