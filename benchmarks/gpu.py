"""Check endturn on an NVIDIA GPU, and compare its answers and throughput with `vllm serve`'s."""

import argparse
import json
import platform
import statistics
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import openai

from benchmarks import servers
from benchmarks.load import drive
from endturn.core.errors import SetupError
from endturn.launch.gpu import driver_name, has_gpu
from tests.dialects import weather
from tests.support import models
from tests.support.effects import EFFECTS, HOT, WORDS

FRANCE = "What is the capital of France?"
# After its first sentence, the model is nearly as likely to go on as to end the turn.
BRIEFLY = {"logit_bias": {models.END_OF_TURN: 3}}
QUESTIONS = (FRANCE, "Write a poem about the sea.", "How do I sort a list in Python?")


@dataclass(frozen=True)
class Plan:
    flags: tuple
    tolerance: float
    """How much a token's logprob may differ between two runs."""
    tokens: int
    """The length of the answers that are compared or timed."""
    clients: int
    rounds: int
    copies: int
    """How many of each check run at once in the mixed batch."""


# In bfloat16, neighbouring logits of a likely token are 0.125 apart.
ON_A_GPU = Plan(("--gpu-memory-utilization", 0.5), 0.3, tokens=128, clients=128, rounds=5, copies=8)
ON_THE_CPU = Plan(
    ("--dtype", "float32", "--enforce-eager"), 1e-3, tokens=6, clients=2, rounds=1, copies=1
)


class Client:
    """Sends short greedy requests through OpenAI's SDK."""

    def __init__(self, target):
        self._sdk = openai.OpenAI(base_url=f"{target.url}/v1", api_key=servers.KEY, max_retries=0)
        self._model = target.model

    def chat(self, question, *, stream=False, **fields):
        return self._sdk.chat.completions.create(
            model=self._model,
            messages=[{"role": "user", "content": question}],
            stream=stream,
            extra_body={"temperature": 0, "max_tokens": 48, **fields},
        )

    def complete(self, prompt="Red fox", **fields):
        body = {"temperature": 0, "max_tokens": 8, **fields}
        return self._sdk.completions.create(model=self._model, prompt=prompt, extra_body=body)


def chat_ends_with_its_turn(client):
    [choice] = client.chat(FRANCE, **BRIEFLY).choices
    assert choice.finish_reason == "stop", choice
    assert choice.message.content.endswith("Paris."), choice


def stream_ends_with_its_turn(client):
    events = client.chat(FRANCE, stream=True, **BRIEFLY)
    choices = [choice for event in events for choice in event.choices]
    text = "".join(choice.delta.content or "" for choice in choices)
    assert (text.endswith("Paris."), choices[-1].finish_reason) == (True, "stop"), choices


