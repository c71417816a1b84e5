"""The chat reply."""

from collections import defaultdict
from typing import Any

from endturn.chunk import Chunk
from endturn.dialects.openai_common import OpenAIBody, OpenAIWriter, about_prompt, content_logprobs
from endturn.reply import Reply


class ChatWriter(OpenAIWriter):
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"
    PLAIN_CHOICE = b'{"index":%d,"delta":{"content":%b},"logprobs":null,"finish_reason":null}'

    def __init__(self, body: OpenAIBody, model: str, reply: Reply, reply_id: str) -> None:
        super().__init__(body, model, reply, reply_id)
        self._calls_sent: defaultdict[int, int] = defaultdict(int)

    def choice(self, chunk: Chunk, *, first: bool, streamed: bool) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant"} if first else {}
        if not streamed:
            message |= {
                "content": chunk.text or (None if chunk.tool_calls else ""),
                "refusal": None,
            }
        elif chunk.text or first:
            message["content"] = chunk.text
        if chunk.reasoning:  # Clients are split between the two names.
            message["reasoning"] = message["reasoning_content"] = chunk.reasoning
        for call in chunk.tool_calls or ():
            position = {"index": self._calls_sent[chunk.index]} if streamed else {}
            function = {"name": call.name, "arguments": call.arguments}
            written = {**position, "id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(written)
            self._calls_sent[chunk.index] += 1
        logprobs = None
        if chunk.logprobs is not None:
            logprobs = {"content": content_logprobs(chunk.logprobs), "refusal": None}
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

    def prompt_fields(self, chunk: Chunk) -> dict[str, Any]:
        return about_prompt(chunk)
