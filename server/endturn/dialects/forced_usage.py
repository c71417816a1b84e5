"""--enable-force-include-usage: a gateway that meters streams needs usage whatever clients ask."""

from typing import Any

from pydantic import create_model, model_validator

from endturn.dialects.base import GenerationBody
from endturn.dialects.openai_common import OpenAIBody

_BOTH = {"include_usage": True, "continuous_usage_stats": True}


def with_forced_usage(shape: type[GenerationBody]) -> type[GenerationBody]:
    """The other dialects' streams always have usage."""
    if not issubclass(shape, OpenAIBody):
        return shape
    validators: dict[str, Any] = {"_force_usage": model_validator(mode="after")(_force_usage)}
    return create_model(shape.__name__, __base__=shape, __validators__=validators)


def _force_usage(body: Any) -> Any:
    if not body.stream:
        return body
    return body.model_copy(update={"stream_options": body.stream_options.model_copy(update=_BOTH)})
