"""Compile and render a Jinja chat template, as transformers does but with less work."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jinja2.meta
import jinja2.nodes
from transformers.utils import chat_template_utils

from endturn.core.errors import SetupError
from endturn.model.chat.adapt.apply import TemplateMessage
from endturn.model.chat.jinja import CLOCK, compile_template
from endturn.model.chat.samples import ANSWER, QUESTION, assistant, call_shapes, user

# The renderer supplies these variables, so chat_template_kwargs cannot set them.
_RESERVED = {
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "conversations",
    "chat_template",
    "return_assistant_tokens_mask",
}
_ROLES = frozenset({"system", "developer", "user", "assistant", "tool"})


class EncodedText(str):
    """A prompt's text with its token ids, which tokenizing the text might not reproduce."""

    ids: list[int]

    def __new__(cls, text: str, ids: list[int]) -> Self:
        self = super().__new__(cls, text)
        self.ids = ids
        return self


class ChatTemplate:
    """A Jinja chat template, which finds out whether each role's content is a string or parts.

    `tool_source` is the second template that some checkpoints have for tool use. `apply` is the
    `apply_chat_template` of a tokenizer that overrides it.
    """

    reads_clock = False

    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        *,
        tool_source: str | None = None,
        content_format: str = "auto",
        apply: Callable[..., str] | None = None,
    ) -> None:
        self.source = source
        self.tool_source = tool_source or source
        self._special_tokens = special_tokens
        used = _variables(source) | _variables(self.tool_source)
        self.variables = used - _RESERVED - set(special_tokens)
        self._apply = apply
        self.reads_clock = CLOCK in source + self.tool_source
        # The two templates may read content in different forms, so each is probed separately.
        self._for_tools: ChatTemplate | None = None
        if self.tool_source != source and content_format == "auto":
            self._for_tools = ChatTemplate(self.tool_source, special_tokens, apply=apply)
        # Multimodal templates want content as a list of parts, and some templates loop over `tools`
        # even when there are none. Use the first combination that shows a question. As in vLLM, a
        # tool result stays a string when the operator asks for parts.
        none: frozenset[str] = frozenset()
        forms = {"auto": (none, _ROLES), "string": (none,), "openai": (_ROLES - {"tool"},)}
        self.roles_with_parts = none
        self._no_tools: list[Any] | None = None
        for self.roles_with_parts, self._no_tools in itertools.product(
            forms[content_format], (None, [])
        ):
            if self._shows(QUESTION, [user(QUESTION)]):
                break
        else:
            if content_format != "auto":
                raise SetupError(
                    f"--chat-template-content-format {content_format}: the chat template does "
                    "not show a message that is given in that form. Leave the flag out."
                )
            self.roles_with_parts, self._no_tools = none, None
        if content_format == "auto":
            self._probe_other_roles()

    def _probe_other_roles(self) -> None:
        """Find the content form of the other roles, which may differ from the user's."""
        question, system = user(QUESTION), {"role": "system", "content": ANSWER}
        calls = call_shapes(counts=(1,))
        for roles, chats in (
            ({"system", "developer"}, [[system, question]]),
            ({"assistant"}, [[question, assistant(ANSWER), question]]),
            ({"tool"}, [[question, call.turn(), *call.results(ANSWER)] for call in calls]),
        ):
            for _ in range(2):  # If neither form works, the second toggle restores the first.
                if any(self._shows(ANSWER, chat) for chat in chats):
                    break
                self.roles_with_parts ^= roles

    def _shows(self, sample: str, messages: Sequence[TemplateMessage]) -> bool:
        text = self.probe(messages) or ""
        is_printed_list = f"'text': '{sample}'" in text
        return sample in text and not is_printed_list

    def names_role(self, role: str) -> bool:
        """Whether the source names this role. A model has seen only the roles that are named."""
        return any(f"{mark}{role}{mark}" in self.source + self.tool_source for mark in "'\"")

    def constants(self) -> set[str]:
        """Return the strings in the template's code, among which are those that it looks for."""
        trees = map(_parse, {self.source, self.tool_source})
        values = (node.value for tree in trees for node in tree.find_all(jinja2.nodes.Const))
        return {value for value in values if isinstance(value, str)}

    def render(
        self,
        messages: Sequence[TemplateMessage],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the prompt text. A template is a program, so this can raise anything."""
        if self._for_tools and (tools or self._would_drop_calls(messages)):
            return self._for_tools.render(
                messages,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=variables,
            )
        if roles := self.roles_with_parts:
            # Any other role takes the form of the user's.
            messages = [
                _with_parts(m) if (m["role"] if m["role"] in _ROLES else "user") in roles else m
                for m in messages
            ]
        arguments = {
            **(variables or {}),
            "tools": tools or self._no_tools,
            "chat_template": self.tool_source if tools else self.source,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        if self._apply:
            return self._apply(list(messages), tokenize=False, **arguments)
        # In this case transformers would only add a copy of the messages.
        if not continue_final_message:
            compiled = compile_template(arguments.pop("chat_template"))
            del arguments["continue_final_message"]
            context = {"documents": None, **self._special_tokens, **arguments}
            return compiled.render(context, messages=list(messages))
        rendered, _ = chat_template_utils.render_jinja_template(
            [messages], **self._special_tokens, **arguments
        )
        return str(rendered[0])

    def _would_drop_calls(self, messages: Sequence[TemplateMessage]) -> bool:
        return "tool_calls" not in self.source and any("tool_calls" in m for m in messages)

    def probe(self, messages: Sequence[TemplateMessage], **options: Any) -> str | None:
        """Render a sample, or return None if the template refuses it."""
        try:
            return self.render(messages, **options)
        except Exception:
            return None


def _with_parts(message: TemplateMessage) -> TemplateMessage:
    if isinstance(content := message.get("content"), str):
        return {**message, "content": [{"type": "text", "text": content}]}
    return message


def _parse(source: str) -> jinja2.nodes.Template:
    return compile_template(source).environment.parse(source)


def _variables(source: str) -> set[str]:
    return jinja2.meta.find_undeclared_variables(_parse(source))
