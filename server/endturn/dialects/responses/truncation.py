"""`truncation: "auto"`: drops a chat's oldest messages until it leaves room for an answer.

The engine computes again everything after the first token that changes. So a chat is cut only at
steps that are measured from its start, which stay where they are as it grows. Later turns then
make the same cut, until they no longer fit and the cut moves on by a whole step.
"""

import asyncio
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from endturn.core.conversation import Chat, Message
from endturn.core.errors import RequestError
from endturn.core.objections import Objections
from endturn.core.request import Edited, TokenCounter

_INSTRUCTIONS = ("system", "developer")
_MAX_DEFAULT_ANSWER = 8192
# A token is about four bytes, so a step is about half of the room for messages.
_STEP_BYTES_PER_TOKEN = 2
# No text has this many bytes for each token, so a chat that would need it is not even counted.
_MOST_BYTES_PER_TOKEN = 64
_MARKUP_BYTES, _MEDIA_BYTES = 16, 1024
_TOO_LARGE = ("limit_exceeded", "context_length_exceeded")


@dataclass(frozen=True, slots=True)
class Truncation:
    """Drops old messages. Instructions stay, and a call goes or stays with its result."""

    max_tokens: int | None
    min_tokens: int = 0

    async def apply(
        self,
        chat: Chat,
        count: TokenCounter | None,
        context_length: int | None,
        objections: Objections,
    ) -> Edited:
        if count is None or context_length is None:
            objections.reject_if_strict("truncation", "this engine has no tokenizer to count with.")
            return Edited(chat, [])
        limit = context_length - self._answer_room(context_length)
        cuts = await asyncio.to_thread(_Cuts, chat, count, limit)
        if len(cuts.places) == 1 or await cuts.tokens(0) <= limit:
            return Edited(chat, [])
        kept = cuts.apply(await cuts.choose())
        return Edited(kept, [{"dropped_messages": len(chat.messages) - len(kept.messages)}])

    def _answer_room(self, context_length: int) -> int:
        wanted = self.max_tokens or min(context_length // 4, _MAX_DEFAULT_ANSWER)
        # A large max_tokens is only a ceiling.
        return max(min(wanted, context_length // 2), self.min_tokens, 1)


class _Cuts:
    """The places at which a chat can be cut. A place is the index of the first message to stay."""

    def __init__(self, chat: Chat, count: TokenCounter, limit: int) -> None:
        self._chat, self._count, self._limit = chat, count, limit
        self._offsets = list(itertools.accumulate(map(_size, chat.messages), initial=0))
        self._counted: dict[int, float] = {}
        self.places = _places(chat.messages)

    async def choose(self) -> int:
        """Return the first step at which the rest fits, or the last place if nothing does."""
        messages = self._chat.messages
        opening = itertools.takewhile(lambda message: message.role in _INSTRUCTIONS, messages)
        bare = replace(self._chat, messages=[*opening, Message("user", "?")])
        bare = replace(bare, add_generation_prompt=True, continue_final_message=False)
        room = self._limit - await self._count(bare)
        step = max(room * _STEP_BYTES_PER_TOKEN, 1)
        while True:
            places = self._every(step)
            place = await self._first_that_fits(places)
            # Dense text or one long message can make a step take nearly all, so it is halved.
            unused = self._limit - await self.tokens(place)
            if unused <= room * 3 // 4 or len(places) == len(self.places):
                return place
            step = max(step // 2, 1)

    def apply(self, place: int) -> Chat:
        """Return the chat from `place` on, with the instructions and the question at hand."""
        chat, dropped = self._chat, self._chat.messages[:place]
        question = None
        if chat.messages[place].role != "user":
            question = next((m for m in reversed(dropped) if m.role == "user"), None)
        kept = [m for m in dropped if m.role in _INSTRUCTIONS or m is question]
        # A tool that a search found was defined in its result, so it now joins the list.
        listed = chat.listed_tools
        if listed and (found := [tool for message in dropped for tool in message.found_tools]):
            listed = list({tool.name: tool for tool in (*listed, *found)}.values())
        return replace(chat, messages=[*kept, *chat.messages[place:]], listed_tools=listed)

    async def tokens(self, place: int) -> float:
        """Count the prompt's tokens after this cut, or return infinity if they are far too many."""
        if place not in self._counted:
            self._counted[place] = math.inf
            if self._offsets[-1] - self._offsets[place] <= self._limit * _MOST_BYTES_PER_TOKEN:
                try:
                    self._counted[place] = await self._count(self.apply(place))
                except RequestError as error:
                    if error.code not in _TOO_LARGE:
                        raise
        return self._counted[place]

    def _every(self, step: int) -> list[int]:
        """Return the first place in each stretch of `step` bytes, and the very last place."""
        stretches = itertools.groupby(self.places, lambda place: self._offsets[place] // step)
        return list(dict.fromkeys([*(next(each) for _, each in stretches), self.places[-1]]))

    async def _first_that_fits(self, places: Sequence[int]) -> int:
        low, high = 0, len(places) - 1
        while low < high:
            middle = (low + high) // 2
            if await self.tokens(places[middle]) <= self._limit:
                high = middle
            else:
                low = middle + 1
        return places[low]


def _places(messages: Sequence[Message]) -> list[int]:
    """Return 0, and each index at which a cut would part no result from its call."""
    places, callers = [0], {}
    for i, message in enumerate(messages):
        callers.update({call.id: i for call in message.tool_calls})
        if message.role == "tool":
            while places[-1] > callers.get(message.tool_call_id, i):
                places.pop()
        elif i and message.role not in _INSTRUCTIONS:
            places.append(i)
    return places


def _size(message: Message) -> int:
    """Estimate a message's bytes. Reasoning is left out, since a later turn may clear it."""
    parts = [*message.parts, *(call.arguments_text for call in message.tool_calls)]
    sizes = (len(part.encode()) if isinstance(part, str) else _MEDIA_BYTES for part in parts)
    return _MARKUP_BYTES + sum(sizes)
