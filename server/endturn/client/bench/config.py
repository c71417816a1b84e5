"""Read a benchmark's config from a YAML file and flags, and write the starter configs.

The layout is that of MLCommons' endpoints benchmark, with a few keys added.
"""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    Strict,
    ValidationError,
    model_validator,
)

from endturn.client.bench import sampling
from endturn.core.config_file import expanded, read_yaml
from endturn.core.errors import SetupError, did_you_mean, shorten
from endturn.core.params import Listed, Number
from endturn.core.validation_errors import explain

_MILLISECONDS = {"": 1, "ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000}
_NO_ACCURACY = "accuracy is not scored"
_NO_TUNING = "it tunes MLCommons' client"
_NO_SUBMISSION = "no MLPerf submission is made"
_LOADS = {
    "offline": "type: max_throughput       # every request at once",
    "online": "type: poisson              # random arrivals, however slow the replies\n"
    "    target_qps: 2",
    "concurrency": "type: concurrency          # each client sends again when its reply ends\n"
    "    target_concurrency: 8",
}
_CONFIG = """\
name: {kind}
type: {mode}

endpoint_config:
  endpoints:                   # several take turns
    - http://localhost:8000
  api_type: openai             # chat; openai_completions sends token ids or plain text
  # api_key: ${{MY_API_KEY}}

model_params:
  # name: my-model             # unset, the only model that the server lists
  streaming: "on"
  max_new_tokens: 128
  # temperature: 0.7           # any sampling parameter goes here
  # ignore_eos: true           # makes every answer max_new_tokens long

datasets:
  - prompt_tokens: 256         # generated prompts. For your own, replace this line with:
  # - path: prompts.jsonl      # or a CSV file
  #   parser:
  #     prompt: question       # the column that holds the prompt

settings:
  load_pattern:
    {load}
  runtime:
    n_samples_to_issue: 100    # or a time instead, as in min_duration_ms: 60s
  warmup:
    enabled: true
    n_requests: 4

# report_dir: reports/{kind}   # unset, a new folder under bench-reports/
"""


def _milliseconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if found := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(ms|s|m|h|)\s*", value):
        return float(found[1]) * _MILLISECONDS[found[2]]
    raise ValueError("must be milliseconds, or a time such as 30s or 10m")


def _word(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads a bare on or off as a boolean.
        return "on" if value else "off"
    return value.strip().lower() if isinstance(value, str) else value


Word = BeforeValidator(_word)
Count = Annotated[int, Field(ge=1), Number]
Positive = Annotated[float, Field(gt=0), Number]
Duration = Annotated[float, Field(ge=0), Number, BeforeValidator(_milliseconds)]


class Section(BaseModel):
    """A mapping in the config. `notices` checks the keys that are not its fields."""

    model_config = ConfigDict(
        extra="allow", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    IGNORED: ClassVar[Mapping[str, str]] = {}
    """Keys of the layout that have no effect here, each with its reason."""
    FREE: ClassVar[frozenset[str]] = frozenset()
    """Keys that are read from `model_extra`."""

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}

    def notices(self, prefix: str = "") -> Iterator[str]:
        """Yield a notice for each key that is set and has no effect. Refuse an unknown key."""
        for key, value in (self.model_extra or {}).items():
            if key in self.IGNORED:
                if _is_set(value):
                    yield f"{prefix}{key} is ignored: {self.IGNORED[key]}."
            elif key not in self.FREE:
                known = [*type(self).model_fields, *self.IGNORED, *self.FREE]
                # With no space after the colon, as in api_key:secret, the key holds its value.
                name = shorten(re.sub("[:=].+", ":...", key))
                raise SetupError(f"{prefix}{name}: unknown key.{did_you_mean(name, known)}")
        for key in type(self).model_fields:
            value = getattr(self, key)
            if isinstance(value, Section):
                yield from value.notices(f"{prefix}{key}.")
            for i, item in enumerate(value if isinstance(value, list) else ()):
                if isinstance(item, Section):
                    yield from item.notices(f"{prefix}{key}[{i}].")


def _is_set(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_is_set, value.values()))
    return value is not None and value is not False


class Sampling(Section):
    """The parameters that go with each request."""

    IGNORED = {"osl_distribution": "map a column to max_new_tokens to vary the length"}
    FREE = sampling.NAMES

    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)

    @property
    def fields(self) -> dict[str, Any]:
        return {key: value for key, value in (self.model_extra or {}).items() if key in self.FREE}


