"""`context_management`: clears old reasoning and tool results before the model sees them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from endturn.core.conversation import Chat, Message
from endturn.core.errors import RequestError, shorten
from endturn.core.objections import Objections
from endturn.core.params import Items
from endturn.core.request import Edited, TokenCounter
from endturn.dialects.unknown_fields import DialectModel
from endturn.dialects.validation import required

_THINKING, _TOOL_USES = "clear_thinking_20251015", "clear_tool_uses_20250919"
_CLEARED = "[This result was cleared to save room.]"
# Each edit renders the conversation again, and Anthropic defines only three kinds.
_MAX_EDITS = 8


class Amount(DialectModel):
    type: Literal["input_tokens", "tool_uses", "thinking_turns", "all"]
    value: int | None = Field(None, ge=0)

    def value_in(self, path: str, *units: str) -> int:
        """Return the value, or refuse the request if its type is not one of `units`."""
        if self.type not in units:
            raise RequestError(f"{path}.type", f"must be {' or '.join(map(repr, units))}.")
        return required(self.value, f"{path}.value")


class Edit(DialectModel):
    """One rule for clearing old content. The defaults are Anthropic's."""

    type: str = Field(examples=[_THINKING, _TOOL_USES])
    keep: Amount | Literal["all"] | None = None
    trigger: Amount = Amount(type="input_tokens", value=100_000)
    clear_at_least: Amount | None = None
    clear_tool_inputs: bool | Items[str] = False
    exclude_tools: Items[str] = Field(default_factory=list)

    @property
    def allows_unknown_keys(self) -> bool:
        return self.type not in (_THINKING, _TOOL_USES)  # Another type is skipped as a whole.

    async def apply(
        self, chat: Chat, path: str, count: TokenCounter
    ) -> tuple[Chat, dict[str, Any]]:
        """Return the edited chat, and Anthropic's report, which is empty if nothing changed."""
        keep, least = self.keep if isinstance(self.keep, Amount) else None, 0
        if self.type == _THINKING:
            kept = keep.value_in(f"{path}.keep", "thinking_turns") if keep else 1
            messages, cleared = _clear_thinking(chat.messages, kept)
        else:
            kept = keep.value_in(f"{path}.keep", "tool_uses") if keep else 3
            trigger = self.trigger.value_in(f"{path}.trigger", "input_tokens", "tool_uses")
            if self.clear_at_least:
                least = self.clear_at_least.value_in(f"{path}.clear_at_least", "input_tokens")
            messages, cleared = self._clear_tool_uses(chat.messages, kept)
            if cleared and await self._size(chat, count) <= trigger:
                cleared = 0
        if not cleared:
            return chat, {}
        edited = replace(chat, messages=messages)
        saved = max(await count(chat) - await count(edited), 0)
        if saved < least:
            return chat, {}
        unit = "cleared_thinking_turns" if self.type == _THINKING else "cleared_tool_uses"
        return edited, {"type": self.type, unit: cleared, "cleared_input_tokens": saved}

    async def _size(self, chat: Chat, count: TokenCounter) -> int:
        if self.trigger.type == "tool_uses":
            return sum(len(message.tool_calls) for message in chat.messages)
        return await count(chat)

    def _clear_tool_uses(self, given: Sequence[Message], keep: int) -> tuple[list[Message], int]:
        messages, excluded, inputs = list(given), set(self.exclude_tools), self.clear_tool_inputs
        loses_input = set(inputs) if isinstance(inputs, list) else set()
        uses: list[tuple[int, int, int]] = []  # Indexes of the message, its call and the result.
        latest: dict[str, tuple[int, int]] = {}  # Some servers reuse call ids in each turn.
        for i, message in enumerate(messages):
            for j, call in enumerate(message.tool_calls):
                latest[call.id] = (i, j)
            if message.role == "tool" and message.tool_call_id in latest:
                uses.append((*latest[message.tool_call_id], i))
        calls = {i: list(messages[i].tool_calls) for i in {use[0] for use in uses}}
        old = [
            u for u in uses[: max(len(uses) - keep, 0)] if calls[u[0]][u[1]].name not in excluded
        ]
        for i, j, result in old:
            messages[result] = messages[result]._replace(content=_CLEARED)
            if inputs is True or calls[i][j].name in loses_input:
                calls[i][j] = calls[i][j]._replace(arguments={})
        for i in {use[0] for use in old}:
            messages[i] = messages[i]._replace(tool_calls=tuple(calls[i]))
        return messages, len(old)


class ContextManagement(DialectModel):
    edits: Items[Edit] = Field(default_factory=list, max_length=_MAX_EDITS)

    async def apply(
        self,
        chat: Chat,
        count: TokenCounter | None,
        context_length: int | None,
        objections: Objections,
    ) -> Edited:
        usable = {}
        for i, edit in enumerate(self.edits):
            path = f"context_management.edits[{i}]"
            if edit.allows_unknown_keys:
                reason = f"only {_THINKING} and {_TOOL_USES} apply, not '{shorten(edit.type)}'."
                objections.reject_if_strict(path, reason)
            elif getattr(edit.keep, "type", edit.keep) == "all":
                field = path if len(self.edits) > 1 else "context_management"
                if edit.type == _THINKING:
                    chat = replace(chat, keeps_reasoning=field)
                    objections.optional.add(field)  # Claude Code always sends it.
            elif count is None:
                objections.reject_if_strict(path, "this engine has no tokenizer to count tokens.")
            else:
                usable[path] = edit
        reports = []
        if count:
            counts = _CachedCounter(count)
            for path, edit in usable.items():
                chat, report = await edit.apply(chat, path, counts)
                reports += [report] if report else []
        return Edited(chat, reports)


def _clear_thinking(given: Sequence[Message], keep: int) -> tuple[list[Message], int]:
    """Clear the reasoning of all but the last `keep` turns. A turn includes its tool calls."""
    messages = list(given)
    turns: list[list[int]] = [[]]  # A new turn starts when the user speaks after an answer.
    for i, message in enumerate(messages):
        if message.role == "user" and messages[i - 1].role != "tool":
            turns.append([])
        elif message.reasoning or message.signed_thoughts:
            turns[-1].append(i)
    turns = [turn for turn in turns if turn]
    old = turns[: max(len(turns) - keep, 0)]
    for i in (i for turn in old for i in turn):
        messages[i] = messages[i]._replace(reasoning="", signed_thoughts=())
    return messages, len(old)


class _CachedCounter:
    """Counts the tokens of each version of the chat at most once."""

    def __init__(self, count: TokenCounter) -> None:
        self._count = count
        self._known: list[tuple[Chat, int]] = []

    async def __call__(self, chat: Chat) -> int:
        for known, tokens in self._known:
            if known is chat:
                return tokens
        self._known.append((chat, tokens := await self._count(chat)))
        return tokens
