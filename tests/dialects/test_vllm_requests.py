"""Chat and completion requests that only vLLM's API has, or that it reads in a way of its own."""

import pytest

from tests.support.models import CAT, DOG, END_OF_TURN, START_OF_TURN, VOCAB_SIZE, force
from tests.support.server import Server, refusal

ERROR = {"X-Endturn-On-Unsupported": "error"}
BATCH = "/v1/chat/completions/batch"


def user(text):
    return {"role": "user", "content": text}


PREFILLED = [user("Name a pet."), {"role": "assistant", "content": "I like my"}]
CONTINUE = {"continue_final_message": True, "echo": True, "max_tokens": 2, **force(CAT)}


def ignored(reply):
    assert reply.status_code == 200, reply.text
    return reply.headers.get("x-endturn-ignored")


def answers(reply):
    assert reply.status_code == 200, reply.text
    return [choice["message"]["content"] for choice in reply.json()["choices"]]


def test_chat_echo_puts_the_continued_message_before_each_choice(transformers_server):
    reply = transformers_server.post_chat(ERROR, messages=PREFILLED, n=2, **CONTINUE)
    assert answers(reply) == ["I like my cat cat"] * 2
    stream = transformers_server.chat(PREFILLED, stream=True, **CONTINUE)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "I like my cat cat"


def test_chat_echo_with_logprobs_scores_the_prompt_and_never_repeats_a_question(
    transformers_server,
):
    reply = transformers_server.post_chat(ERROR, echo=True, logprobs=True, **force(CAT))
    assert answers(reply) == [" cat"]
    assert len(reply.json()["prompt_logprobs"]) == reply.json()["usage"]["prompt_tokens"]


def test_echo_of_a_truncated_chat_cannot_be_multiplied_without_bound(transformers_server):
    text = " cat" * 70_000
    messages = [user("Go on."), {"role": "assistant", "content": text}]
    fields = {"messages": messages, "truncate_prompt_tokens": 8, **CONTINUE}
    assert answers(transformers_server.post_chat(n=2, **fields)) == [text + " cat cat"] * 2
    reply = transformers_server.post_chat(n=128, **fields)
    assert refusal(reply) == (400, "limit_exceeded", "echo")


def test_more_than_a_hundred_stop_token_ids_are_applied(transformers_server):
    ids = [*range(1000, 1110), CAT]
    reply = transformers_server.post_chat(stop_token_ids=ids, max_tokens=3, **force(CAT))
    assert reply.json()["choices"][0]["stop_reason"] == CAT


def test_echo_of_token_ids_keeps_special_tokens_at_their_offsets(transformers_server):
    ids = [START_OF_TURN, CAT, END_OF_TURN]
    [choice] = transformers_server.complete(ids, echo=True, max_tokens=0, logprobs=0).choices
    assert choice.text == "<|im_start|> cat<|im_end|>"
    assert choice.logprobs.text_offset == [0, 12, 16]


@pytest.mark.parametrize(("older", "newer"), [(5, 2), (1, 3)])
def test_newer_token_limit_wins_and_the_other_is_named(transformers_server, older, newer):
    limits = {"max_tokens": older, "max_completion_tokens": newer}
    reply = transformers_server.post_chat(ERROR, **limits, **force(CAT))
    assert (answers(reply), ignored(reply)) == ([" cat" * newer], "max_tokens")


def test_bias_past_100_counts_as_100(transformers_server):
    """Unclamped, the larger bias would win both times."""
    found = [
        transformers_server.complete("cat cat cat", max_tokens=1, logit_bias=bias).choices[0].text
        for bias in ({CAT: 100, DOG: 10**30}, {CAT: -1e300, DOG: 20})
    ]
    assert found == [" cat", " dog"]


@pytest.mark.parametrize("chosen", [DOG, 777])
def test_chosen_tokens_are_listed_once_beside_the_sampled_one(server, chosen):
    fields = {"logprobs": True, "top_logprobs": 5, "return_tokens_as_token_ids": True}
    reply = server.post_chat(logprob_token_ids=[CAT, 777, CAT], **fields, **force(chosen))
    assert ignored(reply) == "top_logprobs"
    [place] = reply.json()["choices"][0]["logprobs"]["content"]
    listed = [each["token"] for each in place["top_logprobs"]]
    assert listed == [f"token_id:{i}" for i in dict.fromkeys([chosen, CAT, 777])]


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": False},
        {"beam_width": 2},
        {"max_tokens": 0},
        {"logprob_token_ids": [VOCAB_SIZE]},
        {"logprob_token_ids": list(range(129))},
    ],
)
def test_tokens_that_cannot_be_scored_are_refused_by_name(transformers_server, fields):
    body = {"logprobs": True, "logprob_token_ids": [CAT]} | fields
    assert refusal(transformers_server.post_chat(**body))[::2] == (400, "logprob_token_ids")


