"""Every sampling parameter, declared once.

The request schemas, the OpenAPI page, `GET /v1/parameters` and the table in the docs all follow
from `GenerationParams`. A parameter's default is its neutral value, which has no effect.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    ValidationInfo,
    model_validator,
)
from pydantic_core import PydanticCustomError

from endturn.core.params.types import (
    INT32,
    MAX_BIASES,
    MAX_CHOICES,
    MAX_LOGPROBS,
    MAX_SCORED_IDS,
    MAX_STOP_IDS,
    EngineJson,
    Items,
    Listed,
    Number,
    ParamInfo,
    RepetitionDetection,
    RequestModel,
    Scalar,
    Situation,
    Text,
    TokenId,
    check_msgpack,
    check_reserved_keys,
    clamp_bias,
    early_stopping_mode,
    is_empty,
    limit_biases,
    listed,
    none_if_minus_one,
    none_if_off,
    refusal_at,
    sparse_biases,
    zero_if_off,
)


class StructuredOutputs(RequestModel):
    """Exactly one constraint on the answer."""

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] = Field(default_factory=list)
    grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None


class GenerationParams(RequestModel):
    """The validated parameters of a request that generates text.

    Each field has a type, a range and a `ParamInfo`. The bodies of the generating routes inherit
    from this class, so a parameter declared here is accepted on all of them.
    """

    RENAMED: ClassVar[Mapping[str, str]] = {}
    """A dialect's own aliases, each mapped to the parameter that it stands for."""

    # Length
    max_tokens: Annotated[
        int | None,
        Field(ge=-1),
        Number,
        AfterValidator(none_if_minus_one),
        ParamInfo(
            "The most tokens to generate. -1 allows the rest of the context. That is also the "
            "default, except on `/v1/completions`, where the default is 16.",
            aliases=("max_completion_tokens", "max_new_tokens"),
            default="replaced",
            by="server",
        ),
    ] = None
    min_tokens: Annotated[
        int,
        Field(ge=0),
        Number,
        ParamInfo(
            "The fewest tokens to generate before the answer may stop. A constraint that allows "
            "no further token still ends it.",
            aliases=("min_length",),
        ),
    ] = 0
    thinking_token_budget: Annotated[
        int | None,
        Field(ge=-1),
        Number,
        AfterValidator(none_if_minus_one),
        ParamInfo(
            "Ends the reasoning after this many tokens, and the answer follows. -1 is no limit.",
            aliases=("thinking_budget_tokens",),
            default="replaced",
            not_with={"beams"},
            by="server",
            matters=False,
        ),
    ] = None

    # The distribution
    temperature: Annotated[
        float,
        Field(ge=0, le=2),
        Number,
        ParamInfo("Divides the logits. 0 is greedy.", default="replaced", not_with={"beams"}),
    ] = 1.0
    min_p: Annotated[
        float,
        Field(ge=0, le=1),
        Number,
        ParamInfo(
            "Drops tokens less likely than this fraction of the likeliest one.",
            default="replaced",
            not_with={"beams"},
        ),
    ] = 0.0
    top_k: Annotated[
        int,
        Field(ge=-1, le=INT32),
        Number,
        AfterValidator(zero_if_off),
        ParamInfo(
            "Keeps the k likeliest tokens. 0 and -1 keep all.",
            default="replaced",
            not_with={"beams"},
        ),
    ] = 0
    top_p: Annotated[
        float,
        Field(ge=0, le=1),
        Number,
        ParamInfo(
            "Keeps the fewest tokens whose probabilities reach this sum.",
            default="replaced",
            not_with={"beams"},
        ),
    ] = 1.0
    top_p_decay: Annotated[
        float,
        Field(gt=0, le=1),
        Number,
        ParamInfo("Multiplies `top_p` after each token.", not_with={"beams"}),
    ] = 1.0
    top_p_min: Annotated[
        float,
        Field(gt=0, le=1),
        Number,
        ParamInfo("The lowest value that `top_p` decays to.", needs="top_p_decay"),
    ] = 1e-6
    top_p_reset_ids: Annotated[
        tuple[TokenId, ...],
        Field(max_length=64),
        Listed,
        ParamInfo("Tokens that reset a decayed `top_p`.", needs="top_p_decay", token_ids=True),
    ] = ()
    seed: Annotated[
        int | None,
        Field(ge=-(2**63), le=2**64 - 1),
        Number,
        AfterValidator(none_if_minus_one),
        ParamInfo(
            "Makes sampling repeatable. Choice i uses seed + i. -1 is no seed.",
            aliases=("random_seed",),
            default="replaced",
        ),
    ] = None

    # Penalties, biases and bans
    frequency_penalty: Annotated[
        float,
        Field(ge=-2, le=2),
        Number,
        ParamInfo(
            "Subtracted from a logit for each time its token is in the answer.",
            default="replaced",
            not_with={"beams"},
        ),
    ] = 0.0
    presence_penalty: Annotated[
        float,
        Field(ge=-2, le=2),
        Number,
        ParamInfo(
            "Subtracted from a logit once if its token is in the answer.",
            default="replaced",
            not_with={"beams"},
        ),
    ] = 0.0
    repetition_penalty: Annotated[
        float,
        Field(ge=0.01, le=100),
        Number,
        ParamInfo(
            "Scales down the logits of tokens in the prompt or the answer.",
            default="replaced",
            not_with={"beams"},
        ),
    ] = 1.0
    no_repeat_ngram_size: Annotated[
        int,
        Field(ge=0, le=128),
        Number,
        ParamInfo(
            "Bans repeating any n-gram of this size, including the prompt's.", default="replaced"
        ),
    ] = 0
    logit_bias: Annotated[
        dict[
            TokenId, Annotated[float, Field(ge=-100, le=100), Number, BeforeValidator(clamp_bias)]
        ],
        BeforeValidator(limit_biases),
        ParamInfo(
            "Added to the logits of the given token ids. A bias past 100 or -100 counts as that.",
            token_ids=True,
            default="added to",
            not_with={"beams"},
        ),
    ] = Field(default_factory=dict)
    embedding_bias: Annotated[
        dict[TokenId, Annotated[float, Field(ge=-1e30, le=1e30), Number]],
        BeforeValidator(sparse_biases, json_schema_input_type=list[float] | dict[str, float]),
        ParamInfo(
            "Added to the logits: a list indexed by token id, or a map like `logit_bias`.",
            token_ids=True,
            not_with={"beams"},
        ),
    ] = Field(default_factory=dict)
    bad: Annotated[
        tuple[Text, ...],
        Field(max_length=128),
        Listed,
        ParamInfo(
            "Bans the token sequences of these words, with or without a leading space.",
            aliases=("bad_words",),
            default="added to",
        ),
    ] = ()
    bad_token_ids: Annotated[
        tuple[TokenId, ...],
        Field(max_length=MAX_BIASES),
        Listed,
        ParamInfo("Tokens that are never generated.", token_ids=True, default="added to"),
    ] = ()
    allowed_token_ids: Annotated[
        tuple[TokenId, ...],
        Field(max_length=MAX_BIASES),
        Listed,
        ParamInfo(
            "The only tokens that may be generated.", token_ids=True, not_with={"beams", "grammar"}
        ),
    ] = ()
    structured_outputs: Annotated[
        StructuredOutputs | None,
        ParamInfo(
            "Constrains the answer with one of `json`, `json_object`, `regex`, `choice`, "
            "`grammar` and `structural_tag`.",
            aliases=("guided_decoding",),
            not_with={"beams"},
        ),
    ] = None

    # Stopping
    stop: Annotated[
        tuple[Text, ...],
        Field(fail_fast=True),
        BeforeValidator(listed, json_schema_input_type=str | list[str]),
        ParamInfo("Strings that end the answer.", default="added to", by="server"),
    ] = ()
    stop_token_ids: Annotated[
        tuple[TokenId, ...],
        Field(max_length=MAX_STOP_IDS),
        Listed,
        ParamInfo(
            "Tokens that end the answer, besides the model's own, which count towards the limit.",
            token_ids=True,
            default="added to",
            by="server",
        ),
    ] = ()
    end_id: Annotated[
        TokenId | None,
        ParamInfo(
            "Replaces the model's end tokens.", token_ids=True, not_with={"grammar"}, by="server"
        ),
    ] = None
    ignore_eos: Annotated[
        bool, ParamInfo("Generates past the model's end tokens.", not_with={"grammar"}, by="server")
    ] = False
    include_stop_str_in_output: Annotated[
        bool, ParamInfo("Keeps the text of the `stop` or `stop_token_ids` match.", by="server")
    ] = False
    repetition_detection: Annotated[
        RepetitionDetection | None,
        AfterValidator(none_if_off),
        ParamInfo(
            "Stops a reply that loops: one that ends in `min_count` copies of a pattern of "
            "`min_pattern_size` to `max_pattern_size` tokens.",
            default="replaced",
            not_with={"beams"},
        ),
    ] = None

    # Several sequences
    n: Annotated[
        int,
        Field(ge=1, le=MAX_CHOICES),
        Number,
        ParamInfo(
            "The number of choices to return for each prompt.",
            aliases=("num_return_sequences",),
            not_with={"one message"},
            by="server",
        ),
    ] = 1
    best_of: Annotated[
        int | None,
        Field(ge=1, le=MAX_CHOICES),
        Number,
        ParamInfo(
            "Samples this many choices, and returns the `n` with the best mean logprob.",
            by="logprobs",
        ),
    ] = None
    use_beam_search: Annotated[
        bool,
        ParamInfo(
            "Uses beam search instead of sampling. The width is `beam_width`, `best_of` or `n`.",
            not_with={"images", "stream"},
            by="logprobs",
        ),
    ] = False
    beam_width: Annotated[
        int,
        Field(ge=1, le=MAX_LOGPROBS // 2),
        Number,
        ParamInfo(
            "The number of beams to keep. A value above 1 turns beam search on.",
            aliases=("num_beams",),
            not_with={"images", "stream"},
            by="logprobs",
        ),
    ] = 1
    length_penalty: Annotated[
        float,
        Field(ge=-10, le=10),
        Number,
        ParamInfo(
            "A beam's score is its logprob divided by its length to this power.",
            needs="use_beam_search",
            by="logprobs",
        ),
    ] = 1.0
    early_stopping: Annotated[
        bool | Literal["never"],
        BeforeValidator(early_stopping_mode),
        ParamInfo(
            "What to do once enough beams have ended. `true` stops, `false` continues while a "
            "better beam is likely, and `never` continues while one is possible.",
            needs="use_beam_search",
            by="logprobs",
        ),
    ] = False
    beam_search_diversity_rate: Annotated[
        float,
        Field(ge=0, le=1000),
        Number,
        ParamInfo(
            "For ranking, subtracts (k - 1) times this from a beam's k-th best logprob.",
            needs="use_beam_search",
            by="logprobs",
        ),
    ] = 0.0

    # The prompt
    suffix: Annotated[
        str,
        ParamInfo(
            "The text that follows a completion. The model must have fill-in-the-middle tokens.",
            by="server",
        ),
    ] = ""
    add_special_tokens: Annotated[
        bool | None,
        ParamInfo(
            "Adds the tokenizer's special tokens, such as BOS. On by default for text completions.",
            by="server",
        ),
    ] = None
    truncate_prompt_tokens: Annotated[
        int | None,
        Field(ge=-1),
        Number,
        ParamInfo(
            "Truncates the prompt to this many tokens. -1 keeps as many as fit with the answer.",
            not_with={"images"},
            by="server",
        ),
    ] = None
    truncation_side: Annotated[
        Literal["left", "right"],
        ParamInfo(
            "The side of the prompt that is cut off.", needs="truncate_prompt_tokens", by="server"
        ),
    ] = "left"
    cache_salt: Annotated[
        Text, ParamInfo("Only requests with the same salt share cached prompt prefixes.")
    ] = ""

    # The reply
    echo: Annotated[
        bool,
        ParamInfo(
            "Puts the prompt before a completion's text, or the message that a chat continues "
            "before its answer.",
            not_with={"one message"},
            by="server",
        ),
    ] = False
    exclude_input_from_output: Annotated[
        bool, ParamInfo("The opposite of `echo`.", not_with={"one message"}, by="server")
    ] = True
    detokenize: Annotated[
        bool,
        ParamInfo(
            "`false` returns `token_ids` and no text.", not_with={"one message"}, by="server"
        ),
    ] = True
    skip_special_tokens: Annotated[
        bool, ParamInfo("Leaves special tokens out of the text.", default="replaced", by="server")
    ] = True
    spaces_between_special_tokens: Annotated[
        bool, ParamInfo("Puts a space between adjacent special tokens in the text.", by="server")
    ] = False
    logprobs: Annotated[
        bool,
        ParamInfo(
            "Returns each token's logprob, before penalties and temperature. "
            "On `/v1/completions`, a number also sets `top_logprobs`.",
            aliases=("return_log_probs",),
        ),
    ] = False
    top_logprobs: Annotated[
        int,
        Field(ge=-1),
        Number,
        ParamInfo(
            "Also returns this many likeliest tokens per position, up to `--max-logprobs`. "
            "-1 is the whole vocabulary.",
            needs="logprobs",
        ),
    ] = 0
    logprob_token_ids: Annotated[
        tuple[TokenId, ...],
        Field(max_length=MAX_SCORED_IDS),
        Listed,
        ParamInfo(
            "Returns the chosen token and these for each new position, in place of the likeliest.",
            needs="logprobs",
            token_ids=True,
            not_with={"beams"},
        ),
    ] = ()
    prompt_logprobs: Annotated[
        int | None,
        Field(ge=-1),
        Number,
        ParamInfo(
            "Returns the prompt's logprobs, with this many likeliest tokens per position, up to "
            "`--max-logprobs`. -1 is the whole vocabulary.",
            not_with={"images", "one message"},
        ),
    ] = None
    return_token_ids: Annotated[
        bool,
        ParamInfo(
            "Returns `prompt_token_ids` and `token_ids`.", not_with={"one message"}, by="server"
        ),
    ] = False
    return_prompt_text: Annotated[
        bool,
        ParamInfo(
            "Returns `prompt_text`, the text of the tokens that the model read.",
            not_with={"one message"},
            by="server",
        ),
    ] = False
    return_tokens_as_token_ids: Annotated[
        bool, ParamInfo("Writes each token in logprobs as `token_id:N`.", by="logprobs")
    ] = False
    return_perf_metrics: Annotated[
        bool, ParamInfo("Returns each choice's timings.", not_with={"one message"}, by="server")
    ] = False

    # For vLLM's scheduler, connectors and plugins
    priority: Annotated[
        int,
        Field(ge=-INT32 - 1, le=INT32),
        Number,
        ParamInfo(
            "Requests with a lower value are served first.",
            flag="--scheduling-policy priority",
            matters=False,
        ),
    ] = 0
    kv_transfer_params: Annotated[
        EngineJson,
        ParamInfo(
            "Passed to the KV connector for disaggregated prefill. Its answer is in the reply.",
            flag="--kv-transfer-config",
            not_with={"beams"},
        ),
    ] = Field(default_factory=dict)
    ec_transfer_params: Annotated[
        EngineJson,
        ParamInfo(
            "Like `kv_transfer_params`, for the encoder cache.",
            flag="--ec-transfer-config",
            not_with={"beams"},
        ),
    ] = Field(default_factory=dict)
    mm_processor_kwargs: Annotated[
        EngineJson,
        ParamInfo("Settings for the model's image processor.", flag="--trust-request-mm-kwargs"),
    ] = Field(default_factory=dict)
    vllm_xargs: Annotated[
        dict[str, Scalar | Items[Scalar]],
        Field(max_length=256),
        AfterValidator(check_msgpack),
        AfterValidator(check_reserved_keys),
        ParamInfo(
            "Passed unchanged to the operator's logits processors and other plugins.",
            not_with={"beams"},
        ),
    ] = Field(default_factory=dict)

    # TensorRT-LLM's fields that cannot work over HTTP
    additional_model_outputs: Annotated[
        Any, ParamInfo("It names tensors of a built TensorRT engine.", instead="Use logprobs.")
    ] = None
    apply_batched_logits_processor: Annotated[
        bool,
        ParamInfo(
            "It turns on a Python callback.", instead="Use logit_bias or structured_outputs."
        ),
    ] = False
    logits_processor: Annotated[
        Any, ParamInfo("It is Python code.", instead="Use logit_bias or structured_outputs.")
    ] = None
    lookahead_config: Annotated[
        Any,
        ParamInfo(
            "Speculative decoding is set for the whole engine.",
            instead="Start the server with --speculative-config.",
        ),
    ] = None
    pad_id: Annotated[
        int | None,
        ParamInfo("Replies are never padded.", instead="To set the end token, use end_id."),
    ] = None
    return_context_logits: Annotated[
        bool, ParamInfo("It returns all logits for every token.", instead="Use prompt_logprobs.")
    ] = False
    return_encoder_output: Annotated[
        bool, ParamInfo("Only decoder models generate here.", instead="Serve an embedding model.")
    ] = False
    return_generation_logits: Annotated[
        bool, ParamInfo("It returns all logits for every token.", instead="Use top_logprobs.")
    ] = False

    @model_validator(mode="wrap")
    @classmethod
    def _fold_aliases(
        cls, data: Any, handler: ModelWrapValidatorHandler[Any], info: ValidationInfo
    ) -> Any:
        """Replace aliases with our names. A `dict` context receives the names the caller used."""
        if not isinstance(data, dict):
            return handler(data)
        client_names = info.context if info.context is not None else {}
        aliases = {**ALIASES, **cls.RENAMED}
        data = {k: v for k, v in data.items() if not is_empty(v) or cls._requires(k)}
        for alias in [key for key in data if key in aliases]:
            name, value = aliases[alias], data.pop(alias)
            if name in data and data[name] != value:
                raise _disagreement(alias, client_names.get(name, name))
            if name not in data:
                data[name], client_names[name] = value, alias
        params = handler(data)
        if "exclude_input_from_output" in data:
            if "echo" in data and params.echo == params.exclude_input_from_output:
                raise _disagreement("exclude_input_from_output", "echo")
            client_names["echo"] = "exclude_input_from_output"
            params = params.model_copy(update={"echo": not params.exclude_input_from_output})
        return params

    @classmethod
    def _requires(cls, name: str) -> bool:
        return name in cls.model_fields and cls.model_fields[name].is_required()

    if TYPE_CHECKING:  # The constructor also takes aliases and lists, unlike the field types.

        def __init__(self, **values: Any) -> None: ...

    def asks_for(self, name: str) -> bool:
        """Return whether the parameter differs from its neutral value."""
        return bool(getattr(self, name) != NEUTRAL[name])

    @property
    def searches_beams(self) -> bool:
        return self.use_beam_search or self.beam_width > 1


def _disagreement(name: str, other: str) -> PydanticCustomError:
    return refusal_at(name, f"disagrees with '{other}'. Send one of them")


PARAM_INFO: Mapping[str, ParamInfo] = {
    name: next(item for item in field.metadata if isinstance(item, ParamInfo))
    for name, field in GenerationParams.model_fields.items()
}
ALIASES: Mapping[str, str] = {
    alias: name for name, info in PARAM_INFO.items() for alias in info.aliases
}
NEUTRAL: Mapping[str, Any] = dict(GenerationParams())
NOT_WITH: Mapping[Situation, tuple[str, ...]] = {
    situation: tuple(name for name, info in PARAM_INFO.items() if situation in info.not_with)
    for situation in get_args(Situation)
}
