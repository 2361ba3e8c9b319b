"""Image files' bytes to pixels, by Pillow."""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from gpuloader._base.arguments import one_of, whole_number
from gpuloader._base.errors import DataError, needs_extra, one_line
from gpuloader._base.memory import empty
from gpuloader._table import Array, Column, Field, Schema, TensorTable, nested
from gpuloader._table.casting import as_item, can_hold
from gpuloader._table.rows import offsets_of
from gpuloader._transforms.columnwise import Columnwise


class DecodeImages(Columnwise):
    """Binary columns as `[rows, height, width, channels]`, turned as their EXIF data says.

    A broken image is named by the column `path`, or for `a.bytes` by `a.path`, if there is one.

    Args:
        size: A side, or `(height, width)`. Without it, each image keeps its own: the column is
            then lists of rows of pixels.
        crop: Reach `size` by scaling and cutting out the middle. If False, by stretching.
        mode: The channels.
        dtype: Values run from 0 to 255 in any dtype.

    >>> from PIL import Image
    >>> Image.new("RGB", (40, 30)).save("cat.png")
    >>> DecodeImages("image", 16)({"image": [Path("cat.png").read_bytes()]})
    TensorTable(1 row, image: uint8[16, 16, 3])
    """

    def __init__(
        self,
        columns: str | Iterable[str],
        size: int | tuple[int, int] | None = None,
        *,
        crop: bool = True,
        mode: Literal["RGB", "RGBA", "L"] = "RGB",
        dtype: Any = "uint8",
    ) -> None:
        with needs_extra("images", "PIL"):
            import PIL  # noqa: F401

        super().__init__(columns)
        sides = () if size is None else size if isinstance(size, tuple | list) else (size, size)
        self._size = tuple(whole_number("size", side, 1) for side in sides)
        if size is not None and len(self._size) != 2:
            raise ValueError(f"size must be a side or (height, width), not {size!r}")
        self._crop, self._mode = bool(crop), one_of("mode", mode, "RGB", "RGBA", "L")
        self._dtype = as_item(dtype, self.columns[0]).dtype
        if self._dtype.hasobject or not can_hold(self._dtype, 255):
            raise ValueError(f"dtype must be able to hold 255, which {self._dtype} cannot")

    def _arguments(self) -> dict[str, Any]:
        return {
            "columns": self.columns,
            "size": self._size or None,
            "crop": self._crop,
            "mode": self._mode,
            "dtype": self._dtype.name,
        }

    def _cache_key_parts(self) -> Any:
        return {
            "columns": self.columns,
            "_size": self._size,
            "_crop": self._crop,
            "_mode": self._mode,
            "_dtype": self._dtype,
        }

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        for field in self._inputs(schema):
            if field.kind != "binary" or field.is_list:
                raise self._unfit(field, "the bytes of one image a row")
        shape, depth = (*self._size, len(self._mode)), 0 if self._size else 2
        return {name: Field(name, self._dtype, shape, depth) for name in self.columns}

    def _columns(self, table: TensorTable) -> Mapping[str, Column]:
        return {name: self._images(table, name) for name in self.columns}

    def _images(self, table: TensorTable, name: str) -> Column:
        images = (self._pixels(table, name, row) for row in range(table.num_rows))
        if self._size:
            out = empty((table.num_rows, *self._size, len(self._mode)), self._dtype)
            for row, image in enumerate(images):
                out[row] = image
            return out
        held = list(images)
        heights, widths = np.array([each.shape[:2] for each in held], np.int64).reshape(-1, 2).T
        pixels = [each.reshape(-1, len(self._mode)) for each in held]
        values = np.concatenate([np.zeros((0, len(self._mode)), self._dtype), *pixels])
        return nested(values, [offsets_of(heights), offsets_of(np.repeat(widths, heights))])

    def _pixels(self, table: TensorTable, name: str, row: int) -> Array:
        from PIL import Image, ImageOps

        try:
            image: Any = Image.open(io.BytesIO(table[name][row].as_py() or b""))
            if self._size:  # JPEG can skip detail that would be scaled away
                image.draft(None, (2 * max(self._size),) * 2)
            image = _in_8_bits(ImageOps.exif_transpose(image), image.format).convert(self._mode)
            if self._size:
                resize = ImageOps.fit if self._crop else Image.Image.resize
                image = resize(image, (self._size[1], self._size[0]), Image.Resampling.BILINEAR)
        except MemoryError:
            raise
        except Exception as error:  # each of Pillow's formats has errors of its own
            cause = "unknown format" if "cannot identify" in str(error) else one_line(error)
            raise DataError(
                f"column {name!r} has a broken image, {_name_of(table, name, row)} ({cause}); "
                "replace it, or leave it out"
            ) from None
        return np.asarray(image).reshape(image.height, image.width, -1)


def _in_8_bits(image: Any, file_format: str) -> Any:
    """`convert` would clip deeper values."""
    from PIL import Image

    if image.mode.startswith("I;16") or (image.mode == "I" and file_format in ("PNG", "PPM")):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F") and not np.isin(np.asarray(image), range(256)).all():
        raise ValueError("its 32-bit values are not all whole numbers from 0 to 255")
    return image


def _name_of(table: TensorTable, column: str, row: int) -> str:
    for name in (column.removesuffix("bytes") + "path", "path"):
        if hasattr(table.get(name), "to_pylist") and (path := table[name][row].as_py()):
            return repr(path)
    data = table[column][row].as_py()
    return "a null" if data is None else f"of {len(data):,} bytes that begin {data[:12]!r}"
