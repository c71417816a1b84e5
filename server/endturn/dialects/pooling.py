"""The embeddings, rerank and score requests. Rerank takes vLLM's, Cohere's and Jina's formats."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from endturn.core.errors import RequestError
from endturn.core.objections import Objections
from endturn.core.params import Items, Text
from endturn.core.request import Pairs
from endturn.dialects.base import Body
from endturn.dialects.completions import Prompts
from endturn.dialects.unknown_fields import (
    WITHOUT_A_CHAT,
    DialectModel,
    UnsupportedField,
    ignorable,
)


class PoolingBody(Body):
    """The fields that the embeddings, rerank and score requests share."""

    HINTS = frozenset({"user"})
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        **WITHOUT_A_CHAT,
        "messages": UnsupportedField("the input must be text."),
        "mm_processor_kwargs": UnsupportedField("the input must be text."),
    }

    truncate_prompt_tokens: Literal[-1] | Annotated[int, Field(ge=1)] | None = None
    truncation_side: Literal["left", "right"] = "right"
    add_special_tokens: bool = True
    use_activation: bool | None = None
    prompt_name: Text | None = None
    cache_salt: Text = ""
    priority: int = 0

    def check_fields(self, objections: Objections) -> None:
        """Report the declared fields whose values cannot take effect."""
        if self.truncation_side == "left":
            objections.reject_unless_warn("truncation_side", "inputs are truncated on the right.")
        if self.priority:
            objections.reject_if_strict("priority", "it applies to generation only.")


class EmbeddingBody(PoolingBody):
    TASK = "embed"

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    input_type: Text | None = None

    def check_fields(self, objections: Objections) -> None:
        super().check_fields(objections)
        if self.input_type and self.prompt_name not in (None, self.input_type):
            raise RequestError("input_type", "disagrees with 'prompt_name'. Send one of them.")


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
        self.check_fields(objections)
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
    def reply(self, model: str, scores: list[float], tokens: int) -> dict[str, Any]: ...

    def _id(self, prefix: str) -> str:
        return f"{prefix}-{self.request_id or secrets.token_hex(16)}"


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

    def reply(self, model: str, scores: list[float], tokens: int) -> dict[str, Any]:
        texts = _as_list(self.documents)
        best = sorted(range(len(scores)), key=lambda i: -scores[i])[: self.top_n or None]
        return {
            "id": self._id("rerank"),
            "model": model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "results": [
                {"index": i, "relevance_score": scores[i]}
                | ({"document": {"text": texts[i]}} if self.return_documents else {})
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

    def reply(self, model: str, scores: list[float], tokens: int) -> dict[str, Any]:
        return {
            "id": self._id("score"),
            "object": "list",
            "created": int(time.time()),
            "model": model,
            "data": [{"index": i, "object": "score", "score": s} for i, s in enumerate(scores)],
            "usage": {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens},
        }


def _as_list(texts: Texts) -> list[str]:
    return [texts] if isinstance(texts, str) else [each.text for each in texts]
