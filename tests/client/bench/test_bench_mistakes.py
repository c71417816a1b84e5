"""A mistake in the config or the data gets one line, before any load is sent."""

import pytest

from tests.support.server import endturn

GENERATED = "datasets: [{prompt_tokens: 4}]\n"
CONFIGS = {
    "model_params: {temprature: 1}": "model_params.temprature: unknown key. Did you mean 'temper",
    "settings: {load_pattern: {type: poisson, target_qs: 1}}": "Did you mean 'target_qps'?",
    "settings: {load_pattern: {type: burst}}": "'concurrency', not \"burst\"",
    "model_params: {top_p: 7}": "model_params.top_p: must be less than or equal to 1, not 7",
    "model_params: {name: '<MODEL>'}": "replace the placeholder",
    "name: a\nname: b": "line 3 is not valid YAML: 'name' is set twice",
    "endpoint_config: {api_key: 'sesame}": "is not valid YAML",
    "endpoint_config: {api_key:sesame}": "Did you mean 'api_key'?",
    "endpoint_config: sesame": "endpoint_config: must hold lines",
}
DATA = [
    ("rows.jsonl", '{"promt": "a"}\n', "no column 'prompt', only 'promt'"),
    ("rows.jsonl", '{"prompt": "a"}\n\n{"prompt": "b", "n": 0}\n', "line 3: n: must be greater"),
    ("rows.csv", "prompt\nHello, world\n", "line 2 has 2 cells"),
    ("rows.csv", 'prompt\n"a\nb\n', "line 2 is not CSV"),
]


def refusal(recorder, folder, *arguments):
    result = endturn("bench", *arguments, "--url", recorder.url, "--report-dir", folder)
    assert (result.returncode, result.stdout, recorder.bodies) == (2, "", [])
    [line] = result.stderr.splitlines()
    assert "sesame" not in line
    return line


@pytest.mark.parametrize(("config", "message"), CONFIGS.items())
def test_a_mistake_in_the_config_is_named(recorder, tmp_path, config, message):
    (tmp_path / "c.yaml").write_text(GENERATED + config)
    assert message in refusal(recorder, tmp_path, tmp_path / "c.yaml")


@pytest.mark.parametrize(("name", "content", "message"), DATA)
def test_a_mistake_in_the_data_is_named(recorder, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    assert message in refusal(recorder, tmp_path, "--dataset", tmp_path / name)
