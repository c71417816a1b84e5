"""Compile a chat template as transformers does, to render it with less work."""

import functools
from typing import Any

import jinja2
from jinja2.runtime import LoopContext
from jinja2.utils import Namespace
from transformers.utils import chat_template_utils

from endturn.errors import SetupError

_OF_DICTS = frozenset(dir(dict))
_PLAIN = frozenset({bool, int, str, list, dict})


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
    _read_plain_values_directly(compiled.environment)
    return compiled


def _read_plain_values_directly(environment: jinja2.Environment) -> None:
    """The sandbox raises an exception for each `message.role`, and vets each `loop.first`."""
    sandboxed = type(environment).getattr

    def read(owner: Any, name: str) -> Any:
        if type(owner) is dict and name not in _OF_DICTS:
            return owner[name] if name in owner else environment.undefined(obj=owner, name=name)
        is_jinjas = type(owner) in (LoopContext, Namespace) and not name.startswith("_")
        if is_jinjas and type(value := getattr(owner, name, None)) in _PLAIN:
            return value
        return sandboxed(environment, owner, name)

    environment.getattr = read  # type: ignore[method-assign, assignment]
