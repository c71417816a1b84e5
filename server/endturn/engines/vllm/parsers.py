"""vLLM's own tool and reasoning parsers, for the formats that we do not read ourselves."""

from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager


def tool_names() -> frozenset[str]:
    return frozenset(ToolParserManager.list_registered())


def reasoning_names() -> frozenset[str]:
    return frozenset(ReasoningParserManager.list_registered())
