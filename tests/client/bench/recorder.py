"""A mock server that records its requests, and a helper that runs `endturn bench`."""

import asyncio
import json
import threading

import yaml
from aiohttp import web

from tests.support.server import endturn

DONE = b"data: [DONE]\n\n"


def event(payload):
    return f"data: {json.dumps(payload)}\n\n".encode()


def text(content, index=0, finish=None):
    choice = {"index": index, "delta": {"content": content}, "finish_reason": finish}
    return event({"choices": [choice]})


def usage(output):
    return event({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": output}})


async def stream(request, *pieces):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for piece in pieces:
        await response.write(piece)
    return response


async def answer(request, body):
    """Answer with seven tokens for each choice, in two events."""
    indexes = range(body.get("n", 1))
    if not body.get("stream"):
        choices = [{"index": i, "text": "Hi", "finish_reason": "stop"} for i in indexes]
        counts = {"prompt_tokens": 5, "completion_tokens": 7 * len(indexes)}
        return web.json_response({"choices": choices, "usage": counts})
    pieces = [text("One", i) + text(" and six more", i, "stop") for i in indexes]
    return await stream(request, *pieces, usage(7 * len(indexes)), DONE)


class Recorder:
    def __init__(self):
        self.answer = answer
        self.bodies, self.paths, self.keys = [], [], []
        self.open = self.most_open = 0

    async def _models(self, _):
        return web.json_response({"data": [{"id": "mock"}]})

    async def _post(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.paths.append(request.path)
        self.keys.append(request.headers.get("Authorization"))
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            return await self.answer(request, body)
        finally:
            self.open -= 1

    def hold_until(self, count):
        """Answer no one until this many requests are open together."""
        full = asyncio.Event()

        async def held(request, body):
            if self.open >= count:
                full.set()
            await full.wait()
            return await answer(request, body)

        self.answer = held

    def hang_after(self, count):
        async def hanging(request, body):
            if len(self.bodies) > count:
                await asyncio.Event().wait()
            return await answer(request, body)

        self.answer = hanging

    def __enter__(self):
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/{route:.*}", self._post)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(
            web.TCPSite(self._runner, "127.0.0.1", 0, backlog=512).start()
        )
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def bench(folder, *arguments, code=0, env=None):
    """Run the command. Returns the process, and the runs in its report."""
    result = endturn("bench", *arguments, "--report-dir", folder, env=env)
    assert result.returncode == code, result.stdout + result.stderr
    return result, read_runs(folder)


def read_runs(folder):
    report = json.loads((folder / "report.json").read_bytes())
    assert report["version"] == 1
    return report["runs"]


def write_config(path, url, **keys):
    endpoint = {"endpoints": [url], **keys.pop("endpoint_config", {})}
    config = {"datasets": [{"prompt_tokens": 4, "samples": 2}], "endpoint_config": endpoint, **keys}
    path.write_text(yaml.safe_dump(config))
    return path


def write_rows(path, *rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)
