"""The items of a Responses input, and the settings that both a request and an item can change."""

import base64
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, get_args

from pydantic import Field

from endturn.core.conversation import MODALITIES, MediaPart, Part
from endturn.core.errors import shorten
from endturn.core.objections import Objections, unsupported_error
from endturn.core.params import Items
from endturn.core.request import JsonFormat
from endturn.dialects.chat.messages import CACHE_HINTS, InputAudio
from endturn.dialects.responses.files import as_text, decode_file, not_text, shown
from endturn.dialects.responses.tools import AnyTool, OtherKind, by_kind
from endturn.dialects.unknown_fields import DialectModel, UnsupportedField, ignorable
from endturn.dialects.validation import required

T = TypeVar("T")

_MEDIA_PARTS = {f"input_{modality}": modality for modality in MODALITIES}
_MEDIA_FIELDS = {"input_audio", *(f"{modality}_url" for modality in MODALITIES)}
_FILE_FIELDS = {"file_data", "file_url", "filename"}
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_SUMMARY_PREFIX = "endturn.1."


def hint_of(shape: DialectModel, name: str, kind: type[T]) -> T | None:
    """Return a label to repeat in the response. Labels are not validated, so this checks it."""
    value = (shape.model_extra or {}).get(name)
    return value if type(value) is kind else None


class TextFormat(DialectModel):
    HINTS = frozenset({"name", "description"})

    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = False

    def to_format(self, objections: Objections) -> JsonFormat | None:
        if self.type == "json_schema":
            return JsonFormat(required(self.definition, "text.format.schema"), self.strict)
        if self.definition:
            objections.reject_unless_warn("text.format.schema", "it needs the type 'json_schema'.")
        return JsonFormat({"type": "object"}) if self.type == "json_object" else None

    def echo(self) -> dict[str, Any]:
        """Return the format as a response repeats it."""
        if self.type != "json_schema":
            return {"type": self.type}
        labels = {name: hint_of(self, name, str) or "" for name in ("name", "description")}
        return {"type": self.type, **labels, "schema": self.definition, "strict": self.strict}


class TextOptions(DialectModel):
    HINTS = frozenset({"verbosity"})

    format: TextFormat | None = None


class Reasoning(DialectModel):
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        "experimental": UnsupportedField("reasoning cannot continue across requests."),
        "generate_summary": ignorable("reasoning is returned in full, with no summary."),
        "mode": ignorable("a model here has one way to reason.", "standard"),
    }

    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    effort: str | None = None
    summary: str | None = None


class InputPart(DialectModel):
    HINTS = CACHE_HINTS | {"detail", "annotations", "logprobs"}

    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    audio_url: str | None = None
    video_url: str | None = None
    input_audio: InputAudio | None = None
    file_id: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None

    @property
    def allows_unknown_keys(self) -> bool:
        return self.type not in ("input_text", "input_file", *_MEDIA_PARTS)

    def to_part(self, path: str, objections: Objections) -> Part | None:
        if self.type == "input_file":
            self._object_to(_MEDIA_FIELDS | {"text"}, path, objections)
            return self._file_text(path, objections)
        if self.file_id:
            reason = "only an input_file can be a stored file. Send the content."
            raise unsupported_error(f"{path}.file_id", reason)
        modality = _MEDIA_PARTS.get(self.type)
        is_inline = modality == "audio" and self.audio_url is None
        field = "input_audio" if is_inline else f"{modality}_url"
        if not self.allows_unknown_keys:
            self._object_to((_MEDIA_FIELDS | _FILE_FIELDS) - {field}, path, objections)
        if is_inline:
            return required(self.input_audio, f"{path}.input_audio").to_part(path)
        if modality:
            return MediaPart(required(getattr(self, field), f"{path}.{field}"), path, modality)
        if self.type in _TEXT_PARTS:
            return required(self.text, f"{path}.text")
        if self.type == "refusal":
            return self.refusal or ""
        objections.reject_unless_warn(
            path, f"a part of type '{shorten(self.type)}' cannot be read."
        )
        return None

    def _object_to(self, fields: set[str], path: str, objections: Objections) -> None:
        """Report those of `fields` that were given, since this type of part does not read them."""
        for name in sorted(self.model_fields_set & fields):
            if getattr(self, name) is not None:
                objections.reject_if_strict(f"{path}.{name}", "it belongs in a separate part.")

    def _file_text(self, path: str, objections: Objections) -> str | None:
        if self.file_data is None and self.file_id:
            raise unsupported_error(f"{path}.file_id", "there is no store. Send file_data.")
        if self.file_url and self.file_data is not None:
            self._object_to({"file_url"}, path, objections)
        elif self.file_url:
            reason = "files are not fetched. Send the content as file_data."
            objections.reject_unless_warn(f"{path}.file_url", reason)
            return None
        path += ".file_data"
        media_type, content = decode_file(required(self.file_data, path), path)
        if (text := as_text(content, media_type)) is None:
            objections.reject_unless_warn(path, not_text(self.filename))
            return None
        return shown(self.filename, text)


