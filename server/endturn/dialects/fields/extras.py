"""Sort the fields of a body that its schema does not declare."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from endturn.dialects.fields.foreign import FOREIGN
from endturn.dialects.fields.model import DialectModel
from endturn.dialects.fields.vllm import LACKING
from endturn.errors import did_you_mean, misspelt, shorten
from endturn.objections import Objections
from endturn.params import ABOUT, ALIASES, GenerationParams, RequestModel, is_empty

# Each is compared with every known name. Later ones are named without that.
_MOST_COMPARED = 256
_LONG_NAME = 9


def object_to_extras(body: RequestModel, objections: Objections) -> None:
    for count, (prefix, owner, name, value) in enumerate(_extras(body, "")):
        param = prefix + shorten(name)
        if is_empty(value):
            continue
        if isinstance(owner, DialectModel) and name in owner.HINTS:
            objections.hints[param] = value
            continue
        own = owner.UNSUPPORTED.get(name) if isinstance(owner, DialectModel) else None
        lacking = own or (None if prefix else LACKING.get(name))
        foreign = None if prefix else FOREIGN.get(name)
        known = lacking or foreign
        # UIs send their switches unasked, and turning off what is off already changes nothing.
        is_off = value is False and not (
            known.false_asks_for_something
            if known
            else count < _MOST_COMPARED and _misspells_a_switch_that_is_on(type(owner), name)
        )
        if (own and is_off and own.neutral is None) or (lacking and value == lacking.neutral):
            continue
        if is_off or objections.policy == "warn":
            objections.ignore(param)
        elif lacking and lacking.matters:
            objections.unsupported(param, lacking.reason)
        elif lacking:
            objections.dispensable(param, lacking.reason)
        elif foreign:
            reason = f"unknown parameter. {foreign.reason}"
            objections.unknown(param, reason, matters=value != foreign.neutral)
        elif count < _MOST_COMPARED:
            _object_to_unknown(param, owner, name, value, objections)
        else:
            objections.unknown(param, "unknown parameter.", matters=False)


def _object_to_unknown(
    param: str, owner: RequestModel, name: str, value: Any, objections: Objections
) -> None:
    usable = _usable_names(type(owner))
    meant = misspelt(name, usable)
    hint = f" Did you mean '{meant}'?" if meant else did_you_mean(name, usable, cutoff=0.8)
    # Beside the field that it resembles, it is some other field.
    given = {*owner.model_fields_set, *(owner.model_extra or ())}
    is_typo = meant is not None and (
        usable[meant] not in given or _disagrees(name, value, getattr(owner, usable[meant], None))
    )
    objections.unknown(param, f"unknown parameter.{hint}", matters=is_typo)


def _misspells_a_switch_that_is_on(kind: type[RequestModel], name: str) -> bool:
    return misspelt(name, _switches_not_off(kind)) is not None


@cache
def _switches_not_off(kind: type[RequestModel]) -> list[str]:
    """The names of the switches that are on by default, or whose default the model decides."""
    fields = kind.model_fields
    switches = {key for key, field in fields.items() if field.annotation in (bool, bool | None)}
    return [
        name
        for name, key in _usable_names(kind).items()
        if key in switches and fields[key].default is not False
    ]


def _disagrees(name: str, value: Any, other: Any) -> bool:
    """Long names are not alike by chance, so two numbers under them are meant for one field."""
    are_numbers = {type(value), type(other)} <= {int, float}
    return len(name) >= _LONG_NAME and are_numbers and value != other


@cache
def _usable_names(kind: type[RequestModel]) -> dict[str, str]:
    """Each name that can take effect here, with the field that it sets."""
    names = {field.alias or key: key for key, field in kind.model_fields.items()}
    barred: set[str] = set()
    if issubclass(kind, GenerationParams):
        names |= {**ALIASES, **kind.RENAMED}
        barred |= {name for name, about in ABOUT.items() if about.instead}
    if issubclass(kind, DialectModel):
        names |= {hint: hint for hint in kind.HINTS}
        barred.update(kind.NO_PLACE_FOR)
    return {name: field for name, field in names.items() if field not in barred}


def _extras(shape: RequestModel, prefix: str) -> Iterator[tuple[str, RequestModel, str, Any]]:
    if isinstance(shape, DialectModel) and shape.allows_unknown_keys:
        return
    for name, value in (shape.__pydantic_extra__ or {}).items():
        yield prefix, shape, name, value
    fields = shape.__dict__
    for name in shape.__pydantic_fields_set__:
        if type(value := fields.get(name)) is str:  # Most are, and asking pydantic's class is slow.
            continue
        if isinstance(value, RequestModel):
            yield from _extras(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], RequestModel):
            for i, item in enumerate(value):
                yield from _extras(item, f"{prefix}{name}[{i}].")
