"""Find the template variables that switch a model's reasoning on or off, or set its effort."""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from endturn.model.chat.samples import QUESTION, TOOL, user
from endturn.model.chat.template import ChatTemplate

LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_BUDGETS = dict(zip(LEVELS, (512, 1024, 4096, 16384, 32768, 65536), strict=True))
_USUAL = ("enable_thinking", "thinking", "reasoning_effort", "thinking_effort", "reasoning")

_REASONING_WORD = re.compile(r"think|reason|effort")
_HISTORY_WORD = re.compile(r"clear|drop|keep|preserve|truncate|history|content|text")
_GRADED = re.compile(r"effort|strength|level|budget")
_INVERTED = re.compile(r"skip|disable|(?:^|_)no_?think")
_WORDS = (("enabled", "disabled"), ("on", "off"), ("thinking", "chat"), ("think", "no_think"))
_NO_LEVEL = "qzlevel"
_MAX_LEVEL_LENGTH = 32


class ReasoningSwitch(NamedTuple):
    name: str
    on: object
    off: object


class ReasoningControls:
    """The variables that control reasoning: switches, an effort level and a token budget.

    A variable counts if its name suggests reasoning and the prompt changes with its value.
    """

    def __init__(self, template: ChatTemplate, defaults: Mapping[str, Any]) -> None:
        self._template = template
        self._defaults = defaults
        names = [n for n in template.variables if _REASONING_WORD.search(n)]
        names = [n for n in names if not _HISTORY_WORD.search(n)]
        names.sort(key=lambda name: ((*_USUAL, name).index(name), name))
        self.switches: list[ReasoningSwitch] = []
        self.switches = [s for n in names if not _GRADED.search(n) and (s := self._switch(n))]
        graded = [name for name in names if _GRADED.search(name)]
        self.budget = next((n for n in graded if "budget" in n and self._varies(n, 0, 512)), None)
        levels = (n for n in graded if "budget" not in n and self._varies(n, *LEVELS))
        self.effort = next(levels, None)
        self._flags = {
            level: name
            for level in LEVELS
            if (name := f"{level}_effort") in names and self._varies(name, True, False)
        }
        self._takes = functools.lru_cache(64)(self._probe_level)

    def describe(self) -> dict[str, str]:
        """Return the name of the variable for each kind of control."""
        switch = self.switches[0].name if self.switches else None
        effort = self.effort or ", ".join(self._flags.values())
        kinds = {"switch": switch, "effort": effort, "budget": self.budget}
        return {kind: name for kind, name in kinds.items() if name}

    def for_switch(self, enabled: bool) -> dict[str, Any] | None:
        """Return the variables that turn reasoning on or off, or None if there are none."""
        if self.switches:
            name, on, off = self.switches[0]
            return {name: on if enabled else off}
        if self.budget:
            return self._on_or_off(self.budget, 0, is_off=not enabled, on=_BUDGETS["high"])
        if self.effort and self._quotes("none") and self._takes("none", True):
            return self._on_or_off(self.effort, "none", is_off=not enabled, on="high")
        return None

    def for_effort(self, level: str, *, enabled: bool) -> dict[str, Any] | None:
        """Return the variables that set this effort level, or None if it would have no effect."""
        if self.effort:
            is_taken = len(level) <= _MAX_LEVEL_LENGTH and self._takes(level, enabled)
            return {self.effort: level} if is_taken else None
        if enabled and self.budget and level in _BUDGETS:
            return {self.budget: _BUDGETS[level]}
        if enabled and self._flags and level in LEVELS:
            at_least = LEVELS[LEVELS.index(level) :]
            chosen = next((name for at, name in self._flags.items() if at in at_least), None)
            return {name: name == chosen for name in self._flags.values()}
        return None

    def _on_or_off(self, name: str, off: object, *, is_off: bool, on: object) -> dict[str, Any]:
        """Use a graded variable as a switch. If its default is already on, that is kept."""
        if is_off:
            return {name: off}
        return {name: on} if self._render({}) == self._render({name: off}) else {}

    def _switch(self, name: str) -> ReasoningSwitch | None:
        pairs: list[tuple[object, object]] = [p for p in _WORDS if any(map(self._quotes, p))]
        truth = (False, True) if _INVERTED.search(name) else (True, False)
        for pair in [*pairs, truth] if "mode" in name else [truth, *pairs]:
            if self._varies(name, *pair):
                return ReasoningSwitch(name, *pair)
        return None

    def _probe_level(self, level: str, enabled: bool) -> bool:
        """Whether the template knows this level. If not, it raises or silently uses another."""
        assert self.effort
        text = self._render({self.effort: level}, enabled=enabled)
        if text is None or text != self._render({self.effort: _NO_LEVEL}, enabled=enabled):
            return text is not None
        return enabled and (self._quotes(level) or level in re.findall(r"\w+", text.lower()))

    def _varies(self, name: str, *values: object) -> bool:
        return len({self._render({name: value}) for value in values} - {None}) > 1

    def _quotes(self, word: str) -> bool:
        return any(f"{mark}{word}{mark}" in self._template.source for mark in "'\"")

    def _render(self, variables: Mapping[str, Any], *, enabled: bool = True) -> str | None:
        switched = {name: on if enabled else off for name, on, off in self.switches[:1]}
        options = {
            "add_generation_prompt": True,
            "variables": {**self._defaults, **switched, **variables},
        }
        if (plain := self._template.probe([user(QUESTION)], **options)) is None:
            return None
        with_tools = self._template.probe([user(QUESTION)], tools=[TOOL.as_dict()], **options)
        return plain + (with_tools or "")
