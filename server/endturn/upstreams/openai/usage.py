"""A request's usage, from reports that may each cover only one of its choices."""

from endturn.chunk import Usage
from endturn.upstreams.transport import Json


class Tally:
    """OpenAI reports once, after all the choices. llama-server reports each one as it ends."""

    def __init__(self, usage: Usage, choices_per_prompt: int) -> None:
        self._usage = usage
        self._n = choices_per_prompt
        self._reports: dict[int, Json] = {}
        self._is_running_total = False

    def add(self, report: Json, last_finished: int | None) -> None:
        self._is_running_total |= last_finished is None
        self._reports[0 if self._is_running_total else last_finished or 0] = report
        choices = self._reports.values()
        prompts = {index // self._n: report for index, report in self._reports.items()}.values()
        usage = self._usage
        usage.prompt_tokens = sum(r.get("prompt_tokens") or 0 for r in prompts)
        usage.cached_tokens = sum(_detail(r, "prompt", "cached_tokens") for r in prompts)
        usage.completion_tokens = sum(r.get("completion_tokens") or 0 for r in choices)
        usage.reasoning_tokens = sum(_detail(r, "completion", "reasoning_tokens") for r in choices)


def _detail(report: Json, side: str, name: str) -> int:
    return (report.get(f"{side}_tokens_details") or {}).get(name) or 0
