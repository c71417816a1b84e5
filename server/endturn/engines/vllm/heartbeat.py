"""Signs of life from vLLM, for the stall timeout."""

from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase

from endturn.engines.vllm.startup.group import Member


class Heartbeat(StatLoggerBase):  # type: ignore[misc]
    """Counts reports of statistics. They also come from steps of a long prefill; tokens do not."""

    def __init__(self, member: Member | None) -> None:
        self._beats = 0
        self._member = member

    def total(self) -> int:
        if self._member is None:
            return self._beats
        self._member.beats[self._member.index] = self._beats
        return sum(self._member.beats)

    def record(self, *_: Any, **__: Any) -> None:
        self._beats += 1

    def log_engine_initialized(self) -> None:
        pass
