"""How a checkpoint writes its tool calls and its reasoning."""

from endturn.model.formats.detect import REASONING_NAMES, TOOL_NAMES, detect_format
from endturn.model.formats.output import OutputFormat, ReasoningFormat
from endturn.model.formats.tool_format import ToolFormat

__all__ = [
    "REASONING_NAMES",
    "TOOL_NAMES",
    "OutputFormat",
    "ReasoningFormat",
    "ToolFormat",
    "detect_format",
]
