"""A chat template, and what can be learnt about it by rendering samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import jinja2.meta
from transformers.utils import chat_template_utils

from endturn.errors import SetupError

Message = dict[str, Any]

# Sample texts that no template holds or rewrites.
QUESTION = "qzQuestion"
ANSWER = "qzAnswer"

# What the renderer supplies itself, and so a caller's chat_template_kwargs cannot.
_RESERVED = {
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "conversations",
    "chat_template",
    "return_assistant_tokens_mask",
}


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: Mapping[str, str], *, tool_source: str | None = None
    ) -> None:
        """`tool_source` is the second template that some checkpoints keep for tool use."""
        self.source = source
        self.tool_source = tool_source or source
        self._special_tokens = special_tokens
        used = _variables(source) | _variables(self.tool_source)
        self.variables = used - _RESERVED - set(special_tokens)
        # Multimodal templates want content as a list of parts, and some tool templates loop over
        # `tools` unasked. Settle on the first combination that shows a question.
        self._wants_parts = False
        self._no_tools: list[Any] | None = None
        for self._wants_parts, self._no_tools in (False, None), (False, []), (True, None):
            if QUESTION in (self.probe([user(QUESTION)]) or ""):
                break
        else:
            self._wants_parts = False
        with_system = self.probe([{"role": "system", "content": ANSWER}, user(QUESTION)])
        self.drops_system = with_system is not None and ANSWER not in with_system
        self.knows_developer_role = "'developer'" in source or '"developer"' in source

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt text. A template is a program, so this can raise anything."""
        if self._wants_parts:
            messages = [_with_parts(message) for message in messages]
        rendered, _ = chat_template_utils.render_jinja_template(
            [messages],
            tools=tools or self._no_tools,
            chat_template=self.tool_source if tools else self.source,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            **self._special_tokens,
            **(variables or {}),
        )
        return str(rendered[0])

    def probe(self, messages: Sequence[Message], **options: Any) -> str | None:
        """Render a sample, or give None where the template refuses that shape."""
        try:
            return self.render(messages, **options)
        except Exception:
            return None


def user(content: str) -> Message:
    return {"role": "user", "content": content}


def assistant(content: str | None, **fields: Any) -> Message:
    return {"role": "assistant", "content": content, **fields}


def _with_parts(message: Message) -> Message:
    if isinstance(content := message.get("content"), str):
        return {**message, "content": [{"type": "text", "text": content}]}
    return message


def _compile(source: str) -> jinja2.Template:
    try:
        # Only transformers' own environment knows the tags and filters that templates may use.
        compiled: jinja2.Template = chat_template_utils._compile_jinja_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(
            f"The chat template is not valid Jinja (line {error.lineno}): {error.message}"
        ) from None
    # It keeps the compiled template, whose chain of globals Jinja would flatten at each render.
    compiled.globals = dict(compiled.globals)
    return compiled


def _variables(source: str) -> set[str]:
    return jinja2.meta.find_undeclared_variables(_compile(source).environment.parse(source))
