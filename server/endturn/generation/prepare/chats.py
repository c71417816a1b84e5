"""A chat as the text that this model's template makes of it, with nothing dropped unsaid."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import from_json

from endturn.conversation import Chat, Message, PastCall
from endturn.errors import RequestError, did_you_mean, first_line, shorten
from endturn.generation.prepare.template_variables import template_variables
from endturn.model.chat.template import ChatTemplate
from endturn.model.formats import OutputFormat
from endturn.model.tokenizer.codec import Codec
from endturn.objections import Objections


@dataclass(frozen=True, slots=True)
class ChatRenderer:
    codec: Codec
    template: ChatTemplate | None
    format: OutputFormat
    default_variables: Mapping[str, Any]

    def settle_tools(self, chat: Chat, objections: Objections) -> Chat:
        """The chat with just the tools that the model is to be shown."""
        chat = check_tool_choice(chat, objections)
        if chat.tool_choice == "none":  # A model that sees no tools calls none.
            return replace(chat, tools=())
        if chat.tools and self.format.tools is None:
            lost = ["tools", "tool_choice"] if chat.tool_choice == "required" else []
            objections.unsupported("tools", self.format.tools_refusal, lost=lost)
            return replace(chat, tools=(), tool_choice="none", named_tool=None)
        return chat

    def render(self, chat: Chat, objections: Objections) -> str:
        template = self.template
        if template is None:
            raise RequestError(
                "messages",
                "this model has no chat template. Use /v1/completions, "
                "or start the server with --chat-template.",
                code="no_chat_template",
            )
        self._check_nothing_is_dropped(chat, template, objections)
        asked = template_variables(chat, template, self.format.reasoning is not None, objections)
        tool_names = {call.id: call.name for m in chat.messages for call in m.tool_calls}
        messages = [self._adapt(message, template, tool_names) for message in chat.messages]
        try:
            return template.render(
                self.codec.escape_messages(messages),
                tools=self.codec.escape_control_tokens([tool.as_dict() for tool in chat.tools]),
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                variables={**self.default_variables, **self.codec.escape_control_tokens(asked)},
            )
        except Exception as error:
            raise RequestError(
                "messages",
                f"the chat template refused them: {first_line(error)}",
                code="template_error",
            ) from None

    def variables(self, chat: Chat) -> Mapping[str, Any]:
        """What `render` gave the template."""
        assert self.template
        asked = template_variables(chat, self.template, True, Objections("warn"))
        return {**self.default_variables, **asked}

    def _check_nothing_is_dropped(
        self, chat: Chat, template: ChatTemplate, objections: Objections
    ) -> None:
        roles = {message.role for message in chat.messages}
        advice = "Start the server with a --chat-template that shows them, such as chatml-tools."
        if template.drops_system and not roles.isdisjoint(("system", "developer")):
            reason = f"this model's chat template would drop system messages. {advice}"
            objections.unsupported("messages", reason)
        has_calls = "tool" in roles or any(message.tool_calls for message in chat.messages)
        if has_calls and not self.format.shows_calls:
            reason = f"this model's chat template would drop past tool calls. {advice}"
            objections.unsupported("messages", reason)

    def _adapt(
        self, message: Message, template: ChatTemplate, tool_names: Mapping[str, str]
    ) -> dict[str, Any]:
        written: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.role == "developer" and not template.knows_developer_role:
            written["role"] = "system"
        if not isinstance(message.content, str):  # Images reach the engine by another way.
            written["content"] = [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                for part in message.content
            ]
        if name := message.name or (
            message.role == "tool" and tool_names.get(message.tool_call_id)
        ):
            written["name"] = name
        if message.tool_call_id:
            written["tool_call_id"] = message.tool_call_id
        if message.reasoning:
            names = ("reasoning", "reasoning_content", "thinking")
            written |= dict.fromkeys(names, message.reasoning)
        if message.tool_calls:
            written["tool_calls"] = [self._adapt_call(call) for call in message.tool_calls]
            if self.format.null_content and not message.content:
                written["content"] = None
        return written

    def _adapt_call(self, call: PastCall) -> dict[str, Any]:
        if self.format.arguments_as_text:
            return call.as_dict(call.arguments_text)
        if not isinstance(call.arguments, str):
            return call.as_dict(call.arguments)
        try:
            return call.as_dict(from_json(call.arguments or "{}"))
        except ValueError as error:
            name = shorten(call.name)
            reason = f"the arguments of a past call to '{name}' are not valid JSON: {error}."
            raise RequestError("messages", reason) from None


def check_tool_choice(chat: Chat, objections: Objections) -> Chat:
    names = Counter(tool.name for tool in chat.tools)
    for name, count in names.items():
        if count > 1:
            raise RequestError("tools", f"two tools are named '{shorten(name)}'.")
    if chat.tool_choice == "required" and not names:
        objections.unsupported("tool_choice", "it demands a call, and there are no tools.")
        return replace(chat, tool_choice="auto", named_tool=None)
    if chat.named_tool is not None and chat.named_tool not in names:
        hint = did_you_mean(chat.named_tool, names)
        raise RequestError("tool_choice", f"no tool is named '{shorten(chat.named_tool)}'.{hint}")
    return chat
