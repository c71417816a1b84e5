"""The answer of the `/explain` routes: what a request would do, found without generating."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from endturn.core.params import NEUTRAL, PARAM_INFO, GenerationParams
from endturn.model.chat.adapt.rules import ChatRule
from endturn.model.checkpoint import Checkpoint
from endturn.model.end_tokens import EndToken


@dataclass(frozen=True, slots=True)
class Sourced:
    """A value, and who set it."""

    value: Any
    source: str


@dataclass(frozen=True, slots=True)
class Adaptation:
    """A rule that changed the conversation to suit the template, and where it applied."""

    rule: str
    description: str
    paths: list[str]


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """What a request would do. A remote model has `upstream_request` in place of `prompt`."""

    prompt: str | None = None
    prompt_tokens: int | None = None
    upstream_request: Mapping[str, Any] | None = None
    parameters: Mapping[str, Sourced]
    template_variables: Mapping[str, Sourced] = field(default_factory=dict)
    stop_tokens: Sequence[EndToken] = ()
    stop_strings: Sequence[str] = ()
    has_grammar: bool | None = None
    adaptations: Sequence[Adaptation] = ()


def sourced(
    effective: GenerationParams,
    given: GenerationParams,
    defaults: GenerationParams,
    default_sources: Mapping[str, str],
) -> dict[str, Sourced]:
    """Return each parameter that was set and takes effect, with who set it."""
    found = {}
    for name in sorted(effective.model_fields_set & PARAM_INFO.keys()):
        value, has_default = getattr(effective, name), name in defaults.model_fields_set
        owner = default_sources.get(name, "server")
        is_given = name in given.model_fields_set
        if is_given and value == getattr(given, name):
            found[name] = Sourced(value, "request")
        elif has_default and value == getattr(defaults, name):
            found[name] = Sourced(value, owner)
        elif is_given and has_default and PARAM_INFO[name].default == "added to":
            found[name] = Sourced(value, f"request and {owner}")
        elif value != NEUTRAL[name]:  # Another parameter or the route implied it.
            found[name] = Sourced(value, "server")
    return found


def stop_tokens(
    ids: Set[int], checkpoint: Checkpoint, parameters: Mapping[str, Sourced]
) -> list[EndToken]:
    """Describe each stop token: the checkpoint's own, and those that parameters added."""
    own = {token.id: token for token in checkpoint.end_tokens}
    listed = parameters["stop_token_ids"].value if "stop_token_ids" in parameters else ()

    def added(token_id: int) -> EndToken:
        source = "stop_token_ids" if token_id in listed else "end_id"
        return EndToken(token_id, str(checkpoint.tokenizer.decode([token_id])), (source,))

    return [own.get(token_id) or added(token_id) for token_id in sorted(ids)]


def grouped(made: Iterable[tuple[ChatRule, str]]) -> list[Adaptation]:
    """Gather the paths at which each rule applied."""
    paths: dict[ChatRule, list[str]] = {}
    for rule, path in made:
        paths.setdefault(rule, []).append(path)
    return [Adaptation(rule.label, rule.value, where) for rule, where in paths.items()]
