"""Sort a command line into the model, our flags and the engine's, in any of vLLM's spellings.

vLLM takes seconds to import, so it is asked about its flags only when the words are ambiguous.
"""

import argparse
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from endturn.cli.config.flags import SwitchOrUrl, vllm_spellings
from endturn.core.errors import SetupError
from endturn.core.options import declared, values
from endturn.core.store_url import StoreUrl
from endturn.http.settings import ServerSettings
from endturn.launch.options import ModelOptions

_FLAG = re.compile(r"(--?[A-Za-z][^\s=]*)(?:=(.*))?", re.DOTALL)
_MODEL = re.compile(r"[\w.-]+/[\w.-]+(:\w+)?|[.~]*/[\w./-]*|.*\.gguf")
_DATABASE = re.compile(r"postgres(ql)?(\+\w+)?:/", re.IGNORECASE)
_OPTIONS = declared(ModelOptions, ServerSettings)


@dataclass(slots=True)
class TypedFlag:
    """A flag and the words up to the next one."""

    flag: str
    attached: str | None = None
    """The value after an equals sign."""
    words: list[str] = field(default_factory=list)

    def as_typed(self) -> list[str]:
        return [self.flag if self.attached is None else f"{self.flag}={self.attached}", *self.words]

    def take_surplus(self, nargs: int | str | None) -> list[str]:
        """Remove and return the words that are not this flag's values."""
        if self.attached is not None or nargs == 0:
            count = 0
        else:
            count = len(self.words) if nargs in ("+", "*") else 1
        self.words, surplus = self.words[:count], self.words[count:]
        return surplus


@dataclass(frozen=True, slots=True)
class SortedWords:
    """A command line, sorted, with what `gather_settings` needs to spot a misplaced MODEL."""

    ours: list[str]
    """Our flags, in the one spelling that our parser knows, with MODEL as --model."""
    engine: list[str]
    may_hold_model: str | None
    """A flag that takes any number of values, and so may have taken MODEL for one."""
    key_is_like_a_model: bool
    """Whether the last key looks like MODEL, as in `--api-key $KEY org/Model`."""
    before_model: str | None
    """The flag right before MODEL, if MODEL could have been meant as that flag's value."""


def sort_words(parser: argparse.ArgumentParser, argv: Sequence[str]) -> SortedWords:
    loose, flags = split_flags(argv)
    ours: list[str] = []
    engine: list[TypedFlag] = []
    objects: dict[str, dict[str, Any]] = {}
    may_hold_model, key_is_like_a_model = None, False
    before_model = None
    for typed in flags:
        name, _, path = typed.flag.partition(".")
        name = full_name(parser, name)
        action = parser._option_string_actions.get(name)
        if action is None:
            engine.append(typed)
            continue
        nargs = action.nargs
        if isinstance(action, SwitchOrUrl):
            nargs = None if any(map(StoreUrl.resembles, typed.words[:1])) else 0
        if surplus := typed.take_surplus(None if path else nargs):
            loose += surplus
            before_model = typed.flag if nargs == 0 else None
        given = typed.words if typed.attached is None else [typed.attached]
        if path:
            if action.type is not values.json_object or not given:
                problem = "needs a value" if not given else f"has a key, and {name} takes no JSON"
                raise SetupError(f"{typed.flag} {problem}.")
            _set_key(objects.setdefault(name, {}), path, given[0])
        elif name == "--help":  # vLLM's --help takes a topic, which we drop.
            ours.append(name)
        elif not _means_unset(action, given):
            # After an equals sign, a value is never mistaken for a flag.
            ours += [f"{name}={value}" for value in given] or [name]
            if len(given) > 1 or (nargs == "?" and "/" in "".join(given)):
                may_hold_model = name
            if name == "--api-key" and typed.words and _is_like_a_model(typed.words[-1]):
                key_is_like_a_model = True
    # As in vLLM, dotted keys replace a whole object, wherever they stand.
    ours += [f"{name}={json.dumps(content)}" for name, content in objects.items()]

    is_named = any(word.startswith("--model=") for word in ours)
    if not loose and not is_named:
        for typed in engine:
            if surplus := _take_engine_surplus(typed):
                loose += surplus
                before_model = None if typed.words else typed.flag
            may_hold_model = typed.flag if len(typed.words) > 1 else may_hold_model
    if len(loose) + is_named > 1:
        # The words are not quoted, since one may be a key.
        raise SetupError("The model is given twice, or a flag has too many values.")
    ours += [f"--model={model}" for model in loose]
    passed_on = [word for typed in engine for word in typed.as_typed()]
    for word in (*ours, *passed_on):  # Anywhere else, an error or the log might quote it.
        flag, _, value = word.partition("=")
        if _DATABASE.match(word) or (_DATABASE.match(value) and flag != "--store"):
            raise SetupError("A database's URL belongs right after --store.")
    return SortedWords(ours, passed_on, may_hold_model, key_is_like_a_model, before_model)


