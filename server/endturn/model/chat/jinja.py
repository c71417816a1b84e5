"""Compile a chat template as transformers does, with shortcuts for what it does per message."""

import datetime
import functools
import json
from typing import Any

import jinja2
from jinja2.runtime import LoopContext
from jinja2.utils import Namespace
from transformers.utils import chat_template_utils

from endturn.core.errors import SetupError

CLOCK = "strftime_now"
"""The function with which a template reads the date and time."""

_DICT_ATTRIBUTES = frozenset(dir(dict))
_PLAIN = frozenset({bool, int, str, list, dict})
# `json.dumps` would make an encoder for each call.
_encode_json = json.JSONEncoder(ensure_ascii=False).encode


@functools.lru_cache
def compile_template(source: str) -> jinja2.Template:
    try:
        # Only transformers' own environment knows the tags and filters that templates may use.
        compiled: jinja2.Template = chat_template_utils._compile_jinja_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(
            f"The chat template is not valid Jinja (line {error.lineno}): {error.message}"
        ) from None
    # Jinja would otherwise flatten this ChainMap on every render.
    compiled.globals = dict(compiled.globals)
    # transformers caches this object, so its own rendering of the template gets our clock too.
    compiled.globals[CLOCK] = _format_today
    _read_plain_values_directly(compiled.environment)
    _reuse_json_encoder(compiled.environment)
    return compiled


def _format_today(format: str) -> str:
    """Format the start of today. With the time of day, no prompt would start as the last did."""
    return datetime.date.today().strftime(format)


def _read_plain_values_directly(environment: jinja2.Environment) -> None:
    """Bypass the sandbox's slow lookup for dict keys and plain loop or namespace values."""
    sandboxed, undefined = type(environment).getattr, environment.undefined

    def read(owner: Any, name: str) -> Any:
        kind = type(owner)
        if kind is dict and name not in _DICT_ATTRIBUTES:
            return owner[name] if name in owner else undefined(obj=owner, name=name)
        # transformers has its own subclass of Namespace.
        is_jinjas = (kind is LoopContext or issubclass(kind, Namespace)) and name[:1] != "_"
        if is_jinjas and type(value := getattr(owner, name, None)) in _PLAIN:
            return value
        return sandboxed(environment, owner, name)

    environment.getattr = read  # type: ignore[method-assign, assignment]


def _reuse_json_encoder(environment: jinja2.Environment) -> None:
    general = environment.filters["tojson"]

    def tojson(value: Any, *arguments: Any, **options: Any) -> Any:
        if arguments or (options and options != {"ensure_ascii": False}):
            return general(value, *arguments, **options)
        return _encode_json(value)

    environment.filters["tojson"] = tojson
