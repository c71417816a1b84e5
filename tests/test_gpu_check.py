"""`make test-gpu`, as far as it goes without a GPU."""

import subprocess
import sys

import pytest
from openai.types.chat.chat_completion import Choice

from benchmarks import gpu
from tests.support.server import ROOT, environment, require_vllm


def run(*flags, **env):
    command = [sys.executable, "-m", "benchmarks.gpu", *flags]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment(**env))


def answer(token, logprob, runner_up):
    top = [{"token": token, "logprob": logprob}, {"token": "other", "logprob": runner_up}]
    return Choice(
        index=0,
        finish_reason="length",
        message={"role": "assistant", "content": token},
        logprobs={"content": [{**top[0], "top_logprobs": top}]},
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "agree"),
    [
        (answer("a", -1, -3), answer("a", -1.1, -3), True),
        (answer("a", -1, -1.1), answer("b", -1, -1.1), True),
        (answer("a", -1, -3), answer("b", -1, -3), False),
        (answer("a", -1, -3), answer("a", -2, -3), False),
    ],
    ids=["rounding", "a tie", "another token", "another logprob"],
)
def test_answers_may_differ_only_by_rounding(ours, theirs, agree):
    assert (gpu.verdict(gpu.answers_agree, [ours], [theirs], 0.3) == "ok") == agree


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_fails():
    done = run(CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, "no NVIDIA GPU" in done.stderr) == (1, True), done.stderr


@pytest.mark.slow
def test_same_checks_pass_on_the_cpu():
    require_vllm()
    done = run("--cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("  ok\n") == len(gpu.CHECKS) + 2
    assert "tokens a second, endturn" in done.stdout
