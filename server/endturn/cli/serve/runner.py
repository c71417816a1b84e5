"""Run the server: in this process, as a group of front ends around one vLLM engine, or headless."""

import logging
import signal
import socket
import sys
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import uvloop

from endturn.cli.process import (
    LogSettings,
    allow_open_files,
    collect_rarely,
    exit_now,
    set_up_logging,
)
from endturn.cli.serve.group_reload import Link, reloading_group
from endturn.cli.serve.log_relay import relaying_output
from endturn.cli.serve.reload import ConfigTracker
from endturn.cli.serve.temporary_store import keeping_results, temporary_folder
from endturn.cli.summary import describe_server
from endturn.core.errors import SetupError
from endturn.engines.vllm.signals import shield_engines
from endturn.http import lifecycle
from endturn.http.auth import Access
from endturn.http.settings import ServerSettings
from endturn.http.state import ServerState
from endturn.http.transport.listening import base_url, tls_context
from endturn.launch.checkpoint import open_checkpoint
from endturn.launch.checks import check_options
from endturn.launch.engines import choose_engine
from endturn.launch.models import open_models, prepare_models
from endturn.launch.options import ModelOptions
from endturn.launch.reaper import reaping
from endturn.launch.vllm import load_parser_plugin, vllm_arguments
from endturn.store.database import Database

if TYPE_CHECKING:
    from endturn.engines.vllm.startup.group import Member


@dataclass(frozen=True, slots=True)
class ServerRunner:
    """Runs the server that the settings describe, until it is told to stop or fails."""

    models: tuple[ModelOptions, ...]
    settings: ServerSettings
    process_count: int | None
    """How many front ends to run, if set. With 0, the engine serves another machine's."""
    log_settings: LogSettings

    def __post_init__(self) -> None:
        flag = self.vllm_only_flag
        if flag and len(self.models) > 1:
            raise SetupError(f"{flag} applies to a server with one model.")
        if flag and self.models[0].runtime_lora_dir:
            raise SetupError("--runtime-lora-dir needs one front end: --api-server-count 1.")
        if flag and self.models[0].idle_timeout:
            raise SetupError("--idle-timeout needs one front end: --api-server-count 1.")
        if self.settings.max_loaded_models and not any(m.idle_timeout for m in self.models):
            raise SetupError("--max-loaded-models counts models with an --idle-timeout. Set one.")

    def run(self, listener: socket.socket | None, tracker: ConfigTracker) -> int:
        """Return the exit status. There is no `listener` for a headless engine."""
        allow_open_files(self.settings.limits.max_concurrent_requests)
        runner, temporary = self, []
        if listener and self.settings.store and not self.settings.store_location:
            temporary.append(temporary_folder())
            runner = replace(self, settings=replace(self.settings, state_dir=temporary[0]))
        keeping = keeping_results(Path(temporary[0])) if temporary else nullcontext()
        with relaying_output(), reaping(*temporary, shield_engines()), keeping:
            return runner._run_front_ends(listener, tracker) if listener else self._run_headless()

    @property
    def vllm_only_flag(self) -> str | None:
        """The flag, if any, that asks for several front ends or none. Only vLLM allows that."""
        if self.process_count is not None:
            return {0: "--headless", 1: None}.get(self.process_count, "--api-server-count")
        flags = self.models[0].engine_flags if len(self.models) == 1 else ()
        is_parallel = any(flag.startswith(("--data-parallel", "-dp")) for flag in flags)
        return "--data-parallel-size" if is_parallel else None

    def check_engine(self, engine: str) -> None:
        if engine != "vllm" and (flag := self.vllm_only_flag):
            raise SetupError(f"{flag} needs --engine vllm, and this is the {engine} engine.")

    def _vllm_arguments(self) -> Any:
        [options] = self.models
        self.check_engine(choose_engine(options))
        check_options(options)
        load_parser_plugin(options)
        return vllm_arguments(open_checkpoint(replace(options, engine="vllm")), options)

    def _run_headless(self) -> int:
        args = self._vllm_arguments()
        from endturn.engines.vllm.startup.headless import run_headless

        return run_headless(args, self.settings.shutdown_timeout)

    def _run_front_ends(self, listener: socket.socket, tracker: ConfigTracker) -> int:
        # The store opens first, so a fault shows before a model loads.
        if location := self.settings.store_location:
            with closing(Database(location)) as database:
                # In a large store, this takes longer than front ends would wait for each other.
                database.adopt(Access(self.settings).named_digests)
        return (self._run_group if self.vllm_only_flag else self._run_one)(listener, tracker)

    def _run_group(self, listener: socket.socket, tracker: ConfigTracker) -> int:
        args = self._vllm_arguments()
        from endturn.engines.vllm.startup.group import group_size, run_group

        size = group_size(args, self.process_count)
        if size == 1:
            return self._run_one(listener, tracker)
        with reloading_group(tracker, size) as links:
            return run_group(args, size, listener, partial(self._run_member, links))

    def _run_member(self, links: list[Link], listener: socket.socket, member: "Member") -> None:
        collect_rarely()  # This is a new interpreter.
        set_up_logging(self.log_settings)
        # The parent would take the exit code of a KeyboardInterrupt for a failed start.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        runner = replace(self, models=(replace(self.models[0], engine="vllm"),))
        try:
            code = runner._run_one(listener, links[member.index], member)
        except SetupError as error:
            logging.getLogger(__name__).error("endturn: %s", error)
            code = 2
        exit_now(code)

    def _run_one(
        self, listener: socket.socket, source: ConfigTracker | Link, member: "Member | None" = None
    ) -> int:
        # Unlike asyncio.run, this lets Ctrl-C interrupt the blocking load of a model.
        return uvloop.new_event_loop().run_until_complete(self._serve(listener, source, member))

    async def _serve(
        self, listener: socket.socket, source: ConfigTracker | Link, member: "Member | None"
    ) -> int:
        settings = self.settings
        models = await open_models(self.models, member, settings.max_loaded_models)

        def on_ready() -> None:
            if member is None or member.index == 0:
                summary = describe_server(models, settings, base_url(settings, listener))
                sys.stdout.write(f"{summary}\n")  # One write keeps log lines from splitting it.
                sys.stdout.flush()

        state = ServerState(models, settings, None if member else prepare_models)
        is_member = member is not None
        with source.reloading(state) as reloader:
            code = await lifecycle.serve(
                state,
                reloader,
                listener,
                tls_context(settings),
                on_ready,
                is_supervised=is_member,
                # Front ends share one engine, and each would fill the batches' part of it.
                runs_batches=member is None or member.index == 0,
            )
        if code == 0:  # A failed engine may never answer a request to close.
            await state.pool.aclose()
        return code or int(any(model.failure for model in state.models))
