"""A speech model that is not prompted like Whisper, on vLLM's own handler."""

import json

import numpy as np
import pytest
import torch
import transformers

from tests.backends.test_speech import RATE, encoded, noise
from tests.support import media, models
from tests.support.server import Server, events, refusal

pytestmark = pytest.mark.slow

AUDIO_TOKENS = {
    "audio_token": "<|audio_pad|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
SOUND = noise("white", 2, -20)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Qwen3-ASR's architecture with random weights, behind SmolLM2's tokenizer."""
    out = tmp_path_factory.mktemp("asr")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        models.SMOL, extra_special_tokens=AUDIO_TOKENS
    )
    text = {"model_type": "qwen3", "vocab_size": len(tokenizer), "initializer_range": 0.2}
    text |= {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 64}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1, "tie_word_embeddings": True}
    audio = {"encoder_layers": 1, "encoder_attention_heads": 1, "encoder_ffn_dim": 64}
    audio |= {"d_model": 64, "output_dim": 64, "downsample_hidden_size": 8, "conv_chunksize": 500}
    config = transformers.Qwen3ASRConfig(
        audio_config=audio | {"initializer_range": 0.2},
        text_config=text,
        audio_token_id=tokenizer.audio_token_id,
        pad_token_id=models.END_OF_TURN,
        eos_token_id=models.END_OF_TURN,
    )
    torch.manual_seed(0)
    transformers.Qwen3ASRForConditionalGeneration(config).save_pretrained(out)
    features = transformers.Qwen3ASRFeatureExtractor()
    transformers.Qwen3ASRProcessor(features, tokenizer, tokenizer.chat_template).save_pretrained(
        out
    )
    return out


@pytest.fixture(scope="module")
def server(checkpoint):
    flags = "--max-model-len", 1024, "--max-audio-seconds", 5, "--max-num-seqs", 2
    flags += "--max-num-batched-tokens", 1024
    flags += "--named-api-key", "web=web-key", "--key-limits.web.tokens-per-minute", 450
    with Server(checkpoint, *flags, engine="vllm", key="operator") as server:
        yield server


def post(server, file=None, route="transcriptions", **fields):
    files, data = {"file": file or encoded(SOUND)}, {"max_completion_tokens": 6, **fields}
    return server.http.post(f"/v1/audio/{route}", files=files, data=data)


def test_one_model_transcribes_and_chats(server):
    reply = post(server, team="a")
    assert reply.json()["text"] and reply.json()["usage"]["seconds"] == 2
    assert reply.headers["x-endturn-ignored"] == "team"
    assert post(server, encoded(noise("tone", 4, -10))).json()["text"] != reply.json()["text"]
    assert server.chat(max_tokens=2).usage.completion_tokens == 2


def test_handlers_are_held_to_a_keys_rate_and_count_its_audio(server):
    def send(path, **content):
        return server.http.post(path, headers={"Authorization": "Bearer web-key"}, **content)

    def transcribe(seconds):
        form = {"files": {"file": media.tone(seconds)}, "data": {"max_completion_tokens": 2}}
        return send("/v1/audio/transcriptions", **form)

    scoring = {"query": [models.CAT] * 500, "items": [[models.DOG]], "label_token_ids": [1]}
    for reply in (transcribe(4.8), send("/generative_scoring", json=scoring)):
        assert refusal(reply)[:2] == (400, "limit_exceeded")
        assert "tokens-per-minute" in reply.text
    assert transcribe(4).status_code == 200
    assert refusal(transcribe(4))[:2] == (429, "rate_limit_exceeded")
    assert refusal(send("/generative_scoring", json=scoring))[:2] == (429, "rate_limit_exceeded")
    assert server.metric("endturn_key_audio_seconds_total", key="web") == 4


def test_audio_in_a_chat_counts_as_usage(server):
    before = server.metric("endturn_audio_seconds_total")
    server.chat(media.asking(media.part("audio", media.tone(2))), max_tokens=1)
    assert server.metric("endturn_audio_seconds_total") - before == pytest.approx(2)


def test_stream_has_the_same_text(server):
    *chunks, last = events(post(server, stream="true"))
    streamed = "".join(json.loads(chunk)["choices"][0]["delta"]["content"] for chunk in chunks)
    assert (streamed.strip(), last) == (post(server).json()["text"].strip(), "[DONE]")


def test_translation_is_served(server):
    assert post(server, route="translations", to_language="en").json()["text"]


@pytest.mark.parametrize(
    ("file", "fields", "code", "param"),
    [
        (encoded(np.ones(9 * RATE, np.int16)), {}, "limit_exceeded", "file"),
        (b"ffconcat version 1.0\nfile other.wav\n", {}, "invalid_audio", "file"),
        (None, {"use_beam_search": "true", "n": 9999}, "limit_exceeded", "n"),
        (None, {"temperature": "warm"}, "invalid_value", "temperature"),
    ],
    ids=["long", "playlist", "wide", "wrong type"],
)
def test_our_limits_hold(server, file, fields, code, param):
    assert refusal(post(server, file, **fields)) == (400, code, param)
