"""Asks a server for one turn with tools."""

import json


def turn(server, content, stream, **fields):
    """Reasoning, content, calls and finish reason, as the SDK assembles them."""
    fields = {"max_tokens": 200, **fields}
    if stream:
        from openai.lib.streaming.chat import ChatCompletionStreamState

        state = ChatCompletionStreamState()
        for chunk in server.chat(content, stream=True, **fields):
            state.handle_chunk(chunk)
        [choice] = state.current_completion_snapshot.choices
    else:
        [choice] = server.chat(content, **fields).choices
    message = choice.message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
    assert len({call.id for call in message.tool_calls or ()}) == len(calls)
    reasoning = getattr(message, "reasoning_content", "")
    assert reasoning == (getattr(message, "reasoning", None) or "")
    return reasoning, message.content or "", calls, choice.finish_reason
