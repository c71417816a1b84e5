"""Turn the regular part of a grammar into a deterministic automaton.

xgrammar follows every parse of an ambiguous grammar, and is slow wherever a token can cross the
end of a rule. An automaton has one parse, and its rules all end where the text ends.
"""

import itertools
import operator
import re
import sys
from dataclasses import dataclass

from endturn.grammar import ebnf
from endturn.grammar.ebnf import Ranges, Rule

ANYTHING = r"[\0-\U0010ffff]*"
MAX_STATES = 1024
_MAX_STEPS = 100_000
_MAX_REST_LENGTH = 1000
_REPEATS_LEFT = re.compile(r"(?<=\{0, )\d+(?=\}$)")

_Rest = tuple[str, ...]
"""The grammar elements that one parse still has to match."""


@dataclass(frozen=True, slots=True)
class AutomatonState:
    is_accepting: bool
    moves: dict[int, Ranges]
    """The characters that lead to each next state."""


class _NoAutomatonError(Exception):
    pass


def determinize(
    rules: dict[str, Rule], start: str, max_states: int = MAX_STATES
) -> list[AutomatonState] | None:
    """Return the states, initial one first, or None if the rules are not regular or too large."""
    expander, states = _Expander(rules), list[AutomatonState]()
    try:
        found = [expander.expand([(start,)])]
        for rests in found:  # The loop appends to this list.
            moves: dict[int, Ranges] = {}
            for following, characters in _moves(rests).items():
                if (target := expander.expand(list(following))) not in found:
                    found.append(target)
                moves.setdefault(found.index(target), []).extend(characters)
            if len(found) > max_states:
                return None
            states.append(AutomatonState(() in rests, moves))
    except _NoAutomatonError:
        return None
    return states


def as_rules(states: list[AutomatonState]) -> dict[str, Rule]:
    """Write the automaton as a grammar with one rule for each state."""
    rules = {"root": Rule([["state_0"]])}
    for number, state in enumerate(states):
        moves = [[ebnf.class_of(ranges), f"state_{to}"] for to, ranges in state.moves.items()]
        rules[f"state_{number}"] = Rule([[], *moves] if state.is_accepting else moves)
    return rules


def _moves(rests: frozenset[_Rest]) -> dict[frozenset[_Rest], Ranges]:
    """Group the characters by what is left to match after them."""
    spans = [(*span, rest[1:]) for rest in rests if rest for span in ebnf.ranges_of(rest[0])]
    edges = {0, sys.maxunicode + 1, *(edge for a, b, _ in spans for edge in (a, b + 1))}
    moves: dict[frozenset[_Rest], Ranges] = {}
    for low, end in itertools.pairwise(sorted(edges)):
        if following := frozenset(rest for a, b, rest in spans if a <= low <= b):
            moves.setdefault(following, []).append((low, end - 1))
    return moves


def _drop_subsumed(rests: set[_Rest]) -> frozenset[_Rest]:
    """Drop each rest that equals another except that it has fewer repetitions left."""
    alike: dict[_Rest, list[tuple[list[int], _Rest]]] = {}
    for rest in rests:
        left = [int(count) for element in rest for count in _REPEATS_LEFT.findall(element)]
        alike.setdefault(tuple(_REPEATS_LEFT.sub("", e) for e in rest), []).append((left, rest))
    kept = set()
    for group in alike.values():
        most, first = max(group)
        kept |= {first, *(rest for left, rest in group if any(map(operator.gt, left, most)))}
    return frozenset(kept)


class _Expander:
    """Expands rule references and repeats, within one limit on steps for the whole automaton."""

    def __init__(self, rules: dict[str, Rule]) -> None:
        self._rules = rules
        self._steps = 0

    def expand(self, pending: list[_Rest]) -> frozenset[_Rest]:
        """Expand the rests until each is empty or starts with a character class."""
        seen, ready = set[_Rest](), set[_Rest]()
        while pending:
            rest = pending.pop()
            self._steps += 1
            if self._steps > _MAX_STEPS or len(rest) > _MAX_REST_LENGTH:
                raise _NoAutomatonError
            if rest == (ANYTHING,):  # This matches all that the other rests can.
                return frozenset([(), (ANYTHING[:-1], ANYTHING)])
            if not rest or rest[0].endswith("]"):
                ready.add(rest)
            elif rest not in seen:
                seen.add(rest)
                pending += [(*option, *rest[1:]) for option in self._options(rest[0])]
        return _drop_subsumed(ready)

    def _options(self, element: str) -> ebnf.Choices:
        if element[0] == '"':
            return [[ebnf.one_of(character) for character in ebnf.text_of(element)]]
        if element[0] == "[":
            return [[], [element[:-1], element]]
        if repeat := ebnf.REPEAT.fullmatch(element):
            name, low, high = repeat[1], int(repeat[2]), int(repeat[3])
            again = [name, f"{name}{{{max(low - 1, 0)}, {max(high - 1, -1)}}}"]
            return ([] if low else [[]]) + ([again] if high else [])
        rule = self._rules.get(element)
        if rule is None or rule.attributes or rule.lookahead or isinstance(rule.body, str):
            raise _NoAutomatonError
        return rule.body
