"""Functions that read rows of a dataset's first row group straight from its reader."""

from gpuloader._base.workers import no_background
from gpuloader._dataset.readers import LaneDemand, PassSettings
from gpuloader._plan import Slice
from gpuloader._table.rows import with_python_text
from tests.oracle import loaded_columns


def read_rows(dataset, start, stop, piece_rows):
    """Read a range of rows in pieces, going through the pages in order."""
    pieces = dataset._reader.read(Slice(0, start, stop), piece_rows, no_background)
    return loaded_columns(with_python_text(piece, dataset.schema) for piece in pieces)


def make_page_reader(dataset, keep_bytes=0):
    """Return a reader that seeks to the pages of each slice, as it does for a shuffle."""
    demand = LaneDemand(lanes=1, share=1e9, keep_bytes=keep_bytes)
    return dataset._reader.for_pass(PassSettings(seed=0, epoch=0, demand=demand))


def read_by_pages(dataset, ranges, reader=None):
    """Read `(start, stop)` ranges of rows, each from its own pages."""
    reader = reader or make_page_reader(dataset)
    pieces = reader.read_many([Slice(0, start, stop) for start, stop in ranges], no_background)
    return loaded_columns(with_python_text(piece, dataset.schema) for piece in pieces)


def select_ranges(columns, ranges):
    """Return the rows in some `(start, stop)` ranges of columns that are Python lists."""
    return {
        name: [row for start, stop in ranges for row in rows[start:stop]]
        for name, rows in columns.items()
    }
