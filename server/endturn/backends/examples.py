"""An example request for each kind of model, for the start-up message and the API's pages."""

from typing import Any, NamedTuple

from endturn.backends.base import Backend
from endturn.backends.models import TASKS

FIRST_FIELDS: dict[str, dict[str, Any]] = {
    "generate": {"messages": [{"role": "user", "content": "Hello!"}]},
    "embed": {"input": "Hello!"},
    "score": {"query": "Which one flies?", "documents": ["A trout.", "A swallow."]},
    "transcribe": {},
    "classify": {"input": "What a lovely day!"},
    "pool": {"input": "Hello!"},
}
FIRST_PROMPT = {"prompt": "Once upon a time"}


class Example(NamedTuple):
    route: str
    fields: dict[str, Any]
    file: str | None = None
    """The name of a file to upload, which makes the request a form."""


def takes_chats(backend: Backend) -> bool:
    """Say whether a model that generates text can be sent messages."""
    return not backend.checkpoint or bool(backend.checkpoint.template)


def example_for(backend: Backend) -> Example:
    task = backend.task
    if task == "generate" and not takes_chats(backend):
        return Example("/v1/completions", FIRST_PROMPT)
    file = "speech.wav" if task == "transcribe" else None
    return Example(TASKS[task].route, FIRST_FIELDS[task], file)
