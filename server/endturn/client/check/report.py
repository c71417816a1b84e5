"""The result of `endturn check`, as a table or as JSON."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from endturn.client.check.finding import Finding, Verdict

VERSION = 1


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
