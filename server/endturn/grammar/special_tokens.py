"""Rewrite a grammar so that it allows a special token only where it names one.

xgrammar matches a token by its text, so any wildcard also matches special tokens. Blanking them in
the vocabulary stops that, but then no grammar can name one. So each wildcard is guarded instead:
the first character of a special token moves to its own rule, with a lookahead that the rest of the
token fails. xgrammar applies a lookahead only within a token that begins in that rule, so ordinary
tokens can still spell any text. Lookaheads apply to masks, and not to `accept_token`.
"""

import bisect
import itertools
import json
import re
from collections.abc import Iterable, Set

import xgrammar

from endturn.grammar import ebnf
from endturn.grammar.constraint import Grammar
from endturn.grammar.ebnf import STRING, Choices, Rule
from endturn.grammar.tags import ARGUMENT_RULE

# A guarded repeat needs a rule for each count, and a rule takes about 30 ms to compile. So a larger
# count of characters uses `max_chars`, and any other repeat over `_MAX_RULES` is left unguarded.
_MAX_COUNTED = 16
_MAX_RULES = 64
_TRIGGER = re.compile(rf"^ +\(({STRING}), ", re.MULTILINE)
_BY_ID = ("Token(", "ExcludeToken(", "TokenTagDispatch(")


class SpecialTokens:
    """The texts of a vocabulary's special tokens, indexed by how they start."""

    def __init__(self, vocabulary: xgrammar.TokenizerInfo, ids: Set[int]) -> None:
        decoded = vocabulary.decoded_vocab
        ordinary = sorted(text for i, text in enumerate(decoded) if i not in ids)
        texts = (decoded[i].decode(errors="ignore") for i in ids if i < len(decoded))
        self.texts = tuple(sorted(text for text in texts if len(text) > 1))
        self.firsts = frozenset(text[0] for text in self.texts)
        self.beginnings = frozenset(text[:n] for text in self.texts for n in range(1, len(text)))
        self.prefixes = frozenset(_unique_prefix(text, ordinary) for text in self.texts)
        """Each special token starts with one of these, and ordinary tokens do not."""

    def named_by(self, text: str) -> str:
        """Return the token that starts `text`, or `text` if it is a token's first 2+ characters."""
        if text[0] not in self.firsts:
            return ""
        if len(text) > 1 and text in self.beginnings:
            return text
        return max(filter(text.startswith, self.texts), key=len, default="")


def guard(grammar: str, special: SpecialTokens) -> Grammar:
    """Return both forms of a grammar, which must be as xgrammar prints it."""
    guarder = _Guarder(ebnf.parse(grammar), special)
    guarded = str(xgrammar.Grammar.from_ebnf(ebnf.unparse(guarder.rewrite())))
    return Grammar(guarded, plain=None if guarder.names_token else grammar)


def _unique_prefix(text: str, ordinary: list[bytes]) -> str:
    for length in range(2, len(text)):
        prefix = text[:length].encode()
        at = bisect.bisect_left(ordinary, prefix)
        if at == len(ordinary) or not ordinary[at].startswith(prefix):
            return text[:length]
    return text


