"""The data and the index's path, which most tests of indexes take."""

import pytest

from tests.sources.index.helpers import write_day


@pytest.fixture
def days(tmp_path):
    """Provide a folder of four Hive partitions in Parquet, which hold the ids 0 to 79."""
    for day in range(4):
        write_day(tmp_path / "days", day)
    return tmp_path / "days"


@pytest.fixture
def index(tmp_path):
    """Provide the path for an index, in a folder that does not exist yet."""
    return tmp_path / "indexes" / "data.index"
