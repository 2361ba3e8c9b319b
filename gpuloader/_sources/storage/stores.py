"""Stores, which list and read files: the local disk, fsspec's file systems and the Hub."""

from __future__ import annotations

import os
import random
import re
import threading
import warnings
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from stat import S_ISDIR
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from gpuloader._base.errors import DataError, UnreadableError, one_line
from gpuloader._base.waiting import hold_lock, pause, result_of, start_request
from gpuloader._base.workers import FETCH_THREADS
from gpuloader._sources.storage import hub, network
from gpuloader._sources.storage.network import Fetched

ATTEMPTS = 7
FIRST_PAUSE_SECONDS = 0.1  # doubled after each attempt
_READ_BUFFER_BYTES = 1 << 20  # with less, aiohttp pauses the socket after almost every read
# The extra of this package that installs each protocol's file system. These are all asynchronous.
_EXTRA_BY_PROTOCOL = {
    **dict.fromkeys(["s3", "s3a"], "s3"),
    **dict.fromkeys(["gs", "gcs"], "gcs"),
    **dict.fromkeys(["abfs", "abfss", "az"], "azure"),
    **dict.fromkeys(["http", "https"], "http"),
}

Result = TypeVar("Result")


class RefusedError(UnreadableError):
    """A store has refused a request, and would do so again."""


class Entry(NamedTuple):
    """A file or folder. `version` has the size, and whatever else changes with the content."""

    path: str
    is_folder: bool
    version: dict[str, Any] | None = None  # a listing may not tell it


class Store:
    """The local disk, and the base class of stores. A missing path raises `FileNotFoundError`."""

    is_remote = False
    is_http = False
    is_rate_limited = False
    threads = 4  # hides a network file system's latency, with few descriptors
    max_gap_bytes = 1 << 12  # unwanted bytes that are cheaper to fetch than another request

    def describe(self, path: str) -> str:
        """Return a path as messages show it: with its protocol, and without secrets."""
        return path

    def names_in(self, path: str) -> list[str]:
        """Split a path into the names of its folders and its file."""
        return path.split(os.sep)

    def not_found_error(self, path: str) -> FileNotFoundError:
        return FileNotFoundError(f"{self.describe(path)}: no such file or folder")

    def stat(self, path: str) -> Entry:
        status = os.stat(path)
        version = {"size": status.st_size, "mtime": status.st_mtime_ns}
        return Entry(path, S_ISDIR(status.st_mode), version)

    def stat_uncached(self, path: str) -> Entry:
        """Return a path's entry as it is now, even in a store that caches its listings."""
        return self.stat(path)

    def find(self, path: str) -> Entry | None:
        """Return a path's entry, or None if it is missing or forbidden.

        It is for files that the user did not ask for, and so may have no right to.
        """
        try:
            return self.stat(path)
        except (FileNotFoundError, NotADirectoryError, PermissionError, RefusedError):
            return None

    def children(self, folder: str) -> list[Entry]:
        """Return the files and folders that are directly in `folder`, in any order."""
        entries = []
        with os.scandir(folder) as listing:
            for child in listing:
                if child.is_symlink() and child.is_dir() and _links_to_ancestor(child.path):
                    raise DataError(
                        f"{child.path} links to a folder that holds it; remove the link"
                    )
                if child.is_dir() or child.is_file() or child.is_symlink():  # no pipes or sockets
                    entries.append(Entry(child.path, child.is_dir()))
        return entries

    def read(self, path: str, start: int, stop: int, size: int) -> Fetched:
        """Return bytes `start` to `stop` of a file that is expected to have `size` bytes."""
        with open(path, "rb") as file:
            file.seek(start)
            return Fetched(file.read(stop - start))


def _links_to_ancestor(link: str) -> bool:
    path = link
    while (parent := os.path.dirname(path)) != path:
        if os.path.samefile(link, parent):
            return True
        path = parent
    return False


