"""Render a chat with the model's template, and report anything that the template would drop."""

import bisect
import json
import re
import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from endturn.core.conversation import MODALITIES, Chat, MediaPart
from endturn.core.errors import RequestError, did_you_mean, first_line, shorten
from endturn.core.objections import Objections
from endturn.engines.media import NO_MEDIA, MediaSupport
from endturn.generation.prepare.drops import ShapeGuard, find_lost_text
from endturn.generation.prepare.found_tools import with_found_tools
from endturn.generation.prepare.quotes import QuoteEscaper
from endturn.generation.prepare.roles import RoleProbe, path_to_blame
from endturn.generation.prepare.template_variables import template_variables
from endturn.model.chat.adapt.apply import Adapted, TemplateMessage, adapt
from endturn.model.chat.adapt.probe import find_rules, shows_media
from endturn.model.chat.adapt.rules import ChatRule
from endturn.model.chat.adapt.tools import CallWriter, as_json_lines
from endturn.model.chat.adapt.turns import media_as_text
from endturn.model.chat.prefix import OldReasoning, takes_user_in_loop
from endturn.model.chat.python_template import PythonTemplate
from endturn.model.chat.reasoning_controls import ReasoningControls
from endturn.model.chat.samples import ANSWER, QUESTION, assistant, user
from endturn.model.chat.template import ChatTemplate
from endturn.model.formats.markers import ID, INDEX, NAME
from endturn.model.formats.output import OutputFormat
from endturn.model.formats.tool_format import Json, ToolFormat
from endturn.model.tokenizer.codec import Codec

_OTHER_TEMPLATE = "Start the server with a --chat-template that shows it, such as chatml-tools."


