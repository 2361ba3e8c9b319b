"""The transform that decodes the bytes of image files to pixels, with Pillow."""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from gpuloader._base.arguments import one_of, whole_number
from gpuloader._base.errors import DataError, needs_extra, one_line
from gpuloader._base.memory import empty
from gpuloader._dataset.steps import Rng
from gpuloader._table import Array, Column, Field, Schema, TensorTable, nest
from gpuloader._table.casting import as_item, can_hold
from gpuloader._table.rows import offsets_of
from gpuloader._transforms.columnwise import Columnwise


class DecodeImages(Columnwise):
    """Decodes binary columns to `[rows, height, width, channels]`, rotated by their EXIF data.

    An error names a broken image by the column `path`, or for `a.bytes` by `a.path`, if it exists.

    Args:
        size: A side, or `(height, width)`. Without it, each image keeps its size, and the column
            is then lists of rows of pixels.
        crop: Reach `size` by scaling and cutting out the middle. If False, by stretching.
        mode: The channels, by Pillow's name for them.
        dtype: The type of the pixels. Values run from 0 to 255 in any dtype.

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
        self._size = _parse_size(size)
        self._crop = bool(crop)
        self._mode = one_of("mode", mode, "RGB", "RGBA", "L")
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
        for field in self._input_fields(schema):
            if field.kind != "binary" or field.is_list:
                raise self._wrong_type(field, "the bytes of one image a row")
        channels = len(self._mode)
        shape = (*self._size, channels)
        depth = 0 if self._size else 2
        return {name: Field(name, self._dtype, shape, depth) for name in self.columns}

    def _new_columns(self, table: TensorTable, rng: Rng) -> Mapping[str, Column]:
        return {name: self._decode_column(table, name) for name in self.columns}

    def _decode_column(self, table: TensorTable, name: str) -> Column:
        channels = len(self._mode)
        if self._size:
            result = empty((table.num_rows, *self._size, channels), self._dtype)
            for row in range(table.num_rows):
                result[row] = self._decode_image(table, name, row)
            return result
        images = [self._decode_image(table, name, row) for row in range(table.num_rows)]
        heights = np.array([image.shape[0] for image in images], np.int64)
        widths = np.array([image.shape[1] for image in images], np.int64)
        # The empty array gives the result its dtype, and its shape if there are no rows.
        pixels = [np.zeros((0, channels), self._dtype)]
        pixels += [image.reshape(-1, channels) for image in images]
        levels = [offsets_of(heights), offsets_of(np.repeat(widths, heights))]
        return nest(np.concatenate(pixels), levels)

    def _decode_image(self, table: TensorTable, name: str, row: int) -> Array:
        """Decode one row's image to a uint8 array of shape `[height, width, channels]`."""
        from PIL import Image, ImageOps

        try:
            data = table[name][row].as_py() or b""
            image: Any = Image.open(io.BytesIO(data))
            if self._size:  # JPEG can skip detail that would be scaled away
                draft_side = 2 * max(self._size)
                image.draft(None, (draft_side, draft_side))
            image = _to_8_bits(ImageOps.exif_transpose(image), image.format).convert(self._mode)
            if self._size:
                height, width = self._size
                resize = ImageOps.fit if self._crop else Image.Image.resize
                image = resize(image, (width, height), Image.Resampling.BILINEAR)
        except MemoryError:
            raise
        except Exception as error:  # each of Pillow's formats has errors of its own
            cause = "unknown format" if "cannot identify" in str(error) else one_line(error)
            raise DataError(
                f"column {name!r} has a broken image, {_describe_image(table, name, row)} "
                f"({cause}); replace it, or leave it out"
            ) from None
        return np.asarray(image).reshape(image.height, image.width, -1)


def _parse_size(size: int | tuple[int, int] | None) -> tuple[int, ...]:
    """Return `(height, width)`, or `()` if images keep their sizes."""
    if size is None:
        return ()
    sides = size if isinstance(size, tuple | list) else (size, size)
    parsed = tuple(whole_number("size", side, 1) for side in sides)
    if len(parsed) != 2:
        raise ValueError(f"size must be a side or (height, width), not {size!r}")
    return parsed


def _to_8_bits(image: Any, file_format: str) -> Any:
    """Scale a 16-bit image down to 8 bits, since Pillow's `convert` would clip its values."""
    from PIL import Image

    is_widened_16_bit = image.mode == "I" and file_format in ("PNG", "PPM")
    if image.mode.startswith("I;16") or is_widened_16_bit:
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F") and not np.isin(np.asarray(image), range(256)).all():
        raise ValueError("its 32-bit values are not all whole numbers from 0 to 255")
    return image


def _describe_image(table: TensorTable, column: str, row: int) -> str:
    """Identify an image in an error: by its path if the table has one, or else by its bytes."""
    for name in (column.removesuffix("bytes") + "path", "path"):
        is_text_column = hasattr(table.get(name), "to_pylist")
        if is_text_column and (path := table[name][row].as_py()):
            return repr(path)
    data = table[column][row].as_py()
    return "a null" if data is None else f"of {len(data):,} bytes that begin {data[:12]!r}"
