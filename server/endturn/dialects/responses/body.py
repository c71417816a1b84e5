"""The Responses request."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from endturn.conversation import Chat, Message, Tool
from endturn.dialects.base import SingleChoiceBody
from endturn.dialects.fields.lacking import Lacking, harmless
from endturn.dialects.fields.model import DialectModel
from endturn.dialects.openai_common import OPENAI_HINTS, PaddingOptions
from endturn.dialects.responses.items import Item, needs_state, to_messages
from endturn.dialects.responses.writer import ResponsesWriter
from endturn.dialects.tools import TypedTool, functions_among
from endturn.dialects.validation import required
from endturn.errors import RequestError
from endturn.objections import Objections
from endturn.params import Items
from endturn.reply import Reply
from endturn.request import JsonFormat, Request

_LOGPROBS = "message.output_text.logprobs"


class ResponsesTool(TypedTool):
    name: str | None = None
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def to_tool(self, path: str) -> Tool:
        name = required(self.name or None, f"{path}.name")
        return Tool(name, self.description, self.parameters, self.strict, path)


class NamedFunction(DialectModel):
    type: Literal["function"] = "function"
    name: str


class TextFormat(DialectModel):
    HINTS = frozenset({"name", "description"})

    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = False


class TextOptions(DialectModel):
    HINTS = frozenset({"verbosity"})

    format: TextFormat = TextFormat()


class Reasoning(DialectModel):
    effort: str | None = None
    summary: str | None = None


class ResponsesBody(SingleChoiceBody):
    ID_PREFIX = "resp_"
    HINTS = OPENAI_HINTS
    RENAMED: ClassVar[Mapping[str, str]] = {"max_output_tokens": "max_tokens"}
    SPELLING: ClassVar[Mapping[str, str]] = {
        "messages": "input",
        "reasoning_effort": "reasoning.effort",
        "response_format": "text.format",
    }
    UNSUPPORTED: ClassVar[Mapping[str, Lacking]] = {
        "background": Lacking("endturn stores nothing, so it cannot answer later."),
        "context_management": harmless("endturn does not compact conversations."),
        "max_tool_calls": harmless("it limits built-in tools, and endturn runs none."),
        "moderation": Lacking("endturn runs no moderation model."),
        "store": harmless("endturn stores nothing."),
    }

    input: str | Items[Item] | None = None
    instructions: str | None = None
    tools: Items[ResponsesTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedFunction = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: Items[str] = Field(default_factory=list)
    truncation: Literal["auto", "disabled"] = "disabled"
    stream_options: PaddingOptions = PaddingOptions()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None

    def to_request(self, objections: Objections) -> Request:
        for name in ("previous_response_id", "conversation", "prompt"):
            if getattr(self, name):
                raise needs_state(name)
        if self.truncation == "auto":
            objections.unsupported("truncation", "use truncate_prompt_tokens.")
        # Clients add these by themselves, and they ask only for extras beside the answer.
        if self.reasoning.summary:
            objections.ignore("reasoning.summary")
        if set(self.include) - {_LOGPROBS}:
            objections.ignore("include")
        params = self.params_for_one_choice(objections)
        if _LOGPROBS in self.include or self.top_logprobs:
            params = params.model_copy(update={"logprobs": True})
        return Request([self._chat(objections)], params, self.stream, self._format(objections))

    def writer(self, model: str, reply: Reply, reply_id: str) -> ResponsesWriter:
        params = reply.params
        tools = [
            t.model_dump(exclude=set(t.model_extra or ()))
            for t in self.tools
            if not t.allows_unknown_keys
        ]
        settings = {
            "model": model,
            "instructions": self.instructions,
            "max_output_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": tools,
            "parallel_tool_calls": self.parallel_tool_calls,
            **self.model_dump(include={"tool_choice"}),
        }
        return ResponsesWriter(settings, reply.usage, reply_id)

    def _chat(self, objections: Objections) -> Chat:
        given = required(self.input, "input")
        items = [Item(role="user", content=given)] if isinstance(given, str) else given
        system = [Message("system", text, "instructions")] if (text := self.instructions) else []
        if not (messages := system + to_messages(items, objections)):
            raise RequestError("input", "it holds no message.")
        choice = self.tool_choice
        return Chat(
            messages,
            tools=[tool.to_tool(path) for path, tool in functions_among(self.tools, objections)],
            tool_choice=choice if isinstance(choice, str) else "required",
            named_tool=None if isinstance(choice, str) else choice.name,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort or None,
            template_kwargs=self.chat_template_kwargs,
        )

    def _format(self, objections: Objections) -> JsonFormat | None:
        format = self.text.format
        if format.type == "json_schema":
            return JsonFormat(required(format.definition, "text.format.schema"), format.strict)
        if format.definition:
            objections.unsupported("text.format.schema", "it needs the type 'json_schema'.")
        return JsonFormat({"type": "object"}) if format.type == "json_object" else None
