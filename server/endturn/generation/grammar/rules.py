"""Find rules that no text can satisfy. xgrammar compiles them, and then strands the sampler."""

import re
from collections import defaultdict

_RULE = re.compile(r"^([\w.-]+)(?:\[[^\n]*?\])? ::= (.*)$", re.MULTILINE)
_TERMINAL = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]')
_NEEDED = re.compile(r"(?<![\w.-])([A-Za-z_][\w.-]*+)(?!\{0,)")


def endless_rule(ebnf: str) -> str | None:
    """Takes a grammar as xgrammar prints it: a line a rule, each a choice of flat sequences."""
    rules = dict(_RULE.findall(ebnf))
    ready: list[str] = []
    waiting: dict[str, list[tuple[str, set[str]]]] = defaultdict(list)
    for name, body in rules.items():
        # A macro such as a tag dispatch can end without entering the rules that it names.
        choices = _TERMINAL.sub("", body).partition("(=")[0] if body.startswith("(") else ""
        for sequence in choices.split("|"):
            needs = {rule for rule in _NEEDED.findall(sequence) if rule in rules}
            for rule in needs:
                waiting[rule].append((name, needs))
            if not needs:
                ready.append(name)
    for finished in ready:  # The list grows as rules are freed.
        rules.pop(finished, None)
        for name, needs in waiting.pop(finished, ()):
            needs.remove(finished)
            if not needs:
                ready.append(name)
    return next(iter(rules), None)
