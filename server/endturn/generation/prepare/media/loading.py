"""Fetch and decode a chat's media, within the operator's limits."""

import asyncio
import base64
import hashlib
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from urllib.parse import unquote

import httpx
from PIL.Image import Image

from endturn.core.concurrency import in_thread
from endturn.core.conversation import MediaPart, Modality
from endturn.core.errors import RequestError, first_line, shorten
from endturn.core.objections import unsupported_error
from endturn.engines.media import Decoded, FrameSampler, Sound, first_frame
from endturn.generation.prepare.media.images import read_image
from endturn.generation.prepare.media.limits import PLURALS, Budget, MediaPolicy, unreadable

NEEDS_PYAV = "audio and video need the audio extra. On the server, `pip install av`."
_FETCH_SECONDS = {"image": 10, "audio": 10, "video": 30}
_USUAL_TYPES = {"image": "image/png", "audio": "audio/wav", "video": "video/mp4"}
_PIXEL_BYTES = 4  # Pillow pads an RGB pixel to four bytes.
# This is vLLM's type for a video that is sent as its frames, with commas between them.
_FRAME_LIST = "data:video/jpeg;base64"


async def load_media(
    parts: Sequence[MediaPart],
    policy: MediaPolicy,
    salt: str | None,
    sample_frames: FrameSampler = first_frame,
) -> list[Decoded]:
    """Return each part decoded. An error names the part."""
    if not parts:
        return []
    policy.check_counts(parts, {})
    budget, items = Budget(policy), []
    for part in parts:
        modality, url = part.modality, part.url.strip()
        try:
            if modality != "image" and find_spec("av") is None:
                raise unsupported_error(None, NEEDS_PYAV)
            source = url if url[:5].lower() == "data:" else await _fetch(url, modality, policy)
            async with nullcontext() if modality == "image" else policy.clip_decoders:
                item = await in_thread(_load, source, modality, policy, budget, salt, sample_frames)
        except RequestError as error:
            error.param = part.path
            raise
        items.append(item)
    return items


def audio_seconds(items: Sequence[Decoded]) -> float:
    """Return the length of all the audio clips among the items."""
    return sum(len(item.samples) / item.rate for item in items if isinstance(item, Sound))


def _load(
    source: str | bytes,
    modality: Modality,
    policy: MediaPolicy,
    budget: Budget,
    salt: str | None,
    sample_frames: FrameSampler,
) -> Decoded:
    """Decode a data: URL or a file's bytes. The cache key is the content, as URLs can change."""
    digest = hashlib.sha256(source.encode() if isinstance(source, str) else source).digest()
    key = modality, isinstance(source, str), digest
    cached = policy.cache.get(salt, key)
    policy.cache.count(1, cached is not None)
    if cached:
        for name, amount in cached[1].items():
            budget.spend(name, amount)
        return cached[0]
    before = dict(budget.spent)
    files = _read_data_url(source, modality, policy) if isinstance(source, str) else source
    item = _decode(files, modality, budget, sample_frames)
    cost = {name: spent - before[name] for name, spent in budget.spent.items()}
    size = item.width * item.height * _PIXEL_BYTES if isinstance(item, Image) else item[0].nbytes
    policy.cache.put(salt, key, (item, cost), size)
    return item


def _decode(
    file: bytes | list[bytes], modality: Modality, budget: Budget, sample_frames: FrameSampler
) -> Decoded:
    if modality == "image":
        assert isinstance(file, bytes)
        return read_image(file, budget, "max_image_pixels")
    from endturn.generation.prepare.media import audio, video  # These import PyAV, an extra.

    if isinstance(file, list):
        return video.read_frames(file, budget, sample_frames)
    if modality == "audio":
        return audio.read_sound(file, budget)
    return video.read_video(file, budget, sample_frames)


def _read_data_url(url: str, modality: Modality, policy: MediaPolicy) -> bytes | list[bytes]:
    """Return the URL's file, or one for each frame if it is a list of frames."""
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        form = f"data:{_USUAL_TYPES[modality]};base64,..."
        raise unreadable(modality, f"a data: URL must have the form {form}")
    policy.check_size(len(payload) * 3 // 4, modality)
    try:
        if modality == "video" and header.lower() == _FRAME_LIST:
            # A frame counts for a second, so any beyond these would be refused.
            frames = payload.split(",", int(policy.max_video_seconds) + 1)
            return list(map(_from_base64, frames))
        return _from_base64(payload)
    except ValueError as error:
        raise unreadable(modality, f"the data is not base64: {first_line(error)}") from None


def _from_base64(text: str) -> bytes:
    return base64.urlsafe_b64decode(unquote(text) + "==")


async def _fetch(text: str, modality: Modality, policy: MediaPolicy) -> bytes:
    try:
        url = httpx.URL(text)
        # The host is checked as httpx parses it, since httpx makes the connection.
        if url.scheme not in ("http", "https") or url.host not in policy.allowed_media_domains:
            raise unsupported_error(
                None,
                f"the server fetches no {PLURALS[modality]} from '{shorten(url.host or text)}'. "
                "Send a data: URL, or start the server with --allowed-media-domains.",
            )
        data = bytearray()
        async with (
            asyncio.timeout(_FETCH_SECONDS[modality]),
            await asyncio.to_thread(httpx.AsyncClient) as client,
            client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response,
        ):
            if response.status_code != 200:  # A redirect could lead off the allowed hosts.
                raise unreadable(modality, f"its URL answered with HTTP {response.status_code}.")
            async for piece in response.aiter_raw():
                data += piece
                policy.check_size(len(data), modality)
        return bytes(data)
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, ValueError) as error:
        reason = f"its URL could not be fetched: {first_line(error)}"
        raise unreadable(modality, reason) from None
