"""The options of a model, each declared once. `core/options` explains a declaration."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from endturn.core.credentials import read_secret
from endturn.core.errors import SetupError
from endturn.core.options import (
    ENGINES,
    LOCAL_ENGINES,
    REMOTE_ENGINES,
    TORCH_ENGINES,
    declared,
    subject,
    values,
)
from endturn.core.options.values import (
    CONTEXT,
    COUNT,
    COUNT_OR_ZERO,
    DURATION,
    FILE,
    FOLDER,
    JSON,
    NAME,
    SECONDS,
    SWITCH,
    ValueType,
)
from endturn.core.params import MAX_LOGPROBS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKPOINT = "checkpoint"
"""The subject of the options that decide how a checkpoint is read. `inspect` takes these."""

_LOCAL_OR_REMOTE = (*LOCAL_ENGINES, "remote")
_STOP_TOKENS = ValueType("TOKEN", repeats=True)

_model = subject("models", scope="one model")
# The remote engine reads a checkpoint too, but only for its end tokens.
_tokenizer = subject(CHECKPOINT, scope="one model", engines=_LOCAL_OR_REMOTE)
_download = subject(
    CHECKPOINT, scope="every model", engines=_LOCAL_OR_REMOTE, changes_answers=False, forwarded=True
)
_checkpoint = subject(CHECKPOINT, scope="one model", engines=LOCAL_ENGINES, in_vllm=True)
_engine = subject("engine", scope="one model", engines=LOCAL_ENGINES)
_lora = subject("LoRA adapters", scope="one model", engines=("vllm",), tasks=("generate",))
_upstream = subject("upstream", scope="one model", engines=REMOTE_ENGINES)
_generation = subject("generation", scope="one model", engines=LOCAL_ENGINES, in_vllm=True)
_task = subject("embeddings and scores", scope="one model", engines=LOCAL_ENGINES)
_cache = subject("caches", scope="every model", changes_answers=False)
_limit = subject("limits", scope="every model", engines=LOCAL_ENGINES, changes_answers=False)
_media_limit = subject("limits", scope="server", changes_answers=False)


@dataclass(frozen=True, slots=True)
class ModelOptions:
    """Which model to run, and how. Each name is that of a flag, with underscores."""

    model: str = _model(
        DEFAULT_MODEL,
        ValueType("MODEL"),
        "A Hub name, a folder, a `.gguf` file, `repo:quant`, or an upstream's name for its model.",
        in_vllm=True,
    )
    engine: str = _model(
        "auto",
        values.one_of("auto", *ENGINES),
        "What runs the model. `auto` is llamacpp for GGUF, vllm on a GPU, and otherwise "
        "transformers. Only vllm and transformers carry over to other models.",
        scope="every model",
    )
    served_model_name: Sequence[str] = _model(
        (),
        ValueType("NAME", nargs="+"),
        "The names to answer to, or patterns such as `claude-*`. Unset, the name is MODEL.",
        changes_answers=False,
        in_vllm=True,
    )
    idle_timeout: float | None = _model(
        None,
        ValueType("TIME|never", lambda text: None if text == "never" else values.duration(text)),
        "Load the model at its first request, and unload it after this long without one, or when "
        "another needs its room. Unset, it loads at the start and stays.",
        scope="every model",
        engines=LOCAL_ENGINES,
        changes_answers=False,
    )

    revision: str | None = _checkpoint(
        None, NAME, "A branch, tag or commit on the Hub.", forwarded=True
    )
    tokenizer: str | None = _tokenizer(
        None, NAME, "Take the tokenizer from this checkpoint.", forwarded=True
    )
    tokenizer_revision: str | None = _tokenizer(
        None, NAME, "The tokenizer's branch, tag or commit on the Hub.", forwarded=True
    )
    tokenizer_mode: str = _tokenizer(
        "auto", NAME, "One of vLLM's tokenizer modes, such as `hf` or `mistral`.", forwarded=True
    )
    trust_remote_code: bool = _tokenizer(
        False, SWITCH, "Run the code that comes with the checkpoint.", forwarded=True
    )
    download_dir: str | None = _download(
        None, FOLDER, "Download to this folder instead of the Hugging Face cache."
    )
    hf_token: str | None = _download(
        None, ValueType("TOKEN", nargs="?"), "For gated models. Unset, `HF_TOKEN`.", secret=True
    )
    chat_template: str | None = _checkpoint(
        None, FILE, "Use this chat template: a Jinja file, its text, or `chatml-tools`."
    )
    chat_template_content_format: str = _checkpoint(
        "auto",
        values.one_of("auto", "string", "openai"),
        "Give the template a message's text as a string, or with `openai` as a list of parts.",
    )
    add_stop_token: Sequence[str] = _tokenizer(
        (), _STOP_TOKENS, "Also end turns at this token, given as its text or its id."
    )
    remove_stop_token: Sequence[str] = _tokenizer(
        (), _STOP_TOKENS, "Do not end turns at this token, given as its text or its id."
    )
    tool_call_parser: str | None = _checkpoint(
        None, NAME, "Read tool calls in this format instead of the detected one."
    )
    reasoning_parser: str | None = _checkpoint(
        None, NAME, "Read reasoning in this format instead of the detected one."
    )

    devices: Sequence[int] = _engine(
        (),
        ValueType("N", values.devices, "+"),
        "The GPUs to run on, such as `0,1`. Several need vLLM.",
        scope="every model",
        engines=TORCH_ENGINES,
        hints={"llamacpp": "llama.cpp has its own --device."},
        changes_answers=False,
    )
    dtype: str = _engine(
        "auto",
        values.one_of("auto", "half", "float16", "bfloat16", "float", "float32"),
        "The precision of the weights and activations.",
        scope="every model",
        engines=TORCH_ENGINES,
        hints={"llamacpp": "A GGUF file's precision is fixed."},
        forwarded=True,
    )
    max_model_len: int | None = _engine(
        None, CONTEXT, "The context length in tokens, prompt and answer together.", forwarded=True
    )
    max_num_seqs: int | None = _engine(
        None, COUNT, "The most sequences in one batch.", changes_answers=False, forwarded=True
    )
    kv_cache_memory_bytes: int | None = _engine(
        None,
        COUNT,
        "The size of the KV cache.",
        engines=TORCH_ENGINES,
        hints={"llamacpp": "llama.cpp's cache holds --max-num-seqs times --max-model-len tokens."},
        changes_answers=False,
        forwarded=True,
    )
    reasoning_parser_plugin: str | None = _engine(
        None, FILE, "A Python file that registers a reasoning parser with vLLM.", forwarded=True
    )
    llama_server: str | None = _engine(
        None,
        FILE,
        "llama.cpp's server program. Unset, `llama-server` on PATH.",
        engines=("llamacpp",),
        hints=dict.fromkeys(("auto", *TORCH_ENGINES), "That engine runs GGUF models."),
        changes_answers=False,
    )

    lora_modules: Sequence[tuple[str, str]] = _lora(
        (), ValueType("NAME=PATH", values.adapter, "+"), "The adapters to serve.", in_vllm=True
    )
    runtime_lora_dir: str | None = _lora(
        None, FOLDER, "Let callers load and unload this folder's adapters.", changes_answers=False
    )
    max_runtime_loras: int = _lora(
        256, COUNT, "The most adapters that callers may have loaded.", changes_answers=False
    )

    base_url: str | None = _upstream(None, ValueType("URL"), "The upstream's URL.", secret=True)
    upstream: str = _upstream(
        "openai",
        ValueType("openai|vllm|FILE"),
        "Which parameters the upstream applies: OpenAI's, vLLM's, or those in a report of "
        "`endturn check --json`.",
        engines=("remote",),
    )
    upstream_key_env: str | None = _upstream(
        None,
        NAME,
        "The variable that holds the upstream's key, or `none` to send no key.",
        changes_answers=False,
    )
    upstream_timeout: float = _upstream(
        120, SECONDS, "Fail a request if the upstream is silent this long.", changes_answers=False
    )
    upstream_retries: int = _upstream(
        2,
        ValueType("N", values.whole_number(10)),
        "The most retries of one request, up to 10.",
        changes_answers=False,
    )

    sampling_defaults: Mapping[str, Any] = _generation(
        {},
        JSON,
        "Defaults for the parameters that a request leaves unset. They override the checkpoint's.",
        engines=ENGINES,
        tasks=("generate",),
        in_vllm=False,
        aliases=("--override-generation-config",),
    )
    generation_config: str = _generation(
        "auto",
        ValueType("auto|vllm|DIR", is_path=True),
        "Take sampling defaults from the checkpoint (`auto`), from nowhere (`vllm`), or from the "
        "`generation_config.json` in this folder.",
    )
    default_chat_template_kwargs: Mapping[str, Any] = _generation(
        {}, JSON, "Defaults for a request's `chat_template_kwargs`.", engines=_LOCAL_OR_REMOTE
    )
    tool_strict_level: str | None = _generation(
        None,
        values.one_of("auto", "function", "parameter"),
        "Unset or with `function`, a tool call that cannot be run is corrected. `parameter` puts "
        "every call under a grammar from the start, and `auto` does neither.",
        scope="every model",
        tasks=("generate",),
    )
    exclude_tools_when_tool_choice_none: bool = _generation(
        False,
        SWITCH,
        'Leave the tools out of the prompt under `tool_choice: "none"`, at the cost of its cache.',
        scope="every model",
        tasks=("generate",),
    )
    allowed_media_domains: Sequence[str] = _generation(
        (),
        ValueType("HOST", nargs="+"),
        "The hosts that images, audio and video may be fetched from. Unset, no URL is fetched.",
        scope="every model",
        engines=ENGINES,
        changes_answers=False,
    )
    media_io_kwargs: Mapping[str, Any] = _generation(
        {},
        JSON,
        'How vLLM samples the frames of a video, such as `{"video": {"num_frames": 16}}`.',
        engines=ENGINES,
        forwarded=True,
    )
    enable_tokenizer_info_endpoint: bool = _engine(
        False,
        SWITCH,
        "Serve `/tokenizer_info`, which shows the chat template.",
        engines=("vllm",),
        changes_answers=False,
        in_vllm=True,
    )
    trust_request_mm_kwargs: bool = _generation(
        False, SWITCH, "Let requests set `mm_processor_kwargs`, which can exhaust memory."
    )

    truncate_prompt_tokens: int | None = _task(
        None,
        CONTEXT,
        "Truncate a longer input to this many tokens instead of refusing it. -1 is the context.",
        tasks=("embed", "score"),
    )
    matryoshka: bool = _task(
        False, SWITCH, "Allow `dimensions` although the checkpoint does not.", tasks=("embed",)
    )

    token_cache_bytes: int = _cache(
        128 * 2**20,
        COUNT_OR_ZERO,
        "The size of the cache of tokenized prompts, which later turns reuse.",
        engines=LOCAL_ENGINES,
    )
    image_cache_bytes: int = _cache(
        256 * 2**20, COUNT_OR_ZERO, "The size of the cache of decoded images, audio and video."
    )

    max_logprobs: int = _limit(
        MAX_LOGPROBS,
        ValueType("N", values.limit_or_minus_one),
        "The largest `top_logprobs` or `prompt_logprobs` that a request may have. -1 is no limit.",
        engines=ENGINES,
        forwarded=True,
    )
    max_logprobs_per_request: int = _limit(
        2**22,
        COUNT,
        "The most logprobs in one request: choices times tokens times logprobs for each token.",
        engines=ENGINES,
    )
    max_tool_grammar_bytes: int = _limit(
        4 * 2**20, COUNT, "The most bytes in a request's enforced tool schemas, once expanded."
    )
    grammar_timeout: float = _limit(10, SECONDS, "The time allowed to compile a schema or grammar.")
    max_grammar_ms_per_token: int | None = _limit(
        None,
        ValueType("MS", values.size),
        "The average time that a grammar may take for each token. Unset, it is 1 for every 5,000 "
        "tokens of the vocabulary, and at least 10.",
    )
    max_audio_seconds: float = _limit(
        3600, DURATION, "The longest recording.", tasks=("transcribe",)
    )
    max_images: int = _media_limit(32, COUNT, "The most images in one request.")
    max_image_bytes: int = _media_limit(20 * 2**20, COUNT, "The largest image file.")
    max_image_pixels: int = _media_limit(
        64 * 2**20, COUNT, "The most pixels in all of a request's images."
    )
    max_clips: int = _media_limit(32, COUNT, "The most audio clips and videos in one request.")
    max_chat_audio_bytes: int = _media_limit(25 * 2**20, COUNT, "The largest audio file in a chat.")
    max_chat_audio_seconds: float = _media_limit(
        600, DURATION, "The length of all of a chat's audio clips together."
    )
    max_video_bytes: int = _media_limit(64 * 2**20, COUNT, "The largest video file.")
    max_video_seconds: float = _media_limit(
        600, DURATION, "The length of all of a request's videos together."
    )
    max_video_pixels: int = _media_limit(
        256 * 2**20, COUNT, "The most pixels in all the frames that are sampled for one request."
    )

    engine_flags: Sequence[str] = ()
    """The engine's own flags, as they were typed."""
    separates_caches: bool = field(default=False, compare=False)
    """Set by a server whose keys must not share cached work. A change restarts no model."""

    def __post_init__(self) -> None:
        if isinstance(self.hf_token, str):  # The Hub also takes a blank token as none.
            token = self.hf_token.strip() and read_secret(self.hf_token, os.environ, "--hf-token")
            object.__setattr__(self, "hf_token", token or None)

    def given(self) -> dict[str, Any]:
        """Return the options that differ from their defaults. An empty list counts as unset."""
        return {
            name: value
            for name, option in MODEL_OPTIONS.items()
            if (value := getattr(self, name)) != option.default and (value or option.default)
        }


MODEL_OPTIONS = declared(ModelOptions)


@contextmanager
def about_model(name: str | None) -> Iterator[None]:
    """Make a `SetupError` from the block say which of several models it is about."""
    try:
        yield
    except SetupError as error:
        error.model = error.model or name
        raise
