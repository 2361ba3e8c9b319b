"""What a cache holds. On disk the manifest is written last, to show that the cache is whole."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuloader._base.errors import require_version
from gpuloader._dataset.cache.part import DamagedCacheError, checksum
from gpuloader._table import Field, Schema
from gpuloader._table.schema import field_from_dict, field_to_dict

VERSION = 1
# Parquet readers, ours among them, pass over names that begin with an underscore.
FOLDER_PREFIX = "_gpuloader-"
KEY_LENGTH = 20
MANIFEST_NAME = "_manifest.json"


@dataclass(frozen=True)
class Manifest:
    """The description of a cache.

    Attributes:
        key: The hash of what the rows depend on. It is empty for a cache in memory.
        borders: Each part's first row, followed by the number of rows.
        part_bytes: Each part's size as batches have it.
        data_digest: The `digest_of_data` of the reader that was cached, for a loader's state.
        columns_digest: Its `digest_of_columns`.
    """

    key: str
    schema: Schema
    targets: tuple[str, ...]
    borders: list[int]
    part_bytes: list[int]
    data_digest: str
    columns_digest: str

    @property
    def num_parts(self) -> int:
        return len(self.part_bytes)

    def file_name(self, part: int) -> str:
        return f"rows-{self.borders[part]:012}-{self.borders[part + 1]:012}.arrow"

    def to_json(self) -> bytes:
        fields = self.schema.values()
        contents = {
            "key": self.key,
            "schema": [_field_to_json(field) for field in fields],
            "targets": self.targets,
            "borders": self.borders,
            "part_bytes": self.part_bytes,
            "data": self.data_digest,
            "columns": self.columns_digest,
        }
        document = {"version": VERSION, "checksum": _json_checksum(contents), "contents": contents}
        # Class names lie beside the contents, where earlier releases of this version ignore them.
        class_names = {field.name: field.class_names for field in fields if field.class_names}
        if class_names:
            document["class_names"] = class_names
            document["class_names_checksum"] = _json_checksum(class_names)
        return json.dumps(document).encode()

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        """Read a cache's manifest, or raise `DamagedCacheError` if it is missing or damaged."""
        path = folder / MANIFEST_NAME
        try:
            document = json.loads(path.read_bytes())
            version = document["version"]
            contents = document["contents"]
            class_names = document.get("class_names", {})
            # Another version may be checksummed differently, and is refused below.
            is_damaged = version == VERSION and not _checksums_match(document)
        except FileNotFoundError:
            raise DamagedCacheError(f"{folder} is unfinished; build it again to go on") from None
        except (ValueError, KeyError, TypeError):
            is_damaged = True
        if is_damaged:
            raise DamagedCacheError(f"{path} is damaged; build the cache again")
        require_version(folder, version, VERSION)
        return cls(
            key=contents["key"],
            schema=Schema(_field_from_json(stored, class_names) for stored in contents["schema"]),
            targets=tuple(contents["targets"]),
            borders=contents["borders"],
            part_bytes=contents["part_bytes"],
            data_digest=contents["data"],
            columns_digest=contents["columns"],
        )


def folder_name(key: str) -> str:
    return FOLDER_PREFIX + key


def cache_folders(path: Any) -> list[Path]:
    """Return `path` itself if it is a cache, or else the caches directly in it."""
    if not isinstance(path, str | os.PathLike) or not os.path.isdir(os.path.expanduser(path)):
        return []
    folder = Path(path).expanduser().absolute()
    if folder.name.startswith(FOLDER_PREFIX) or _has_manifest_and_parts(folder):
        return [folder]
    return sorted(folder.glob(folder_name("?" * KEY_LENGTH)))


def only_cache_in(path: Any) -> Path | None:
    """Return the one cache that `path` stands for. A folder with other data stands for none."""
    folders = cache_folders(path)
    if not folders:
        return None
    is_cache_itself = folders[0].samefile(os.path.expanduser(path))
    if not is_cache_itself:
        siblings = os.listdir(folders[0].parent)
        if not all(name.startswith((".", "_")) for name in siblings):
            return None
    if len(folders) > 1:
        names = ", ".join(folder.name for folder in folders)
        raise ValueError(
            f"{path} holds several caches ({names}); name one, which `gpuloader cache describe` "
            "helps to choose"
        )
    return folders[0]


def _has_manifest_and_parts(folder: Path) -> bool:
    return (folder / MANIFEST_NAME).is_file() and any(folder.glob("rows-*.arrow"))


def _json_checksum(value: object) -> str:
    return checksum(json.dumps(value).encode())


def _checksums_match(document: dict[str, Any]) -> bool:
    if _json_checksum(document["contents"]) != document["checksum"]:
        return False
    expected = document.get("class_names_checksum", _json_checksum({}))
    return _json_checksum(document.get("class_names", {})) == expected


def _field_to_json(field: Field) -> dict[str, Any]:
    stored = field_to_dict(field)
    del stored["class_names"]  # the manifest keeps them beside its contents
    return stored


def _field_from_json(stored: dict[str, Any], class_names: dict[str, list[str]]) -> Field:
    return field_from_dict({**stored, "class_names": class_names.get(stored["name"]) or None})
