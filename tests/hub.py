"""A mock of the Hugging Face Hub, with a second server for its download links."""

import hashlib
import json
import re
from urllib.parse import parse_qs, unquote, urlsplit

from tests.servers import Server, requested_range

# The paths that list a folder and fetch a file. Their groups are the repository's kind (None for a
# model), its name, the revision, and the path in the repository.
_TREE = re.compile(r"/api/(?:model|(dataset))s/([^/]+/[^/]+)/tree/([^/]+)/?(.*)")
_RESOLVE = re.compile(r"/(?:(dataset)s/)?([^/]+/[^/]+)/resolve/([^/]+)/(.*)")
_PAGE_ENTRIES = 50


class Hub:
    """A Hub with one repository, `me/data`.

    A file that ends in `.parquet` is stored as large files are, so a request for it is redirected
    to a signed download link. Other files are stored in Git, and the Hub sends them itself.

    Attributes:
        api: The server of the Hub itself.
        links: The server of the download links.
        options: The `storage_options` that reach it.
        revisions: The folder that each revision holds.
        kind: "dataset" or "model".
        token: The token that the repository needs, if it is private.
        refusals: The headers of the 429s with which the next requests are answered.
        links_take_one_range: Whether a link is signed only for the range that was first asked for.
        has_own_ids: Whether replies carry other ids than the listing, as a mirror's may.
        blobs: The content behind each link, by its SHA-256.
        tokens_at_links: The `Authorization` headers that the links' server has seen.
    """

    def __init__(self, folder):
        self.revisions = {"main": folder}
        self.kind = "dataset"
        self.token = None
        self.is_gated = False
        self.refusals = []
        self.links_take_one_range = False
        self.has_own_ids = False
        self.blobs = {}
        self.tokens_at_links = set()
        self.api = Server(self._answer_api)
        self.links = Server(self._answer_link)
        self.options = {"endpoint": self.api.url, "token": False}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.api.__exit__()
        self.links.__exit__()

    def reset(self):
        self.api.reset()
        self.links.reset()

    def _answer_api(self, request):
        if self.refusals:
            return 429, self.refusals.pop(), b""
        url = urlsplit(request.path)
        match = _TREE.fullmatch(url.path) or _RESOLVE.fullmatch(url.path)
        kind, name, revision, inner_path = (unquote(part or "") for part in match.groups())
        is_allowed = not self.token or request.headers["Authorization"] == f"Bearer {self.token}"
        if (kind or "model", name) != (self.kind, "me/data") or not is_allowed:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if revision not in self.revisions:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        root = self.revisions[revision]
        path = root / inner_path
        if match.re is _TREE and path.is_dir():
            return self._list_folder(root, path, url)
        if match.re is _RESOLVE and self.is_gated:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if match.re is _RESOLVE and path.is_file():
            return self._send_or_redirect(path, request)
        return 404, {"X-Error-Code": "EntryNotFound"}, b""

    def _list_folder(self, root, folder, url):
        """Answer with one page of a listing, which links to the next if there is one."""
        paths = sorted(folder.iterdir())
        (cursor,) = parse_qs(url.query).get("cursor", ["0"])
        start = int(cursor)
        stop = start + _PAGE_ENTRIES
        headers = {}
        if stop < len(paths):
            headers["Link"] = f'<{self.api.url}{url.path}?cursor={stop}>; rel="next"'
        entries = [_listing_entry(root, path) for path in paths[start:stop]]
        return 200, headers, json.dumps(entries).encode()

    def _send_or_redirect(self, path, request):
        data = path.read_bytes()
        blob_id, sha256 = _content_ids(data)
        if path.suffix != ".parquet":
            etag = "mirrored" if self.has_own_ids else blob_id
            return _answer_range(data, request, etag)
        self.blobs[sha256] = data
        signature = request.headers["Range"] if self.links_take_one_range else "secret"
        location = f"{self.links.url}/{sha256}?signature={signature}"
        linked_id = "mirrored" if self.has_own_ids else sha256
        return 302, {"Location": location, "X-Linked-Etag": f'"{linked_id}"'}, b""

    def _answer_link(self, request):
        self.tokens_at_links.add(request.headers["Authorization"])
        sha256, _, signature = request.path[1:].partition("?signature=")
        if signature not in ("secret", request.headers["Range"]):
            return 403, {}, b""
        if sha256 not in self.blobs:
            return 404, {}, b""
        etag = sha256[::-1]  # this server's tag is not the id that the Hub lists
        return _answer_range(self.blobs[sha256], request, etag)


def _content_ids(data):
    """Return a file's id in Git, and its id as a large file."""
    return hashlib.sha1(data).hexdigest(), hashlib.sha256(data).hexdigest()


def _listing_entry(root, path):
    name = str(path.relative_to(root))
    if path.is_dir():
        return {"type": "directory", "path": name, "oid": "0" * 40}
    blob_id, sha256 = _content_ids(path.read_bytes())
    size = path.stat().st_size
    entry = {"type": "file", "path": name, "oid": blob_id, "size": size}
    if path.suffix == ".parquet":
        entry["lfs"] = {"oid": sha256, "size": size, "pointerSize": 130}
    return entry


def _answer_range(data, request, etag):
    first, last = requested_range(request)
    if first >= len(data):
        return 416, {}, b""
    body = data[first : last + 1]
    span = f"bytes {first}-{first + len(body) - 1}/{len(data)}"
    return 206, {"ETag": f'"{etag}"', "Content-Range": span}, body