@pytest.mark.parametrize("count", [21, -1])
@pytest.mark.parametrize("name", ["logprobs", "prompt_logprobs"])
def test_more_alternatives_than_the_flag_allows_are_refused(transformers_server, name, count):
    reply = transformers_server.http.post("/v1/completions", json={"prompt": "Hi", name: count})
    assert refusal(reply) == (400, "invalid_value", name)
    assert "--max-logprobs" in reply.text


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_max_logprobs_allows_up_to_the_whole_vocabulary(tiny_checkpoint, engine):
    def listed(count, **fields):
        reply = server.post_chat(logprobs=True, top_logprobs=count, **fields).json()
        return len(reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"])

    with Server(tiny_checkpoint, "--max-logprobs", "-1", engine=engine) as server:
        assert [listed(30), listed(30, beam_width=2), listed(-1)] == [30, 30, VOCAB_SIZE]
        too_many = server.post_chat(logprobs=True, top_logprobs=VOCAB_SIZE + 1)
        assert refusal(too_many)[::2] == (400, "top_logprobs")


def check_min_tokens_with_a_grammar(server):
    fields = {"max_tokens": 12, "min_tokens": 4, "logit_bias": {END_OF_TURN: 100, CAT: 50}}
    longer = server.post_chat(structured_outputs={"regex": "( cat)+"}, **fields)
    assert (answers(longer), ignored(longer)) == ([" cat" * 4], None)
    short = server.post_chat(structured_outputs={"choice": [" cat"]}, **fields)
    assert (answers(short), ignored(short)) == ([" cat"], "min_tokens")
    assert short.json()["choices"][0]["finish_reason"] == "stop"


def test_min_tokens_holds_until_the_grammar_is_complete_and_is_named_if_cut_short(server):
    check_min_tokens_with_a_grammar(server)


def test_constrained_stream_is_told_beforehand_that_min_tokens_may_not_hold(transformers_server):
    fields = {"structured_outputs": {"choice": ["a"]}, "min_tokens": 4, "max_tokens": 8}
    assert ignored(transformers_server.post_chat(stream=True, **fields)) == "min_tokens"


def test_min_tokens_never_forces_a_second_call(vllm_server):
    tools = [{"type": "function", "function": {"name": "ring"}}]
    fields = {"tools": tools, "tool_choice": "required", "min_tokens": 50, "max_tokens": 60}
    reply = vllm_server.post_chat(temperature=0, **fields, **force(END_OF_TURN))
    assert ignored(reply) == "min_tokens"
    assert len(reply.json()["choices"][0]["message"]["tool_calls"]) == 1


def test_response_format_can_be_a_structural_tag(transformers_server):
    def ask(**tag):
        format = {"type": "structural_tag", **tag}
        return transformers_server.post_chat(ERROR, response_format=format, max_tokens=8)

    assert answers(ask(format={"type": "const_string", "value": "tide"})) == ["tide"]
    legacy = {"structures": [{"begin": "<f>", "schema": {}, "end": "</f>"}], "triggers": ["<f"]}
    assert ask(**legacy).status_code == 200
    assert refusal(ask())[::2] == (400, "response_format.format")
    assert refusal(ask(format={"type": "unheard of"}))[::2] == (400, "response_format")


def test_tokenize_serves_a_prompt_that_comes_with_a_chats_switch(transformers_server):
    body = {"prompt": " cat", "add_generation_prompt": True}
    reply = transformers_server.http.post("/tokenize", json=body)
    assert (ignored(reply), reply.json()["tokens"]) == ("add_generation_prompt", [CAT])


def test_text_parts_may_be_bare_strings_or_have_the_responses_apis_types(transformers_server):
    def tokens(question, answer):
        messages = [user(question), {"role": "assistant", **answer}, user("Why?")]
        reply = transformers_server.http.post("/tokenize", json={"messages": messages})
        assert reply.status_code == 200, reply.text
        return reply.json()["tokens"]

    question = ["Name", {"type": "input_text", "text": "a pet."}]
    answer = [{"type": "thinking", "thinking": "Hm."}, {"type": "output_text", "text": "A cat."}]
    usual = tokens("Name\na pet.", {"reasoning": "Hm.", "content": "A cat."})
    assert tokens(question, {"content": answer}) == usual


def test_each_chat_of_a_batch_gets_the_answer_that_it_gets_alone(transformers_server):
    chats = [[user("What is the capital of France?")], [user("Count to five.")], PREFILLED]
    fields = {"temperature": 0, "max_tokens": 4, "echo": True, "return_token_ids": True}
    alone = [transformers_server.post_chat(messages=chat, **fields).json() for chat in chats]
    batch = transformers_server.http.post(BATCH, json={"messages": chats, **fields}).json()
    assert [choice["index"] for choice in batch["choices"]] == [0, 1, 2]
    for choice, single in zip(batch["choices"], alone, strict=True):
        assert choice["message"] == single["choices"][0]["message"]
        assert choice["prompt_token_ids"] == single["prompt_token_ids"]
    assert batch["usage"]["total_tokens"] == sum(each["usage"]["total_tokens"] for each in alone)


def test_choices_of_a_batch_are_numbered_chat_by_chat(transformers_server):
    other = [user("Hi"), {"role": "assistant", "content": "A"}]
    body = {"messages": [PREFILLED, other], "n": 2, **CONTINUE}
    reply = transformers_server.http.post(BATCH, json=body)
    assert answers(reply) == ["I like my cat cat"] * 2 + ["A cat cat"] * 2


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [user("Hi")]}, "messages[0]"),
        ({"messages": [[user("Hi")], []]}, "messages[1]"),
        ({"messages": [[user("Hi")], [user(" word" * 9000)]]}, "messages[1]"),
        ({"messages": [[user("Hi")], [user("Hi") | {"nmae": "x"}]]}, "messages[1][0].nmae"),
        ({"messages": [[user("Hi")]] * 100, "n": 100}, "messages"),
        ({"stream": True}, "stream"),
        ({"n": 16, "max_tokens": 8000, "logprobs": True, "top_logprobs": 20}, "logprobs"),
    ],
)
def test_batch_is_refused_by_name_and_its_chats_share_the_limits(
    transformers_server, fields, param
):
    body = {"messages": [[user("Hi")]] * 2, "max_tokens": 1} | fields
    assert refusal(transformers_server.http.post(BATCH, json=body))[::2] == (400, param)
