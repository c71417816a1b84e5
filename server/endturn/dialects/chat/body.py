"""The requests for one chat and for several, with `tools` and `tool_choice`.

Only function tools can be used.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from endturn.core.conversation import Chat, Tool
from endturn.core.errors import RequestError, did_you_mean, shorten
from endturn.core.objections import Objections
from endturn.core.params import Items
from endturn.core.reply import Reply
from endturn.core.request import Request
from endturn.dialects.chat.messages import CACHE_HINTS, ChatMessage
from endturn.dialects.chat.writer import ChatBatchWriter, ChatWriter
from endturn.dialects.openai_common import OpenAIBody
from endturn.dialects.unknown_fields import DialectModel, UnsupportedField, ignorable
from endturn.dialects.validation import required

ToolMode = Literal["auto", "none", "required"]


class Function(DialectModel):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ChatTool(DialectModel):
    HINTS = CACHE_HINTS

    type: str = "function"
    function: Function | None = None

    @property
    def allows_unknown_keys(self) -> bool:
        return self.type != "function"  # A tool of another type is refused as a whole.

    def to_tool(self, path: str, objections: Objections) -> Tool | None:
        if self.type != "function":
            reason = f"only function tools can be used, not '{shorten(self.type)}'."
            objections.reject_unless_warn(f"{path}.type", reason)
            return None
        spec = required(self.function, f"{path}.function")
        return Tool(spec.name, spec.description, spec.parameters, spec.strict, path)


class FunctionName(DialectModel):
    name: str


class ToolName(DialectModel):
    type: Literal["function"] = "function"
    function: FunctionName

    @property
    def allows_unknown_keys(self) -> bool:
        return True  # Clients may send the tool's whole definition.


class AllowedTools(DialectModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ToolName]


class ChatToolChoice(DialectModel):
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        "custom": UnsupportedField("custom tools work only on /v1/responses.")
    }

    type: Literal["function", "allowed_tools"] = "function"
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


class ChatSettings(DialectModel):
    """The fields besides its messages that determine a chat's prompt."""

    tools: Items[ChatTool] = Field(default_factory=list)
    tool_choice: ToolMode | ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    documents: Items[dict[str, str]] = Field(default_factory=list)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def chat_of(self, messages: list[ChatMessage], path: str, objections: Objections) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError(
                "continue_final_message", "cannot be combined with add_generation_prompt."
            )
        tools = [tool.to_tool(f"tools[{i}]", objections) for i, tool in enumerate(self.tools)]
        documents = {"documents": self.documents} if self.documents else {}
        return Chat(
            messages=[
                message.to_message(f"{path}[{i}]", objections) for i, message in enumerate(messages)
            ],
            **_tool_fields([tool for tool in tools if tool], self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort or None,
            enable_thinking=self.enable_thinking,
            template_kwargs=self.chat_template_kwargs | documents,
            add_generation_prompt=self.add_generation_prompt is not False
            and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
        )


class Conversation(ChatSettings):
    """The fields that determine a chat's prompt."""

    messages: Items[ChatMessage] = Field(min_length=1)

    def to_chat(self, objections: Objections) -> Chat:
        return self.chat_of(self.messages, "messages", objections)


class _ChatsBody(OpenAIBody):
    """What the requests for one chat and for several share."""

    ID_PREFIX = "chatcmpl-"
    HINTS = OpenAIBody.HINTS | {"prediction"}
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        **OpenAIBody.UNSUPPORTED,
        "audio": UnsupportedField("endturn generates text only."),
        "function_call": UnsupportedField("it is deprecated. Use tool_choice."),
        "functions": UnsupportedField("it is deprecated. Use tools."),
        "moderation": UnsupportedField("endturn runs no moderation model."),
        "prompt": UnsupportedField("it belongs to /v1/completions."),
        "web_search_options": ignorable("endturn runs no tools itself."),
    }

    modalities: list[str] = Field(default_factory=list)

    def _check_modalities(self, objections: Objections) -> None:
        if set(self.modalities) - {"text"}:
            objections.reject_unless_warn("modalities", "endturn generates text only.")


class ChatBody(_ChatsBody, Conversation):
    def to_request(self, objections: Objections) -> Request:
        self._check_modalities(objections)
        return self.request_for([self.to_chat(objections)], objections)

    def writer(self, model: str, reply: Reply, reply_id: str) -> ChatWriter:
        return ChatWriter(self, model, reply, reply_id)


class ChatBatchBody(_ChatsBody, ChatSettings):
    """Several conversations with the same settings, as on vLLM's `/v1/chat/completions/batch`."""

    messages: Items[Annotated[Items[ChatMessage], Field(min_length=1)]] = Field(min_length=1)

    def to_request(self, objections: Objections) -> Request:
        self._check_modalities(objections)
        if self.stream:
            objections.reject_unless_warn("stream", "several chats are answered in one reply.")
        chats = [
            self.chat_of(messages, f"messages[{i}]", objections)
            for i, messages in enumerate(self.messages)
        ]
        return self._unstreamed().request_for(chats, objections)

    def writer(self, model: str, reply: Reply, reply_id: str) -> ChatBatchWriter:
        return ChatBatchWriter(self._unstreamed(), model, reply, reply_id)

    def _unstreamed(self) -> "ChatBatchBody":
        return self.model_copy(update={"stream": False})


def _tool_fields(tools: list[Tool], choice: ToolMode | ChatToolChoice) -> dict[str, Any]:
    """Return the `Chat` fields that say which tools the model sees, may call and must call."""
    if isinstance(choice, str):
        return {"tools": tools, "tool_choice": choice}
    if choice.type == "function":
        name = required(choice.function, "tool_choice.function").name
        return {"tools": tools, "tool_choice": "required", "named_tool": name}
    allowed = required(choice.allowed_tools, "tool_choice.allowed_tools")
    names, offered = {each.function.name for each in allowed.tools}, {t.name for t in tools}
    for name in names - offered:
        reason = f"no tool is named '{shorten(name)}'.{did_you_mean(name, offered)}"
        raise RequestError("tool_choice.allowed_tools", reason)
    return {
        "tools": [tool for tool in tools if tool.name in names],
        "barred_tools": [tool for tool in tools if tool.name not in names],
        "listed_tools": tools,
        "tool_choice": allowed.mode,
    }
