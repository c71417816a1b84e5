"""Write the rules for JSON strings that have a length or a pattern.

xgrammar's own have no escapes, so no quotes or line breaks. They also hold a pattern to the whole
string, where JSON Schema lets it match any part. So xgrammar is shown a placeholder for each such
string, which spells out its keywords and which we find again among the rules.
"""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import xgrammar

from endturn.grammar import automaton, ebnf, patterns
from endturn.grammar.ebnf import Choices, Ranges, Rule

_QUOTE, _BACKSLASH = r'"\""', r'"\\"'
_PLACEHOLDER = re.compile(r'Regex\("endturn([0-9a-f]+)", json_string=true\)')
_ANY_CHARACTER = [(0, sys.maxunicode)]
# xgrammar counts a surrogate's bytes as one character, but they decode to three of U+FFFD.
_NEVER_RAW = [(0, 0x1F), (ord('"'), ord('"')), (ord("\\"), ord("\\")), (0xD800, 0xDFFF)]
# `\u` is left out, since two of those can be one character.
_ESCAPES = dict(zip('"\\\b\f\n\r\t', '"\\bfnrt', strict=True))
# An exact count takes a rule for each character, and a rule some 15 ms to compile.
_MOST_COUNTED = 32
_FEW_STATES, _FEW_TIMES = 128, 4


def with_placeholders(schema: Any) -> Any:
    """Takes a schema from `enforceable`."""
    if not isinstance(schema, dict):
        return schema
    if own := {key: schema[key] for key in ("pattern", "minLength", "maxLength") if key in schema}:
        return {"type": "string", "pattern": _placeholder(own)}
    replaced = dict(schema)
    for keyword, value in schema.items():
        match keyword:
            case "items" | "additionalProperties" | "propertyNames":
                replaced[keyword] = with_placeholders(value)
            case "anyOf" | "prefixItems":
                replaced[keyword] = list(map(with_placeholders, value))
            case "properties" | "$defs":
                replaced[keyword] = {name: with_placeholders(each) for name, each in value.items()}
            case "patternProperties":
                replaced[keyword] = {
                    _placeholder({"pattern": key}): with_placeholders(each)
                    for key, each in value.items()
                }
    return replaced


def fill_placeholders(rules: dict[str, Rule]) -> bool:
    """Whether there were any."""
    keywords = {
        name: json.loads(bytes.fromhex(found[1]))
        for name, rule in rules.items()
        if isinstance(rule.body, str) and (found := _PLACEHOLDER.match(rule.body))
    }
    writer = _Writer(rules)
    for rule in list(rules.values()):
        match rule.body:
            case [[_, inside, _]] if inside in keywords:  # It stands between two quotes.
                rule.body = [[_QUOTE, writer.to_closing_quote(keywords[inside])]]
    for name in keywords:
        del rules[name]
    return bool(keywords)


def keep_other_keys_apart(rules: dict[str, Rule]) -> bool:
    """Stop an object's other keys from repeating a named one. Says whether there were any.

    xgrammar keeps them apart with a trie of the names, which an escape or a character of several
    bytes gets past. So the trie is written again, by characters and without escapes.
    """
    bodies = {}
    for name, rule in rules.items():
        options = rule.body if "_addl_key" in name and not isinstance(rule.body, str) else []
        if rest := next((o[2] for o in options if len(o) == 3 and o[0] == _BACKSLASH), None):
            edges = dict(_edges(rules, name, b""))
            others = ebnf.subtract(_ANY_CHARACTER, [*_NEVER_RAW, *((c, c) for c in edges)])
            bodies[name] = [
                *(option for option in options if option == [_QUOTE]),
                [ebnf.class_of(others), rest],
                *([ebnf.literal(chr(c)), node] for c, node in edges.items()),
            ]
    for name, body in bodies.items():
        rules[name].body = body
    return bool(bodies)


def _edges(rules: dict[str, Rule], node: str, head: bytes) -> Iterator[tuple[int, str]]:
    """Each code point that leads on from a node of a trie of bytes, and the node it leads to."""
    for option in rules[node].body:
        if len(option) == 2 and option[0].startswith('"'):
            spelt = head + ebnf.text_of(option[0]).encode("latin-1")
            if not (character := spelt.decode(errors="ignore")):
                yield from _edges(rules, option[1], spelt)
            elif ebnf.subtract([(ord(character), ord(character))], _NEVER_RAW):
                yield ord(character), option[1]


def _placeholder(keywords: dict[str, Any]) -> str:
    return f"endturn{json.dumps(keywords).encode().hex()}"


