"""What the remote stores share about requests: their replies, their failures and their secrets."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

TIMEOUT_SECONDS = 60  # for which a connection may be silent
# What file systems and web servers call the things that change with a file's content.
VERSION_KEYS = ("size", "ETag", "etag", "generation", "Last-Modified", "mtime", "last_modified")
_TRANSIENT_CLIENT_STATUSES = (408, 429)  # Request Timeout, and Too Many Requests
_PERMANENT_ERRORS = (PermissionError, ValueError, TypeError, NotImplementedError, MemoryError)


class Fetched(NamedTuple):
    """A range of a file's bytes, and as much of the file's version as came with them.

    A `content_id` that equals the file's shows that it is unchanged. Any other shows nothing,
    since a mirror may have ids of its own.
    """

    data: bytes
    version: Mapping[str, Any] = {}
    content_id: str | None = None


async def fetch_http_range(file_system: Any, url: str, start: int, stop: int) -> Fetched:
    """Fetch a range of bytes through the session of fsspec's HTTP file system.

    Its own `cat_file` drops the headers that tell whether the file has changed.
    """
    options = dict(file_system.kwargs)
    options["headers"] = {**options.get("headers", {}), "Range": f"bytes={start}-{stop - 1}"}
    session = await file_system.set_session()
    async with session.get(file_system.encode_url(url), **options) as response:
        data = await response.read()
        headers = response.headers
        response.raise_for_status()
    version = {key: headers[key] for key in VERSION_KEYS if key in headers}
    return Fetched(data, version | size_in_reply(headers))


def size_in_reply(headers: Mapping[str, str]) -> dict[str, Any]:
    """Return a version that has the whole file's size, if the reply to a range request tells it."""
    match = re.fullmatch(r"bytes \d+-\d+/(?P<size>\d+)", headers.get("Content-Range", ""))
    return {"size": int(match["size"])} if match else {}


def http_status_of(error: BaseException) -> Any:
    """Return an error's HTTP status, which each client library keeps in a place of its own."""
    if type(error) is OSError and str(error).startswith("Forbidden: "):
        return 403  # gcsfs keeps it only in words
    return (
        getattr(error, "status", None)
        or getattr(error, "code", None)
        or getattr(getattr(error, "response", None), "status_code", None)
    )


def is_transient(error: BaseException, status: Any) -> bool:
    """Tell whether another attempt might succeed after this error and HTTP status."""
    if isinstance(status, int) and 400 <= status < 500:
        return status in _TRANSIENT_CLIENT_STATUSES
    return not isinstance(error, _PERMANENT_ERRORS) and "Credential" not in type(error).__name__


def without_secrets(text: str) -> str:
    """Remove the login and the query from any URL in `text`. A query may hold a signature."""
    return re.sub(r"(?<=://)[^/@\s]*@|\?[^\s'\"]*", "", text)
