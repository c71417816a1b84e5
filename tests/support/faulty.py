"""`endturn serve` on the transformers engine, whose thread dies or freezes when a file says so."""

import os
import sys
import threading
from pathlib import Path

COMMAND = (sys.executable, "-m", "tests.support.faulty")

if __name__ == "__main__":
    from endturn.cli.main import main
    from endturn.engines.transformers.scheduler import Scheduler

    folder, healthy_step = Path(os.environ["FAULT_FOLDER"]), Scheduler.step

    def step(self):
        if (folder / "die").exists():
            raise MemoryError("out of memory")
        if (folder / "freeze").exists():
            threading.Event().wait()
        return healthy_step(self)

    Scheduler.step = step
    sys.exit(main())
