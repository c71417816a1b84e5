"""A fingerprint changes with what changes answers, and with nothing else."""

import shutil
from dataclasses import replace

import pytest

from endturn.launch.fingerprint import fingerprint
from endturn.launch.options import ModelOptions


@pytest.fixture
def options(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_bytes(bytes(2**22))
    (tmp_path / "mine.txt").write_text("{{ messages }}")
    template, url = str(tmp_path / "mine.txt"), "http://a:b@localhost:1/v1"
    return ModelOptions(str(tmp_path), chat_template=template, base_url=url)


@pytest.mark.parametrize(
    ("change", "counts"),
    [
        ({"sampling_defaults": {"temperature": 0}}, True),
        ({"chat_template": "{{ messages[0] }}" * 100}, True),
        ({"dtype": "float16"}, True),
        ({"base_url": "http://a:b@localhost:2/v1"}, True),
        ({"lora_modules": [("sql", "/adapters/sql")]}, True),
        ({"engine_flags": ["--enforce-eager", "--quantization", "fp8"]}, True),
        ({"engine_flags": ["--gpu-memory-utilization", "0.5", "-tp=2", "--enforce-eager"]}, False),
        ({"base_url": "http://a:new@localhost:1/v1/?key=new"}, False),
        ({"engine": "vllm", "max_num_seqs": 3, "devices": [1], "add_stop_token": []}, False),
        ({"hf_token": "hf_new", "separates_caches": True, "served_model_name": ["x"]}, False),
    ],
    ids=str,
)
def test_option_counts_only_if_it_changes_answers(options, change, counts):
    assert (fingerprint(replace(options, **change)) != fingerprint(options)) == counts


@pytest.mark.parametrize(
    ("name", "content", "counts"),
    [
        ("model.safetensors", b"\1" * 2**22, True),
        ("model.safetensors", bytes(2**22), False),
        ("generation_config.json", b"{}", True),
        ("mine.txt", b"{{ tools }}", True),
        ("results.json", b"{}", False),
    ],
    ids=["retrained", "copied again", "new defaults", "edited template", "a file beside it"],
)
def test_file_counts_by_its_content(options, tmp_path, name, content, counts):
    before = fingerprint(options)
    (tmp_path / name).write_bytes(content)
    assert (fingerprint(options) != before) == counts


def test_replicas_agree_wherever_their_files_are(options, tmp_path, tmp_path_factory):
    copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("replica") / "model")
    flags = ["--kv-events-config", '{"endpoint": "tcp://*:5558"}', "--enable-sleep-mode"]
    template = str(copy / "mine.txt")
    other = replace(options, model=str(copy), chat_template=template, engine_flags=flags)
    assert fingerprint(other).split()[0] == fingerprint(options).split()[0]
    (copy / "config.json").write_text("{ }")
    assert fingerprint(other).split()[0] != fingerprint(options).split()[0]
