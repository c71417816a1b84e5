"""Load a chat's images within the operator's limits, and estimate their cost in tokens."""

import asyncio
import base64
import hashlib
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

import httpx
import numpy as np
from cachetools import LRUCache
from PIL import Image, ImageOps

from endturn.core.cache import Cache
from endturn.core.conversation import Chat, ImagePart, Message, join_parts
from endturn.core.errors import RequestError, first_line, shorten
from endturn.core.objections import Objections, unsupported_error
from endturn.engines.base import Engine
from endturn.generation.prepare.prompts import too_long

# Pillow reads dozens of other formats, some of them by running other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_FETCH_SECONDS = 10
_PIXEL_BYTES = 4  # Pillow pads an RGB pixel to four bytes.
_LEFT_OUT = "[An image was left out here, because you cannot see images.]"
# Some processors use fewer tokens per image when there are several, so a pair is measured.
_PAIR = Chat([Message("user", [ImagePart("", "messages")] * 2)])


@dataclass(frozen=True, slots=True)
class ImagePolicy:
    allowed_media_domains: Sequence[str]
    max_images: int
    max_image_bytes: int
    max_image_pixels: int
    cache: Cache[Image.Image]


def leave_out_images(chat: Chat, reason: str, objections: Objections) -> Chat:
    """Object to each image and remove it. One in a tool result becomes a note, not a refusal.

    An agent cannot take back what its tool returned.
    """

    def stand_in(image: ImagePart, message: Message) -> str | None:
        if message.role == "tool":
            objections.reject_if_strict(image.path, reason)
            return _LEFT_OUT
        objections.reject_unless_warn(image.path, reason)
        return None

    def without(message: Message) -> Message:
        if isinstance(message.content, str):
            return message
        parts = (p if isinstance(p, str) else stand_in(p, message) for p in message.content)
        return message._replace(content=join_parts(parts))

    return replace(chat, messages=[without(message) for message in chat.messages])


def check_image_count(parts: Sequence[ImagePart], policy: ImagePolicy) -> None:
    if len(parts) > policy.max_images:
        reason = f"there are {len(parts)} images; the limit is {policy.max_images} (--max-images)."
        raise RequestError("messages", reason, code="limit_exceeded")


async def load_images(
    parts: Sequence[ImagePart], policy: ImagePolicy, salt: str | None
) -> list[Image.Image]:
    check_image_count(parts, policy)
    images = []
    pixels_left = policy.max_image_pixels
    for part in parts:
        try:
            url = part.url.strip()
            source = url if url[:5].lower() == "data:" else await _fetch(url, policy)
            images.append(await asyncio.to_thread(_load, source, pixels_left, policy, salt))
        except RequestError as error:
            error.param = part.path
            raise
        pixels_left -= images[-1].width * images[-1].height
    return images


class ImageCost:
    """Refuses images that cannot fit the context before they are scaled, which can take gigabytes.

    Only the model's processor knows an image's token count, so it is asked once for each size.
    """

    def __init__(self, engine: Engine, encode: Callable[[Chat], list[int]]) -> None:
        self._engine = engine
        self._encode = encode
        self._tokens: LRUCache[tuple[object, ...], int] = LRUCache(1024)

    async def check(
        self, length: int, images: list[Image.Image], settings: Mapping[str, Any], salt: str
    ) -> None:
        """Raise if the images do not fit. `length` counts the prompt with its placeholders."""
        if len(images) <= len(_PAIR.images):
            return
        context_length = self._engine.capabilities.context_length
        for image in images:
            key = (salt, image.size, repr(settings))
            if (tokens := self._tokens.get(key)) is None:
                ids = self._encode(_PAIR)
                expanded, _ = await self._engine.attach_images(ids, [image] * 2, settings)
                tokens = self._tokens[key] = (len(expanded) - len(ids)) // 2
            length += tokens
            if length >= context_length:
                raise too_long("messages", length, context_length)


def _load(
    source: str | bytes, pixels_left: int, policy: ImagePolicy, salt: str | None
) -> Image.Image:
    """Decode a data: URL or a file's bytes. The cache key is the content, as URLs can change."""
    key = hashlib.sha256(source.encode() if isinstance(source, str) else source).digest()
    image = policy.cache.get(salt, key)
    policy.cache.count(1, image is not None)
    if image is None or image.width * image.height > pixels_left:
        data = _read_data_url(source, policy) if isinstance(source, str) else source
        image = _decode(data, pixels_left, policy)
        policy.cache.put(salt, key, image, image.width * image.height * _PIXEL_BYTES)
    return image


def _read_data_url(url: str, policy: ImagePolicy) -> bytes:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise _unreadable("a data: URL must have the form data:image/png;base64,...")
    _check_size(len(payload) * 3 // 4, policy)
    try:
        return base64.urlsafe_b64decode(unquote(payload) + "==")
    except ValueError as error:
        raise _unreadable(f"the data is not base64: {first_line(error)}") from None


async def _fetch(text: str, policy: ImagePolicy) -> bytes:
    try:
        url = httpx.URL(text)
        # The host is checked as httpx parses it, since httpx makes the connection.
        if url.scheme not in ("http", "https") or url.host not in policy.allowed_media_domains:
            raise unsupported_error(
                None,
                f"the server fetches no images from '{shorten(url.host or text)}'. Send a data: "
                "URL, or start the server with --allowed-media-domains.",
            )
        data = bytearray()
        async with (
            asyncio.timeout(_FETCH_SECONDS),
            await asyncio.to_thread(httpx.AsyncClient) as client,
            client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response,
        ):
            if response.status_code != 200:  # A redirect could lead off the allowed hosts.
                raise _unreadable(f"its URL answered with HTTP {response.status_code}.")
            async for piece in response.aiter_raw():
                data += piece
                _check_size(len(data), policy)
        return bytes(data)
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, ValueError) as error:
        raise _unreadable(f"its URL could not be fetched: {first_line(error)}") from None


def _decode(data: bytes, pixels_left: int, policy: ImagePolicy) -> Image.Image:
    too_many = RequestError(
        None,
        f"the images have over {policy.max_image_pixels} pixels in all (--max-image-pixels).",
        code="limit_exceeded",
    )
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > pixels_left:  # Only the header has been read so far.
            raise too_many
        upright = _in_eight_bits(ImageOps.exif_transpose(image)).convert("RGBA")
    except Image.DecompressionBombError:
        raise too_many from None
    except (OSError, ValueError, SyntaxError):
        raise _unreadable("it is not a whole PNG, JPEG, WebP or GIF image.") from None
    # Transparent pixels are mostly black underneath, which would hide black lines.
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey to 8 bits. Pillow would clip it at 255, turning nearly all of it white."""
    if not image.mode.startswith("I"):
        return image
    levels = np.asarray(image)
    grey = Image.fromarray((levels >> 8).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return grey


def _check_size(size: int, policy: ImagePolicy) -> None:
    if size > policy.max_image_bytes:
        reason = f"the image is over {policy.max_image_bytes} bytes (--max-image-bytes)."
        raise RequestError(None, reason, code="limit_exceeded")


def _unreadable(reason: str) -> RequestError:
    return RequestError(None, reason, code="invalid_image")
