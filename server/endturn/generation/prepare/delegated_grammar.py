"""What can be enforced of a reply that a delegate reads."""

from collections.abc import Sequence

from endturn.conversation import Tool
from endturn.generation.grammar import Constraint, tags
from endturn.generation.grammar.constraint import UnenforceableError
from endturn.model.formats import OutputFormat
from endturn.model.formats.delegate import DelegatedTools

_FREE_CALLS = "Use tool_choice 'auto' without strict, parallel_tool_calls or response_format."


def check_markers(format: OutputFormat, answer: Constraint | None) -> None:
    if format.reasoning and format.delegates_reasoning:
        reason = (
            f"it cannot be enforced, since the reasoning parser {format.reasoning.name} does not "
            f"say where an answer begins. {'Remove it.' if answer else _FREE_CALLS}"
        )
        raise UnenforceableError(answer.param if answer else "tools", reason)


def delegated_body(
    format: DelegatedTools,
    tools: Sequence[Tool],
    required: bool,
    parallel: bool,
    answer: Constraint | None,
) -> tags.Tag:
    """All that may follow the thought."""
    only_calls = required or answer is not None
    offered = [tool.as_dict() for tool in tools]
    calls = format.parser.calls_tag(offered, required=only_calls, parallel=parallel)
    if calls is None:
        reason = f"the parser {format.name} reads calls but has no grammar for them. {_FREE_CALLS}"
        raise UnenforceableError("tools", reason)
    return tags.either(tags.of(answer), calls) if answer and not required else calls
