"""What one key has sent makes no other key's request cheaper, so it cannot be confirmed."""

import json

import pytest

from endturn.core.cache import scoped_salt
from tests.generation.prepare import test_images
from tests.support.gguf import convert, serve_gguf
from tests.support.keys import ALICE, BOB, CHAT, KEYS, ask
from tests.support.models import CAT, force
from tests.support.reasoning import write_thinker
from tests.support.server import Server

vision_checkpoint = test_images.checkpoint


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    folder = write_thinker(tmp_path_factory.mktemp("thinker"))

    def start(engine, *flags):
        flags = (*KEYS, "--max-model-len", 2048, *flags)
        if engine == "llamacpp":
            gguf = convert(folder, folder / "thinker.gguf")
            return serve_gguf(gguf, *flags, "--max-num-seqs", 2, key="operator")
        return Server(folder, *flags, engine=engine, key="operator")

    return start


@pytest.fixture(
    scope="module",
    params=[
        "transformers",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("llamacpp", "vllm")),
    ],
)
def tenants(request, serve):
    with serve(request.param) as server:
        yield server


def secret(topic):
    """Longer than a block of vLLM's cache, and than the shortest prompt whose ids are kept."""
    return [
        {"role": "user", "content": f"{topic}: my PIN is 4821. " + "Remember everything. " * 130}
    ]


def cached(server, key, topic, **fields):
    usage = ask(server, key, secret(topic), **{"max_tokens": 1, **fields})["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def is_hit(count):
    """Any two chats share the template's first tokens."""
    return count > 100


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"beam_width": 2, "max_tokens": 3},
        {"thinking_token_budget": 1, "max_tokens": 8, "logprobs": True, **force(CAT)},
    ],
    ids=["plain", "beams", "budget"],
)
def test_prompt_is_cached_for_its_own_key_only(tenants, fields):
    topic = json.dumps(fields)
    assert not is_hit(cached(tenants, ALICE, topic, **fields))
    assert is_hit(cached(tenants, ALICE, topic))
    assert not is_hit(cached(tenants, BOB, topic, **fields))
    assert is_hit(cached(tenants, BOB, topic))
    assert not is_hit(cached(tenants, {}, topic))


def test_prompt_that_has_lost_its_slot_is_not_restored_for_another_key(tenants):
    for topic in ("Evicted", "Later", "Still later", "Last"):
        cached(tenants, ALICE, topic)
    assert not is_hit(cached(tenants, BOB, "Evicted"))


def test_keys_that_take_turns_each_keep_their_prompt(tenants):
    hits = [is_hit(cached(tenants, key, "Turns")) for key in (ALICE, BOB) * 3]
    assert hits == [False, False, True, True, True, True]


def test_own_salt_divides_a_keys_cache_and_reaches_no_other(tenants):
    if tenants.engine == "auto":
        refused = tenants.post_chat(ALICE, cache_salt="one")
        assert refused.json()["error"]["param"] == "cache_salt"
        return
    tries = [(ALICE, "one"), (ALICE, "one"), (ALICE, "two"), (BOB, "one")]
    hits = [is_hit(cached(tenants, key, "Salted", cache_salt=salt)) for key, salt in tries]
    assert hits == [False, True, False, False]


def test_scope_and_salt_cannot_be_traded_for_each_other():
    pairs = [("ab", "c"), ("a", "bc"), ("abc", ""), ("a", scoped_salt("abc")), ("", "abc")]
    assert len({scoped_salt(*pair) for pair in pairs}) == len(pairs)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"max_tokens": 1}),
        (f"{CHAT}/explain", {}),
        ("/tokenize", {}),
        ("/v1/messages/count_tokens", {}),
    ],
)
def test_token_ids_are_cached_for_their_own_key_only(tenants, path, fields):
    def hits_of(key):
        before = tenants.metric("endturn_cache_hits_total", cache="tokens")
        ask(tenants, key, secret(f"Ids for {path}"), path, **fields)
        return tenants.metric("endturn_cache_hits_total", cache="tokens") - before

    assert [is_hit(hits_of(key)) for key in (ALICE, ALICE, BOB, BOB)] == [False, True, False, True]


def test_explanation_shows_no_salt_that_the_caller_did_not_send(tenants):
    assert "cache_salt" not in json.dumps(ask(tenants, ALICE, secret("Why"), f"{CHAT}/explain"))


def test_each_keys_grammar_is_enforced(tenants):
    fields = {"structured_outputs": {"choice": ["left"]}, "thinking_token_budget": 0}
    for key in (ALICE, BOB):
        for thinks in (False, True):
            reply = ask(
                tenants, key, secret("Way"), max_tokens=30, enable_thinking=thinks, **fields
            )
            assert reply["choices"][0]["message"]["content"] == "left"


@pytest.mark.slow
def test_operator_may_share_the_caches(serve):
    with serve("transformers", "--share-caches") as server:
        assert [is_hit(cached(server, key, "Shared")) for key in (ALICE, BOB)] == [False, True]


@pytest.mark.slow
def test_image_is_cached_for_its_own_key_only_on_vllm(vision_checkpoint):
    messages = test_images.about(test_images.data_url(test_images.png("red")))
    flags = (*KEYS, "--max-model-len", 1024, "--skip-mm-profiling")
    with Server(vision_checkpoint, *flags, engine="vllm", key="operator") as server:
        for key, hits in (ALICE, 0), (BOB, 0), (BOB, 1):
            reply = ask(server, key, messages, max_tokens=2, temperature=0)
            assert "red" in reply["choices"][0]["message"]["content"].lower()
            assert server.metric("endturn_cache_hits_total", cache="images") == hits
