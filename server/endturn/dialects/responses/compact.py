"""`/v1/responses/compact`: the model summarises a conversation, to stand in its place."""

from collections.abc import Mapping
from typing import Any, Literal

from endturn.core.chunk import Chunk
from endturn.core.errors import RequestError
from endturn.core.objections import Objections, unsupported_error
from endturn.core.reply import Reply
from endturn.dialects.responses.body import ResponsesBody
from endturn.dialects.responses.items import MessageItem
from endturn.dialects.responses.stored import Json, listed, pack_input
from endturn.dialects.responses.transcript import Transcript
from endturn.dialects.responses.writer import ResponsesWriter

_FIELDS = ("id", "created_at", "usage", "status", "incomplete_details")


class CompactBody(ResponsesBody):
    """A conversation to summarise. Codex also sends its tools and settings, as on other turns."""

    model: str
    stream: Literal[False] = False
    background: Literal[False] = False
    store: Literal[False] = False

    @property
    def compacts(self) -> bool:
        return True

    def writer(
        self, model: str, reply: Reply, reply_id: str, transcript: Transcript | None = None
    ) -> ResponsesWriter:
        messages = (item for item in self.all_items if isinstance(item, MessageItem))
        kept = [message for message in messages if message.role != "assistant"]
        return _CompactWriter(super().writer(model, reply, reply_id).response, reply, kept)

    def _read(self, objections: Objections) -> Transcript:
        if self.conversation:
            reason = "a stored conversation is not compacted in place. Send its items as input."
            raise unsupported_error("conversation", reason)
        return super()._read(objections)


class _CompactWriter(ResponsesWriter):
    """Writes the messages that the model did not write, and then the summary."""

    def __init__(self, settings: Mapping[str, Any], reply: Reply, kept: list[MessageItem]) -> None:
        super().__init__({"id": settings["id"]}, reply.usage, {}, compacts=True)
        self._kept = kept

    def whole(self, choices: list[Chunk]) -> Json:
        if not choices[0].text.strip():  # The caller would throw its conversation away for nothing.
            reason = "The model wrote no summary. Leave it more room, or lower reasoning.effort."
            raise RequestError(None, reason, code="no_summary")
        response = super().whole(choices)
        output = [*map(listed, pack_input(self._kept)), *response["output"]]
        fields = {name: response[name] for name in _FIELDS}
        return {"object": "response.compaction", **fields, "output": output}
