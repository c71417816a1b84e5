"""The settings that a local backend applies to every request."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from endturn.generation.prepare.media.limits import MediaPolicy


@dataclass(frozen=True, slots=True)
class Policy:
    """What the operator has decided for every request.

    The first three fields are computed. Each other one is a copy of the model's option of the same
    name, or of the option that its metadata names.
    """

    sampling_defaults: Mapping[str, Any]
    default_sources: Mapping[str, str]
    """For each sampling default, whether it is the "checkpoint"'s or the "operator"'s."""
    media: MediaPolicy
    grammar_timeout: float
    max_tool_grammar_bytes: int
    token_cache_bytes: int
    tool_strict_level: str | None
    hides_unused_tools: bool = field(metadata={"from": "exclude_tools_when_tool_choice_none"})
    template_kwargs: Mapping[str, Any] = field(metadata={"from": "default_chat_template_kwargs"})
    max_logprobs: int
    max_logprobs_per_request: int
    trusts_processor_kwargs: bool = field(metadata={"from": "trust_request_mm_kwargs"})
    grammar_ms_per_token: int | None = field(metadata={"from": "max_grammar_ms_per_token"})

    @classmethod
    def from_options(cls, options: object, **computed: Any) -> Self:
        sources = {f.name: f.metadata.get("from", f.name) for f in fields(cls)}
        return cls(
            **{n: getattr(options, s) for n, s in sources.items() if n not in computed}, **computed
        )
