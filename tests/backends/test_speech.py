"""Transcriptions and translations. The two recordings were spoken by eSpeak NG."""

import io
import json
import random
import re
import wave
from pathlib import Path

import av
import numpy as np
import openai
import pytest

from endturn.backends.recording import is_steady, length_of, read_windows
from endturn.core.errors import RequestError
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


def noise(kind, seconds, decibels, seed=0):
    time = np.arange(int(seconds * RATE)) / RATE
    white = np.random.default_rng(seed).normal(size=len(time))
    frequencies = np.fft.rfftfreq(len(time), 1 / RATE).clip(20)
    sound = {
        "white": white,
        "pink": np.fft.irfft(np.fft.rfft(white) / frequencies**0.5, len(time)),
        "hum": sum(np.sin(2 * np.pi * 50 * n * time) / n for n in (1, 3, 5)),
        "tone": np.sin(2 * np.pi * 1000 * time),
        "offset": np.ones(len(time)),
        "beeps": np.sin(2 * np.pi * 425 * time) * (time % 1 < 0.5),
    }[kind]
    return at_level(sound, decibels)


def at_level(sound, decibels):
    scale = 2**15 * 10 ** (decibels / 20) / np.sqrt(np.mean(np.square(sound, dtype=float)))
    return (sound * scale).round().clip(-32767, 32767).astype(np.int16)


def wav(*channels, rate=RATE):
    with wave.open(file := io.BytesIO(), "wb") as recording:
        recording.setparams((len(channels), 2, rate, 0, "NONE", ""))
        recording.writeframes(np.stack(channels, axis=1).tobytes())
    return file.getvalue()


def decoded(file, max_seconds=3600):
    length_of(file, max_seconds)
    return np.concatenate(list(read_windows(file, RATE, 30)))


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


@pytest.mark.slow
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


