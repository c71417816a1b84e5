"""Random requests, and the rule for one row of logits that the batched processors must equal."""

import torch
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from endturn.core.params import GenerationParams
from endturn.engines.base import EngineRequest
from endturn.engines.logits import NEVER, Bans, Narrowing, is_greedy
from endturn.engines.vllm.sampling import to_sampling_params

VOCAB_SIZE = 24


def request(prompt=(1, 2, 3), runs=(), **params):
    return EngineRequest([*prompt], GenerationParams(**params), 9, frozenset(), banned_runs=runs)


def random_request(rng):
    """Return a request and its answer so far, from so few tokens that every rule often matches."""

    def tokens(count):
        return rng.choices([0, 1, 2, VOCAB_SIZE - 1][: rng.randint(1, 4)], k=count)

    params = {
        "temperature": rng.choice([0, 1e-6, 2e-5, 0.003, 0.5, 1.5]),
        "min_p": rng.choice([0, 0.05, 1]),
        "top_k": rng.choice([-1, 0, 3, 2**31 - 1]),
        "top_p": rng.choice([0.3, 0.9, 1]),
        "top_p_decay": rng.choice([1, 1, 0.7, 0.95]),
        "top_p_min": rng.choice([1e-6, 0.5]),
        "top_p_reset_ids": tokens(rng.randint(0, 2)),
        "no_repeat_ngram_size": rng.choice([0, 0, 0, 1, 2, 3, 9, 10, 18, 128]),
    }
    runs = tuple(tuple(tokens(rng.randint(2, 5))) for _ in range(rng.choice([0, 0, 1, 6])))
    return request(tokens(rng.randint(1, 24)), runs, **params), tokens(rng.randint(0, 30))


def random_logits(rng, sequences):
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    logits = torch.randn(len(sequences), VOCAB_SIZE, generator=generator)
    for row, sequence in zip(logits, sequences, strict=True):
        row *= sequence.params.temperature or 1  # Unscaled, a low temperature leaves one token.
        if rng.random() < 0.3:  # A grammar leaves few tokens, and the bans may cover them all.
            row[rng.randint(1, 3) :] = NEVER
    return logits


def by_the_rule(logits, sequence, history):
    history, prompt_length = torch.tensor(history), len(sequence.prompt_ids)
    if bans := Bans.of(sequence):
        logits = bans.apply(logits, history, prompt_length)
    if not is_greedy(sequence.params):
        logits = Narrowing.of(sequence.params).apply(logits, history[prompt_length:])
    return logits


def assert_follows_the_rule(processed, logits, sequence, history):
    """Finish the row with the steps that are left to vLLM, and compare the distributions."""
    params = to_sampling_params(sequence, blanks=False)
    if params.temperature:
        processed = Narrowing(params.temperature, params.min_p, 0, 1, 1, 1, ()).apply(processed, [])
        top_k = min(params.top_k, VOCAB_SIZE) if params.top_k > 0 else VOCAB_SIZE
        limits = torch.tensor([top_k]), torch.tensor([params.top_p])
        [processed] = apply_top_k_top_p_pytorch(processed[None], *limits)
    expected = by_the_rule(logits, sequence, history)
    torch.testing.assert_close(processed.softmax(0), expected.softmax(0))
