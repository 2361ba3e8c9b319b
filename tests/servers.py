"""Loopback servers that can be slow, fail, and cut connections."""

import contextlib
import hashlib
import http.client
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit


class Server(ThreadingHTTPServer):
    """`fault(method, path)` gives None, a status to answer with, "cut" or "stall"."""

    request_queue_size = 128

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.answer = f"http://127.0.0.1:{self.server_port}", answer
        self.lock = threading.Lock()
        self.has_stalled, self.is_closing = threading.Event(), threading.Event()
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def reset(self):
        self.fault = lambda method, path: None
        self.awaited = 0  # replies are held back until so many requests have been open at once
        self.requests, self.sent, self.busy, self.busiest = [], 0, 0, 0

    def __exit__(self, *exception):
        self.is_closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        with server.lock:
            server.requests.append((self.command, self.path))
            fault = server.fault(self.command, self.path)
            server.busy += 1
            server.busiest = max(server.busiest, server.busy)
        if fault == "stall":
            server.has_stalled.set()
            server.is_closing.wait()
            self.close_connection = True
            return
        # A request that has to come alone, such as a listing, is let through in the end.
        for _ in range(30):
            if server.busiest >= server.awaited:
                break
            time.sleep(0.01)
        status, headers, body = (fault, {}, b"") if isinstance(fault, int) else server.answer(self)
        with server.lock:
            server.busy -= 1
            server.sent += len(body) * (self.command == "GET")
        self.close_connection = fault == "cut"
        if fault == "cut" and self.command == "HEAD":
            return
        self.send_response(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_HEAD = do_GET

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass


def files_in(root, ranges=True):
    def answer(request):
        path = root / unquote(urlsplit(request.path).path).lstrip("/")
        if path.is_dir():
            names = [quote(each.name) + "/" * each.is_dir() for each in path.iterdir()]
            links = "".join(f'<a href="{name}">x</a>' for name in ["../", "./", "?C=N;O=D", *names])
            return 200, {"content-type": "text/html"}, links.encode()
        if not path.exists():
            return 404, {}, b""
        data = path.read_bytes()
        headers = {"etag": hashlib.sha1(data).hexdigest()}
        if not (ranges and "Range" in request.headers):
            return 200, headers, data
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        return (206, headers, data[first : last + 1]) if first < len(data) else (416, {}, b"")

    return answer


def proxy_to(port):
    def answer(request):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(request.command, request.path, headers=dict(request.headers))
            reply = connection.getresponse()
            headers = {name.lower(): value for name, value in reply.getheaders()}
            for name in ("connection", "date", "server", "transfer-encoding"):
                headers.pop(name, None)
            return reply.status, headers, reply.read()

    return answer
