"""The chat request."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from endturn.core.conversation import Chat, Tool
from endturn.core.errors import RequestError
from endturn.core.objections import Objections
from endturn.core.params import NOT_WITH, Items
from endturn.core.reply import Reply
from endturn.core.request import Request
from endturn.dialects.chat.messages import CACHE_HINTS, ChatMessage
from endturn.dialects.chat.tools import Mode, ToolChoice, TypedTool, functions_among, select
from endturn.dialects.chat.writer import ChatWriter
from endturn.dialects.openai_common import OpenAIBody
from endturn.dialects.unknown_fields import DialectModel, UnsupportedField, ignorable
from endturn.dialects.validation import required


class Function(DialectModel):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ChatTool(TypedTool):
    HINTS = CACHE_HINTS

    function: Function | None = None

    def to_tool(self, path: str) -> Tool:
        spec = required(self.function, f"{path}.function")
        return Tool(spec.name, spec.description, spec.parameters, spec.strict, path)


class Conversation(DialectModel):
    """The fields that decide a chat's prompt."""

    messages: Items[ChatMessage] = Field(min_length=1)
    tools: Items[ChatTool] = Field(default_factory=list)
    tool_choice: Mode | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    documents: Items[dict[str, str]] = Field(default_factory=list)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def to_chat(self, objections: Objections) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError(
                "continue_final_message", "cannot be combined with add_generation_prompt."
            )
        tools = [tool.to_tool(path) for path, tool in functions_among(self.tools, objections)]
        documents = {"documents": self.documents} if self.documents else {}
        return Chat(
            messages=[
                message.to_message(f"messages[{i}]", objections)
                for i, message in enumerate(self.messages)
            ],
            **select(tools, self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort or None,
            enable_thinking=self.enable_thinking,
            template_kwargs=self.chat_template_kwargs | documents,
            add_generation_prompt=self.add_generation_prompt is not False
            and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
        )


class ChatBody(OpenAIBody, Conversation):
    ID_PREFIX = "chatcmpl-"
    NO_PLACE_FOR = NOT_WITH["chat"]
    HINTS = OpenAIBody.HINTS | {"prediction"}
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        **OpenAIBody.UNSUPPORTED,
        "audio": UnsupportedField("endturn generates text only."),
        "function_call": UnsupportedField("it is now tool_choice."),
        "functions": UnsupportedField("it is now tools."),
        "moderation": UnsupportedField("endturn runs no moderation model."),
        "prompt": UnsupportedField("it belongs to /v1/completions."),
        "web_search_options": ignorable("endturn runs no tools itself."),
    }

    modalities: list[str] = Field(default_factory=list)

    def to_request(self, objections: Objections) -> Request:
        if set(self.modalities) - {"text"}:
            objections.reject_unless_warn("modalities", "endturn generates text only.")
        return self.request_for([self.to_chat(objections)], objections)

    def writer(self, model: str, reply: Reply, reply_id: str) -> ChatWriter:
        return ChatWriter(self, model, reply, reply_id)
