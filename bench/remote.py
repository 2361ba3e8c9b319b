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

from bench.measure import parser_for, print_table, race
from bench.workloads import USER_WORKLOADS, WORKLOADS, Workload
from gpuloader import Dataset, Loader
from gpuloader._kernels import load_all_kernels

ALL_WORKLOADS = WORKLOADS | USER_WORKLOADS


class SlowServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, root: Path, latency: float) -> None:
        super().__init__(("127.0.0.1", 0), RangeHandler)
        self.root, self.latency = root, latency
        self.requests = multiprocessing.Value("q")

    def url_of(self, file: Path) -> str:
        return f"http://127.0.0.1:{self.server_port}/{file.relative_to(self.root)}"


class RangeHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: SlowServer

    def do_GET(self) -> None:
        with self.server.requests.get_lock():
            self.server.requests.value += 1
        time.sleep(self.server.latency)
        path = self.server.root / self.path.lstrip("/")
        size = path.stat().st_size
        wanted = self.headers.get("Range", f"bytes=0-{size - 1}")
        first, last = map(int, wanted.removeprefix("bytes=").split("-"))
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
    local, remote = Dataset(files), Dataset(list(map(server.url_of, files)))

    def epoch(dataset: Dataset) -> Loader:
        return Loader(dataset, workload.batch_size, shuffle=True, device="cpu")

    server.requests.value = 0
    seconds = race({"local": lambda: epoch(local), "remote": lambda: epoch(remote)}, rounds)
    requests = server.requests.value / (3 * rounds)
    row_groups = len(remote._reader.partition_rows)
    return {
        "local, s": f"{seconds['local'].warm:.2f}",
        "remote ÷ local": f"{seconds['remote'].warm / seconds['local'].warm:.2f}",
        "requests for a row group": f"{requests / row_groups:.1f}",
    }


def main() -> None:
    parser = parser_for(__doc__, ALL_WORKLOADS)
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
