import datetime
import itertools
import json
import random
import string
import time
from typing import Annotated, Literal

import pydantic
import pytest
import xgrammar
from jsonschema import Draft202012Validator
from xgrammar.testing import _is_grammar_accept_string

from endturn.core.errors import RequestError
from endturn.grammar.convert import to_ebnf
from endturn.grammar.schema.narrowing import enforceable, read_schema
from tests.grammar.walker import Walker

WALKER = Walker(
    dict.fromkeys(string.digits + "abcefilnrstu.-+E\\/{[: \té", 1) | dict.fromkeys('"]},', 8)
)
INT, TEXT = {"type": "integer"}, {"type": "string"}


def accepts(schema, value):
    narrowed, left_out = enforceable(schema, "field")
    assert left_out == []
    return _is_grammar_accept_string(
        to_ebnf("json", narrowed, WALKER.vocabulary), json.dumps(value)
    )


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"minimum": 3}, 4, 2),
        ({"required": ["a"]}, {"a": 1}, {}),
        ({"properties": {"a": {**INT, "enum": None}}, "required": None}, {}, {"a": "b"}),
        ({"items": {"const": None, "minimum": None}}, [None], [1]),
        ({"anyOf": [{"const": 1}, {"enum": ["a", "b"]}]}, "b", 2),
        ({"type": "array", "minItems": 2}, [1, "a"], [1]),
        ({"type": "array", "items": [INT, TEXT]}, [1, "a"], ["a", 1]),
        ({"type": "integer", "minimum": 0.5, "maximum": 2**64}, 1, 0),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"type": "string", "enum": ["a", 1]}, "a", 1),
        ({"allOf": [INT, {"minimum": 2}]}, 2, 1),
        ({"allOf": [record(a=INT), record(b=INT)]}, {"a": 1, "b": 2}, {"a": 1}),
        ({"$defs": {"a/b c": INT}, "$ref": "#/$defs/a~1b%20c", "minimum": 3}, 3, 1),
        ({"properties": {"a": INT}, "anyOf": [{"required": ["a"]}]}, {"a": 1}, {}),
        ({"properties": {"a": False, "b": INT}}, {"b": 1}, {"a": 1}),
        ({"propertyNames": {"enum": ["a"]}, "additionalProperties": INT}, {"a": 1}, {"b": 1}),
        (
            record(a=record(title=INT), b=record(title=TEXT)),
            {"a": {"title": 1}, "b": {"title": "x"}},
            {"a": {"title": 1}, "b": {"title": 1}},
        ),
    ],
)
def test_shapes_that_xgrammar_mishandles_are_rewritten(schema, good, bad):
    assert accepts(schema, good)
    assert not accepts(schema, bad)


def reader(schema):
    """Tells whether the schema's grammar takes a text."""
    ebnf = to_ebnf("json", enforceable(schema, "field")[0], WALKER.vocabulary)
    compiled = xgrammar.GrammarCompiler(WALKER.vocabulary, max_threads=1).compile_grammar(ebnf)

    def takes(text):
        matcher = xgrammar.GrammarMatcher(compiled, terminate_without_stop_token=True)
        return matcher.accept_string(text) and matcher.is_terminated()

    return takes


@pytest.mark.parametrize(("format", "rest"), [("date", ""), ("date-time", "T23:59:59.5+01:00")])
def test_a_date_is_a_day_of_the_calendar(format, rest):
    takes = reader({**TEXT, "format": format})
    days = itertools.product((0, 1, 1900, 2000, 2020, 2023), range(14), range(33))
    for year, month, day in [*days, *((year, 2, 29) for year in range(2500))]:
        try:
            is_real = bool(datetime.date(year, month, day))
        except ValueError:
            is_real = False
        assert takes(f'"{year:04}-{month:02}-{day:02}{rest}"') == is_real, (year, month, day)


def test_a_time_has_no_sixtieth_second():
    takes = reader({**TEXT, "format": "time"})
    assert [takes(f'"10:15:{second}Z"') for second in (59, 60)] == [True, False]


@pytest.mark.parametrize("name", ["ab", "a/b", "été", "名前", "\N{OWL}", 'a"b', "a\\b", "a\nb"])
def test_no_spelling_of_another_key_repeats_a_named_one(name):
    takes = reader({**record(**{name: INT}), "additionalProperties": TEXT})
    plain = json.dumps(name, ensure_ascii=False)[1:-1]

    def with_key(spelling):
        return takes(f'{{"{plain}": 1, "{spelling}": "x"}}')

    def escaped(character):
        return f"\\u{ord(character):04x}" if character.isascii() else json.dumps(character)[1:-1]

    spellings = [(json.dumps(c, ensure_ascii=False)[1:-1], escaped(c)) for c in name]
    repeats = [*map("".join, itertools.product(*spellings)), plain.replace("/", "\\/")]
    assert list(filter(with_key, repeats)) == []
    others = ["a", "ac", "è", "名", "名字", "吊", "\N{FOX FACE}", "z\\n", f"z{plain}", ""]
    assert [key for key in others if not with_key(key)] == []


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    born: datetime.date = pydantic.Field(description="When", examples=["2020-01-01"])


class Owl(pydantic.BaseModel):
    kind: Literal["owl"]
    secret: pydantic.SecretStr | None = None


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Owl, pydantic.Field(discriminator="kind")]
    spot: tuple[int, float]
    rooms: dict[str, int]
    next_door: "Home | None" = None


