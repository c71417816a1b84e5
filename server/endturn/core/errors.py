"""The failures that endturn explains to people. Anything else is a bug."""

import difflib
from collections.abc import Iterable


class SetupError(Exception):
    """A command cannot run. The message is one line that says what to do."""

    model: str | None = None
    """Which of several it is about."""

    def __str__(self) -> str:
        return f"Model '{self.model}': {self._reason()}" if self.model else self._reason()

    def _reason(self) -> str:
        return super().__str__()


class UnknownFlagError(SetupError):
    def __init__(self, flag: str, owners: str, known: Iterable[str] = (), advice: str = "") -> None:
        super().__init__()
        self.known = list(known)
        """To suggest from. The command adds its own flags."""
        self._flag, self._owners, self._advice = flag, owners, advice

    def _reason(self) -> str:
        hint = did_you_mean(self._flag, self.known, cutoff=0.75) or self._advice
        return f"{self._flag} is not a flag of endturn{self._owners}.{hint}"


class RequestError(Exception):
    """A request cannot be served. The message names the field, the rule and the way out."""

    status = 400
    code = "invalid_value"
    retry_after = 1
    """Seconds, for a failure that may pass."""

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
    """A sentence to append to a message, or nothing when no known name is close."""
    by_lower = {each.lower(): each for each in known}
    close = difflib.get_close_matches(shorten(name).lower(), by_lower, n=1, cutoff=cutoff)
    return f" Did you mean '{by_lower[close[0]]}'?" if close else ""


def missing(param: str | None, name: str, present: Iterable[str]) -> RequestError:
    """The field `name` is required, and may be misspelt as one of those that are `present`."""
    hint = did_you_mean(name, present).replace("Did you mean", "Is it misspelt as")
    return RequestError(param, f"is required.{hint}", code="missing_parameter")


def misspelt(name: str, known: Iterable[str]) -> str | None:
    """The known name that this one is a slip of the fingers from, or differs from only in style."""
    from rapidfuzz.distance import OSA

    def letters(text: str) -> str:
        return text.lower().replace("_", "").replace("-", "")

    typed = letters(shorten(name))
    slips = 2 if len(typed) >= 9 else 1 if len(typed) >= 4 else 0
    distances = [(OSA.distance(typed, letters(each), score_cutoff=slips), each) for each in known]
    distance, nearest = min(distances, default=(slips + 1, ""))
    return nearest if distance <= slips else None


def shorten(text: str, limit: int = 80) -> str:
    """Callers' text is quoted back to them, and can be of any length."""
    return text if len(text) <= limit else f"{text[:limit]}..."


def first_line(error: BaseException) -> str:
    return shorten(str(error).strip().partition("\n")[0], 400) or type(error).__name__
