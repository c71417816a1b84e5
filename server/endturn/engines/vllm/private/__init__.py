"""All that reaches into vLLM's private parts. No module here is imported except through `load`.

Each has a `check` that raises if vLLM is not as it expects, and each has a public way round.
"""

import functools
import importlib
import inspect
import logging
from collections.abc import Callable
from types import ModuleType

from endturn.errors import first_line

log = logging.getLogger(__name__)


@functools.cache
def load(name: str, instead: str) -> ModuleType | None:
    """A module of this package, or None, with one warning, if it does not fit this vLLM."""
    try:
        module = importlib.import_module(f"{__name__}.{name}")
        module.check()
    except (ImportError, AttributeError, TypeError) as error:
        log.warning("This vLLM's internals have changed (%s), so %s.", first_line(error), instead)
        return None
    return module


def expect_parameters(function: Callable[..., object], *leading: str | None, **named: None) -> None:
    """Raise unless it can be called with these arguments by position, and these by name.

    None stands for a parameter of any name.
    """
    signature = inspect.signature(function)
    if any(
        ours not in (None, its) for ours, its in zip(leading, signature.parameters, strict=False)
    ):
        raise TypeError(f"{function.__qualname__} takes other arguments")
    try:
        signature.bind(*leading, **named)
    except TypeError as error:
        raise TypeError(f"{function.__qualname__}: {error}") from None


def expect_attributes(kind: type, *names: str) -> None:
    """Raise unless the class declares each name, or its constructor sets it."""
    constructor = getattr(
        inspect.unwrap(inspect.getattr_static(kind, "__init__")), "__code__", None
    )
    known = {*dir(kind), *inspect.get_annotations(kind), *getattr(constructor, "co_names", ())}
    for name in set(names) - known:
        raise AttributeError(f"{kind.__name__} has no {name}")