class ChatRenderer:
    """Turns a chat into prompt text: adapts it, escapes it, renders it and checks the result."""

    def __init__(
        self,
        codec: Codec,
        template: ChatTemplate | None,
        format: OutputFormat,
        default_variables: Mapping[str, Any],
        media: MediaSupport = NO_MEDIA,
    ) -> None:
        self.codec = codec
        self.template = template
        self.format = format
        self._defaults = default_variables
        self._write_calls = _call_writer(format)
        # A Python renderer places media itself, or says why it cannot.
        self._placeholder = None if isinstance(template, PythonTemplate) else media.placeholder
        self._interleaves = media.interleaves
        if template:
            needs = find_rules(template, default_variables)
            self._roles = RoleProbe(codec, template, needs, default_variables)
            self._guard = ShapeGuard(template, needs, default_variables)
            self._quotes = QuoteEscaper(codec, template, needs, default_variables, format.reasoning)
            self._controls = ReasoningControls(template, default_variables)
            self._old_reasoning = OldReasoning(template, needs, default_variables)
            self._takes_user_in_loop = takes_user_in_loop(template, needs, default_variables)
            self._shows_media = cache(partial(shows_media, template, needs, default_variables))

    def settle_tools(self, chat: Chat, objections: Objections, *, can_bar: bool) -> Chat:
        """Settle which tools the model sees, and which of them it may call.

        `can_bar` says that the model can be kept from calling a tool that it sees. Barred tools
        then stay in the prompt, whose start would otherwise change.
        """
        if not (chat.tools or chat.barred_tools) and chat.tool_choice == "auto":
            return chat
        chat = check_tool_choice(chat, objections)
        if chat.tool_choice == "none":
            barred, listed = [*chat.tools, *chat.barred_tools], chat.listed_tools or chat.tools
            chat = replace(chat, tools=(), barred_tools=barred, listed_tools=listed)
        if self.format.tools is None:
            if chat.tools:
                lost = ["tools", "tool_choice"] if chat.tool_choice == "required" else []
                objections.reject_unless_warn("tools", self.format.tools_refusal, lost=lost)
            chat = replace(chat, tools=(), barred_tools=(), listed_tools=None)
            return replace(chat, tool_choice="none", named_tool=None)
        return replace(chat, listed_tools=None) if chat.barred_tools and not can_bar else chat

    def render(self, chat: Chat, objections: Objections) -> str:
        template = self.template
        if template is None:
            raise RequestError(
                "messages",
                "this model has no chat template. Use /v1/completions, "
                "or start the server with --chat-template.",
                code="no_chat_template",
            )
        chat = with_found_tools(chat, user_speaks=self._takes_user_in_loop)
        chat = self._roles.screen(chat, objections)
        asked = self._asked(chat, objections)
        # A mark stands in for the placeholders until the caller's text has been escaped.
        unplaced, mark = self._unplaced(chat), ""
        if unplaced:
            mark = str(10**23 + secrets.randbelow(10**23))
            chat = self._with_marks(chat, mark)
        adapted = self._adapt(self._quotes.escape(chat), asked, objections)
        messages = self.codec.escape_messages(adapted.messages)
        tools = self.codec.escape_control_tokens(adapted.tools)
        options: dict[str, Any] = {
            "add_generation_prompt": chat.add_generation_prompt,
            "continue_final_message": chat.continue_final_message,
            "variables": {**self._defaults, **self.codec.escape_control_tokens(asked)},
        }
        try:
            prompt = template.render(messages, tools=tools, **options)
        except Exception as error:
            said = first_line(error)
            escaped = adapted._replace(messages=messages, tools=tools)
            path = _find_refused(partial(template.render, **options), chat, escaped, said)
            param = path_to_blame(chat, path) if path else "messages"
            reason = f"the chat template refused {'it' if path else 'them'}: {said}"
            raise RequestError(param, reason, code="template_error") from None
        render_again = partial(template.probe, tools=tools, **options)
        lost = find_lost_text(prompt, messages, render_again, self._quotes.markers)
        if lost is not None:
            _object_to_drop(adapted.paths[lost], objections)
        return self._with_placeholders(prompt, mark, unplaced) if unplaced else prompt

    def variables(self, chat: Chat) -> Mapping[str, Any]:
        """Return the variables that `render` gives the template."""
        return {**self._defaults, **self._asked(chat, Objections.silent())}

    def traced_variables(self, chat: Chat) -> list[tuple[str, Any, bool]]:
        """Return each template variable with its value, and whether the request set it."""
        asked = self._asked(chat, Objections.silent())
        return [(name, value, name in asked) for name, value in self.variables(chat).items()]

    def adaptations(self, chat: Chat) -> list[tuple[ChatRule, str]]:
        """Return the rules that `render` applies to the chat, each with the path of a message."""
        silent = Objections.silent()
        chat = with_found_tools(chat, user_speaks=self._takes_user_in_loop)
        chat = self._roles.screen(chat, silent)
        used = []
        if self._unplaced(chat):
            paths = (m.path for m in chat.messages if not isinstance(m.content, str))
            used = [(ChatRule.IMAGES_AS_TEXT, path) for path in paths]
            chat = self._with_marks(chat, "mark")
        used += self._adapt(chat, self._asked(chat, silent), silent).used
        return list(dict.fromkeys(used))

    def _unplaced(self, chat: Chat) -> list[MediaPart]:
        """Return the chat's media if the template cannot place them all, and otherwise none."""
        if self._placeholder is None or not (parts := chat.media):
            return []
        has_tools = bool(chat.tools) or any(m.tool_calls for m in chat.messages)
        return [] if all(self._shows_media(part.modality, has_tools) for part in parts) else parts

    def _with_marks(self, chat: Chat, mark: str) -> Chat:
        """Write the media as marks. Those that the model's processor inserts itself get none."""
        assert self._placeholder
        modalities = {part.modality for part in chat.media}
        marks = {each: mark + each if self._placeholder(each, 1) else "" for each in modalities}
        messages = media_as_text(chat.messages, marks, in_place=self._interleaves)
        return replace(chat, messages=messages)

    def _with_placeholders(self, prompt: str, mark: str, parts: Sequence[MediaPart]) -> str:
        """Replace each mark with the model's placeholder. Each modality is numbered by itself."""
        assert self._placeholder
        pieces: list[Any] = re.split(f"{mark}({'|'.join(MODALITIES)})", prompt)
        placed: Counter[str] = Counter()
        placeholders = []
        for modality in pieces[1::2]:
            placed[modality] += 1
            placeholders.append(self._placeholder(modality, placed[modality]))
        if placed != Counter(p.modality for p in parts if self._placeholder(p.modality, 1)):
            raise RequestError("messages", "the chat template did not place each media part once.")
        return self.codec.join_around(pieces[::2], placeholders) if placeholders else prompt

    def _asked(self, chat: Chat, objections: Objections) -> dict[str, Any]:
        assert self.template
        has_reasoning = self.format.reasoning is not None
        asked = template_variables(chat, self.template, self._controls, has_reasoning, objections)
        if not chat.keeps_reasoning:
            return asked
        keeping = self._old_reasoning.kept_by(has_tools=bool(chat.listed_tools or chat.tools))
        # Agents ask for this unprompted, so a caller's own chat_template_kwargs win.
        if keeping is None or any(asked.get(name, on) != on for name, on in keeping.items()):
            reason = "this model's chat template does not show the reasoning of earlier turns."
            objections.reject_if_strict(chat.keeps_reasoning, reason)
        return (keeping or {}) | asked

    def _adapt(self, chat: Chat, variables: Mapping[str, Any], objections: Objections) -> Adapted:
        needs, lost = self._guard.check(chat, variables)
        if ChatRule.CALLS_AS_TEXT in needs.rules and self._write_calls is None:
            # The model would imitate past calls that were written in a made-up format.
            called = (m for m in chat.messages if m.tool_calls or m.role == "tool")
            if message := next(called, None):
                reason = "this model's chat template cannot show a past tool call or result."
                objections.reject_unless_warn(message.path, f"{reason} {_OTHER_TEMPLATE}")
        if lost:
            _object_to_drop(path_to_blame(chat, lost), objections)
        return adapt(chat.messages, chat.tools, needs, self._write_calls or as_json_lines)


