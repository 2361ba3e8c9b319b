"""The fixture that every test of text files uses."""

import pytest

from gpuloader._sources import arrow_ipc
from gpuloader._sources.text import chunks


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Cut even the small files of these tests into many partitions."""
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 500)
    monkeypatch.setattr(arrow_ipc, "_PARTITION_BYTES", 1000)
