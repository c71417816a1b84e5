"""Honour or refuse the variables of vLLM's front end. The engine reads its own variables."""

from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

from endturn.cli.config.vllm_flags import (
    FIXED_TOKENIZE_LIMIT,
    stop,
    stop_below,
    stop_unless_loosened,
    warn,
)
from endturn.core.credentials import read_access_key
from endturn.core.errors import SetupError
from endturn.core.options import flag_of
from endturn.http.settings import ServerSettings
from endturn.launch.options import ModelOptions
from endturn.model.files import Source

_STEP_TIMEOUT = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"
_DEFAULT_STEP_SECONDS = "300"
_MAX_IMAGES = ModelOptions().max_images
_FILE_LIMITS = ("max_image_bytes", "max_chat_audio_bytes", "max_video_bytes")
_OFF = ("0", "false")
_HARMONY = "prompts come from the checkpoint's chat template."

# Each variable sets these limits of ours, each times its factor. If several set one, the lowest
# holds.
LIMITS: dict[str, dict[str, float]] = {
    "VLLM_HTTP_MAX_REQUEST_BODY_SIZE": {"max_body_bytes": 1},
    "VLLM_MAX_N_SEQUENCES": {"max_sequences_per_request": 1},
    "VLLM_MAX_COMPLETION_PROMPTS": {"max_sequences_per_request": 1},
    "VLLM_MAX_STOP_STRINGS": {"max_stop_strings": 1},
    "VLLM_MAX_IMAGE_PIXELS": {"max_image_pixels": 1},
    "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES": {"max_image_pixels": 1 / 4, "max_video_pixels": 1 / 3},
    "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB": dict.fromkeys(_FILE_LIMITS, 2**20),
    "VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB": dict.fromkeys(_FILE_LIMITS, 2**20 / _MAX_IMAGES),
    "VLLM_MAX_AUDIO_CLIP_FILESIZE_MB": {"max_chat_audio_bytes": 2**20},
    "VLLM_MAX_AUDIO_DECODE_DURATION_S": {"max_chat_audio_seconds": 1},
    # Audio is decoded to one channel of at most 48,000 floats a second.
    "VLLM_MAX_AUDIO_DECODE_BYTES": {"max_chat_audio_seconds": 1 / (48_000 * 4)},
}
RULES = {
    "VLLM_MAX_TOKENIZE_TOKENS": FIXED_TOKENIZE_LIMIT,
    "VLLM_MAX_STOP_TOKEN_IDS": stop_below(120, "a request may have 120 stop_token_ids."),
    "VLLM_MAX_NUM_BAD_WORDS": stop_below(128, "a request may have 128 bad words."),
    "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS": stop_unless_loosened(1024, "bad words are only counted."),
    "VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT": stop_unless_loosened(30, "rendering is not timed."),
    "VLLM_MEDIA_CONNECTOR": stop("endturn fetches media itself.", "http"),
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": warn("redirects are never followed.", *_OFF),
    "VLLM_IMAGE_FETCH_TIMEOUT": warn("an image has 10 s to arrive.", "10"),
    "VLLM_AUDIO_FETCH_TIMEOUT": warn("an audio clip has 10 s to arrive.", "10"),
    "VLLM_VIDEO_FETCH_TIMEOUT": warn("a video has 30 s to arrive.", "30"),
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": warn("an idle connection is kept for 75 s.", "75"),
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": warn(
        "name the adapters' folder in --runtime-lora-dir.", *_OFF
    ),
    "VLLM_ENABLE_COHERE_API": warn("Cohere's chat API is not served.", *_OFF),
    "VLLM_SKIP_MODEL_NAME_VALIDATION": warn("give --served-model-name the pattern '*'.", *_OFF),
    "VLLM_USE_RUST_FRONTEND": warn("endturn is the front end.", *_OFF),
    "VLLM_USE_MODELSCOPE": warn("endturn reads configs from a folder or Hugging Face.", *_OFF),
    "VLLM_KEEP_ALIVE_ON_ENGINE_DEATH": warn("the server exits when its engine dies.", *_OFF),
    "VLLM_DEBUG_LOG_API_SERVER_RESPONSE": warn("use --enable-log-outputs.", *_OFF),
    "VLLM_REQUEST_BODY_LOG_LEVEL": warn("use --enable-log-requests to log prompts.", "debug"),
    "VLLM_SYSTEM_START_DATE": warn(_HARMONY),
    "VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS": warn(_HARMONY, *_OFF),
}


def from_vllm_variables(environ: Mapping[str, str], ours: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that the variables add to `ours`, which win, and their `warnings`."""
    given = {name: text for name, text in environ.items() if text}
    _refuse_endpoint_plugins(given.get("VLLM_PLUGINS", "").split(","))
    settings: dict[str, Any] = {}
    warnings = [w for name in RULES if name in given for w in RULES[name].apply(name, given[name])]
    if "VLLM_API_KEY" in environ and ours.keys().isdisjoint({"api_key", "named_api_key"}):
        # As in vLLM, this is one key. If it were split at commas, each part would open the server.
        settings["api_key"] = [read_access_key(environ["VLLM_API_KEY"], environ, "VLLM_API_KEY")]
    if "VLLM_ENABLE_RESPONSES_API_STORE" in given and "store" not in ours:
        settings["store"] = given["VLLM_ENABLE_RESPONSES_API_STORE"].strip().lower() not in _OFF
    scales = ((name, *each) for name, limits in LIMITS.items() for each in limits.items())
    for name, limit, scale in scales:
        if name not in given or limit in ours:
            continue
        count = _whole_number(name, given[name])
        if count < 1 and limit.endswith(("bytes", "pixels", "seconds")):  # vLLM then has no limit.
            flag = flag_of(limit)
            warnings.append(f"{name} has no effect: there is always a limit. Raise {flag}.")
        else:
            bound = max(int(count * scale), 0)
            settings[limit] = min(bound, settings.get(limit, bound))
    return settings | {"warnings": warnings}


def default_stall_timeout(models: Sequence[ModelOptions], environ: Mapping[str, str]) -> float:
    """Return the default, raised to vLLM's limit for a step, in which kernels may compile."""
    seconds = ServerSettings().stall_timeout
    if not any(map(_may_run_on_vllm, models)):
        return seconds
    step = _whole_number(_STEP_TIMEOUT, environ.get(_STEP_TIMEOUT) or _DEFAULT_STEP_SECONDS)
    return max(seconds, step)


def _may_run_on_vllm(options: ModelOptions) -> bool:
    if options.engine == "auto":
        return find_spec("vllm") is not None and not Source(options.model).is_gguf
    return options.engine == "vllm"


def _whole_number(name: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise SetupError(f"{name}: '{text}' is not a whole number.") from None


def _refuse_endpoint_plugins(allowed: list[str]) -> None:
    """Refuse plugins that extend vLLM's HTTP app, since one of them might be a guard."""
    for name in filter(None, allowed):
        if entry_points(group="vllm.endpoint_plugins", name=name):
            raise SetupError(f"VLLM_PLUGINS: '{name}' extends vLLM's HTTP server. Remove it.")