class _Guarder:
    """Guards one grammar's wildcards, and notes whether the grammar names a special token."""

    def __init__(self, rules: dict[str, Rule], special: SpecialTokens) -> None:
        self._given = rules
        self._special = special
        self._rules: dict[str, Rule] = {}
        self._names: dict[object, str] = {}
        self.names_token = False

    def rewrite(self) -> dict[str, Rule]:
        for name, rule in self._given.items():
            if isinstance(rule.body, str):
                body = self._macro(name, rule.body)
            else:
                body = self._choices(rule.body, [])
            self._rules[name] = Rule(body, rule.attributes, rule.lookahead)
        return self._rules | self._lazy_rules()

    def _lazy_rules(self) -> dict[str, Rule]:
        """Return lazy rules and the rules they use, unguarded, since xgrammar must flatten them."""
        names = [name for name, rule in self._given.items() if "lazy" in rule.attributes]
        for name in names:  # The loop appends to this list.
            elements = {e.partition("{")[0] for option in self._given[name].body for e in option}
            names += sorted(elements & self._given.keys() - {*names})
        return {name: self._given[name] for name in names}

    def _macro(self, name: str, macro: str) -> Choices | str:
        if name.startswith(ARGUMENT_RULE):
            return [[self._text_without(ebnf.text_of(re.findall(STRING, macro)[0]))]]
        self.names_token |= macro.startswith(_BY_ID)
        for trigger in map(ebnf.text_of, _TRIGGER.findall(macro)):
            self.names_token |= any(text in trigger for text in self._special.texts)
            self.names_token |= trigger in self._special.beginnings
        if macro.startswith("Regex("):
            self.names_token |= any(text in macro.replace("\\", "") for text in self._special.texts)
        return macro

    def _choices(self, choices: Choices, rest: list[str]) -> Choices:
        return [option for sequence in choices for option in self._sequence(sequence, rest)]

    def _sequence(self, elements: list[str], rest: list[str]) -> Choices:
        """Guard a sequence. A wildcard's rule includes what follows, as rule ends slow masks."""
        options = [rest]
        for is_literal, group in itertools.groupby(reversed(elements), lambda e: e[0] == '"'):
            for element in self._literal(list(group)[::-1])[::-1] if is_literal else group:
                rest = options[0] if len(options) == 1 else [self._rule(options)]
                options = self._element(element, rest)
        return options

    def _literal(self, run: list[str]) -> list[str]:
        """Guard adjacent literals. A special token could otherwise start in one and leak."""
        text = "".join(map(ebnf.text_of, run))
        if self._special.firsts.isdisjoint(text):
            return run
        pieces, at = [], 0
        is_json = _is_json(text)  # A schema's constant never names a special token.
        while at < len(text):
            named = "" if is_json else self._special.named_by(text[at:])
            if named:
                self.names_token = True
                pieces.append(self._rule([self._never_inlined(named)]))
            else:
                is_first = text[at] in self._special.firsts
                pieces.append(self._guarded(text[at]) if is_first else ebnf.literal(text[at]))
            at += len(named) or 1
        return pieces

    def _never_inlined(self, text: str) -> list[str]:
        """Add an empty rule to a literal, or xgrammar inlines it and drops its lookahead."""
        return [ebnf.literal(text), self._rule([[]])]

    def _element(self, element: str, rest: list[str]) -> Choices:
        self.names_token |= element.startswith(_BY_ID)
        if self._is_wildcard(element) and element.endswith("*"):
            return [[self._repeat([[element[:-1]]], 0, -1, rest)]]
        if self._is_wildcard(element):
            firsts = [c for c in sorted(self._special.firsts) if ebnf.matches(element, c)]
            starts = [ebnf.without(element, firsts), *map(self._guarded, firsts)]
            return [[start, *rest] for start in starts if start]
        if unit := self._leaf_body(element):
            return self._choices(unit, rest)
        if (found := ebnf.REPEAT.fullmatch(element)) and (unit := self._leaf_body(found[1])):
            return [[self._repeat(unit, int(found[2]), int(found[3]), rest)]]
        return [[element, *rest]]

    def _is_wildcard(self, element: str) -> bool:
        firsts = self._special.firsts if element[0] == "[" else ()
        return any(ebnf.matches(element.removesuffix("*"), first) for first in firsts)

    def _leaf_body(self, name: str) -> Choices | None:
        """Return a leaf rule's body to inline, which xgrammar cannot do once it has guards."""
        rule = self._given.get(name)
        if rule is None or rule.attributes or isinstance(rule.body, str):
            return None
        elements = list(itertools.chain(*rule.body))
        is_leaf = all(element[0] in '"[' for element in elements)
        return rule.body if is_leaf and any(map(self._needs_guard, elements)) else None

    def _needs_guard(self, element: str) -> bool:
        text = ebnf.text_of(element) if element[0] == '"' else ""
        return self._is_wildcard(element) or not self._special.firsts.isdisjoint(text)

    def _repeat(self, unit: Choices, low: int, high: int, rest: list[str]) -> str:
        """Return a rule for `low` to `high` units and then `rest`. `high` is -1 for no limit."""
        if low <= _MAX_RULES and high > max(low, _MAX_COUNTED) and _is_one_character(unit):
            budgeted = self._rule([[self._repeat(unit, low, -1, [])]], f"[max_chars={high}]")
            return self._rule([[budgeted, *rest]])
        if max(low, high) > _MAX_RULES:
            return self._rule([[f"{self._rule(unit)}{{{low}, {high}}}", *rest]])
        name = self._name((low, high, str(unit), *rest))
        if name not in self._rules:
            self._rules[name] = Rule(options := [] if low else [rest])
            if high:
                following = self._repeat(unit, max(low - 1, 0), max(high - 1, -1), rest)
                options += self._choices(unit, [following])
        return name

    def _guarded(self, first: str) -> str:
        """Return a rule that matches the character, except at the start of a special token."""
        name = self._name(first)
        if name not in self._rules:
            others = self._other_than([p[1:] for p in self._special.prefixes if p[0] == first])
            self._rules[name] = Rule([self._never_inlined(first)], lookahead=f"(={others})")
        # Unless a rule ends another rule, xgrammar may allow any token that passes its lookahead.
        return self._rule([[name]])

    def _other_than(self, prefixes: Iterable[str]) -> str:
        """Return a rule that matches a text up to where it differs from every prefix."""
        tails = {
            first: [prefix[1:] for prefix in group]
            for first, group in itertools.groupby(sorted(prefixes), lambda prefix: prefix[0])
        }
        deeper = [[ebnf.literal(c), self._other_than(t)] for c, t in tails.items() if all(t)]
        return self._rule([[ebnf.one_of(tails, negated=True)], *deeper])

    def _text_without(self, close: str) -> str:
        """Return a rule for any text without `close`, with a state for each partial match."""
        names = [self._name((close, length)) for length in range(len(close))]
        for length, name in enumerate(names):
            reached = {
                c: n for c in sorted(set(close)) if (n := _overlap(close[:length] + c, close))
            }
            moves = [[ebnf.one_of(c), names[n]] for c, n in reached.items() if n < len(close)]
            other = [ebnf.one_of(reached, negated=True), names[0]]
            self._rules[name] = Rule(self._choices([[], other, *moves], []))
        return names[0]

    def _rule(self, options: Choices, attributes: str = "") -> str:
        name = self._name((attributes, *map(tuple, options)))
        self._rules[name] = Rule(options, attributes)
        return name

    def _name(self, key: object) -> str:
        return self._names.setdefault(key, f"endturn.guard_{len(self._names)}")


def _is_one_character(unit: Choices) -> bool:
    return all(
        len(option) == 1 and (option[0].endswith("]") or len(ebnf.text_of(option[0])) == 1)
        for option in unit
    )


def _overlap(text: str, close: str) -> int:
    return max(length for length in range(len(text) + 1) if text.endswith(close[:length]))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
