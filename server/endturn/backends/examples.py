"""A first request to each kind of model."""

from typing import Any, NamedTuple

from endturn.backends.base import Backend
from endturn.backends.models import TASKS

_FIELDS: dict[str, dict[str, Any]] = {
    "generate": {"messages": [{"role": "user", "content": "Hello!"}]},
    "embed": {"input": "Hello!"},
    "score": {"query": "Which one flies?", "documents": ["A trout.", "A swallow."]},
    "transcribe": {},
}


class Example(NamedTuple):
    route: str
    fields: dict[str, Any]
    file: str | None = None
    """With one, the request is a form."""


def example_for(backend: Backend) -> Example:
    task, checkpoint = backend.task, backend.checkpoint
    if task == "generate" and checkpoint and not checkpoint.template:
        return Example("/v1/completions", {"prompt": "Once upon a time"})
    return Example(TASKS[task].route, _FIELDS[task], "speech.wav" if task == "transcribe" else None)
