"""Turn the regular part of a grammar into a deterministic automaton.

xgrammar follows every reading of an ambiguous grammar, and is slow wherever a token can cross the
end of a rule. An automaton has one reading, and as rules it ends only once.
"""

import itertools
import operator
import re
import sys
from dataclasses import dataclass

from endturn.grammar import ebnf
from endturn.grammar.ebnf import Ranges, Rule

ANYTHING = r"[\0-\U0010ffff]*"
MOST_STATES = 1024
_MOST_STEPS = 100_000
_LONGEST_REST = 1000
_ROOM = re.compile(r"(?<=\{0, )\d+(?=\}$)")

_Rest = tuple[str, ...]
"""The elements that are still to be matched."""


@dataclass(frozen=True, slots=True)
class State:
    is_final: bool
    moves: dict[int, Ranges]
    """The characters that lead to each next state."""


class _NoAutomatonError(Exception):
    pass


def determinize(
    rules: dict[str, Rule], start: str, most_states: int = MOST_STATES
) -> list[State] | None:
    """The first state is the start. None if the rules are not regular, or need too many states."""
    expander, states = _Expander(rules), list[State]()
    try:
        found = [expander.expand([(start,)])]
        for rests in found:  # The list grows.
            moves: dict[int, Ranges] = {}
            for following, characters in _moves(rests).items():
                if (target := expander.expand(list(following))) not in found:
                    found.append(target)
                moves.setdefault(found.index(target), []).extend(characters)
            if len(found) > most_states:
                return None
            states.append(State(() in rests, moves))
    except _NoAutomatonError:
        return None
    return states


def as_rules(states: list[State]) -> dict[str, Rule]:
    rules = {"root": Rule([["state_0"]])}
    for number, state in enumerate(states):
        moves = [[ebnf.class_of(ranges), f"state_{to}"] for to, ranges in state.moves.items()]
        rules[f"state_{number}"] = Rule([[], *moves] if state.is_final else moves)
    return rules


def _moves(rests: frozenset[_Rest]) -> dict[frozenset[_Rest], Ranges]:
    """Groups the characters by what is left to match after them."""
    spans = [(*span, rest[1:]) for rest in rests if rest for span in ebnf.ranges_of(rest[0])]
    edges = {0, sys.maxunicode + 1, *(edge for a, b, _ in spans for edge in (a, b + 1))}
    moves: dict[frozenset[_Rest], Ranges] = {}
    for low, end in itertools.pairwise(sorted(edges)):
        if following := frozenset(rest for a, b, rest in spans if a <= low <= b):
            moves.setdefault(following, []).append((low, end - 1))
    return moves


def _roomiest(rests: set[_Rest]) -> frozenset[_Rest]:
    """Of two that differ only in how often their repeats may still run, one takes in the other."""
    alike: dict[_Rest, list[tuple[list[int], _Rest]]] = {}
    for rest in rests:
        room = [int(count) for element in rest for count in _ROOM.findall(element)]
        alike.setdefault(tuple(_ROOM.sub("", e) for e in rest), []).append((room, rest))
    kept = set()
    for group in alike.values():
        most, first = max(group)
        kept |= {first, *(rest for room, rest in group if any(map(operator.gt, room, most)))}
    return frozenset(kept)


class _Expander:
    def __init__(self, rules: dict[str, Rule]) -> None:
        self._rules = rules
        self._steps = 0

    def expand(self, pending: list[_Rest]) -> frozenset[_Rest]:
        """The same texts, with each rest empty or led by one character's class."""
        seen, ready = set[_Rest](), set[_Rest]()
        while pending:
            rest = pending.pop()
            self._steps += 1
            if self._steps > _MOST_STEPS or len(rest) > _LONGEST_REST:
                raise _NoAutomatonError
            if rest == (ANYTHING,):  # It takes in all the others.
                return frozenset([(), (ANYTHING[:-1], ANYTHING)])
            if not rest or rest[0].endswith("]"):
                ready.add(rest)
            elif rest not in seen:
                seen.add(rest)
                pending += [(*option, *rest[1:]) for option in self._options(rest[0])]
        return _roomiest(ready)

    def _options(self, element: str) -> ebnf.Choices:
        if element[0] == '"':
            return [[ebnf.one_of(character) for character in ebnf.text_of(element)]]
        if element[0] == "[":
            return [[], [element[:-1], element]]
        if repeat := ebnf.REPEAT.fullmatch(element):
            name, least, most = repeat[1], int(repeat[2]), int(repeat[3])
            again = [name, f"{name}{{{max(least - 1, 0)}, {max(most - 1, -1)}}}"]
            return ([] if least else [[]]) + ([again] if most else [])
        rule = self._rules.get(element)
        if rule is None or rule.attributes or rule.lookahead or isinstance(rule.body, str):
            raise _NoAutomatonError
        return rule.body
