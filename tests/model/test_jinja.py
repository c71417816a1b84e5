"""Our faster rendering matches transformers' own, and keeps its sandbox closed."""

import pytest
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from endturn.model.chat.template import compile_template

MESSAGES = [{"role": "user", "items": 1, "_x": 2}, {"role": None}]


@pytest.mark.parametrize(
    "expression",
    [
        *("m.role", "m.absent is defined", "m._x", "m.items is callable", "m.get('role')"),
        *("loop.last", "loop.previtem", "loop.cycle(1, 2)", "loop._length", "ns.a", "ns.b"),
    ],
)
def test_values_are_those_of_the_sandbox(expression):
    source = "{% set ns = namespace(a=1) %}{% for m in ms %}{{ " + expression + " }};{% endfor %}"
    expected = ImmutableSandboxedEnvironment().from_string(source).render(ms=MESSAGES)
    assert compile_template(source).render(ms=MESSAGES) == expected


@pytest.mark.parametrize("expression", ["m.pop('role')", "m.__class__.mro()", "loop.__class__.x"])
def test_what_is_unsafe_stays_refused(expression):
    with pytest.raises(SecurityError):
        compile_template("{% for m in ms %}{{ " + expression + " }}{% endfor %}").render(
            ms=MESSAGES
        )
