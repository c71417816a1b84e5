"""Our Prometheus series. Their number is bounded, whatever callers send."""

import os
import re
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

from prometheus_client import (
    REGISTRY,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from endturn.backends.models import Models, ServedModel
from endturn.backends.pool import ModelPool
from endturn.core.params import ALIASES, PARAM_INFO
from endturn.http.context import RequestContext
from endturn.http.errors import ClientGoneError
from endturn.http.traffic import traffic_series

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_FIELDS = {
    *("chat_template_kwargs", "messages", "reasoning_effort", "response_format", "store"),
    *("stream_options", "tool_choice", "tools"),
}
# This many unknown fields get their own label, so that an operator sees what a new client sends.
_MAX_UNKNOWN_FIELDS = 32
_PLAIN_NAME = re.compile(r"[a-z][a-z0-9_]{0,39}")
_PARAMETER_CODES = ("unsupported_parameter", "unknown_parameter")


class ModelSeries(NamedTuple):
    """One model's series, looked up once."""

    running: Gauge
    inter_token: Histogram
    first_token: Histogram
    duration: Histogram
    prompt_tokens: Counter
    computed_tokens: Counter
    generated_tokens: Counter
    audio_seconds: Counter
    dropped: Counter


class _SeriesByModel(dict[ServedModel | None, ModelSeries]):
    """Looks a model's series up at their first use, which may come after it has left the table."""

    def __init__(self, find: Callable[[ServedModel | None], ModelSeries]) -> None:
        self._find = find

    def __missing__(self, model: ServedModel | None) -> ModelSeries:
        series = self[model] = self._find(model)
        return series


class Metrics(Collector):
    """Records finished requests, and renders `/metrics` with the engines' series."""

    def __init__(self, models: Models, pool: ModelPool) -> None:
        self._pool = pool
        self._unknown_fields: set[str] = set()
        registry = self._registry = CollectorRegistry()
        self.names_models = len(models) > 1
        """Whether series and log lines name their model: from the time that there are several."""
        # A reload may add a model, so the label is there, and `collect` drops it until then. The
        # series of a group's processes do not pass through `collect`.
        self._has_label = self.names_models or "PROMETHEUS_MULTIPROC_DIR" not in os.environ
        by_model = ("model_name",) if self._has_label else ()  # The label is vLLM's.

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"endturn_{name}", meaning, (*labels, *by_model), registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(
                f"endturn_{name}", meaning, by_model, registry=registry, multiprocess_mode="livesum"
            )

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"endturn_{name}_seconds", meaning, by_model, buckets=_SECONDS, registry=registry
            )

        whole = ModelSeries(
            gauge("requests_running", "Requests admitted and not yet finished."),
            seconds("inter_token", "The mean time between one choice's tokens."),
            seconds("time_to_first_token", "From arrival to the first token."),
            seconds("request_duration", "From arrival to the end of a generation."),
            counter("prompt_tokens", "Prompt tokens, counted once a prompt."),
            counter("prompt_tokens_computed", "Prompt tokens that a local engine computed."),
            counter("generated_tokens", "Generated tokens."),
            counter("audio_seconds", "Seconds of audio that were heard."),
            counter("requests_dropped", "Requests whose client left or was dropped."),
        )

        def series_of(model: ServedModel | None) -> ModelSeries:
            names = self._model_label(model)
            labelled: list[Any] = [each.labels(*names) if names else each for each in whole]
            return ModelSeries(*labelled)

        self.series = _SeriesByModel(series_of)
        self.follow(models)
        requests = counter("requests", "Requests, by route and status.", "route", "status")
        # Every request needs these two, and the library checks the labels at each lookup.
        self._requests = cache(requests.labels)
        self._finishes = cache(counter("finish_reasons", "Finished choices.", "reason").labels)
        self._corrected = counter("tool_call_corrections", "Corrections of tool calls.", "fault")
        self._invalid = counter("tool_calls_invalid", "Faulty calls that were passed on.", "fault")
        self._refused = counter("requests_refused", "Requests refused with a 4xx.", "code")
        self._failed = counter("requests_failed", "Requests that the server failed.", "code")
        self._refused_params = counter("parameters_refused", "Parameters refused.", "parameter")
        self._ignored_params = counter("parameters_ignored", "Parameters ignored.", "parameter")
        self._key_requests = counter("key_requests", "Requests of a named key.", "key", "status")
        self._key_prompt = counter("key_prompt_tokens", "Prompt tokens of a named key.", "key")
        self._key_generated = counter("key_generated_tokens", "Tokens for a named key.", "key")
        self._key_audio = counter("key_audio_seconds", "Seconds of a named key's audio.", "key")
        self._traffic = traffic_series(registry)
        self.last_reload = Gauge(
            "endturn_config_last_reload_successful",
            "0 if the last reload of the config was refused.",
            registry=registry,
            multiprocess_mode="livemin",
        )
        self.last_reload.set(1)

    def follow(self, models: Models) -> None:
        """Start the series of a new table's models at zero. Those of earlier models stay."""
        self._models = models
        self.names_models |= len(models) > 1
        self.series.clear()
        for model in (*models, None):  # A request may end before it has a model.
            self.series[model].running.inc(0)

    def record(self, context: RequestContext, route: str, duration: float) -> None:
        series, model = self.series[context.model], self._model_label(context.model)
        self._requests(route, context.status, *model).inc()
        if key := context.key_name:
            self._key_requests.labels(key, context.status, *model).inc()
        if usage := context.usage:
            series.duration.observe(duration)
            series.prompt_tokens.inc(usage.prompt_tokens)
            series.computed_tokens.inc(usage.computed_tokens)
            series.generated_tokens.inc(usage.completion_tokens)
            if key:
                self._key_prompt.labels(key, *model).inc(usage.prompt_tokens)
                self._key_generated.labels(key, *model).inc(usage.completion_tokens)
            if usage.audio_seconds:
                series.audio_seconds.inc(usage.audio_seconds)
                if key:
                    self._key_audio.labels(key, *model).inc(usage.audio_seconds)
        if context.first_token_after is not None:
            series.first_token.observe(context.first_token_after)
        for reason in context.finish_reasons:
            self._finishes(reason, *model).inc()
        for fault in context.corrected_calls:
            self._corrected.labels(fault, *model).inc()
        for fault in context.invalid_calls:
            self._invalid.labels(fault, *model).inc()
        for name in context.ignored:
            learns = context.objections.policy == "auto"
            self._ignored_params.labels(self._label(name, learns=learns), *model).inc()

        error = context.error
        if isinstance(error, ClientGoneError):
            series.dropped.inc()
        elif error:
            outcome = self._failed if error.status >= 500 else self._refused
            outcome.labels(error.code, *model).inc()
            if error.code in _PARAMETER_CODES:
                parameter = self._label(error.param or "", learns=False)
                self._refused_params.labels(parameter, *model).inc()

    def record_traffic(
        self, context: RequestContext, route: str, method: str, duration: float
    ) -> None:
        """Count a request in the `http_*` series."""
        record = self._traffic("none" if route == "other" else route, method, context.status or 0)
        record(duration, int(context.headers.get(b"content-length", 0)), context.reply_bytes)

    def render(self, key_name: str | None = None) -> bytes:
        """Write out every series, or only those of one named key."""
        source = self._whole_server()
        return generate_latest(_KeySeries(source, key_name) if key_name else source)

    def samples(self, names: Container[str]) -> list[Sample]:
        """Return the current values of these gauges."""
        families = self._whole_server().collect()
        return [sample for family in families if family.name in names for sample in family.samples]

    def collect(self) -> Iterable[Metric]:
        """Merge families of one name. Each vLLM engine has its own, and the format allows one."""
        families: dict[str, Metric] = {}
        # vLLM and the process collectors use the library's default registry.
        for family in (*self._own_families(), *self._model_states(), *REGISTRY.collect()):
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        return families.values()

    def _own_families(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            for sample in () if self.names_models else family.samples:
                sample.labels.pop("model_name", None)
            yield family

    def _model_states(self) -> list[Metric]:
        def family(kind: Any, name: str, meaning: str) -> Any:
            return kind(f"endturn_model_{name}", meaning, labels=["model_name"])

        up = family(GaugeMetricFamily, "up", "0 once the model has failed.")
        loaded = family(GaugeMetricFamily, "loaded", "1 while a model with a timeout is loaded.")
        loads = family(CounterMetricFamily, "loads", "Loads of a model with an idle timeout.")
        for model in self._models:
            status, on_demand = self._pool.status(model), model.idle_timeout is not None
            if self.names_models or on_demand:
                up.add_metric([model.name], float(status != "failed"))
            if on_demand:
                loaded.add_metric([model.name], float(status == "ok"))
                loads.add_metric([model.name], model.loads)
        return [each for each in (up, loaded, loads) if each.samples]

    def _whole_server(self) -> Collector:
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:  # Every process of a group writes there.
            return MultiProcessCollector(None)  # type: ignore[no-untyped-call]
        return self

    def _model_label(self, model: ServedModel | None) -> tuple[str, ...]:
        """Return the `model_name` label, if there is one. Prometheus drops an empty label."""
        return (model.name if model and self.names_models else "",) if self._has_label else ()

    def _label(self, path: str, *, learns: bool) -> str:
        """Return a field's label. With `learns`, an unknown field may get a label of its own."""
        name = re.split(r"[.\[]", path, maxsplit=1)[0]
        name = ALIASES.get(name, name)
        if name in PARAM_INFO or name in _FIELDS:
            return name
        unknown = self._unknown_fields
        if learns and len(unknown) < _MAX_UNKNOWN_FIELDS and _PLAIN_NAME.fullmatch(name):
            unknown.add(name)
        return name if name in unknown else "other"


class _KeySeries(Collector):
    """One named key's own series. Totals are left out, as they would reveal other keys' usage."""

    def __init__(self, source: Collector, key_name: str) -> None:
        self._source = source
        self._key_name = key_name

    def collect(self) -> Iterable[Metric]:
        for family in self._source.collect():
            if family.name.startswith("endturn_key_"):
                family.samples = [s for s in family.samples if s.labels["key"] == self._key_name]
                yield family
