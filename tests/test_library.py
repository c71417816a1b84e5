"""endturn from Python."""

import asyncio
import subprocess
import sys

import pytest

import endturn
from tests.support.models import CAT, DOG, SMOL
from tests.support.server import environment, require_vllm

DEFAULTS = endturn.GenerationParams(
    max_new_tokens=100, temperature=0.7, top_p=0.9, frequency_penalty=0.1, presence_penalty=0.1,
    stop=["END"], logit_bias={2: -100}, min_p=0.05,
)  # fmt: skip
FRANCE = "What is the capital of France?"
GREEDY = endturn.GenerationParams(temperature=0, logit_bias={2: 0})


@pytest.fixture(scope="module")
def model():
    with endturn.Model(SMOL, engine="transformers", defaults=DEFAULTS) as opened:
        yield opened


def test_call_overrides_the_defaults_that_it_names(model):
    answer = model.generate(FRANCE, GREEDY)
    assert (answer.text, answer.finish_reason) == ("The capital of France is Paris.", "stop")
    # The default bias against the end token still holds here.
    assert model.generate(FRANCE, temperature=0, max_completion_tokens=10).finish_reason == "length"


def test_answer_equals_the_servers(model, transformers_server):
    fields = DEFAULTS.model_dump(exclude_unset=True) | {"seed": 3, "max_tokens": 10}
    served = transformers_server.chat("Tell a story.", **fields)
    answer = model.generate([{"role": "user", "content": "Tell a story."}], seed=3, max_tokens=10)
    assert answer.text == served.choices[0].message.content
    assert answer.usage.prompt_tokens == served.usage.prompt_tokens


def test_many_answers_keep_their_order_and_show_progress(model, capsys):
    questions = [f"What is the capital of {land}?" for land in ("France", "Spain", "Italy")]
    answers = model.generate_many(questions, GREEDY, max_tokens=6, concurrency=2)
    assert [answer.text.split()[-1] for answer in answers] == ["Paris", "Madrid", "Rome"]
    assert "3/3" in capsys.readouterr().err


def test_failure_among_many_names_its_conversation(model):
    with pytest.raises(endturn.RequestError, match="prompt is too long") as refused:
        model.generate_many(["Hi", " word" * 9000], progress=False)
    assert refused.value.__notes__ == ["In conversation 1."]


def test_stream_works_inside_a_running_loop_as_in_a_notebook(model):
    async def cell():
        return "".join(chunk.text for chunk in model.stream(FRANCE, GREEDY))

    assert asyncio.run(cell()) == "The capital of France is Paris."


def test_text_is_completed_without_a_template(model):
    answer = model.complete([DOG], logit_bias={CAT: 100}, max_tokens=2)
    assert (answer.text, answer.usage.prompt_tokens) == (" cat cat", 1)


def test_unsupported_parameter_warns_or_raises(model, tiny_checkpoint):
    params = endturn.GenerationParams(pad_id=0, temprature=1, max_tokens=1)
    assert {"min_p", "max_new_tokens"} <= model.supported_params()
    assert "pad_id" not in model.supported_params()
    with pytest.warns(endturn.IgnoredParameterWarning, match="temprature, pad_id") as caught:
        model.generate("Hi", params)
    assert caught[0].filename == __file__
    strict = endturn.Model(str(tiny_checkpoint), engine="transformers", on_unsupported="error")
    with strict, pytest.raises(endturn.RequestError, match="Did you mean 'temperature'"):
        strict.generate("Hi", params)
    with pytest.raises(endturn.SetupError, match="closed"):
        strict.generate("Hi")


def test_misspelt_option_is_named():
    with pytest.raises(endturn.SetupError, match="Did you mean 'max_model_len'"):
        endturn.Model(SMOL, max_model_length=8)


def test_options_are_parsed_as_the_flags_are(tiny_checkpoint):
    options = {"engine": "transformers", "add_stop_token": "<|im_start|>", "max_model_len": "1k"}
    with endturn.Model(str(tiny_checkpoint), **options) as tiny:
        # The first is the letter e, which is one of the stop token's characters.
        answers = [tiny.complete("Hi", logit_bias={id: 100}, max_tokens=2) for id in (85, 1)]
        assert [answer.finish_reason for answer in answers] == ["length", "stop"]
        assert answers[0].text == "ee"
        with pytest.raises(endturn.RequestError, match=r"1,?000"):
            tiny.complete([DOG] * 1001)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": "long"}, "max_model_len: 'long' is not a positive count"),
        ({"engine": "tgi"}, "engine: 'tgi' is not one of auto, vllm"),
        ({"trust_remote_code": "maybe"}, "trust_remote_code: 'maybe' is neither true nor false"),
        ({"dtype": ["half"]}, "dtype: takes one value"),
    ],
)
def test_bad_value_of_an_option_is_named(options, message):
    with pytest.raises(endturn.SetupError, match=message):
        endturn.Model("/absent", **options)


def test_reasoning_parser_plugin_is_loaded(tmp_path):
    require_vllm()
    (tmp_path / "plugin.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(endturn.SetupError, match="/absent"):
        endturn.Model("/absent", reasoning_parser_plugin=str(tmp_path / "plugin.py"))
    assert (tmp_path / "ran").exists()


@pytest.mark.slow
def test_script_runs_on_vllm(tmp_path, stale_checkpoint):
    require_vllm()
    script = tmp_path / "job.py"
    script.write_text(
        "import endturn\n"
        "if __name__ == '__main__':\n"
        f"    with endturn.Model({str(stale_checkpoint)!r}, engine='vllm', dtype='float32',\n"
        "                       engine_flags=['--enforce-eager']) as model:\n"
        f"        print(repr(model.generate({FRANCE!r}, temperature=0).text))\n"
    )
    result = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, env=environment()
    )
    assert (result.returncode, "'The capital of France is Paris.'" in result.stdout) == (0, True), (
        result.stderr
    )


def test_model_field_is_checked_as_over_http(model):
    assert model.generate("Hi", model=SMOL, max_tokens=1).usage.completion_tokens == 1
    with pytest.raises(endturn.RequestError, match="'other' is not served here") as refused:
        model.generate("Hi", model="other")
    assert (refused.value.status, refused.value.code) == (404, "model_not_found")
