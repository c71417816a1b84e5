"""Write the rules for JSON strings that have a length or a pattern.

xgrammar's own rules for them allow no escapes, and therefore no quotes or line breaks. They also
match a pattern against the whole string, where JSON Schema lets it match any part. So each such
string is given to xgrammar as a placeholder that encodes its keywords. We then find the
placeholders in the printed grammar, and replace them with our rules.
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
# `\u` escapes are left out, since a surrogate pair would count as two characters.
_ESCAPES = dict(zip('"\\\b\f\n\r\t', '"\\bfnrt', strict=True))
# An exact count needs a rule for each character, and a rule takes about 15 ms to compile.
_MAX_COUNTED = 32
_FEW_STATES, _FEW_REPEATS = 128, 4


def with_placeholders(schema: Any) -> Any:
    """Replace the patterns and lengths in a schema from `enforceable` with placeholders."""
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


def fill_placeholders(rules: dict[str, Rule]) -> None:
    """Replace each placeholder among the rules with the rules for its string."""
    keywords = {
        name: json.loads(bytes.fromhex(found[1]))
        for name, rule in rules.items()
        if isinstance(rule.body, str) and (found := _PLACEHOLDER.match(rule.body))
    }
    writer = _StringWriter(rules)
    for rule in list(rules.values()):
        match rule.body:
            case [[_, inside, _]] if inside in keywords:  # A placeholder is between two quotes.
                rule.body = [[_QUOTE, writer.to_closing_quote(keywords[inside])]]
    for name in keywords:
        del rules[name]


def keep_other_keys_apart(rules: dict[str, Rule]) -> None:
    """Stop an object's additional keys from repeating the name of a property.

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


def _edges(rules: dict[str, Rule], node: str, head: bytes) -> Iterator[tuple[int, str]]:
    """Yield each code point that leaves a node of a byte trie, and the node that it leads to."""
    for option in rules[node].body:
        if len(option) == 2 and option[0].startswith('"'):
            encoded = head + ebnf.text_of(option[0]).encode("latin-1")
            if not (character := encoded.decode(errors="ignore")):
                yield from _edges(rules, option[1], encoded)
            elif ebnf.subtract([(ord(character), ord(character))], _NEVER_RAW):
                yield ord(character), option[1]


def _placeholder(keywords: dict[str, Any]) -> str:
    return f"endturn{json.dumps(keywords).encode().hex()}"


class _StringWriter:
    """Adds rules for strings. Each includes what follows it, since rule ends slow masks."""

    def __init__(self, rules: dict[str, Rule]) -> None:
        self._rules = rules
        self._names: dict[object, str] = {}

    def to_closing_quote(self, keywords: dict[str, Any]) -> str:
        if "pattern" in keywords:
            return self._pattern(keywords["pattern"])
        low, high = keywords.get("minLength", 0), keywords.get("maxLength", -1)
        return self._repeat(_ANY_CHARACTER, low, high, [_QUOTE])

    def _pattern(self, pattern: str) -> str:
        name = self._name(pattern)
        if name in self._rules:
            return name
        own = _search_rules(pattern, name)
        # Long runs of one class can be counted instead, which compiles sooner.
        max_states = _FEW_STATES if _repeats_only_characters(own) else automaton.MAX_STATES
        if states := automaton.determinize(own, name, max_states):
            names = [name, *(f"{name}.{number}" for number in range(1, len(states)))]
            for rule, state in zip(names, states, strict=True):
                moves = [o for to, r in state.moves.items() for o in _json_forms(r, [names[to]])]
                self._rules[rule] = Rule(_nonempty([[_QUOTE]] * state.is_accepting + moves))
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
                low, high = (0, -1) if element.endswith("*") else (1, 1)
                rest = [self._repeat(ebnf.ranges_of(element.removesuffix("*")), low, high, rest)]
            elif element[0] == '"':  # A literal could name a special token, and a class cannot.
                rest = [*map(ebnf.one_of, ebnf.text_of(element)), *rest]
            else:
                rest = [element, *rest]
        return rest

    def _repeat(self, characters: Ranges, low: int, high: int, rest: list[str]) -> str:
        """Return a rule for `low` to `high` characters and then `rest`. -1 means no limit."""
        name = self._name((low, high, *characters, *rest))
        if name in self._rules:
            return name
        rule = self._rules[name] = Rule([])
        if low > _MAX_COUNTED:
            # xgrammar counts quickly only on a single class, so this part allows no escapes.
            raw = self._name(tuple(characters))
            self._rules[raw] = Rule(_nonempty(_json_forms(characters, []))[:1])
            others = self._repeat(characters, 0, max(high - low, -1), rest)
            rule.body = [[f"{raw}{{{low}, {low}}}", others]]
        elif high > _MAX_COUNTED and not low:
            # `max_chars` counts an escape as two, and applies only where its rule can end.
            budget = self._name((high, *characters))
            run = self._repeat(characters, 0, -1, [])
            self._rules[budget] = Rule([[run]], f"[max_chars={high}]")
            rule.body = [[budget, *rest]]
        elif high:
            others = self._repeat(characters, max(low - 1, 0), max(high - 1, -1), rest)
            rule.body = _nonempty(([] if low else [rest]) + _json_forms(characters, [others]))
        else:
            rule.body = [rest]
        return name

    def _name(self, key: object) -> str:
        return self._names.setdefault(key, f"endturn.string_{len(self._names)}")


def _search_rules(pattern: str, root: str) -> dict[str, Rule]:
    """Return rules for the texts in which the pattern finds a match."""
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


def _json_forms(characters: Ranges, rest: list[str]) -> Choices:
    """Return the choices that match one of the characters as JSON writes it, and then `rest`."""
    raw = ebnf.subtract(characters, _NEVER_RAW)
    letters = [e for c, e in _ESCAPES.items() if any(a <= ord(c) <= b for a, b in characters)]
    options = [[ebnf.class_of(raw), *rest]] if raw else []
    return options + ([[_BACKSLASH, ebnf.one_of(letters), *rest]] if letters else [])


def _repeats_only_characters(rules: dict[str, Rule]) -> bool:
    elements = (element for rule in rules.values() for option in rule.body for element in option)
    repeats = filter(None, map(ebnf.REPEAT.fullmatch, elements))
    return all(
        _one_character(rules[repeat[1]]) for repeat in repeats if int(repeat[3]) > _FEW_REPEATS
    )


def _one_character(rule: Rule) -> Ranges | None:
    match rule.body:
        case [[str(element)]] if element.endswith("]"):
            return ebnf.ranges_of(element)
        case [[str(element)]] if element[0] == '"' and len(text := ebnf.text_of(element)) == 1:
            return [(ord(text), ord(text))]
    return None


def _nonempty(options: Choices) -> Choices:
    if not options:
        raise ValueError("a pattern in it needs a character that cannot be written")
    return options
