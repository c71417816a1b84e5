"""A server whose config file the test rewrites."""

import json
import os
import signal
import sys
from contextlib import contextmanager
from itertools import chain

import yaml

from tests.support.server import ENDTURN, PLAIN, Server, wait_until

OPERATOR = "operator-secret"
# In a session of its own, the server's process group can be signalled without the tests.
_OWN_SESSION = (
    sys.executable,
    "-c",
    "import os,sys;os.setsid();os.execv(sys.argv[1],sys.argv[1:])",
)


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


class ReloadingServer(Server):
    """Its config is reached through a link, which is swapped as Kubernetes does for a Secret."""

    def __init__(self, model, folder, settings, *flags, engine="transformers", **options):
        self.settings = {"api-key": OPERATOR, **settings}
        self.config = folder / "serve.yaml"
        self._writes = 0
        self.write({})
        command = (*_OWN_SESSION, *((ENDTURN,) if engine == "vllm" else PLAIN))
        flags = "--config", self.config, *flags
        super().__init__(model, *flags, engine=engine, command=command, **options)
        self.http.headers.update(bearer(OPERATOR))

    def write(self, changes):
        """Write the first settings with these changes, where None removes one. Text goes as is."""
        text = changes
        if isinstance(changes, dict):
            settings = {k: v for k, v in (self.settings | changes).items() if v is not None}
            text = yaml.safe_dump(settings)
        self._writes += 1
        version, link = (self.config.with_name(f"{n}-{self._writes}") for n in ("version", "link"))
        version.write_text(text)
        link.symlink_to(version)
        link.replace(self.config)

    def try_reload(self, changes):
        self.write(changes)
        return self.http.post("/admin/reload")

    def reload(self, changes):
        reply = self.try_reload(changes)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def hang_up(self, changes, send=os.kill):
        """Reload by SIGHUP, and return the log's line about it."""
        before = len(self.reload_lines)
        self.write(changes)
        send(self.process.pid, signal.SIGHUP)
        return wait_until(lambda: self.reload_lines[before:], "the reload is logged", 120)[0]

    @property
    def reload_lines(self):
        lines = self.log.split("\n")[:-1]
        return [json.loads(line[line.index("{") :]) for line in lines if '"reload":' in line]

    def status_for(self, secret):
        return self.http.get("/v1/models", headers=bearer(secret)).status_code

    @contextmanager
    def streaming(self, secret=OPERATOR, tokens=8000, **fields):
        """Yield the lines of a long stream that has begun."""
        body = {"prompt": "a", "max_tokens": tokens, "ignore_eos": True, "stream": True, **fields}
        body |= {"temperature": 0, "stream_options": {"include_usage": True}}
        with self.http.stream(
            "POST", "/v1/completions", json=body, headers=bearer(secret)
        ) as reply:
            assert reply.status_code == 200, reply.read()
            lines = reply.iter_lines()
            yield chain([next(lines)], lines)


def finished(lines):
    """Read a stream to its end, and return its text and its number of tokens."""
    *chunks, last, done = [line[6:] for line in lines if line.startswith("data: ")]
    assert done == "[DONE]"
    text = "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks)
    return text, json.loads(last)["usage"]["completion_tokens"]
