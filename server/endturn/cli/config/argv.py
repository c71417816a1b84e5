"""Sort a command line into the model, our flags and the engine's, however vLLM lets it be spelt.

vLLM takes seconds to import, so it is asked about its flags only where the words leave a doubt.
"""

import argparse
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from endturn.cli.config import values
from endturn.cli.config.flags import DEFAULTS, vllm_spellings
from endturn.core.errors import SetupError

_FLAG = re.compile(r"(--?[A-Za-z][^\s=]*)(?:=(.*))?", re.DOTALL)
_MODEL = re.compile(r"[\w.-]+/[\w.-]+(:\w+)?|[.~]*/[\w./-]*|.*\.gguf")


@dataclass(slots=True)
class Option:
    """A flag and the words up to the next one."""

    flag: str
    attached: str | None = None
    words: list[str] = field(default_factory=list)

    def as_typed(self) -> list[str]:
        return [self.flag if self.attached is None else f"{self.flag}={self.attached}", *self.words]

    def take_surplus(self, nargs: int | str | None) -> list[str]:
        """Give up the words that are not this flag's values."""
        if self.attached is not None or nargs == 0:
            count = 0
        else:
            count = len(self.words) if nargs in ("+", "*") else 1
        self.words, surplus = self.words[:count], self.words[count:]
        return surplus


@dataclass(frozen=True, slots=True)
class Command:
    ours: list[str]
    """In the one spelling that our parser knows, with MODEL as --model."""
    engine: list[str]
    may_hold_model: str | None
    """A flag that would have taken MODEL for a value, had it come next."""
    key_is_like_a_model: bool
    """As after `--api-key $KEY org/Model`, whether or not the variable was empty."""


def sort_words(parser: argparse.ArgumentParser, argv: Sequence[str]) -> Command:
    loose, options = split_options(argv)
    ours: list[str] = []
    engine: list[Option] = []
    objects: dict[str, dict[str, Any]] = {}
    may_hold_model, key_is_like_a_model = None, False
    for option in options:
        name, _, path = option.flag.partition(".")
        name = full_name(parser, name)
        action = parser._option_string_actions.get(name)
        if action is None:
            engine.append(option)
            continue
        loose += option.take_surplus(None if path else action.nargs)
        given = option.words if option.attached is None else [option.attached]
        if path:
            if action.type is not values.json_object or not given:
                problem = "needs a value" if not given else f"has a key, and {name} takes no JSON"
                raise SetupError(f"{option.flag} {problem}.")
            _set_key(objects.setdefault(name, {}), path, given[0])
        elif name == "--help":  # vLLM's takes a topic.
            ours.append(name)
        elif not _means_unset(action, given):
            # Attached, a value is never mistaken for a flag.
            ours += [f"{name}={value}" for value in given] or [name]
            if len(given) > 1 or (action.nargs == "?" and "/" in "".join(given)):
                may_hold_model = name
            if name == "--api-key" and option.words and _is_like_a_model(option.words[-1]):
                key_is_like_a_model = True
    # As in vLLM, dotted keys replace a whole object, wherever they stand.
    ours += [f"{name}={json.dumps(content)}" for name, content in objects.items()]

    is_named = any(word.startswith("--model=") for word in ours)
    if not loose and not is_named:
        for option in engine:
            loose += _take_engine_surplus(option)
            may_hold_model = option.flag if len(option.words) > 1 else may_hold_model
    if len(loose) + is_named > 1:
        # They are not quoted, since one may be a key.
        raise SetupError("The model is given twice, or a flag has a value too many.")
    ours += [f"--model={model}" for model in loose]
    passed_on = [word for option in engine for word in option.as_typed()]
    return Command(ours, passed_on, may_hold_model, key_is_like_a_model)


def split_options(argv: Sequence[str]) -> tuple[list[str], list[Option]]:
    """The words that follow no flag, and the flags."""
    loose: list[str] = []
    options: list[Option] = []
    for i, word in enumerate(argv):
        if word == "--":
            return [*loose, *argv[i + 1 :]], options
        if found := _FLAG.fullmatch(word):
            options.append(Option(with_dashes(found[1]), found[2]))
        else:
            (options[-1].words if options else loose).append(word)
    return loose, options


def with_dashes(flag: str) -> str:
    """The keys after a dot keep their underscores."""
    name, dot, path = flag.partition(".")
    return name.replace("_", "-") + dot + path


def full_name(parser: argparse.ArgumentParser, flag: str) -> str:
    """Only vLLM's flags can be shortened, so that none of ours makes a prefix ambiguous."""
    if flag in parser._option_string_actions or not flag.startswith("--"):
        return flag
    shared = vllm_spellings(parser)
    if not any(name.startswith(flag) for name in shared):
        return flag  # If it is short for one of the engine's, vLLM will see that.
    matches = _completions(flag, {*shared, *_engine_nargs()})
    if len(matches) > 1:
        raise SetupError(f"{flag} could be short for any of {', '.join(matches)}.")
    return matches[0]


def _completions(flag: str, names: set[str]) -> list[str]:
    return [flag] if flag in names else sorted(name for name in names if name.startswith(flag))


def _take_engine_surplus(option: Option) -> list[str]:
    flag = option.flag
    if not option.words:
        return []
    if option.attached is not None or "." in flag:
        return option.take_surplus(None)
    if flag.startswith("-O"):
        return option.take_surplus(None if flag == "-O" else 0)
    known = _engine_nargs()
    matches = _completions(flag, set(known)) if flag.startswith("--") or flag in known else []
    return option.take_surplus(known[matches[0]]) if len(matches) == 1 else []


def _engine_nargs() -> dict[str, int | str | None]:
    from endturn.launch.vllm import vllm_flag_nargs

    return vllm_flag_nargs()


def _is_like_a_model(word: str) -> bool:
    return bool(_MODEL.fullmatch(word)) or os.path.isdir(word)  # noqa: PTH112 (it never raises)


def _means_unset(action: argparse.Action, given: list[str]) -> bool:
    """Templates of start scripts leave these, and vLLM reads them so."""
    return given in ([""], ["None"]) and DEFAULTS.get(action.dest, ...) in (None, "")


def _set_key(content: dict[str, Any], path: str, text: str) -> None:
    """`a.b` sets a nested key, and `a.b+` adds to a list."""
    *parents, key = path.removesuffix("+").split(".")
    for parent in parents:
        if not isinstance(content.get(parent), dict):
            content[parent] = {}
        content = content[parent]
    value = text.split(",") if path.endswith("+") else values.json_value(text)
    before = content.get(key)
    content[key] = before + value if isinstance(before, list) and isinstance(value, list) else value