def split_flags(argv: Sequence[str]) -> tuple[list[str], list[TypedFlag]]:
    """Return the words that follow no flag, and the flags."""
    loose: list[str] = []
    flags: list[TypedFlag] = []
    for i, word in enumerate(argv):
        if word == "--":
            return [*loose, *argv[i + 1 :]], flags
        if found := _FLAG.fullmatch(word):
            flags.append(TypedFlag(with_dashes(found[1]), found[2]))
        else:
            (flags[-1].words if flags else loose).append(word)
    return loose, flags


def with_dashes(flag: str) -> str:
    """Replace the underscores in a flag's name, but not in the keys after a dot."""
    name, dot, path = flag.partition(".")
    return name.replace("_", "-") + dot + path


def full_name(parser: argparse.ArgumentParser, flag: str) -> str:
    """Expand a shortened flag. Only vLLM's can be shortened, so ours make no prefix ambiguous."""
    if flag in parser._option_string_actions or not flag.startswith("--"):
        return flag
    shared = vllm_spellings(parser)
    if not any(name.startswith(flag) for name in shared):
        return flag  # If this is short for one of the engine's flags, vLLM expands it.
    matches = _completions(flag, {*shared, *_engine_nargs()})
    if len(matches) > 1:
        raise SetupError(f"{flag} could be short for any of {', '.join(matches)}.")
    return matches[0]


def _completions(flag: str, names: set[str]) -> list[str]:
    return [flag] if flag in names else sorted(name for name in names if name.startswith(flag))


def _take_engine_surplus(typed: TypedFlag) -> list[str]:
    """Remove and return the words after an engine's flag that are not its values."""
    flag = typed.flag
    if not typed.words:
        return []
    if typed.attached is not None or "." in flag:
        return typed.take_surplus(None)
    if flag.startswith("-O"):
        return typed.take_surplus(None if flag == "-O" else 0)
    known = _engine_nargs()
    matches = _completions(flag, set(known)) if flag.startswith("--") or flag in known else []
    return typed.take_surplus(known[matches[0]]) if len(matches) == 1 else []


def _engine_nargs() -> dict[str, int | str | None]:
    """Return how many values each of vLLM's engine flags takes, or nothing without vLLM."""
    if find_spec("vllm") is None:
        return {}
    from endturn.engines.vllm.startup.flags import flag_nargs

    return flag_nargs()


def _is_like_a_model(word: str) -> bool:
    return bool(_MODEL.fullmatch(word)) or os.path.isdir(word)  # noqa: PTH112 (it never raises)


def _means_unset(action: argparse.Action, given: list[str]) -> bool:
    """Whether the value is "" or "None", which templated scripts write and vLLM reads as unset."""
    option = _OPTIONS.get(action.dest)
    return option is not None and option.default in (None, "") and given in ([""], ["None"])


def _set_key(content: dict[str, Any], path: str, text: str) -> None:
    """Apply one dotted flag: `a.b` sets a nested key, and `a.b+` adds to a list."""
    *parents, key = path.removesuffix("+").split(".")
    for parent in parents:
        if not isinstance(content.get(parent), dict):
            content[parent] = {}
        content = content[parent]
    value = text.split(",") if path.endswith("+") else values.json_value(text)
    before = content.get(key)
    content[key] = before + value if isinstance(before, list) and isinstance(value, list) else value
