"""Where a command will not do what it does under `vllm serve`."""

from collections.abc import Iterator, Mapping
from typing import Any

from endturn.http.settings import Settings
from endturn.launch.options import ModelOptions


def differences(given: Mapping[str, Any], options: ModelOptions, settings: Settings) -> list[str]:
    """`given` holds the settings that the operator made, by name."""
    found = list(given["warnings"])
    if given.keys().isdisjoint({"model", "models"}):
        found.append("No model is named, and endturn's default is not vLLM's.")
    is_headless = given.get("headless") or given.get("api_server_count") == 0
    return found if is_headless else [*found, *_of_the_api(given, options, settings)]


def _of_the_api(
    given: Mapping[str, Any], options: ModelOptions, settings: Settings
) -> Iterator[str]:
    if given.keys().isdisjoint({"host", "default_host", "uds"}):
        yield "Only this machine can connect. vLLM listens on every interface: --host 0.0.0.0."
    if settings.api_keys:
        yield "The key also guards /metrics, /tokenize and /docs, so Prometheus needs it."
    if settings.named_api_keys:
        yield "A named key sees only its own usage in /metrics. Give Prometheus an --api-key."
    if settings.on_unsupported != "warn":
        which = "cannot take effect" if settings.on_unsupported == "error" else "is misspelt"
        yield f"A request field that {which} gets a 400. --on-unsupported warn serves it."
    if not options.allowed_media_domains:
        yield "No image URL is fetched until --allowed-media-domains lists its host."
    if not options.tool_call_parser or not options.reasoning_parser:
        yield "Tool calls and reasoning are split from the text even where no parser is named."
    if "store" not in given:
        yield "/v1/responses stores its requests and replies on disk. --no-store keeps none."
    if "shutdown_timeout" not in given:
        yield f"After SIGTERM, open requests get {settings.shutdown_timeout:g} s. vLLM gives none."
    if "stall_timeout" not in given:
        yield f"The server exits if a busy engine stalls for {settings.stall_timeout:g} s."
    yield "A turn also ends at tokens that only the chat template knows. See 'endturn inspect'."