Parts = str | Items[InputPart]


class InputItem(DialectModel):
    HINTS = frozenset({"phase", "caller", "execution"})

    type: str
    id: str | None = None
    status: str | None = None


class PastOutput(InputItem):
    """An item that a model wrote, which clients send back with any extra keys that it came with."""

    HINTS = InputItem.HINTS | {"async"}

    @property
    def allows_unknown_keys(self) -> bool:
        return True


class MessageItem(InputItem):
    type: Literal["message"] = "message"
    role: str
    content: Parts

    @property
    def allows_unknown_keys(self) -> bool:
        return self.role == "assistant"


class AgentMessage(InputItem):
    """A message from one of Codex's agents to another."""

    type: Literal["agent_message"]
    author: str
    recipient: str
    content: Parts


class ReasoningItem(PastOutput):
    type: Literal["reasoning"]
    content: Parts = ""
    summary: Parts = ""
    encrypted_content: str = ""


class FunctionCall(PastOutput):
    type: Literal["function_call"]
    call_id: str = ""
    name: str
    namespace: str = ""
    arguments: str = "{}"


class CustomCall(PastOutput):
    type: Literal["custom_tool_call"]
    call_id: str = ""
    name: str
    namespace: str = ""
    input: str


class SearchCall(PastOutput):
    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: dict[str, Any] | str = "{}"


class ShellCall(PastOutput):
    type: Literal["local_shell_call"]
    call_id: str = ""
    action: dict[str, Any]


class CallOutput(InputItem):
    HINTS = InputItem.HINTS | {"name", "namespace"}

    type: Literal["function_call_output", "custom_tool_call_output", "local_shell_call_output"]
    call_id: str = ""
    output: Parts


class SearchOutput(InputItem):
    type: Literal["tool_search_output"]
    call_id: str = ""
    tools: Items[AnyTool]


class AdditionalTools(InputItem):
    HINTS = frozenset({"role"})

    type: Literal["additional_tools"]
    tools: Items[AnyTool]


class ConfigurationUpdate(InputItem):
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        "tools": UnsupportedField("change the request's tools, or send an additional_tools item.")
    }

    type: Literal["configuration_update"]
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()


class CompactionTrigger(InputItem):
    type: Literal["compaction_trigger"]


class Compaction(PastOutput):
    """A conversation's summary, which the caller keeps and sends in the conversation's place."""

    type: Literal["compaction", "compaction_summary", "context_compaction"]
    encrypted_content: str = ""

    @staticmethod
    def pack(summary: str) -> str:
        """Encode a summary. It is the caller's own text, so any server may read it unencrypted."""
        return _SUMMARY_PREFIX + base64.b64encode(summary.encode()).decode()

    def unpack(self) -> str | None:
        """Return the summary, or None if endturn did not write it."""
        if not self.encrypted_content.startswith(_SUMMARY_PREFIX):
            return None
        try:
            packed = self.encrypted_content.removeprefix(_SUMMARY_PREFIX)
            return base64.b64decode(packed, validate=True).decode()
        except ValueError:
            return None


class ItemReference(DialectModel):
    type: Literal["item_reference"] = "item_reference"
    id: str = Field(min_length=1)


_SHAPES: tuple[type[DialectModel], ...] = (
    *(MessageItem, AgentMessage, ReasoningItem, FunctionCall, CustomCall, SearchCall, ShellCall),
    *(CallOutput, SearchOutput, AdditionalTools, ConfigurationUpdate),
    *(CompactionTrigger, Compaction, ItemReference),
)
ITEMS = {kind: s for s in _SHAPES for kind in get_args(s.model_fields["type"].annotation)}


def _untyped_kind(item: dict[str, Any]) -> str:
    return "item_reference" if item.get("id") and not item.get("role") else "message"


if TYPE_CHECKING:
    Item = InputItem | ItemReference | OtherKind
else:
    Item = by_kind(ITEMS, _untyped_kind)

_PARTS_FIELDS: Mapping[type, str] = {
    MessageItem: "content",
    AgentMessage: "content",
    CallOutput: "output",
}


def stored_files(items: Sequence[Item]) -> list[tuple[int, str, list[int]]]:
    """Find the parts that name a stored file: each item's index, its field, and their indexes."""
    found = []
    for i, item in enumerate(items):
        field = _PARTS_FIELDS.get(type(item))
        if field and isinstance(parts := getattr(item, field), list):
            places = [
                j
                for j, part in enumerate(parts)
                if part.file_id and part.type == "input_file" and part.file_data is None
            ]
            found += [(i, field, places)] if places else []
    return found
