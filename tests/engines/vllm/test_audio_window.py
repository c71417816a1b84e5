"""A clip that vLLM's real processor would cut is refused. No engine is started."""

import asyncio
from functools import cache, partial
from types import SimpleNamespace

import pytest

from endturn.core.conversation import Chat, MediaPart, Message
from endturn.core.errors import RequestError
from endturn.core.objections import Objections
from endturn.engines.base import Capabilities
from endturn.generation.prepare.chats import ChatRenderer
from endturn.generation.prepare.media.attaching import MediaAttacher
from endturn.generation.prepare.prompts import Prompt
from tests.model.test_tokenizer_modes import Opened
from tests.support import multimodal
from tests.support.media import policy_of, tone, url_of
from tests.support.server import require_vllm

pytestmark = pytest.mark.slow


class Listener:
    """Attaches clips to a prompt with the model's processor, as the vLLM engine does."""

    def __init__(self, folder):
        from endturn.engines.vllm.engine import VllmEngine
        from endturn.engines.vllm.media import media_support

        self.model = model = Opened("audio", folder, "auto")
        llm = SimpleNamespace(renderer=model.renderer, model_config=model.renderer.model_config)
        support = media_support(llm.model_config, llm.renderer)
        engine = SimpleNamespace(
            name="vllm",
            capabilities=Capabilities(frozenset(), 2**15, support),
            attach_media=partial(VllmEngine.attach_media, SimpleNamespace(_llm=llm)),
        )
        checkpoint = model.checkpoint
        self.chats = ChatRenderer(model.codec, checkpoint.template, checkpoint.format, {}, support)
        self.attacher = MediaAttacher(checkpoint, engine, policy_of())

    def encode(self, chat):
        text = self.chats.render(chat, Objections.silent())
        return self.model.codec.encode_all(text, add_special_tokens=False)

    def hear(self, *seconds, policy="auto", role="user", rate=16_000):
        """Return the prompt's length, and the parts that were named as ignored."""
        urls = [url_of("audio", tone(length, rate)) for length in seconds]
        parts = [MediaPart(url, f"clip[{i}]", "audio") for i, url in enumerate(urls)]
        prompt = Prompt(self.encode(Chat([Message("user", parts)])))
        chat, objections = Chat([Message(role, parts)]), Objections(policy)
        prompt = asyncio.run(self.attacher.attach(prompt, chat, self.encode, {}, "", objections))
        return len(prompt.ids), objections.ignored


@pytest.fixture(scope="module")
def listener(tmp_path_factory):
    require_vllm()
    return cache(lambda write: Listener(write(tmp_path_factory.mktemp("audio"))))


@pytest.fixture
def cutting(listener):
    return listener(multimodal.write_qwen2_audio)


@pytest.mark.parametrize(("seconds", "rate"), [(30.5, 16_000), (31, 44_100), (100, 8000)])
def test_clip_that_would_be_cut_is_refused_with_its_place_and_the_limit(cutting, seconds, rate):
    with pytest.raises(RequestError, match="only the first 30 s") as refused:
        cutting.hear(1, seconds, rate=rate)
    assert (refused.value.param, refused.value.code) == ("clip[1]", "unsupported_parameter")


def test_clip_that_fills_the_window_is_served_with_a_codecs_padding(cutting):
    assert cutting.hear(30.05, policy="error") == cutting.hear(30) > cutting.hear(29)


def test_cut_clip_is_served_and_named_under_warn_and_in_a_tool_result(cutting):
    named = cutting.hear(30)[0], ["clip[0]"]
    assert cutting.hear(45, policy="warn") == cutting.hear(45, role="tool") == named
    with pytest.raises(RequestError, match="only the first 30 s"):
        cutting.hear(45, role="tool", policy="error")


def test_model_that_splits_a_clip_into_windows_is_served_up_to_its_last_one(listener):
    splitting = listener(multimodal.write_audio_flamingo)
    lengths = [splitting.hear(seconds, policy="error")[0] for seconds in (30, 31, 60, 90)]
    assert lengths == sorted(set(lengths))
    with pytest.raises(RequestError, match="only the first 90 s"):
        splitting.hear(130)
