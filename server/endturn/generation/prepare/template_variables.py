"""Map a request's reasoning settings and chat_template_kwargs to the template's variables."""

from typing import Any

from endturn.core.conversation import Chat
from endturn.core.errors import RequestError, did_you_mean, misspelt, shorten
from endturn.core.objections import Objections
from endturn.core.params import is_empty
from endturn.model.chat.reasoning_controls import LEVELS, ReasoningControls
from endturn.model.chat.template import ChatTemplate

_NOT_TAKEN = "this model's chat template does not take it."
_KWARGS = "chat_template_kwargs"


def template_variables(
    chat: Chat,
    template: ChatTemplate,
    controls: ReasoningControls,
    has_reasoning: bool,
    objections: Objections,
) -> dict[str, Any]:
    """Return the template variables for a request, and object to those that have no effect.

    A request to turn reasoning off is objected to only if the model `has_reasoning`.
    """
    variables = {}
    switches = {} if chat.enable_thinking is None else {"enable_thinking": chat.enable_thinking}
    efforts = {} if chat.reasoning_effort is None else {"reasoning_effort": chat.reasoning_effort}
    for name, value in chat.template_kwargs.items():
        field = f"{_KWARGS}.{shorten(name)}"
        if name in template.variables:
            variables[name] = value
        # Clients use the names of the best-known templates, so these map to this one's controls.
        elif name in ("enable_thinking", "thinking") and _can_switch(controls, value):
            switches[field] = value
        elif name == "reasoning_effort" and isinstance(value, str) and value:
            efforts[field] = value
        elif value is False:
            objections.ignore(field)
        elif not is_empty(value):
            is_typo = misspelt(name, template.variables - chat.template_kwargs.keys())
            # Documents are content, which the answer would lack.
            matters = is_typo or name == "documents"
            object_to = objections.reject_unless_warn if matters else objections.reject_if_strict
            object_to(field, _NOT_TAKEN + did_you_mean(name, template.variables, cutoff=0.8))

    def assign(field: str, settings: dict[str, Any] | None) -> bool:
        for name, value in (settings or {}).items():
            if variables.setdefault(name, value) != value:
                raise RequestError(field, f"disagrees with another setting of '{name}'. Send one.")
        return settings is not None

    for field, enabled in switches.items():
        if not assign(field, controls.for_switch(enabled)) and (enabled or has_reasoning):
            objections.reject_if_strict(field, _NOT_TAKEN)
    for field, level in efforts.items():
        if level == "none":
            off = controls.for_switch(False) or controls.for_effort(level, enabled=True)
            if not assign(field, off) and has_reasoning:
                objections.reject_if_strict(field, _NOT_TAKEN)
            continue
        # Agents send an effort even with reasoning switched off, so the switch wins.
        is_off = False in switches.values() or any(
            variables.get(name, on) == off for name, on, off in controls.switches
        )
        graded = controls.for_effort(level, enabled=not is_off)
        if is_off and not controls.switches:
            graded = None  # The only control is already used to turn reasoning off.
        is_applied = assign(field, graded)
        if controls.switches and not is_off and (is_applied or level in LEVELS):
            variables = (controls.for_switch(True) or {}) | variables
            is_applied = is_applied or not controls.effort
        if not is_applied:
            reason = f"this model's chat template does not take '{shorten(level)}'."
            objections.reject_if_strict(field, "thinking is switched off." if is_off else reason)
    return variables


def _can_switch(controls: ReasoningControls, value: object) -> bool:
    return isinstance(value, bool) and controls.for_switch(value) is not None
