"""Flag values, in the forms that `vllm serve` takes."""

import argparse
import json
import math
import re
from typing import Any

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kKmMgGtT])(i?)B?)?")


def size(text: str) -> int:
    """A count. As in vLLM, 8k is 8,000 and 8K is 8,192."""
    found = _SIZE.fullmatch(text.strip())
    if found:
        number, unit, binary = found.groups()
        base = 1024 if unit and (unit.isupper() or binary) else 1000
        value = float(number) * base ** (" kmgt".index(unit.lower()) if unit else 0)
        if value >= 1 and (unit or value.is_integer()):
            return int(value)
    raise argparse.ArgumentTypeError(f"'{text}' is not a positive count such as 4096, 8k or 32M")


def context_size(text: str) -> int:
    return -1 if text.strip().lower() in ("-1", "auto") else size(text)


def size_or_zero(text: str) -> int:
    return 0 if text.strip() == "0" else size(text)


def port(text: str) -> int:
    try:
        number = int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"invalid int value: '{text}'") from None
    if not 0 <= number <= 65535:
        raise argparse.ArgumentTypeError(f"{number} is not a port from 0 to 65535")
    return number


def seconds(text: str) -> float:
    try:
        value = float(text.strip().removesuffix("s"))
    except ValueError:
        value = math.nan
    if not 0 <= value <= 10**6:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number of seconds")
    return value


def positive_seconds(text: str) -> float:
    if (value := seconds(text)) == 0:
        raise argparse.ArgumentTypeError("must be more than 0 seconds")
    return value


def interval(text: str) -> float:
    if 0 < (value := seconds(text)) < 0.1:
        raise argparse.ArgumentTypeError("must be 0, which is off, or at least 0.1 seconds")
    return value


def duration(text: str) -> float:
    """In seconds."""
    found = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) *([smhd]?)", text.strip().lower())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"'{text}' is not a time such as 90s, 15m, 12h or 30d")
    return float(found[1]) * {"m": 60, "h": 3600, "d": 86400}.get(found[2], 1)


def milliseconds(text: str) -> int:
    digits = text.strip().removesuffix("ms").strip()
    if not digits.isdecimal() or int(digits) > 10_000:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 0 to 10000")
    return int(digits)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"'{text}' is not a JSON object")
    return value


def json_value(text: str) -> Any:
    """The value of a dotted key: JSON, a count such as 8k, or else the text itself."""
    try:
        return json.loads(text)
    except ValueError:
        return size(text) if re.fullmatch(r"[1-9]\d*(\.\d+)?[kKmMgGtT]", text) else text


def names(text: str) -> list[str]:
    """One name, or vLLM's JSON list of them."""
    listed = json_value(text) if text.lstrip().startswith("[") else [text]
    if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
        raise argparse.ArgumentTypeError(f"'{text}' is not a JSON list of strings")
    return listed


def origins(text: str) -> list[str]:
    listed = names(text)
    for origin in listed:
        if origin != "*" and "://" not in origin:
            raise argparse.ArgumentTypeError(
                f"'{origin}' is not an origin like https://example.com"
            )
    return [origin.rstrip("/") for origin in listed]


def adapter(text: str) -> tuple[str, str]:
    """NAME=PATH, or vLLM's JSON object with those keys."""
    name, _, path = text.partition("=")
    if text.startswith("{"):
        name, path = (str(json_object(text).get(key, "")) for key in ("name", "path"))
    if not (name and path):
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form NAME=PATH")
    return name, path


def devices(text: str) -> list[int]:
    numbers = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() for part in numbers):
        raise argparse.ArgumentTypeError(f"'{text}' is not a GPU's number, or a list such as 0,1")
    return [int(part) for part in numbers]


def model_entry(text: str) -> dict[str, Any]:
    """A model's name, or a JSON object of its flags."""
    try:
        return json_object(text) if text.lstrip().startswith("{") else {"model": text}
    except argparse.ArgumentTypeError:  # The text is not quoted, since it may hold a token.
        raise argparse.ArgumentTypeError(
            'the value is not a JSON object such as {"model": "org/name"}'
        ) from None
