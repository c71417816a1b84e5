"""Decides what happens to the fields of a request that its schema does not declare.

A field that is in none of the tables here, and is not a typo, is by default ignored and listed in
X-Endturn-Ignored. So the tables of other servers' fields hold only those that change the answer.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, NamedTuple

from endturn.core.errors import did_you_mean, misspelt, shorten
from endturn.core.objections import Objections
from endturn.core.params import ALIASES, PARAM_INFO, GenerationParams, RequestModel, is_empty

# A typo check compares a field with every known name, so only this many fields get one.
_MAX_TYPO_CHECKS = 256
_LONG_NAME = 9
_LEAVES = frozenset({str, int, float, bool, dict})


class UnsupportedField(NamedTuple):
    """A known field that endturn cannot apply. The `reason` is shown in the error."""

    reason: str
    neutral: Any = None
    """A value that asks for what endturn does anyway."""
    matters: bool = True
    """Whether ignoring the field would give an answer that the caller did not ask for."""
    on_by_default: bool = False
    """Whether this is a switch that `false` turns off. A neutral value of True implies it."""


def ignorable(reason: str, neutral: Any = None) -> UnsupportedField:
    """Declare an unsupported field without which the answer is just as good."""
    return UnsupportedField(reason, neutral, matters=False)


class DialectModel(RequestModel):
    """A request schema that also lists the fields that it recognises but does not apply."""

    HINTS: ClassVar[frozenset[str]] = frozenset()
    """Labels and hints. They are accepted silently, since they do not change the answer."""
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {}
    """The dialect's fields that endturn cannot apply."""
    CLIENT_NAMES: ClassVar[Mapping[str, str]] = {}
    """Maps the internal request's field names to the dialect's, for errors."""
    NO_PLACE_FOR: ClassVar[tuple[str, ...]] = ()
    """Parameters that this route refuses. They are never suggested for a typo."""

    @property
    def allows_unknown_keys(self) -> bool:
        """Whether to skip the check, as for our own earlier output, to which SDKs add keys."""
        return False


def _belonging_to(
    owner: str, fields: Mapping[str, Any], use: Mapping[str, str] | None = None
) -> dict[str, UnsupportedField]:
    """Build a table of foreign fields. `fields` gives neutral values, `use` our equivalents."""
    advice = {name: f" Use {ours}." for name, ours in (use or {}).items()}
    return {
        name: UnsupportedField(f"It belongs to {owner}.{advice.get(name, '')}", fields.get(name))
        for name in (*fields, *advice)
    }


