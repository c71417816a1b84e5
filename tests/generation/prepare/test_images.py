"""Images in chat, on a real vision model."""

import base64
import io
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import psutil
import pytest
from huggingface_hub import snapshot_download
from PIL import Image

from endturn.core.errors import RequestError
from tests.support.images import VISION, about, data_url, png
from tests.support.media import load, policy_of
from tests.support.models import edit_json
from tests.support.server import BOTH_ENGINES, Server, refusal

LIMITS = ("--max-images", 2, "--max-image-bytes", 50_000, "--max-image-pixels", 1_000_000)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """SmolVLM, reading an image as one tile instead of seventeen, which take a CPU minutes."""
    source = snapshot_download(VISION, ignore_patterns=["onnx/*"])
    folder = shutil.copytree(source, tmp_path_factory.mktemp("vision") / "model")
    edit_json(
        folder / "preprocessor_config.json", do_image_splitting=False, size={"longest_edge": 512}
    )
    return folder


@pytest.fixture(scope="module", params=BOTH_ENGINES)
def seeing(request, checkpoint):
    flags = ["--max-model-len", 1024, "--allowed-media-domains", "127.0.0.1", *LIMITS]
    if request.param == "vllm":
        flags += ["--skip-mm-profiling"]
    with Server(checkpoint, *flags, engine=request.param) as server:
        yield server