def heard(server, **fields):
    reply = post(server, language="en", **fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["text"]


def chunks(server, route="transcriptions", file=ENGLISH, **fields):
    form = {"stream": "true", "language": "en", **fields}
    lines = server.http.post(f"/v1/audio/{route}", files={"file": file}, data=form).text.split(
        "\n\n"
    )
    assert lines[-2:] == ["data: [DONE]", ""], lines
    return [json.loads(line.removeprefix("data: ")) for line in lines[:-2]]


def test_client_that_sends_vllms_fields_gets_its_stream(whisper):
    options = {"stream_include_usage": "true", "stream_continuous_usage_stats": "true"}
    text, end, last = chunks(whisper, **options, max_completion_tokens=3)
    assert text["object"] == "transcription.chunk"
    assert len(text["choices"][0]["delta"]["content"].replace(",", " ,").split()) == 3
    assert (end["choices"][0]["finish_reason"], last["choices"]) == ("length", [])
    assert text["usage"] == last["usage"]
    assert last["usage"]["completion_tokens"] == 3
    assert last["usage"]["prompt_tokens"] == pytest.approx(4 + len(SPOKEN) / 160, abs=2)

    [end] = chunks(whisper, "translations", wav(pause(1)), to_language="en")
    assert (end["object"], end["choices"][0]["finish_reason"]) == ("translation.chunk", "stop")
    assert "usage" not in end
    assert chunks(whisper, file=wav(pause(1))) == [{"type": "transcript.text.done", "text": ""}]


def test_end_token_can_be_ignored(whisper):
    fields = {"ignore_eos": "true", "max_completion_tokens": 40, "stream_include_usage": "true"}
    assert chunks(whisper, **fields)[-1]["usage"]["completion_tokens"] == 40


@pytest.mark.slow
def test_sampling_fields_and_hotwords_take_effect(whisper):
    short = {"max_completion_tokens": 30}
    greedy, hot = heard(whisper, **short), {"temperature": 2, "seed": -7, **short}
    assert heard(whisper, **hot) != greedy
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        assert heard(whisper, **hot, **narrow) == greedy
    # For speech played backwards the model repeats itself, which gives a penalty work to do.
    unsure = {"file": wav(samples(GERMAN)[::-1]), "max_completion_tokens": 16}
    plain = heard(whisper, **unsure)
    for name in ("frequency_penalty", "presence_penalty", "repetition_penalty"):
        assert heard(whisper, **unsure, **{name: 2}) != plain, name
    words = "we are going to the Stashun, to the Stashun, we are"
    assert heard(whisper, hotwords=words) == heard(whisper, prompt=words) != greedy


@pytest.mark.slow
def test_beams_find_what_transformers_finds(whisper):
    from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

    processor = AutoProcessor.from_pretrained(WHISPER)
    features = processor(samples(GERMAN) / 2**15, sampling_rate=RATE, return_tensors="pt")
    model = AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    ids = model.generate(**features, language="en", num_beams=3, max_new_tokens=8)[0]
    fields = {"file": GERMAN, "max_completion_tokens": 8}
    ours = heard(whisper, **fields, use_beam_search="true", n=3)
    assert ours == processor.decode(ids, skip_special_tokens=True).strip()
    assert ours != heard(whisper, **fields)


def test_fields_that_do_nothing_here_are_named(whisper):
    fields = {"n": 2, "length_penalty": 2, "to_language": "fr", "stream_include_usage": "true"}
    reply = post(whisper, wav(pause(1)), **fields, vllm_xargs='{"window": 1}')
    named = {*fields, "vllm_xargs"} if whisper.engine == "transformers" else set(fields)
    assert set(reply.headers["x-endturn-ignored"].split(", ")) == named
    form = {"files": {"file": ENGLISH}, "data": {"to_language": "fr"}}
    assert refusal(whisper.http.post("/v1/audio/translations", **form))[2] == "to_language"


def test_subtitles(whisper):
    srt, vtt = (transcribe(whisper, response_format=format) for format in ("srt", "vtt"))
    assert re.match(r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\n.*friends", srt)
    assert re.match(r"WEBVTT\n\n00:00:00\.000 --> 00:00:0\d\.\d{3}\n.*friends", vtt)


def test_silence_has_no_words(whisper):
    assert transcribe(whisper, encoded(pause(3))).text == ""


@pytest.mark.parametrize(
    "sound",
    [
        noise("white", 5, -70),
        noise("pink", 35, -20),
        noise("hum", 0.5, -30),
        noise("beeps", 1, -65),
        np.concatenate([pause(4), noise("white", 3, -15), pause(1)]),
    ],
    ids=["quiet", "loud", "short", "beeps", "after silence"],
)
def test_noise_has_no_words(whisper, sound):
    assert transcribe(whisper, wav(sound), language="en").text == ""


@pytest.mark.parametrize("kind", ["pink", pytest.param("beeps", marks=pytest.mark.slow)])
def test_noise_around_speech_adds_no_words_and_chooses_no_language(whisper, kind):
    sound = np.concatenate([noise(kind, 35, -40), samples(GERMAN), noise("hum", 50, -40)])
    reply = transcribe(whisper, wav(sound), response_format="verbose_json")
    assert (reply.language, "Morgen" in reply.text) == ("german", True)
    assert {25 <= segment.seek / 100 <= 30 for segment in reply.segments} == {True}


def test_quiet_noisy_and_short_speech_is_still_heard(whisper):
    spoken = samples(ENGLISH)
    in_hiss = at_level(spoken, -30) + noise("white", 6, -35)[: len(spoken)]
    for sound in (at_level(spoken, -65), in_hiss):
        assert "the station" in transcribe(whisper, wav(sound)).text
    assert "Morgen" in transcribe(whisper, wav(samples(GERMAN)[:RATE]), language="de").text


@pytest.mark.parametrize("kind", ["white", "pink", "hum", "tone", "offset"])
def test_steady_noise_is_told_from_speech_that_is_quieter_than_it(kind):
    rng, spoken = random.Random(kind), samples(GERMAN)
    for seed in range(8):
        decibels = rng.uniform(-65, -20)
        sound = noise(kind, rng.uniform(6, 30), decibels, seed)
        assert is_steady(sound / 2**15, RATE)
        start = rng.randrange(len(sound) - len(spoken))
        sound[start : start + len(spoken)] += at_level(spoken, decibels - 5)
        assert not is_steady(sound / 2**15, RATE)


SPOKEN = samples(ENGLISH)
KINDS = {
    "mp3": (("mp3", "libmp3lame", 44100, "stereo"), ("mp3", "libmp3lame", 22050)),
    "ogg": (("ogg", "libopus", 48000), ("ogg", "libopus", 24000, "stereo")),
    "aac": (("adts", "aac", 44100, "stereo"), ("adts", "aac")),
    "flac": (("flac", "flac"), ("flac", "flac", 8000, "stereo")),
    "wav": (("wav", "pcm_u8"), ("wav", "pcm_f32le", 48000, "5.1")),
    "webm": (("webm", "libopus", 48000), ("webm", "libopus", 48000, "stereo")),
}
MP3 = encoded(SPOKEN, *KINDS["mp3"][0])


def test_joined_files_in_opposite_phase_are_heard_whole(whisper):
    assert transcribe(whisper, wav(SPOKEN, -SPOKEN) * 2).text.count("going to") == 2


@pytest.mark.parametrize("kind", KINDS)
def test_joined_cut_and_damaged_files_are_read(kind):
    first, second = (encoded(SPOKEN, *each) for each in KINDS[kind])
    assert len(decoded(first + second)) == pytest.approx(2 * len(SPOKEN), rel=0.03)
    assert len(decoded(first[: len(first) * 4 // 5])) > 0.6 * len(SPOKEN)
    middle = len(first) // 2
    damaged = first[:middle] + random.Random(0).randbytes(100) + first[middle + 100 :]
    assert len(decoded(damaged)) > 0.6 * len(SPOKEN)
    with pytest.raises(RequestError, match="--max-audio-seconds"):
        decoded(first + second, max_seconds=8)


def test_rate_may_change_with_no_header_between():
    bare = {"write_xing": "0", "id3v2_version": "0"}
    file = b"".join(encoded(SPOKEN, *each, **bare) for each in KINDS["mp3"])
    assert len(decoded(file)) == pytest.approx(2 * len(SPOKEN), rel=0.03)


def test_tags_and_padding_are_no_sound():
    cover = b"ID3\3\0\0\0\x10\0\0" + random.Random(0).randbytes(2**18)
    file = MP3 + cover + MP3 + bytes(2**18) + cover
    assert len(decoded(file)) == pytest.approx(2 * len(SPOKEN), rel=0.03)


def test_tag_need_not_be_utf_8():
    assert b"Lavf" in (file := encoded(SPOKEN, "webm", "libopus", 48000))
    assert len(decoded(file.replace(b"Lavf", b"caf\xe9"))) == len(decoded(file))


def test_wrong_duration_in_a_header_is_not_believed():
    count = MP3.index(b"Info") + 8
    file = MP3[:count] + (10**7).to_bytes(4, "big") + MP3[count + 4 :]
    assert len(decoded(file, max_seconds=10)) == pytest.approx(len(SPOKEN), rel=0.03)


@pytest.mark.parametrize(
    "gains",
    [(1, 1), (1, -1), (0, 1), (0, 0, 0, 1, 0, 0), (1, -1) * 4, (*[0] * 8, 1), (*[0] * 63, 1)],
    ids=lambda gains: f"{len(gains)} channels",
)
def test_speech_keeps_its_level_in_any_channels(gains):
    heard = decoded(wav(*(SPOKEN * gain for gain in gains)))
    assert np.allclose(np.abs(heard), np.abs(SPOKEN / 2**15), atol=1e-4)


def test_samples_that_are_no_numbers_are_silent():
    file = encoded(SPOKEN, "wav", "pcm_f32le")
    sound = (SPOKEN / 2**15).astype("<f4")
    broken = sound.copy()
    broken[::100], broken[1::100], sound[::100], sound[1::100] = np.nan, np.inf, 0, 0
    assert np.allclose(decoded(file[: -sound.nbytes] + broken.tobytes()), sound)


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
        ({"file": MP3[:9000] + random.Random(0).randbytes(90000)}, "file"),
        ({"file": wav(pause(0.1), rate=1)}, "file"),
        ({"language": "klingon"}, "language"),
        ({"langauge": "en"}, "langauge"),
        ({"prompt": "cat " * 300}, "prompt"),
        ({"temperature": "nan"}, "temperature"),
        ({"top_p": "1.5"}, "top_p"),
        ({"hotwords": "cat " * 300}, "hotwords"),
        ({"vllm_xargs": "{"}, "vllm_xargs"),
        ({"vllm_xargs": '{"endturn_bans": 1}'}, "vllm_xargs"),
        ({"use_beam_search": "true", "n": "11"}, "n"),
        ({"use_beam_search": "true", "top_k": "2"}, "top_k"),
        ({"use_beam_search": "true", "stream": "true"}, "use_beam_search"),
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
