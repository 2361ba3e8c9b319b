"""Writes and reads a saved pipeline, which is a ZIP file of JSON, NumPy and Arrow members.

`docs/reference/formats.md` describes the format. Every dict key and class name that is written here
is part of it.
"""

from __future__ import annotations

import base64
import json
import math
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError, one_line, require_version
from gpuloader._dataset.steps import name_of
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._sources.storage.writing import atomic_write
from gpuloader._table import Field, Ragged
from gpuloader._table.ragged import validate_offsets
from gpuloader._table.schema import field_from_dict, field_to_dict
from gpuloader._transforms.augmenting import MaskItems, RandomCrop
from gpuloader._transforms.columnwise import Columnwise
from gpuloader._transforms.embeddings import Embeddings
from gpuloader._transforms.images import DecodeImages
from gpuloader._transforms.join import Join
from gpuloader._transforms.lists import HoldOut, Pad, Shift, Truncate
from gpuloader._transforms.negatives import SampleNegatives
from gpuloader._transforms.numbers import Hash, Normalize, Stack
from gpuloader._transforms.tokenize import Tokenize
from gpuloader._transforms.vocabulary import Vocabulary

_VERSION = 1
_MANIFEST = "gpuloader-pipeline.json"
# The transforms that can be saved, by their names in the file. A new one must be added here.
_CLASSES: dict[str, type[Columnwise]] = {
    "DecodeImages": DecodeImages,
    "Embeddings": Embeddings,
    "Hash": Hash,
    "HoldOut": HoldOut,
    "Join": Join,
    "MaskItems": MaskItems,
    "Normalize": Normalize,
    "Pad": Pad,
    "RandomCrop": RandomCrop,
    "SampleNegatives": SampleNegatives,
    "Shift": Shift,
    "Stack": Stack,
    "Tokenize": Tokenize,
    "Truncate": Truncate,
    "Vocabulary": Vocabulary,
}
_DAMAGE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    RuntimeError,
    OSError,
    ValueError,
)


_Convert: TypeAlias = Callable[[Any], Any]  # encodes or decodes one value


class PipelineContents(NamedTuple):
    """What a pipeline's file holds. `inputs` is None if the pipeline has no dataset."""

    transforms: Sequence[Any]
    inputs: list[SelectedColumn] | None
    targets: tuple[str, ...]


def write(path: Path, contents: PipelineContents) -> None:
    """Save a pipeline. The file appears whole or not at all."""
    names = [_stored_name(index, transform) for index, transform in enumerate(contents.transforms)]
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        encode = _Encoder(archive).encode
        inputs = [_encode_input(column, encode) for column in contents.inputs or ()]
        transforms = [
            {"name": name, "arguments": _map_dict(encode, transform._arguments())}
            for name, transform in zip(names, contents.transforms, strict=True)
        ]
        manifest = {
            "version": _VERSION,
            "inputs": inputs or None,
            "targets": contents.targets,
            "transforms": transforms,
        }
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest, allow_nan=False))


def read(path: Path) -> PipelineContents:
    """Load a pipeline. A damaged file, or one from a later release, is a `DataError`."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                manifest = json.loads(archive.read(_MANIFEST))
                require_version(path, manifest["version"], _VERSION)
                return _decode_manifest(path, manifest, _Decoder(archive).decode)
        except DataError:
            raise
        except _DAMAGE_ERRORS as error:
            raise DataError(
                f"{path} is not a saved pipeline, or is damaged ({one_line(error)}); restore it, "
                "or save the pipeline again"
            ) from None


def _decode_manifest(path: Path, manifest: Mapping[str, Any], decode: _Convert) -> PipelineContents:
    transforms = []
    for stored in manifest["transforms"]:
        if stored["name"] not in _CLASSES:
            raise DataError(f"{path} has the unknown transform {stored['name']}; upgrade gpuloader")
        arguments = _map_dict(decode, stored["arguments"])
        transforms.append(_CLASSES[stored["name"]]._from_arguments(**arguments))
    inputs = None
    if manifest["inputs"] is not None:
        inputs = [_decode_input(stored, decode) for stored in manifest["inputs"]]
    return PipelineContents(transforms, inputs, tuple(manifest["targets"]))


def _stored_name(index: int, transform: Any) -> str:
    """Return a transform's name in the file. A function or a subclass cannot be saved."""
    for name, cls in _CLASSES.items():
        if type(transform) is cls:
            return name
    raise TypeError(
        f"the pipeline cannot be saved, as its transform {index + 1}, {name_of(transform)}, is "
        "your own code; use only those of gpuloader.transforms, and apply yours before or after"
    )


