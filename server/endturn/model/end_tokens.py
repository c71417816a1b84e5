"""Collect a model's end tokens from its tokenizer, its configs and its chat template.

Stopping early is as bad as running on: a token may close only one message inside a turn, or one
tool call of several. So each token that the template writes after a sample message is checked
against the other places where it appears.
"""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from endturn.core.errors import SetupError
from endturn.model.chat import samples
from endturn.model.chat.samples import ANSWER, QUESTION, assistant, user
from endturn.model.chat.template import ChatTemplate


@dataclass(frozen=True, slots=True)
class EndToken:
    id: int
    text: str
    sources: tuple[str, ...]


def collect_end_tokens(
    tokenizer: PreTrainedTokenizerBase,
    template: ChatTemplate | None,
    config: Mapping[str, Any],
    generation_config: Mapping[str, Any],
    vocab_size: int,
) -> tuple[EndToken, ...]:
    added: dict[str, int] = tokenizer.get_added_vocab()
    by_source = {
        "tokenizer": _as_list(tokenizer.eos_token_id),
        "generation_config": _eos_ids(generation_config),
        "config": _eos_ids(config) + _eos_ids(config.get("text_config") or {}),
        "chat_template": [added[t] for t in find_turn_ends(template, added)] if template else [],
    }
    # An id that the model cannot produce would make vLLM refuse every request.
    ids = {i for listed in by_source.values() for i in listed if 0 <= i < vocab_size}
    return tuple(
        EndToken(
            token_id,
            tokenizer.convert_ids_to_tokens(token_id) or "",
            tuple(source for source, listed in by_source.items() if token_id in listed),
        )
        for token_id in sorted(ids)
    )


def collect_end_strings(
    template: ChatTemplate | None, tokens: tuple[EndToken, ...]
) -> tuple[str, ...]:
    """Return the texts that end a chat turn, or none if the template ends it with a token."""
    if template is None or any("chat_template" in token.sources for token in tokens):
        return ()
    return find_end_strings(template)


def adjust_end_tokens(
    tokens: tuple[EndToken, ...],
    tokenizer: PreTrainedTokenizerBase,
    vocab_size: int,
    *,
    add: tuple[str, ...],
    remove: tuple[str, ...],
) -> tuple[EndToken, ...]:
    """Apply --add-stop-token and --remove-stop-token, each of which is a token's id or text."""

    def look_up(flag: str, given: str) -> int:
        backend = tokenizer.backend_tokenizer
        token_id = int(given) if given.isdecimal() else backend.token_to_id(given)
        if token_id is None or token_id >= vocab_size:
            raise SetupError(f"{flag}: '{given}' is not a token of this model.")
        return token_id

    by_id = {token.id: token for token in tokens}
    for given in add:
        token_id = look_up("--add-stop-token", given)
        text = tokenizer.convert_ids_to_tokens(token_id) or ""
        by_id.setdefault(token_id, EndToken(token_id, text, ("flag",)))
    for given in remove:
        if by_id.pop(look_up("--remove-stop-token", given), None) is None:
            raise SetupError(f"--remove-stop-token: '{given}' is not a stop token.")
    return tuple(by_id.values())


def corrected_eos_ids(
    tokens: tuple[EndToken, ...], generation_config: Mapping[str, Any]
) -> list[int] | None:
    """Return the ids that generation_config.json should list, if other servers would miss one."""
    # Other servers read the tokenizer and that file, and config.json only if that file is absent.
    read = {"tokenizer", "generation_config" if generation_config else "config"}
    complete = all(read.intersection(token.sources) for token in tokens)
    return None if complete else [token.id for token in tokens]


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


def _eos_ids(config: Mapping[str, Any]) -> list[int]:
    return _as_list(config.get("eos_token_id"))


def _as_list(ids: object) -> list[int]:
    return [i for i in (ids if isinstance(ids, list) else [ids]) if isinstance(i, int)]
