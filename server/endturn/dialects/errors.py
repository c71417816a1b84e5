"""Formats a `RequestError` as OpenAI's or Anthropic's error body."""

from typing import Any

from endturn.core.errors import RateLimitError, RequestError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


def openai_error(error: RequestError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else _TYPES.get(error.status)
    if isinstance(error, RateLimitError):
        kind = error.kind
    return {
        "error": {
            "message": str(error),
            "type": kind or "invalid_request_error",
            "param": error.param,
            "code": error.code,
        }
    }


def anthropic_error(error: RequestError) -> dict[str, Any]:
    kinds = {**_TYPES, 413: "request_too_large", 503: "overloaded_error"}
    kind = kinds.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {
        "type": "error",
        "error": {
            "type": kind,
            "message": str(error),
            "details": {"error_code": error.code, "param": error.param},
        },
    }
