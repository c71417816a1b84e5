"""Choose which of a checkpoint's prompts goes before a text."""

from endturn.backends.base import PoolingOptions
from endturn.errors import RequestError, shorten
from endturn.model.tasks.text import TextSettings
from endturn.objections import Objections

# The names that sentence-transformers, Cohere and checkpoints give to the two sides of a search.
_QUERY = ("query", "search_query")
_DOCUMENT = ("document", "passage", "corpus", "search_document")
_COHERE_TASKS = ("classification", "clustering")


def choose_prompt(text: TextSettings, options: PoolingOptions, objections: Objections) -> str:
    """Return the prompt that the request names, or else the checkpoint's default."""
    if options.prompt_name is not None:
        return _by_name(text, options.prompt_name)
    if not (kind := options.input_type):
        return text.default_prompt
    if prompt := text.prompts.get(kind):
        return prompt
    if kind in _QUERY + _DOCUMENT and (sides := search_prompts(text)):
        return sides[kind in _DOCUMENT]
    for name, prompt in text.prompts.items():
        if name.lower() == kind.lower():
            return prompt
    known = (*_QUERY, *_DOCUMENT, *_COHERE_TASKS)
    if kind not in known:
        names = ", ".join(dict.fromkeys([*text.prompts, *known]))
        raise RequestError("input_type", f"'{shorten(kind)}' is unknown. Use one of {names}.")
    objections.dispensable("input_type", f"this model has no prompt for '{kind}'.")
    return text.default_prompt


def search_prompts(text: TextSettings) -> tuple[str, str] | None:
    """Return the prompts for a query and for a document, if the checkpoint has either."""
    query, document = (
        next(filter(None, map(text.prompts.get, names)), "") for names in (_QUERY, _DOCUMENT)
    )
    return (query, document) if query or document else None


def _by_name(text: TextSettings, name: str) -> str:
    # A checkpoint with a prompt for one side of a search may leave the other out.
    sides = dict(zip(("query", "document"), search_prompts(text) or (), strict=False))
    prompts = sides | dict(text.prompts)
    if name and name not in prompts:
        way_out = f"Use one of {', '.join(prompts)}." if prompts else "It has none, so remove this."
        raise RequestError("prompt_name", f"this model has no prompt '{shorten(name)}'. {way_out}")
    return prompts.get(name, "")
