"""Read the config again, refuse an unsafe change, and say what differs from the running server."""

import asyncio
import json
import logging
import re
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from endturn.backends.pool import Changes
from endturn.cli.config.argv import split_flags
from endturn.cli.config.commands import ServeOptions
from endturn.cli.config.flags import SERVE_OPTIONS
from endturn.cli.process import allow_open_files
from endturn.cli.serve.hangups import taking_hangups
from endturn.core.errors import SetupError, UnknownFlagError
from endturn.core.options import declared, flag_of
from endturn.http.reloading import Reloader, ReloadReport
from endturn.http.settings import ServerSettings
from endturn.http.state import ServerState
from endturn.http.transport.listening import tls_context
from endturn.launch.checks import check_options
from endturn.launch.engines import engine_without_probing
from endturn.launch.options import MODEL_OPTIONS, ModelOptions, about_model
from endturn.launch.vllm import check_vllm_flags

log = logging.getLogger(__name__)

_HIDDEN = "<hidden>"
_USER_AND_PASSWORD = re.compile(r"(?<=://)[^\s/]*@")
_NO_CHANGES = Changes([], [], [])


@dataclass(frozen=True, slots=True)
class Config:
    """One reading of the command line, the environment and the file."""

    given: Mapping[str, Any]
    command: ServeOptions
    settings: ServerSettings
    models: tuple[ModelOptions, ...]
    shares_engine: bool
    """Whether these settings ask for several front ends, whose model cannot change."""

    def values(self) -> dict[str, Any]:
        """Return every option of the server by name. `--also` belongs to the models."""
        groups = self.command, self.settings, self.settings.limits
        found = {name: getattr(each, name) for each in groups for name in declared(type(each))}
        return {name: value for name, value in found.items() if name != "also"}


class ConfigTracker:
    """Knows the config that is in force, and compares each new reading with it."""

    def __init__(self, read: Callable[[], Config], started: Config) -> None:
        self._read = read
        self._started = self._current = self._latest = started
        self._models = started.models
        self._mixed_caches = [each for each in started.models if not each.separates_caches]

    @contextmanager
    def reloading(self, state: ServerState) -> Iterator[Reloader]:
        """Yield the reloader of a server that has one front end. SIGHUP asks it in the block."""
        reloader, loop = Reloader(state, partial(self._reload, state)), asyncio.get_running_loop()
        with taking_hangups(lambda: loop.call_soon_threadsafe(reloader.ask)):
            yield reloader

    async def _reload(self, state: ServerState, reloader: Reloader) -> ReloadReport:
        """Change the models before anything else, since only they can still fail."""
        try:
            config = await asyncio.to_thread(self.read)
            wanted, changes = self._models_to_run(config), _NO_CHANGES
            # A model that has failed must not hold up the removal of a key.
            may_retry = config.settings == self._current.settings
            if wanted != self._models or (may_retry and any(m.failure for m in state.models)):
                changes = await state.pool.change(wanted, config.settings.max_loaded_models)
        except Exception as error:
            await reloader.apply(None)
            return self.refuse(error)
        await reloader.apply(config.settings)
        return self.accept(config, changes)

    def read(self) -> Config:
        """Read the config as the start did, and make every check that needs no model to load."""
        path = self._started.command.config
        before = _version_of(path)
        try:
            config = self._latest = self._read()
            if _version_of(path) != before:
                raise SetupError(f"--config {path} changed while it was read. Reload again.")
            self._check(config)
        except SystemExit:  # A parser has met a flag such as --help.
            raise SetupError(f"--config {path} has a flag that would end the server.") from None
        return config

    def accept(self, config: Config, model_changes: Changes = _NO_CHANGES) -> ReloadReport:
        """Record that the config is in force, and log and return what that has changed."""
        current, self._current = self._current, config
        self._models = self._models_to_run(config)
        allow_open_files(config.settings.limits.max_concurrent_requests)
        differing = _differing(current.values(), config.values())
        return _logged(
            ReloadReport(
                changed=[flag_of(name) for name in differing if SERVE_OPTIONS[name].reloads],
                keys=_key_changes(current.settings, config.settings),
                models=model_changes._asdict(),
                needs_restart=self._needing_restart(config),
                overridden=[flag_of(name) for name in config.given.get("overridden", ())],
                warnings=list(self._warnings(config)),
            )
        )

    def refuse(self, error: Exception) -> ReloadReport:
        """Log and return why a reload has changed nothing."""
        if isinstance(error, UnknownFlagError):  # An engine can suggest only its own flags.
            error.known += map(flag_of, SERVE_OPTIONS)
        reason = str(error)
        if not isinstance(error, SetupError):
            reason = f"The reload met an unexpected {type(error).__name__}: {error}"
        # A line with a wrong indent joins the one above, and an error may quote that one's value.
        secrets = {*_secrets(self._current), *_secrets(self._latest)}
        for secret in sorted(secrets, key=len, reverse=True):
            reason = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", _HIDDEN, reason)
        return _logged(ReloadReport(error=_USER_AND_PASSWORD.sub(f"{_HIDDEN}@", reason)))

    def _check(self, config: Config) -> None:
        current = self._current
        if current.settings.api_keys and not config.settings.api_keys:
            raise SetupError(
                "The config has no key left, so anyone could use the server. "
                "Restore a key, or restart the server to run without any."
            )
        if _names_a_model(current) and not _names_a_model(config):
            raise SetupError("The config names no model any more. Keep at least one.")
        for options in config.models:
            if options not in self._models:
                with about_model(options.model if len(config.models) > 1 else None):
                    check_options(options)
                    if config.shares_engine:  # No load follows, which would find a wrong flag.
                        check_vllm_flags(options, is_headless=False)
        if any("ssl" in flag for flag in self._needing_restart(config)):
            tls_context(config.settings)

    def _models_to_run(self, config: Config) -> tuple[ModelOptions, ...]:
        is_fixed = self._started.shares_engine or config.shares_engine
        return self._models if is_fixed else config.models

    def _needing_restart(self, config: Config) -> list[str]:
        differing = _differing(self._started.values(), config.values())
        flags = [flag_of(name) for name in differing if not SERVE_OPTIONS[name].reloads]
        if (running := self._models_to_run(config)) == config.models:
            return flags
        if len(running) != len(config.models):
            return [*flags, "models"]
        for old, new in zip(running, config.models, strict=True):
            flags += [flag_of(n) for n in MODEL_OPTIONS if getattr(old, n) != getattr(new, n)]
            flags += _differing(*(_engine_flags(each) for each in (old, new)))
        return flags

    def _warnings(self, config: Config) -> Iterator[str]:
        if not config.command.config:
            yield "The server was started without --config, so there is no file to read."
        logged = self._started.given["warnings"]
        yield from (each for each in config.given["warnings"] if each not in logged)
        for options in self._mixed_caches:
            is_kept = any(each == options and each.separates_caches for each in config.models)
            if is_kept and engine_without_probing(options) == "llamacpp":
                yield (
                    f"'{options.model}' started with one cache for all keys. "
                    "To keep them apart, it reuses no prompts until the server restarts."
                )


