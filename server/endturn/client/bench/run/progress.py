"""A progress bar that is drawn by the clock, so that it costs the same at any rate."""

import asyncio
import sys
from time import perf_counter

from tqdm import tqdm

from endturn.client.bench.run.load import Load
from endturn.client.bench.run.sender import Sender


async def show_progress(label: str, load: Load, sender: Sender) -> None:
    """Runs until it is cancelled."""
    seconds, layout = load.seconds or 0, "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(desc=label, total=load.count or seconds, bar_format=layout, smoothing=0) as bar:

        def draw() -> None:
            ended = len(sender.samples)
            bar.n = ended if load.count else min(perf_counter() - sender.start, seconds)
            bar.set_postfix_str(f"{ended} ended, {sender.failed} failed")

        try:
            while True:
                await asyncio.sleep(0.25 if sys.stderr.isatty() else 10)
                draw()
        finally:
            draw()
