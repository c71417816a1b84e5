"""The one place that decides between refusing a field and serving the request without it."""

from collections.abc import Iterable
from typing import Any, Literal, get_args

from endturn.core.errors import RequestError
from endturn.core.params import NEUTRAL, GenerationParams

Policy = Literal["auto", "error", "warn"]
POLICIES: tuple[Policy, ...] = get_args(Policy)


class Objections:
    """What a request asked for and will not get. Each is refused, or named to the caller.

    "error" refuses all but `ignore`, and "warn" refuses nothing. "auto" refuses only where going
    on would give an answer that the caller did not ask for.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.ignored: list[str] = []
        self.client_names: dict[str, str] = {}
        """The caller's name for a field, where it is not ours."""
        self.optional: set[str] = set()
        """Fields that this request leaves to the server, which are named and never refused."""
        self.hints: dict[str, Any] = {}
        """The body's labels and hints by path. They mean nothing here, but may to an upstream."""

    def reject_unless_warn(self, param: str, reason: str, *, lost: Iterable[str] = ()) -> None:
        """It would change the answer. `lost` are the fields to name, if not just `param`."""
        if self.policy == "warn":
            self.ignored += map(self._client_name, list(lost) or [param])
            return
        if "--" not in reason:  # Otherwise it names a better way out already.
            reason += " Remove it, or start the server with --on-unsupported warn."
        raise unsupported_error(param, reason)

    def reject_if_strict(self, param: str, reason: str) -> None:
        """The answer is as good without it, or agents send it unasked."""
        if self.policy == "error" and param not in self.optional:
            self.reject_unless_warn(param, reason)
        self.ignore(param)

    def unknown(self, param: str, reason: str, *, matters: bool = True) -> None:
        """It `matters` if it is a misspelling, or is known elsewhere to change the answer."""
        if self.policy == "error" or (matters and self.policy == "auto"):
            raise RequestError(param, reason, code="unknown_parameter")
        self.ignore(param)

    def ignore(self, param: str) -> None:
        """Name a field that is never worth a refusal."""
        self.ignored.append(self._client_name(param))

    def strip(
        self, params: GenerationParams, names: Iterable[str], reason: str
    ) -> GenerationParams:
        """Object to each of these parameters that is asked for, and go on without them."""
        asked = [name for name in names if params.asks_for(name)]
        for name in asked:
            self.reject_unless_warn(name, reason)
        return params.model_copy(update={name: NEUTRAL[name] for name in asked})

    def rename_param(self, error: RequestError) -> RequestError:
        """The same error, under the name that the caller used."""
        if error.param:
            error.param = self._client_name(error.param)
        return error

    def _client_name(self, param: str) -> str:
        head = param.partition(".")[0].partition("[")[0]
        return self.client_names.get(head, head) + param[len(head) :]


def unsupported_error(param: str | None, reason: str) -> RequestError:
    """Refused in every mode, since without the field there is no prompt to answer."""
    return RequestError(param, reason, code="unsupported_parameter")
