"""Rewords pydantic's validation errors, for requests, config files and flags."""

from collections.abc import Iterable

from pydantic import ValidationError
from pydantic_core import ErrorDetails, to_json

from endturn.core.errors import SetupError, shorten

_NEEDS_OBJECT = ("model_type", "model_attributes_type", "dict_type")


def path_of(steps: Iterable[str | int]) -> str:
    """Format the steps as a path, such as `messages[0].content`."""
    written = (f"[{step}]" if isinstance(step, int) else f".{shorten(step)}" for step in steps)
    return "".join(written).removeprefix(".")


def rule_of(
    detail: ErrorDetails, *, an_object: str = "be a JSON object", quote: bool = True
) -> str:
    """Say what the value must be and, if it is a string or a number, what it was."""
    rule = detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if detail["type"] in _NEEDS_OBJECT:
        rule = f"must {an_object}"
    rule = rule.replace("Tuple", "List").replace("tuple", "list").replace(" after validation", "")
    if quote and isinstance(value := detail["input"], str | int | float):
        rule += f", not {to_json(shorten(value) if isinstance(value, str) else value).decode()}"
    return f"{rule[0].lower()}{rule[1:]}."


def explain(error: ValidationError, prefix: str = "", *, secret: str | None = None) -> SetupError:
    """Build the error for an invalid setting. Values under the key `secret` are not quoted."""
    detail = error.errors(include_url=False)[0]
    steps = detail["loc"] or [detail.get("ctx", {}).get("at", "")]
    rule = rule_of(
        detail, an_object="hold lines of the form 'key: value'", quote=secret not in steps
    )
    return SetupError(f"{prefix}{path_of(steps)}: {rule}")