@pytest.fixture(scope="module")
def image_host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    (folder / "blue.png").write_bytes(png("blue"))
    (folder / "big.png").write_bytes(bytes(60_000))
    (folder / "redirects").mkdir()
    host = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)
    )
    threading.Thread(target=host.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{host.server_port}"
    host.shutdown()


def test_model_sees_the_image(seeing, image_host):
    replies = [seeing.chat(about(url)) for url in (data_url(png("red")), f"{image_host}/blue.png")]
    answers = [reply.choices[0].message.content.strip(" .").lower() for reply in replies]
    assert answers == ["red", "blue"]
    assert replies[0].choices[0].finish_reason == "stop"
    assert replies[0].usage.prompt_tokens > 64


def test_text_that_spells_the_image_token_is_not_an_image(seeing):
    messages = about(data_url(png("red")), data_url(png("blue")), text="<image>")
    body = {"messages": messages, "return_token_strs": True}
    assert seeing.http.post("/tokenize", json=body).json()["token_strs"].count("<image>") == 2 * 64


def test_other_dialects_carry_images(seeing):
    data = base64.b64encode(png("red")).decode()
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    body = {"messages": [{"role": "user", "content": [block]}]}
    counted = seeing.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
    part = {"type": "input_image", "image_url": data_url(png("red"))}
    body = {"input": [{"role": "user", "content": [part]}], "max_output_tokens": 1}
    assert (
        seeing.http.post("/v1/responses", json=body).json()["usage"]["input_tokens"] == counted > 64
    )


def test_bad_images_are_refused_by_place(seeing, image_host):
    cases = [
        (data_url(b"not an image"), "invalid_image"),
        (data_url(png("red")[:80]), "invalid_image"),
        ("data:image/png,raw", "invalid_image"),
        (data_url(bytes(60_000)), "limit_exceeded"),
        (data_url(png("red", (1001, 1000))), "limit_exceeded"),
        (f"{image_host}/big.png", "limit_exceeded"),
        (f"{image_host}/redirects", "invalid_image"),
        (f"{image_host.replace('127.0.0.1', 'localhost')}/blue.png", "unsupported_parameter"),
    ]
    got = [refusal(seeing.post_chat(messages=about(url))) for url, _ in cases]
    assert got == [(400, code, "messages[0].content[0]") for _, code in cases]
    three = about(*[data_url(png("red"))] * 3)
    assert refusal(seeing.post_chat(messages=three)) == (400, "limit_exceeded", "messages")


def test_text_model_says_that_it_cannot_see(server):
    reply = server.post_chat(messages=about(data_url(png("red"))))
    assert refusal(reply) == (400, "unsupported_parameter", "messages[0].content[0]")


def test_request_cannot_set_the_image_processor_unless_trusted(seeing):
    reply = seeing.post_chat(mm_processor_kwargs={"do_image_splitting": False})
    assert refusal(reply) == (400, "unsupported_parameter", "mm_processor_kwargs")
    assert "--trust-request-mm-kwargs" in reply.text


@pytest.mark.slow
def test_trusted_request_sets_the_image_processor(checkpoint):
    flags = ["--max-model-len", 1024, "--skip-mm-profiling", "--trust-request-mm-kwargs"]
    messages = about(data_url(png("red")))
    tiles = {"do_image_splitting": True, "size": {"longest_edge": 1024}}
    with Server(checkpoint, *flags, engine="vllm") as server:
        whole = server.chat(messages, max_tokens=1).usage
        split = server.chat(messages, max_tokens=1, mm_processor_kwargs=tiles).usage
    assert split.prompt_tokens > 3 * whole.prompt_tokens


@pytest.mark.slow
def test_language_model_only_serves_text_and_refuses_images(checkpoint):
    flags = ["--max-model-len", 1024, "--language-model-only"]
    with Server(checkpoint, *flags, engine="vllm") as server:
        assert server.chat("What is the capital of France?").choices[0].message.content
        reply = server.post_chat(messages=about(data_url(png("red"))))
    assert refusal(reply) == (400, "unsupported_parameter", "messages[0].content[0]")


def test_parameter_that_cannot_go_with_images_is_refused_or_named(seeing):
    fields = {"messages": about(data_url(png("red"))), "truncate_prompt_tokens": 4}
    name = "truncate_prompt_tokens"
    assert refusal(seeing.post_chat(**fields)) == (400, "unsupported_parameter", name)
    served = seeing.post_chat(headers={"X-Endturn-On-Unsupported": "warn"}, **fields)
    assert served.headers["x-endturn-ignored"] == name
    assert served.json()["usage"]["prompt_tokens"] > 64


@pytest.mark.parametrize("transparent", [False, True])
def test_sixteen_bit_grey_is_read_as_its_eight_bit_twin(transparent):
    def loaded(levels, clear):
        file = io.BytesIO()
        Image.fromarray(levels).save(
            file, "PNG", **({"transparency": clear} if transparent else {})
        )
        [image] = load("image", file.getvalue())
        return image.tobytes()

    levels = np.arange(256, dtype=np.uint8).reshape(16, 16)
    assert loaded(levels.astype(np.uint16) * 257, 257 * 40) == loaded(levels, 40)


@pytest.mark.slow
def test_images_that_cannot_fit_are_refused_before_they_are_all_scaled():
    with Server(VISION, "--max-model-len", 2048) as server:
        process = psutil.Process(server.process.pid)
        before = most = process.memory_info().rss
        with ThreadPoolExecutor() as pool:
            urls = [data_url(png((i, i, i), (8, 8 + i))) for i in range(32)]
            reply = pool.submit(server.post_chat, messages=about(*urls))
            while not wait([reply], timeout=0.05).done:
                most = max(most, process.memory_info().rss)
    assert refusal(reply.result()) == (400, "context_length_exceeded", "messages")
    assert most - before < 2**30


@pytest.mark.slow
def test_image_that_comes_again_is_decoded_once_for_each_salt(seeing):
    def hits():
        return seeing.metric("endturn_cache_hits_total", cache="images")

    messages, before = about(data_url(png("red", (65, 63)))), hits()
    answers = []
    for salt, expected in ("one", 0), ("one", 1), ("other", 1):
        [choice] = seeing.chat(messages, cache_salt=salt, max_tokens=1).choices
        answers.append(choice.message.content)
        assert hits() - before == expected
    assert len(set(answers)) == 1


def test_cached_image_still_counts_against_the_pixels_allowed():
    with pytest.raises(RequestError, match="--max-image-pixels"):
        load("image", png("red"), png("red"), policy=policy_of(max_image_pixels=64 * 64))
