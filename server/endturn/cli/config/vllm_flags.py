"""What endturn does about each flag of vLLM's front end that it has no counterpart for.

A flag that would guard the server or change replies stops the start. A flag gets only a warning if
it shapes the log, or if it permits something that callers are then refused by name.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from endturn.core.errors import SetupError


@dataclass(frozen=True, slots=True)
class FlagRule:
    """Says which values of a flag or variable of vLLM's pass, get a warning or are refused."""

    reason: str
    same: tuple[str, ...] = ()
    """The values, in lower case, under which vLLM behaves as endturn does."""
    is_refused: Callable[[str], bool] = lambda _: False

    def apply(self, name: str, value: Any) -> list[str]:
        """Return the warning for this value, if there is one, or refuse the value."""
        text = str(value).strip().lower()
        if text in self.same:
            return []
        if self.is_refused(text):
            raise SetupError(f"{name} cannot be honoured: {self.reason}")
        return [f"{name} has no effect: {self.reason}"]


def warn(reason: str, *same: str) -> FlagRule:
    return FlagRule(reason, same)


def stop(reason: str, *same: str) -> FlagRule:
    return FlagRule(f"{reason} Remove it.", same, lambda _: True)


def stop_below(least: int, reason: str) -> FlagRule:
    """Refuse a limit below the one that is fixed in endturn. To vLLM, 0 or less is no limit."""

    def is_tighter(text: str) -> bool:
        return not text.removeprefix("-").isdecimal() or 0 < int(text) < least

    return FlagRule(reason, (), is_tighter)


def stop_unless_loosened(default: int, reason: str) -> FlagRule:
    """Refuse a value below vLLM's default, for a limit that endturn does not have."""
    return stop_below(default, f"{reason} A value below vLLM's own {default} is refused.")


_NO_GRPC = "endturn serves HTTP only."
_NO_COHERE = "Cohere's chat API is not served."
_NO_SUPERVISOR = "there is no supervisor of a server for each rank."
_NO_FINGERPRINT = "system_fingerprint is always endturn's version."
_NO_TOKEN_ROUTES = "the /inference and /render routes are not served."
FIXED_TOKENIZE_LIMIT = stop_below(
    2**18, "/tokenize takes 262,144 tokens, or the context if that is longer."
)

SWITCHES = {
    "--enable-auto-tool-choice": warn("tool calls are always read.", "true"),
    "--enable-prompt-tokens-details": warn("usage always has the details.", "true"),
    "--enable-request-id-headers": warn("every reply has X-Request-Id.", "true"),
    "--trust-request-chat-template": warn("a request cannot bring a template.", "false"),
    "--enable-server-load-tracking": warn("/load always counts the requests.", "true"),
    "--enable-scale-out": warn(_NO_TOKEN_ROUTES, "false"),
    "--enable-offline-docs": warn("the page at /docs never needs a network.", "true"),
    "--log-error-stack": warn("the stack of a bug is always logged, and no other.", "false"),
    "--cohere-is-reasoning-model": warn(_NO_COHERE),
    "--enable-flash-late-interaction": warn("the engine always scores late interaction.", "true"),
    "--enable-prompt-token-ids": stop(
        "a chat's prompt is always rendered from its messages. Send ids to /v1/completions.",
        "false",
    ),
    "--return-tokens-as-token-ids": stop(
        "each request decides, with return_tokens_as_token_ids.", "false"
    ),
    "--enable-per-request-metrics": stop("timings go to the log, not into replies.", "false"),
    "--tokens-only": stop(_NO_TOKEN_ROUTES, "false"),
    "--grpc": stop(_NO_GRPC, "false"),
}

VALUES = {
    "--allowed-local-media-path": warn("file: URLs are refused. Send a data: URL.", ""),
    "--fingerprint-mode": warn(_NO_FINGERPRINT),
    "--fingerprint-value": warn(_NO_FINGERPRINT),
    "--data-parallel-supervisor-port": warn(_NO_SUPERVISOR),
    "--dp-supervisor-probe-interval-s": warn(_NO_SUPERVISOR),
    "--dp-supervisor-probe-timeout-s": warn(_NO_SUPERVISOR),
    "--dp-supervisor-probe-failure-threshold": warn(_NO_SUPERVISOR),
    "--endpoint-plugin-stop-timeout": warn("endpoint plugins are not loaded."),
    "--max-tokenize-tokens": FIXED_TOKENIZE_LIMIT,
    "--h11-max-incomplete-event-size": stop_below(2**16, "headers may take 65,536 bytes."),
    "--h11-max-header-count": stop_unless_loosened(256, "headers are limited by size alone."),
    "--middleware": stop(
        "streams are written straight to the socket, past any middleware. Put its work in a proxy."
    ),
    "--tool-server": stop("endturn runs no tools. It returns the calls to the client.", "none"),
    "--tool-parser-plugin": stop(
        "the format of tool calls comes from the checkpoint, or from a parser built into vLLM.", ""
    ),
    "--response-role": stop("the role of an answer is always assistant.", "assistant"),
    "--reasoning-effort-map": stop("an effort reaches the template as it was sent.", "{}"),
    "--anthropic-disabled-thinking-effort": stop(
        "disabled thinking is not turned into an effort.", "auto"
    ),
    "--cohere-format": stop("a prompt's format comes from the checkpoint.", "cmd4"),
    "--mm-tensor-refs-config": stop(_NO_TOKEN_ROUTES),
    "--grpc-port": stop(_NO_GRPC),
    "--headless-client-handshake-address": stop("it is for vLLM's Rust front end."),
}
JSON_VALUES = ("--reasoning-effort-map", "--mm-tensor-refs-config")
RULES = SWITCHES | VALUES
