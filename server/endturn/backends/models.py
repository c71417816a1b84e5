"""The table of served models, and the names under which requests find them."""

import fnmatch
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from endturn.backends.adapters import AdapterFolder
from endturn.backends.base import Backend, Embeds, Generates, Scores, Transcribes
from endturn.backends.borrowed import Borrowed
from endturn.backends.unloaded import UnloadedBackend, UnloadedHandlers
from endturn.core.errors import NotFoundError, RequestError, UnavailableError, shorten
from endturn.core.request import Task

# A name that matches a pattern is the caller's text, and every event of a stream repeats it.
_LONGEST_MATCH = 256


class TaskInfo(NamedTuple):
    verb: str
    route: str


TASKS: dict[Task, TaskInfo] = {
    "generate": TaskInfo("generate text", "/v1/chat/completions"),
    "embed": TaskInfo("make embeddings", "/v1/embeddings"),
    "score": TaskInfo("score pairs of texts", "/v1/rerank"),
    "transcribe": TaskInfo("transcribe speech", "/v1/audio/transcriptions"),
    "classify": TaskInfo("classify texts", "/classify"),
    "pool": TaskInfo("return its pooler's output", "/pooling"),
}


def is_pattern(name: str) -> bool:
    """Say whether a name has a wildcard. Brackets are not special, since real names have them."""
    return "*" in name or "?" in name


def served_names(given: Sequence[str], model: str) -> tuple[str, ...]:
    """Return plain names before patterns, since the first is the default and labels the metrics."""
    plain = [name for name in given if not is_pattern(name)]
    return (*(plain or [model]), *filter(is_pattern, given))


class ServedModel:
    """A backend, with its names and its health. A stand-in takes its place while it is unloaded."""

    def __init__(self, backend: Backend, names: Sequence[str], fingerprint: str = "") -> None:
        """`names` must be in the order that `served_names` gives."""
        self.backend = backend
        self.fingerprint = fingerprint
        """A digest of the model and of the settings that change its answers, without its names."""
        self.name = names[0]
        self.names = [self.name, *(name for name in names[1:] if not is_pattern(name))]
        self.patterns = {
            name: re.compile(fnmatch.translate(name.replace("[", "[[]")))
            for name in filter(is_pattern, names[1:])
        }
        self.is_warm = False
        """Whether the engine has produced anything yet."""
        self.failure: UnavailableError | None = None
        """Why the model failed, if the server goes on with its other models."""
        self.adapter_folder: AdapterFolder | None = None
        self.borrowed: Borrowed | None = None
        """The engine's own handlers, if it has any."""
        self.given: Any = None
        """The operator's options for the model, which only `launch/` reads."""
        self.placed: Any = None
        """The same options, with the share of memory that the model was given."""
        self.open: Callable[[], Awaitable[ServedModel]] | None = None
        """Starts the model with those options."""
        self.idle_timeout: float | None = None
        """If set, the model is loaded on demand."""
        self.room: Mapping[int, float] = {}
        """The fraction that the model takes of each device's memory, if others compete for it."""
        self.loads = 0
        """How many times it has been loaded or woken while the server ran."""

    @property
    def is_loaded(self) -> bool:
        return not isinstance(self.backend, UnloadedBackend)

    def use(self, backend: Backend, borrowed: Borrowed | None) -> None:
        self.backend, self.borrowed = backend, borrowed
        if self.adapter_folder:
            self.adapter_folder.follow(backend)

    async def take_over(self, opened: "ServedModel") -> None:
        """Run on the engine that `open` started, with the adapters that the last one had."""
        if self.adapter_folder and opened.adapter_folder:
            await opened.adapter_folder.restore(self.backend.adapters, self.adapter_folder.loaded)
        self.adapter_folder, self.fingerprint = opened.adapter_folder, opened.fingerprint
        self.use(opened.backend, opened.borrowed)
        self.is_warm = False

    def unload(self) -> tuple[Backend, Borrowed | None]:
        """Put stand-ins in place of the backend and its handlers, and return the real ones."""
        backend, borrowed, stand_in = self.backend, self.borrowed, None
        if borrowed:
            handlers = UnloadedHandlers(borrowed.handlers.name, borrowed.handlers.switches)
            stand_in = replace(borrowed, handlers=handlers)
        self.use(UnloadedBackend.like(backend), stand_in)
        return backend, borrowed

    def check_health(self) -> None:
        if self.failure:
            raise UnavailableError(self.failure.reason)

    def can(self, task: Task | None) -> bool:
        """Say whether the model can do the task. An embedder can also score, by cosine."""
        own = self.backend.task
        return task in (None, own) or (task, own) == ("score", "embed") or self.borrows(task)

    def borrows(self, task: Task | None) -> bool:
        """Say whether the engine's handlers do the task, in place of the backend."""
        return self.borrowed is not None and task in self.borrowed.tasks

    def matches(self, name: str) -> bool:
        return len(name) <= _LONGEST_MATCH and any(p.match(name) for p in self.patterns.values())


