"""`endturn serve` with an engine that says what the prompt dictates, for token sequences that a
small model cannot be made to produce. Everything else is the real server.
"""

import asyncio
import re
import sys

from endturn.engines.base import Capabilities, Delta
from endturn.engines.mailbox import Mailbox

COMMAND = (sys.executable, "-m", "tests.support.scripted")


def say(text):
    """A message that makes the engine answer with this text, and then end its turn."""
    return f"SAY{text.encode().hex()}."


class _Stream(Mailbox):
    def __init__(self, ids, finish):
        super().__init__()
        self._task = asyncio.create_task(self._speak(ids, finish))

    async def _speak(self, ids, finish):
        for left in reversed(range(len(ids))):
            await asyncio.sleep(0)
            self.put(Delta([ids[-left - 1]], None if left else finish))

    async def aclose(self):
        self._task.cancel()


class _Engine:
    name = "scripted"
    capabilities = Capabilities(frozenset({"temperature", "structured_outputs"}), 8192)

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer

    async def start(self, sequence):
        script = re.findall(r"SAY([0-9a-f]*)\.", self._tokenizer.decode(sequence.prompt_ids))[-1]
        ids = [*self._tokenizer.encode(bytes.fromhex(script).decode()), min(sequence.stop_ids)]
        finish = "stop" if len(ids) <= sequence.max_tokens else "length"
        return _Stream(ids[: sequence.max_tokens], finish)

    def check_health(self):
        pass

    def progress(self):
        return None

    async def aclose(self):
        pass


async def _start_engine(name, checkpoint, *_):
    return _Engine(checkpoint.tokenizer)


if __name__ == "__main__":
    from endturn.cli.main import main
    from endturn.launch import backend

    backend.start_engine = _start_engine
    sys.exit(main())
