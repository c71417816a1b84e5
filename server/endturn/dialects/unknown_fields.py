"""Sort the fields of a body that its schema does not declare."""
# MERGED: Fields that change the answer on other servers or routes. Clients bring them along.
# Any field that is not here is served and named, so only those that matter are listed.
# MERGED: The fields of vLLM's requests that endturn lacks, each with its reason.

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, ClassVar, NamedTuple

from endturn.core.errors import did_you_mean, misspelt, shorten
from endturn.core.objections import Objections
from endturn.core.params import ALIASES, PARAM_INFO, GenerationParams, RequestModel, is_empty


class UnsupportedField(NamedTuple):
    """A field that is known, and that endturn cannot apply."""

    reason: str
    neutral: Any = None
    """A value that asks for what endturn does anyway."""
    matters: bool = True
    """Without it, the caller would not get the answer that was asked for."""
    on_by_default: bool = False
    """It is a switch for which `false` is a request too. A neutral value of True implies this."""

    @property
    def false_asks_for_something(self) -> bool:
        return self.on_by_default or self.neutral is True


def ignorable(reason: str, neutral: Any = None) -> UnsupportedField:
    return UnsupportedField(reason, neutral, matters=False)


class DialectModel(RequestModel):
    """A piece of a request that knows more fields than it acts on."""

    HINTS: ClassVar[frozenset[str]] = frozenset()
    """Labels and hints, which ask for no change in the answer."""
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {}
    """Fields of the dialect that endturn lacks, each with its reason."""
    CLIENT_NAMES: ClassVar[Mapping[str, str]] = {}
    """The dialect's names for the internal request's fields, to use in errors."""
    NO_PLACE_FOR: ClassVar[tuple[str, ...]] = ()
    """Parameters that this route refuses, and so are never suggested."""

    @property
    def allows_unknown_keys(self) -> bool:
        """Whether it is our own earlier output, to which SDKs add keys of their own."""
        return False


def _of(
    owner: str, fields: Mapping[str, Any], use: Mapping[str, str]
) -> dict[str, UnsupportedField]:
    """`fields` have their neutral values, and those in `use` have our counterpart."""
    return {
        name: UnsupportedField(
            f"It is {owner}." + (f" Use {use[name]}." if name in use else ""), fields.get(name)
        )
        for name in (*fields, *use)
    }


