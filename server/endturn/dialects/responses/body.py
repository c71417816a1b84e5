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
    ItemReference,
    MessageItem,
    Reasoning,
    TextOptions,
)
from endturn.dialects.responses.stored import new_id
from endturn.dialects.responses.toolbox import Address
from endturn.dialects.responses.tools import AnyTool, FunctionTool, OtherKind, ResponsesToolChoice
from endturn.dialects.responses.transcript import Transcript
from endturn.dialects.responses.writer import ResponsesWriter
from endturn.dialects.unknown_fields import UnsupportedField, ignorable
from endturn.dialects.validation import required

_LOGPROBS = "message.output_text.logprobs"
_NO_BACKGROUND = "a response is made only while its request is open. Use stream."
_KEPT_ELSEWHERE = {
    "conversation": "endturn keeps responses, not conversations. Use previous_response_id.",
    "prompt": "endturn keeps no prompts. Send the text as instructions.",
}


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
        "background": UnsupportedField(_NO_BACKGROUND),
        "background_options": UnsupportedField(_NO_BACKGROUND),
        "context_management": ignorable("endturn compacts only at a compaction_trigger item."),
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
    conversation: Any = None
    prompt: Any = None

    _earlier: Sequence[Item] | None = PrivateAttr(None)
    """The items of the previous response's conversation, once they have been fetched."""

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
    def references(self) -> dict[int, str]:
        """The ids of the stored items that the input names, by their places in it."""
        given = self.input if isinstance(self.input, list) else ()
        return {i: item.id for i, item in enumerate(given) if type(item) is ItemReference}

    def with_stored(self, earlier: Sequence[Item], referred: Mapping[int, Item]) -> Self:
        """Return the request with its earlier conversation and its referenced items filled in."""
        items = [referred.get(i, item) for i, item in enumerate(self.own_items)]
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
        chat, format = self._chat(transcript), None if self._compacts else transcript.format
        schema = format.to_format(objections) if format else None
        make_writer = partial(self.writer, addresses=transcript.toolbox.addresses)
        return Request([chat], params, self.stream, schema), make_writer

    def writer(
        self, model: str, reply: Reply, reply_id: str, addresses: Mapping[str, Address] = {}
    ) -> ResponsesWriter:
        """Make the reply's writer. A tool that is not in `addresses` is a plain function."""
        params, choice = reply.params, self.tool_choice
        labels = (self.model_extra or {}).get("metadata")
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
            "metadata": labels if isinstance(labels, dict) else {},
        }
        return ResponsesWriter(settings, reply.usage, addresses, compacts=self._compacts)

    @property
    def _compacts(self) -> bool:
        """Whether the request asks for a summary of the conversation."""
        return isinstance(self.input, list) and CompactionTrigger in map(type, self.input[-1:])

    def _chat(self, transcript: Transcript) -> Chat:
        tools = transcript.toolbox.fields(self.tool_choice)
        if self._compacts:
            tools["tool_choice"] = "none"
        if self.reasoning.context == "current_turn":
            transcript.clear_old_reasoning()
        return Chat(
            transcript.messages,
            **tools,
            keeps_reasoning="reasoning.context" if self.reasoning.context == "all_turns" else "",
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=transcript.effort or None,
            template_kwargs=self.chat_template_kwargs,
        )

    def _read(self, objections: Objections) -> Transcript:
        for name, reason in _KEPT_ELSEWHERE.items():
            if getattr(self, name):
                raise unsupported_error(name, reason)
        if not self.previous_response_id:
            required(self.input, "input")
        elif self._earlier is None:
            raise unsupported_error("previous_response_id", "there is no store.")
        if self.truncation == "auto":
            objections.reject_unless_warn("truncation", "use truncate_prompt_tokens.")

        transcript = Transcript(objections)
        transcript.effort, transcript.format = self.reasoning.effort, self.text.format
        transcript.toolbox.add(self.tools, "tools")
        if self.instructions:
            transcript.messages.append(Message("system", self.instructions, "instructions"))
        for item in self._earlier or ():
            transcript.add(item, "previous_response_id")
        for i, item in enumerate(self.own_items):
            transcript.add(item, f"input[{i}]")
        if not transcript.messages:
            raise RequestError("input", "it holds no message.")
        return transcript


def _echo(given: AnyTool | ResponsesToolChoice) -> dict[str, Any]:
    """Return a tool or a tool choice as the response repeats it."""
    written = given.model_dump(exclude=set(given.model_extra or ()), exclude_none=True)
    return {"parameters": None, **written} if isinstance(given, FunctionTool) else written
