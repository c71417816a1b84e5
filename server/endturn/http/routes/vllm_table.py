"""What endturn does with each route of `vllm serve` that it has not written itself."""

from endturn.engines.handlers import DEV_MODE, Route

_TRANSFER = (DEV_MODE, "--weight-transfer-config")
_FAULTS = ("--enable-fault-tolerance",)


def _control(
    method: str, path: str, switches: tuple[str, ...] = (DEV_MODE,), **effects: bool
) -> Route:
    return Route(method, path, None, switches, is_for_operators=True, **effects)


BORROWED = (
    Route("POST", "/classify", "classify"),
    Route("POST", "/pooling", "pool"),
    Route("POST", "/v2/embed", "embed"),
    Route("POST", "/generative_scoring", "generate"),
    Route("POST", "/v1/decisions", "generate"),
    Route("GET", "/tokenizer_info", switches=("--enable-tokenizer-info-endpoint",)),
    _control("GET", "/kv_event_sources", ()),
    _control("GET", "/server_info"),
    _control("POST", "/start_profile", ("--profiler-config",)),
    _control("POST", "/stop_profile", ("--profiler-config",)),
    _control("POST", "/sleep", pauses=True, clears_cache=True),
    _control("POST", "/release_kv_cache_memory", pauses=True, clears_cache=True),
    _control("POST", "/wake_up", resumes=True),
    _control("GET", "/is_sleeping"),
    _control("POST", "/pause", pauses=True, clears_cache=True),
    _control("POST", "/resume", resumes=True),
    _control("GET", "/is_paused"),
    _control("POST", "/abort_requests"),
    _control("POST", "/reset_prefix_cache", clears_cache=True),
    _control("POST", "/reset_mm_cache"),
    _control("POST", "/reset_encoder_cache"),
    _control("POST", "/collective_rpc"),
    _control("GET", "/get_world_size"),
    _control("GET", "/weight_info"),
    _control("POST", "/weight_checker"),
    _control("POST", "/update_weight_version"),
    _control("POST", "/init_weight_transfer_engine", _TRANSFER),
    _control("POST", "/shutdown_weight_transfer_engine", _TRANSFER),
    _control("POST", "/start_weight_update", _TRANSFER),
    _control("POST", "/start_draft_weight_update", _TRANSFER),
    _control("POST", "/update_weights", _TRANSFER),
    _control("POST", "/finish_weight_update", _TRANSFER),
    _control("POST", "/scale_elastic_ep", ("--enable-elastic-ep",), pauses=True),
    _control("POST", "/is_scaling_elastic_ep", ("--enable-elastic-ep",)),
    _control("POST", "/v1/fault_tolerance/apply", _FAULTS),
    _control("GET", "/v1/fault_tolerance/status", _FAULTS),
    # vLLM 0.32 has the last two without their prefix.
    _control("POST", "/fault_tolerance/apply", _FAULTS),
    _control("GET", "/fault_tolerance/status", _FAULTS),
)
"""The routes that only vLLM's handlers serve."""

SHARED = (
    Route("POST", "/v1/embeddings", "embed"),
    *(Route("POST", path, "score") for path in ("/v1/rerank", "/v2/rerank", "/rerank")),
    *(Route("POST", path, "score") for path in ("/score", "/v1/score")),
    Route("POST", "/v1/audio/transcriptions", "transcribe"),
    Route("POST", "/v1/audio/translations", "transcribe"),
)
"""Our own routes, which go to vLLM's handlers for a model that only they can run."""

_RENDER = (
    "vLLM's rendering of a prompt is not the one that this server uses. "
    "Use /v1/chat/completions/explain, /tokenize or /detokenize."
)
_TOKENS = (
    "vLLM's handler would bypass the limits on grammars and logprobs. Send token ids to "
    "/v1/completions, with return_token_ids."
)
_COHERE = "endturn has no dialect for Cohere's chat. Use /v1/chat/completions."
_CHECKPOINT = "a snapshot of the processes would also have to cover endturn's store and workers."
REFUSED = {
    **{f"/v1/{api}/render": _RENDER for api in ("chat/completions", "completions")},
    **{f"/v1/{api}/derender": _RENDER for api in ("chat/completions", "completions")},
    **{f"/v1/{api}/render": _RENDER for api in ("messages", "responses")},
    "/inference/v1/render_fingerprint": _RENDER,
    "/inference/v1/generate": _TOKENS,
    "/inference/v1/abort_requests": "a request ends when its connection is closed.",
    "/cohere/v2/chat": _COHERE,
    "/cohere/v2/chat/render": _COHERE,
    **{f"/checkpoint/{step}": _CHECKPOINT for step in ("prepare", "restore", "status")},
    "/v1/systemone": "vLLM would load its media outside this server's limits. Use /v1/decisions.",
    "/v1/realtime": "endturn takes no WebSockets. Use /v1/audio/transcriptions with stream.",
    "/adapters": "use /v1/load_lora_adapter, which loads only from --runtime-lora-dir.",
    "/adapters/{name}": "use /v1/unload_lora_adapter.",
    "/redoc": "the API's page is at /docs.",
    "/docs/oauth2-redirect": "the page at /docs takes an API key, and has no OAuth.",
}
"""The routes that are not served, each with the reason."""