_LLAMA_CPP = _of(
    "llama.cpp's",
    {
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
        **dict.fromkeys(("n_probs", "n_indent", "min_keep", "t_max_predict_ms"), 0),
        **dict.fromkeys(("typical_p", "tfs_z", "repeat_penalty", "n_cmpl"), 1),
        **dict.fromkeys(("n_predict", "top_n_sigma", "repeat_last_n", "adaptive_target"), -1),
        **dict.fromkeys(("samplers", "grammar_triggers", "post_sampling_probs", "response_fields")),
        **dict.fromkeys(("input_prefix", "input_suffix", "input_extra", "image_data")),
        "reasoning_format": "auto",
        "parse_special": True,
        "embd_normalize": 2,
    },
    {
        "embd_normalize": "use_activation",
        "grammar": "structured_outputs.grammar",
        "json_schema": "response_format",
        "lora": "the adapter's name as model",
        "n_cmpl": "n",
        "n_predict": "max_tokens",
        "n_probs": "top_logprobs",
        "repeat_penalty": "repetition_penalty",
        "return_tokens": "return_token_ids",
    },
)
_SGLANG = _of(
    "SGLang's",
    {
        **dict.fromkeys(("custom_logit_processor", "custom_params", "session_params")),
        **dict.fromkeys(("stop_regex", "return_hidden_states", "return_routed_experts")),
        **dict.fromkeys(("sampling_params", "input_embeds")),
        "min_new_tokens": 0,
        "separate_reasoning": True,
    },
    {
        "ebnf": "structured_outputs.grammar",
        "input_ids": "token ids as the prompt of /v1/completions",
        "lora_path": "the adapter's name as model",
        "min_new_tokens": "min_tokens",
        "no_stop_trim": "include_stop_str_in_output",
        "regex": "structured_outputs.regex",
        "return_logprob": "logprobs",
        "sampling_seed": "seed",
        "structural_tag": "structured_outputs.structural_tag",
        "top_logprobs_num": "top_logprobs",
    },
)
# Its sampling fields are all declared as parameters. These are its server's.
_TENSORRT_LLM = _of(
    "TensorRT-LLM's",
    {**dict.fromkeys(("disaggregated_params", "prompt_token_ids")), "prompt_ignore_length": 0},
    {"lora_request": "the adapter's name as model"},
)
_ACTIVATIONS = ("normalize", "activation", "softmax")
_EARLIER_VLLM = _of(
    "from an earlier vLLM",
    {
        **dict.fromkeys(("logits_processors", "guided_whitespace_pattern")),
        **dict.fromkeys(_ACTIVATIONS, True),
    },
    {
        **{
            f"guided_{k}": f"structured_outputs.{k}" for k in ("json", "regex", "choice", "grammar")
        },
        **dict.fromkeys(_ACTIVATIONS, "use_activation"),
    },
)
_CHAT_SWITCHES = ("add_generation_prompt", "enable_thinking", "parallel_tool_calls")
WITHOUT_A_CHAT: Mapping[str, UnsupportedField] = dict.fromkeys(
    _CHAT_SWITCHES, UnsupportedField("it applies to a chat.", matters=False, on_by_default=True)
)
"""For a route that takes plain text, whose answer these switches could not change."""
# Each is looked up only on a route that lacks it.
_OTHER_ROUTES = {
    **_of(
        "for /v1/chat/completions",
        {
            **dict.fromkeys(("messages", "tools", "functions", "function_call", "audio")),
            **dict.fromkeys(("continue_final_message", "documents", "chat_template_kwargs")),
            **dict.fromkeys(_CHAT_SWITCHES, True),
            "modalities": ["text"],
            "response_format": {"type": "text"},
            "tool_choice": "auto",
        },
        {},
    ),
    **_of("for /v1/completions", dict.fromkeys(("prompt", "suffix")), {}),
    **_of(
        "for /v1/responses",
        dict.fromkeys(
            (
                *("input", "instructions", "text", "max_output_tokens"),
                *("previous_response_id", "conversation"),
            )
        ),
        {},
    ),
    **_of(
        "for /v1/messages",
        dict.fromkeys(("system", "stop_sequences", "output_config", "output_format")),
        {},
    ),
}
FOREIGN: Mapping[str, UnsupportedField] = {
    **_LLAMA_CPP,
    **_SGLANG,
    **_TENSORRT_LLM,
    **_EARLIER_VLLM,
    **_OTHER_ROUTES,
}


_RENDER = "it belongs to vLLM's /render routes. Use /tokenize."
_HARMONY = "conversations are sent and returned as items only."
_FLOATS = "vectors are little-endian float32."

LACKING: Mapping[str, UnsupportedField] = {
    "chat_template": UnsupportedField(
        "a template is a program. Give it to the server's --chat-template."
    ),
    "embed_dtype": UnsupportedField(_FLOATS, "float32"),
    "enable_response_messages": UnsupportedField(_HARMONY),
    "endianness": UnsupportedField(_FLOATS, "native"),
    "logprob_token_ids": UnsupportedField(
        "only the likeliest tokens are scored. Use top_logprobs."
    ),
    "media_io_kwargs": UnsupportedField(
        "endturn reads images itself, and takes no audio or video."
    ),
    "mm_payload": ignorable(_RENDER, "tensors"),
    "padding": UnsupportedField("inputs are never padded.", "do_not_pad"),
    "previous_input_messages": UnsupportedField(_HARMONY),
    "prompt_embeds": UnsupportedField("a prompt is text or token ids."),
    "return_mm_kwargs": ignorable(_RENDER, True),
    "return_prompt_text": UnsupportedField("use return_token_ids, and /detokenize for their text."),
    "return_token_offsets": UnsupportedField(_RENDER),
    "return_weight_versions": UnsupportedField("the weights never change while endturn runs."),
    "routed_experts_prompt_start": UnsupportedField("the experts' routing is not returned.", 0),
    "stream_interval": ignorable("it is set for a whole server, with --stream-interval.", 1),
    "watermarking": UnsupportedField(
        "it is set for a whole server, with --watermark-config.", on_by_default=True
    ),
}


# Each is compared with every known name. Later ones are named without that.
_MOST_COMPARED = 256
_LONG_NAME = 9


