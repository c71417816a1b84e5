"""Work out which constraint a request puts on its reply, if any."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic_core import from_json

from endturn.core.chunk import Chunk
from endturn.core.concurrency import stop_if_abandoned
from endturn.core.conversation import Chat, Tool
from endturn.core.errors import RequestError
from endturn.core.objections import Objections
from endturn.core.params import NOT_WITH, GenerationParams, StructuredOutputs
from endturn.core.reply import Reply, Sink
from endturn.core.request import JsonFormat, Request
from endturn.grammar.constraint import Constraint, UnenforceableError
from endturn.grammar.schema.narrowing import read_schema
from endturn.grammar.tool_calls import reply_constraint
from endturn.model.formats.output import OutputFormat

_FIELD = "structured_outputs"


class ToolLimits(NamedTuple):
    """The time to read one request's tool schemas, and their total size in bytes once read."""

    seconds: float
    size: int
    are_all_strict: bool = False
    """Whether the operator wants every call to be written under a grammar."""


def constrain(
    request: Request,
    params: GenerationParams,
    format: OutputFormat,
    prompt_tail: str,
    obstacle: str | None,
    objections: Objections,
    limits: ToolLimits,
) -> tuple[Constraint | None, Sequence[Tool]]:
    """Return the constraint, and the tools with the narrowed schemas that calls are parsed by.

    `obstacle` is the reason why no constraint can be applied to this request, if there is one.
    """
    scope = request.routing.cache_scope
    answer = _answer_constraint(request.response_format, params, scope, objections)
    chat = request.prompts[0] if isinstance(request.prompts[0], Chat) else None
    offered = chat.tools if chat else ()
    fields = [*([answer.param] if answer else ()), *(_enforced_tool_fields(chat) if chat else ())]
    if offered and limits.are_all_strict:
        fields.append("tools")
    if not fields:
        return None, offered
    try:
        constraint, tools = answer, offered
        if chat:
            tools = list(_checked_tools(chat, scope, objections, limits))
            if answer and tools and chat.tool_choice == "required":
                objections.ignore(answer.param)  # The reply is a call, so there is no answer.
            constraint = reply_constraint(
                format,
                prompt_tail,
                tools=tools,
                tool_choice=chat.tool_choice,
                parallel=chat.parallel_tool_calls and chat.named_tool is None,
                answer=answer,
                strict=limits.are_all_strict,
            )
        if constraint and obstacle:
            raise UnenforceableError(constraint.param, obstacle)
    except UnenforceableError as error:
        objections.reject_unless_warn(error.param, error.reason, lost=fields)
        return None, offered
    return constraint and replace(constraint, cache_scope=scope), tools


def constrain_after_reasoning(
    request: Request,
    params: GenerationParams,
    format: OutputFormat,
    objections: Objections,
    limits: ToolLimits,
) -> tuple[GenerationParams, Constraint | None]:
    """Return the parameters, and the constraint for after a budget has ended the reasoning."""
    name = "thinking_token_budget"
    if not (format.reasoning and params.asks_for(name)):
        return params, None
    if not isinstance(request.prompts[0], Chat):
        if request.params.asks_for(name):
            objections.reject_if_strict(name, "a constrained completion cannot include reasoning.")
        return params.model_copy(update={name: None}), None
    silent = Objections.silent()  # The same objections were raised for the whole constraint.
    tail = format.reasoning.close
    return params, constrain(request, params, format, tail, None, silent, limits)[0]


def drop_conflicting_params(
    params: GenerationParams, tools: Sequence[Tool], objections: Objections
) -> GenerationParams:
    """Object to the parameters that restrict tokens or the end, since a grammar decides both."""
    if tools and params.min_tokens:
        # After a call, the grammar allows only the end or another call, which an agent would run.
        objections.reject_if_strict("min_tokens", "it could force a call that is not needed.")
        params = params.model_copy(update={"min_tokens": 0})
    reason = "it cannot be combined with a constrained answer."
    return objections.strip(params, NOT_WITH["grammar"], reason)


