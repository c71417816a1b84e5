"""Which servers have a batch's models."""

from types import SimpleNamespace

import pytest

from endturn.backends.models import Models, ServedModel
from endturn.batches.models import Offer, needs_of


def server(**models):
    """Each name's value is its fingerprint, which other names or patterns may follow."""
    backend = SimpleNamespace(task="generate", adapters=())
    given = ((name, *value.split(",")) for name, value in models.items())
    served = (ServedModel(backend, [name, *more], digest) for name, digest, *more in given)
    return Offer(Models(*served), "generate")


@pytest.mark.parametrize(
    ("names", "first", "other", "lacking"),
    [
        (["a"], server(a="1", b="2"), server(a="1", b="changed", c="3"), []),
        (["a", "b"], server(a="1", b="2"), server(a="1", b="changed"), ["b"]),
        (["b"], server(a="1", b="2"), server(a="1"), ["b"]),
        (["a"], server(a="same here"), server(a="same there"), []),
        (["gpt-5"], server(a="1,gpt-*"), server(b="2,gpt-*"), ["gpt-5"]),
        ([""], server(a="1"), server(b="2"), [""]),
        ([""], server(a="1"), server(b="2", a="1"), []),
        (["typo"], server(a="1"), server(b="2"), []),
    ],
)
def test_only_the_models_that_the_lines_name_count(names, first, other, lacking):
    needs = needs_of(names, first.fingerprints())
    assert (first.lacking(needs), other.lacking(needs)) == ([], lacking)


def test_line_that_names_no_model_keeps_its_own_beside_a_new_one():
    assert server(b="2", a="1").name_for("", "1") == "a"


def test_batch_of_an_older_format_keeps_its_model():
    needs = needs_of(["", "a"], {"a": "here"})
    assert server(a="any here").lacking(needs) == []
    assert server(a="any other").lacking(needs) == ["", "a"]
