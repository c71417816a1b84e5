"""The ways in which models set a thought apart from the answer."""

import re
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    name: str
    open: str
    close: str
    """Both are empty where a delegate tells the thought from the answer."""
    aliases: tuple[str, ...] = ()
    """vLLM's names for it."""
    reopen: str = ""
    """What stands between a thought and the next message, where a reply is made of messages."""
    answer_open: str = ""
    answer_close: str = ""
    framing: str = ""
    """A pattern for the markers around the answer, which are not part of it."""

    @property
    def start(self) -> str:
        """Only a message can open with a thought. Further in, the marker is just text."""
        lead = rf"(?:\A|{re.escape(self.reopen)})" if self.reopen else r"\A\s{0,8}"
        return lead + re.escape(self.open.rstrip())


REASONING_FORMATS = (
    ReasoningFormat(
        "harmony",
        "<|channel|>analysis<|message|>",
        "<|end|>",
        aliases=("openai_gptoss",),
        reopen="<|start|>assistant",
        answer_open="<|channel|>final<|message|>",
        framing=r"<\|start\|>assistant|<\|end\|>"
        r"|<\|channel\|>(?:final|commentary)(?: ?(?:<\|constrain\|>)?\w{1,16})?<\|message\|>",
    ),
    ReasoningFormat(
        "command",
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        aliases=("cohere_command3",),
        answer_open="<|START_RESPONSE|>",
        answer_close="<|END_RESPONSE|>",
        framing=r"<\|(?:START|END)_RESPONSE\|>",
    ),
    ReasoningFormat("gemma4", "<|channel>thought\n", "<channel|>"),
    ReasoningFormat("mistral", "[THINK]", "[/THINK]"),
    ReasoningFormat(
        "think",
        "<think>",
        "</think>",
        aliases=("deepseek_r1", "deepseek_v3", "qwen3", "glm45", "glm47", "kimi_k2", "olmo3"),
    ),
)