def tool_call_fits_its_schema(client):
    tools = {"tools": [weather.CHAT_TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    [choice] = client.chat(weather.QUESTION, **tools).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather"), choice
    assert json.loads(call.function.arguments) in ({"city": "Paris"}, {"city": "Madrid"}), call


def grammar_holds(client):
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": weather.SCHEMA}}
    [choice] = client.chat(FRANCE, response_format=wanted).choices
    assert json.loads(choice.message.content) in ({"city": "Paris"}, {"city": "Madrid"}), choice


def logprobs_belong_to_their_tokens(client):
    [choice] = client.chat(FRANCE, max_tokens=4, logprobs=True, top_logprobs=3).choices
    entries = choice.logprobs.content
    assert "".join(entry.token for entry in entries) == choice.message.content, choice
    for entry in entries:
        assert len(entry.top_logprobs) == 3, entry
        assert entry.logprob == entry.top_logprobs[0].logprob <= 0, entry


def takes_effect(name, client):
    effect = EFFECTS[name]
    effect.check(partial(client.complete, **{name: effect.value}), client.complete)


def shortfalls(client, **fields):
    """Return how far each sampled token's logprob is below that of the likeliest one."""
    scores = client.complete(**HOT | fields, logprobs=1, ignore_eos=True).choices[0].logprobs
    pairs = zip(scores.top_logprobs, scores.token_logprobs, strict=True)
    return [max(top.values()) - chosen for top, chosen in pairs]


def low_temperature_is_nearly_greedy(client):
    low, high = shortfalls(client, temperature=0.002, top_p=0.9), shortfalls(client)
    assert max(low) < 0.05 < max(high), (low, high)


def nucleus_decays(client):
    decayed = shortfalls(client, top_p_decay=1e-6)
    assert max(decayed[1:]) < 0.05, decayed  # The decay starts after the first token.


def nucleus_resets(client):
    decaying = {**HOT, "allowed_token_ids": WORDS, "top_p_decay": 1e-6}
    [reset], [narrow] = (
        client.complete(**decaying, **more).choices for more in ({"top_p_reset_ids": WORDS}, {})
    )
    assert reset.text != narrow.text, reset


CHECKS = {
    "chat, to the end of the turn": chat_ends_with_its_turn,
    "stream, to the end of the turn": stream_ends_with_its_turn,
    "tool call": tool_call_fits_its_schema,
    "grammar": grammar_holds,
    "logprobs": logprobs_belong_to_their_tokens,
    "bad_words": partial(takes_effect, "bad"),
    "no_repeat_ngram_size": partial(takes_effect, "no_repeat_ngram_size"),
    "temperature under 0.01": low_temperature_is_nearly_greedy,
    "top_p_decay": nucleus_decays,
    "top_p_reset_ids": nucleus_resets,
}


def all_hold_in_one_batch(client, copies):
    """Run all checks at once. Batch rows then change at every step, exposing host/device races."""
    checks = [*CHECKS.values()] * copies
    with ThreadPoolExecutor(len(checks)) as pool:
        list(pool.map(lambda check: check(client), checks))


def graphs_were_captured(target):
    assert "Graph capturing finished" in target.log(), "vLLM's log reports no CUDA graphs"


def answers(client, plan, **fields):
    fields |= {"max_tokens": plan.tokens, "logprobs": True, "top_logprobs": 2}
    return [client.chat(question, **fields).choices[0] for question in QUESTIONS]


def answers_agree(ours, theirs, tolerance):
    for our, their in zip(ours, theirs, strict=True):
        # Only `vllm serve` scores the token that ends the turn.
        for one, other in zip(our.logprobs.content, their.logprobs.content, strict=False):
            assert abs(one.logprob - other.logprob) <= tolerance, (one, other)
            if one.token != other.token:
                best, second = other.top_logprobs
                assert best.logprob - second.logprob <= tolerance, (one, other)
                break  # Rounding has decided a tie, so the rest cannot be compared.
        else:
            assert our.message.content == their.message.content, (our.message, their.message)
            assert our.finish_reason == their.finish_reason, (our.message, our.finish_reason)


def verdict(check, *arguments):
    try:
        check(*arguments)
    except Exception as error:  # A malformed answer can raise anything.
        traceback.print_exc()
        return f"WRONG: {error!r:.200}"
    return "ok"


def throughput(target, plan, **fields):
    """Return the median tokens per second over the rounds, after one warm-up round."""
    load = {"requests": 2 * plan.clients, "clients": plan.clients, "tokens": plan.tokens}
    load |= {"sentences": 1, "ignore_eos": True, **fields}
    _, *runs = (drive(target, **load) for _ in range(plan.rounds + 1))
    return statistics.median(run.tokens_per_s for run in runs)


@contextmanager
def running(name, target):
    print(f"Starting {name}.", file=sys.stderr, flush=True)
    with target:
        target.wait_until_up()
        yield target


def show(name, value):
    print(f"{name:<44}{value}", flush=True)


def run(model, plan):
    """Print each result as it comes, and return whether every answer was right."""
    flags = ("--api-key", servers.KEY, "--max-model-len", 2048, *plan.flags)
    verdicts = []

    def judge(name, check, *arguments):
        verdicts.append(verdict(check, *arguments))
        show(name, verdicts[-1])

    with running("vllm serve", servers.vllm_serve(model, *flags)) as target:
        theirs = answers(Client(target), plan, stop_token_ids=[models.END_OF_TURN])
        baseline = throughput(target, plan)
    with running("endturn", servers.endturn(model, "--engine", "vllm", *flags)) as target:
        client = Client(target)
        if plan is ON_A_GPU:
            judge("CUDA graphs", graphs_were_captured, target)
        for name, check in CHECKS.items():
            judge(name, check, client)
        judge("all of these in one batch", all_hold_in_one_batch, client, plan.copies)
        judge(
            "the answers of vllm serve",
            answers_agree,
            answers(client, plan),
            theirs,
            plan.tolerance,
        )
        show("tokens a second, vllm serve", f"{baseline:,.1f}")
        for name, fields in ("", {}), (", with its processor", {"no_repeat_ngram_size": 3}):
            speed = throughput(target, plan, **fields)
            show(f"tokens a second, endturn{name}", f"{speed:,.1f} ({speed / baseline:.2f} times)")
    return set(verdicts) == {"ok"}


def describe_gpu():
    import torch

    try:
        if not has_gpu(for_vllm=True):
            sys.exit("There is no NVIDIA GPU here. With --cpu, the same checks run on the CPU.")
    except SetupError as error:
        sys.exit(str(error))
    return f"{torch.cuda.get_device_name()}, {driver_name()}, CUDA {torch.version.cuda}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="run on the CPU, with small sizes")
    plan = ON_THE_CPU if parser.parse_args().cpu else ON_A_GPU
    show("Device", describe_gpu() if plan is ON_A_GPU else "the CPU, so speed means nothing")
    packages = ", ".join(f"{name} {version(name)}" for name in ("endturn", "vllm", "torch"))
    show("Versions", f"{packages}, Python {platform.python_version()}")
    show("Load", f"{models.SMOL}, {plan.clients} streams of {plan.tokens} tokens")
    with tempfile.TemporaryDirectory() as folder:
        # Only this copy's template knows the token that ends a turn. `vllm serve` is told it.
        is_right = run(models.with_tools_template(models.write_stale(Path(folder))), plan)
    print("Every answer was right." if is_right else "Some answers were WRONG.")
    sys.exit(0 if is_right else 1)


if __name__ == "__main__":
    main()
