"""What a probe concludes."""

from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    WORKS = "works"
    IGNORED = "ignored"
    REFUSED = "refused"
    INCONCLUSIVE = "inconclusive"
    # These three are about the server's conduct, never about a parameter.
    ENDS = "ends"
    RUNS_ON = "runs_on"
    SWALLOWED = "swallowed"


@dataclass(frozen=True, slots=True)
class Finding:
    verdict: Verdict
    evidence: str


def works(evidence: str) -> Finding:
    return Finding(Verdict.WORKS, evidence)


def ignored(evidence: str) -> Finding:
    return Finding(Verdict.IGNORED, evidence)


def inconclusive(evidence: str) -> Finding:
    return Finding(Verdict.INCONCLUSIVE, evidence)
