"""Run the server: in this process, or as a group of front ends around one vLLM engine."""

import logging
import os
import socket
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import uvloop

from endturn.api import lifecycle
from endturn.api.listening import base_url, tls_context
from endturn.api.service import Service
from endturn.api.settings import Settings
from endturn.cli.garbage import collect_rarely
from endturn.cli.logs import set_up_logging
from endturn.cli.summary import describe_server
from endturn.errors import SetupError
from endturn.launch.backend import open_backend
from endturn.launch.checkpoint import open_checkpoint
from endturn.launch.engines import choose_engine
from endturn.launch.options import ModelOptions
from endturn.launch.reaper import reaping
from endturn.launch.vllm import vllm_arguments

if TYPE_CHECKING:
    from endturn.engines.vllm.group import Member


@dataclass(frozen=True, slots=True)
class Plan:
    options: ModelOptions
    settings: Settings
    known_flags: list[str]
    process_count: int | None
    log_levels: tuple[str, str]

    def run(self, listener: socket.socket) -> int:
        with reaping():
            code = self._run_group(listener) if self._may_be_group() else self._run_one(listener)
        return _exit_now(code) if code else 0

    def _may_be_group(self) -> bool:
        if (self.process_count or 1) > 1:
            return True
        flags = self.options.engine_flags
        is_parallel = any(flag.startswith(("--data-parallel", "-dp")) for flag in flags)
        return is_parallel and self.process_count is None

    def _run_group(self, listener: socket.socket) -> int:
        if (engine := choose_engine(self.options)) != "vllm":
            flag = "--api-server-count" if self.process_count else "--data-parallel-size"
            raise SetupError(f"{flag} needs --engine vllm, and this is the {engine} engine.")
        args = vllm_arguments(open_checkpoint(self.options), self.options, self.known_flags)
        from endturn.engines.vllm.group import group_size, run_group

        size = group_size(args, self.process_count)
        if size == 1:
            return self._run_one(listener)
        return run_group(args, size, listener, self._run_member)

    def _run_member(self, listener: socket.socket, member: "Member") -> None:
        collect_rarely()  # This is a new interpreter.
        set_up_logging(*self.log_levels)
        plan = replace(self, options=replace(self.options, engine="vllm", group_member=member))
        try:
            code = plan._run_one(listener, announce=member.index == 0)
        except SetupError as error:
            logging.getLogger(__name__).error("endturn: %s", error)
            code = 2
        _exit_now(code)

    def _run_one(self, listener: socket.socket, *, announce: bool = True) -> int:
        # Unlike asyncio.run, this lets Ctrl-C interrupt the blocking load of a model.
        return uvloop.new_event_loop().run_until_complete(self._serve(listener, announce))

    async def _serve(self, listener: socket.socket, announce: bool) -> int:
        settings = self.settings
        backend = await open_backend(self.options, self.known_flags)
        if clash := set(backend.adapters).intersection(settings.model_names):
            raise SetupError(f"--lora-modules: '{clash.pop()}' is already the model's name.")

        def on_ready() -> None:
            if announce:
                print(describe_server(backend, settings, base_url(settings, listener)), flush=True)

        service = Service(backend, settings)
        code = await lifecycle.serve(service, listener, tls_context(settings), on_ready)
        if code == 0:  # A failed engine may never answer a polite request to close.
            await backend.aclose()
        return code


def _exit_now(code: int) -> int:
    sys.stderr.flush()
    os._exit(code)  # Exit handlers would wait for a failed engine's threads.