def object_to_extras(body: RequestModel, objections: Objections) -> None:
    for count, (prefix, owner, name, value) in enumerate(_extras(body, "")):
        param = prefix + shorten(name)
        if is_empty(value):
            continue
        if isinstance(owner, DialectModel) and name in owner.HINTS:
            objections.hints[param] = value
            continue
        own = owner.UNSUPPORTED.get(name) if isinstance(owner, DialectModel) else None
        lacking = own or (None if prefix else LACKING.get(name))
        foreign = None if prefix else FOREIGN.get(name)
        known = lacking or foreign
        # UIs send their switches unasked, and turning off what is off already changes nothing.
        is_off = value is False and not (
            known.false_asks_for_something
            if known
            else count < _MOST_COMPARED and _misspells_a_switch_that_is_on(type(owner), name)
        )
        if (own and is_off and own.neutral is None) or (lacking and value == lacking.neutral):
            continue
        if is_off or objections.policy == "warn":
            objections.ignore(param)
        elif lacking and lacking.matters:
            objections.reject_unless_warn(param, lacking.reason)
        elif lacking:
            objections.reject_if_strict(param, lacking.reason)
        elif foreign:
            reason = f"unknown parameter. {foreign.reason}"
            objections.unknown(param, reason, matters=value != foreign.neutral)
        elif count < _MOST_COMPARED:
            _object_to_unknown(param, owner, name, value, objections)
        else:
            objections.unknown(param, "unknown parameter.", matters=False)


def _object_to_unknown(
    param: str, owner: RequestModel, name: str, value: Any, objections: Objections
) -> None:
    usable = _usable_names(type(owner))
    meant = misspelt(name, usable)
    hint = f" Did you mean '{meant}'?" if meant else did_you_mean(name, usable, cutoff=0.8)
    # Beside the field that it resembles, it is some other field.
    given = {*owner.model_fields_set, *(owner.model_extra or ())}
    is_typo = meant is not None and (
        usable[meant] not in given or _disagrees(name, value, getattr(owner, usable[meant], None))
    )
    objections.unknown(param, f"unknown parameter.{hint}", matters=is_typo)


def _misspells_a_switch_that_is_on(kind: type[RequestModel], name: str) -> bool:
    return misspelt(name, _switches_not_off(kind)) is not None


@cache
def _switches_not_off(kind: type[RequestModel]) -> list[str]:
    """The names of the switches that are on by default, or whose default the model decides."""
    fields = kind.model_fields
    switches = {key for key, field in fields.items() if field.annotation in (bool, bool | None)}
    return [
        name
        for name, key in _usable_names(kind).items()
        if key in switches and fields[key].default is not False
    ]


def _disagrees(name: str, value: Any, other: Any) -> bool:
    """Long names are not alike by chance, so two numbers under them are meant for one field."""
    are_numbers = {type(value), type(other)} <= {int, float}
    return len(name) >= _LONG_NAME and are_numbers and value != other


@cache
def _usable_names(kind: type[RequestModel]) -> dict[str, str]:
    """Each name that can take effect here, with the field that it sets."""
    names = {field.alias or key: key for key, field in kind.model_fields.items()}
    barred: set[str] = set()
    if issubclass(kind, GenerationParams):
        names |= {**ALIASES, **kind.RENAMED}
        barred |= {name for name, about in PARAM_INFO.items() if about.instead}
    if issubclass(kind, DialectModel):
        names |= {hint: hint for hint in kind.HINTS}
        barred.update(kind.NO_PLACE_FOR)
    return {name: field for name, field in names.items() if field not in barred}


def _extras(shape: RequestModel, prefix: str) -> Iterator[tuple[str, RequestModel, str, Any]]:
    if isinstance(shape, DialectModel) and shape.allows_unknown_keys:
        return
    for name, value in (shape.__pydantic_extra__ or {}).items():
        yield prefix, shape, name, value
    fields = shape.__dict__
    for name in shape.__pydantic_fields_set__:
        if type(value := fields.get(name)) is str:  # Most are, and asking pydantic's class is slow.
            continue
        if isinstance(value, RequestModel):
            yield from _extras(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], RequestModel):
            for i, item in enumerate(value):
                yield from _extras(item, f"{prefix}{name}[{i}].")
