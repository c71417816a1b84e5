"""The types and validators from which requests are built."""
# MERGED: What a declaration says of a parameter, beyond its type.
# MERGED: What counts as a loop, in vLLM's fields.

from collections.abc import Set
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)
from pydantic_core import PydanticCustomError

MAX_CHOICES = 128
MAX_LOGPROBS = 20
# vLLM tries every size at each token, in the loop that schedules all requests.
MAX_PATTERN_SIZE = 1024
# vLLM's GPU sampler has buffers of this size, and overflowing one kills the engine for everyone.
MAX_BIASES = 1024
INT32 = 2**31 - 1


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def listed(value: Any) -> Any:
    """One value stands for a list of one, and an empty string asks for nothing."""
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if item != ""]


def few_biases(value: Any) -> Any:
    """Checked first, since pydantic would build an error for every entry of a huge bad map."""
    if isinstance(value, dict) and len(value) > MAX_BIASES:
        raise ValueError(f"biases {len(value)} tokens, and the limit is {MAX_BIASES}")
    return value


def sparse(value: Any) -> Any:
    if isinstance(value, list):
        value = {token_id: bias for token_id, bias in enumerate(value) if bias != 0}
    return few_biases(value)


def early_stopping_mode(value: Any) -> Any:
    return "never" if value == 2 else value  # TensorRT-LLM numbers the three modes.


def packable(value: dict[str, Any]) -> dict[str, Any]:
    """It travels to vLLM's core as MessagePack, whose integers have 64 bits."""
    pending: list[Any] = [value]
    for item in pending:
        if isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
        elif isinstance(item, int) and not -(2**63) <= item < 2**64:
            raise ValueError("holds an integer of over 64 bits")
    return value


def unreserved(value: dict[str, Any]) -> dict[str, Any]:
    """These share a map with others that the engine trusts to be well formed."""
    for key in value:
        if key.startswith("endturn_") or key.endswith("_transfer_params"):
            raise ValueError(f"the key '{key[:80]}' is reserved")
    return value


def none_if_minus_one(value: int | None) -> int | None:
    return None if value == -1 else value  # As llama.cpp and vLLM spell "none".


def zero_if_off(top_k: int) -> int:
    return max(top_k, 0)


T = TypeVar("T")
# pydantic would otherwise build an error for each item of a huge bad list.
Items = Annotated[list[T], Field(fail_fast=True)]
Number = BeforeValidator(_no_bool)
Listed = BeforeValidator(listed)
TokenId = Annotated[int, Field(ge=0, le=INT32), Number]
Text = Annotated[str, Field(max_length=1024)]
EngineJson = Annotated[dict[str, Any], AfterValidator(packable)]
Scalar = bool | int | float | str


class RequestModel(BaseModel):
    """A piece of a request. Null means unset, and unknown fields are kept so as to name them."""

    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict) and None in data.values():
            return {key: value for key, value in data.items() if value is not None}
        return data


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def refusal_at(field: str, rule: str) -> PydanticCustomError:
    """For a validator of a whole model, whose errors pydantic would attach to no field."""
    return PydanticCustomError("refusal_at", "{rule}", {"at": field, "rule": rule})


Situation = Literal["beams", "chat", "grammar", "images", "one message", "stream"]
"""What may rule a parameter out. A dialect whose reply is "one message" has no choices."""


@dataclass(frozen=True, slots=True)
class ParamInfo:
    meaning: str
    aliases: tuple[str, ...] = ()
    needs: str | None = None
    """Another parameter, without which this one does nothing."""
    flag: str | None = None
    """How to start the vllm engine so that it applies this one."""
    instead: str | None = None
    """Set on a parameter that cannot work over HTTP: the nearest thing that does."""
    by: Literal["engine", "server", "logprobs"] = "engine"
    """Who applies it: an engine that lists it, the server over any local engine, or the server
    over one that gives logprobs."""
    default: Literal["replaced", "added to"] | None = None
    """What a request's value does to the operator's. Without this there can be no default, since
    it would change the shape of a reply that a client expects."""
    not_with: Set[Situation] = frozenset()
    matters: bool = True
    """False if the answer is as good without it."""
    token_ids: bool = False
    """It holds token ids, which must be in the model's vocabulary."""

    @property
    def description(self) -> str:
        advice = f"Needs `{self.flag}`." if self.flag else self.instead
        return f"{self.meaning} {advice}" if advice else self.meaning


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
