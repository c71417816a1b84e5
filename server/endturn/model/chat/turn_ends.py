"""Find the tokens that end a turn, from what a chat template writes around sample messages.

Stopping early is as bad as running on: a token may close only one message inside a turn, or one
tool call of several. So each candidate is checked against the other places where it appears.
"""

import os
import re
from collections.abc import Collection

from endturn.model.chat import samples
from endturn.model.chat.samples import ANSWER, QUESTION, assistant, user
from endturn.model.chat.template import ChatTemplate


class _Markers:
    """Finds the added tokens in a stretch of rendered text."""

    def __init__(self, added_tokens: Collection[str]) -> None:
        # Runs of spaces and newlines are added tokens in some vocabularies, but never markers.
        visible = sorted((token for token in added_tokens if token.strip()), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, visible)) or r"(?!)")

    def between(self, text: str | None, start: str, end: str | None = None) -> list[str]:
        if text is None or start not in text:
            return []
        stretch = text.rpartition(start)[2]
        if end is not None:
            stretch = stretch.partition(end)[0] if end in stretch else ""
        return self._pattern.findall(stretch)


def find_turn_ends(template: ChatTemplate, added_tokens: Collection[str]) -> list[str]:
    """Return the added tokens with which the model ends an answer or a turn of calls."""
    markers = _Markers(added_tokens)
    chat = [user(QUESTION), assistant(ANSWER)]
    answered = samples.render(template, chat)
    inside_turn = markers.between(samples.render_reasoning(template), samples.REASONING, ANSWER)
    after_answer = [t for t in markers.between(answered, ANSWER) if t not in inside_turn]
    after_question = markers.between(answered, QUESTION, ANSWER)

    # A token that also closes the user's message is the general end of a turn. If no token follows
    # an answer, the model ends its turn by opening the next user message.
    before_follow_up = markers.between(
        samples.render(template, [*chat, user(samples.FOLLOW_UP)]), ANSWER, samples.FOLLOW_UP
    )
    closers = [token for token in after_answer if token in after_question]
    closers = (closers or after_answer or before_follow_up)[:1]
    # Some templates close the last turn with one token, and every earlier turn with another.
    if before_follow_up[:1] == after_question[:1] and not set(closers) & set(before_follow_up):
        closers += before_follow_up[:1]
    ends = _with_tool_call_ends(template, markers, closers, after_answer)
    return [token for token in dict.fromkeys(ends) if token not in inside_turn]


def find_end_strings(template: ChatTemplate) -> tuple[str, ...]:
    """Find the plain text that follows an answer, for a template that ends turns with no token.

    It runs to the end of the first line that has a letter, such as "### Human:". Blank lines and
    punctuation alone are common inside an answer, so they end nothing.
    """
    answers, questions = ("qzFirst", "qzSecond"), ("qzThen", "qzLast")
    chat = [user(QUESTION)]
    for answer, question in zip(answers, questions, strict=True):
        chat += [assistant(answer), user(question)]
    text = samples.render(template, chat, add_generation_prompt=True) or ""
    gaps = [re.search(f"{a}(.*?){q}", text, re.S) for a, q in zip(answers, questions, strict=True)]
    # Two turns are compared because a template may number them.
    shared = os.path.commonprefix([gap[1] if gap else "" for gap in gaps])  # noqa: RUF071
    if not (found := re.match(r"(\s*)([\W\d_]*[^\W\d_].*)", shared)):
        return ()
    space, marker = found[1], found[2].rstrip()
    if "\n" not in space:
        return (space + marker,)
    # A model may leave out the template's blank lines, and its indentation too.
    spaces = (space, space[space.rindex("\n") :], "\n")
    return tuple(dict.fromkeys(each + marker for each in spaces))


def _with_tool_call_ends(
    template: ChatTemplate, markers: _Markers, ends: list[str], after_answer: list[str]
) -> list[str]:
    """Adjust `ends` so that they also stop a turn of tool calls, but not between two calls."""
    rendered = samples.render_calls(template)
    if rendered is None:
        return ends
    called, with_results = rendered
    first, second = samples.ARGUMENTS
    last = second if second in called else first
    after_calls = markers.between(called, last)

    if shared := [token for token in after_answer if token in after_calls]:
        return ends if set(ends) & set(shared) else shared[:1]
    before_result = markers.between(with_results, last, samples.RESULT)
    if set(ends) & set(before_result):
        return ends
    separators = markers.between(called, first, second)
    closing = [token for token in after_calls if token not in separators]
    opening_result = [token for token in before_result if token not in separators]
    return ends + (closing[-1:] or opening_result[:1])
