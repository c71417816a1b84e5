"""The errors that only HTTP has."""

from endturn.core.errors import RequestError


class HttpError(RequestError):
    def __init__(self, status: int, code: str, reason: str, param: str | None = None) -> None:
        super().__init__(param, reason, code=code)
        self.status = status


class ClientGoneError(HttpError):
    def __init__(self) -> None:
        # Only the log shows this status, which is nginx's convention.
        super().__init__(499, "client_gone", "The client closed the connection.")


def over_limit(param: str | None, what: str, flag: str, limit: int, status: int = 400) -> HttpError:
    return HttpError(status, "limit_exceeded", f"{what}; the limit is {limit} ({flag}).", param)


def overloaded(what: str) -> HttpError:
    return HttpError(429, "overloaded", f"The server is at its limit of {what}. Retry shortly.")


def shutting_down() -> HttpError:
    return HttpError(503, "shutting_down", "The server is shutting down.")
