"""Count a request's image tokens before its images are scaled, which can take gigabytes."""

from collections.abc import Callable, Mapping
from typing import Any

from cachetools import LRUCache
from PIL.Image import Image

from endturn.conversation import Chat, ImagePart, Message
from endturn.engines.base import Engine
from endturn.generation.prepare.prompts import too_long

# Some processors spend less on each of several images than on a single one.
_PAIR = Chat([Message("user", [ImagePart("", "messages")] * 2)])


class ImageCost:
    """Only the model's processor knows what an image costs, so it is asked once for each size."""

    def __init__(self, engine: Engine, encode: Callable[[Chat], list[int]]) -> None:
        self._engine = engine
        self._encode = encode
        self._tokens: LRUCache[tuple[object, ...], int] = LRUCache(1024)

    async def check(
        self, length: int, images: list[Image], settings: Mapping[str, Any], salt: str
    ) -> None:
        """`length` is that of the prompt with a placeholder for each image."""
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
