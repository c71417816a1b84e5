"""The errors that endturn explains to its users. Any other exception is a bug."""

import difflib
from collections.abc import Iterable


class SetupError(Exception):
    """A command cannot run. The message is one line that says what to do."""

    model: str | None = None
    """The model that the error is about, when several are served."""

    def __str__(self) -> str:
        return f"Model '{self.model}': {self._reason()}" if self.model else self._reason()

    def _reason(self) -> str:
        return super().__str__()


class UnknownFlagError(SetupError):
    """A flag is neither endturn's nor the engine's. The message suggests the nearest one."""

    def __init__(self, flag: str, owners: str, known: Iterable[str] = (), advice: str = "") -> None:
        super().__init__()
        self.known = list(known)
        """The flags to suggest from. The command adds its own."""
        self._flag, self._owners, self._advice = flag, owners, advice

    def _reason(self) -> str:
        hint = did_you_mean(self._flag, self.known, cutoff=0.75) or self._advice
        return f"{self._flag} is not a flag of endturn{self._owners}.{hint}"


class RequestError(Exception):
    """A request cannot be served. The message names the field, the rule and the way out."""

    status = 400
    code = "invalid_value"
    retry_after = 1
    """The seconds to wait before a retry, if the failure is temporary."""

    def __init__(self, param: str | None, reason: str, *, code: str | None = None) -> None:
        super().__init__(param, reason)
        self.param = param
        self.reason = reason
        if code:
            self.code = code

    def __str__(self) -> str:
        return f"{self.param}: {self.reason}" if self.param else self.reason


class NotFoundError(RequestError):
    status = 404
    code = "not_found"


class RateLimitError(RequestError):
    """The caller's key is at one of its limits."""

    status = 429
    code = "rate_limit_exceeded"

    def __init__(self, kind: str, reason: str, retry_after: int) -> None:
        super().__init__(None, reason)
        self.kind = kind
        """What has run out, as OpenAI's `type` says it: "tokens" or "requests"."""
        self.retry_after = retry_after


class EngineError(RequestError):
    """The engine failed this request and can still serve others."""

    status = 500
    code = "engine_error"

    def __init__(self, reason: str) -> None:
        super().__init__(None, reason)


class UnavailableError(EngineError):
    """The engine cannot serve anyone now."""

    status = 503
    code = "engine_unavailable"


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a suggestion to append to a message, or '' if no known name is close."""
    by_lower = {each.lower(): each for each in known}
    close = difflib.get_close_matches(shorten(name).lower(), by_lower, n=1, cutoff=cutoff)
    return f" Did you mean '{by_lower[close[0]]}'?" if close else ""


def missing(param: str | None, name: str, present: Iterable[str]) -> RequestError:
    """Build the error for a missing field, with a hint if a `present` key resembles it."""
    hint = did_you_mean(name, present).replace("Did you mean", "Is it misspelt as")
    return RequestError(param, f"is required.{hint}", code="missing_parameter")


def misspelt(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that `name` is a typo of, ignoring case, '_' and '-'."""
    from rapidfuzz.distance import OSA

    def letters(text: str) -> str:
        return text.lower().replace("_", "").replace("-", "")

    typed = letters(shorten(name))
    max_edits = 2 if len(typed) >= 9 else 1 if len(typed) >= 4 else 0
    distances = [(OSA.distance(typed, letters(k), score_cutoff=max_edits), k) for k in known]
    distance, nearest = min(distances, default=(max_edits + 1, ""))
    return nearest if distance <= max_edits else None


def shorten(text: str, limit: int = 80) -> str:
    """Truncate text for a message. What a caller sent can be of any length."""
    return text if len(text) <= limit else f"{text[:limit]}..."


def first_line(error: BaseException) -> str:
    return shorten(str(error).strip().partition("\n")[0], 400) or type(error).__name__
