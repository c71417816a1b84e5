"""Which of a server's models an option reaches."""

import json
import tempfile
from pathlib import Path

import pytest

from endturn.core.errors import SetupError
from tests.cli.reports import models_in
from tests.support.server import endturn, require_vllm

REMOTE = {"model": "far", "engine": "remote", "base-url": "http://127.0.0.1:1"}


@pytest.mark.parametrize(
    "flag", ["max-logprobs-per-request", "max-tool-grammar-bytes", "max-grammar-ms-per-token"]
)
def test_limit_holds_for_every_model_that_does_not_set_its_own(dry_run, flag):
    own = json.dumps({"model": "org/C", flag: 7})
    output = dry_run(
        "org/A", "--engine", "transformers", "--also", "org/B", "--also", own, f"--{flag}", 100
    )
    assert [model.get(flag) for model in models_in(output)] == ["100", "100", "7"]


@pytest.mark.parametrize("is_remote_first", [False, True])
def test_limit_on_audio_passes_over_a_remote_model(dry_run, is_remote_first):
    first, second = {"model": "org/whisper", "engine": "transformers"}, REMOTE
    if is_remote_first:
        first, second = second, first
    flags = [f"--{name}={value}" for name, value in first.items()]
    output = dry_run(*flags, "--also", json.dumps(second), "--max-audio-seconds", 60)
    limits = {model["model"]: model["max-audio-seconds"] for model in models_in(output)}
    assert float(limits["org/whisper"]) == 60


def test_option_that_no_model_can_use_is_refused(dry_run):
    flags = [f"--{name}={value}" for name, value in REMOTE.items()]
    other = json.dumps(REMOTE | {"model": "farther"})
    with pytest.raises(SetupError, match="--max-audio-seconds does not apply to the remote engine"):
        dry_run(*flags, "--also", other, "--max-audio-seconds", 60)


def test_mistake_leaves_no_socket_behind():
    with tempfile.TemporaryDirectory() as folder:  # The path of a socket must be short.
        socket = Path(folder, "s")
        done = endturn("serve", "org/A", "--also", "org/A", "--uds", socket)
        assert (done.returncode, socket.exists()) == (2, False)
    assert "Two models are named" in done.stderr


@pytest.mark.parametrize("models", ["model: org/A", "models: [org/A, org/B]"])
@pytest.mark.parametrize(
    "argv",
    ["--prot 9000", "--prot=1 9000", "--store yes", "--enforce-eag 1", "--enforce-eager true"],
)
def test_value_of_a_mistaken_flag_never_replaces_the_configs_model(dry_run, tmp_path, models, argv):
    if argv.startswith("--enforce"):
        require_vllm()
    (tmp_path / "c.yaml").write_text(f"engine: transformers\n{models}")
    flag = argv.split()[0].partition("=")[0]
    with pytest.raises(SetupError, match=f"^{flag} "):
        dry_run("--config", tmp_path / "c.yaml", *argv.split())
