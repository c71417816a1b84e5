"""`endturn serve --dry-run`."""

import re
import socket
import subprocess
import sys

import pytest

from endturn.core.errors import SetupError
from tests.support.server import endturn, environment, require_vllm


def setting(output, flag):
    return re.search(rf"^  {flag} +(.*)$", output, re.MULTILINE)[1]


@pytest.mark.slow
def test_command_needs_no_gpu_network_cache_or_port(tmp_path):
    require_vllm()
    # With no plugin, the official wheel finds no device at all.
    env = {"VLLM_PLUGINS": "", "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--port", taken.getsockname()[1], "--chat-template", "examples/absent.jinja"]
        done = endturn("serve", "-tp", 8, "--enforce-eager", "org/M", *flags, "--dry-run", env=env)
    assert done.returncode == 0, done.stderr
    assert setting(done.stdout, "--model") == "org/M"
    assert "  -tp 8\n  --enforce-eager\n" in done.stdout
    assert "'examples/absent.jinja' does not exist on this machine" in done.stdout
    assert not (tmp_path / "hub").exists()


def test_refused_command_exits_with_2_and_the_reason():
    done = endturn("serve", "org/M", "--middleware", "auth.Check", "--dry-run")
    assert (done.returncode, done.stdout) == (2, "")
    assert "--middleware cannot be honoured: streams are written" in done.stderr


def test_without_vllm_it_says_what_it_did_not_check():
    program = "import sys; sys.modules['vllm'] = None; from endturn.cli.main import main; main()"
    argv = ["serve", "org/M", "--engine", "vllm", "--max-model-l", "1K", "--odd", "--dry-run"]
    done = subprocess.run(
        [sys.executable, "-c", program, *argv], capture_output=True, text=True, env=environment()
    )
    assert "were NOT checked" in done.stdout, done.stderr
    assert setting(done.stdout, "--max-model-len") == "1024"


def test_secrets_are_hidden(dry_run):
    require_vllm()
    extra = '{"aws_secret_access_key": "SESAME", "url": "redis://u:SESAME@h/?token=SESAME"}'
    output = dry_run(
        *("org/M", "--hf-token", "SESAME", "--model-loader-extra-config", extra),
        *("--additional-config.api_key", "SESAME", "-sc.num_speculative_tokens=3"),
        "--otlp-traces-endpoint=http://u:SESAME@127.0.0.1",
        VLLM_API_KEY="SESAME",
    )
    output += dry_run(
        *("m", "--engine", "remote", "--base-url", "http://u:SESAME@127.0.0.1/v1"),
        *("--api-key", "SESAME", "SESAME"),
    )
    assert "SESAME" not in output
    assert setting(output, "--api-key") == setting(output, "--hf-token") == "<hidden>"
    assert setting(output, "--base-url") == "http://<hidden>@127.0.0.1/v1"
    assert "-sc.num_speculative_tokens 3" in output


def test_only_the_differences_that_apply_are_listed(dry_run):
    plain = dry_run("org/M", "--enable-auto-tool-choice")
    other = dry_run(
        *("org/M", "--host", "::", "--api-key", "k", "--allowed-local-media-path", "/"),
        VLLM_USE_MODELSCOPE="1",
    )
    assert "--host 0.0.0.0" in plain and "--host 0.0.0.0" not in other
    for words in ("guards /metrics", "media-path has no effect", "MODELSCOPE has no effect"):
        assert words in other and words not in plain
    assert "tool-choice" not in plain


def test_files_that_are_elsewhere_are_notes(dry_run):
    flags = ["--ssl-certfile", "/absent/c.pem", "--lora-modules", "a=./absent"]
    output = dry_run("/absent/model", *flags, "--generation-config", "/absent")
    assert output.count("does not exist on this machine") == 4


def test_images_default_host_yields_to_a_config_file(dry_run, tmp_path):
    (tmp_path / "c.yaml").write_text("host: localhost")
    image = {"ENDTURN_DEFAULT_HOST": "0.0.0.0"}
    assert setting(dry_run("m", **image), "--host") == "0.0.0.0"
    assert setting(dry_run("m", "--config", tmp_path / "c.yaml", **image), "--host") == "localhost"


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ("--api-key secret org/M", "--api-key looks like a model"),
        ("--served-model-name a org/M --port 1", "--served-model-name may have taken it"),
        ("--hf-token org/M", "--hf-token may have taken it"),
        ("m --model n", "given twice"),
        ("m --port 70000", "not a port"),
        ("m --port.a 1", "takes no JSON"),
        ("m --sampling-defaults.temperature -1", "--sampling-defaults: temperature"),
        ("m --chat-template {%if", "not valid Jinja"),
        ("m --ssl-keyfile k.pem", "need --ssl-certfile"),
        (f"m --ssl-certfile {__file__}", "cannot be used"),
        ("m --lora-modules m=x", "already the model's name"),
        ("m --engine transformers --enforce-eager", "need --engine vllm"),
        ("m --engine transformers -asc 0", "--headless needs --engine vllm"),
        ("m --headless -asc 2", "runs no front end"),
        ("m --engine remote", "needs --base-url"),
        ("m.gguf --ctx-size 1", "Use --max-model-len"),
        ("m --return-tokens-as-token-ids", "cannot be honoured"),
        ("m --max-tokenize-tokens 1000", "cannot be honoured"),
    ],
)
def test_what_would_stop_the_start_stops_it(dry_run, argv, words):
    with pytest.raises(SetupError, match=re.escape(words)):
        dry_run(*argv.split(" "))


@pytest.mark.parametrize(
    ("flags", "step_timeout", "seconds"),
    [
        ("--engine vllm", "", 300),
        ("--engine vllm", "1800", 1800),
        ("--engine vllm", "30", 120),
        ("--engine vllm --stall-timeout 45", "1800", 45),
        ("--engine transformers", "1800", 120),
    ],
)
def test_stall_timeout_leaves_vllm_its_time_to_compile(dry_run, flags, step_timeout, seconds):
    output = dry_run("org/M", *flags.split(), VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=step_timeout)
    assert float(setting(output, "--stall-timeout")) == seconds