class RemoteStore(Store):
    """A file system of fsspec's, whose transient errors are retried.

    Nothing is cached, or a changed file would go unseen.
    """

    is_remote = True
    threads = FETCH_THREADS

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url = url
        self._options = dict(options)
        self._protocol = url.partition("://")[0]
        self._is_chained = "::" in url  # as in `zip://*.csv::s3://bucket/data.zip`
        self.is_http = self._protocol in ("http", "https")
        self._connection_by_pid: dict[int, Any] = {}
        self._connection()  # so that a missing package or a wrong option fails here

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._url, self._options)

    def describe(self, path: str) -> str:
        return network.without_secrets(path) if self.is_http else f"{self._protocol}://{path}"

    def names_in(self, path: str) -> list[str]:
        return list(map(unquote, path.split("/"))) if self.is_http else path.split("/")

    def stat(self, path: str) -> Entry:
        info = self._with_retries(path, lambda: self._call("info", path))
        return self._to_entry(info)._replace(path=path)

    def children(self, folder: str) -> list[Entry]:
        # Not `find` or `glob`, which take a folder that fails to list for an empty one.
        listed_path = folder + "/" if self.is_http else folder
        listing = self._with_retries(folder, lambda: self._call("ls", listed_path, detail=True))
        # A listing may name the folder itself, and a web page links to all sorts of things.
        # A child has exactly one further name, which is neither `.` nor `..`.
        separators = "/?#" if self.is_http else "/"
        child = re.compile(rf"{re.escape(folder.rstrip('/'))}/(?!\.\.?$)[^{separators}]+")
        distinct: dict[tuple[str, bool], Entry] = {}
        for entry in map(self._to_entry, listing):
            path = entry.path.replace("/./", "/") if self.is_http else entry.path
            if child.fullmatch(path):
                distinct[path, entry.is_folder] = entry._replace(path=path)
        return list(distinct.values())

    def read(self, path: str, start: int, stop: int, size: int) -> Fetched:
        length = stop - start

        def attempt() -> Fetched:
            fetched = self._fetch(path, start, stop)
            data = fetched.data
            if fetched.version.get("size", size) != size:
                return fetched  # the file has changed, as the caller will see
            if length < size and len(data) == size:
                warnings.warn(
                    "the server ignores byte ranges, so each read fetches a whole file; "
                    "download the files, or serve them otherwise",
                    stacklevel=1,
                )
                return fetched._replace(data=data[start:stop])
            if len(data) != length:
                raise ConnectionError(f"got {len(data)} bytes for a range of {length}")
            return fetched

        return self._with_retries(path, attempt) if length > 0 else Fetched(b"")

    def _fetch(self, path: str, start: int, stop: int) -> Fetched:
        """Make one request for a range of bytes."""
        if self.is_http and not self._is_chained:
            return self._await(network.fetch_http_range(self._connection(), path, start, stop))
        return Fetched(self._call("cat_file", path, start=start, end=stop))

    def _call(self, method: str, path: str, **options: Any) -> Any:
        """Call the file system, in such a way that Ctrl-C and `close` need not wait for it."""
        file_system = self._connection()
        # Wrappers of other file systems may claim to be asynchronous, and not be.
        is_known = self._protocol in _EXTRA_BY_PROTOCOL and not self._is_chained
        if is_known and file_system.async_impl:
            return self._await(getattr(file_system, f"_{method}")(path, **options))
        return result_of(start_request(partial(getattr(file_system, method), path, **options)))

    def _await(self, request: Coroutine[Any, Any, Result]) -> Result:
        """Run a request on fsspec's loop. Unlike its `sync`, this cancels one that is given up."""
        import asyncio

        return result_of(asyncio.run_coroutine_threadsafe(request, self._connection().loop))

    def _connection(self) -> Any:
        """Return this process's result of `_connect`, since connections do not survive a fork."""
        pid = os.getpid()
        if pid not in self._connection_by_pid:
            self._connection_by_pid.setdefault(pid, self._connect())  # threads may race
        return self._connection_by_pid[pid]

    def _connect(self) -> Any:
        import fsspec
        from fsspec.dircache import DirCache

        try:
            options = {**self._default_options(), **self._options, "skip_instance_cache": True}
            file_system, _ = fsspec.core.url_to_fs(self._url, **options)
        except ImportError as error:
            extra = _EXTRA_BY_PROTOCOL.get(self._protocol)
            advice = f"install the extra gpuloader[{extra}]" if extra else one_line(error)
            raise ImportError(f"cannot read {self._protocol}:// paths; {advice}") from error
        if isinstance(file_system.dircache, DirCache):  # some keep a plain dict, and rely on it
            file_system.dircache.use_listings_cache = False
        return file_system

    def _default_options(self) -> dict[str, Any]:
        if self._protocol in ("s3", "s3a"):
            return {"config_kwargs": {"max_pool_connections": FETCH_THREADS}}
        if not self.is_http:
            return {}
        from aiohttp import ClientTimeout

        seconds = network.TIMEOUT_SECONDS
        timeout = ClientTimeout(sock_connect=seconds, sock_read=seconds)
        return {"client_kwargs": {"timeout": timeout, "read_bufsize": _READ_BUFFER_BYTES}}

    def _to_entry(self, info: Mapping[str, Any]) -> Entry:
        is_web_page = self.is_http and info.get("mimetype") == "text/html"
        is_folder = is_web_page or info["type"] == "directory"
        version = {key: info[key] for key in network.VERSION_KEYS if info.get(key) is not None}
        return Entry(info["name"].rstrip("/"), is_folder, version if "size" in version else None)

    def _with_retries(self, path: str, request: Callable[[], Result]) -> Result:
        """Return `request()`, retrying transient errors with exponential backoff."""
        attempts = 0
        while True:
            try:
                return request()
            except Exception as raised:
                error = self._root_cause(raised)
                status = network.http_status_of(error)
                attempts += 1
                if status == 404 or isinstance(error, FileNotFoundError | NotADirectoryError):
                    raise self.not_found_error(path) from None
                if attempts == ATTEMPTS or not network.is_transient(error, status):
                    error_class = UnreadableError if attempts == ATTEMPTS else RefusedError
                    raise error_class(
                        f"{self.describe(path)} could not be read in {attempts} attempt(s) "
                        f"({network.without_secrets(one_line(error))}); check the connection and "
                        "storage_options"
                    ) from None
                requested_seconds = self._requested_wait(error)
                del error  # it would make a cycle with this frame
            backoff_seconds = FIRST_PAUSE_SECONDS * 2 ** (attempts - 1)
            # Ranks that failed together should not come back together.
            jitter = random.Random().uniform(0.75, 1.25)
            pause(requested_seconds + backoff_seconds * jitter)

    def _root_cause(self, error: Exception) -> BaseException:
        """Return the real error. fsspec reports any failure of a web server as a missing file."""
        if self.is_http and isinstance(error, FileNotFoundError) and error.__cause__:
            return error.__cause__
        return error

    def _requested_wait(self, error: BaseException) -> float:
        """Return the seconds for which the server wants no more requests."""
        return 0


