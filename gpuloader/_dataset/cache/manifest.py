"""What a cache holds. On disk it is written last, and so marks the cache as whole."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpuloader._base.errors import require_version
from gpuloader._dataset.cache.part import DamagedCacheError, checksum
from gpuloader._table import Field, Schema
from gpuloader._table.schema import Padding

VERSION = 1
# Parquet readers, ours among them, pass over names that begin with an underscore.
FOLDER_PREFIX = "_gpuloader-"
KEY_LENGTH = 20
MANIFEST = "_manifest.json"


@dataclass(frozen=True)
class Manifest:
    """`borders` has each part's first row, and then the number of rows."""

    key: str
    schema: Schema
    targets: tuple[str, ...]
    borders: list[int]
    part_bytes: list[int]
    data: str
    columns: str

    def name_of(self, part: int) -> str:
        return f"rows-{self.borders[part]:012}-{self.borders[part + 1]:012}.arrow"

    def to_json(self) -> bytes:
        contents = {**vars(self), "schema": list(map(_field_to_json, self.schema.values()))}
        summed = {"version": VERSION, "checksum": _checksum(contents), "contents": contents}
        # Beside the contents, where earlier releases of this version pass over them.
        if names := {f.name: f.class_names for f in self.schema.values() if f.class_names}:
            summed |= {"class_names": names, "class_names_checksum": _checksum(names)}
        return json.dumps(summed).encode()

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        try:
            summed = json.loads((folder / MANIFEST).read_bytes())
            version, contents = summed["version"], summed["contents"]
            names = summed.get("class_names", {})
            is_sound = version != VERSION or (
                _checksum(contents) == summed["checksum"]
                and _checksum(names) == summed.get("class_names_checksum", _checksum({}))
            )
        except FileNotFoundError:
            raise DamagedCacheError(f"{folder} is unfinished; build it again to go on") from None
        except (ValueError, KeyError, TypeError):
            is_sound = False
        if not is_sound:
            raise DamagedCacheError(f"{folder / MANIFEST} is damaged; build the cache again")
        require_version(folder, version, VERSION)
        schema = Schema(_field_from_json(stored, names) for stored in contents["schema"])
        return cls(**{**contents, "schema": schema, "targets": tuple(contents["targets"])})


def folder_of(key: str) -> str:
    return FOLDER_PREFIX + key


def cache_folders(path: Any) -> list[Path]:
    """`path` if it is a cache, or else the caches in it."""
    if not isinstance(path, str | os.PathLike) or not os.path.isdir(os.path.expanduser(path)):
        return []
    folder = Path(path).expanduser().absolute()
    if folder.name.startswith(FOLDER_PREFIX) or _has_manifest(folder):
        return [folder]
    return sorted(folder.glob(folder_of("?" * KEY_LENGTH)))


def only_cache_in(path: Any) -> Path | None:
    """The cache that `path` stands for. A folder with data of its own stands for that."""
    if not (folders := cache_folders(path)):
        return None
    beside = (
        os.listdir(folders[0].parent) if not folders[0].samefile(os.path.expanduser(path)) else []
    )
    if not all(name.startswith((".", "_")) for name in beside):
        return None
    if len(folders) > 1:
        names = ", ".join(folder.name for folder in folders)
        raise ValueError(
            f"{path} holds several caches ({names}); name one, which `gpuloader cache describe` "
            "helps to choose"
        )
    return folders[0]


def _has_manifest(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and any(folder.glob("rows-*.arrow"))


def _checksum(contents: Any) -> str:
    return checksum(json.dumps(contents).encode())


def _field_to_json(field: Field) -> dict[str, Any]:
    stored = {**asdict(field), "dtype": field.dtype.name, "tags": sorted(field.tags)}
    del stored["class_names"]
    return stored


def _field_from_json(stored: dict[str, Any], class_names: dict[str, list[str]]) -> Field:
    typed = {
        "dtype": np.dtype(stored["dtype"]),
        "shape": tuple(stored["shape"]),
        "tags": frozenset(stored["tags"]),
        "padding": stored["padding"] and Padding(*stored["padding"]),
        "class_names": tuple(class_names.get(stored["name"], ())) or None,
    }
    return Field(**{**stored, **typed})
