"""The Messages request."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from endturn.conversation import Chat, Message, Tool
from endturn.dialects.base import SingleChoiceBody
from endturn.dialects.fields.model import DialectModel
from endturn.dialects.messages.blocks import Block, Turn, content_of
from endturn.dialects.messages.writer import MessagesWriter
from endturn.dialects.validation import required
from endturn.errors import RequestError, shorten
from endturn.objections import Objections
from endturn.params import Items
from endturn.reply import Reply
from endturn.request import JsonFormat, Request

_TOOL_CHOICES: Mapping[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}


class MessagesTool(DialectModel):
    HINTS = frozenset({"cache_control", "eager_input_streaming"})

    type: str = "custom"
    name: str = Field(min_length=1)
    description: str = ""
    input_schema: dict[str, Any] | None = None
    strict: bool = False

    @property
    def allows_unknown_keys(self) -> bool:
        return self.type != "custom"  # It is refused whole.


class ToolChoice(DialectModel):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(DialectModel):
    HINTS = frozenset({"display"})

    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    budget_tokens: int | None = None


class OutputFormat(DialectModel):
    type: Literal["json_schema"] = "json_schema"
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(DialectModel):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(SingleChoiceBody):
    ID_PREFIX = "msg_"
    HINTS = frozenset({"cache_control", "metadata", "service_tier", "speed", "user_profile_id"})
    RENAMED: ClassVar[Mapping[str, str]] = {"stop_sequences": "stop"}
    SPELLING: ClassVar[Mapping[str, str]] = {
        "enable_thinking": "thinking",
        "reasoning_effort": "output_config.effort",
        "response_format": "output_config.format",
    }
    NO_PLACE_FOR = (*SingleChoiceBody.NO_PLACE_FOR, "logprobs", "top_logprobs")

    messages: Items[Turn] = Field(min_length=1)
    system: str | Items[Block] = ""
    tools: Items[MessagesTool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    thread: Any = None

    def to_request(self, objections: Objections) -> Request:
        chat, format = self.to_chat(objections), self.output_config.format
        params = self.params_for_one_choice(objections)
        return Request(
            [chat], params, self.stream, JsonFormat(format.definition) if format else None
        )

    def writer(self, model: str, reply: Reply, reply_id: str) -> MessagesWriter:
        return MessagesWriter(model, reply.usage, reply_id)

    def to_chat(self, objections: Objections) -> Chat:
        if self.thread is not None:  # At this code, the SDK resends the whole conversation.
            reason = "endturn stores nothing. Send the whole conversation as messages."
            raise RequestError("thread", reason, code="thread_unsupported_request")
        if self.thinking.budget_tokens:  # Anthropic requires it, so a refusal would bar thinking.
            objections.ignore("thinking.budget_tokens")
        system = content_of(self.system, "system", objections)
        messages = [Message("system", system, "system")] if system else []
        for i, turn in enumerate(self.messages):
            messages += turn.to_messages(f"messages[{i}]", objections)
        prefilled = messages[-1].role == "assistant"
        choice = self.tool_choice
        if choice.name and choice.type != "tool":
            objections.unsupported("tool_choice.name", "it needs the type 'tool'.")
        return Chat(
            messages,
            tools=self._tools(objections),
            tool_choice=_TOOL_CHOICES[choice.type],
            named_tool=required(choice.name, "tool_choice.name") if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            reasoning_effort=self.output_config.effort or None,
            enable_thinking={"enabled": True, "disabled": False}.get(self.thinking.type),
            template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
        )

    def _tools(self, objections: Objections) -> list[Tool]:
        tools = []
        for i, tool in enumerate(self.tools):
            if tool.type == "custom":
                schema = required(tool.input_schema, f"tools[{i}].input_schema")
                tools.append(Tool(tool.name, tool.description, schema, tool.strict, f"tools[{i}]"))
            else:
                reason = f"only your own tools can be used, not '{shorten(tool.type)}'."
                objections.unsupported(f"tools[{i}].type", reason)
        return tools
