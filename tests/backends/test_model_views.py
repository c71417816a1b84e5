"""A key's list of models holds for adapters, which only vLLM can serve."""

from types import SimpleNamespace

import pytest

from endturn.backends.models import Models, ServedModel
from endturn.core.errors import NotFoundError


def table(*allowed):
    backend = SimpleNamespace(task="generate", adapters=["ours", "theirs"])
    return Models(ServedModel(backend, ["base", "alias", "any-*"])).limited_to(frozenset(allowed))


@pytest.mark.parametrize(
    ("allowed", "listed", "refused"),
    [
        (["alias"], ["base", "alias"], ["ours", "theirs"]),
        (["ours"], ["ours"], ["base", "alias", "any-1", "theirs"]),
        (["base", "ours"], ["base", "alias", "ours"], ["theirs"]),
        (["not-loaded"], [], ["base", "not-loaded", None]),
    ],
)
def test_adapter_and_its_base_are_each_allowed_only_by_name(allowed, listed, refused):
    models = table(*allowed)
    assert [models.resolve(name).name for name in models.names] == listed
    for name in refused:
        with pytest.raises(NotFoundError) as caught:
            models.resolve(name, "generate")
        assert not any(f"'{other}'" in str(caught.value) for other in refused if other != name)


def test_key_with_only_an_adapter_gets_it_when_it_names_no_model():
    assert table("ours").resolve(None, "generate").adapter == "ours"
