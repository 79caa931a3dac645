"""This webhook receiver listens on loopback, and answers as each test tells it to."""

import json
import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "whsec_" + "c2lnbmluZy1rZXkt" * 3
HANG = "hang"


@dataclass
class Post:
    headers: dict
    body: bytes
    at: float

    @property
    def json(self):
        return json.loads(self.body)


class WebhookReceiver(ThreadingHTTPServer):
    """`script[name]` holds the next answers to /name: HANG, or a status, headers and a body."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.posts, self.script, self.closing = defaultdict(list), defaultdict(deque), threading.Event()

    def url(self, name):
        return f"http://127.0.0.1:{self.server_port}/{name}?key=private-part"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        name, body = self.path[1:].partition("?")[0], self.rfile.read(int(self.headers["content-length"]))
        script = self.server.script[name]
        answer = script.popleft() if script else (200, {}, '{"errcode": 0}')
        self.server.posts[name].append(Post(dict(self.headers), body, time.monotonic()))
        if answer == HANG:
            self.server.closing.wait()
            return
        self.send_response(answer[0])
        for header in answer[1].items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(answer[2].encode())

    def log_message(self, *_):
        pass