class Served(NamedTuple):
    """The model, and perhaps the adapter, that a request's `model` field names.

    `Models.resolve` has checked the request's task, so the backend has that task's protocol,
    unless the model borrows the task.
    """

    name: str
    """The name that the reply carries."""
    model: ServedModel
    adapter: str | None = None

    @property
    def backend(self) -> Backend:
        return self.model.backend

    @property
    def generator(self) -> Generates:
        return cast("Generates", self.model.backend)

    @property
    def embedder(self) -> Embeds:
        return cast("Embeds", self.model.backend)

    @property
    def scorer(self) -> Scores:
        return cast("Scores", self.model.backend)

    @property
    def transcriber(self) -> Transcribes:
        return cast("Transcribes", self.model.backend)


class Models:
    """All of a server's models, or those that one key may use."""

    def __init__(self, *models: ServedModel, allowed: frozenset[str] | None = None) -> None:
        self._models = models
        self._allowed = allowed
        self._by_name = {
            name: Served(name, model)
            for model in models
            if allowed is None or not allowed.isdisjoint(model.names)
            for name in model.names
        }

    def limited_to(self, allowed: frozenset[str]) -> "Models":
        """Return the table as if only these models and adapters were served.

        A model's name stands for all its names and patterns, but not for its adapters.
        """
        kept = [m for m in self if not allowed.isdisjoint((*m.names, *m.backend.adapters))]
        return Models(*kept, allowed=allowed)

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    @property
    def names(self) -> list[str]:
        """The names to list. Patterns are left out, since a client needs a real name."""
        return [name for model in self for name in self.names_of(model)]

    def names_of(self, model: ServedModel) -> list[str]:
        """Return the names of one model and of its adapters. The first is its default."""
        own, allowed = model.names if model.name in self._by_name else (), self._allowed
        return [*own, *(a for a in model.backend.adapters if allowed is None or a in allowed)]

    def resolve(self, name: str | None, task: Task | None = None) -> Served:
        """Find the model for a request, or refuse it. Without a `task`, any model will do."""
        served = (self._by_name.get(name) or self._find(name, task)) if name else self._only(task)
        if task and not served.model.can(task):
            raise self._wrong_task(served, task)
        return served

    async def aclose(self) -> None:
        """Close every model that has not failed. A failed engine might never answer."""
        for model in self:
            if not model.failure:
                await model.backend.aclose()

    def _only(self, task: Task | None) -> Served:
        """Return the model for a request that names none, if only one can serve it."""
        if not self._models:  # A key may have only adapters that are yet to be loaded.
            raise NotFoundError("model", "no model is served to this key.", code="model_not_found")
        first, *others = self._defaults(self._able(task) or self._models[:1])
        if others:
            names = _quoted((first, *others))
            reason = f"several models can serve this route. Name one of {names}."
            raise RequestError("model", reason, code="missing_parameter")
        return self._by_name.get(first) or self._find(first, task)

    def _defaults(self, models: Iterable[ServedModel]) -> list[str]:
        """Return each model's name, or its adapters' if the key may use only those."""
        return [
            name
            for model in models
            for name in ([model.name] if model.name in self._by_name else self.names_of(model))
        ]

    def _find(self, name: str, task: Task | None) -> Served:
        """Look the name up among the adapters, and then among the patterns."""
        for model in self:
            if name in model.backend.adapters and name in self.names_of(model):
                return Served(name, model, name)
        able = self._able(task)
        # Able models come first, so that two models with different tasks can both take '*'.
        for model in (*able, *self):
            if model.name in self._by_name and model.matches(name):
                return Served(name, model)
        offered = able or self._models
        known = [name for model in offered for name in self.names_of(model)]
        known += [name for m in offered if m.name in self._by_name for name in m.patterns]
        way_out = ", or leave model out" if len(self._defaults(offered)) == 1 else ""
        reason = f"'{shorten(name)}' is not served here."
        reason += f" Use {_quoted(known)}{way_out}." if known else ""
        raise NotFoundError("model", reason, code="model_not_found")

    def _able(self, task: Task | None) -> list[ServedModel]:
        """Return the models made for the task, or else those that can do it."""
        made_for_it = [model for model in self._models if model.backend.task == task]
        return made_for_it or [model for model in self._models if model.can(task)]

    def _wrong_task(self, served: Served, task: Task) -> RequestError:
        name, wanted, own = shorten(served.name), TASKS[task].verb, TASKS[served.backend.task]
        able = _quoted(self._defaults(self._able(task)))
        way_out = f"Use {able}." if able else "No model here can."
        reason = f"'{name}' cannot {wanted}: it can {own.verb}, at {own.route}. {way_out}"
        return RequestError(None, reason, code="unsupported_route")


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)
