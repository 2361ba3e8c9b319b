"""The fixture that the tests of our decoder share."""

import pytest

from gpuloader._sources.parquet.row_group import ArrowRowGroupReader


@pytest.fixture
def without_arrow(monkeypatch):
    """Fail the test if our decoder leaves any column to Arrow."""

    def fail(*_):
        pytest.fail("it was left to Arrow")

    monkeypatch.setattr(ArrowRowGroupReader, "_decode_pieces", fail)
