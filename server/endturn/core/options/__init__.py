"""How an option is declared: as a field of a dataclass, with everything that is known about it.

The flags, variables and config keys, the Python interface, `--dry-run`, the checks of a start and
docs/reference/flags.md all follow from these declarations.
"""

from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from endturn.core.errors import SetupError
from endturn.core.options.values import JSON, ValueType

TORCH_ENGINES = ("vllm", "transformers")
LOCAL_ENGINES = (*TORCH_ENGINES, "llamacpp")
REMOTE_ENGINES = ("remote", "anthropic")
ENGINES = (*LOCAL_ENGINES, *REMOTE_ENGINES)


@dataclass(frozen=True, slots=True)
class Option:
    """Everything about an option but its name, which is that of its field."""

    default: Any
    type: ValueType
    help: str
    subject: str
    """The heading under which `--help` and the reference list the option."""
    scope: Literal["server", "every model", "one model"] = "server"
    """Which models the option reaches when it is set outside any model's entry.

    With "server" and "every model" it reaches all that can use it, and with "one model" only the
    first. An entry may set its own value unless the scope is "server".
    """
    engines: tuple[str, ...] = ENGINES
    """The engines that can apply the option. Any other refuses it."""
    hints: Mapping[str, str] = field(default_factory=dict)
    """For an engine that refuses the option, a sentence to add to the error."""
    tasks: tuple[str, ...] = ()
    """The tasks that the option applies to, if not all."""
    changes_answers: bool = True
    """Whether a model's option counts in its fingerprint."""
    reloads: bool = False
    """Whether a reload changes a server's option. For a model's option, it replaces the model."""
    needs_api: bool = False
    """Whether the option has an effect only where the API is served, and so none in a batch."""
    in_vllm: bool = False
    """Whether `vllm serve` has the same flag, with the same meaning."""
    forwarded: bool = False
    """Whether vLLM's engine is given the value too, under the same name. It implies `in_vllm`."""
    aliases: tuple[str, ...] = ()
    """The other flags that vLLM has for the option."""
    secret: bool = False
    """Whether the value is kept out of `repr` and `--dry-run`."""

    def parse(self, name: str, value: Any) -> Any:
        """Parse a value from Python, which may be the flag's text or the value that it means."""
        is_many = isinstance(value, list | tuple | set | range)
        try:
            if self.type.is_list:
                words = map(_as_word, value if is_many else [value])
                return self.type.join(map(self.type.parse, words))
            if is_many:
                raise ArgumentTypeError("takes one value, not a list")
            if self.type is JSON and isinstance(value, Mapping):
                return dict(value)
            if self.type.nargs == "?" and isinstance(value, bool):
                return value
            return self.type.parse(str(value))
        except ArgumentTypeError as error:
            raise SetupError(f"{name}: {error}.") from None


def subject(title: str, **shared: Any) -> Callable[..., Any]:
    """Return a function that declares the options of one subject, as fields of a dataclass.

    The function takes the arguments of `Option`, which default to those in `shared`.
    """

    def declare(default: Any, type: ValueType, help: str, **own: Any) -> Any:
        option = Option(default, type, help, title, **shared | own)
        if isinstance(default, dict):
            return field(default_factory=dict, metadata={"option": option})
        return field(default=default, repr=not option.secret, metadata={"option": option})

    return declare


def declared(*kinds: type) -> dict[str, Option]:
    """Return the options that these dataclasses declare, by name."""
    return {f.name: f.metadata["option"] for kind in kinds for f in fields(kind) if f.metadata}


def pick(given: Mapping[str, Any], kind: type) -> dict[str, Any]:
    """Return the settings that are options of this dataclass, with each list as a tuple."""
    found = {name: given[name] for name in declared(kind) if name in given}
    return {name: tuple(v) if isinstance(v, list) else v for name, v in found.items()}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _as_word(item: Any) -> str:
    """Write a list's item as it is typed after a flag. A pair becomes NAME=VALUE."""
    return "=".join(map(str, item)) if isinstance(item, list | tuple) else str(item)
