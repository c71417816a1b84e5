"""A reply is read as the model meant it, where it departs from its template around the calls."""

import random
import re

import pytest

from endturn.generation.decode.parsing import ReplyParser
from endturn.model.formats.markers import MARKER
from endturn.model.formats.reading.code_blocks import CodeBlocks
from endturn.model.formats.reading.reply_markers import marker_tokens
from tests.support.parsing import CALL, TOOLS, calls_in, named

F = ("f", '{"days":3}')
XML = "<tool_call>\n<function=f>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
GEMMA = "<|tool_call>call:f{days:3}<tool_call|>"
HARMONY = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"days":3}'
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
BROKEN = CALL.replace("3}", "3 4}")

SPECIAL = re.compile(r"<\|\w+\|?>|<\w+\|>")
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TOKEN = re.compile(f"({SPECIAL.pattern}|{'|'.join(ADDED)})")
FORMATS = {
    "json": named("hermes", "think", after_question="<|im_end|>\n<|im_start|>assistant\n"),
    "xml": named("qwen3_xml", "think"),
    "gemma": named("gemma4", "gemma4"),
    "harmony": named("harmony", "harmony"),
    "command": named("command", "command"),
}
OPEN, CLOSED = "<think>\n", "<think>\n\n</think>\n\n"


def spelt(text):
    """Mark the text's markers, so that they arrive in ordinary tokens."""
    return MARKER.sub(lambda found: f"<\0{found[0][1:]}", text)


def tokenize(text, rng):
    """Split the text at random, but with each marker token whole unless it is spelt."""
    pieces = []
    for part in re.split("\0", text):
        for index, run in enumerate(TOKEN.split(part)):
            while run:
                size = len(run) if index % 2 else rng.choice((1, 1, 2, 5, 99))
                pieces.append(run[:size])
                run = run[size:]
    return pieces


def new_parser(format, prompt="", tools=TOOLS):
    format = FORMATS.get(format, format)
    return ReplyParser(format, prompt, tools, None, marker_tokens(format, ADDED, SPECIAL))


def parts_of(parser, pieces, cut_off=False):
    """Feed the pieces, and check that no event refers to text that the parser had let go."""
    parts, settled, length = [], 0, 0
    for piece in [*pieces, None]:
        parts.append(parser.finish(cut_off=cut_off) if piece is None else parser.feed(piece))
        assert all(event.site.position >= settled for event in parts[-1].events if event.site)
        length += len(piece or "")
        settled = max(settled, length if parser.undecided_from is None else parser.undecided_from)
    return parts


def read(format, text, prompt="", *, tools=TOOLS, cut_off=False, constrained=False):
    """Reasoning, answer and calls, which must be the same however ordinary text is split."""
    results = []
    for seed in range(6):
        parser = new_parser(format, prompt, tools)
        if constrained:
            parser.constrain()
        parts = parts_of(parser, tokenize(text, random.Random(seed)), cut_off)
        calls = [(name, arguments.replace(" ", "")) for name, arguments in calls_in(parts)]
        reasoning, answer = "".join(p.reasoning for p in parts), "".join(p.content for p in parts)
        results.append((reasoning, answer, calls))
    assert all(result == results[0] for result in results), text
    return results[0][0], results[0][1].strip(), results[0][2]


@pytest.mark.parametrize(
    ("format", "text", "reasoning", "count"),
    [
        ("json", f"<think>Look.\n{CALL}\n", "Look.", 1),
        ("json", f"<think>Look.{CALL}\n{CALL}", "Look.", 2),
        ("json", f"<think>Try {CALL}. No:\n{CALL}", f"Try {CALL}. No:", 1),
        ("json", f"<think>{BROKEN} Again:{CALL}", f"{BROKEN} Again:", 1),
        ("xml", f"<think>Use <tool_call> now.\n\n{XML}", "Use <tool_call> now.", 1),
        ("gemma", f"<|channel>thought\nLook.\n{GEMMA}", "Look.", 1),
        ("harmony", f"{ANALYSIS}Look.{HARMONY}", "Look.", 1),
        ("harmony", f"{ANALYSIS}Look.<|start|>assistant{HARMONY}", "Look.", 1),
    ],
)
def test_calls_that_end_the_turn_in_open_reasoning_are_calls(format, text, reasoning, count):
    assert read(format, text) == (reasoning, "", [F] * count)


@pytest.mark.parametrize(
    ("text", "cut_off"),
    [
        (f"Try {XML} Or not.", False),
        (f"Try {XML}", True),
        (f"Try {spelt(XML)}", False),
    ],
)
def test_other_calls_in_open_reasoning_stay_reasoning(text, cut_off):
    assert read("xml", text, OPEN, cut_off=cut_off) == (text.replace("\0", ""), "", [])


