"""Find or rewrite the rules that xgrammar accepts but handles badly."""

import os
from collections import defaultdict

from endturn.grammar import ebnf
from endturn.grammar.ebnf import Choices, Rule

_MAX_OPTIONS = 256


def endless_rule(grammar: str) -> str | None:
    """Name a rule that no text can satisfy, since the sampler could never leave it."""
    rules = ebnf.parse(grammar)
    ready: list[str] = []
    waiting: dict[str, list[tuple[str, set[str]]]] = defaultdict(list)
    for name, rule in rules.items():
        # A macro such as a tag dispatch can end without entering the rules that it names.
        for sequence in [[]] if isinstance(rule.body, str) else rule.body:
            needs = {e.partition("{")[0] for e in sequence if "{0," not in e} & rules.keys()
            for needed in needs:
                waiting[needed].append((name, needs))
            if not needs:
                ready.append(name)
    for finished in ready:  # The loop appends each rule that it finds can end.
        rules.pop(finished, None)
        for name, needs in waiting.pop(finished, ()):
            needs.remove(finished)
            if not needs:
                ready.append(name)
    return next(iter(rules), None)


def split_long_choices(grammar: str) -> str:
    """Turn each long choice of literals into a trie, since xgrammar takes quadratic time on it."""
    rules = ebnf.parse(grammar)
    long = [name for name, rule in rules.items() if _is_long(rule)]
    for name in long:  # The loop appends to this list.
        options = rules[name].body
        assert not isinstance(options, str)
        kept: Choices = []
        groups = defaultdict(list)
        for first, *rest in options:
            if first[0] == '"' and (text := ebnf.text_of(first)):
                groups[text[0]].append((text, rest))
            else:
                kept.append([first, *rest])
        for group in groups.values():
            shared = os.path.commonprefix([text for text, _ in group])  # noqa: RUF071
            tails = [[ebnf.literal(text.removeprefix(shared)), *rest] for text, rest in group]
            branch = f"endturn.branch_{len(rules)}"
            rules[branch] = Rule(tails)
            long += [branch] * _is_long(rules[branch])
            kept.append([ebnf.literal(shared), branch])
        rules[name].body = kept
    return ebnf.unparse(rules) if long else grammar


def _is_long(rule: Rule) -> bool:
    is_plain = not (isinstance(rule.body, str) or rule.attributes)
    return is_plain and len(rule.body) > _MAX_OPTIONS
