"""Detect messages that the template drops in ways that the probes at start-up did not find."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from endturn.core.conversation import Chat
from endturn.model.chat.adapt.rules import ChatRule, TemplateRules
from endturn.model.chat.samples import (
    TOOL,
    ChatShape,
    TurnShape,
    first_lost,
    render_shape,
    turns_of,
)
from endturn.model.chat.template import ChatTemplate

# These are tried singly and then cumulatively, from the smallest change to the largest.
_FALLBACKS = (
    ChatRule.DEVELOPER_AS_SYSTEM,
    ChatRule.JOIN_SYSTEM,
    ChatRule.SYSTEM_NEEDED,
    ChatRule.SKIP_EMPTY,
    ChatRule.MERGE_USERS,
    ChatRule.MERGE_ASSISTANTS,
    ChatRule.LATE_SYSTEM_AS_USER,
    ChatRule.STRAY_RESULTS_AS_USER,
    ChatRule.IMAGES_AFTER_RESULTS,
    ChatRule.USER_FIRST,
    ChatRule.USER_NEEDED,
    ChatRule.ANSWER_RESULTS,
    ChatRule.FILL_RESULTS,
    ChatRule.SPLIT_CALLS,
    ChatRule.TEXT_APART,
    ChatRule.TEXT_IN_RESULT,
    ChatRule.SYSTEM_AS_USER,
)
_CACHED_SHAPES = 512
_MAX_CACHED_SIZE = 512
"""The most messages and calls in a cached shape. Larger shapes skip the costly fallbacks."""

# A template usually writes at most this many characters between two texts, including a call.
_USUAL_MARKUP = 1024
# How many characters at each end of a text are looked for in the prompt.
_EDGE = 48
# Escaping and trimming do not change such runs of words.
_WORDS = re.compile(r"[^\W_]+(?: [^\W_]+)*")
_OPENING_MARKUP = re.compile(r"\s*[<\[][/|]?[\w:]+\|?[>\]]")


class ShapeVerdict(NamedTuple):
    needs: TemplateRules
    lost: int | None = None
    loses_tools: bool = False


class ShapeGuard:
    """Renders a sample of each new shape of conversation once, to see if it survives intact."""

    def __init__(
        self, template: ChatTemplate, needs: TemplateRules, defaults: Mapping[str, Any]
    ) -> None:
        self._template = template
        self._needs = needs
        self._defaults = defaults
        self._cached = functools.lru_cache(_CACHED_SHAPES)(self._find_rules)

    def check(self, chat: Chat, variables: Mapping[str, Any]) -> tuple[TemplateRules, str | None]:
        """Return the rules to use for this chat, and the path of anything that is still lost."""
        turns = list(turns_of(chat.messages))
        kept = _outline(turns)
        switches = tuple(sorted(item for item in variables.items() if isinstance(item[1], bool)))
        outline = tuple(turns[i] for i in kept)
        shape = ChatShape(outline, bool(chat.tools), chat.add_generation_prompt, switches)
        if len(outline) + sum(len(turn.calls) for turn in outline) <= _MAX_CACHED_SIZE:
            verdict = self._cached(shape)
        else:
            verdict = self._try(shape, self._needs) or ShapeVerdict(self._needs)
        if verdict.lost is not None:
            return verdict.needs, chat.messages[kept[verdict.lost]].path
        return verdict.needs, "tools" if verdict.loses_tools else None

    def _find_rules(self, shape: ChatShape) -> ShapeVerdict:
        base = self._needs
        rules = [rule for rule in _FALLBACKS if rule not in base.rules]
        added_up = (base.plus(*rules[:count]) for count in range(2, len(rules) + 1))
        for needs in itertools.chain([base], map(base.plus, rules), added_up):
            if (verdict := self._try(shape, needs)) == ShapeVerdict(needs):
                return verdict
        # If the template raises here, it will raise on the real chat too, with its own reason.
        return self._try(shape, base) or ShapeVerdict(base)

    def _try(self, shape: ChatShape, needs: TemplateRules) -> ShapeVerdict | None:
        if (text := render_shape(self._template, needs, shape, self._defaults)) is None:
            return None
        loses_tools = shape.has_tools and TOOL.name not in text
        return ShapeVerdict(needs, first_lost(text, shape.turns), loses_tools)


def _outline(turns: Sequence[TurnShape]) -> Sequence[int]:
    """Return the indices of the turns without repeated steps, so a growing chat keeps its shape.

    A step runs from one assistant turn to the next. The last two steps are always kept.
    """
    starts = [
        i
        for i in range(1, len(turns))
        if turns[i].role == "assistant" and turns[i - 1].role != "assistant"
    ]
    if len(starts) < 3:
        return range(len(turns))
    steps: dict[tuple[TurnShape, ...], range] = {}
    for start, end in itertools.pairwise([0, *starts[:-1]]):
        steps.setdefault(tuple(turns[start:end]), range(start, end))
    return [*itertools.chain(*steps.values()), *range(starts[-2], len(turns))]


def find_lost_text(
    prompt: str,
    messages: Sequence[dict[str, Any]],
    render_again: Callable[[list[dict[str, Any]]], str | None],
    reasoning_markers: re.Pattern[str],
) -> int | None:
    """Return the index of the first message whose text the template dropped or truncated.

    The search is one pass over the prompt. A template may only have rewritten a text, so a miss is
    confirmed by rendering again, with a mark after each text and throughout each changed one.
    """
    texts = list(_texts(messages, reasoning_markers))
    at, changed = 0, set()
    for i, text in texts:
        words, end = text[-_EDGE:], at + len(text)
        found = prompt.find(words, end - len(words), end + _USUAL_MARKUP)
        if found < 0 or not prompt.endswith(text, 0, found + len(words)):
            changed.add(i)
            # Trimming and escaping never shorten the stretch from the first words to the last.
            first, words = _longest_words(text[:_EDGE]), _longest_words(words)
            start, stretch = prompt.find(first, at), text.rfind(words) - text.find(first)
            if start < 0 or (found := prompt.find(words, start + stretch)) < 0:
                break
        if i or messages[i]["role"] != "system":  # Some templates put the system message last.
            at = found + len(words)
    else:
        return None
    marked, counts = list(messages), {}
    for i, text in texts:
        step = _EDGE if i in changed else len(text)
        pieces = [f"{text[start : start + step]} qz{i}markz" for start in range(0, len(text), step)]
        marked[i], counts[i] = messages[i] | {"content": "".join(pieces)}, len(pieces)
    lost = _first_unmarked(render_again(marked), counts)
    if lost is None and (answers := [i for i in changed if messages[i]["role"] == "assistant"]):
        # A template may have cut an answer at a marker that comes before the first mark.
        marked = list(messages)
        for i in answers:
            marked[i] = messages[i] | {"content": f"qz{i}markz {messages[i]['content']}"}
        return _first_unmarked(render_again(marked), dict.fromkeys(sorted(answers), 1))
    return lost


def _first_unmarked(prompt: str | None, counts: Mapping[int, int]) -> int | None:
    """Return the first message that has fewer marks in the prompt than it was given."""
    if prompt is None:
        return None
    shown = Counter(re.findall(r"qz(\d+)markz", prompt.lower()))
    return next((i for i, count in counts.items() if shown[str(i)] < count), None)


def _longest_words(text: str) -> str:
    return max(_WORDS.findall(text), key=len, default="")


def _texts(
    messages: Sequence[dict[str, Any]], markers: re.Pattern[str]
) -> Iterator[tuple[int, str]]:
    for i, message in enumerate(messages):
        if not isinstance(text := message["content"], str) or not text or text.isspace():
            continue
        # Quoted markers are escaped by now. Others enclose reasoning, which a template may remove.
        is_answer = message["role"] == "assistant"
        if not (is_answer and (markers.search(text) or _OPENING_MARKUP.match(text))):
            yield i, text
