"""Keep the markers that a past answer only quotes from being read as markup.

Many templates remove old reasoning by cutting an answer at a marker such as `</think>`. An answer
that mentions that marker would lose everything before it.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from endturn.core.conversation import Chat, Message, PastCall
from endturn.model.chat.adapt.apply import adapt
from endturn.model.chat.adapt.rules import TemplateRules
from endturn.model.chat.samples import CALL_IDS, FOLLOW_UP, QUESTION, RESULT, TOOL
from endturn.model.chat.template import ChatTemplate
from endturn.model.formats.markers import MARKER
from endturn.model.formats.output import ReasoningFormat
from endturn.model.tokenizer.codec import Codec

_START, _END = "qzStart", "qzEnd"
# A template that writes content as JSON rewrites quotes and backslashes, but they are no markers.
_CANDIDATE = re.compile(r'[^"\\\x00-\x1f]{3,40}')
# A model ends its reasoning with a line break or right after a sentence. Other places are inside a
# sentence: after a space, a quote, a bracket, a colon or a letter of a script without spaces.
_SENTENCE_BEFORE = re.compile(r"""(?:[^\S\n]|["'(\[*\u2018\u201c]|[^\W\x00-\x7f]|:\s*)\Z""")
_PUNCTUATION = tuple(",.;)")
_SENTENCE_AFTER = re.compile(r" [a-z]|[,;)]")
_LOOK_BACK = 8


class QuoteEscaper:
    """Escapes the markers in past replies, except those that enclose a reply's own reasoning."""

    def __init__(
        self,
        codec: Codec,
        template: ChatTemplate,
        needs: TemplateRules,
        variables: Mapping[str, Any],
        reasoning: ReasoningFormat | None,
    ) -> None:
        self._codec = codec
        markers = _find_cuts(template, needs, variables)
        # Reasoning that is a message of its own is never part of an answer's text.
        if reasoning and reasoning.close and not reasoning.reopen:
            markers |= {reasoning.open.strip(): False, reasoning.close.strip(): True}
        self._closers = {marker for marker, closes in markers.items() if closes}
        longest_first = sorted(filter(None, markers), key=len, reverse=True)
        self._has_markers = bool(longest_first)
        self.markers = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def escape(self, chat: Chat) -> Chat:
        if not self._has_markers:
            return chat
        # A message that the model continues is the start of its reply, and not a past one.
        past = len(chat.messages) - chat.continue_final_message
        messages = [
            self._escape_reply(m) if m.role == "assistant" and i < past and self._has_any(m) else m
            for i, m in enumerate(chat.messages)
        ]
        return replace(chat, messages=messages)

    def _has_any(self, message: Message) -> bool:
        texts = [part for part in message.parts if isinstance(part, str)]
        texts += [message.reasoning, *[call.arguments_text for call in message.tool_calls]]
        return any(map(self.markers.search, texts))

    def _escape_reply(self, message: Message) -> Message:
        content, reasoning, calls = message.content, message.reasoning, message.tool_calls
        may_close = not reasoning
        if isinstance(content, str):
            content = self._escape_text(content, may_close)
        else:
            content = [
                self._escape_text(p, may_close) if isinstance(p, str) else p for p in content
            ]
        return message._replace(
            content=content,
            reasoning=self._escape_text(reasoning, may_close=False),
            tool_calls=tuple(c._replace(arguments=self._escape_all(c.arguments)) for c in calls),
        )

    def _escape_text(self, text: str, may_close: bool) -> str:
        if not (first := self.markers.search(text)):
            return text
        pieces: list[str] = []
        at = 0
        for marker in self._around_reasoning(text, first, may_close):
            pieces += self._escape_all(text[at : marker.start()]), marker[0]
            at = marker.end()
        return "".join([*pieces, self._escape_all(text[at:])])

    def _escape_all(self, value: Any) -> Any:
        return self._codec.escape(value, self.markers)

    def _around_reasoning(
        self, text: str, first: re.Match[str], may_close: bool
    ) -> list[re.Match[str]]:
        """Return the markers of the reasoning with which the text starts, if it has any.

        `may_close` allows a closing marker alone, which a model writes if its prompt opened the
        reasoning. In doubt a marker is a quotation, since then no text is lost.
        """
        before, closes = text[: first.start()], first[0] in self._closers
        if before.strip():
            is_in_code = before.count("`") % 2 or before.count("~~~") % 2
            is_in_sentence = _SENTENCE_BEFORE.search(before[-_LOOK_BACK:]) or text.startswith(
                _PUNCTUATION, first.end()
            )
            return [first] if closes and may_close and not (is_in_code or is_in_sentence) else []
        for later in () if closes else self.markers.finditer(text, first.end()):
            is_in_span = text[later.start() - 1] == "`" and text.startswith("`", later.end())
            if later[0] in self._closers and not is_in_span:
                return [first, later]
        return [] if _SENTENCE_AFTER.match(text, first.end()) else [first]


def _find_cuts(
    template: ChatTemplate, needs: TemplateRules, variables: Mapping[str, Any]
) -> dict[str, bool]:
    """Find the texts at which the template cuts a past answer, or which it strips from one.

    Each is mapped to whether the text before it is dropped, which makes it the end of reasoning.
    """
    texts = {text.strip() for text in template.constants()}
    texts.update(MARKER.findall(template.source + template.tool_source))
    candidates = sorted(filter(_CANDIDATE.fullmatch, texts), key=lambda text: (len(text), text))
    call = PastCall(CALL_IDS[0], TOOL.name, {})
    result = Message("tool", RESULT, tool_call_id=call.id)
    later = [Message("assistant", "OK."), Message("user", FOLLOW_UP)]
    cuts: dict[str, bool] = {}

    def search(calls: tuple[PastCall, ...], following: list[Message]) -> None:
        def render(quoted: list[str]) -> tuple[str, str | None]:
            answer = " ".join([_START, *quoted, _END])
            turn = Message("assistant", answer, tool_calls=calls)
            chat = adapt([Message("user", QUESTION), turn, *following], [TOOL] * len(calls), needs)
            return answer, template.probe(chat.messages, tools=chat.tools, variables=variables)

        def survives(quoted: list[str]) -> bool:
            answer, prompt = render(quoted)
            return answer in (prompt or "")

        def sift(suspects: list[str], harmless: list[str]) -> list[str]:
            """Bisect the suspects. Harmless texts stay in the sample, as a cut may need a pair."""
            suspects = [text for text in suspects if not any(cut in text for cut in cuts)]
            if not suspects or survives(harmless + suspects):
                return harmless + suspects
            if half := len(suspects) // 2:
                return sift(suspects[half:], sift(suspects[:half], harmless))
            prompt = render(harmless + suspects)[1]
            cuts[suspects[0]] = prompt is not None and _START not in prompt
            return harmless

        if survives([]):
            sift(candidates, [])

    search((), later[1:])
    search((call,), [result, *later])
    search((call,), [result])
    return cuts
