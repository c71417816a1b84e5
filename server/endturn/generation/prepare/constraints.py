"""Which constraint a request puts on its reply, if any."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from endturn.errors import RequestError
from endturn.generation.grammar import Constraint, enforceable
from endturn.generation.prepare.tool_grammar import reply_constraint
from endturn.model.formats import OutputFormat
from endturn.params import GenerationParams, StructuredOutputs
from endturn.request import Chat, JsonFormat, Objections, Request, Tool

_FIELD = "structured_outputs"
# A grammar decides for itself which tokens are legal, and when the answer ends.
_NOT_WITH_GRAMMAR = ("allowed_token_ids", "end_id", "ignore_eos", "min_tokens")


def constrain(
    request: Request,
    params: GenerationParams,
    chat: Chat | None,
    format: OutputFormat,
    prompt_tail: str,
    objections: Objections,
) -> tuple[Constraint | None, Sequence[Tool]]:
    """The constraint, and the tools as it has them, by which their calls are to be read."""
    answer = _answer_constraint(request.response_format, params, objections)
    if chat is None or not (answer or chat.tools):
        return answer, ()
    tools = [tool for tool in chat.tools if chat.named_tool in (None, tool["function"]["name"])]
    is_free = chat.tool_choice == "auto" and chat.parallel_tool_calls and answer is None
    if is_free and not any(tool["function"].get("strict") for tool in tools):
        return None, tools
    if answer and chat.tool_choice == "required":
        objections.ignore(answer.param)  # The reply is a call, so there is no answer to shape.
    tools = [_checked_tool(tool, chat.tools.index(tool), objections) for tool in tools]
    constraint = reply_constraint(
        format,
        prompt_tail,
        tools=tools,
        tool_choice=chat.tool_choice,
        parallel=chat.parallel_tool_calls and chat.named_tool is None,
        answer=answer,
    )
    return constraint, tools


def drop_conflicting_params(
    constraint: Constraint, params: GenerationParams, objections: Objections
) -> GenerationParams:
    if params.searches_beams:
        raise RequestError(
            constraint.param, "beam search cannot apply it.", code="unsupported_parameter"
        )
    reason = "it cannot be combined with a constrained answer."
    return objections.strip(params, _NOT_WITH_GRAMMAR, reason)


def _checked_tool(tool: Tool, index: int, objections: Objections) -> Tool:
    function = tool["function"]
    strict = function.get("strict", False)
    schema = _checked_schema(function["parameters"], f"tools[{index}]", strict, objections)
    return tool | {"function": function | {"parameters": schema}}


def _answer_constraint(
    response_format: JsonFormat | None, params: GenerationParams, objections: Objections
) -> Constraint | None:
    if response_format:
        param = "response_format"
        schema = _checked_schema(response_format.schema, param, response_format.strict, objections)
        return Constraint("json", schema, param)
    if params.structured_outputs:
        return _from_structured_outputs(params.structured_outputs, objections)
    return None


def _checked_schema(
    schema: Any, param: str, strict: bool, objections: Objections
) -> dict[str, Any]:
    """The part of a schema that a grammar can hold the answer to. The rest is refused or named."""
    usable, unenforced = enforceable(schema, param)
    if unenforced and strict:
        raise RequestError(
            param,
            f"the schema's '{unenforced[0]}' cannot be enforced. "
            "Remove it, or set strict to false.",
            code="unsupported_parameter",
        )
    for path in unenforced:
        objections.ignore(f"{param}.{path}")
    return usable


def _from_structured_outputs(given: StructuredOutputs, objections: Objections) -> Constraint | None:
    options: dict[Any, Any] = {
        "json": given.json_schema,
        "json_object": given.json_object or None,
        "regex": given.regex,
        "choice": given.choice or None,
        "grammar": given.grammar,
        "structural_tag": given.structural_tag,
    }
    chosen = [(kind, value) for kind, value in options.items() if value is not None]
    if not chosen:  # TensorRT-LLM's clients send the object with every member at its default.
        return None
    if len(chosen) > 1:
        raise RequestError(_FIELD, f"takes only one of {', '.join(options)}.")
    [(kind, value)] = chosen
    if kind == "json_object":
        kind, value = "json", {"type": "object"}
    if kind in ("json", "structural_tag") and isinstance(value, str):
        value = _parse_object(value, f"{_FIELD}.{kind}")
    if kind == "json":
        value = _checked_schema(value, _FIELD, False, objections)
    return Constraint(kind, value, _FIELD)


def _parse_object(text: str, param: str) -> dict[str, Any]:
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(param, f"is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise RequestError(param, "must be a JSON object.")
    return value
