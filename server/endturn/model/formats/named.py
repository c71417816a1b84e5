"""The formats that --tool-call-parser and --reasoning-parser can name.

No model needs an entry here. An entry applies when an operator names it, and it adds the variants
that models are known to write although no template renders them.
"""

from dataclasses import replace

from endturn.model.formats.output import Framing, ReasoningFormat
from endturn.model.formats.tool_format import CallSyntax, Json, Markup, ToolFormat

# DeepSeek's markers contain a full-width bar and a low block.
_CALLS_BEGIN, _CALL_BEGIN, _SEP, _CALL_END, _CALLS_END = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)
_OBJECT = '{"name": "{name}", "arguments": '
_LISTED = CallSyntax(_OBJECT, "}", separator=", ", close="]")
_BARE = CallSyntax('{"name": "{name}", "parameters": ', "}")
_DEEPSEEK = CallSyntax("", _CALL_END, open=_CALLS_BEGIN, close=_CALLS_END)
_PARAMETERS = Markup("<parameter=", ">\n", "\n</parameter>\n")
_KEYS_AND_VALUES = Markup("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n")
_HARMONY_HEADS = (
    "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
    *(
        f"{route}{content_type}<|message|>"
        for route in (
            "<|channel|>{type} to=functions.{name}",
            " to=functions.{name}<|channel|>{id}",
            " to=functions.{name}",
            "<|channel|>{type} to=functions.{name}<|channel|>{id}",
        )
        for content_type in ("", " {type}", " <|constrain|>{type}")
    ),
)


def _format(name: str, *syntaxes: CallSyntax, aliases: str = "") -> ToolFormat:
    return ToolFormat(name, syntaxes, tuple(aliases.split()))


TOOL_FORMATS = (
    _format(
        "hermes",
        CallSyntax(f"<tool_call>\n{_OBJECT}", "}\n</tool_call>", separator="\n"),
        aliases="qwen3_json",
    ),
    _format(
        "qwen3_xml",
        CallSyntax(
            "<tool_call>\n<function={name}>\n",
            "</function>\n</tool_call>",
            _PARAMETERS,
            separator="\n",
        ),
        aliases="qwen3_coder",
    ),
    _format(
        "glm",
        CallSyntax("<tool_call>{name}\n", "</tool_call>", _KEYS_AND_VALUES, separator="\n"),
        aliases="glm45 glm47",
    ),
    _format(
        "gemma4",
        *(
            CallSyntax(f"<|tool_call>{word}:{{name}}", "<tool_call|>", Json('<|"|>'))
            for word in ("call", "")
        ),
    ),
    _format(
        "mistral_args",
        CallSyntax("[TOOL_CALLS]{name}[ARGS]"),
        CallSyntax("[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]"),
        CallSyntax("[TOOL_CALLS]{name}"),
        aliases="mistral",
    ),
    _format("mistral_list", replace(_LISTED, open="[TOOL_CALLS]["), aliases="mistral"),
    _format("granite", replace(_LISTED, open="<|tool_call|>[")),
    _format(
        "command",
        CallSyntax(
            '\n    {"tool_call_id": "{index}", "tool_name": "{name}", "parameters": ',
            "}",
            open="<|START_ACTION|>[",
            separator=",",
            close="\n]<|END_ACTION|>",
        ),
        aliases="cohere_command3",
    ),
    _format(
        "deepseek_v3",
        replace(
            _DEEPSEEK,
            head=f"{_CALL_BEGIN}function{_SEP}{{name}}\n```json\n",
            tail=f"\n```{_CALL_END}",
            separator="\n",
        ),
    ),
    _format("deepseek_v31", replace(_DEEPSEEK, head=f"{_CALL_BEGIN}{{name}}{_SEP}")),
    _format(
        "kimi_k2",
        *(
            CallSyntax(
                f"<|tool_call_begin|>{call_id}<|tool_call_argument_begin|>",
                "<|tool_call_end|>",
                open="<|tool_calls_section_begin|>",
                close="<|tool_calls_section_end|>",
            )
            for call_id in ("functions.{name}:{index}", "{name}:{index}", "{name}")
        ),
    ),
    ToolFormat(
        "harmony",
        tuple(CallSyntax(head, separator=None) for head in _HARMONY_HEADS),
        ("openai",),
        outranks_template=True,
    ),
    _format(
        "llama",
        _BARE,
        replace(_BARE, open="<|python_tag|>"),
        replace(_BARE, open="<|python_start|>", close="<|python_end|>"),
        aliases="llama3_json llama4_json",
    ),
)

REASONING_FORMATS = (
    ReasoningFormat(
        "harmony",
        "<|channel|>analysis<|message|>",
        "<|end|>",
        ("openai_gptoss",),
        reopen="<|start|>assistant",
    ),
    ReasoningFormat("command", "<|START_THINKING|>", "<|END_THINKING|>", ("cohere_command3",)),
    ReasoningFormat("gemma4", "<|channel>thought\n", "<channel|>"),
    ReasoningFormat("mistral", "[THINK]", "[/THINK]"),
    ReasoningFormat(
        "think",
        "<think>",
        "</think>",
        ("deepseek_r1", "deepseek_v3", "qwen3", "glm45", "glm47", "kimi_k2", "olmo3"),
    ),
)

FRAMINGS = {
    "harmony": Framing(
        "<|channel|>final<|message|>",
        other_opens=tuple(
            f"<|channel|>{channel}{content_type}<|message|>"
            for channel in ("final", "commentary")
            for content_type in ("", " {type}", " <|constrain|>{type}")
        ),
        other_closes=("<|call|>",),
    ),
    "command": Framing("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
}
"""The markers around an answer, by the name of the reasoning format that they go with."""
