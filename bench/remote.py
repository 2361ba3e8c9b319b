"""A shuffled epoch over HTTP with some latency, beside the same epoch from the local disk.

    python -m bench.remote [--latency-ms 50] [--times 4] [--rounds 3]

The server is another process on this machine, so it shares the cores with the loader. Each
workload's files are listed several times, so that an epoch has several windows.
"""

from __future__ import annotations

import multiprocessing
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from bench.measure import RUNS_PER_ROUND, make_parser, print_table, warm_seconds
from bench.workloads import ALL_WORKLOADS, Workload
from gpuloader import Dataset, Loader
from gpuloader._kernels import load_all_kernels


class SlowServer(ThreadingHTTPServer):
    """A file server on loopback that counts requests, and waits before it answers each."""

    request_queue_size = 128

    def __init__(self, root: Path, latency_seconds: float) -> None:
        super().__init__(("127.0.0.1", 0), RangeHandler)
        self.root = root
        self.latency_seconds = latency_seconds
        self.requests = multiprocessing.Value("q")  # an int64 shared with the server's process

    def url_of(self, file: Path) -> str:
        return f"http://127.0.0.1:{self.server_port}/{file.relative_to(self.root)}"


class RangeHandler(BaseHTTPRequestHandler):
    """A handler that answers GET and HEAD for a whole file, or for one range of its bytes."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: SlowServer

    def do_GET(self) -> None:
        with self.server.requests.get_lock():
            self.server.requests.value += 1
        time.sleep(self.server.latency_seconds)
        path = self.server.root / self.path.lstrip("/")
        size = path.stat().st_size
        byte_range = self.headers.get("Range", f"bytes=0-{size - 1}")
        first, last = map(int, byte_range.removeprefix("bytes=").split("-"))
        length = min(last + 1, size) - first
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(length))
        self.send_header("Content-Range", f"bytes {first}-{first + length - 1}/{size}")
        self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        self.end_headers()
        if self.command == "GET":
            with path.open("rb") as file:
                self.connection.sendfile(file, first, length)

    do_HEAD = do_GET

    def log_message(self, *arguments: object) -> None:
        pass


def compare(
    workload: Workload, files: list[Path], server: SlowServer, rounds: int
) -> dict[str, str]:
    """Return a workload's column: the local time, the slowdown over HTTP, and the requests."""
    local = Dataset(files)
    remote = Dataset([server.url_of(file) for file in files])

    def make_loader(dataset: Dataset) -> Loader:
        return Loader(dataset, workload.batch_size, shuffle=True, device="cpu")

    server.requests.value = 0
    contenders = {"local": lambda: make_loader(local), "remote": lambda: make_loader(remote)}
    seconds = warm_seconds(contenders, rounds)
    requests_per_epoch = server.requests.value / (RUNS_PER_ROUND * rounds)
    row_groups = len(remote._reader.partition_rows)
    return {
        "local, s": f"{seconds['local']:.2f}",
        "remote ÷ local": f"{seconds['remote'] / seconds['local']:.2f}",
        "requests for a row group": f"{requests_per_epoch / row_groups:.1f}",
    }


def main() -> None:
    parser = make_parser(__doc__, ALL_WORKLOADS)
    parser.add_argument("--latency-ms", type=float, default=50)
    parser.add_argument("--times", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.set_defaults(only=["clicks", "sessions", "wide", "hub", "shards", "big-groups"])
    options = parser.parse_args()

    server = SlowServer(options.data, options.latency_ms / 1000)
    multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True).start()
    load_all_kernels()
    columns = {}
    for name in options.only:
        workload = ALL_WORKLOADS[name]
        files = workload.files(options.data) * options.times
        columns[f"`{name}`"] = compare(workload, files, server, options.rounds)
    print_table(f"An epoch with {options.latency_ms:g} ms of latency", columns)


if __name__ == "__main__":
    main()
