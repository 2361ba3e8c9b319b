"""A client for one repository on the Hugging Face Hub.

The Hub limits how many requests it takes. So a large file's bytes come straight from the download
link that the Hub gave with its first range. `HfFileSystem` would ask the Hub for every range, read
5 MiB past it, and not tell when a file has changed.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import unquote

from gpuloader._base.errors import needs_extra
from gpuloader._base.waiting import result_of, start_request
from gpuloader._sources.storage.network import TIMEOUT_SECONDS, Fetched, size_in_reply

_REPOSITORY = re.compile(
    r"""hf://(?P<root>
        (?:(?P<kind>dataset|model|space)s/)?+
        (?P<name>(?!buckets/)[\w.-]+/[\w.-]+)
        (?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?
    )(?:/|$)""",
    re.VERBOSE,
)
_LINK_SECONDS = 600  # links are signed, and expire
_MAX_LINKS = 10_000
_MAX_WAIT_SECONDS = 600


class Repository(NamedTuple):
    """A repository at one revision. `root` is the start of its paths, as in `datasets/me/data`."""

    root: str
    kind: str
    name: str
    revision: str | None


def repository_of(url: str) -> Repository:
    """Return the repository that an `hf://` URL lies in."""
    match = _REPOSITORY.match(url)
    if not match:
        raise ValueError(
            f"{url} does not name a repository; write hf://datasets/OWNER/NAME[@REVISION]/path"
        )
    revision = unquote(match["revision"]) if match["revision"] else None
    return Repository(match["root"], match["kind"] or "model", match["name"], revision)


class _DownloadLink(NamedTuple):
    """Where the Hub redirected us for a file. `etag` is the file's tag on the server there."""

    url: str
    etag: str
    content_id: str | None
    expiry: float


class HubClient:
    """Makes single requests to a repository. `HubStore` retries them, and caches the listings.

    Its methods take an `api` from `connect_to_hub`, since each process needs its own.

    Attributes:
        why_not_found: What to tell the user when a path is not found.
    """

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self.why_not_found = "no such file or folder"
        self._links: dict[str, _DownloadLink] = {}
        self._reuses_links = True

    def list_folder(self, api: Any, folder: str) -> dict[str, dict[str, Any] | None]:
        """Return the version of each file in a folder, and None for each subfolder, by path."""
        from huggingface_hub.hf_api import RepoFile

        repository = self.repository
        items = api.list_repo_tree(
            repository.name,
            self._path_in_repository(folder),
            revision=repository.revision,
            repo_type=repository.kind,
        )
        versions: dict[str, dict[str, Any] | None] = {}
        for item in items:
            path = f"{repository.root}/{item.path}"
            if isinstance(item, RepoFile):
                content_id = item.lfs.sha256 if item.lfs else item.blob_id
                versions[path] = {"size": item.size, "content_id": content_id}
            else:
                versions[path] = None
        return versions

    def fetch(self, api: Any, path: str, start: int, stop: int) -> Fetched:
        """Fetch a range of a file's bytes, from its download link if one is known."""
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        return self._fetch_by_link(path, headers) or self._fetch_from_hub(api, path, headers)

    def _fetch_by_link(self, path: str, headers: dict[str, str]) -> Fetched | None:
        """Fetch from the file's link, which needs no token. Return None if it has no live one."""
        link = self._links.get(path)
        if not (self._reuses_links and link and monotonic() < link.expiry):
            return None
        reply = _get(link.url, headers)
        if reply.status_code in (400, 401, 403):  # it was signed for one range, or a short time
            self._reuses_links = False
        is_partial_content = reply.status_code == 206
        if not is_partial_content or reply.headers.get("ETag") != link.etag:
            return None
        return Fetched(reply.content, size_in_reply(reply.headers), link.content_id)

    def _fetch_from_hub(self, api: Any, path: str, headers: dict[str, str]) -> Fetched:
        """Fetch through the Hub, and remember any link to which it redirects."""
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        url = hf_hub_url(
            self.repository.name,
            self._path_in_repository(path),
            repo_type=self.repository.kind,
            revision=self.repository.revision,
            endpoint=api.endpoint,
        )
        reply = _get(url, build_hf_headers(token=api.token, library_name="gpuloader") | headers)
        hf_raise_for_status(reply)

        content_id = _content_id_in(reply)
        etag = reply.headers.get("ETag")
        final_url = str(reply.url)
        if etag and not final_url.startswith(f"{api.endpoint}/"):
            if len(self._links) >= _MAX_LINKS:
                self._links.clear()
            expiry = monotonic() + _LINK_SECONDS
            self._links[path] = _DownloadLink(final_url, etag, content_id, expiry)
        return Fetched(reply.content, size_in_reply(reply.headers), content_id)

    def _path_in_repository(self, path: str) -> str:
        return path.removeprefix(self.repository.root).lstrip("/")

    def translate_error(self, error: Exception) -> Exception:
        """Return the built-in error that one of the Hub's stands for, or else `error` itself."""
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return PermissionError(
                "the repository is gated: accept its terms on the Hub, and pass a token"
            )
        if isinstance(error, errors.OfflineModeIsEnabled):
            return PermissionError("HF_HUB_OFFLINE is set")
        if isinstance(error, errors.RepositoryNotFoundError):
            self.why_not_found = (
                f"there is no {self.repository.kind} repository {self.repository.name!r}, or it "
                "is private; check the name, and log in or pass storage_options={'token': ...}"
            )
            return FileNotFoundError()
        if isinstance(error, errors.RevisionNotFoundError):
            self.why_not_found = f"the repository has no revision {self.repository.revision!r}"
            return FileNotFoundError()
        return error


def connect_to_hub(options: Mapping[str, Any]) -> Any:
    """Return an `HfApi` for the `endpoint` and `token` among the storage options."""
    with needs_extra("hub", "huggingface_hub"):
        from huggingface_hub import HfApi

    endpoint = options.get("endpoint")
    if endpoint:
        endpoint = endpoint.rstrip("/")
    return HfApi(endpoint, options.get("token"), library_name="gpuloader")


def rate_limit_seconds(error: BaseException) -> float:
    """Return how long the Hub asks us to wait after `error`, and warn if it does ask."""
    reply = getattr(error, "response", None)
    if reply is None or reply.status_code != 429:  # Too Many Requests
        return 0
    # As in `"resolvers";r=0;t=55`: no requests remain for the next 55 seconds.
    match = re.search(r"\br=0\s*;\s*t=(?P<seconds>\d+)", reply.headers.get("RateLimit", ""))
    if not match:
        match = re.fullmatch(r"(?P<seconds>\d+)", reply.headers.get("Retry-After", ""))
    if not match:
        return 0
    warnings.warn(
        "the Hub's rate limit was reached, so reading waits until it is lifted; pass a token "
        "for a higher limit, or call cache(path) to fetch the data only once",
        stacklevel=1,
    )
    return min(int(match["seconds"]), _MAX_WAIT_SECONDS)


def _content_id_in(reply: Any) -> str | None:
    """Return a file's id. A large one's comes with the redirect, and a small one's is its ETag."""
    linked_etags = (redirect.headers.get("X-Linked-Etag") for redirect in reply.history)
    etag = next(filter(None, linked_etags), reply.headers.get("ETag"))
    return etag.removeprefix("W/").strip('"') if etag else None


def _get(url: str, headers: dict[str, str]) -> Any:
    """Send a GET request. The client follows redirects, and sends no token to another host."""
    from huggingface_hub import get_session

    def request() -> Any:
        return get_session().get(url, headers=headers, timeout=TIMEOUT_SECONDS)

    return result_of(start_request(request))
