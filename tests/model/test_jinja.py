"""Our faster rendering matches transformers' own, and keeps its sandbox closed."""

import pytest
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from transformers.utils import chat_template_utils

from endturn.model.chat.jinja import compile_template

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


@pytest.mark.parametrize(
    "options", ["", "ensure_ascii=false", "ensure_ascii=true", "true", "indent=2", "sort_keys=true"]
)
def test_json_is_that_of_transformers(options):
    source = "{% for v in values %}{{ v | tojson(" + options + ") }};{% endfor %}"
    values = ['é<"\n', None, 1e100, float("nan"), {"b": [1, True], "a": {"🦊": ()}}]
    # The comment keeps transformers from sharing the compiled template between the two.
    theirs = chat_template_utils._compile_jinja_template(source + "{# plain #}")
    assert compile_template(source).render(values=values) == theirs.render(values=values)


@pytest.mark.parametrize(
    "expression",
    ["m.pop('role')", "m.__class__.mro()", "loop.__class__.x", "namespace()._Namespace__attrs.x"],
)
def test_what_is_unsafe_stays_refused(expression):
    with pytest.raises(SecurityError):
        compile_template("{% for m in ms %}{{ " + expression + " }}{% endfor %}").render(
            ms=MESSAGES
        )
