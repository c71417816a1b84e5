"""The code that uses vLLM's private parts. Import these modules only through `load`.

Each has a `check` that raises if vLLM is not as it expects, and its callers have a fallback.
"""

import functools
import importlib
import inspect
import logging
from collections.abc import Callable, Collection
from types import ModuleType

from endturn.core.errors import first_line

log = logging.getLogger(__name__)

TESTED = ("0.32.0", "0.35.0", "0.36.0")
"""The releases of vLLM on which the tests have run."""


class UntestedReleaseError(Exception):
    """The installed vLLM is not among `TESTED`."""


@functools.cache
def load(name: str, instead: str) -> ModuleType | None:
    """Import and check a module of this package. If it does not fit this vLLM, return None.

    The first failure logs a warning that ends with `instead`, which says what happens without it.
    """
    try:
        module = importlib.import_module(f"{__name__}.{name}")
        module.check()
    except UntestedReleaseError as error:
        log.warning("%s, so %s.", error, instead)
        return None
    except (ImportError, AttributeError, TypeError) as error:
        log.warning("This vLLM's internals have changed (%s), so %s.", first_line(error), instead)
        return None
    return module


def expect_tested_release() -> None:
    """Raise on a release outside `TESTED`, where the same names could mean something else."""
    import vllm  # Not at the top, since `source_search` is loaded to avoid this import.

    release = vllm.__version__.partition("+")[0]  # The suffix names a build, such as cu129.
    if release not in TESTED:
        tested = ", ".join(TESTED)
        raise UntestedReleaseError(f"endturn is tested on {tested} and not on vLLM {release}")


def expect_parameters(
    function: Callable[..., object], *leading: str | None, also: Collection[str] = (), **named: None
) -> None:
    """Raise unless the function takes these arguments by position, these by name, and no others.

    None stands for a parameter of any name. `also` lists the harmless optional parameters,
    which a release may lack. An unknown one could change what the others mean.
    """
    signature = inspect.signature(function)
    names = list(signature.parameters)
    if any(ours not in (None, its) for ours, its in zip(leading, names, strict=False)):
        raise TypeError(f"{function.__qualname__} takes other arguments")
    if unknown := [name for name in names[len(leading) :] if name not in (*named, *also)]:
        raise TypeError(f"{function.__qualname__} also takes {', '.join(unknown)}")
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
