"""Translates the options for S3, which fsspec, deltalake and pyiceberg each call by other names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

Library: TypeAlias = Literal["deltalake", "pyiceberg"]

# Each library's names for an option, by fsspec's name for it. We pass the library the first of its
# names, and a user may have passed it any.
_OPTION_NAMES: dict[Library, dict[str, tuple[str, ...]]] = {
    "deltalake": {
        "key": ("aws_access_key_id", "access_key_id"),
        "secret": ("aws_secret_access_key", "secret_access_key"),
        "token": ("aws_session_token", "session_token", "aws_token", "token"),
        "endpoint_url": ("aws_endpoint_url", "aws_endpoint", "endpoint_url", "endpoint"),
        "region_name": ("aws_region", "region"),
        "anon": ("aws_skip_signature", "skip_signature"),
    },
    "pyiceberg": {
        "key": ("s3.access-key-id", "client.access-key-id"),
        "secret": ("s3.secret-access-key", "client.secret-access-key"),
        "token": ("s3.session-token", "client.session-token"),
        "endpoint_url": ("s3.endpoint",),
        "region_name": ("s3.region", "client.region"),
        "anon": ("s3.anonymous",),
    },
}


def to_library_options(library: Library, url: str, options: Mapping[str, Any]) -> dict[str, str]:
    """Translate fsspec's options into the library's. One that has no translation is an error."""
    if "://" not in url:
        return {}
    given = {**options, **options.get("client_kwargs", {})}
    given.pop("client_kwargs", None)
    library_names = _OPTION_NAMES[library] if _is_s3(url) else {}
    unknown = sorted(given.keys() - library_names.keys())
    if unknown:
        raise ValueError(
            f"storage_options: {unknown[0]!r} cannot be passed on to {library}; open the table "
            f"with {library} yourself, and pass that table with these storage_options"
        )

    translated = {}
    for name, value in given.items():
        if value is not None:
            library_name = library_names[name][0]
            translated[library_name] = str(value).lower() if isinstance(value, bool) else value
    return translated


def to_fsspec_options(library: Library, url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the library's options into fsspec's. One that has no translation is left out."""
    if not _is_s3(url):
        return {}
    given = {name.lower(): value for name, value in options.items()}
    translated: dict[str, Any] = {}
    for fsspec_name, library_names in _OPTION_NAMES[library].items():
        for name in library_names:
            if name in given:
                translated[fsspec_name] = given[name]
    if "anon" in translated:
        translated["anon"] = str(translated["anon"]).lower() == "true"
    if "region_name" in translated:
        translated["client_kwargs"] = {"region_name": translated.pop("region_name")}
    return translated


def _is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))
