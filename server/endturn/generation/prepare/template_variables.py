"""The variables that a request hands to a chat template, which must be ones that it reads."""

from typing import Any

from endturn.conversation import Chat
from endturn.errors import RequestError, did_you_mean, misspelt, shorten
from endturn.model.chat.template import ChatTemplate
from endturn.objections import Objections
from endturn.params import is_empty

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_NOT_TAKEN = "this model's chat template does not take it."


def template_variables(
    chat: Chat, template: ChatTemplate, reasons: bool, objections: Objections
) -> dict[str, Any]:
    variables = {}
    for name, value in chat.template_kwargs.items():
        field = f"chat_template_kwargs.{shorten(name)}"
        if name in template.variables:
            variables[name] = value
        elif value is False:
            objections.ignore(field)
        elif not is_empty(value):
            is_typo = misspelt(name, template.variables - chat.template_kwargs.keys())
            # Documents are content, which the answer would lack.
            matters = is_typo or name == "documents"
            object_to = objections.unsupported if matters else objections.dispensable
            object_to(field, _NOT_TAKEN + did_you_mean(name, template.variables, cutoff=0.8))

    def assign(field: str, name: str, value: object) -> None:
        if variables.setdefault(name, value) != value:
            raise RequestError(field, f"disagrees with another setting of '{name}'. Send one.")

    switch = next((name for name in _THINKING_SWITCHES if name in template.variables), None)
    if chat.enable_thinking is not None:
        if switch:
            assign("enable_thinking", switch, chat.enable_thinking)
        elif chat.enable_thinking or reasons:
            objections.dispensable("enable_thinking", _NOT_TAKEN)
    if (effort := chat.reasoning_effort) is not None:
        if effort == "none" and switch:
            assign("reasoning_effort", switch, False)
        elif "reasoning_effort" in template.variables:
            assign("reasoning_effort", "reasoning_effort", effort)
        elif effort != "none" or reasons:
            objections.dispensable("reasoning_effort", _NOT_TAKEN)
    return variables
