"""Pieces of chat requests, in OpenAI's format."""

import base64
import io

from PIL import Image

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Forecast", "parameters": CITY, "strict": True},
}
SCHEMA = {
    "type": "json_schema",
    "json_schema": {"name": "response", "schema": CITY, "strict": True},
}
CALLS = [
    {"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
    for id, arguments in (("a", '{"city": "Oslo"}'), ("b", '{"city": "Rome"}'))
]
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Oslo or Rome?"},
    {"role": "assistant", "content": "Let me look.", "tool_calls": CALLS},
    {"role": "tool", "content": "Snow", "tool_call_id": "a"},
    {"role": "tool", "content": "Sun", "tool_call_id": "b"},
]


def _png():
    Image.new("RGB", (2, 2), "red").save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


PNG = _png()
IMAGE = f"data:image/png;base64,{PNG}"


def picture(url):
    parts = [{"type": "text", "text": "Look."}, {"type": "image_url", "image_url": {"url": url}}]
    return [{"role": "user", "content": parts}]
