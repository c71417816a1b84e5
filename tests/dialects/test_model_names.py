"""`--served-model-name`, with plain names and patterns."""

import pytest

from endturn.backends.base import Backend
from endturn.backends.models import Models, ServedModel, served_names
from endturn.core.errors import NotFoundError
from tests.support.server import refusal

HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("route", ["chat/completions", "messages"])
def test_reply_carries_the_name_that_a_pattern_let_in(agent_server, route):
    body = {"model": "claude-haiku-4-5", "messages": HI, "max_tokens": 1}
    assert agent_server.http.post(f"/v1/{route}", json=body).json()["model"] == body["model"]


def test_only_plain_names_are_listed_and_the_first_is_the_default(agent_server):
    models = agent_server.client.models
    assert [model.id for model in models.list()] == ["smol"]
    assert models.retrieve("gpt-5.5").id == "gpt-5.5"
    assert agent_server.post_chat().json()["model"] == "smol"


@pytest.mark.parametrize("name", ["claude", "my-claude-3", "gpt-5x5", "claude-" + "x" * 300])
def test_other_names_are_refused_with_the_patterns(agent_server, name):
    response = agent_server.post_chat(model=name)
    assert refusal(response) == (404, "model_not_found", "model")
    assert "'claude-*'" in response.text


def test_model_keeps_its_own_name_when_there_are_only_patterns():
    models = Models(ServedModel(Backend(), served_names(["*"], "org/model")))
    assert (models.names, models.resolve(None).name) == (["org/model"], "org/model")


def test_brackets_are_plain_and_an_adapter_outranks_a_pattern():
    backend = Backend()
    backend.adapters = ("big-tuned",)
    names = served_names(["small[1m]", "big-*", "?[1m]"], "org/model")
    models = Models(ServedModel(backend, names))
    assert models.names == ["small[1m]", "big-tuned"]
    assert [models.resolve(n).adapter for n in ("big-tuned", "x[1m]")] == ["big-tuned", None]
    for name in ("small1", "x1"):
        with pytest.raises(NotFoundError):
            models.resolve(name)
