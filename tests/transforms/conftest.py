"""These fixtures are shared by the tests of transforms."""

import pytest

from gpuloader import Dataset, Loader
from tests.helpers import column_of, write
from tests.transforms.data import COLUMNS, EVENT_OPTIONS, events


@pytest.fixture(params=["map", "cached", "loader"])
def load(request, device, tmp_path):
    """Return a function that loads shuffled batches of 16 through some transforms.

    The test runs once with them in `Dataset.map`, once cached, and once in the loader.
    """

    def load(transforms, columns=COLUMNS):
        dataset = Dataset(write(tmp_path / "x.parquet", columns, row_group_size=37))
        if request.param != "loader":
            for transform in transforms:
                dataset = dataset.map(transform)
            transforms = None
        if request.param == "cached":
            dataset = dataset.cache(tmp_path, version="1")
        batches = list(Loader(dataset, 16, shuffle=True, transforms=transforms))
        assert sorted(column_of(batches)) == columns["id"]
        assert {batch.device for batch in batches} == {device}
        return batches

    return load


@pytest.fixture
def event_dataset(tmp_path):
    """Return a dataset of `events` in a file, with renames, casts and fills."""
    path = write(tmp_path / "events.parquet", events(), row_group_size=11)
    return Dataset(path, **EVENT_OPTIONS)
