"""Audio and video in chat: their limits, bad files, and where they go in a prompt."""

import io
import random
import threading
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import pytest

from endturn.core.errors import RequestError
from tests.generation.prepare.chatting import Chatter, calls, result
from tests.generation.prepare.test_image_placeholders import WITH_TOOLS, numbered
from tests.support.images import png
from tests.support.media import asking, encoded, film, load, part, policy_of, tone
from tests.support.server import refusal

IMAGE, AUDIO, VIDEO = (part(modality, b"") for modality in ("image", "audio", "video"))


def frames_at(*indices):
    return lambda count, rate: {"frames_indices": [i % count for i in indices], "of": (count, rate)}


def refused(*arguments, **options):
    with pytest.raises(RequestError) as caught:
        load(*arguments, **options)
    return caught.value


@pytest.fixture(scope="module")
def host():
    """A web server that keeps the paths that it was asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/audio")
            self.end_headers()
            self.wfile.write(film(3) if self.path == "/video" else tone(1))

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()


@pytest.mark.parametrize(
    ("rate", "format", "codec", "kept_rate"),
    [
        (16_000, "wav", "pcm_s16le", 16_000),
        (44_100, "mp3", "libmp3lame", 44_100),
        (11_025, "flac", "flac", 11_025),
        (96_000, "flac", "flac", 48_000),
        (44_101, "wav", "pcm_s16le", 48_000),
    ],
)
def test_clip_keeps_its_pitch_its_length_and_a_usual_rate(rate, format, codec, kept_rate):
    [sound] = load("audio", tone(1, rate, format, codec))
    assert sound.rate == kept_rate
    assert len(sound.samples) == pytest.approx(kept_rate, abs=2)
    assert np.abs(np.fft.rfft(sound.samples)).argmax() == 440


@pytest.mark.parametrize(
    ("format", "codec"),
    [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("mp4", "libsvtav1"), ("avi", "mpeg4")],
)
def test_video_gives_the_frames_that_the_sampler_chose(format, codec):
    file = film(30, size=(64, 64), format=format, codec=codec)
    [video] = load("video", file, sample_frames=frames_at(0, 7, 7, -1))
    assert video.metadata["of"] == (30, 10)
    assert video.frames[:, 40, 40, 0].tolist() == pytest.approx([0, 28, 28, 116], abs=3)


def test_video_from_a_phone_is_turned_upright():
    [video] = load("video", film(2, rotation=-90))
    assert video.frames.shape == (1, 64, 48, 3)
    assert video.frames[0, 2, -2, 0] > 200 > video.frames[0, 2, 2, 0]


def test_video_can_be_a_list_of_frames():
    def listed(*files):
        return "data:video/jpeg;base64," + ",".join(map(encoded, files))

    [video] = load("video", listed(png("red"), png("blue")), sample_frames=frames_at(0, 1))
    assert video.frames[:, 0, 0].tolist() == [[255, 0, 0], [0, 0, 255]]
    unequal = listed(png("red"), png("red", (8, 8)))
    assert refused("video", unequal, sample_frames=frames_at(0, 1)).code == "invalid_video"


@pytest.mark.parametrize(
    ("modality", "limit"),
    [
        ("audio", {"max_chat_audio_seconds": 1.5}),
        ("video", {"max_video_seconds": 1.5}),
        ("video", {"max_video_pixels": 64 * 48 + 1}),
    ],
)
@pytest.mark.parametrize("is_cached", [False, True])
def test_limits_count_all_of_a_requests_media(modality, limit, is_cached):
    first, other = (tone(1), tone(1.01)) if modality == "audio" else (film(10), film(11))
    policy = policy_of(**limit)
    assert len(load(modality, first, policy=policy)) == 1
    error = refused(modality, first, first if is_cached else other, policy=policy)
    assert (error.code, error.param) == ("limit_exceeded", "part[1]")
    assert next(iter(limit)).replace("_", "-") in error.reason


@pytest.mark.parametrize(
    ("modality", "limit"),
    [("audio", "max_chat_audio_bytes"), ("video", "max_video_bytes"), ("audio", "max_clips")],
)
def test_files_are_limited_in_size_and_number(modality, limit):
    error = refused(modality, b"12345", b"12345", policy=policy_of(**{limit: 1}))
    assert limit.replace("_", "-") in error.reason


def test_small_file_cannot_expand_past_the_default_limits():
    for modality, file in [
        ("audio", tone(700, 1000, "flac", "flac", hertz=0)),
        ("video", film(2, Fraction(1, 1000))),
    ]:
        assert len(file) < 100_000
        assert refused(modality, file).code == "limit_exceeded"


def test_frames_count_for_their_work_whatever_rate_the_file_claims():
    policy = policy_of(max_video_seconds=1)
    fast = film(300, 10_000, (16, 16))
    assert refused("video", fast, policy=policy).code == "limit_exceeded"


def test_frames_that_grow_in_mid_stream_are_counted_as_they_are_decoded():
    def jpeg(size):
        with av.open(io.BytesIO(film(1, size=size, codec="mpeg4"))) as container:
            image = next(container.decode(video=0)).to_image()
        image.save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    with av.open(file := io.BytesIO(), "w", format="avi") as container:
        stream = container.add_stream("mjpeg", 240, width=16, height=16, pix_fmt="yuvj420p")
        for number, data in enumerate([jpeg((16, 16))] * 10 + [jpeg((1920, 1080))] * 30):
            packet = av.Packet(data)
            packet.stream, packet.pts, packet.time_base = stream, number, Fraction(1, 240)
            container.mux(packet)
    policy = policy_of(max_video_seconds=0.2)
    assert load("video", file.getvalue(), policy=policy)[0].frames.shape == (1, 16, 16, 3)
    error = refused("video", file.getvalue(), policy=policy, salt="b", sample_frames=frames_at(-1))
    assert "--max-video-seconds" in error.reason


@pytest.mark.parametrize("modality", ["audio", "video"])
def test_urls_follow_the_rules_for_images(modality, host, tmp_path):
    allowed = policy_of(allowed_media_domains=["127.0.0.1"])
    (tmp_path / "file").write_bytes(tone(1))
    host.asked.clear()
    assert refused(modality, f"{host.url}/{modality}").code == "unsupported_parameter"
    for url in (tmp_path / "file").as_uri(), str(tmp_path / "file"):
        assert refused(modality, url, policy=allowed).code == "unsupported_parameter"
    assert "HTTP 302" in refused(modality, f"{host.url}/moved", policy=allowed).reason
    assert load(modality, f"{host.url}/{modality}", policy=allowed)
    assert host.asked == ["/moved", f"/{modality}"]


@pytest.mark.parametrize("modality", ["audio", "video"])
def test_playlist_opens_nothing_else(modality, host, tmp_path):
    (tmp_path / "file").write_bytes(tone(1) if modality == "audio" else film(3))
    host.asked.clear()
    for playlist in (
        f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{host.url}/{modality}\n#EXT-X-ENDLIST\n",
        f"ffconcat version 1.0\nfile '{tmp_path / 'file'}'\n",
    ):
        assert refused(modality, playlist.encode()).code == f"invalid_{modality}"
    assert host.asked == []


def test_file_of_the_wrong_kind_is_refused_by_place():
    for modality, file in [("audio", film(3)), ("video", tone(1)), ("video", png("red"))]:
        error = refused(modality, file)
        assert (error.code, error.param) == (f"invalid_{modality}", "part[0]")


def test_damaged_file_is_read_or_refused_and_never_crashes():
    rng, outcomes = random.Random(0), set()
    files = [("audio", tone(0.2, format="flac", codec="flac")), ("audio", tone(0.1))]
    files += [("video", film(6)), ("video", film(6, format="webm", codec="libvpx-vp9"))]
    for _ in range(120):
        modality, whole = rng.choice(files)
        file = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        for _ in range(rng.randrange(6)):
            file[rng.randrange(min(len(file), rng.choice([64, 10**6])))] = rng.randrange(256)
        try:
            load(modality, bytes(file), sample_frames=frames_at(0, -1))
            outcomes.add("read")
        except RequestError as error:
            outcomes.add(error.code)
    assert outcomes - {"limit_exceeded"} == {"read", "invalid_audio", "invalid_video"}


def test_clip_is_decoded_once_for_each_salt():
    policy, file = policy_of(), tone(0.1)
    [one], [again], [other] = (load("audio", file, policy=policy, salt=salt) for salt in "aab")
    assert one is again
    assert one is not other


@pytest.mark.parametrize(
    ("given", "modality"),
    [
        (AUDIO, "audio"),
        (VIDEO, "video"),
        ({"type": "input_audio", "input_audio": {"data": "", "format": "mp3"}}, "audio"),
        ({"input_audio": {"data": "", "format": "wav"}}, "audio"),
        ({"audio_url": "data:,"}, "audio"),
        ({"video_url": "data:,"}, "video"),
        ({"image_url": "data:,"}, "image"),
        ({"type": "input_image", "image_url": "data:,"}, "image"),
    ],
)
def test_each_spelling_of_a_part_is_read_and_a_text_model_names_it(server, given, modality):
    prompt = Chatter(WITH_TOOLS, placeholder=numbered).prompt(*asking(given))
    assert prompt == f"user: <|{modality}_1|>;"
    reply = server.post_chat(messages=asking("Hi", given))
    assert refusal(reply) == (400, "unsupported_parameter", "messages[0].content[1]")
    assert modality in reply.json()["error"]["message"]


def test_audio_in_a_tool_result_becomes_a_note_for_a_text_model(server):
    body = {"messages": [*asking("Hi"), calls("c"), result("c", [AUDIO])]}
    headers = {"X-Endturn-On-Unsupported": "warn"}
    reply = server.http.post("/v1/chat/completions/explain", json=body, headers=headers)
    assert "you cannot hear audio" in reply.json()["prompt"]
    assert "messages[2].content[0]" in reply.headers["x-endturn-ignored"]


def test_each_modality_is_grouped_and_numbered_as_in_vllm():
    prompt = Chatter(WITH_TOOLS, placeholder=numbered).prompt(*asking("?", AUDIO, IMAGE, AUDIO))
    assert prompt == "user: <|audio_1|>\n<|audio_2|>\n<|image_1|>\n?;"


def test_template_that_shows_only_images_does_not_lose_a_video():
    chatter = Chatter(
        "{% for m in messages %}{% for p in m.content %}"
        "{{ '[own]' if p.type == 'image' else p.text }}{% endfor %}{% endfor %}",
        placeholder=numbered,
    )
    assert chatter.prompt(*asking(IMAGE, "?")) == "[own]?"
    assert chatter.prompt(*asking(IMAGE, VIDEO, "?")) == "<|image_1|>\n<|video_1|>\n?"
