"""Wrap a chat renderer that is written in Python in the interface of a Jinja template."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from endturn.core.errors import SetupError, first_line
from endturn.model.chat import samples
from endturn.model.chat.adapt.apply import TemplateMessage
from endturn.model.chat.samples import ANSWER, QUESTION, assistant, user
from endturn.model.chat.template import ChatTemplate, EncodedText

Renderer = Callable[[Sequence[TemplateMessage], Mapping[str, Any]], str | list[int]]
"""Takes messages and the arguments of `apply_chat_template`, and returns text or token ids."""

# A function does not declare its variables, so these are tried to see which change the prompt.
_CANDIDATES: dict[str, tuple[object, ...]] = {
    "enable_thinking": (True, False),
    "thinking": (True, False),
    "drop_thinking": (True, False),
    "preserve_thinking": (True, False),
    "reasoning_effort": ("none", "low", "high", "max"),
    "thinking_effort": ("low", "high", "max"),
}


class PythonTemplate(ChatTemplate):
    def __init__(self, name: str, renderer: Renderer, tokenizer: Tokenizer) -> None:
        self._name = name
        self._renderer = renderer
        self._tokenizer = tokenizer
        self.roles_with_parts = frozenset()
        try:
            plain = self.render([user(QUESTION)], add_generation_prompt=True)
        except Exception as error:
            raise SetupError(
                f"--tokenizer-mode {name} cannot render a chat for this checkpoint: "
                + first_line(error)
            ) from None
        shown = {name: self._renderings(name, values) for name, values in _CANDIDATES.items()}
        self.variables = {name for name, texts in shown.items() if len(texts) > 1}
        # Other code searches a template's source for markup, so rendered samples stand in for it.
        written = [plain, samples.render_reasoning(self), *(samples.render_calls(self) or ())]
        written += sorted(set().union(*shown.values()))
        self.source = self.tool_source = "\n".join(filter(None, written))

    def names_role(self, role: str) -> bool:
        return True  # A renderer raises on a role that it does not know, or drops it.

    def constants(self) -> set[str]:
        return set()

    def _renderings(self, name: str, values: Sequence[object]) -> set[str]:
        past = assistant(ANSWER, reasoning=samples.REASONING)
        texts = set()
        for value in values:
            # Some variables matter only with reasoning on, and only for past reasoning.
            reasoning_on = (
                {} if name in ("thinking", "reasoning_effort") else {"enable_thinking": True}
            )
            options = {"add_generation_prompt": True, "variables": reasoning_on | {name: value}}
            text = self.probe([user(QUESTION), past, user(QUESTION)], **options)
            texts.add(text or self.probe([user(QUESTION)], **options) or "")
        return texts - {""}

    def render(
        self,
        messages: Sequence[TemplateMessage],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        arguments = {
            **(variables or {}),
            "tools": tools or None,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        prompt = self._renderer(messages, arguments)
        # Some renderers ignore continue_final_message and close the last message anyway.
        if continue_final_message and prompt == self._closed(messages, arguments):
            raise ValueError(f"the tokenizer mode {self._name} has no continue_final_message.")
        if isinstance(prompt, str):
            return prompt
        return EncodedText(self._tokenizer.decode(prompt, skip_special_tokens=False), prompt)

    def _closed(
        self, messages: Sequence[TemplateMessage], arguments: Mapping[str, Any]
    ) -> str | list[int] | None:
        try:
            return self._renderer(messages, {**arguments, "continue_final_message": False})
        except ValueError:
            return None
