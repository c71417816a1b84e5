"""The generation parameters, and the types from which request schemas are built."""

from endturn.core.params.declarations import (
    ALIASES,
    NEUTRAL,
    NOT_WITH,
    PARAM_INFO,
    GenerationParams,
    StructuredOutputs,
)
from endturn.core.params.types import (
    MAX_BIASES,
    MAX_LOGPROBS,
    Items,
    Listed,
    Number,
    RepetitionDetection,
    RequestModel,
    Text,
    is_empty,
    refusal_at,
)

__all__ = [
    "ALIASES",
    "MAX_BIASES",
    "MAX_LOGPROBS",
    "NEUTRAL",
    "NOT_WITH",
    "PARAM_INFO",
    "GenerationParams",
    "Items",
    "Listed",
    "Number",
    "RepetitionDetection",
    "RequestModel",
    "StructuredOutputs",
    "Text",
    "is_empty",
    "refusal_at",
]