@pytest.mark.parametrize("draft", [XML, XML.partition("3")[0]])
def test_a_draft_of_a_call_does_not_hold_back_the_answer(draft):
    assert read("xml", f"{draft}</think>So.{XML}", OPEN) == (draft.strip(), "So.", [F])
    parser = new_parser("xml", OPEN)
    parts = map(parser.feed, tokenize(f"{draft}</think>So.", random.Random(0)))
    assert ("".join(part.content for part in parts), parser.undecided_from) == ("So.", None)


@pytest.mark.parametrize(("after", "sites"), [("", [len("Look.")]), (" Or not.", [])])
def test_only_a_broken_call_that_ends_the_turn_is_reported_from_reasoning(after, sites):
    text = f"Look.{BROKEN}{after}"
    parts = parts_of(new_parser("json", OPEN), tokenize(text, random.Random(0)))
    events = [event for part in parts for event in part.events]
    assert [event.site.position for event in events if event.kind == "abandon"] == sites
    assert "".join(part.reasoning for part in parts) == text


@pytest.mark.parametrize(
    ("format", "start", "quotation", "end"),
    [
        ("json", "<think>", spelt("It has </think> in it."), "</think>"),
        ("json", "<think>", "It has `</think>` in it.", "</think>"),
        ("gemma", "<|channel>thought\n", spelt("a<channel|>b<|tool_call>"), "<channel|>"),
        ("harmony", ANALYSIS, spelt(f"a{NEXT}{FINAL}b"), NEXT + FINAL),
    ],
)
def test_a_quoted_marker_stays_in_the_reasoning(format, start, quotation, end):
    assert read(format, f"{start}{quotation}{end}So.") == (quotation.replace("\0", ""), "So.", [])


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("json", spelt(CALL)),
        ("json", spelt("<think>a</think><|im_start|>assistant")),
        ("json", "Use <think>x</think> tags, and end with </think>."),
        ("json", "The tag is `</think>`.\n```\n<think>\n</think>\n```"),
        ("xml", f"The log has:\n{spelt(XML)}\n{spelt(XML)}"),
        ("xml", f"Write `{XML}`."),
        ("gemma", spelt(GEMMA)),
        ("harmony", spelt(f"Put <|end|> last, or {HARMONY}")),
    ],
)
def test_a_quoted_marker_stays_in_the_answer(format, text):
    assert read(format, text) == ("", text.replace("\0", ""), [])


def test_a_real_call_may_follow_a_quoted_one_and_hold_one():
    quoted = "\n</parameter>\n</function>\n</tool_call>"
    call = XML.replace("days", "code").replace("3", "a" + spelt(quoted))
    _, answer, calls = read("xml", spelt(XML) + call)
    assert (answer, calls) == (XML, [("f", '{"code":"a' + quoted.replace("\n", "\\n") + '"}')])


def test_under_a_grammar_a_spelt_marker_counts():
    assert read("json", spelt(f"Hm.</think>{CALL}"), OPEN, constrained=True) == ("Hm.", "", [F])
    answer = '"<think>a</think>"'
    assert read("json", f"Hm.</think>{answer}", OPEN, constrained=True) == ("Hm.", answer, [])


def test_a_grammar_that_starts_later_leaves_earlier_quotations_alone():
    parser, before = new_parser("json", OPEN), "a</think>b</think>"
    parser.constrain(len(before))
    parts = parts_of(parser, [*"a</think>b", "</think>", *CALL])
    assert ("".join(part.reasoning for part in parts), len(calls_in(parts))) == ("a</think>b", 1)


