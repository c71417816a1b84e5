"""Strings with a length or a pattern, against what the standard says of them."""

import json
import random
import re

import pytest
import xgrammar
from jsonschema import Draft202012Validator
from xgrammar.testing import _is_grammar_accept_string

from endturn.grammar import tags
from endturn.grammar.convert import to_ebnf
from endturn.grammar.schema.narrowing import enforceable
from tests.grammar.walker import Walker

WALKER = Walker(
    dict.fromkeys(["a", "b", "1", " ", "é", "n", "\\", "\t", '\\"', "\\nab", "abababab"], 4)
    | {'"': 1}
)


def grammar_of(**keywords):
    narrowed, left_out = enforceable({"type": "string", **keywords}, "field")
    assert left_out == []
    return to_ebnf("json", narrowed, WALKER.vocabulary)


def accepts(grammar, value):
    return _is_grammar_accept_string(grammar, json.dumps(value, ensure_ascii=False))


@pytest.mark.parametrize(
    ("keywords", "good", "bad"),
    [
        ({"maxLength": 3}, '"\n\\', '"\n\\a'),
        ({"minLength": 3}, '"\n\\', '"\n'),
        ({"minLength": 2, "maxLength": 5000}, '"a"\n' * 50, "\n"),
        ({"maxLength": 40}, "é" * 40, "é" * 41),
        ({"minLength": 40, "maxLength": 42}, "a" * 40 + '"\n', "a" * 39),
        ({"pattern": "cat"}, 'a "cat"\nsat', "ca t"),
        ({"pattern": "^a|b$"}, "xb", "xa"),
        ({"pattern": r"a\$"}, "a$b", "a"),
        ({"pattern": "^.+$"}, '"a"', "a\nb"),
        ({"pattern": "^[a-z ]{1,200}$"}, "a" * 200, "a" * 201),
        ({"pattern": r"^\d{300}$"}, "1" * 300, "1" * 299),
        ({"pattern": "^.{1,1000}!"}, '"a"! b', "!"),
        ({"pattern": r"^(\w+\s?){1,130}$"}, "ab " * 130, "ab " * 131),
        ({"pattern": "^(ab){1,2000}$"}, "ab" * 200, "aba"),
        ({"format": "date"}, "2020-01-01", "on 2020-01-01"),
    ],
)
def test_a_string_is_held_to_its_schema_and_no_more(keywords, good, bad):
    grammar = grammar_of(**keywords)
    assert accepts(grammar, good)
    assert not accepts(grammar, bad)


@pytest.mark.parametrize("keywords", [{"maxLength": 2}, {"maxLength": 50}, {"pattern": "^.$"}])
def test_a_counted_string_takes_only_bytes_that_decode_as_they_were_counted(keywords):
    single_bytes = xgrammar.TokenizerInfo([bytes([byte]) for byte in range(256)])
    compiled = xgrammar.GrammarCompiler(single_bytes).compile_grammar(grammar_of(**keywords))

    def takes(inside):
        return all(map(xgrammar.GrammarMatcher(compiled).accept_token, b'"%s"' % inside))

    assert takes("\ud7ff".encode()) and takes("\ue000".encode())
    assert not takes("\ud800".encode(errors="surrogatepass"))


@pytest.mark.parametrize("options", [{}, {"style": "json"}])
def test_keys_and_a_tags_schemas_are_read_alike(options):
    schema = {"type": "object", "patternProperties": {"b": {"type": "string", "maxLength": 2}}}
    tag = {"format": tags.sequence("[", tags.json(schema) | options, "]")}
    grammar = to_ebnf("structural_tag", tag, WALKER.vocabulary)
    assert accepts(grammar, [{"abc": '"\n'}])
    assert not accepts(grammar, [{"ac": ""}])


def random_pattern(rng, depth=1):
    def piece():
        atom = rng.choice(["a", "b", "é", ".", "[ab]", "[^a]", r"\d", r"\s", r"\S"])
        if depth and rng.random() < 0.25:
            atom = f"({random_pattern(rng, 0)}|{random_pattern(rng, 0)})"
        return atom + rng.choice(["", "", "*", "+", "?", "{2}", "{0,3}"])

    body = "".join(piece() for _ in range(rng.randint(1, 3 if depth else 2)))
    return rng.choice(["^", ""]) + body + rng.choice(["$", ""]) if depth else body


def test_a_pattern_admits_just_the_strings_in_which_it_finds_a_match():
    rng, verdicts = random.Random(0), []
    compiler = xgrammar.GrammarCompiler(WALKER.vocabulary, max_threads=1)
    for _ in range(80):
        pattern = random_pattern(rng)
        compiled = compiler.compile_grammar(grammar_of(pattern=pattern))
        for _ in range(30):
            text = "".join(rng.choices('aabb1é "\n', k=rng.randint(0, 5)))
            verdicts.append(bool(re.search(pattern.replace("$", r"\Z"), text)))
            spelt = json.dumps(text, ensure_ascii=False)
            assert xgrammar.GrammarMatcher(compiled).accept_string(spelt) == verdicts[-1], pattern
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8


@pytest.mark.parametrize(
    "keywords",
    [
        {"maxLength": 33},
        {"minLength": 5, "maxLength": 45},
        {"minLength": 35, "maxLength": 70},
        {"pattern": "^.{3,140}$"},
        {"pattern": "^[^1]{0,130}1[ab]{2,40}$"},
    ],
)
def test_no_walk_passes_a_large_count(keywords):
    texts = list(WALKER.texts(grammar_of(**keywords), random.Random(0), 60, limit=300))
    assert len(texts) > 30
    for text in texts:
        Draft202012Validator(keywords).validate(json.loads(text))