class HubStore(RemoteStore):
    """A repository on the Hugging Face Hub, which limits how many requests it takes.

    So each folder is listed once, and `stat` and `children` tell what it held at that time.
    """

    is_rate_limited = True
    threads = 16  # the client keeps only 20 connections open
    max_gap_bytes = 1 << 16

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        if "revision" in options:
            raise ValueError(
                "storage_options: a revision belongs in the URL, as in "
                "hf://datasets/OWNER/NAME@REVISION/path"
            )
        self._client = hub.HubClient(hub.repository_of(url))
        self._root = self._client.repository.root
        self._listings: dict[str, dict[str, Entry]] = {}  # by folder, and then by path
        self._listing_locks: dict[tuple[int, str], threading.Lock] = {}
        super().__init__(url, options)

    def not_found_error(self, path: str) -> FileNotFoundError:
        return FileNotFoundError(f"{self.describe(path)}: {self._client.why_not_found}")

    def stat(self, path: str) -> Entry:
        if path == self._root:
            self._cached_listing(path)  # which fails if there is no such repository
            return Entry(path, is_folder=True)
        return self._entry_in(self._cached_listing(_parent_of(path)), path)

    def stat_uncached(self, path: str) -> Entry:
        return self._entry_in(self._fetch_listing(_parent_of(path)), path)

    def children(self, folder: str) -> list[Entry]:
        return list(self._cached_listing(folder).values())

    def _entry_in(self, listing: Mapping[str, Entry], path: str) -> Entry:
        if path not in listing:
            raise self.not_found_error(path)
        return listing[path]

    def _cached_listing(self, folder: str) -> dict[str, Entry]:
        siblings = self._listings.get(_parent_of(folder))
        if siblings is not None and folder not in siblings:
            raise self.not_found_error(folder)
        # Each process has its own locks, since one that was held at a fork is never released.
        lock = self._listing_locks.setdefault((os.getpid(), folder), threading.Lock())
        with hold_lock(lock):
            if folder not in self._listings:
                self._listings[folder] = self._fetch_listing(folder)
            return self._listings[folder]

    def _fetch_listing(self, folder: str) -> dict[str, Entry]:
        if not f"{folder}/".startswith(f"{self._root}/"):  # a search for schemas looks this high
            raise self.not_found_error(folder)
        request = partial(self._client.list_folder, self._connection(), folder)
        versions = self._with_retries(folder, lambda: result_of(start_request(request)))
        return {
            path: Entry(path, is_folder=version is None, version=version)
            for path, version in versions.items()
        }

    def _fetch(self, path: str, start: int, stop: int) -> Fetched:
        return self._client.fetch(self._connection(), path, start, stop)

    def _connect(self) -> Any:
        return hub.connect_to_hub(self._options)

    def _root_cause(self, error: Exception) -> BaseException:
        return self._client.translate_error(error)

    def _requested_wait(self, error: BaseException) -> float:
        return hub.rate_limit_seconds(error)


