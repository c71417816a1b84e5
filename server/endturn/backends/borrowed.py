"""What a model borrows from its engine's own handlers, and the guard on the media sent to them."""

import asyncio
import base64
import io
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from PIL.Image import Image

from endturn.backends.pooling import ReadingBackend
from endturn.core.concurrency import in_thread
from endturn.core.conversation import MediaPart
from endturn.core.errors import RequestError
from endturn.core.objections import unsupported_error
from endturn.core.request import Task
from endturn.engines.handlers import Handlers
from endturn.generation.prepare.media.limits import MediaPolicy
from endturn.generation.prepare.media.loading import NEEDS_PYAV, load_media

# These fields hold the caller's own JSON, in which vLLM looks for no media.
_OPAQUE = ("chat_template_kwargs", "data")
_TEXT_PARTS = ("text", "input_text", "output_text")
_CHECKED_RATE = 16000


@dataclass(frozen=True, slots=True)
class Borrowed:
    """A model's access to its engine's handlers."""

    handlers: Handlers
    tasks: Collection[Task]
    """The tasks that the handlers do because the backend does not."""
    media: MediaPolicy
    max_audio_seconds: float

    async def inline_images(self, body: dict[str, Any], salt: str) -> None:
        """Load the body's images under our rules, and put them back as data: URLs.

        The handler then has nothing to fetch, and decodes only what we encoded.
        """
        found = list(_images_in(body))
        images = await load_media([part for part, _, _ in found], self.media, salt)
        for (_, holder, key), image in zip(found, images, strict=True):
            assert isinstance(image, Image)
            holder[key] = await asyncio.to_thread(_data_url, image)

    async def check_recording(self, file: bytes) -> float:
        """Return a recording's length in seconds, or refuse it as our own speech routes would."""
        if find_spec("av") is None:
            raise unsupported_error("file", NEEDS_PYAV)
        from endturn.backends.recording import length_of, read_windows

        seconds = await in_thread(length_of, file, self.max_audio_seconds)
        await in_thread(lambda: next(read_windows(file, _CHECKED_RATE, 1)))
        return seconds


class BorrowedBackend(ReadingBackend):
    """A model whose tasks only the engine's handlers can do, such as a classifier."""


Found = tuple[MediaPart, Any, Any]
"""An image, with the container and the key under which the body holds its URL."""


def _images_in(body: dict[str, Any]) -> Iterator[Found]:
    for name, value in body.items():
        if name == "images" and isinstance(value, list):
            yield from (_image(value, i, f"images[{i}]") for i in range(len(value)))
        elif name not in _OPAQUE:
            yield from _images_under(value, name)


def _images_under(value: Any, path: str) -> Iterator[Found]:
    """Find the images in each `content` list, and rewrite its parts so that they hold no more.

    vLLM reads a part by its keys as well as by its type, and finds cached media by a part's uuid.
    """
    if isinstance(value, list):
        for i, item in enumerate(value):
            if isinstance(item, dict | list):
                yield from _images_under(item, f"{path}[{i}]")
    elif isinstance(value, dict) and isinstance(parts := value.get("content"), list):
        for i, part in enumerate(parts):
            if isinstance(part, str):
                continue
            where = f"{path}.content[{i}]"
            kind = part.get("type", "image_url") if isinstance(part, dict) else None
            if kind in _TEXT_PARTS:
                parts[i] = {"type": kind, "text": part.get("text")}
            elif kind in ("image_url", "input_image") and (source := part.get("image_url")):
                holder = {"url": source.get("url") if isinstance(source, dict) else source}
                parts[i] = {"type": "image_url", "image_url": holder}
                yield _image(holder, "url", where)
            else:
                raise unsupported_error(where, "this route takes only text and images.")


def _image(holder: Any, key: Any, path: str) -> Found:
    if not isinstance(url := holder[key], str):
        raise RequestError(path, "an image's URL must be a string.")
    return MediaPart(url, path), holder, key


def _data_url(image: Image) -> str:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getbuffer()).decode()}"
