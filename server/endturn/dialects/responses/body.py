"""The Responses request."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, field_validator

from endturn.core.conversation import Chat, Message
from endturn.core.errors import RequestError
from endturn.core.objections import Objections, unsupported_error
from endturn.core.params import Items
from endturn.core.reply import Reply
from endturn.core.request import Request
from endturn.dialects.base import MakeWriter, SingleChoiceBody
from endturn.dialects.openai_common import OPENAI_HINTS, PaddingOptions
from endturn.dialects.responses.items import (
    CompactionTrigger,
    Item,
    MessageItem,
    Reasoning,
    TextFormat,
    TextOptions,
    hint_of,
)
from endturn.dialects.responses.stored import new_id
from endturn.dialects.responses.tools import AnyTool, FunctionTool, OtherKind, ResponsesToolChoice
from endturn.dialects.responses.transcript import Transcript
from endturn.dialects.responses.truncation import Truncation
from endturn.dialects.responses.writer import ResponsesWriter
from endturn.dialects.unknown_fields import DialectModel, UnsupportedField, ignorable
from endturn.dialects.validation import required

_LOGPROBS = "message.output_text.logprobs"
_UNFINISHED = ("in_progress", "incomplete")


class ConversationReference(DialectModel):
    id: str = Field(min_length=1)


class ResponsesBody(SingleChoiceBody):
    """A request to OpenAI's Responses API."""

    ID_PREFIX = "resp_"
    HINTS = OPENAI_HINTS | {"client_metadata"}
    RENAMED: ClassVar[Mapping[str, str]] = {"max_output_tokens": "max_tokens"}
    CLIENT_NAMES: ClassVar[Mapping[str, str]] = {
        "messages": "input",
        "reasoning_effort": "reasoning.effort",
        "response_format": "text.format",
    }
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        "access_programs": ignorable("they belong to OpenAI's accounts."),
        "background_options": UnsupportedField("a background response here has no options."),
        "context_management": ignorable("endturn compacts only at /v1/responses/compact."),
        "image": ignorable("past images are never compressed."),
        "max_tool_calls": ignorable("it limits built-in tools, and endturn runs none."),
        "moderation": UnsupportedField("endturn runs no moderation model."),
        "personality": ignorable("it belongs to OpenAI's models. Use instructions."),
        "storage_routing": ignorable("the server has one store."),
    }

    input: str | Items[Item] | None = None
    instructions: str | None = None
    tools: Items[AnyTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: Items[str] = Field(default_factory=list)
    truncation: Literal["auto", "disabled"] = "disabled"
    stream_options: PaddingOptions = PaddingOptions()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    store: bool = True
    previous_response_id: Any = None
    conversation: str | ConversationReference | None = None
    background: bool = False
    prompt: Any = None

    _earlier: Sequence[Item] | None = PrivateAttr(None)
    """The stored items that come before the input, once they have been fetched."""

    @field_validator("previous_response_id")
    @classmethod
    def _is_id(cls, value: Any) -> Any:
        if value and not isinstance(value, str):
            raise ValueError("must be a string")
        return value

    @property
    def own_items(self) -> list[Item]:
        given = self.input or []
        return [MessageItem(role="user", content=given)] if isinstance(given, str) else given

    @property
    def all_items(self) -> list[Item]:
        return [*(self._earlier or ()), *self.own_items]

    @property
    def conversation_id(self) -> str | None:
        given = self.conversation
        return given.id if isinstance(given, ConversationReference) else given or None

    @property
    def history_field(self) -> str | None:
        """The field that names stored items to put before the input, if one does."""
        if self.conversation and self.previous_response_id:
            raise RequestError("conversation", "cannot be combined with previous_response_id.")
        if self.conversation:
            return "conversation"
        return "previous_response_id" if self.previous_response_id else None

    @property
    def context_edits(self) -> Truncation | None:
        return Truncation(self.max_tokens, self.min_tokens) if self.truncation == "auto" else None

    @property
    def compacts(self) -> bool:
        """Whether the request asks for a summary of the conversation."""
        return self._ends_with_trigger

    def with_stored(self, earlier: Sequence[Item] | None, items: list[Item]) -> Self:
        """Return the request with its earlier items, and with `items` as its input."""
        body = self.model_copy(update={"input": items})
        body._earlier = earlier
        return body

    def to_chat(self, objections: Objections) -> Chat:
        return self._chat(self._read(objections))

    def to_request(self, objections: Objections) -> Request:
        return self.translate(objections)[0]

    def translate(self, objections: Objections) -> tuple[Request, MakeWriter]:
        # Clients add these by themselves, and they ask only for extras beside the answer.
        if self.reasoning.summary:
            objections.ignore("reasoning.summary")
        if set(self.include) - {_LOGPROBS}:
            objections.ignore("include")
        caching = objections.hints.get("prompt_cache_options")
        if isinstance(caching, dict) and caching.get("prewarm"):  # An answer is generated anyway.
            objections.ignore("prompt_cache_options")
        params = self.params_for_one_choice(objections)
        if _LOGPROBS in self.include or self.top_logprobs:
            params = params.model_copy(update={"logprobs": True})
        transcript = self._read(objections)
        chat, format = self._chat(transcript), None if self.compacts else transcript.format
        schema = format.to_format(objections) if format else None
        make_writer = partial(self.writer, transcript=transcript)
        return Request([chat], params, self.stream, schema), make_writer

    def writer(
        self, model: str, reply: Reply, reply_id: str, transcript: Transcript | None = None
    ) -> ResponsesWriter:
        """Make the reply's writer. `transcript` has the tools and settings that items changed."""
        params, choice = reply.params, self.tool_choice
        effort = transcript.effort if transcript else self.reasoning.effort
        format = (transcript.format if transcript else self.text.format) or TextFormat()
        verbosity, user = hint_of(self.text, "verbosity", str), hint_of(self, "user", str)
        context = self.reasoning.model_dump(include={"context"}, exclude_unset=True)
        settings = {
            # A stored response is found by its id, so the caller may not choose that id.
            "id": reply_id if reply_id and not self.store else new_id("response"),
            "model": model,
            "instructions": self.instructions,
            "max_output_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": [_echo(tool) for tool in self.tools if not isinstance(tool, OtherKind)],
            "tool_choice": choice if isinstance(choice, str) else _echo(choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "previous_response_id": self.previous_response_id or None,
            "store": self.store,
            "metadata": hint_of(self, "metadata", dict) or {},
            "background": self.background,
            "conversation": self.conversation_id and {"id": self.conversation_id},
            "frequency_penalty": params.frequency_penalty,
            "presence_penalty": params.presence_penalty,
            "top_logprobs": params.top_logprobs,
            "max_tool_calls": hint_of(self, "max_tool_calls", int),
            "prompt_cache_key": hint_of(self, "prompt_cache_key", str),
            "safety_identifier": hint_of(self, "safety_identifier", str),
            # Whatever was asked for, no summary is written, and there is one tier.
            "reasoning": {"effort": effort or None, "summary": None, **context},
            "service_tier": "default",
            "text": {"format": format.echo(), **({"verbosity": verbosity} if verbosity else {})},
            "truncation": self.truncation,
            **({"user": user} if user else {}),
        }
        addresses = transcript.toolbox.addresses if transcript else {}
        return ResponsesWriter(settings, reply.usage, addresses, compacts=self.compacts)

    @property
    def _ends_with_trigger(self) -> bool:
        return isinstance(self.input, list) and CompactionTrigger in map(type, self.input[-1:])

    def _continues(self, last: Message) -> bool:
        """Whether the input ends with an unfinished answer, which the model then goes on with."""
        item = self.input[-1] if isinstance(self.input, list) and self.input else None
        is_unfinished = isinstance(item, MessageItem) and item.status in _UNFINISHED
        is_text = bool(last.content) and not last.tool_calls
        return is_unfinished and last.role == "assistant" and is_text

    def _chat(self, transcript: Transcript) -> Chat:
        tools = transcript.toolbox.fields(self.tool_choice)
        if self.compacts:
            tools["tool_choice"] = "none"
        if self.reasoning.context == "current_turn":
            transcript.clear_old_reasoning()
        continues = self._continues(transcript.messages[-1])
        return Chat(
            transcript.messages,
            **tools,
            keeps_reasoning="reasoning.context" if self.reasoning.context == "all_turns" else "",
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=transcript.effort or None,
            template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=not continues,
            continue_final_message=continues,
        )

    def _read(self, objections: Objections) -> Transcript:
        if self.prompt:
            reason = "endturn keeps no prompts. Send the text as instructions."
            raise unsupported_error("prompt", reason)
        if self.background and not self.store:
            raise RequestError("background", "its result must be stored. Remove store: false.")
        if not (history := self.history_field):
            required(self.input, "input")
        elif self._earlier is None:
            raise unsupported_error(history, "there is no store.")

        transcript = Transcript(objections)
        transcript.effort, transcript.format = self.reasoning.effort, self.text.format
        transcript.toolbox.add(self.tools, "tools")
        if self.instructions:
            transcript.messages.append(Message("system", self.instructions, "instructions"))
        for item in self._earlier or ():
            transcript.add(item, history or "input")
        for i, item in enumerate(self.own_items):
            transcript.add(item, f"input[{i}]")
        if not transcript.messages:
            raise RequestError("input", "it holds no message.")
        if self.compacts and not self._ends_with_trigger:
            transcript.add(CompactionTrigger(type="compaction_trigger"), "input")
        return transcript


def _echo(given: AnyTool | ResponsesToolChoice) -> dict[str, Any]:
    """Return a tool or a tool choice as the response repeats it."""
    written = given.model_dump(exclude=set(given.model_extra or ()), exclude_none=True)
    if given.type == "allowed_tools":
        return {"mode": "auto", **written}
    return {"parameters": None, **written} if isinstance(given, FunctionTool) else written
