"""`make test-image`: both images, built from their Dockerfiles and run as their own user."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import openai
import pytest
from huggingface_hub import constants, snapshot_download

from tests.deploy.containers import choose_builder
from tests.deploy.files import IMAGES
from tests.support.models import CAT, SMOL, force
from tests.support.server import ROOT, VLLM_ON_CPU, free_port, wait_until

pytestmark = pytest.mark.image

MODELS = {
    "chat": SMOL,
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "listener": "openai/whisper-tiny",
}
KEY = "key-for-the-image"
only_gpu_image = pytest.mark.parametrize("builder", ["gpu"], indirect=True)


@pytest.fixture(scope="module", params=["gpu", "cpu"])
def builder(request, tmp_path_factory):
    with choose_builder()(request.param, tmp_path_factory.mktemp("base")) as builder:
        yield builder


@pytest.fixture(scope="module")
def image(builder):
    return builder.build(*builder.options)


def serve_arguments(builder):
    """Name the three models, which the container finds in a mount of our own cache."""
    models = []
    for name, repository in MODELS.items():
        snapshot_download(repository, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        models.append({"model": repository, "served-model-name": name})
    first, *others = models
    arguments = [first["model"], "--served-model-name", first["served-model-name"]]
    arguments += [f"--also={json.dumps(model)}" for model in others]
    if not builder.has_gpu:
        arguments += ["--dtype", "float32", *["--enforce-eager"] * (builder.name == "gpu")]
    return arguments


@pytest.fixture(scope="module")
def served(builder, image, tmp_path_factory):
    port, log = free_port(), tmp_path_factory.mktemp("image") / "log"
    url = f"http://127.0.0.1:{port}"
    variables = {"ENDTURN_API_KEY": KEY, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": "/models"}
    variables |= {} if builder.has_gpu else {"OMP_NUM_THREADS": "1", **VLLM_ON_CPU}
    options = [f"--env={name}={value}" for name, value in variables.items()]
    options.append(f"--volume={constants.HF_HUB_CACHE}:/models:ro")

    def is_ready():
        assert process.poll() is None, "the server exited"
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/ready").is_success

    with builder.container(image, *options, port=port) as container, log.open("w") as output:
        command = container.entry_point(*serve_arguments(builder))
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        try:
            wait_until(is_ready, "the server is ready", timeout=1800)
            with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as client:
                yield SimpleNamespace(client=client, container=container, process=process)
        finally:
            process.terminate()
            process.wait(timeout=60)
            print(log.read_text(errors="replace"))


def chat(served, content, **fields):
    messages = [{"role": "user", "content": content}]
    return served.client.chat.completions.create(
        model="chat", messages=messages, temperature=0, **fields
    )


def test_chat_is_answered_and_ends(served):
    [choice] = chat(served, "What is the capital of France?", max_tokens=50).choices
    answer = choice.message.content, choice.finish_reason
    assert answer == ("The capital of France is Paris.", "stop")


def test_answer_follows_a_grammar(served):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    reply = chat(served, "What is the capital of France?", max_tokens=50, response_format=shape)
    assert json.loads(reply.choices[0].message.content) == {"city": "Paris"}


def test_embeddings_put_like_texts_together(served):
    texts = ["A cat sleeps.", "The kitten is asleep.", "Interest rates rose."]
    reply = served.client.embeddings.create(model="embedder", input=texts)
    cat, kitten, rates = np.array([item.embedding for item in reply.data])
    assert (len(cat), cat @ cat) == (384, pytest.approx(1, abs=0.01))
    assert cat @ kitten > 0.6 > 0.2 > cat @ rates


def test_recording_is_transcribed(served):
    recording = ROOT / "tests/backends/speech/en.ogg"
    reply = served.client.audio.transcriptions.create(model="listener", file=recording)
    assert "to meet our friends" in reply.text.lower()


def test_user_is_not_root_and_can_write_to_the_cache_and_the_working_folder(builder, image):
    [cache] = builder.config(image)["Volumes"]
    script = f"import os; os.mkdir('{cache}/new'); os.mkdir('new'); print(os.getuid(), os.getgid())"
    assert builder.output(image, "python3", "-c", script).split() == ["2000", "0"]


def test_image_can_keep_its_state_in_a_folder_or_in_postgresql(builder, image):
    script = "import os, psycopg; os.mkdir('/var/lib/endturn/new'); print(psycopg.pq.__impl__)"
    assert builder.output(image, "python3", "-c", script).split() == ["binary"]


def health_check(builder, image):
    kind, *command = builder.config(image)["Healthcheck"]["Test"]
    assert kind == "CMD"
    return command


def test_health_check_passes_only_beside_a_server(builder, image, served):
    check = health_check(builder, image)
    assert subprocess.run(served.container.beside_server(*check)).returncode == 0
    with builder.container(image, port=free_port()) as alone:
        done = subprocess.run(alone.command(*check), capture_output=True, text=True)
    assert (done.returncode, "ConnectionRefusedError" in done.stderr) == (1, True)


def test_sigterm_lets_a_stream_finish_and_exits_cleanly(served):
    """This ends the server, so it is the last test to use one."""
    stream = chat(served, "Hi", max_tokens=24, stream=True, **force(CAT))
    first = next(stream)
    served.container.send_sigterm(served.process)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in [first, *stream])
    assert (text.split(), served.process.wait(timeout=60)) == (["cat"] * 24, 0)


PRINT_VLLM_VERSION = "from importlib.metadata import version; print(version('vllm'))"


@only_gpu_image
def test_image_holds_the_vllm_that_it_names(builder, image):
    held = builder.output(image, "python3", "-c", PRINT_VLLM_VERSION).strip()
    assert held.partition("+")[0] == IMAGES["gpu"].variables("ARG")["VLLM_VERSION"]


@only_gpu_image
def test_compiled_kernels_are_kept_in_the_volume(builder, image):
    script = (
        "import json, triton; from tilelang import env;"
        "print(json.dumps([triton.knobs.cache.dir, env.TILELANG_CACHE_DIR]))"
    )
    folders = json.loads(builder.output(image, "python3", "-c", script).splitlines()[-1])
    [cache] = builder.config(image)["Volumes"]
    assert [Path(folder).is_relative_to(cache) for folder in folders] == [True, True]


@only_gpu_image
def test_root_image_builds_on_a_nightly_base_and_keeps_its_vllm(builder, tmp_path):
    nightly = "9.0.0rc1.dev7+g0a1b2c3"
    (tmp_path / "relabel.py").write_text(f"""
from importlib.metadata import distribution
import shutil
vllm = distribution("vllm")
old = vllm.locate_file(f"vllm-{{vllm.version}}.dist-info")
metadata = (old / "METADATA").read_text().replace(vllm.version, "{nightly}", 1)
(old / "METADATA").write_text(metadata)
shutil.move(old, old.with_name("vllm-{nightly}.dist-info"))
""")
    base = builder.derive(builder.base, "COPY relabel.py /\nRUN python3 /relabel.py", tmp_path)
    image = builder.build("--target=as-root", f"--build-arg=BASE_IMAGE={base}")

    script = f"{PRINT_VLLM_VERSION}; import av, endturn, os; print(os.getuid(), os.getcwd())"
    seen = builder.output(image, "python3", "-c", script).split()
    assert seen == [nightly, "0", "/vllm-workspace"]
