"""Transcriptions and translations. The two recordings were spoken by eSpeak NG."""

import io
import re
from pathlib import Path

import av
import numpy as np
import openai
import pytest

from tests.support.openapi import violations
from tests.support.server import BOTH_ENGINES, Server, refusal
from tests.support.shared import needs_shared

WHISPER = "openai/whisper-tiny"
RATE = 16000
ENGLISH, GERMAN = ((Path(__file__).parent / f"speech/{n}.ogg").read_bytes() for n in ("en", "de"))
SAID = "to meet our friends"


@pytest.fixture(scope="module", params=BOTH_ENGINES)
def whisper(request):
    with Server(WHISPER, "--max-audio-seconds", "2m", engine=request.param) as server:
        yield server


def samples(file):
    resampler = av.AudioResampler("s16", "mono", RATE)
    with av.open(io.BytesIO(file)) as container:
        frames = [f for frame in container.decode(audio=0) for f in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def pause(seconds):
    return np.zeros(int(seconds * RATE), np.int16)


def encoded(sound, format="wav", codec="pcm_s16le", rate=RATE, layout="mono", **options):
    frame = av.AudioFrame.from_ndarray(sound[None], "s16", "mono")
    frame.sample_rate = RATE
    with av.open(file := io.BytesIO(), "w", format, options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def transcribe(server, file=ENGLISH, **fields):
    return server.client.audio.transcriptions.create(model=WHISPER, file=("clip", file), **fields)


def post(server, file=ENGLISH, **fields):
    return server.http.post("/v1/audio/transcriptions", files={"file": file}, data=fields)


def test_text_is_what_transformers_itself_hears(whisper):
    from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

    processor = AutoProcessor.from_pretrained(WHISPER)
    features = processor(samples(ENGLISH) / 2**15, sampling_rate=RATE, return_tensors="pt")
    [ids] = AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER).generate(**features, language="en")
    reply = transcribe(whisper)
    assert reply.text == processor.decode(ids, skip_special_tokens=True).strip()
    assert (SAID in reply.text.lower(), reply.usage.seconds) == (True, 6)


@pytest.mark.parametrize(
    "kind",
    [
        ("wav", "pcm_s24le", 44100, "stereo"),
        ("mp3", "libmp3lame", 22050),
        ("flac", "flac"),
        ("mp4", "aac", 44100, "stereo"),
        ("webm", "libopus", 48000),
    ],
    ids=lambda kind: kind[0],
)
def test_common_formats_are_read(whisper, kind):
    file = encoded(samples(ENGLISH), *kind)
    assert SAID in transcribe(whisper, file, language="en-US", response_format="text").lower()


def test_long_recording_is_heard_whole_with_its_times(whisper):
    # The second sentence lies across the 30th second, and a window of silence follows it.
    spoken = samples(ENGLISH)
    sound = np.concatenate([spoken, pause(22), spoken, pause(60), spoken])
    reply = transcribe(whisper, encoded(sound), response_format="verbose_json")
    assert (reply.text.count("today, we are going to"), reply.text.count(SAID)) == (3, 3)
    assert (reply.language, reply.duration) == ("english", pytest.approx(len(sound) / RATE, 0.001))
    times = [time for segment in reply.segments for time in (segment.start, segment.end)]
    assert times == sorted(times)
    assert times[-1] == pytest.approx(reply.duration, abs=1.5)

    events = list(transcribe(whisper, encoded(sound), stream=True))
    assert len(events) == 4
    assert "".join(event.delta for event in events[:-1]) == events[-1].text


def test_language_is_found_or_given_and_speech_is_translated(whisper):
    found = transcribe(whisper, GERMAN, response_format="verbose_json")
    assert (found.language, "Morgen" in found.text) == ("german", True)
    assert transcribe(whisper, GERMAN, language="French").text != found.text
    translated = whisper.client.audio.translations.create(model=WHISPER, file=("a", GERMAN))
    assert "I have a" in translated.text


def test_prompt_temperature_and_seed_take_effect(whisper):
    prompted = transcribe(whisper, prompt="we are going to the Stashun, to the Stashun, we are")
    assert prompted.text != transcribe(whisper).text
    warm = [post(whisper, temperature=1.2, seed=seed).json()["text"] for seed in (1, 1, 2)]
    assert warm[0] == warm[1] != warm[2]


def test_subtitles(whisper):
    srt, vtt = (transcribe(whisper, response_format=format) for format in ("srt", "vtt"))
    assert re.match(r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\n.*friends", srt)
    assert re.match(r"WEBVTT\n\n00:00:00\.000 --> 00:00:0\d\.\d{3}\n.*friends", vtt)


def test_silence_has_no_words(whisper):
    assert transcribe(whisper, encoded(pause(3))).text == ""


@pytest.mark.parametrize("options", [{}, {"live": "1"}], ids=["stated", "unstated"])
def test_duration_is_limited(whisper, options):
    file = encoded(pause(125), "webm", "libopus", **options)
    with pytest.raises(openai.BadRequestError, match=r"lasts 12\d s.*--max-audio-seconds"):
        transcribe(whisper, file)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"file": b""}, "file"),
        ({"file": b"not sound" * 99}, "file"),
        ({"file": encoded(pause(0.01))[:44]}, "file"),
        ({"language": "klingon"}, "language"),
        ({"langauge": "en"}, "langauge"),
        ({"prompt": "cat " * 300}, "prompt"),
        ({"temperature": "nan"}, "temperature"),
        ({"top_p": "0.5"}, "top_p"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities"),
        ({"response_format": "diarized_json"}, "response_format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_request_is_refused_by_name(whisper, fields, param):
    assert refusal(post(whisper, **fields))[::2] == (400, param)


def test_playlist_cannot_have_another_file_read(whisper, tmp_path):
    (tmp_path / "secret.ogg").write_bytes(ENGLISH)
    playlist = f"ffconcat version 1.0\nfile {tmp_path}/secret.ogg\n".encode()
    assert refusal(post(whisper, playlist)) == (400, "invalid_audio", "file")


def test_neutral_and_empty_fields_are_served(whisper):
    reply = post(whisper, top_p="1.0", use_beam_search="False", language="", novelty="x")
    assert (reply.status_code, reply.headers["x-endturn-ignored"]) == (200, "novelty")


def test_other_routes_and_bodies_say_what_is_wrong(whisper):
    assert "/v1/audio/transcriptions" in whisper.post_chat().text
    reply = whisper.http.post("/v1/audio/transcriptions", json={"file": "a.wav"})
    assert refusal(reply) == (400, "missing_parameter", "file")


@needs_shared
def test_replies_fit_openais_schema(whisper):
    assert violations("CreateTranscriptionResponseJson", post(whisper).json()) == []
    verbose = post(whisper, response_format="verbose_json").json()
    assert violations("CreateTranscriptionResponseVerboseJson", verbose) == []
