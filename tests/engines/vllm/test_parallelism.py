"""vLLM's kinds of parallelism, with our stop set and our logits processor in every worker."""

import pytest

from tests.http.load import run_all
from tests.support import models
from tests.support.models import CAT, DOG, END_OF_TURN, force
from tests.support.server import FAST_VLLM, Server

pytestmark = pytest.mark.slow

MODES = {
    "tensor": ["--tensor-parallel-size", 2],
    # The CPU build allocates a stage's buffers only in the warm-up, which --enforce-eager skips.
    "pipeline": [
        *("--pipeline-parallel-size", 2, "--no-enforce-eager"),
        *("--compilation-config", '{"mode": 2, "backend": "eager"}'),
    ],
    "data": ["--data-parallel-size", 2],
    "front ends": ["--api-server-count", 2],
}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def divisible_stale(tmp_path_factory):
    """SmolLM2's nine heads cannot be halved, so this has its stale configs on other weights."""
    shape = {
        "num_hidden_layers": 2,
        "hidden_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    return models.forget_end_of_turn(
        models.write_tiny(tmp_path_factory.mktemp("divisible"), **shape)
    )


@pytest.mark.parametrize("mode", MODES)
def test_mode_stops_and_applies_our_processor(divisible_stale, mode):
    async def ask(session):
        answers = []
        ngrams = {"logit_bias": {CAT: 100, DOG: 60}, "no_repeat_ngram_size": 2}
        for fields in force(END_OF_TURN), ngrams:
            body = {"prompt": "cat", "max_tokens": 4, "temperature": 0, **fields}
            async with session.post("/v1/completions", json=body) as reply:
                [choice] = (await reply.json())["choices"]
                answers.append((choice["text"], choice["finish_reason"]))
        return tuple(answers)

    flags = [*MODES[mode], "--max-model-len", 256]
    with Server(
        divisible_stale, *flags, engine="vllm", command=FAST_VLLM, env=ONE_THREAD
    ) as server:
        assert "<|im_end|> (id 2) from chat_template\n" in server.log
        assert set(run_all(server, [ask] * 16)) == {(("", "stop"), (" cat cat dog cat", "length"))}
        server.process.terminate()
        assert server.process.wait(timeout=60) == 0
