"""The state that a server's requests share."""

import logging
import time
from typing import TYPE_CHECKING

from endturn.backends.models import Models, Served, ServedModel
from endturn.backends.pool import ModelPool, Prepare
from endturn.core.errors import RequestError, UnavailableError
from endturn.dialects.base import Body
from endturn.http.accounts import Accounts
from endturn.http.auth import Access
from endturn.http.context import RequestContext
from endturn.http.errors import shutting_down
from endturn.http.metrics import Metrics
from endturn.http.quota import Quota
from endturn.http.settings import KEEP_ALIVE_SECONDS, ServerSettings
from endturn.http.trace_context import tracing_protocol
from endturn.http.transport.stream_buffer import FlushTimer, KeepAliveTimer
from endturn.store.batches import BatchStore
from endturn.store.conversations import ConversationStore
from endturn.store.database import Database
from endturn.store.responses import ResponseStore

if TYPE_CHECKING:
    from endturn.http.tracing import Tracer

log = logging.getLogger(__name__)


class ServerState:
    """A server's models, settings, limits, store and open requests."""

    def __init__(
        self, models: Models, settings: ServerSettings, prepare: Prepare | None = None
    ) -> None:
        """Without `prepare`, the table of models cannot change."""
        self.models = models
        self.pool = ModelPool(
            models,
            prepare,
            most_loaded=lambda: self.settings.max_loaded_models,
            load_timeout=lambda: self.settings.load_timeout,
            is_used=lambda model: any(context.model is model for context in self.contexts),
            on_change=self._serve_models,
        )
        self.settings = settings
        self.access = Access(settings)
        self.accounts = Accounts()
        self.created = int(time.time())
        self.metrics = Metrics(models, self.pool)
        self.sequences = Quota(settings.limits.max_concurrent_requests, "sequences")
        self.body_bytes = Quota(settings.limits.max_body_bytes_in_flight, "bytes of request bodies")
        self.contexts: set[RequestContext] = set()
        self.flush_timer = FlushTimer(settings.max_stream_delay_ms)
        interval = settings.sse_keep_alive_interval
        self.keep_alive = KeepAliveTimer(KEEP_ALIVE_SECONDS if interval is None else interval)
        self.responses: ResponseStore | None = None
        self.batches: BatchStore | None = None
        self.conversations: ConversationStore | None = None
        if location := settings.store_location:
            bounds = settings.max_store_bytes, settings.max_store_age
            database = Database(location, owner_count=len(self.access.owners))
            database.adopt(self.access.named_digests)
            self.responses = ResponseStore(database, *bounds)
            self.batches = BatchStore(database, *bounds)
            self.conversations = ConversationStore(database, self.batches.files, bounds[1])
        self.tracer: Tracer | None = None
        if (url := settings.otlp_traces_endpoint) and (protocol := tracing_protocol(url)):
            from endturn.http import tracing

            self.tracer = tracing.Tracer(url, protocol)
        self.draining = False
        self.failure: RequestError | None = None

    def _serve_models(self, models: Models) -> None:
        self.models = models
        self.metrics.follow(models)

    def models_for(self, context: RequestContext) -> Models:
        """Return the models that the caller's key may use. It must learn nothing of the others."""
        allowed = context.allowed_models
        return self.models if allowed is None else self.models.limited_to(allowed)

    def resolve(self, body: Body, context: RequestContext) -> Served:
        """Find the body's model. The request then counts under it, and ends if that model fails."""
        served = self.models_for(context).resolve(body.model, body.TASK)
        context.model = served.model
        served.model.check_health()
        return served

    def check_health(self) -> None:
        """Fail each model whose engine has died, and raise if the whole server has failed."""
        if self.failure:
            raise self.failure.with_traceback(None)
        for model in self.pool:
            if not model.failure:
                try:
                    model.backend.engine.check_health()
                except UnavailableError as error:
                    self.fail(model, error)

    def fail(self, model: ServedModel, error: UnavailableError) -> None:
        """Take a model out of service and end its requests. If none can serve now, raise."""
        if model.idle_timeout is not None:
            log.error("The model '%s' has failed, and is unloaded. %s", model.name, error)
            self.pool.fail(model, error)
        else:
            if len(self.models) > 1 or model not in self.models:
                error = UnavailableError(f"The model '{model.name}' has failed. {error.reason}")
            if all(other.failure for other in self.models if other is not model):
                raise error
            log.error("%s The other models go on.", error)
            model.failure = error
        for context in self.contexts:
            if context.model is model:
                context.interrupt(error)

    def check_ready(self) -> None:
        self.check_health()
        if self.draining:
            raise shutting_down()

    def interrupt_all(self, error: RequestError) -> None:
        for context in self.contexts:
            context.interrupt(error)
