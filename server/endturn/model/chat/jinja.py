"""Compile a chat template as transformers does, to render it with less work."""

import functools
from typing import Any

import jinja2
from transformers.utils import chat_template_utils

from endturn.errors import SetupError

_OF_DICTS = frozenset(dir(dict))


@functools.lru_cache
def compile_template(source: str) -> jinja2.Template:
    try:
        # Only transformers' own environment knows the tags and filters that templates may use.
        compiled: jinja2.Template = chat_template_utils._compile_jinja_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(
            f"The chat template is not valid Jinja (line {error.lineno}): {error.message}"
        ) from None
    compiled.globals = dict(compiled.globals)  # Jinja would flatten their chain at each render.
    _read_keys_directly(compiled.environment)
    return compiled


def _read_keys_directly(environment: jinja2.Environment) -> None:
    """For `message.role`, Jinja tries the attribute first, and so raises an exception each time."""
    sandboxed = type(environment).getattr

    def read(value: Any, name: str) -> Any:
        if type(value) is not dict or name in _OF_DICTS:
            return sandboxed(environment, value, name)
        return value[name] if name in value else environment.undefined(obj=value, name=name)

    environment.getattr = read  # type: ignore[method-assign, assignment]
