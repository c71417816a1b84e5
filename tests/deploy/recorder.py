"""A stand-in for a replica, which shows what a router sent it and fails when it is told to."""

import secrets
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread


class Recorder(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        """The path, headers and body of each POST."""
        self.status = 200
        """With None, it closes the connection after it has read the request."""
        self.reply_headers = {}
        self.may_answer = Event()
        self.may_answer.set()
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.may_answer.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, self.headers, body))
        self.server.may_answer.wait()
        self.do_GET()

    def do_GET(self):
        if self.server.status is None:
            return
        self.send_response(self.server.status)
        headers = {
            "X-Replica": self.server.url,
            "X-Endturn-Response-Id": f"resp_{secrets.token_hex(16)}",
            "Content-Length": "2",
        }
        for name, value in (headers | self.server.reply_headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass
