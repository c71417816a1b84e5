"""`endturn serve` with an engine that says what the prompt dictates, for token sequences that a
small model cannot be made to produce. Everything else is the real server.
"""

import asyncio
import re
import sys

from endturn.engines.base import Capabilities, Delta
from endturn.engines.mailbox import Mailbox
from endturn.grammar.compiler import GrammarCompiler

COMMAND = (sys.executable, "-m", "tests.support.scripted")
_REPLY_SO_FAR = re.compile(r"(?:Effort: \w+\n)?(?:<think>\n(?:\n</think>\n\n)?)?(.*)", re.DOTALL)


def say(text, corrected=None):
    """A message that makes the engine answer with this text, and then end its turn.

    Under a correction's grammar it turns to `corrected`, and fails if the grammar forbids that.
    No token spans a NUL character, so one inside a marker has it spelt in ordinary tokens.
    """
    return (
        "SAY"
        + "x".join(each.encode().hex() for each in (text, corrected) if each is not None)
        + "."
    )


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

    def __init__(self, checkpoint):
        self._tokenizer, self._compiler = checkpoint.tokenizer, GrammarCompiler(checkpoint)

    async def start(self, sequence):
        prompt, end = self._tokenizer.decode(sequence.prompt_ids), min(sequence.stop_ids)
        scripts = re.findall(r"SAY([0-9a-fx]*)\.", prompt)[-1].split("x")
        first, *corrected = (bytes.fromhex(script).decode() for script in scripts)
        said = _REPLY_SO_FAR.match(prompt.rpartition("<|im_start|>assistant\n")[2])[1]
        is_correcting = corrected and (sequence.grammar or not first.startswith(said))
        script = corrected[0] if is_correcting else first
        parts = script.removeprefix(said).split("\0")
        ids = [token_id for part in parts for token_id in self._tokenizer.encode(part)]
        if is_correcting and sequence.grammar:
            ids = self._allowed(
                script.removeprefix(said),
                end,
                await self._compiler.matcher(sequence.grammar, [end]),
            )
        ids.append(end)
        finish = "stop" if len(ids) <= sequence.max_tokens else "length"
        return _Stream(ids[: sequence.max_tokens], finish)

    def _allowed(self, text, end, matcher):
        """Return the tokens of the text as far as the grammar goes, which must end there."""
        ids = []
        for character in text:
            spelt = self._tokenizer.encode(character)
            if not all(map(matcher.accept, spelt)):
                break
            ids += spelt
        assert matcher.accept(end), (
            f"the grammar does not end after {self._tokenizer.decode(ids)!r}"
        )
        return ids

    def check_health(self):
        pass

    def progress(self):
        return None

    async def aclose(self):
        pass


async def _start_engine(name, checkpoint, *_):
    return _Engine(checkpoint)


if __name__ == "__main__":
    from endturn.cli.main import main
    from endturn.launch import backend

    backend.start_engine = _start_engine
    sys.exit(main())
