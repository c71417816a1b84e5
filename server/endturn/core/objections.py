"""The `--on-unsupported` policy: refuse a field, or serve the request without it."""

from collections.abc import Iterable
from typing import Any, Literal, get_args

from endturn.core.errors import RequestError
from endturn.core.params import NEUTRAL, GenerationParams

Policy = Literal["auto", "error", "warn"]
POLICIES: tuple[Policy, ...] = get_args(Policy)


class Objections:
    """Collects the fields of one request that cannot take effect, and applies the policy.

    Each field is either refused with a `RequestError` or added to `ignored`, which the caller sees
    in X-Endturn-Ignored. "auto" refuses only where going on would give an answer that the caller
    did not ask for. "error" refuses every field not passed to `ignore`. "warn" refuses none.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.ignored: list[str] = []
        self.client_names: dict[str, str] = {}
        """Maps our name for a field to the caller's, where the two differ."""
        self.optional: set[str] = set()
        """Fields that this request leaves up to the server. `reject_if_strict` only lists them."""
        self.hints: dict[str, Any] = {}
        """The body's labels and hints, by path. Only an upstream has a use for them."""

    @classmethod
    def silent(cls) -> "Objections":
        """Return an instance that refuses nothing, for work whose objections nobody reads."""
        return cls("warn")

    def reject_unless_warn(self, param: str, reason: str, *, lost: Iterable[str] = ()) -> None:
        """Refuse a field that would change the answer. Under "warn", list `lost` or `param`."""
        if self.policy == "warn":
            self.ignored += map(self._client_name, list(lost) or [param])
            return
        if "--" not in reason:  # A reason that names a flag already gives a better way out.
            reason += " Remove it, or start the server with --on-unsupported warn."
        raise unsupported_error(param, reason)

    def reject_if_strict(self, param: str, reason: str) -> None:
        """Refuse only under "error": the answer is as good without it, or agents always send it."""
        if self.policy == "error" and param not in self.optional:
            self.reject_unless_warn(param, reason)
        self.ignore(param)

    def unknown(self, param: str, reason: str, *, matters: bool = True) -> None:
        """Report an unknown field. It `matters` if it is a typo or changes answers elsewhere."""
        if self.policy == "error" or (matters and self.policy == "auto"):
            raise RequestError(param, reason, code="unknown_parameter")
        self.ignore(param)

    def ignore(self, param: str) -> None:
        """List a field as ignored, under every policy."""
        self.ignored.append(self._client_name(param))

    def strip(
        self, params: GenerationParams, names: Iterable[str], reason: str
    ) -> GenerationParams:
        """Call `reject_unless_warn` for each of `names` that is set, and reset it to neutral."""
        asked = [name for name in names if params.asks_for(name)]
        for name in asked:
            self.reject_unless_warn(name, reason)
        return params.model_copy(update={name: NEUTRAL[name] for name in asked})

    def rename_param(self, error: RequestError) -> RequestError:
        """Change the error's `param` to the name that the caller used."""
        if error.param:
            error.param = self._client_name(error.param)
        return error

    def _client_name(self, param: str) -> str:
        head = param.partition(".")[0].partition("[")[0]
        return self.client_names.get(head, head) + param[len(head) :]


def unsupported_error(param: str | None, reason: str) -> RequestError:
    """Build the error for an unsupported field. Raised directly, it applies under every policy."""
    return RequestError(param, reason, code="unsupported_parameter")
