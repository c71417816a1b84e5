"""What counts as a loop, in vLLM's fields."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from endturn.params.types import INT32, MAX_PATTERN_SIZE, Number, RequestModel


class RepetitionDetection(RequestModel):
    """The answer ends in `min_count` copies of a pattern, whose size in tokens is within these."""

    max_pattern_size: Annotated[int, Field(ge=0, le=MAX_PATTERN_SIZE), Number]
    min_pattern_size: Annotated[int, Field(ge=0), Number] = 0
    min_count: Annotated[int, Field(ge=0, le=INT32), Number] = 0

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError("min_pattern_size must not be above max_pattern_size")
        if self.max_pattern_size and self.min_count < 2:
            raise ValueError("min_count must be at least 2")
        return self


def none_if_off(rule: RepetitionDetection | None) -> RepetitionDetection | None:
    return rule if rule and rule.max_pattern_size else None
