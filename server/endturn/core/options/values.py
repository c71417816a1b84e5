"""The types of value that an option can have, each parsed in the forms that `vllm serve` takes."""

import json
import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from endturn.core.store_url import StoreUrl

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kKmMgGtT])(i?)B?)?")
_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


@dataclass(frozen=True, slots=True)
class ValueType:
    """How the text that an operator typed becomes an option's value."""

    metavar: str
    """The placeholder for the value in `--help`."""
    parse: Callable[[str], Any] = str
    """Parses one word, or raises `ArgumentTypeError`. For a list, it may return several items."""
    nargs: int | str | None = None
    """How many words follow the flag, in argparse's terms. With "+", the value is a list."""
    repeats: bool = False
    """Whether the value is a list, to which each use of the flag adds one word."""
    is_path: bool = False
    """Whether the value can name a file or folder."""

    @property
    def is_list(self) -> bool:
        return self.repeats or self.nargs == "+"

    def join(self, parsed: Iterable[Any]) -> list[Any]:
        """Return a list's parsed words as one flat list. With "+", each item is kept once."""
        items = [item for each in parsed for item in (each if isinstance(each, list) else [each])]
        return items if self.repeats else list(dict.fromkeys(items))


def one_of(*choices: object, convert: Callable[[str], str] = str) -> ValueType:
    """Return the type of an option that has these choices."""
    by_text = {str(choice): choice for choice in choices}

    def parse(text: str) -> object:
        if convert(text) not in by_text:
            raise ArgumentTypeError(f"'{text}' is not one of {', '.join(by_text)}")
        return by_text[convert(text)]

    return ValueType(f"{{{','.join(by_text)}}}", parse)


def whole_number(most: int, kind: str = "whole number") -> Callable[[str], int]:
    """Return a parser of the numbers from 0 to `most`."""

    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) > most:
            raise ArgumentTypeError(f"'{text}' is not a {kind} from 0 to {most}")
        return int(text)

    return parse


def boolean(text: str) -> bool:
    if (word := text.strip().lower()) not in _YES + _NO:
        raise ArgumentTypeError(f"'{text}' is neither true nor false")
    return word in _YES


def switch_or_url(text: str) -> bool | StoreUrl:
    if text.strip().lower() in _YES + _NO:
        return boolean(text)
    try:
        return StoreUrl.parse(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def size(text: str) -> int:
    """Parse a positive count. As in vLLM, 8k is 8,000 and 8K is 8,192."""
    found = _SIZE.fullmatch(text.strip())
    if found:
        number, unit, binary = found.groups()
        base = 1024 if unit and (unit.isupper() or binary) else 1000
        value = float(number) * base ** (" kmgt".index(unit.lower()) if unit else 0)
        if value >= 1 and (unit or value.is_integer()):
            return int(value)
    raise ArgumentTypeError(f"'{text}' is not a positive count such as 4096, 8k or 32M")


def context_size(text: str) -> int:
    return -1 if text.strip().lower() in ("-1", "auto") else size(text)


def size_or_zero(text: str) -> int:
    return 0 if text.strip() == "0" else size(text)


def limit_or_minus_one(text: str) -> int:
    return -1 if text.strip() == "-1" else size_or_zero(text)


def seconds(text: str) -> float:
    try:
        value = float(text.strip().removesuffix("s"))
    except ValueError:
        value = math.nan
    if not 0 <= value <= 10**6:
        raise ArgumentTypeError(f"'{text}' is not a number of seconds")
    return value


def positive_seconds(text: str) -> float:
    if (value := seconds(text)) == 0:
        raise ArgumentTypeError("must be more than 0 seconds")
    return value


def interval(text: str) -> float:
    if 0 < (value := seconds(text)) < 0.1:
        raise ArgumentTypeError("must be 0, which is off, or at least 0.1 seconds")
    return value


def duration(text: str) -> float:
    """Parse a time such as 15m into seconds."""
    found = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) *([smhd]?)", text.strip().lower())
    if not found or not float(found[1]):
        raise ArgumentTypeError(f"'{text}' is not a time such as 90s, 15m, 12h or 30d")
    return float(found[1]) * {"m": 60, "h": 3600, "d": 86400}.get(found[2], 1)


def milliseconds(text: str) -> int:
    return whole_number(10_000)(text.strip().removesuffix("ms"))


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ArgumentTypeError(f"'{text}' is not a JSON object")
    return value


def json_value(text: str) -> Any:
    """Parse the value of a dotted key: JSON, a count such as 8k, or else the text itself."""
    try:
        return json.loads(text)
    except ValueError:
        return size(text) if re.fullmatch(r"[1-9]\d*(\.\d+)?[kKmMgGtT]", text) else text


def names(text: str) -> list[str]:
    """Parse one name, or vLLM's JSON list of names."""
    listed = json_value(text) if text.lstrip().startswith("[") else [text]
    if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
        raise ArgumentTypeError(f"'{text}' is not a JSON list of strings")
    return listed


def origins(text: str) -> list[str]:
    listed = names(text)
    for origin in listed:
        if origin != "*" and "://" not in origin:
            raise ArgumentTypeError(f"'{origin}' is not an origin like https://example.com")
    return [origin.rstrip("/") for origin in listed]


def url_prefix(text: str) -> str:
    return f"/{text.strip('/')}".rstrip("/")


def adapter(text: str) -> tuple[str, str]:
    """Parse NAME=PATH, or vLLM's JSON object with those keys."""
    name, _, path = text.partition("=")
    if text.startswith("{"):
        name, path = (str(json_object(text).get(key, "")) for key in ("name", "path"))
    if not (name and path):
        raise ArgumentTypeError(f"'{text}' is not of the form NAME=PATH")
    return name, path


def devices(text: str) -> list[int]:
    numbers = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() for part in numbers):
        raise ArgumentTypeError(f"'{text}' is not a GPU's number, or a list such as 0,1")
    return [int(part) for part in numbers]


def model_entry(text: str) -> dict[str, Any]:
    """Parse a model's name, or a JSON object of its flags."""
    try:
        return json_object(text) if text.lstrip().startswith("{") else {"model": text}
    except ArgumentTypeError:  # The text is not quoted, since it may hold a token.
        example = '{"model": "org/name"}'
        raise ArgumentTypeError(f"the value is not a JSON object such as {example}") from None


SWITCH_OR_URL = ValueType("[URL]", switch_or_url, "?")
SWITCH = ValueType("", boolean, nargs=0)
NAME = ValueType("NAME")
FILE = ValueType("FILE", is_path=True)
FOLDER = ValueType("DIR", is_path=True)
COUNT = ValueType("N", size)
COUNT_OR_ZERO = ValueType("N", size_or_zero)
CONTEXT = ValueType("N", context_size)
SECONDS = ValueType("SECONDS", positive_seconds)
DURATION = ValueType("TIME", duration)
JSON = ValueType("JSON", json_object)
