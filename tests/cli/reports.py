"""Read what `--dry-run` prints."""

import re


def models_in(output):
    """Return each model's settings, by the names of their flags."""
    sections = re.findall(r"^Model \d+\n((?:  .*\n)+)", output, re.MULTILINE)
    return [dict(re.findall(r"  --(\S+) +(.*)", section)) for section in sections]
