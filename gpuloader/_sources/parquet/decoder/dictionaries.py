"""A row group's dictionary pages, kept uncompressed from one slice of it to the next.

A column chunk has at most one dictionary page, and it is the chunk's first.
"""

from __future__ import annotations

import threading
from types import ModuleType

import numpy as np
import pyarrow as pa

from gpuloader._kernels.parquet.records import DICTIONARY_PAGE, OK, PAGE
from gpuloader._sources.parquet.decoder.reading import copy_pages
from gpuloader._table import Array


def dictionary_bytes(page_table: Array) -> int:
    """Return the total uncompressed size of a row group's dictionary pages."""
    is_dictionary = page_table["type"] == DICTIONARY_PAGE
    return int(page_table["uncompressed_size"][is_dictionary].sum())


class KeptDictionaries:
    """The dictionary page of each column, once it has been read.

    Threads may share it, since a page that has been kept is never replaced or dropped. In the
    methods, `columns` are indices of the plan's columns, and `chunks` has a record for each.
    """

    def __init__(self, num_columns: int) -> None:
        self._pages = np.zeros(num_columns, PAGE)
        self._owners: list[pa.Buffer] = []
        self._lock = threading.Lock()

    def has(self, columns: Array) -> Array:
        """Return, for each of these columns, whether its dictionary is kept."""
        with self._lock:
            return self._pages["is_kept"][columns] != 0

    def keep(self, kernels: ModuleType, columns: Array, chunks: Array, pages: Array) -> None:
        """Keep the dictionaries among these columns' pages, and point those pages at the copies."""
        has_pages = (chunks["status"] == OK) & (chunks["first_page"] < chunks["stop_page"])
        first_pages = chunks["first_page"][has_pages]
        is_dictionary = pages["type"][first_pages] == DICTIONARY_PAGE
        page_indices = first_pages[is_dictionary]
        if not len(page_indices):
            return
        columns = columns[has_pages][is_dictionary]
        copies, owner = copy_pages(kernels, pages, page_indices)
        with self._lock:
            # Another thread may have been quicker, and a damaged page is not kept.
            is_new = (self._pages["is_kept"][columns] == 0) & (copies["is_kept"] != 0)
            if is_new.any():
                new_pages = copies[is_new]
                self._pages[columns[is_new]] = new_pages
                pages[page_indices[is_new]] = new_pages
                self._owners.append(owner)

    def insert_into(self, columns: Array, is_wanted: Array, chunks: Array, pages: Array) -> Array:
        """Return the pages, with the kept dictionary of each wanted column before its data pages.

        `chunks` is updated to match.
        """
        dictionaries = self._pages.take(columns[is_wanted])
        # A stable sort puts each dictionary just before the page that has the same key.
        sort_keys = np.concatenate([chunks["first_page"][is_wanted], np.arange(len(pages))])
        pages = np.concatenate([dictionaries, pages]).take(sort_keys.argsort(kind="stable"))

        num_inserted = is_wanted.astype(np.int64)
        inserted_so_far = num_inserted.cumsum()
        chunks["first_page"] += inserted_so_far - num_inserted
        chunks["stop_page"] += inserted_so_far
        chunks["found_bytes"][is_wanted] += dictionaries["uncompressed_size"]
        return pages
