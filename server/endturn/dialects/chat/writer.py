"""The replies to one chat and to several."""

from collections import defaultdict
from itertools import chain
from typing import Any

from endturn.core.chunk import Chunk
from endturn.core.reply import Reply
from endturn.core.tool_call_stream import split_steps
from endturn.dialects.openai_common import (
    OpenAIBody,
    OpenAIWriter,
    content_logprobs,
    prompt_details,
)

_NO_PROMPT_DETAILS = dict.fromkeys(("prompt_logprobs", "prompt_token_ids", "prompt_text"))
_OPENING = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}


class ChatWriter(OpenAIWriter):
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"
    PLAIN_CHOICE = (
        b'{"index":%d,"delta":{"content":%b},"logprobs":null,"finish_reason":null,"token_ids":null}'
    )

    def __init__(self, body: OpenAIBody, model: str, reply: Reply, reply_id: str) -> None:
        super().__init__(body, model, reply, reply_id)
        self._calls_begun: defaultdict[int, int] = defaultdict(int)

    def opening(self, chunk: Chunk) -> dict[str, Any]:
        # OpenAI and vLLM send the role by itself, so clients may skip a choice's first event.
        return {
            "choices": [{"index": chunk.index, **_OPENING}],
            "prompt_token_ids": None,
            "prompt_text": None,
            **prompt_details(chunk),
        }

    def choice(self, chunk: Chunk, *, streamed: bool) -> dict[str, Any]:
        message: dict[str, Any] = {}
        if not streamed:
            message = {
                "role": "assistant",
                "content": chunk.text or (None if chunk.tool_calls else ""),
                "refusal": None,
                "audio": None,
                "reasoning": None,
            }
        elif chunk.text:
            message["content"] = chunk.text
        if chunk.reasoning:  # Some clients read one name, and some the other.
            message["reasoning"] = message["reasoning_content"] = chunk.reasoning
        if streamed:
            calls = self._fragments(chunk) if chunk.call_deltas else []
        else:
            calls = [_call(*call) for call in chunk.tool_calls or ()]
        if calls:
            message["tool_calls"] = calls
        logprobs = None
        if chunk.logprobs is not None:
            logprobs = {"content": content_logprobs(chunk.logprobs), "refusal": None}
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

    def extra_fields(self, chunk: Chunk) -> dict[str, Any]:
        return _NO_PROMPT_DETAILS | prompt_details(chunk)

    def _fragments(self, chunk: Chunk) -> list[dict[str, Any]]:
        """Return one entry per call. Some clients keep only the last entry with each index."""
        entries: list[dict[str, Any]] = []
        for step in chain(*split_steps(chunk)):
            if step.kind == "begin":
                position = self._calls_begun[chunk.index]
                self._calls_begun[chunk.index] += 1
                entries.append({"index": position, **_call(step.id, step.name, "")})
            elif step.arguments and entries:
                entries[-1]["function"]["arguments"] += step.arguments
            elif step.arguments:
                position = self._calls_begun[chunk.index] - 1
                entries.append({"index": position, "function": {"arguments": step.arguments}})
        return entries


class ChatBatchWriter(ChatWriter):
    """Writes the choices of several chats. What is said of a prompt goes on its choices."""

    def choice(self, chunk: Chunk, *, streamed: bool) -> dict[str, Any]:
        return super().choice(chunk, streamed=streamed) | prompt_details(chunk)

    def extra_fields(self, chunk: Chunk) -> dict[str, Any]:
        return _NO_PROMPT_DETAILS


def _call(id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
