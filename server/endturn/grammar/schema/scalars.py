"""Reduce the schema of an enum, a string or a number to what xgrammar enforces."""

import json
import math
from typing import Any

from jsonschema import Draft7Validator

from endturn.grammar.patterns import fits_json_string
from endturn.grammar.schema.drafts import BOUNDS, KeyPath, Parts, paths, values

Schema = dict[str, Any]
Narrowed = tuple[Schema | None, list[KeyPath]]
"""A schema, or None if no value fits, and the paths of the keywords that it leaves out."""

_ENFORCED_FORMATS = {
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
    *("uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"),
}
# A format outside the standard, such as "password" or "int32", is an annotation.
_OTHER_FORMATS = {"regex", "iri", "iri-reference", "idn-email", "idn-hostname"}
_STANDARD_FORMATS = _ENFORCED_FORMATS | _OTHER_FORMATS
# xgrammar checks these formats by shape alone, which admits February 31 and a 60th second.
_YEAR = r"(?:[1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_MULTIPLE_OF_FOUR = r"(?:0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = rf"(?:\d\d{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)"
_DAY = (
    r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
    r"|(?:0[13-9]|1[0-2])-(?:29|30)"
    r"|(?:0[13578]|1[02])-31)"
)
_DATE = rf"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{_CLOCK})"
_PATTERN_OF_FORMAT = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}
_MAX_DIVISOR = 1024
_MAX_DIVIDED_RANGE = 10_000
_INT64 = 2**63 - 1
# These keywords are safe to test here, while a caller's `pattern` could backtrack forever.
_QUICK_TO_TEST = ("type", "minLength", "maxLength", "minItems", "maxItems", "multipleOf", *BOUNDS)


def narrow_enum(options: list[Any], parts: Parts) -> Narrowed:
    """Filter an `enum` by the keywords beside it, which xgrammar would ignore."""
    for listed in [[value] for value in values(parts, "const")] + values(parts, "enum"):
        allowed = {json.dumps(value, sort_keys=True) for value in listed}
        options = [value for value in options if json.dumps(value, sort_keys=True) in allowed]
    left_out: list[KeyPath] = []
    for part in parts:
        tests = {key: value for key, value in part.keywords.items() if key in _QUICK_TO_TEST}
        options = list(filter(Draft7Validator(tests).is_valid, options))
        untested = part.without("enum", "const", *_QUICK_TO_TEST)
        if untested.keywords.get("format") not in _STANDARD_FORMATS:
            untested = untested.without("format")
        left_out += paths([part], *untested.keywords)
    return {"enum": options} if options else None, left_out


def narrow_string(parts: Parts) -> Narrowed:
    """Keep a pattern, or else a format, or else a length, since xgrammar applies only one."""
    shapes = [
        (keyword, value, (*part.path, keyword))
        for keyword in ("pattern", "format")
        for part in parts
        if (value := part.keywords.get(keyword))
        and (keyword == "pattern" or value in _STANDARD_FORMATS)
    ]
    for keyword, value, _ in shapes:
        if fits_json_string(value) if keyword == "pattern" else value in _ENFORCED_FORMATS:
            others = [path for *shape, path in shapes if shape != [keyword, value]]
            with_minimum = [part for part in parts if part.keywords.get("minLength")]
            lengths = [*paths(with_minimum, "minLength"), *paths(parts, "maxLength")]
            if keyword == "format" and value in _PATTERN_OF_FORMAT:
                return {"type": "string", "pattern": _PATTERN_OF_FORMAT[value]}, others + lengths
            return {"type": "string", keyword: value}, others + lengths
    length = size_range(parts, "minLength", "maxLength")
    return None if length is None else {"type": "string", **length}, [s[2] for s in shapes]


def narrow_number(parts: Parts) -> Narrowed:
    divisors = values(parts, "multipleOf")
    if any(divisor % 1 == 0 for divisor in divisors):
        return narrow_integer(parts)
    # Of two bounds on one side the tighter wins, and at a tie the exclusive one.
    lows = [(v, key != "minimum", key) for key in BOUNDS[::2] for v in values(parts, key)]
    highs = [(-v, key != "maximum", key) for key in BOUNDS[1::2] for v in values(parts, key)]
    low, low_open, low_key = max(lows, default=(-math.inf, False, ""))
    high, high_open, high_key = max(highs, default=(-math.inf, False, ""))
    if low > -high or (low == -high and (low_open or high_open)):
        return None, []
    bounds = {key: value for key, value in ((low_key, low), (high_key, -high)) if key}
    return {"type": "number", **bounds}, list(paths(parts, "multipleOf"))


def narrow_integer(parts: Parts) -> Narrowed:
    lows = [math.ceil(v) for v in values(parts, "minimum")]
    lows += [math.floor(v) + 1 for v in values(parts, "exclusiveMinimum")]
    highs = [math.floor(v) for v in values(parts, "maximum")]
    highs += [math.ceil(v) - 1 for v in values(parts, "exclusiveMaximum")]
    low, high = max([-_INT64, *lows]), min([_INT64, *highs])
    if low > high:
        return None, []
    schema: Schema = {"type": "integer"}
    schema |= {"minimum": low} if lows else {}
    schema |= {"maximum": high} if highs else {}

    divisor = math.lcm(*(v.as_integer_ratio()[0] for v in values(parts, "multipleOf")))
    if divisor == 1:
        return schema, []
    if divisor > _MAX_DIVISOR or ((lows or highs) and high - low >= _MAX_DIVIDED_RANGE):
        return schema, list(paths(parts, "multipleOf"))
    return {**schema, "multipleOf": divisor} if high // divisor * divisor >= low else None, []


def size_range(parts: Parts, min_key: str, max_key: str) -> dict[str, int] | None:
    """Return the tightest pair of size limits, or None if they cross."""
    low = max(values(parts, min_key), default=0)
    high = min(values(parts, max_key), default=math.inf)
    if low > high:
        return None
    return ({min_key: int(low)} if low else {}) | ({max_key: int(high)} if high < math.inf else {})
