"""Finding a query, under any readers and caches, that gives its rows in no fixed order."""

from __future__ import annotations

import warnings

from gpuloader._dataset.cache.reader import CachedReader
from gpuloader._dataset.readers import Reader, SourceReader
from gpuloader._sources.filtered import unfiltered
from gpuloader._sources.python.stream import QuerySource


def warn_of_unordered_queries(reader: Reader, consequence: str) -> None:
    """Warn of each such query beneath `reader`. The message goes on with `consequence`."""
    if isinstance(reader, CachedReader) and reader.part_cache.parent:
        warn_of_unordered_queries(reader.part_cache.parent, consequence)
    for parent in reader.parents:
        warn_of_unordered_queries(parent, consequence)
    if not isinstance(reader, SourceReader):
        return
    source = unfiltered(reader.source)
    if isinstance(source, QuerySource) and source.may_reorder:
        warnings.warn(
            f"{source.describe()} may give its rows in another order each time it runs, "
            f"{consequence}; end the query with a sort by a unique key, or run it only once, with "
            "Dataset(query).cache(path, version='1') in a folder that all ranks share",
            stacklevel=2,
        )