def _version_of(path: str | None) -> tuple[int, ...]:
    """Return what changes when the file is written, or refuse one that cannot be read again."""
    if not path:
        return ()
    try:
        status = Path(path).expanduser().stat()
    except OSError as error:
        raise SetupError(f"--config {path}: {error.strerror}.") from None
    if not stat.S_ISREG(status.st_mode):
        raise SetupError(f"--config {path} is not a regular file, so it cannot be read again.")
    if not status.st_size:  # An editor or a shell empties a file before it writes.
        raise SetupError(f"--config {path} is empty. To set nothing, write {{}} in it.")
    return status.st_ino, status.st_size, status.st_mtime_ns


def _names_a_model(config: Config) -> bool:
    return "model" in config.given or "models" in config.given


def _differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))


def _engine_flags(options: ModelOptions) -> dict[str, Any]:
    return {each.flag: each for each in split_flags(options.engine_flags)[1]}


def _key_changes(before: ServerSettings, after: ServerSettings) -> dict[str, list[str]]:
    old, new = _named_keys(before), _named_keys(after)
    differing = _differing(old, new)
    return {
        "added": [name for name in differing if name not in old],
        "changed": [name for name in differing if name in old and name in new],
        "removed": [name for name in differing if name not in new],
    }


def _named_keys(settings: ServerSettings) -> dict[str, Any]:
    """Return all that is set for each name."""
    secrets: dict[str, set[str]] = {}
    for name, key in settings.named_api_keys:
        secrets.setdefault(name, set()).add(key)
    return {name: (own, (settings.key_limits or {}).get(name)) for name, own in secrets.items()}


def _secrets(config: Config) -> list[str]:
    tokens = (each.hf_token for each in config.models)
    return [*config.settings.api_keys, *(token for token in tokens if isinstance(token, str))]


def _logged(report: ReloadReport) -> ReloadReport:
    """Write the report as one line of JSON, without its empty parts, and return it."""
    level = logging.WARNING if report.needs_restart or report.warnings else logging.INFO
    level = logging.ERROR if report.error else level
    parts = asdict(report)
    for name in ("keys", "models"):
        parts[name] = {change: names for change, names in parts[name].items() if names}
    fields = {
        "time": round(time.time(), 3),
        "level": logging.getLevelName(level).lower(),
        "reload": "failed" if report.error else "done",
        **{name: value for name, value in parts.items() if value},
    }
    log.log(level, "%s", json.dumps(fields, separators=(",", ":")))
    return report