def test_a_nested_pydantic_model_is_enforced_whole():
    home = {"pet": {"kind": "owl"}, "spot": [1, 2.5], "rooms": {"hall": 1}}
    assert accepts(Home.model_json_schema(), {**home, "next_door": home})
    assert not accepts(Home.model_json_schema(), {**home, "next_door": {}})


@pytest.mark.parametrize(
    ("schema", "path"),
    [
        (record(tags={"items": INT, "uniqueItems": True}), "properties.tags.uniqueItems"),
        ({"$defs": {"a": {"not": INT}}, "items": {"$ref": "#/$defs/a"}}, "$defs.a.not"),
        ({"pattern": "^a+$", "maxLength": 2}, "maxLength"),
        ({"pattern": "^2.*$", "format": "date"}, "format"),
        ({"pattern": "^(?=a)b$"}, "pattern"),
        ({"multipleOf": 3, "minimum": 0}, "multipleOf"),
        ({"oneOf": [INT, {"type": "number"}]}, "oneOf"),
        ({"contains": INT}, "contains"),
        ({"$ref": "other.json"}, "$ref"),
    ],
)
def test_what_is_not_enforced_is_named(schema, path):
    assert enforceable(schema, "field")[1] == [path]


def test_a_schema_that_comes_again_is_not_read_again(monkeypatch):
    schema = record(again={"items": INT, "uniqueItems": True})
    first = read_schema(schema, "field")
    assert first[:2] == enforceable(schema, "field")
    monkeypatch.delattr("endturn.grammar.schema.narrowing.enforceable")
    assert read_schema(json.loads(json.dumps(schema)), "another") == first


def nested(wrap, depth):
    return wrap(nested(wrap, depth - 1)) if depth else INT


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (record(a={"type": "text"}), r"at properties\.a\.type"),
        ({"x": {"minimum": "1"}, "$ref": "#/x"}, r"at x\.minimum"),
        ({"$ref": "#/nope"}, "not in it"),
        ({"$ref": "#"}, "refers to itself"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "admits no value"),
        ({"type": "integer", "minimum": float("inf")}, "not finite"),
        (nested(lambda inner: {"items": inner}, 400), "too deeply"),
        ({"allOf": [{"anyOf": [{"minimum": 1}, {"maximum": 9}]}] * 30}, "too large"),
    ],
)
def test_an_unusable_schema_is_refused_quickly(schema, cause):
    started = time.process_time()
    with pytest.raises(RequestError, match=cause) as refusal:
        enforceable(schema, "field")
    assert (refusal.value.param, refusal.value.code) == ("field", "invalid_schema")
    assert time.process_time() - started < 2


def random_schema(rng, depth):
    def sub():
        return random_schema(rng, depth - 1) if rng.random() < 0.93 else rng.random() < 0.5

    def some(make):
        return [make() for _ in range(rng.randint(1, 3))]

    def one_of(*options):
        return lambda: rng.choice(options)

    name, size = one_of("a", "b", "title"), one_of(0, 1, 2, 3)
    bound = one_of(-7, -1.5, 0, 0.25, 1, 3, 20)
    value = one_of(1, 2.5, True, None, "a", "ab", [1], {"a": 1}, {"title": 1}, {"title": 2})
    pattern = one_of("^a+$", "b", r"^\d{2}$", "^[^a]*$", r"^a\\b$", r"^\S.$", '^[a"]+$', "^a|b$")
    kind = one_of("object", "array", "string", "number", "integer", "boolean", "null")
    number = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], bound)
    number["multipleOf"] = one_of(2, 3, 0.5)
    families = {
        "integer": number,
        "number": number,
        "string": {"minLength": size, "maxLength": size, "pattern": pattern},
    }
    general = {"enum": lambda: some(value), "const": value, "type": lambda: sorted({*some(kind)})}
    if depth:
        families["array"] = {
            **dict.fromkeys(["minItems", "maxItems"], size),
            **dict.fromkeys(["items", "items", "unevaluatedItems"], sub),
            "prefixItems": lambda: some(sub),
            "uniqueItems": one_of(True, False),
        }
        families["object"] = {
            **dict.fromkeys(["minProperties", "maxProperties"], size),
            **dict.fromkeys(["additionalProperties", "unevaluatedProperties"], sub),
            "propertyNames": sub,
            "properties": lambda: {key: sub() for key in some(name)},
            "required": lambda: sorted({*some(name)}),
            "patternProperties": lambda: {pattern(): sub()},
        }
        general |= dict.fromkeys(["anyOf", "oneOf", "allOf"], lambda: some(sub))
        general["$ref"] = one_of("#/$defs/shared")
    family = rng.choice([*families, *list(families)[3:]])
    schema = {"type": family} if rng.random() < 0.6 else {}
    schema |= {key: make() for key, make in families[family].items() if rng.random() < 0.3}
    return schema | {key: make() for key, make in general.items() if rng.random() < 0.08}


def check_random_schema(seed):
    rng = random.Random(seed)
    schema = {**random_schema(rng, 2), "$defs": {"shared": random_schema(rng, 1)}}
    try:
        narrowed, left_out = enforceable(schema, "field")
    except RequestError:
        return 0
    assert enforceable(narrowed, "field")[1] == [], schema
    ebnf = to_ebnf("json", narrowed, WALKER.vocabulary)
    texts = [] if left_out else list(WALKER.texts(ebnf, rng, 8, limit=120))
    for text in texts:
        assert Draft202012Validator(schema).is_valid(json.loads(text)), (schema, text)
    return len(texts)


def test_whatever_the_grammar_accepts_is_valid_unless_a_path_was_named():
    assert sum(map(check_random_schema, range(800))) > 2000