def _map_dict(convert: _Convert, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: convert(value) for name, value in values.items()}


def _encode_input(column: SelectedColumn, encode: _Convert) -> dict[str, Any]:
    return {
        "path": column.path,
        "map_steps": column.map_steps,
        "field": encode(column.field),
        "name": column.batch_name,
        "fill": encode(column.fill),
        "null_masks": column.is_masked,
        "cast": column.is_cast,
        "before_dense": encode(column.stored),
    }


def _decode_input(stored: Mapping[str, Any], decode: _Convert) -> SelectedColumn:
    return SelectedColumn(
        path=tuple(stored["path"]),
        field=decode(stored["field"]),
        batch_name=stored["name"],
        fill=decode(stored["fill"]),
        is_masked=stored["null_masks"],
        stored=decode(stored["before_dense"]),
        is_cast=stored["cast"],
        map_steps=tuple(stored["map_steps"]),
    )


class _Encoder:
    """Turns values into JSON. Any but the plainest becomes an object whose one key is its kind."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        # Each array that was written, and its member's name, by `id`. So a vocabulary for several
        # columns is stored once. Holding the array keeps its `id` from being reused.
        self._arrays: dict[int, tuple[Any, str]] = {}

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return self.encode(value.item())
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, list | tuple):
            return [self.encode(item) for item in value]
        if isinstance(value, Mapping):
            return {"dict": _map_dict(self.encode, value)}
        if isinstance(value, Field):
            return {"field": _map_dict(self.encode, field_to_dict(value))}
        if isinstance(value, Ragged):
            return {"ragged": self.encode([value.values, value.offsets])}
        if isinstance(value, np.ndarray | pa.Array):
            if id(value) not in self._arrays:
                self._arrays[id(value)] = value, self._write_array(value)
            _, member_name = self._arrays[id(value)]
            return {"array": member_name}
        return value

    def _write_array(self, array: Any) -> str:
        """Write a NumPy or Arrow array as a new member of the archive, and return its name."""
        is_numpy = isinstance(array, np.ndarray)
        name = f"arrays/{len(self._arrays)}.{'npy' if is_numpy else 'arrow'}"
        with self._archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
            if is_numpy:
                np.save(member, array, allow_pickle=False)
            else:
                table = pa.table({"values": array})
                with pa.ipc.new_stream(member, table.schema) as writer:
                    writer.write_table(table)
        return name


class _Decoder:
    """Turns what `_Encoder` wrote back into values."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._arrays: dict[str, Any] = {}

    def decode(self, stored: Any) -> Any:
        match stored:
            case list():
                return [self.decode(item) for item in stored]
            case {"float": text}:
                return float(text)
            case {"bytes": text}:
                return base64.b64decode(text)
            case {"dict": values}:
                return _map_dict(self.decode, values)
            case {"field": members}:
                return field_from_dict(_map_dict(self.decode, members))
            case {"ragged": parts}:
                values, offsets = self.decode(parts)
                validate_offsets(offsets, len(values))  # kernels follow offsets unchecked
                return Ragged._unchecked(values, offsets)
            case {"array": name}:
                if name not in self._arrays:
                    self._arrays[name] = self._read_array(name)
                return self._arrays[name]
        return stored

    def _read_array(self, name: str) -> Any:
        if name.endswith(".npy"):
            with self._archive.open(name) as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
                member.read()  # the checksum is checked at the member's end
            return array
        column = pa.ipc.open_stream(self._archive.read(name)).read_all()["values"]
        column.validate(full=True)
        return column.combine_chunks()
