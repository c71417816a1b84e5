"""The check of a call agrees with the jsonschema package, and no schema can make it slow."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from endturn.generation.decode.call_check import CallCheck
from endturn.model.formats.validation import fits

KEYS, SIZES = st.sampled_from("abc"), st.integers(0, 2)
SCALARS = st.sampled_from([None, True, False, 0, 1, 2, 1.0, 1.5, "", "a", 'b"\\', "1", "[1]"])
VALUES = st.recursive(
    SCALARS, lambda v: st.lists(v, max_size=3) | st.dictionaries(KEYS, v), max_leaves=6
)
TYPES = st.sampled_from(["object", "array", "string", "integer", "number", "boolean", "null"])
SIZED = [f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")]


def keywords(schemas):
    several = st.lists(schemas, min_size=1, max_size=2)
    rules = {
        "type": TYPES | st.lists(TYPES, min_size=1, unique=True),
        "enum": st.lists(VALUES, max_size=3),
        "const": VALUES,
        "required": st.lists(KEYS, unique=True),
        "properties": st.dictionaries(KEYS, schemas),
        "patternProperties": st.dictionaries(KEYS, schemas),
        "dependentRequired": st.dictionaries(KEYS, st.lists(KEYS, unique=True)),
        "pattern": st.sampled_from(["^a", r"\d"]),
        "uniqueItems": st.booleans(),
        "multipleOf": st.just(2),
        **dict.fromkeys([*SIZED, "minimum", "exclusiveMaximum"], SIZES),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], several),
        **dict.fromkeys(["items", "additionalProperties", "propertyNames", "contains"], schemas),
        **dict.fromkeys(["not", "if", "then", "else"], schemas),
    }
    pairs = st.sampled_from(sorted(rules)).flatmap(lambda k: st.tuples(st.just(k), rules[k]))
    return st.lists(pairs, max_size=3).map(dict)


SCHEMAS = st.recursive(st.booleans() | TYPES.map(lambda t: {"type": t}), keywords, max_leaves=5)


def checked(arguments, schema):
    check = CallCheck("f", schema, None)
    fragments = re.findall(r"\\.|[\w.]+|.", json.dumps(arguments))
    text = "".join(check.feed(fragment, 0) for fragment in fragments) + check.finish()
    return text, check.fault


@settings(max_examples=400)
@given(SCHEMAS, st.lists(VALUES, min_size=4, max_size=4))
def test_a_call_is_faulty_exactly_if_it_breaks_its_schema(member, values):
    schema = {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": member}}
    reference = Draft202012Validator(schema)
    for arguments in ({"a": value} for value in values):
        text, fault = checked(arguments, schema)
        assert fits(arguments, schema, schema) == reference.is_valid(arguments)
        assert (fault is None) == reference.is_valid(json.loads(text))
        assert text == json.dumps(arguments) or not reference.is_valid(arguments)


DOUBLING = {f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(60)}


@pytest.mark.parametrize(
    ("member", "value", "fault"),
    [
        ({"pattern": "^(a+)+$"}, "a" * 200 + "b", "arguments"),
        ({"pattern": "(?=b)"}, "a", None),
        ({"$ref": "#/$defs/d0"}, 1, None),
        ({"$ref": "#/properties/a"}, [], None),
        ({"$ref": "other.json"}, 1, None),
        ({"type": "float"}, 1.5, None),
        ({"type": 5, "enum": 5, "items": 5}, [1], None),
        ({"type": "string", "nullable": True}, None, None),
        ({"multipleOf": 0.1}, 0.3, None),
        ({"minimum": 1, "exclusiveMinimum": True}, 1, "arguments"),
        ({"items": [{"type": "null"}], "additionalItems": False}, [None, 1], "arguments"),
    ],
)
def test_a_schema_as_people_write_it_is_applied_as_far_as_it_can_be(member, value, fault):
    schema = {"properties": {"a": member}, "$defs": DOUBLING | {"d60": {}}}
    assert checked({"a": value}, schema) == (json.dumps({"a": value}), fault)
