"""One tool, in each dialect's shape."""

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Madrid"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "get_weather", "description": "Get the weather", "parameters": SCHEMA}
CHAT_TOOL = {"type": "function", "function": FUNCTION}
RESPONSES_TOOL = {"type": "function", **FUNCTION}
MESSAGES_TOOL = {"name": "get_weather", "description": "Get the weather", "input_schema": SCHEMA}
QUESTION = "What is the weather in Paris?"


def call_text(city):
    return (
        f'<tool_call>\n{{"name": "get_weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    )


# This reply has reasoning that the prompt opened, then a remark and two calls.
BUSY_TURN = f"Hm.\n</think>\n\nLet me look.\n{call_text('Paris')}\n{call_text('Madrid')}"
