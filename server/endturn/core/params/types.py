"""The types, limits and validators that parameters and request schemas are declared with."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

MAX_CHOICES = 128
MAX_LOGPROBS = 20
"""The default of --max-logprobs, and the most tokens that a step of beam search chooses among."""
# vLLM's GPU sampler has a buffer of this size.
MAX_SCORED_IDS = 128
# vLLM tries every pattern size at each token, inside the loop that schedules all requests.
MAX_PATTERN_SIZE = 1024
# vLLM's GPU sampler has buffers of this size, and overflowing one kills the engine for everyone.
MAX_BIASES = 1024
STRONGEST_BIAS = 100
# vLLM's GPU sampler holds 128 stop ids, including the end tokens that vLLM adds by itself.
MAX_STOP_IDS = 120
INT32 = 2**31 - 1

Situation = Literal["beams", "grammar", "images", "one message", "stream"]
"""What can rule a parameter out. "one message" is an API whose reply has no list of choices."""


@dataclass(frozen=True, slots=True)
class ParamInfo:
    """Everything that a parameter's declaration says besides its type and range."""

    meaning: str
    aliases: tuple[str, ...] = ()
    needs: str | None = None
    """Another parameter, without which this one does nothing."""
    flag: str | None = None
    """The flag that the vllm engine must be started with to apply this parameter."""
    instead: str | None = None
    """Set if the parameter cannot work over HTTP. It says what to use instead."""
    by: Literal["engine", "server", "logprobs"] = "engine"
    """What applies the parameter: an engine that lists it, the server on top of any local engine,
    or the server on top of an engine that returns logprobs."""
    default: Literal["replaced", "added to"] | None = None
    """Whether the operator's default is replaced or added to by a request's value. None allows no
    default, because one would change the shape of the reply that a client expects."""
    not_with: Set[Situation] = frozenset()
    matters: bool = True
    """False if the answer is as good without the parameter."""
    token_ids: bool = False
    """Whether the value holds token ids, which must be in the model's vocabulary."""

    @property
    def description(self) -> str:
        advice = f"Needs `{self.flag}`." if self.flag else self.instead
        return f"{self.meaning} {advice}" if advice else self.meaning


class RequestModel(BaseModel):
    """The base of every request schema. Null means unset. Unknown fields are kept for reporting."""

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
    """Build an error about `field` inside a model validator, where pydantic would name no field."""
    return PydanticCustomError("refusal_at", "{rule}", {"at": field, "rule": rule})


def listed(value: Any) -> Any:
    """Wrap a single value in a list, and drop empty strings."""
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if item != ""]


def limit_biases(value: Any) -> Any:
    """Check the size first, or pydantic would build an error for each entry of a huge bad map."""
    if isinstance(value, dict) and len(value) > MAX_BIASES:
        raise ValueError(f"has {len(value)} tokens, and the limit is {MAX_BIASES}")
    return value


def clamp_bias(value: Any) -> Any:
    """Bring a number within OpenAI's range for a bias, as vLLM does."""
    if isinstance(value, int | float) and abs(value) > STRONGEST_BIAS:
        return STRONGEST_BIAS if value > 0 else -STRONGEST_BIAS
    return value


def sparse_biases(value: Any) -> Any:
    """Convert a list indexed by token id into a map of its nonzero entries."""
    if isinstance(value, list):
        value = {token_id: bias for token_id, bias in enumerate(value) if bias != 0}
    return limit_biases(value)


def early_stopping_mode(value: Any) -> Any:
    return "never" if value == 2 else value  # TensorRT-LLM numbers the three modes.


def check_msgpack(value: dict[str, Any]) -> dict[str, Any]:
    """Refuse integers of over 64 bits, which the MessagePack sent to vLLM's core cannot hold."""
    pending: list[Any] = [value]
    for item in pending:
        if isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
        elif isinstance(item, int) and not -(2**63) <= item < 2**64:
            raise ValueError("holds an integer of over 64 bits")
    return value


def check_reserved_keys(value: dict[str, Any]) -> dict[str, Any]:
    """Refuse the keys that endturn puts in the same map, since the engine trusts their values."""
    for key in value:
        if key.startswith("endturn_") or key.endswith("_transfer_params"):
            raise ValueError(f"the key '{key[:80]}' is reserved")
    return value


def none_if_minus_one(value: int | None) -> int | None:
    return None if value == -1 else value  # llama.cpp and vLLM use -1 for "none".


def zero_if_off(top_k: int) -> int:
    return max(top_k, 0)


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


T = TypeVar("T")
# Without fail_fast, pydantic would build an error for each item of a huge bad list.
Items = Annotated[list[T], Field(fail_fast=True)]
Number = BeforeValidator(_reject_bool)
Listed = BeforeValidator(listed)
TokenId = Annotated[int, Field(ge=0, le=INT32), Number]
Text = Annotated[str, Field(max_length=1024)]
EngineJson = Annotated[dict[str, Any], AfterValidator(check_msgpack)]
Scalar = bool | int | float | str


class RepetitionDetection(RequestModel):
    """Detects a loop: `min_count` copies of a pattern whose size in tokens is within the bounds."""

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
