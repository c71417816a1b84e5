"""The known tool-call formats."""

import re

from endturn.model.formats.arguments import LooseJson, Markup
from endturn.model.formats.calls import CallGrammar, Syntax, ToolFormat

_NAME = r'(?P<name>[^\s<>{}\[\]"]+)'
_KEYS_AND_VALUES = Markup("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n")
_PARAMETERS = Markup("<parameter=", ">\n", "\n</parameter>\n")
_MARKED_STRINGS = LooseJson('<|"|>')

# These are written with a full-width bar and a low block.
_CALLS_BEGIN, _CALL_BEGIN, _SEP, _CALL_END, _CALLS_END = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)


def _format(
    name: str, syntax: Syntax, spelling: CallGrammar, *aliases: str, start: str = ""
) -> ToolFormat:
    pattern = re.compile(start or "|".join(map(re.escape, spelling.triggers)))
    return ToolFormat(name, pattern, syntax, spelling, aliases)


TOOL_FORMATS = (
    _format(
        "hermes",
        Syntax("<tool_call>", "</tool_call>"),
        CallGrammar(
            '<tool_call>\n{"name": "NAME", "arguments": ',
            triggers=("<tool_call>",),
            tail="}\n",
            separator="</tool_call>\n",
            closers=("</tool_call>",),
        ),
        "qwen3_json",
    ),
    _format(
        "qwen3_xml",
        Syntax(
            rf"<tool_call>\s*<function={_NAME}>", r"</function>\s*(?:</tool_call>)?", _PARAMETERS
        ),
        CallGrammar(
            "<tool_call>\n<function=NAME>\n",
            triggers=("<tool_call>",),
            tail="</function>\n",
            separator="</tool_call>\n",
            closers=("</tool_call>",),
            arguments=_PARAMETERS,
        ),
        "qwen3_coder",
    ),
    _format(
        "glm",
        Syntax(rf"<tool_call>\s*{_NAME}", "</tool_call>", _KEYS_AND_VALUES),
        CallGrammar(
            "<tool_call>NAME\n",
            triggers=("<tool_call>",),
            separator="</tool_call>\n",
            closers=("</tool_call>",),
            arguments=_KEYS_AND_VALUES,
        ),
        "glm45",
        "glm47",
    ),
    _format(
        "gemma4",
        Syntax(rf"<\|tool_call>call:{_NAME}", r"<tool_call\|>", _MARKED_STRINGS),
        CallGrammar(
            "<|tool_call>call:NAME",
            triggers=("<|tool_call>",),
            separator="<tool_call|>",
            closers=("<tool_call|>",),
            arguments=_MARKED_STRINGS,
        ),
    ),
    _format(
        "mistral_args",
        Syntax(rf"\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?"),
        CallGrammar("[TOOL_CALLS]NAME[ARGS]", triggers=("[TOOL_CALLS]",)),
        "mistral",
    ),
    _format(
        "mistral_list",
        Syntax(r"\[TOOL_CALLS\]\s*\[?|,", r"\]?"),
        CallGrammar(
            '{"name": "NAME", "arguments": ',
            triggers=("[TOOL_CALLS]",),
            tail="}",
            separator=", ",
            openers=("[TOOL_CALLS][",),
            closers=("]",),
        ),
        "mistral",
    ),
    _format(
        "granite",
        Syntax(r"<\|tool_call\|>\s*\[?|,", r"\]?"),
        CallGrammar(
            '{"name": "NAME", "arguments": ',
            triggers=("<|tool_call|>",),
            tail="}",
            separator=", ",
            openers=("<|tool_call|>[",),
            closers=("]",),
        ),
    ),
    _format(
        "command",
        Syntax(r"<\|START_ACTION\|>\s*\[|,", r"(?:\]\s*(?:<\|END_ACTION\|>)?)?"),
        CallGrammar(
            '\n    {"tool_call_id": "INDEX", "tool_name": "NAME", "parameters": ',
            triggers=("<|START_ACTION|>",),
            tail="}",
            separator=",",
            openers=("<|START_ACTION|>[",),
            closers=("\n]", "<|END_ACTION|>"),
        ),
        "cohere_command3",
    ),
    _format(
        "deepseek_v3",
        Syntax(
            rf"(?:{_CALLS_BEGIN}\s*)?{_CALL_BEGIN}function{_SEP}{_NAME}\s*```(?:json)?",
            rf"```\s*(?:{_CALL_END}\s*)?(?:{_CALLS_END})?",
        ),
        CallGrammar(
            f"{_CALL_BEGIN}function{_SEP}NAME\n```json\n",
            triggers=(_CALLS_BEGIN, _CALL_BEGIN),
            tail="\n```",
            separator=f"{_CALL_END}\n",
            openers=(_CALLS_BEGIN,),
            closers=(_CALL_END, _CALLS_END),
        ),
    ),
    _format(
        "deepseek_v31",
        Syntax(
            rf"(?:{_CALLS_BEGIN}\s*)?{_CALL_BEGIN}{_NAME}{_SEP}",
            rf"{_CALL_END}\s*(?:{_CALLS_END})?",
        ),
        CallGrammar(
            f"{_CALL_BEGIN}NAME{_SEP}",
            triggers=(_CALLS_BEGIN, _CALL_BEGIN),
            separator=_CALL_END,
            openers=(_CALLS_BEGIN,),
            closers=(_CALL_END, _CALLS_END),
        ),
    ),
    _format(
        "kimi_k2",
        Syntax(
            r"(?:<\|tool_calls_section_begin\|>\s*)?<\|tool_call_begin\|>\s*"
            rf"(?:functions\.)?{_NAME}:\d+\s*<\|tool_call_argument_begin\|>",
            r"<\|tool_call_end\|>\s*(?:<\|tool_calls_section_end\|>)?",
        ),
        CallGrammar(
            "<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>",
            triggers=("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
            separator="<|tool_call_end|>",
            openers=("<|tool_calls_section_begin|>",),
            closers=("<|tool_call_end|>", "<|tool_calls_section_end|>"),
        ),
    ),
    _format(
        "harmony",
        # Templates put the recipient before the channel, and the models put it after.
        Syntax(
            r"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)?\s*"
            rf"to=functions\.{_NAME}[^{{]{{0,80}}?<\|message\|>",
            r"(?:<\|call\|>|<\|end\|>)?",
        ),
        CallGrammar(
            "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
            triggers=("<|channel|>", " to=functions."),
            separator=None,
        ),
        "openai",
        start=r"<\|channel\|>\w{1,16} to=| to=functions\.",
    ),
    _format(
        "llama",
        Syntax(r"(?:[\s;]|<\|python_(?:tag|start|end)\|>)*+", r"(?:<\|python_end\|>)?"),
        CallGrammar(
            '{"name": "NAME", "parameters": ',
            triggers=("<|python_tag|>", "<|python_start|>"),
            tail="}",
            openers=("", "<|python_tag|>"),
        ),
        "llama3_json",
        "llama4_json",
        start=r'\A\s{0,8}\{\s{0,16}"(?:name|type)"|<\|python_(?:tag|start)\|>',
    ),
)
