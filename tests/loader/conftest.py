"""These fixtures are shared by the tests of the shuffle."""

import pytest

from gpuloader._plan import budget
from tests.loader.sorted_rows import write_sorted


@pytest.fixture
def keep_little(monkeypatch):
    """Stop readers from keeping a small file whole, so that slices are decoded from its pages."""
    monkeypatch.setattr(budget, "_MIN_KEEP_BYTES", 1)


@pytest.fixture(scope="session")
def large_groups(tmp_path_factory):
    """Write the sorted rows in four large row groups."""
    return write_sorted(tmp_path_factory.mktemp("mixing") / "sorted.parquet")
