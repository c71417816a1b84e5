"""The errors that only HTTP has, and every error's shape on the wire."""

from typing import Any

from endturn.errors import RequestError


class HttpError(RequestError):
    def __init__(self, status: int, code: str, reason: str, param: str | None = None) -> None:
        super().__init__(param, reason, code=code)
        self.status = status


class ClientGoneError(HttpError):
    def __init__(self) -> None:
        # Nobody reads this status but the log; nginx set the convention.
        super().__init__(499, "client_gone", "The client closed the connection.")


def over_limit(param: str | None, what: str, flag: str, limit: int, status: int = 400) -> HttpError:
    return HttpError(status, "limit_exceeded", f"{what}; the limit is {limit} ({flag}).", param)


def overloaded(what: str) -> HttpError:
    return HttpError(429, "overloaded", f"The server is at its limit of {what}. Retry shortly.")


def shutting_down() -> HttpError:
    return HttpError(503, "shutting_down", "The server is shutting down.")


_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


def openai_error(error: RequestError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else _TYPES.get(error.status)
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
