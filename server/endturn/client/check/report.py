"""What `endturn check` finds: a verdict on each parameter, and the report of them all."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import StrEnum
from functools import partial

VERSION = 1


class Verdict(StrEnum):
    WORKS = "works"
    IGNORED = "ignored"
    REFUSED = "refused"
    INCONCLUSIVE = "inconclusive"
    # These three describe how the server behaves in general, never a parameter.
    ENDS = "ends"
    RUNS_ON = "runs_on"
    SWALLOWED = "swallowed"


@dataclass(frozen=True, slots=True)
class Finding:
    verdict: Verdict
    evidence: str


works = partial(Finding, Verdict.WORKS)
ignored = partial(Finding, Verdict.IGNORED)
inconclusive = partial(Finding, Verdict.INCONCLUSIVE)


@dataclass(frozen=True, slots=True)
class Report:
    url: str
    model: str
    parameters: Mapping[str, Finding]
    end_of_turn: Finding
    unknown_fields: Finding
    requests: int
    completion_tokens: int

    @property
    def ignored(self) -> list[str]:
        return [name for name, found in self.parameters.items() if found.verdict is Verdict.IGNORED]

    def as_json(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=2)

    def as_text(self) -> str:
        width = max(map(len, self.parameters))

        def row(name: str, finding: Finding) -> str:
            return f"{name:<{width}}  {finding.verdict:<12}  {finding.evidence}"

        counts = Counter(finding.verdict for finding in self.parameters.values())
        tally = ", ".join(f"{verdict}: {counts[verdict]}" for verdict in Verdict if counts[verdict])
        lines = [
            f"{self.model} at {self.url}",
            "",
            *(row(name, finding) for name, finding in self.parameters.items()),
            "",
            row("end of turn", self.end_of_turn),
            row("unknown fields", self.unknown_fields),
            "",
            f"{tally} ({self.requests} requests, {self.completion_tokens} tokens generated)",
        ]
        return "\n".join(lines)