def _parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def public_url(url: str) -> str:
    """Return a URL without its secrets, but with enough to tell it from any other."""
    parts = []
    for part in url.split("::"):  # fsspec chains URLs like this
        if part.startswith(("http://", "https://")):
            public = network.without_secrets(part)
        else:  # here a `?` is mostly a wildcard, so remove only `user:password@` and `?key=...`
            public = re.sub(r"(?<=://)[^/@:]*:[^/]*@|\?[\w.-]+=.*", "", part)
        parts.append(public.rstrip("/"))
    return "::".join(parts)


def open_stores(urls: list[str], options: Mapping[str, Any]) -> list[tuple[Store, str]]:
    """Return each URL's store, and its path there. URLs on one host share a store."""
    local = Store()
    remote: dict[tuple[str | None, ...], Store] = {}  # by repository or host
    stores_and_paths = []
    for url in urls:
        if "://" not in url or url.startswith("file://"):
            path = os.path.abspath(os.path.expanduser(url.removeprefix("file://")))
            stores_and_paths.append((local, path))
        elif url.startswith("hf://"):
            repository = hub.repository_of(url)
            if repository not in remote:
                remote[repository] = HubStore(url, options)
            stores_and_paths.append((remote[repository], url.removeprefix("hf://").rstrip("/")))
        else:
            import fsspec

            first_url, _, chained_urls = url.partition("::")
            protocol_and_host = url.split("/")[:3]
            host = (*protocol_and_host, chained_urls)
            if host not in remote:
                remote[host] = RemoteStore(url, options)
            stores_and_paths.append((remote[host], fsspec.core.strip_protocol(first_url)))
    return stores_and_paths
