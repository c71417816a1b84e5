"""Proxies that add a chosen flaw to a correct server."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


@contextmanager
def serving(answer):
    """Serves `answer(httpx.Request) -> httpx.Response` on loopback, and yields the URL."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            content = self.rfile.read(int(self.headers.get("content-length", 0)))
            headers = dict(self.headers)
            reply = answer(httpx.Request(self.command, self.path, headers=headers, content=content))
            self.send_response(reply.status_code)
            for name, value in reply.headers.items():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            with suppress(ConnectionError):  # The checker hangs up on purpose.
                for piece in reply.stream:
                    self.wfile.write(piece)

        do_GET = do_POST = respond

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def chat_api(chat, models=("mock",), prefix="/v1"):
    """Build an API whose chat route is `chat(body) -> httpx.Response`."""

    def answer(request):
        if request.url.path == f"{prefix}/models":
            return httpx.Response(200, json={"data": [{"id": name} for name in models]})
        if request.url.path == f"{prefix}/chat/completions":
            return chat(json.loads(request.content))
        return httpx.Response(404, json={"detail": "Not Found"})

    return answer


class Upstream:
    """Forwards to a real server. Replies that cannot vary are cached, which makes checks fast."""

    def __init__(self, url, model):
        self.url = url
        self.model = model
        self._kept = {}

    def __call__(self, body):
        key = json.dumps(body, sort_keys=True)
        reply = self._kept.get(key)
        if reply is None:
            reply = httpx.post(f"{self.url}/v1/chat/completions", json=body, timeout=120)
        if body.get("temperature") == 0 or "seed" in body:
            self._kept[key] = reply
        passed_on = {"content-type", "x-endturn-ignored"}
        headers = {name: value for name, value in reply.headers.items() if name in passed_on}
        return httpx.Response(reply.status_code, headers=headers, content=reply.content)


def without(body, *names):
    return {name: value for name, value in body.items() if name not in names}


def error(status, message, **headers):
    return httpx.Response(status, json={"error": {"message": message}}, headers=headers)


def completion(text, finish="stop", headers=None):
    choice = {"index": 0, "message": {"content": text}, "finish_reason": finish}
    return httpx.Response(200, json={"choices": [choice]}, headers=headers)
