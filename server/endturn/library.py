"""The Python interface, which runs the server's own code without HTTP."""

import asyncio
import shlex
import threading
import warnings
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from tqdm.auto import tqdm

from endturn.core.chunk import Chunk, Usage
from endturn.core.errors import RequestError, SetupError, did_you_mean
from endturn.core.objections import POLICIES, Objections, Policy
from endturn.core.params import ALIASES, PARAM_INFO, GenerationParams
from endturn.core.reply import Reply
from endturn.dialects.base import GenerationBody
from endturn.dialects.chat.body import ChatBody
from endturn.dialects.completions import CompletionBody
from endturn.dialects.validation import validate
from endturn.launch.models import open_models
from endturn.launch.options import MODEL_OPTIONS, ModelOptions
from endturn.serving import reply_to

T = TypeVar("T")
Conversation = str | Sequence[Mapping[str, Any]]
"""Messages in OpenAI's chat format, or just the text of one user message."""


class IgnoredParameterWarning(UserWarning):
    """A parameter did not take effect."""


@dataclass(frozen=True, slots=True)
class Answer:
    """A whole reply. `text` and `finish_reason` are those of its first choice."""

    choices: list[Chunk]
    usage: Usage

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason


class Model:
    """A model on any engine. `options` are the flags of `endturn serve`, with underscores.

    The engine runs on an event loop of its own, so this works inside a notebook's loop too.
    """

    def __init__(
        self,
        model: str,
        *,
        engine: str = "auto",
        defaults: GenerationParams | None = None,
        on_unsupported: Policy = "warn",
        **options: Any,
    ) -> None:
        wanted = _parse_options({"model": model, "engine": engine, **options})
        if wanted.idle_timeout is not None:
            raise SetupError("idle_timeout applies to a server. Here, close() frees the memory.")
        if on_unsupported not in POLICIES:
            choices = ", ".join(POLICIES)
            raise SetupError(f"on_unsupported: '{on_unsupported}' is not one of {choices}.")
        self._defaults = _as_fields(defaults)
        self._policy = on_unsupported
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="endturn", daemon=True)
        self._thread.start()
        try:
            self._models = self._run(open_models([wanted]))
        except BaseException:
            self._loop.call_soon_threadsafe(self._loop.stop)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the engine and free its memory."""
        if not self._loop.is_closed():
            self._run(self._models.aclose())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def supported_params(self) -> frozenset[str]:
        """Return the parameters, aliases included, that take effect on this engine."""
        supported = self._models.resolve(None).backend.supported
        return frozenset(n for n in (*PARAM_INFO, *ALIASES) if ALIASES.get(n, n) in supported)

    def generate(
        self, conversation: Conversation, params: GenerationParams | None = None, **fields: Any
    ) -> Answer:
        """Answer a conversation. `fields` are any fields of a chat request, such as `tools`."""
        return self._answer(ChatBody, self._chat(conversation, params, fields))

    def complete(
        self, prompt: str | list[int], params: GenerationParams | None = None, **fields: Any
    ) -> Answer:
        """Continue a text or token ids, with no chat template."""
        return self._answer(CompletionBody, {"prompt": prompt, **self._merge(params, fields)})

    def generate_many(
        self,
        conversations: Iterable[Conversation],
        params: GenerationParams | None = None,
        *,
        concurrency: int = 256,
        progress: bool = True,
        **fields: Any,
    ) -> list[Answer]:
        """Answer many conversations at once, keeping their order. A failure stops the rest."""
        if isinstance(conversations, str) or concurrency < 1:
            raise ValueError("Give a list of conversations, and a concurrency of 1 or more.")
        bodies = [self._chat(conversation, params, fields) for conversation in conversations]
        ignored: list[str] = []
        jobs: list[Future[Answer]] = []
        running: set[Future[Answer]] = set()
        try:
            with tqdm(total=len(bodies), unit="answer", disable=not progress) as bar:
                while running or len(jobs) < len(bodies):
                    for body in bodies[len(jobs) : len(jobs) + concurrency - len(running)]:
                        jobs.append(self._submit(self._collect(ChatBody, body, ignored)))
                        running.add(jobs[-1])
                    done, running = wait(running, return_when=FIRST_COMPLETED)
                    for job in done:
                        if error := job.exception():
                            error.add_note(f"In conversation {jobs.index(job)}.")
                            raise error
                    bar.update(len(done))
        finally:
            for job in running:
                job.cancel()
        _warn(ignored, stacklevel=3)
        return [job.result() for job in jobs]

    def stream(
        self, conversation: Conversation, params: GenerationParams | None = None, **fields: Any
    ) -> Iterator[Chunk]:
        """Yield chunks as they are generated. Leaving the loop early stops the generation."""
        ignored: list[str] = []
        body = self._chat(conversation, params, fields) | {"stream": True}
        reply = self._run(self._start(ChatBody, body, ignored))
        chunks: SimpleQueue[Chunk | None] = SimpleQueue()
        job = self._submit(reply.run(chunks.put))
        job.add_done_callback(lambda _: chunks.put(None))
        try:
            _warn(ignored, stacklevel=3)
            yield from iter(chunks.get, None)
            job.result()
        finally:
            if not self._loop.is_closed():
                job.cancel()
                self._run(reply.aclose())

    def _chat(
        self, conversation: Conversation, params: GenerationParams | None, fields: dict[str, Any]
    ) -> dict[str, Any]:
        if isinstance(conversation, str):
            conversation = [{"role": "user", "content": conversation}]
        return {"messages": list(conversation), **self._merge(params, fields)}

    def _merge(self, params: GenerationParams | None, fields: dict[str, Any]) -> dict[str, Any]:
        overridden = {ALIASES.get(name, name) for name in fields}
        given = self._defaults | _as_fields(params)
        return {name: value for name, value in given.items() if name not in overridden} | fields

    def _answer(self, shape: type[GenerationBody], data: dict[str, Any]) -> Answer:
        ignored: list[str] = []
        answer = self._run(self._collect(shape, data, ignored))
        _warn(ignored, stacklevel=4)
        return answer

    async def _collect(
        self, shape: type[GenerationBody], data: dict[str, Any], ignored: list[str]
    ) -> Answer:
        reply = await self._start(shape, data, ignored)
        try:
            return Answer(await reply.collect(), reply.usage)
        finally:
            await reply.aclose()

    async def _start(
        self, shape: type[GenerationBody], data: dict[str, Any], ignored: list[str]
    ) -> Reply:
        objections = Objections(self._policy)
        try:
            body = validate(shape, data, objections)
            reply = await reply_to(self._models, body, objections)
        except RequestError as error:
            raise objections.rename_param(error) from None
        ignored += objections.ignored
        return reply

    def _submit(self, job: Coroutine[Any, Any, T]) -> Future[T]:
        if self._loop.is_closed():
            job.close()
            raise SetupError("The model has been closed.")
        return asyncio.run_coroutine_threadsafe(job, self._loop)

    def _run(self, job: Coroutine[Any, Any, T]) -> T:
        future = self._submit(job)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the engine must not go on with the job.


def _parse_options(given: dict[str, Any]) -> ModelOptions:
    """Parse each option as its flag is parsed. None leaves an option unset."""
    flags = given.pop("engine_flags", None) or ()
    known = [*MODEL_OPTIONS, "engine_flags"]
    for name in given.keys() - known:
        raise SetupError(f"'{name}' is not an option.{did_you_mean(name, known)}")
    parsed = {
        n: MODEL_OPTIONS[n].parse(n, value) for n, value in given.items() if value is not None
    }
    words = shlex.split(flags) if isinstance(flags, str) else [str(word) for word in flags]
    return ModelOptions(**parsed, engine_flags=words)


def _as_fields(params: GenerationParams | None) -> dict[str, Any]:
    return params.model_dump(exclude_unset=True, by_alias=True) if params else {}


def _warn(ignored: list[str], stacklevel: int) -> None:
    if ignored:
        message = f"These did not take effect: {', '.join(dict.fromkeys(ignored))}."
        warnings.warn(message, IgnoredParameterWarning, stacklevel=stacklevel)
