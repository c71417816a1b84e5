"""Each kind of model, in a plain install on the oldest Python and on the newest."""

import json

import pytest

from tests.support.models import SMOL
from tests.support.server import PLAIN_INSTALLS, PYTHONS, ROOT, Server

EMBEDDER, WHISPER = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"


@pytest.mark.parametrize(
    "python",  # Most other tests' servers run on the newest Python's install.
    [PYTHONS[0], *(pytest.param(each, marks=pytest.mark.slow) for each in PYTHONS[1:])],
)
def test_plain_install_chats_embeds_and_transcribes(python):
    others = ("--also", EMBEDDER, "--also", WHISPER)
    with Server(SMOL, *others, command=PLAIN_INSTALLS[python]) as server:
        answer = server.chat("What is the capital of France?", max_tokens=30).choices[0]
        assert (answer.message.content, answer.finish_reason) == (
            "The capital of France is Paris.",
            "stop",
        )

        schema = {"name": "color", "schema": {"enum": ["red", "blue"]}}
        color = server.chat(response_format={"type": "json_schema", "json_schema": schema})
        assert json.loads(color.choices[0].message.content) in ("red", "blue")

        [vector] = server.client.embeddings.create(model=EMBEDDER, input="Hi").data
        assert sum(x * x for x in vector.embedding) == pytest.approx(1, abs=1e-3)

        recording = ROOT / "tests/backends/speech/en.ogg"
        heard = server.client.audio.transcriptions.create(model=WHISPER, file=recording)
        assert "to meet our friends" in heard.text
