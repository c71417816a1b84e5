"""An upstream that fails when it is told to, and that also stands in for an object store."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.batches.lines import CHAT, as_file


def questions(*texts):
    """The upstream answers each with its own text, which is its `custom_id` too."""
    bodies = {text: {"messages": [{"role": "user", "content": text}]} for text in texts}
    return as_file({"custom_id": text, "url": CHAT, "body": body} for text, body in bodies.items())


class Upstream(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.flags = "--engine=remote", f"--base-url={self.url}/v1", "--upstream-key-env=none"
        self.status_for = lambda text: 200
        self.retry_after = 3600
        """So long that the upstream engine makes no retries of its own."""
        self.asked = []
        self.put_status = 200
        self.stored = None


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        text = json.loads(self._body())["messages"][0]["content"]
        self.server.asked.append(text)
        event = {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": "stop"}]}
        event["usage"] = {"prompt_tokens": 1, "completion_tokens": 1}
        self._reply(self.server.status_for(text), f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n")

    def do_PUT(self):
        self.server.stored = self._body()
        self._reply(self.server.put_status, "")

    def _body(self):
        return self.rfile.read(int(self.headers["content-length"]))

    def _reply(self, status, text):
        self.send_response(status)
        self.send_header("content-type", "text/event-stream")
        self.send_header("retry-after", str(self.server.retry_after))
        self.end_headers()
        self.wfile.write(text.encode() if status == 200 else b"")

    def log_message(self, *_):
        pass


@contextmanager
def running_upstream():
    with Upstream() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
