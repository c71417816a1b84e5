"""`endturn serve` on the transformers engine, which dies, freezes or loads late on request."""

import os
import sys
import threading
import time
from pathlib import Path

COMMAND = (sys.executable, "-m", "tests.support.faulty")

if __name__ == "__main__":
    from endturn.cli.main import main
    from endturn.engines.transformers import engine
    from endturn.engines.transformers.scheduler import Scheduler

    folder, healthy_step = Path(os.environ["FAULT_FOLDER"]), Scheduler.step

    def step(self):
        if (folder / "die").exists():
            raise MemoryError("out of memory")
        if (folder / "freeze").exists():
            threading.Event().wait()
        return healthy_step(self)

    def load_model(*arguments):
        while (folder / "delay").exists():
            time.sleep(0.02)
        return quick_load(*arguments)

    async def sleep_or_wake(_):
        if (folder / "die").exists():
            raise MemoryError("out of memory")

    # vLLM sleeps only on a GPU, so this engine pretends to, for the code that calls it.
    kind = engine.TransformersEngine
    kind.sleep = kind.wake = sleep_or_wake
    kind.can_sleep = property(lambda _: (folder / "sleep").exists())
    quick_load, engine.load_model, Scheduler.step = engine.load_model, load_model, step
    sys.exit(main())