class _Writer:
    """Each rule takes in all that follows it, since masks are slow at a rule's end."""

    def __init__(self, rules: dict[str, Rule]) -> None:
        self._rules = rules
        self._names: dict[object, str] = {}

    def to_closing_quote(self, keywords: dict[str, Any]) -> str:
        if "pattern" in keywords:
            return self._pattern(keywords["pattern"])
        least, most = keywords.get("minLength", 0), keywords.get("maxLength", -1)
        return self._repeat(_ANY_CHARACTER, least, most, [_QUOTE])

    def _pattern(self, pattern: str) -> str:
        name = self._name(pattern)
        if name in self._rules:
            return name
        own = _search_rules(pattern, name)
        # Long runs of one class can be counted instead, which compiles sooner.
        most_states = _FEW_STATES if _repeats_only_characters(own) else automaton.MOST_STATES
        if states := automaton.determinize(own, name, most_states):
            names = [name, *(f"{name}.{number}" for number in range(1, len(states)))]
            for rule, state in zip(names, states, strict=True):
                moves = [o for to, r in state.moves.items() for o in _spellings(r, [names[to]])]
                self._rules[rule] = Rule(_some([[_QUOTE]] * state.is_final + moves))
            return name
        for inner, given in own.items():
            assert not isinstance(given.body, str)
            rest = [_QUOTE] if inner == name else []
            self._rules[inner] = Rule([self._sequence(option, rest, own) for option in given.body])
        return name

    def _sequence(self, elements: list[str], rest: list[str], own: dict[str, Rule]) -> list[str]:
        for element in reversed(elements):
            repeat = ebnf.REPEAT.fullmatch(element)
            if repeat and (characters := _one_character(own[repeat[1]])):
                rest = [self._repeat(characters, int(repeat[2]), int(repeat[3]), rest)]
            elif element[0] == "[":
                least, most = (0, -1) if element.endswith("*") else (1, 1)
                rest = [self._repeat(ebnf.ranges_of(element.removesuffix("*")), least, most, rest)]
            elif element[0] == '"':  # As classes, characters name no special token.
                rest = [*map(ebnf.one_of, ebnf.text_of(element)), *rest]
            else:
                rest = [element, *rest]
        return rest

    def _repeat(self, characters: Ranges, least: int, most: int, rest: list[str]) -> str:
        """`most` is -1 for no limit."""
        name = self._name((least, most, *characters, *rest))
        if name in self._rules:
            return name
        rule = self._rules[name] = Rule([])
        if least > _MOST_COUNTED:
            # xgrammar counts quickly only what is one class, which leaves no room for escapes.
            raw = self._name(tuple(characters))
            self._rules[raw] = Rule(_some(_spellings(characters, []))[:1])
            others = self._repeat(characters, 0, max(most - least, -1), rest)
            rule.body = [[f"{raw}{{{least}, {least}}}", others]]
        elif most > _MOST_COUNTED and not least:
            # A budget counts an escape as two. It binds only where its rule can end.
            budget = self._name((most, *characters))
            run = self._repeat(characters, 0, -1, [])
            self._rules[budget] = Rule([[run]], f"[max_chars={most}]")
            rule.body = [[budget, *rest]]
        elif most:
            others = self._repeat(characters, max(least - 1, 0), max(most - 1, -1), rest)
            rule.body = _some(([] if least else [rest]) + _spellings(characters, [others]))
        else:
            rule.body = [rest]
        return name

    def _name(self, key: object) -> str:
        return self._names.setdefault(key, f"endturn.string_{len(self._names)}")


def _search_rules(pattern: str, root: str) -> dict[str, Rule]:
    """Rules for the texts in which the pattern finds a match."""
    rules = {root: Rule(options := [])}
    for number, branch in enumerate(patterns.branches(pattern)):
        prefix = f"{root}.{number}."
        for name, rule in ebnf.parse(str(xgrammar.Grammar.from_regex(branch.regex))).items():
            assert not isinstance(rule.body, str)
            body = [[e if e[0] in '"[' else prefix + e for e in option] for option in rule.body]
            rules[prefix + name] = Rule(body)
            if name == "root":
                before = [] if branch.at_start else [automaton.ANYTHING]
                after = [] if branch.at_end else [automaton.ANYTHING]
                options += [[*before, *option, *after] for option in body]
    return rules


def _spellings(characters: Ranges, rest: list[str]) -> Choices:
    """One of the characters, as JSON writes it."""
    raw = ebnf.subtract(characters, _NEVER_RAW)
    letters = [e for c, e in _ESCAPES.items() if any(a <= ord(c) <= b for a, b in characters)]
    options = [[ebnf.class_of(raw), *rest]] if raw else []
    return options + ([[_BACKSLASH, ebnf.one_of(letters), *rest]] if letters else [])


def _repeats_only_characters(rules: dict[str, Rule]) -> bool:
    elements = (element for rule in rules.values() for option in rule.body for element in option)
    repeats = filter(None, map(ebnf.REPEAT.fullmatch, elements))
    return all(
        _one_character(rules[repeat[1]]) for repeat in repeats if int(repeat[3]) > _FEW_TIMES
    )


def _one_character(rule: Rule) -> Ranges | None:
    match rule.body:
        case [[str(element)]] if element.endswith("]"):
            return ebnf.ranges_of(element)
        case [[str(element)]] if element[0] == '"' and len(text := ebnf.text_of(element)) == 1:
            return [(ord(text), ord(text))]
    return None


def _some(options: Choices) -> Choices:
    if not options:
        raise ValueError("a pattern in it needs a character that cannot be written")
    return options
