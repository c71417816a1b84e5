"""The Messages request."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from endturn.core.conversation import Chat
from endturn.core.errors import RequestError, shorten
from endturn.core.objections import Objections
from endturn.core.params import GenerationParams, Items
from endturn.core.reply import Reply
from endturn.core.request import JsonFormat, Request
from endturn.dialects.base import SingleChoiceBody
from endturn.dialects.messages.blocks import Block
from endturn.dialects.messages.context_edits import ContextManagement
from endturn.dialects.messages.tools import MessagesTool, ToolSet
from endturn.dialects.messages.turns import History, MessagesTurn
from endturn.dialects.messages.writer import MessagesWriter
from endturn.dialects.unknown_fields import DialectModel, UnsupportedField, ignorable
from endturn.dialects.validation import required

_TOOL_CHOICES: Mapping[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}
_NO_BILLING = "endturn does no billing."


class MessagesToolChoice(DialectModel):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(DialectModel):
    HINTS = frozenset({"block_binding"})

    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "adaptive"
    display: str = "summarized"
    budget_tokens: int | None = None


class MessagesOutputFormat(DialectModel):
    type: Literal["json_schema"] = "json_schema"
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(DialectModel):
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        "task_budget": ignorable("the model is not told the budget. Use max_tokens.")
    }

    effort: str | None = None
    format: MessagesOutputFormat | None = None


class Resumption(DialectModel):
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        "token": UnsupportedField(
            "turns are not saved. Send the start as a final assistant message."
        )
    }

    type: Literal["enabled", "disabled"] = "disabled"


class MessagesBody(SingleChoiceBody):
    ID_PREFIX = "msg_"
    HINTS = frozenset(
        {
            *("cache_control", "metadata", "service_tier", "speed"),
            *("betas", "user_profile_id", "workspace_id"),  # The SDK sends these as headers.
        }
    )
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        "billing_policy": ignorable(_NO_BILLING),
        "compaction": UnsupportedField("endturn writes no summaries. Ask the model for one."),
        "container": UnsupportedField("endturn runs no code, and has no skills."),
        "diagnostics": ignorable("see 'usage' for how much of the prompt was cached."),
        "fallback_credit_token": ignorable(_NO_BILLING),
        "fallbacks": ignorable("there is no other model to fall back on."),
        "inference_geo": ignorable("the model runs where this server does."),
        "mcp_servers": ignorable("endturn calls no MCP server."),
        "server_timeout_minutes": ignorable("max_tokens limits a request, and time does not."),
    }
    RENAMED: ClassVar[Mapping[str, str]] = {"stop_sequences": "stop"}
    CLIENT_NAMES: ClassVar[Mapping[str, str]] = {
        "enable_thinking": "thinking",
        "reasoning_effort": "output_config.effort",
        "response_format": "output_config.format",
    }
    NO_PLACE_FOR = (*SingleChoiceBody.NO_PLACE_FOR, "logprobs", "top_logprobs")

    messages: Items[MessagesTurn] = Field(min_length=1)
    system: str | Items[Block] = ""
    tools: Items[MessagesTool] = Field(default_factory=list)
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    context_management: ContextManagement | None = None
    resumption: Resumption | None = None
    thread: Any = None

    @property
    def context_edits(self) -> ContextManagement | None:
        return self.context_management

    def to_request(self, objections: Objections) -> Request:
        chat, format = self.to_chat(objections), self.output_config.format
        params = self._with_budget(self.params_for_one_choice(objections), objections)
        return Request(
            [chat], params, self.stream, JsonFormat(format.definition) if format else None
        )

    def writer(self, model: str, reply: Reply, reply_id: str) -> MessagesWriter:
        return MessagesWriter(model, reply, reply_id)

    def to_chat(self, objections: Objections) -> Chat:
        if self.thread is not None:  # This error code makes the SDK resend the whole conversation.
            reason = "threads are not stored. Send the whole conversation as messages."
            raise RequestError("thread", reason, code="thread_unsupported_request")
        if self.resumption and self.resumption.type == "enabled":
            objections.reject_if_strict("resumption", "turns are not saved for later.")
        tools = ToolSet(self.tools, objections)
        history = History(tools, objections)
        history.read(self.system, self.messages)
        if not history.messages:
            raise RequestError("messages", "no message has any content for the model to read.")
        prefilled = history.messages[-1].role == self.messages[-1].role == "assistant"
        choice = self._choice(tools, objections)
        return Chat(
            history.messages,
            tools=tools.shown,
            listed_tools=tools.listed,
            tool_choice=_TOOL_CHOICES[choice.type],
            named_tool=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            reasoning_effort=history.effort or self.output_config.effort or None,
            enable_thinking=self._enable_thinking(objections),
            template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
        )

    def _with_budget(self, params: GenerationParams, objections: Objections) -> GenerationParams:
        """Apply `thinking.budget_tokens` as `thinking_token_budget`."""
        if (budget := self.thinking.budget_tokens) is None:
            return params
        ours, theirs = "thinking_token_budget", "thinking.budget_tokens"
        limit = None if budget < 0 else budget
        if ours in params.model_fields_set and params.thinking_token_budget != limit:
            raise RequestError(theirs, f"disagrees with '{ours}'. Send one of them.")
        objections.client_names[ours] = theirs
        objections.optional.add(ours)  # Anthropic requires it, so a refusal would block reasoning.
        return params.model_copy(update={ours: limit})

    def _choice(self, tools: ToolSet, objections: Objections) -> MessagesToolChoice:
        choice = self.tool_choice
        if choice.type == "tool":
            name = required(choice.name, "tool_choice.name")
            if not tools.show(name) and name in tools.left_out:
                reason = f"it forces '{shorten(name)}', and only your own tools can be called."
                objections.reject_unless_warn("tool_choice", reason)
                return choice.model_copy(update={"type": "auto"})
        elif choice.name:
            objections.reject_unless_warn("tool_choice.name", "it needs the type 'tool'.")
        return choice

    def _enable_thinking(self, objections: Objections) -> bool | None:
        thinking = self.thinking
        if thinking.display != "summarized":  # Clients could not send hidden reasoning back.
            objections.ignore("thinking.display")
        if thinking.type == "between_tools":
            objections.reject_if_strict("thinking.type", "reasoning is on for all turns or none.")
            return None
        if thinking.type != "adaptive":
            return thinking.type == "enabled"
        # "adaptive" allows reasoning but does not demand it, so chat_template_kwargs wins.
        is_set = not self.chat_template_kwargs.keys().isdisjoint(("enable_thinking", "thinking"))
        if is_set or "thinking" not in self.model_fields_set:
            return None
        objections.optional.add("enable_thinking")
        return True