@pytest.mark.parametrize(
    ("format", "prompt", "text", "expected"),
    [
        ("json", OPEN, "<think>\nHm.\n</think>\n\nHi.", ("Hm.", "Hi.", [])),
        ("json", OPEN, "a<think>b</think></think>\nHi.</think>", ("ab", "Hi.", [])),
        ("json", OPEN, "a</think><think>b</think>Hi.", ("a\nb", "Hi.", [])),
        ("json", "", f"Hi.<think>a</think>{CALL}", ("a", "Hi.", [F])),
        ("json", CLOSED, "<think>\n\n</think>\n\nHi.", ("", "Hi.", [])),
        ("json", "", "<|im_start|>assistant\nHi.", ("", "Hi.", [])),
        ("json", "", f"{CALL}\n</tool_call>", ("", "", [F])),
        ("json", "", "Hi.\n</tool_call>", ("", "Hi.", [])),
        ("json", "", f"<tool_call>\n{CALL}", ("", "", [F])),
        ("xml", "", f"{XML}\n</function>\n</tool_call>\n{XML}", ("", "", [F, F])),
        ("gemma", "<channel|>", f"<|channel>thought\n<channel|>{GEMMA}", ("", "", [F])),
        ("gemma", "", "<|channel>Hm.<channel|>Hi.", ("Hm.", "Hi.", [])),
        ("harmony", "", HARMONY.replace(" <|constrain|>", "<|channel|>commentary "), ("", "", [F])),
        ("harmony", "", f"{ANALYSIS}Hm.{FINAL}Hi.", ("Hm.", "Hi.", [])),
        ("harmony", "", f"{ANALYSIS}Hm.{NEXT}<|channel|>final{FINAL}Hi.", ("Hm.", "Hi.", [])),
        ("harmony", "", "<|channel|>analysis to=self code<|message|>Hm.", ("Hm.", "", [])),
        ("harmony", "", f"{ANALYSIS}Hm.{NEXT}<|channel|>final Hi.", ("Hm.", "Hi.", [])),
    ],
)
def test_no_marker_or_header_leaks(format, prompt, text, expected):
    assert read(format, text, prompt) == expected


def test_an_answers_opening_marker_ends_the_reasoning():
    text = "<|START_THINKING|>Hm.<|START_RESPONSE|>Hi.<|END_RESPONSE|>"
    assert read("command", text) == ("Hm.", "Hi.", [])


@pytest.mark.parametrize(
    "before",
    [
        "1. ```sh\n   ls\n   ```\n\n",
        "- a\n  - b\n    ```\n    ls\n    ```\n",
        "- ```sh\n  ls\n",
        "> ```sh\n> ls\n\n",
        "```python\nFENCE = '```'\n```\n\n",
        "````\n```\n````\n",
        "```sh\r\nls\r\n```\r\n",
        "```sh\nls\n```",
        "```ls``` lists files.\n",
        "    ```\n",
        "1. Run:\n   ```sh\nls\n   ```\n\n",
        "1. Run:\n   ```sh\n   ls\n```\n\n",
    ],
)
def test_a_code_block_that_has_ended_hides_no_call(before):
    assert read("json", before + CALL) == ("", before.strip(), [F])


@pytest.mark.parametrize(
    "before",
    ["```\n", "```\na = '```'\n", "```\n``` b\n", "```\n    ```\n", "~~~\n```\n", "- ```\n  "],
)
def test_an_open_code_block_hides_a_call(before):
    text = before + CALL.replace("\n", "")
    assert read("json", text) == ("", text, [])


def test_a_code_block_ends_with_its_message():
    text = f"<|channel|>commentary<|message|>```sh\nls{NEXT}{HARMONY}"
    assert read("harmony", text) == ("", "```sh\nls", [F])


def test_code_blocks_end_where_a_commonmark_parser_ends_them():
    markdown = pytest.importorskip("markdown_it").MarkdownIt()
    rng = random.Random(0)
    starts = ["", "", "> ", "> > ", " ", "   "]
    lines = ["```", "````", "~~~", "```sh", "``` `", "a ```", "a", "# a", "---", ""]
    for _ in range(500):
        text = "".join(f"{rng.choice(starts)}{rng.choice(lines)}\n" for _ in range(6))
        text += rng.choice(starts)
        blocks = CodeBlocks()
        blocks.add(text)
        fenced = [token.content for token in markdown.parse(text + "X") if token.type == "fence"]
        assert blocks.is_open == ("X" in "".join(fenced)), text


@pytest.mark.parametrize("name", FORMATS)
def test_any_jumble_of_real_and_spelt_markers_reads_the_same_in_any_split(name):
    rng, format = random.Random(0), FORMATS[name]
    call = {"xml": XML, "gemma": GEMMA, "harmony": HARMONY}.get(name, CALL)
    markers = [call, call[:30], format.reasoning.open, format.reasoning.close, NEXT, FINAL]
    parts = [*markers, *map(spelt, markers), "`", "\n```\n", "\n", " ", "a", "<", "to"]
    for _ in range(60):
        text = "".join(rng.choices(parts, k=7))
        read(name, text, rng.choice(["", format.reasoning.open]))  # It compares the splits.


def test_without_tokens_for_its_markers_a_model_still_ends_open_reasoning_with_a_call():
    parser = ReplyParser(FORMATS["json"], OPEN, TOOLS)
    parts = parts_of(parser, list(f"Look.{CALL}"))
    assert (parts[0].reasoning, [name for name, _ in calls_in(parts)]) == ("L", ["f"])
