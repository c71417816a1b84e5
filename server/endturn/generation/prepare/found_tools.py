"""Define the tools that a search found in its result, so that the list of tools stays as it was."""

import json
from dataclasses import replace

from endturn.core.conversation import Chat, Message
from endturn.model.chat.adapt.turns import join

# A small model takes a bare definition for the search's answer, and makes up the tool's result.
_REMINDER = "Continue. Call {} if it helps."


def with_found_tools(chat: Chat, *, user_speaks: bool) -> Chat:
    """Return the chat with the tools that its prompt lists, and each other one defined in place.

    A reminder follows the results. Models heed it best in a user message, which `user_speaks`
    allows. Otherwise it ends the last result.
    """
    if not chat.listed_tools:  # Without a list, a template would not say how to write a call.
        return chat
    listed = {tool.name for tool in chat.listed_tools}
    messages: list[Message] = []
    names: list[str] = []
    for message, following in zip(chat.messages, [*chat.messages[1:], None], strict=True):
        messages.append(message)
        if found := [tool for tool in message.found_tools if tool.name not in listed]:
            lines = (json.dumps(tool.as_dict(), ensure_ascii=False) for tool in found)
            messages[-1] = _extended(message, *lines)
            names += (tool.name for tool in found)
        if names and not (following and following.role == "tool"):
            reminder, names = _REMINDER.format(" or ".join(names)), []
            if user_speaks:
                messages.append(Message("user", reminder, message.path))
            else:
                messages[-1] = _extended(messages[-1], reminder)
    return replace(chat, messages=messages, tools=chat.listed_tools)


def _extended(message: Message, *lines: str) -> Message:
    return message._replace(content=join(message.content, *lines, separator="\n"))
