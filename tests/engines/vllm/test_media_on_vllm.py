"""Images, audio and video on real vLLM, whose own front end gives the expected prompts."""

from fractions import Fraction
from unittest import mock

import numpy as np
import pytest

from endturn.core.conversation import Chat, MediaPart, Message
from endturn.core.objections import Objections
from endturn.generation.prepare.chats import ChatRenderer
from tests.model.test_tokenizer_modes import CALLED, KINDS, Opened
from tests.support import multimodal, unusual
from tests.support.images import png
from tests.support.media import asking, encoded, film, load, part, tone, url_of
from tests.support.server import Server, refusal, require_vllm

pytestmark = pytest.mark.slow
FLAGS = ("--max-model-len", 1024, "--skip-mm-profiling")
SAID = {"role": "assistant", "content": "Go on."}


def image(colour="red", size=(64, 64)):
    return part("image", png(colour, size))


def prompt_ids(server, messages):
    """Return the prompt's ids, after checking that every route counts as many."""
    body = {"messages": messages}
    tokenized = server.http.post("/tokenize", json=body)
    assert tokenized.is_success, tokenized.text
    explained = server.http.post("/v1/chat/completions/explain", json=body).json()
    used = server.chat(messages, max_tokens=1).usage.prompt_tokens
    assert tokenized.json()["count"] == explained["prompt_tokens"] == used
    return tokenized.json()["tokens"]


def first_logprobs(server, *parts):
    reply = server.chat(asking(*parts), max_tokens=1, logprobs=True, top_logprobs=3)
    return [each.logprob for each in reply.choices[0].logprobs.content[0].top_logprobs]


@pytest.fixture(scope="module")
def omni_files(tmp_path_factory):
    require_vllm()
    return Opened("omni", multimodal.write_omni(tmp_path_factory.mktemp("omni")), "auto")


@pytest.fixture(scope="module")
def omni(omni_files):
    limits = ("--limit-mm-per-prompt", '{"video": 2}')
    with Server(omni_files.folder, *FLAGS, *limits, engine="vllm") as server:
        yield server


def test_audio_and_video_have_vllms_prompt(omni, omni_files):
    wav = {"type": "input_audio", "input_audio": {"data": encoded(tone(1.3)), "format": "wav"}}
    mp3 = part("audio", tone(0.77, 44_100, "mp3", "libmp3lame"))
    mp4 = part("video", film(45, Fraction(30_000, 1001)))
    webm = part("video", film(31, 10, (96, 64), "webm", "libvpx-vp9"))
    for messages in (
        asking(wav, "What is this?"),
        asking("And this?", mp4),
        [*asking(mp3, image(), wav), SAID, *asking(webm, "Or", mp3, mp4)],
    ):
        assert prompt_ids(omni, messages) == omni_files.stock(messages=messages)


def test_model_is_given_the_sound_and_the_frames(omni):
    for one, other in [
        (part("audio", tone(1)), part("audio", tone(1, hertz=3000))),
        (part("video", film(8)), part("video", film(8, rotation=180))),
    ]:
        logprobs = first_logprobs(omni, one)
        assert logprobs == pytest.approx(first_logprobs(omni, one), abs=1e-5)
        assert logprobs != pytest.approx(first_logprobs(omni, other), abs=1e-5)


def test_responses_carry_audio_and_video(omni):
    sound, video = tone(1), film(8)
    content = [
        {"type": "input_audio", "input_audio": {"data": encoded(sound), "format": "wav"}},
        {"type": "input_video", "video_url": url_of("video", video)},
    ]
    body = {"input": [{"role": "user", "content": content}]}
    counted = omni.http.post("/v1/responses/input_tokens", json=body).json()["input_tokens"]
    usage = omni.http.post("/v1/responses", json=body | {"max_output_tokens": 1}).json()["usage"]
    as_chat = prompt_ids(omni, asking(part("audio", sound), part("video", video)))
    assert counted == usage["input_tokens"] == len(as_chat)


