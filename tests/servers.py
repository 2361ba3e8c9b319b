"""HTTP servers on loopback that can hold replies back, fail, and cut connections."""

import contextlib
import hashlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

# This is less than the clients' own time-out, after which a retry would pass for a second request.
_GATE_TIMEOUT_SECONDS = 50


class Gate:
    """A gate holds requests back until `count` of them are waiting at once, and then stays open.

    If they never come, it opens after a time-out, and `has_filled` stays False.

    Args:
        applies_to: A function of a request's method and path that tells whether to hold it.
    """

    def __init__(self, count, applies_to):
        self.applies_to = applies_to
        self.has_filled = False
        self._missing = count
        self._lock = threading.Lock()
        self._is_open = threading.Event()

    def wait(self):
        with self._lock:
            self._missing -= 1
            if self._missing == 0 and not self._is_open.is_set():
                self.has_filled = True
                self._is_open.set()
        self._is_open.wait(_GATE_TIMEOUT_SECONDS)
        self._is_open.set()


class Server(ThreadingHTTPServer):
    """A server that replies with the status, headers and body that `answer(request)` returns.

    Attributes:
        fault: A function of a request's method and path. It returns None for a normal reply, a
            status to reply with, "cut" to break the connection off, or "stall" never to reply.
        gate: A `Gate` that requests must pass, or None.
        requests: The method and path of each request so far.
        sent: The bytes in the bodies of the replies so far.
        peak_open_requests: The largest number of requests that have been open at once.
        has_stalled: An event that is set by the first request that stalls.
    """

    request_queue_size = 128

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer = answer
        self.lock = threading.Lock()
        self.has_stalled = threading.Event()
        self.is_closing = threading.Event()
        self.reset()
        options = {"poll_interval": 0.01}  # `shutdown` waits for this long
        threading.Thread(target=self.serve_forever, kwargs=options, daemon=True).start()

    def reset(self):
        """Remove the fault and the gate, and start counting again."""
        self.fault = lambda method, path: None
        self.gate = None
        self.requests = []
        self.sent = 0
        self.open_requests = 0
        self.peak_open_requests = 0

    def __exit__(self, *exception):
        self.is_closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    """The handler counts each request, and applies the fault and the gate of its `Server`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        with server.lock:
            server.requests.append((self.command, self.path))
            fault = server.fault(self.command, self.path)
            gate = server.gate
            server.open_requests += 1
            server.peak_open_requests = max(server.peak_open_requests, server.open_requests)
        if fault == "stall":
            server.has_stalled.set()
            server.is_closing.wait()
            self.close_connection = True
            return
        if gate and gate.applies_to(self.command, self.path):
            gate.wait()

        if isinstance(fault, int):
            status, headers, body = fault, {}, b""
        else:
            status, headers, body = server.answer(self)
        with server.lock:
            server.open_requests -= 1
            if self.command == "GET":
                server.sent += len(body)
        self._reply(status, headers, body, is_cut=fault == "cut")

    do_HEAD = do_GET

    def _reply(self, status, headers, body, is_cut):
        """Send a reply. One that is cut has half of its body, or for HEAD not even its headers."""
        self.close_connection = is_cut
        if is_cut and self.command == "HEAD":
            return
        self.send_response(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if is_cut else body)

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass


def requested_range(request):
    """Return the first and the last byte that a request's `Range` header asks for."""
    first, last = request.headers["Range"].removeprefix("bytes=").split("-")
    return int(first), int(last)


def files_in(root, ranges=True):
    """Return an `answer` that serves a folder. Without `ranges`, it sends only whole files."""

    def answer(request):
        path = root / unquote(urlsplit(request.path).path).lstrip("/")
        if path.is_dir():
            return 200, {"content-type": "text/html"}, _index_page(path)
        if not path.exists():
            return 404, {}, b""
        data = path.read_bytes()
        headers = {"etag": hashlib.sha1(data).hexdigest()}
        if not (ranges and "Range" in request.headers):
            return 200, headers, data
        first, last = requested_range(request)
        if first >= len(data):
            return 416, {}, b""
        return 206, headers, data[first : last + 1]

    return answer


def _index_page(folder):
    """Return a page that links to a folder's children and, as real ones do, to other things."""
    targets = ["../", "./", "?C=N;O=D"]
    for child in folder.iterdir():
        name = quote(child.name)
        targets.append(f"{name}/" if child.is_dir() else name)
    return "".join(f'<a href="{target}">x</a>' for target in targets).encode()


def proxy_to(port):
    """Return an `answer` that passes each request on to another server on loopback."""

    def answer(request):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(request.command, request.path, headers=dict(request.headers))
            reply = connection.getresponse()
            headers = {name.lower(): value for name, value in reply.getheaders()}
            for name in ("connection", "date", "server", "transfer-encoding"):
                headers.pop(name, None)
            return reply.status, headers, reply.read()

    return answer
