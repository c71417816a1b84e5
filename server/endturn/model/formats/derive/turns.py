"""Render sample turns, and cut out the part that the model itself would write."""

import re
from collections.abc import Collection
from difflib import SequenceMatcher
from typing import Any

from endturn.model.chat.adapt.apply import TemplateMessage
from endturn.model.chat.samples import (
    FOLLOW_UP,
    PREFIX,
    QUESTION,
    RESULT,
    TOOLS,
    SampleCalls,
    render,
    user,
)
from endturn.model.chat.template import ChatTemplate
from endturn.model.formats.markers import Lexer


class TurnRenderer:
    def __init__(
        self, template: ChatTemplate, added_tokens: Collection[str], end_tokens: Collection[str]
    ) -> None:
        self.template = template
        self.added_tokens = added_tokens
        self.lexer = Lexer(added_tokens)
        self._end = re.compile("|".join(re.escape(t) for t in end_tokens if t.strip()) or "(?!)")
        # Some templates append a message of their own to every chat, or to those with tools. It is
        # not part of a turn.
        self._closings: dict[bool, str] = {}
        for has_tools, text in ((False, self.render()), (True, self.render(tools=TOOLS))):
            following = "".join(self._end.split(text, maxsplit=1)[1:]).strip()
            if self.has_end(following) and self.until_end(following).strip():
                self._closings[has_tools] = following

    def render(self, *messages: TemplateMessage, **options: Any) -> str:
        """Return the text that follows a question, or "" if the template refuses."""
        text = render(self.template, [user(QUESTION), *messages], **options) or ""
        closing = self._closings.get("tools" in options, "")
        return text.rpartition(QUESTION)[2].replace(closing, "") if QUESTION in text else ""

    def prompt(self, **options: Any) -> str:
        return self.render(add_generation_prompt=True, **options)

    def answer(self, turn: TemplateMessage, **options: Any) -> str:
        """Render an assistant turn, adding a user message if the renderer needs one after it."""
        alone = self.render(turn, **options)
        return alone or self.render(turn, user(FOLLOW_UP), **options).partition(FOLLOW_UP)[0]

    def calls(self, shape: SampleCalls, turn: TemplateMessage, **options: Any) -> str:
        if PREFIX in (alone := self.render(turn, tools=TOOLS, **options)):
            return alone
        return self.render(turn, *shape.results(), tools=TOOLS, **options).partition(RESULT)[0]

    def has_end(self, text: str) -> bool:
        return bool(self._end.search(text))

    def until_end(self, text: str) -> str:
        return self._end.split(text, maxsplit=1)[0]

    def after_prompt(self, text: str, prompt: str) -> str:
        """Remove a turn's header, which is the text that it shares with the generation prompt."""
        lexer = self.lexer
        atoms = lexer.atoms(text.partition(PREFIX)[0])
        places = [i for i, atom in enumerate(atoms) if atom.strip()]
        ours, theirs = [atoms[i] for i in places], [a for a in lexer.atoms(prompt) if a.strip()]
        same = 0
        while same < min(len(ours), len(theirs)) and ours[same] == theirs[same]:
            same += 1
        is_whole = same == len(theirs)
        # Either may have text that the other lacks, such as instructions before the reply.
        matcher = SequenceMatcher(None, ours[same:], theirs[same:], autojunk=False)
        for at, their_at, size in matcher.get_matching_blocks():
            is_ending = size and their_at + size == len(theirs) - same
            if is_ending and (size > 1 or lexer.is_marker(theirs[-1])) and at + their_at > 1:
                same, is_whole = same + at + size, True
        end = places[same - 1] + 1 if same else 0
        splits_tag = 0 < end < len(atoms) and atoms[end].isidentifier()
        if splits_tag and not is_whole and lexer.is_marker(atoms[end - 1]):
            end -= 1
        rest = text[len("".join(atoms[:end])) :]
        return rest.removeprefix(prompt[len(prompt.rstrip()) :])
