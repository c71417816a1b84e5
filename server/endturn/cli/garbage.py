"""How often this process looks for cyclic garbage."""

import gc


def collect_rarely() -> None:
    """At Python's own rate, collections add seconds to start-up and rescan every open request."""
    gc.set_threshold(10_000)