def _call_writer(format: OutputFormat) -> CallWriter | None:
    """Return a writer of calls in the model's format, for a template that renders no past calls."""
    if not isinstance(format.tools, ToolFormat) or format.tools.syntax.arguments != Json():
        return None
    syntax = format.tools.syntax

    def write(calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        texts = []
        for index, (name, arguments) in enumerate(calls):
            head, tail = (
                part.replace(ID, str(index)).replace(INDEX, str(index)).replace(NAME, name)
                for part in (syntax.head, syntax.tail)
            )
            texts.append(head + json.dumps(arguments, ensure_ascii=False) + tail)
        return syntax.open + (syntax.separator or "").join(texts) + syntax.close

    return write


def _object_to_drop(path: str, objections: Objections) -> None:
    objections.reject_unless_warn(
        path, f"this model's chat template would drop it. {_OTHER_TEMPLATE}"
    )


def _find_refused(
    render: Callable[..., str], chat: Chat, adapted: Adapted, said: str
) -> str | None:
    """Find by bisection the first message or tool that makes the template raise `said`."""

    def fails(messages: list[TemplateMessage], tools: list[dict[str, Any]]) -> bool:
        try:
            render(messages, tools=tools)
        except Exception as error:
            return first_line(error) == said
        return False

    def first(count: int, fails_with: Callable[[int], bool]) -> int:
        return bisect.bisect_left(range(1, count), True, key=fails_with)

    plain, messages, tools = [user(QUESTION), assistant(ANSWER)], adapted.messages, adapted.tools
    if not fails(plain, tools):
        return adapted.paths[first(len(messages), lambda n: fails(messages[:n], tools))]
    if not fails(plain, []):
        return chat.tools[first(len(tools), lambda n: fails(plain, tools[:n]))].path
    return None


def check_tool_choice(chat: Chat, objections: Objections) -> Chat:
    """Check that tool names are unique and that `tool_choice` can be satisfied."""
    names = Counter(tool.name for tool in chat.tools)
    for name, count in (names + Counter(tool.name for tool in chat.barred_tools)).items():
        if count > 1:
            raise RequestError("tools", f"two tools are named '{shorten(name)}'.")
    if chat.tool_choice == "required" and not names:
        objections.reject_unless_warn("tool_choice", "it requires a call, but there are no tools.")
        return replace(chat, tool_choice="auto", named_tool=None)
    if chat.named_tool is not None and chat.named_tool not in names:
        hint = did_you_mean(chat.named_tool, names)
        raise RequestError("tool_choice", f"no tool is named '{shorten(chat.named_tool)}'.{hint}")
    return chat
