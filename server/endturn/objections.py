"""The one place that decides between refusing a field and serving the request without it."""

from collections.abc import Iterable

from endturn.errors import RequestError
from endturn.params import NEUTRAL, GenerationParams


class Objections:
    """What a request asked for and will not get: refused when strict, and otherwise named."""

    def __init__(self, *, strict: bool) -> None:
        self.strict = strict
        self.ignored: list[str] = []
        self.spelling: dict[str, str] = {}
        """The caller's name for a field, where it is not ours."""

    def unsupported(self, param: str, reason: str, *, lost: Iterable[str] = ()) -> None:
        """`lost` are the fields to name, where going on loses others than `param`."""
        if not self.strict:
            self.ignored += map(self._spell, list(lost) or [param])
            return
        if "--" not in reason:  # Otherwise it names a better way out already.
            reason += " Remove it, or start the server with --on-unsupported warn."
        raise indispensable(param, reason)

    def unknown(self, param: str, reason: str) -> None:
        if self.strict:
            raise RequestError(param, reason, code="unknown_parameter")
        self.ignore(param)

    def ignore(self, param: str) -> None:
        """Name a field that is never worth a refusal."""
        self.ignored.append(self._spell(param))

    def strip(
        self, params: GenerationParams, names: Iterable[str], reason: str
    ) -> GenerationParams:
        """Object to each of these parameters that is asked for, and go on without them."""
        asked = [name for name in names if params.asks_for(name)]
        for name in asked:
            self.unsupported(name, reason)
        return params.model_copy(update={name: NEUTRAL[name] for name in asked})

    def respell(self, error: RequestError) -> RequestError:
        """The same error, under the name that the caller used."""
        if error.param:
            error.param = self._spell(error.param)
        return error

    def _spell(self, param: str) -> str:
        head = param.partition(".")[0].partition("[")[0]
        return self.spelling.get(head, head) + param[len(head) :]


def indispensable(param: str | None, reason: str) -> RequestError:
    """Refused in every mode, since without the field there is no prompt to answer."""
    return RequestError(param, reason, code="unsupported_parameter")
