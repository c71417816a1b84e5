"""Put a chat's media into its prompt, or object to those that the model cannot take."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
from cachetools import LRUCache

from endturn.core.conversation import MODALITIES, Chat, MediaPart, Message, Modality, join_parts
from endturn.core.errors import RequestError
from endturn.core.objections import Objections
from endturn.engines.base import Engine
from endturn.engines.media import Decoded, Sound, Video
from endturn.generation.prepare.media.limits import MediaPolicy
from endturn.generation.prepare.media.loading import NEEDS_PYAV, audio_seconds, load_media
from endturn.generation.prepare.prompts import Prompt, too_long
from endturn.model.chat.python_template import PythonTemplate
from endturn.model.checkpoint import Checkpoint

_PERCEIVE = {"image": "see images", "audio": "hear audio", "video": "see video"}
_ONE = {"image": "An image", "audio": "An audio clip", "video": "A video"}
# Some processors use fewer tokens for each item when there are several, so a pair is measured.
_PAIR = 2
# A codec pads a clip to whole frames, so one trimmed to a window comes out a little longer.
_PADDING_SECONDS = 0.1
_BLANK_RATE = 16_000

Encode = Callable[[Chat], list[int]]


class MediaAttacher:
    """Screens, loads and attaches the media of one model's chats."""

    def __init__(self, checkpoint: Checkpoint, engine: Engine, policy: MediaPolicy) -> None:
        self._engine = engine
        self._policy = policy
        self._support = engine.capabilities.media
        # Such a renderer may write an item's tokens itself, and then it needs the item's size.
        self._needs_sizes = isinstance(checkpoint.template, PythonTemplate)
        reasons = {modality: self._why_not(modality, checkpoint) for modality in MODALITIES}
        self._refusals = {modality: reason for modality, reason in reasons.items() if reason}
        self._tokens: LRUCache[tuple[object, ...], int] = LRUCache(1024)

    def screen(self, chat: Chat, objections: Objections) -> Chat:
        """Return the chat without the media that the model cannot take, and count the rest."""
        if not (parts := chat.media):
            return chat
        if any(part.modality in self._refusals for part in parts):
            chat = replace(chat, messages=[self._without(m, objections) for m in chat.messages])
        # The count comes before the template, since placing each item takes work.
        self._policy.check_counts(chat.media, self._support.limits)
        return chat

    async def attach(
        self,
        prompt: Prompt,
        chat: Chat,
        encode: Encode,
        settings: Mapping[str, Any],
        salt: str,
        objections: Objections,
    ) -> Prompt:
        """Return the chat's prompt with its media's tokens in place of their placeholders.

        `encode` tokenizes a chat as `prompt` was tokenized. `settings` go to the model's processor.
        """
        items = await load_media(chat.media, self._policy, salt, self._support.sample_frames)
        await self._check_cost(len(prompt.ids), _by_modality(chat, items), encode, settings, salt)
        in_results = {p.path for p in Chat([m for m in chat.messages if m.role == "tool"]).media}
        for part, item in zip(chat.media, items, strict=True):
            if isinstance(item, Sound) and (end := await self._cut(item, encode, settings, salt)):
                reason = f"this model hears only the first {end:g} s of a clip, and this is longer."
                if part.path in in_results:
                    objections.reject_if_strict(part.path, reason)
                else:
                    objections.reject_unless_warn(part.path, f"{reason} Send it in pieces.")
        ids, media = await self._expand(prompt.ids, chat, items, encode, settings)
        return replace(prompt, ids=ids, media=media, audio_seconds=audio_seconds(items))

    async def _expand(
        self,
        ids: list[int],
        chat: Chat,
        items: Sequence[Decoded],
        encode: Encode,
        settings: Mapping[str, Any],
    ) -> tuple[list[int], Any]:
        if self._needs_sizes:
            ids = await asyncio.to_thread(encode, _with_sizes(chat, items))
        return await self._engine.attach_media(ids, _by_modality(chat, items), settings)

    async def _check_cost(
        self,
        length: int,
        media: Mapping[Modality, list[Decoded]],
        encode: Encode,
        settings: Mapping[str, Any],
        salt: str,
    ) -> None:
        """Refuse media that cannot fit the context before they are scaled, which takes gigabytes.

        `length` counts the prompt with its placeholders.
        """
        context_length = self._engine.capabilities.context_length
        for modality, items in media.items():
            for item in items if len(items) > _PAIR else ():
                length += await self._count_tokens(modality, item, _PAIR, encode, settings, salt)
                if length >= context_length:
                    raise too_long("messages", length, context_length)

    async def _cut(
        self, sound: Sound, encode: Encode, settings: Mapping[str, Any], salt: str
    ) -> float | None:
        """Return the second at which the model's processor cuts the clip, or None if it does not.

        It does if the clip's last window adds no tokens. Blanks of whole windows are compared,
        since a clip that ends just inside a window may add none even though it is heard.
        """
        if (window := self._support.audio_window) is None:
            return None

        async def tokens(windows: int) -> int:
            blank = Sound(np.zeros(round(windows * window * _BLANK_RATE), np.float32), _BLANK_RATE)
            return await self._count_tokens("audio", blank, 1, encode, settings, salt)

        needed = math.ceil((len(sound.samples) / sound.rate - _PADDING_SECONDS) / window)
        try:
            if needed < 2 or await tokens(needed - 1) < (most := await tokens(needed)):
                return None
            heard = 1
            while await tokens(heard) < most:
                heard += 1
        except RequestError:  # A processor that refuses a long clip does not cut it in silence.
            return None
        return heard * window

    async def _count_tokens(
        self,
        modality: Modality,
        item: Decoded,
        copies: int,
        encode: Encode,
        settings: Mapping[str, Any],
        salt: str,
    ) -> int:
        """Return the tokens that an item adds, in a prompt with that many copies of it.

        Only the model's processor knows, so it is asked once for each size.
        """
        timing = item.metadata if isinstance(item, Video) else None
        key = (salt, modality, _size(item), copies, repr((settings, timing)))
        if (tokens := self._tokens.get(key)) is None:
            chat = Chat([Message("user", [MediaPart("", "messages", modality)] * copies)])
            ids = await asyncio.to_thread(encode, chat)
            expanded, _ = await self._expand(ids, chat, [item] * copies, encode, settings)
            tokens = self._tokens[key] = (len(expanded) - len(ids)) // copies
        return tokens

    def _why_not(self, modality: Modality, checkpoint: Checkpoint) -> str | None:
        if modality not in self._support.limits:
            usual = f"this model cannot {_PERCEIVE[modality]} on the {self._engine.name} engine."
            return self._support.why_not.get(modality, usual)
        if self._needs_sizes and not self._support.reads_python_renderers:
            mode = checkpoint.tokenizer_mode
            return f"with the tokenizer mode {mode}, only text can be sent, except on vLLM."
        return NEEDS_PYAV if modality != "image" and find_spec("av") is None else None

    def _without(self, message: Message, objections: Objections) -> Message:
        """Object to each refused part and remove it. One in a tool result becomes a note.

        That one is not refused, since an agent cannot take back what its tool returned.
        """

        def screened(part: MediaPart) -> MediaPart | str | None:
            if (reason := self._refusals.get(modality := part.modality)) is None:
                return part
            if message.role != "tool":
                objections.reject_unless_warn(part.path, reason)
                return None
            objections.reject_if_strict(part.path, reason)
            return (
                f"[{_ONE[modality]} was left out here, because you cannot {_PERCEIVE[modality]}.]"
            )

        if isinstance(message.content, str):
            return message
        parts = (part if isinstance(part, str) else screened(part) for part in message.content)
        return message._replace(content=join_parts(parts))


def _by_modality(chat: Chat, items: Sequence[Decoded]) -> dict[Modality, list[Decoded]]:
    grouped = defaultdict(list)
    for part, item in zip(chat.media, items, strict=True):
        grouped[part.modality].append(item)
    return dict(grouped)


def _size(item: Decoded) -> tuple[int, ...]:
    if isinstance(item, Sound):
        return len(item.samples), item.rate
    return item.frames.shape if isinstance(item, Video) else item.size


def _with_sizes(chat: Chat, items: Sequence[Decoded]) -> Chat:
    sizes = map(_size, items)

    def sized(message: Message) -> Message:
        if isinstance(message.content, str):
            return message
        parts = [p if isinstance(p, str) else p._replace(size=next(sizes)) for p in message.content]
        return message._replace(content=parts)

    return replace(chat, messages=[sized(message) for message in chat.messages])
