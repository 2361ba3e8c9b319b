"""A row group's dictionary pages, kept uncompressed from one slice of it to the next."""

from __future__ import annotations

import threading
from types import ModuleType

import numpy as np

from gpuloader._kernels.parquet.records import DICTIONARY_PAGE, OK, PAGE
from gpuloader._sources.parquet.decoder import memory
from gpuloader._table import Array


def dictionary_bytes(page_table: Array) -> int:
    return int(page_table["uncompressed_size"][page_table["type"] == DICTIONARY_PAGE].sum())


class KeptDictionaries:
    """Threads may share it, since a page that has been kept is never replaced or dropped."""

    def __init__(self, columns: int) -> None:
        self._pages = np.zeros(columns, PAGE)
        self._owners: list[object] = []
        self._lock = threading.Lock()

    def has(self, columns: Array) -> Array:
        with self._lock:
            return self._pages["is_kept"][columns] != 0

    def keep(self, kernels: ModuleType, columns: Array, chunks: Array, pages: Array) -> None:
        """Keep the dictionaries among these columns' pages, and point those pages at the copies."""
        has_pages = (chunks["status"] == OK) & (chunks["first_page"] < chunks["stop_page"])
        columns, firsts = columns[has_pages], chunks["first_page"][has_pages]
        is_dictionary = pages["type"][firsts] == DICTIONARY_PAGE
        columns, places = columns[is_dictionary], firsts[is_dictionary]
        if not len(columns):
            return
        copies = pages[places]
        addresses, owner = memory.joint_buffers(copies["uncompressed_size"])
        kernels.keep_pages(copies, addresses)
        with self._lock:
            # Another thread may have been quicker, and a damaged page is not kept.
            is_new = (self._pages["is_kept"][columns] == 0) & (copies["is_kept"] != 0)
            if is_new.any():
                self._pages[columns[is_new]] = pages[places[is_new]] = copies[is_new]
                self._owners.append(owner)

    def restore(self, columns: Array, is_wanted: Array, chunks: Array, pages: Array) -> Array:
        """The pages, with each wanted column's dictionary before its own. It updates `chunks`."""
        dictionaries = self._pages.take(columns[is_wanted])
        places = np.concatenate([chunks["first_page"][is_wanted], np.arange(len(pages))])
        pages = np.concatenate([dictionaries, pages]).take(places.argsort(kind="stable"))
        inserted = is_wanted.cumsum()
        chunks["first_page"] += inserted - is_wanted
        chunks["stop_page"] += inserted
        chunks["found_bytes"][is_wanted] += dictionaries["uncompressed_size"]
        return pages
