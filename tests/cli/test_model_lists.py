"""`--also`, `models:` and named keys, as settings."""

import pytest

from endturn.core.errors import SetupError
from tests.cli.reports import models_in
from tests.support.server import require_vllm


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "c.yaml").write_text(text)
        return "--config", tmp_path / "c.yaml"

    return write


def test_flags_are_the_first_models_but_for_those_of_the_machine(dry_run):
    flags = ["--engine", "transformers", "--dtype", "half", "--max-model-len", "8K"]
    far = '{"model": "far", "engine": "remote", "base_url": "http://127.0.0.1:1"}'
    flags += ["--trust-remote-code", "--max-images", 3]
    output = dry_run("org/A", "--also", "org/B", *flags, "--also", far)
    names = ("model", "engine", "dtype", "max-model-len", "trust-remote-code", "max-images")
    assert [[model.get(name) for name in names] for model in models_in(output)] == [
        ["org/A", "transformers", "half", "8192", "true", "3"],
        ["org/B", "transformers", "half", None, None, "3"],
        ["far", "remote", "auto", None, None, "3"],
    ]


def test_list_gives_each_its_own_flags_and_devices(dry_run, config):
    require_vllm()
    text = """
    engine: vllm
    enforce-eager: true
    models:
      - &large {model: org/A, devices: [0, 1], tensor-parallel-size: 2, revision: 1.10}
      - {<<: *large, model: '${SECOND}', devices: '2,3', revision: main}
      - {model: org/C, engine: transformers, devices: 4}
      - org/D
    """
    output = dry_run(*config(text), SECOND="org/B")
    assert [(m["model"], m.get("devices"), m.get("revision")) for m in models_in(output)] == [
        ("org/A", "[0, 1]", "1.10"),
        ("org/B", "[2, 3]", "main"),
        ("org/C", "[4]", None),
        ("org/D", None, None),
    ]
    assert "of model 2\n  --enforce-eager\n  --tensor-parallel-size 2\n" in output
    assert "engine of model 3" not in output


def test_variable_lists_models(dry_run):
    output = dry_run("org/A", "--engine", "transformers", ENDTURN_ALSO="org/B,org/C")
    assert [model["model"] for model in models_in(output)] == ["org/A", "org/B", "org/C"]


def test_shares_of_one_gpu_must_fit(dry_run, config):
    require_vllm()
    text = """
    models:
      - {model: org/A, gpu-memory-utilization: 0.7}
      - {model: org/B, gpu-memory-utilization: 0.4, devices: %d}
    """
    assert dry_run(*config(text % 1)).endswith("accepted.\n")
    with pytest.raises(SetupError, match=r"GPU 0 need 1.1 .*0.7 for 'org/A' .* \+ 0.4 for 'org/B'"):
        dry_run(*config(text % 0))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("models: [a, a]", "Two models are named 'a'"),
        ("models: [a, {model: b, lora-modules: a=x}]", "Two models are named 'a'"),
        ("models: []", "models: takes a list"),
        ("models: a", "models: takes a list"),
        ("models: [a, {dtype: half}]", r"models\[1\]: each model is a name"),
        ("models: [[a]]", r"models\[0\]: each model is a name"),
        ("models: [{model: a, dtype: half, dtype: auto}]", "'dtype' is set twice"),
        ("models: [a, {model: b, dtype: tiny}]", r"models\[1\]: dtype: 'tiny' is not one of"),
        ("models: [a, {model: b, port: 1}]", "Model 'b': --port is the server's"),
        ("models: [a, {model: b, max-images: 1}]", "Model 'b': --max-images is the server's"),
        ("models: [a, {model: b, models: [c]}]", "Model 'b': --models is the server's"),
        ("models: [a, {model: b, dtpye: half}]", "Model 'b': --dtpye .* Did you mean '--dtype'"),
        ("models: [a, {model: b, engine: remote}]", "Model 'b': --engine remote needs --base-url"),
        ("models: [a, {model: b, devices: [0, 1]}]", "Model 'b': --devices: several GPUs need"),
        ("models: [a, {model: b, runtime-lora-dir: x}]", "'b': --runtime-lora-dir does not apply"),
        ("models: [a, b]\nmax-model-len: 8", "--max-model-len is set for each model"),
        ("models: [a, b]\napi-server-count: 2", "applies to a server with one model"),
        ("runtime-lora-dir: x\napi-server-count: 2", "needs one front end"),
        ("also: b", "--also adds to a first model"),
        ("named-api-key: {a: SESAME, b: SESAME}", "one key has two names"),
        ("named-api-key: SESAME==", "takes NAME=KEY"),
        ("named-api-key: {a: }", "takes NAME=KEY"),
        ("named-api-key:", "the key is empty"),
    ],
)
def test_mistake_stops_the_start(dry_run, config, text, complaint):
    with pytest.raises(SetupError, match=complaint) as raised:
        dry_run("--engine", "transformers", *config(text))
    assert "SESAME" not in str(raised.value)


def test_named_keys_are_shown_by_name_only(dry_run):
    output = dry_run("--engine", "transformers", ENDTURN_NAMED_API_KEY="a=SESAME=,b=SESAME2")
    assert '["a=<hidden>", "b=<hidden>"]' in output
    assert "SESAME" not in output