class ModelParams(Sampling):
    IGNORED = Sampling.IGNORED | {"tokenizer_name": "token counts come from the server's usage"}

    name: str = ""
    streaming: Annotated[Literal["auto", "on", "off"], Word] = "auto"


class Dataset(Section):
    IGNORED = {
        "eval_method": _NO_ACCURACY,
        "accuracy_config": _NO_ACCURACY,
        "generate_params": "built-in data sets are not offered",
        "agentic_inference": "each row is one request",
    }

    name: str = ""
    type: Annotated[Literal["performance", "accuracy"], Word] = "performance"
    path: Path | None = None
    prompt_tokens: Count | None = None
    format: str = ""
    samples: Count | None = None
    parser: dict[str, str | None] = Field(default_factory=dict)
    generation_config_override: Sampling = Sampling()


class Runtime(Section):
    min_duration_ms: Duration = 0
    max_duration_ms: Duration = 0
    n_samples_to_issue: Count | None = None
    scheduler_random_seed: int = 42
    dataloader_random_seed: int | None = None


class LoadPattern(Section):
    IGNORED = {"use_legacy_loadgen_qps_metrics": "rates are what completed over the run's duration"}

    type: Annotated[Literal["max_throughput", "poisson", "concurrency"], Word] = "max_throughput"
    target_qps: Positive | None = None
    target_concurrency: Count | None = None


class Warmup(Section):
    IGNORED = {"salt": "warm-up prompts are sent as they are"}

    enabled: bool = False
    n_requests: Count | None = None
    drain: bool | None = None
    warmup_random_seed: int = 42


class Settings(Section):
    IGNORED = {
        "client": _NO_TUNING,
        "service_ready_timeout_s": _NO_TUNING,
        "drain": "open requests are awaited, up to max_duration_ms",
        "profiling": "the server's profiler is not started",
        "early_stopping": "percentiles are exact, not estimated",
    }

    runtime: Runtime = Runtime()
    load_pattern: LoadPattern = LoadPattern()
    warmup: Warmup = Warmup()


class EndpointConfig(Section):
    endpoints: Annotated[list[str], Listed] = Field(default_factory=list)
    # The key must be text, since YAML reads an unquoted 0123 as 83.
    api_key: Annotated[str, Strict(), Field(repr=False)] = ""
    api_type: Annotated[Literal["openai", "openai_completions"], Word] = "openai"
    request_timeout_s: Positive | None = None


class Config(Section):
    IGNORED = {
        "submission_ref": _NO_SUBMISSION,
        "audit": _NO_SUBMISSION,
        "metrics": "every figure is always reported",
        "verbose": _NO_TUNING,
        "enable_cpu_affinity": _NO_TUNING,
    }

    name: str = ""
    version: str = ""
    type: Annotated[Literal["offline", "online", "submission"] | None, Word] = None
    benchmark_mode: Annotated[Literal["offline", "online"] | None, Word] = None
    model_params: ModelParams = ModelParams()
    datasets: list[Dataset] = Field(default_factory=list)
    settings: Settings = Settings()
    endpoint_config: EndpointConfig = EndpointConfig()
    report_dir: Path | None = None
    timeout: Positive | None = None


def read_config(path: Path | None, overrides: Mapping[str, Any]) -> Config:
    """Return the config. `overrides` maps dotted keys to values that replace the file's."""
    document = expanded(read_yaml(path)[0], os.environ) if path else {}
    if not isinstance(document, dict):
        raise SetupError("this is not a config. 'endturn bench --init online' writes one.")
    for dotted, value in overrides.items():
        _put(document, dotted.split("."), value)
    try:
        return Config.model_validate(document)
    except ValidationError as error:
        raise explain(error, secret="endpoint_config") from None


def write_starter(kind: str, path: Path) -> None:
    """Write a config that runs as it is against a server on this machine."""
    mode = "offline" if kind == "offline" else "online"
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(_CONFIG.format(kind=kind, mode=mode, load=_LOADS[kind]))
    except FileExistsError:
        raise SetupError(f"{path} exists. Remove it, or name another file.") from None
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}.") from None


def _put(section: Any, keys: list[str], value: Any) -> None:
    """Set a nested key, and remove its aliases."""
    if not isinstance(section, dict):
        return  # Validation reports the section.
    key, *rest = keys
    if rest:
        section[key] = section.get(key) or {}
        _put(section[key], rest, value)
        return
    for alias in [k for k in section if sampling.canonical(k) == sampling.canonical(key)]:
        del section[alias]
    section[key] = value