def test_media_that_the_model_cannot_take_get_a_400(omni):
    for parts, code in [
        ([part("video", film(8))] * 3, "limit_exceeded"),
        ([part("audio", tone(20))] * 8, "context_length_exceeded"),
        ([part("audio", tone(25))] * 2, "context_length_exceeded"),
        ([part("audio", tone(0.001))], "invalid_audio"),
        ([part("video", film(1))], "invalid_video"),
    ]:
        assert refusal(omni.post_chat(messages=asking(*parts)))[:2] == (400, code)
    assert omni.post_chat().is_success


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"fps": 5},
        {"video_backend": "opencv", "num_frames": 7},
        *({"video_backend": name} for name in ("qwen3_vl", "opencv_dynamic", "glm46v", "molmo2")),
    ],
    ids=str,
)
def test_frames_and_metadata_are_those_of_vllms_loader(omni_files, settings):
    from vllm.multimodal.media import ImageMediaIO, VideoMediaIO

    from endturn.engines.vllm.media import media_support

    renderer = omni_files.renderer
    given = renderer.model_config.multimodal_config.media_io_kwargs
    with mock.patch.dict(given, video=settings | {"backend": "torchcodec"}):
        sampler = media_support(renderer.model_config, renderer).sample_frames
    loader = VideoMediaIO(ImageMediaIO(), **{"video_backend": "qwen2_vl"} | settings)
    for file in (
        film(61, Fraction(30_000, 1001)),
        film(50, 7, format="webm", codec="libvpx-vp9"),
        film(9, 3, rotation=90),
        film(40, Fraction(29_871, 1013)),
    ):
        [ours] = load("video", file, sample_frames=sampler)
        frames, metadata = loader.load_bytes(file).media
        assert ours.metadata == metadata
        np.testing.assert_allclose(ours.frames.astype(int), frames, atol=3)
    listed = ",".join([encoded(png("red"))] * 9)
    [ours] = load("video", f"data:video/jpeg;base64,{listed}", sample_frames=sampler)
    frames, metadata = loader.load_base64("video/jpeg", listed).media
    assert (ours.metadata, ours.frames.tolist()) == (metadata, frames.tolist())


def test_images_under_mistrals_renderer_have_vllms_prompt(tmp_path):
    require_vllm()
    model = Opened("pixtral", multimodal.write_pixtral(tmp_path), "auto")
    wide, tall = image("blue", (300, 40)), image("green", (20, 70))
    with Server(tmp_path, *FLAGS, "--load-format", "dummy", engine="vllm") as server:
        for messages in (
            asking("What is [IMG]?", wide),
            [*asking(image(), "a", tall), SAID, *asking(wide, wide)],
        ):
            assert prompt_ids(server, messages) == model.stock(messages=messages)
        # This renderer refuses an image in a tool result, so it follows in a user message.
        returned = [*asking("Look."), CALLED[0], CALLED[1] | {"content": [tall]}]
        shown = model.codec.decode(prompt_ids(server, returned))
        many = server.post_chat(messages=asking(*[image(size=(128, 128))] * 20))
        heard = server.post_chat(messages=asking(part("audio", tone(1))))
    assert shown.endswith(f"[INST]{'[IMG][IMG][IMG_BREAK]' * 4}[IMG][IMG][IMG_END][/INST]")
    assert refusal(many) == (400, "context_length_exceeded", "messages")
    assert refusal(heard) == (400, "unsupported_parameter", "messages[0].content[0]")


def test_audio_under_mistrals_renderer_has_vllms_prompt(tmp_path):
    require_vllm()
    pytest.importorskip("soundfile")  # mistral-common reads audio with it, and resamples with soxr.
    model = Opened("voxtral", multimodal.write_voxtral(tmp_path), "auto")
    chats = ChatRenderer(model.codec, model.checkpoint.template, model.checkpoint.format, {})
    for seconds, rate in (0.5, 16_000), (4, 44_100), (4.001, 8000):
        file = tone(seconds, rate)
        clip = MediaPart("", "", "audio", size=(len(load("audio", file)[0].samples), rate))
        text = chats.render(Chat([Message("user", [clip, "Who?"])]), Objections("error"))
        expected = model.stock(messages=asking(part("audio", file), "Who?"))
        assert model.codec.encode_all(text, add_special_tokens=False) == expected


@pytest.mark.parametrize("kind", ["inkling", "deepseek_v41"])
def test_other_renderers_place_an_image_as_in_vllm(tmp_path, kind):
    require_vllm()
    from transformers import LlavaConfig
    from vllm.renderers import ChatParams

    write, mode, _ = KINDS[kind]
    # Another model's config makes this one multimodal. Its processor is not run.
    config = LlavaConfig(text_config=unusual.SHAPE, architectures=["LlavaForConditionalGeneration"])
    config.save_pretrained(write(tmp_path))
    model, messages = Opened(kind, tmp_path, mode), asking("What is", image(), "this?")
    params = ChatParams(chat_template_kwargs={"add_generation_prompt": True, "tokenize": True})
    _, prompt = model.renderer.render_messages(messages, params)
    assert len(prompt["multi_modal_data"]["image"]) == 1
    assert model.ours(messages=messages) == prompt["prompt_token_ids"]
