"""What is sent: request bodies, from data sets or from generated prompts."""

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from endturn.client.bench import sampling
from endturn.client.bench.dataset import Prompt, Row

# With a space before it, each is one token in the common tokenizers.
_WORDS = (  # noqa: SIM905
    "time year people way day man thing life child world school state family group country "
    "problem hand part place case week company system program question work number night point "
    "home water room mother area money story fact month book eye job word business side kind "
    "head house service friend father power hour game line end member law car city name team "
    "idea body back face level office door health person art war history party result change"
).split()
# Clear of the special tokens, which vocabularies keep at either end.
_TOKEN_IDS = range(1000, 10_000)


@dataclass(frozen=True, slots=True)
class Generated:
    """Stands for a prompt that is drawn anew each time, so that no prefix cache has it."""

    tokens: int
    fields: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Call:
    row: int
    body: bytes
    choices: int


@dataclass(frozen=True, slots=True)
class Workload:
    rows: Sequence[Row | Generated]
    chat: bool
    stream: bool
    fields: Mapping[str, Any]

    def calls(self, model: str, seed: str) -> Iterator[Call]:
        """Without end: every row once in a shuffled order, then again in another."""
        rng = random.Random(seed)
        while True:
            for index in rng.sample(range(len(self.rows)), len(self.rows)):
                row = self.rows[index]
                prompt = row.prompt if isinstance(row, Row) else self._draw(row.tokens, rng)
                fields = sampling.overlay(self.fields, row.fields)
                body = {"model": model, **self._asking(prompt), **self._streaming(), **fields}
                choices = fields.get("n") or fields.get("num_return_sequences") or 1
                yield Call(index, json.dumps(body).encode(), int(choices))

    def _draw(self, tokens: int, rng: random.Random) -> Prompt:
        if self.chat:
            return Prompt(prompt=" ".join(rng.choices(_WORDS, k=tokens)))
        return Prompt(input_tokens=rng.choices(_TOKEN_IDS, k=tokens))

    def _asking(self, prompt: Prompt) -> dict[str, Any]:
        if not self.chat:
            return {"prompt": prompt.input_tokens or prompt.prompt}
        system = [{"role": "system", "content": prompt.system}] if prompt.system else []
        turns = prompt.messages or [{"role": "user", "content": prompt.prompt}]
        return {"messages": [*system, *turns]}

    def _streaming(self) -> dict[str, Any]:
        return {"stream": True, "stream_options": {"include_usage": True}} if self.stream else {}
