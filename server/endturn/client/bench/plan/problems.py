"""pydantic's findings as the one line that a person reads."""

from pydantic import ValidationError

from endturn.errors import SetupError, shorten


def explain(error: ValidationError, prefix: str = "") -> SetupError:
    detail = error.errors(include_url=False)[0]
    steps = detail["loc"] or [detail.get("ctx", {}).get("at", "")]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)[1:]
    rule = detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if detail["type"] in ("model_type", "dict_type"):
        rule = "must hold lines of the form 'key: value'"
    # Whatever stands under endpoint_config may be a key.
    elif isinstance(value := detail["input"], str | int | float) and "endpoint_config" not in path:
        rule += f", not {shorten(repr(value))}"
    return SetupError(f"{prefix}{path}: {rule}.")
