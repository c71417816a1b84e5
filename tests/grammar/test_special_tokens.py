"""Which token ids a grammar allows, on a small vocabulary with every awkward kind of token."""

import itertools
import random
import string

import numpy as np
import pytest
import xgrammar

from endturn.core.conversation import Tool
from endturn.grammar import tags
from endturn.grammar.constraint import Constraint
from endturn.grammar.convert import to_ebnf
from endturn.grammar.schema.narrowing import enforceable
from endturn.grammar.special_tokens import SpecialTokens, guard
from endturn.grammar.tool_calls import reply_constraint
from endturn.model.formats.named import TOOL_FORMATS
from tests.support.parsing import deepseek, named

END = "</s>"
SPECIAL = [
    *(END, "<s>", "<unk>", "<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_call|>"),
    *("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<think>", "</think>", "<|python_tag|>"),
    *("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *(f"<|{a}_{b}|>" for a in ("START", "END") for b in ("THINKING", "RESPONSE", "ACTION")),
    *(f"<|tool_call{end}|>" for end in ("_begin", "_end", "_argument_begin")),
    *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    *(
        f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
        for words in ("calls begin", "call begin", "sep", "call end", "calls end")
    ),
]
ORDINARY = [
    *dict.fromkeys(string.printable[:97] + deepseek("é|_")),
    *("<|", "</", "<s", "<span", "<u", " <", '"<', '<"', '":"<', "<<", "[]", '["', "[T", "[1]"),
    *('"}', '",', "s>", "|>", "ab", "abcdefgh"),
]
TOKENS = SPECIAL + ORDINARY
WHOLE = xgrammar.TokenizerInfo(TOKENS, stop_token_ids=[0])
BLANKED = xgrammar.TokenizerInfo([""] * len(SPECIAL) + ORDINARY, stop_token_ids=[0])


def build(kind, value):
    return guard(to_ebnf(kind, value, WHOLE), SpecialTokens(WHOLE, set(range(len(SPECIAL)))))


class Writer:
    def __init__(self, ebnf, vocabulary=WHOLE):
        compiler = xgrammar.GrammarCompiler(vocabulary, max_threads=1)
        self.matcher = xgrammar.GrammarMatcher(compiler.compile_grammar(ebnf))

    def allowed(self):
        mask = xgrammar.allocate_token_bitmask(1, len(TOKENS))
        self.matcher.fill_next_token_bitmask(mask)
        bits = np.unpackbits(mask.numpy().view(np.uint8), bitorder="little")
        return list(itertools.compress(TOKENS, bits))

    def special(self):
        return set(self.allowed()) & set(SPECIAL)

    def write(self, *tokens):
        for token in tokens:
            assert token in self.allowed()
            assert self.matcher.accept_token(TOKENS.index(token))
        return self

    def write_as_a_model(self, text):
        """Each marker as its special token."""
        while text:
            token = next(filter(text.startswith, SPECIAL), text[0])
            self.write(token)
            text = text.removeprefix(token)
        return self


def holding(**keywords):
    properties = {"a": {"type": "string", **keywords}}
    return enforceable({"type": "object", "properties": properties, "required": ["a"]}, "")[0]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("json", {"type": "object"}),
        ("json", holding()),
        ("json", holding(maxLength=9)),
        ("json", holding(minLength=2, maxLength=20)),
        ("json", holding(minLength=12)),
        ("json", holding(pattern=r"^.*[^a]<s>$")),
        ("json", holding(format="json-pointer")),
        ("json", holding(enum=["<s>", "a[THINK]"])),
        ("json", {"properties": {"<": {}, "<s>": {}}, "additionalProperties": True}),
        ("regex", r"(<b>|.)*!!"),
        ("regex", r"<[a-z]+>(.|\n){3,30}!!"),
        ("grammar", 'root ::= "\\"" char* "\\""\nchar ::= [^"\\\\] | "\\\\" ["n]'),
    ],
)
def test_guarding_takes_away_the_special_tokens_and_nothing_else(kind, value):
    grammar, rng = build(kind, value), random.Random(0)
    guarded, plain = Writer(grammar.guarded), Writer(grammar.plain, BLANKED)
    for _ in range(600):
        allowed = plain.allowed()
        assert guarded.allowed() == allowed
        [token] = rng.choices(allowed, [1 + 3 * ("<" in t or '"' in t) for t in allowed])
        for writer in (guarded, plain):
            writer.matcher.reset() if token == END else writer.write(token)


def after_the_prompt(format, **options):
    defaults = {"tools": (), "tool_choice": "auto", "parallel": False, "answer": None}
    constraint = reply_constraint(format, "", **defaults | options)
    return Writer(build(constraint.kind, constraint.value).guarded)


@pytest.mark.parametrize("name", ["harmony", "command", "gemma4", "mistral", "think"])
def test_a_special_token_closes_reasoning_and_none_enters_the_answer(name):
    format = named(reasoning=name)
    marks = format.reasoning
    writer = after_the_prompt(format, answer=Constraint("json", holding(), ""))
    writer.write_as_a_model(
        f"{marks.open}Hm{marks.close}{marks.reopen}{format.framing.answer_open}"
    )
    assert not writer.write(*'{"a":"').special()
    assert not writer.write(*"<s>[THINK]", "<span", "<|").special()
    writer.write('"}').write_as_a_model(format.framing.answer_close + END)


@pytest.mark.parametrize("limit", [{}, {"maxLength": 40}])
@pytest.mark.parametrize("name", [format.name for format in TOOL_FORMATS])
def test_a_forced_call_has_special_tokens_around_its_argument_and_none_inside(name, limit):
    format = named(name)
    syntax = format.tools.syntax
    tool = Tool("f", parameters=holding(**limit))
    writer = after_the_prompt(format, tools=[tool], tool_choice="required")
    before, after = {
        "qwen3_xml": ("<parameter=a>\n", "\n</parameter>\n"),
        "glm": ("<arg_key>a</arg_key>\n<arg_value>", "</arg_value>\n"),
        "gemma4": ('{a:<|"|>', '<|"|>}'),
    }.get(name, ('{"a":"', '"}'))
    head = syntax.head.replace("{name}", "f").replace("{index}", "0")
    writer.write_as_a_model(syntax.open + head + before)
    for token in ["x", "[T", "]"] if limit else ["x", "<", "s>", "<|", "[T", "</"]:
        assert writer.write(token).special() == set(filter(after.startswith, SPECIAL))
    writer.write_as_a_model(after + syntax.tail + syntax.close + END)


TRIGGERED = {"structures": [{"begin": "<think>", "schema": {}, "end": "!"}], "triggers": ["<"]}


@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        ("choice", ["no", "a<think>b"], "a<think>b"),
        ("regex", r"\d<\|end\|>.", "1<|end|>x"),
        ("regex", r"<\|(start|end)\|>", "<|end|>"),
        ("grammar", 'root ::= [^!]* "[" "THINK]!"', "ab[THINK]!"),
        ("grammar", 'start: "a" <think>', "a<think>"),
        ("grammar", 'start: head "<think>"\nhead[lazy]: /.*y/', "xy<think>"),
        ("structural_tag", {"format": tags.text_until("</think>")}, "ab</think>"),
        ("structural_tag", TRIGGERED, "ab<think>1!"),
    ],
)
def test_a_callers_own_constraint_may_name_a_special_token(kind, value, text):
    grammar = build(kind, value)
    assert grammar.plain is None
    Writer(grammar.guarded).write_as_a_model(text + END)


def test_a_wildcard_beside_a_named_token_takes_no_other():
    assert Writer(build("regex", ".*<think>").guarded).special() == {"<think>"}