def report_short_answers(reply: Reply, objections: Objections) -> None:
    """Name `min_tokens` as ignored if a grammar ends one of the reply's choices before it."""
    counts: Counter[int] = Counter()

    def watch(sink: Sink) -> Sink:
        def forward(chunk: Chunk) -> None:
            counts[chunk.index] += len(chunk.token_ids)
            has_ended = chunk.finish_reason in ("stop", "tool_calls")
            if has_ended and counts[chunk.index] <= reply.params.min_tokens:  # It has an end token.
                objections.ignore("min_tokens")
            sink(chunk)

        return forward

    reply.add_filter(watch)


def narrowed_tools(tools: Sequence[Tool], scope: str, limits: ToolLimits) -> list[Tool]:
    """Return the tools with the enforceable part of each schema, and object to nothing."""
    return list(_checked_tools(Chat((), tools), scope, Objections.silent(), limits))


def _enforced_tool_fields(chat: Chat) -> Iterator[str]:
    """Yield the request's tool fields that only a grammar can enforce."""
    if chat.tools and chat.tool_choice == "required":
        yield "tool_choice"
    if chat.tools and not chat.parallel_tool_calls:
        yield "parallel_tool_calls"
    yield from (f"{tool.path}.strict" for tool in chat.tools if tool.strict)


def _checked_tools(
    chat: Chat, scope: str, objections: Objections, limits: ToolLimits
) -> Iterator[Tool]:
    """Yield the tools that may be called, each with the enforceable part of its schema."""
    deadline, bytes_left = time.monotonic() + limits.seconds, limits.size
    for tool in chat.tools:
        stop_if_abandoned()
        if chat.named_tool in (None, tool.name):
            schema, size = _checked_schema(tool.schema, tool.path, tool.strict, scope, objections)
            bytes_left -= size
            yield tool._replace(parameters=schema)
        if time.monotonic() > deadline:
            raise _limit_error(f"took over {limits.seconds:g} s to read (--grammar-timeout)")
        if bytes_left < 0:
            raise _limit_error(f"expand to over {limits.size} bytes (--max-tool-grammar-bytes)")


def _limit_error(how: str) -> RequestError:
    return RequestError("tools", f"their schemas {how}. Simplify them.", code="limit_exceeded")


def _answer_constraint(
    response_format: JsonFormat | None, params: GenerationParams, scope: str, objections: Objections
) -> Constraint | None:
    if response_format:
        param = "response_format"
        schema, _ = _checked_schema(
            response_format.schema, param, response_format.strict, scope, objections
        )
        return Constraint("json", schema, param)
    if params.structured_outputs:
        return _from_structured_outputs(params.structured_outputs, scope, objections)
    return None


def _checked_schema(
    schema: Any, param: str, strict: bool, scope: str, objections: Objections
) -> tuple[dict[str, Any], int]:
    """Return the enforceable part of a schema and its size, and object to the rest."""
    usable, unenforced, size = read_schema(schema, param, scope)
    paths = [f"{param}.{path}" for path in unenforced]
    if paths and strict:
        reason = f"the schema's '{unenforced[0]}' cannot be enforced, and strict is true."
        objections.reject_unless_warn(param, reason, lost=paths)
    else:
        for path in paths:
            objections.ignore(path)
    return usable, size


def _from_structured_outputs(
    given: StructuredOutputs, scope: str, objections: Objections
) -> Constraint | None:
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
        raise RequestError(_FIELD, f"takes only one of {', '.join(options)}. Remove the others.")
    [(kind, value)] = chosen
    if kind == "json_object":
        kind, value = "json", {"type": "object"}
    if kind in ("json", "structural_tag") and isinstance(value, str):
        value = _parse_object(value, f"{_FIELD}.{kind}")
    if kind == "json":
        value, _ = _checked_schema(value, _FIELD, False, scope, objections)
    return Constraint(kind, value, _FIELD)


def _parse_object(text: str, param: str) -> dict[str, Any]:
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(param, f"is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise RequestError(param, "must be a JSON object.")
    return value
