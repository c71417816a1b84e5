"""The settings that a local backend applies to every request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from endturn.generation.prepare.images import ImagePolicy


@dataclass(frozen=True, slots=True)
class Policy:
    """What the operator has decided for every request."""

    sampling_defaults: Mapping[str, Any]
    template_kwargs: Mapping[str, Any]
    grammar_timeout: float
    max_tool_grammar_bytes: int
    token_cache_bytes: int
    images: ImagePolicy
    max_logprobs: int
    trusts_processor_kwargs: bool = False
    default_sources: Mapping[str, str] = field(default_factory=dict)
    """For each sampling default, whose it is."""
    grammar_ms_per_token: int | None = None