_LLAMA_CPP = _belonging_to(
    "llama.cpp",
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
_SGLANG = _belonging_to(
    "SGLang",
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
# TensorRT-LLM's sampling fields are all declared as parameters. These are its server's fields.
_TENSORRT_LLM = _belonging_to(
    "TensorRT-LLM",
    {**dict.fromkeys(("disaggregated_params", "prompt_token_ids")), "prompt_ignore_length": 0},
    {"lora_request": "the adapter's name as model"},
)
GUIDED_KINDS = ("json", "regex", "choice", "grammar")
_ACTIVATIONS = ("normalize", "activation", "softmax")
_EARLIER_VLLM = _belonging_to(
    "an earlier vLLM",
    {
        **dict.fromkeys(("logits_processors", "guided_whitespace_pattern")),
        **dict.fromkeys(_ACTIVATIONS, True),
    },
    {
        **{f"guided_{kind}": f"structured_outputs.{kind}" for kind in GUIDED_KINDS},
        **dict.fromkeys(_ACTIVATIONS, "use_activation"),
    },
)
_CHAT_SWITCHES = ("add_generation_prompt", "enable_thinking", "parallel_tool_calls")
WITHOUT_A_CHAT: Mapping[str, UnsupportedField] = dict.fromkeys(
    _CHAT_SWITCHES, UnsupportedField("it applies only to chat.", matters=False, on_by_default=True)
)
"""The chat switches, for routes that take plain text and so cannot be affected by them."""
_CHAT_FIELDS = {
    **dict.fromkeys(("messages", "tools", "functions", "function_call", "audio")),
    **dict.fromkeys(("continue_final_message", "documents", "chat_template_kwargs")),
    **dict.fromkeys(_CHAT_SWITCHES, True),
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "tool_choice": "auto",
}
_RESPONSES_FIELDS = {
    **dict.fromkeys(("input", "instructions", "text", "max_output_tokens")),
    **dict.fromkeys(("previous_response_id", "conversation")),
}
_MESSAGES_FIELDS = dict.fromkeys(("system", "stop_sequences", "output_config", "output_format"))
_FOREIGN: Mapping[str, UnsupportedField] = {
    **_LLAMA_CPP,
    **_SGLANG,
    **_TENSORRT_LLM,
    **_EARLIER_VLLM,
    **_belonging_to("/v1/chat/completions", _CHAT_FIELDS),
    **_belonging_to("/v1/completions", dict.fromkeys(("prompt", "suffix"))),
    **_belonging_to("/v1/responses", _RESPONSES_FIELDS),
    **_belonging_to("/v1/messages", _MESSAGES_FIELDS),
}
"""Fields of other servers and routes. One is looked up only if the route does not declare it."""

_RENDER = "it belongs to vLLM's /render routes. Use /tokenize."
_HARMONY = "conversations are sent and returned as items only."

VLLM_ONLY: Mapping[str, UnsupportedField] = {
    "chat_template": UnsupportedField(
        "a template is code, so only the operator can set it, with --chat-template."
    ),
    "enable_response_messages": UnsupportedField(_HARMONY),
    "media_io_kwargs": UnsupportedField("only the server's --media-io-kwargs apply."),
    "mm_payload": ignorable(_RENDER, "tensors"),
    "previous_input_messages": UnsupportedField(_HARMONY),
    "prompt_embeds": UnsupportedField("a prompt must be text or token ids."),
    "return_mm_kwargs": ignorable(_RENDER, True),
    "return_token_offsets": ignorable(_RENDER),
    "return_weight_versions": UnsupportedField("replies do not say which weights wrote them."),
    "routed_experts_prompt_start": UnsupportedField("expert routing is not returned.", 0),
    "stream_interval": ignorable("it is set for the whole server, with --stream-interval.", 1),
    "watermarking": UnsupportedField(
        "it is set for the whole server, with --watermark-config.", on_by_default=True
    ),
}
"""The fields of vLLM's requests that endturn does not support."""


def check_unknown_fields(body: RequestModel, objections: Objections) -> None:
    """Report every undeclared field of the body, at any depth, to `objections`."""
    for count, (prefix, owner, name, value) in enumerate(_extras(body)):
        param = prefix + shorten(name)
        if is_empty(value):
            continue
        if isinstance(owner, DialectModel) and name in owner.HINTS:
            objections.hints[param] = value
            continue
        own = owner.UNSUPPORTED.get(name) if isinstance(owner, DialectModel) else None
        unsupported = own or (None if prefix else VLLM_ONLY.get(name))
        foreign = None if prefix else _FOREIGN.get(name)
        known = unsupported or foreign
        # UIs send all their switches, and `false` changes nothing for one that is already off.
        is_off = value is False and not (
            (known.on_by_default or known.neutral is True)
            if known
            else count < _MAX_TYPO_CHECKS and misspelt(name, _default_on_switches(type(owner)))
        )
        if (own and is_off and own.neutral is None) or (
            unsupported and value == unsupported.neutral
        ):
            continue
        if is_off or objections.policy == "warn":
            objections.ignore(param)
        elif unsupported and unsupported.matters:
            objections.reject_unless_warn(param, unsupported.reason)
        elif unsupported:
            objections.reject_if_strict(param, unsupported.reason)
        elif foreign:
            reason = f"unknown parameter. {foreign.reason}"
            objections.unknown(param, reason, matters=value != foreign.neutral)
        elif count < _MAX_TYPO_CHECKS:
            _report_unknown(param, owner, name, value, objections)
        else:
            objections.unknown(param, "unknown parameter.", matters=False)


def _report_unknown(
    param: str, owner: RequestModel, name: str, value: Any, objections: Objections
) -> None:
    usable = _usable_names(type(owner))
    meant = misspelt(name, usable)
    hint = f" Did you mean '{meant}'?" if meant else did_you_mean(name, usable, cutoff=0.8)
    # If the request also sets the field that this one resembles, it is probably not a typo.
    given = {*owner.model_fields_set, *(owner.model_extra or ())}
    is_typo = meant is not None and (
        usable[meant] not in given or _disagrees(name, value, getattr(owner, usable[meant], None))
    )
    objections.unknown(param, f"unknown parameter.{hint}", matters=is_typo)


@cache
def _default_on_switches(kind: type[RequestModel]) -> list[str]:
    """Return the switches that are on by default, or whose default the model decides."""
    fields = kind.model_fields
    switches = {key for key, field in fields.items() if field.annotation in (bool, bool | None)}
    return [
        name
        for name, key in _usable_names(kind).items()
        if key in switches and fields[key].default is not False
    ]


def _disagrees(name: str, value: Any, other: Any) -> bool:
    """Return whether two numbers conflict. Long names are not alike by chance."""
    are_numbers = {type(value), type(other)} <= {int, float}
    return len(name) >= _LONG_NAME and are_numbers and value != other


@cache
def _usable_names(kind: type[RequestModel]) -> dict[str, str]:
    """Map each name that can take effect in this schema to the field that it sets."""
    names = {field.alias or key: key for key, field in kind.model_fields.items()}
    refused: set[str] = set()
    if issubclass(kind, GenerationParams):
        names |= {**ALIASES, **kind.RENAMED}
        refused |= {name for name, info in PARAM_INFO.items() if info.instead}
    if issubclass(kind, DialectModel):
        names |= {hint: hint for hint in kind.HINTS}
        refused.update(kind.NO_PLACE_FOR)
    return {name: field for name, field in names.items() if field not in refused}


def _extras(shape: RequestModel) -> list[tuple[str, RequestModel, str, Any]]:
    """Return the path prefix, owner, name and value of each undeclared field.

    This runs for each message, and most have none, so a path is only built for what is found.
    """
    if isinstance(shape, DialectModel) and shape.allows_unknown_keys:
        return []
    extra, fields = shape.__pydantic_extra__, shape.__dict__
    found = [("", shape, name, value) for name, value in extra.items()] if extra else []
    for name in shape.__pydantic_fields_set__:
        value = fields.get(name)
        if (kind := type(value)) in _LEAVES:  # isinstance is slow on pydantic's classes.
            continue
        if kind is list and value:
            found += _extras_of_items(name, value)
        elif isinstance(value, RequestModel) and (inner := _extras(value)):
            found += [(f"{name}.{each[0]}", *each[1:]) for each in inner]
    return found


def _extras_of_items(path: str, items: list[Any]) -> list[tuple[str, RequestModel, str, Any]]:
    """Return what `_extras` finds in a list of schemas, or in a list of such lists."""
    found: list[tuple[str, RequestModel, str, Any]] = []
    if items and isinstance(items[0], RequestModel):
        for i, item in enumerate(items):
            if inner := _extras(item):
                found += [(f"{path}[{i}].{each[0]}", *each[1:]) for each in inner]
    elif items and type(items[0]) is list and items[0] and isinstance(items[0][0], RequestModel):
        for i, item in enumerate(items):
            found += _extras_of_items(f"{path}[{i}]", item)
    return found
