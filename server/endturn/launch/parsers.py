"""What --tool-call-parser and --reasoning-parser name: a format of ours, or a parser of vLLM's."""

from importlib.util import find_spec

from endturn.errors import SetupError, did_you_mean
from endturn.launch.options import ModelOptions
from endturn.model.formats import REASONING_NAMES, TOOL_NAMES

_TOOL_FLAG, _REASONING_FLAG = "--tool-call-parser", "--reasoning-parser"


def check_parser_names(options: ModelOptions) -> None:
    """Refuse a name that neither we nor the installed vLLM know. No checkpoint is read."""
    for flag, name, ours in (
        (_TOOL_FLAG, options.tool_call_parser, TOOL_NAMES),
        (_REASONING_FLAG, options.reasoning_parser, REASONING_NAMES),
    ):
        # Without vLLM's registry, only the checkpoint can tell whether a name is needed.
        if name and name not in ours and find_spec("vllm"):
            from endturn.engines.vllm import parsers

            known = ours | (
                parsers.tool_names() if flag == _TOOL_FLAG else parsers.reasoning_names()
            )
            if name not in known:
                raise SetupError(
                    f"{flag}: '{name}' is not known.{did_you_mean(name, known)} "
                    f"Leave it out, or use one of: {', '.join(sorted(known))}."
                )
