import pytest

from gpuloader import Dataset, Loader
from tests.helpers import column_of, write
from tests.transforms.data import COLUMNS


@pytest.fixture(params=["map", "cached", "loader"])
def load(request, device, tmp_path):
    """Gives shuffled batches of 16, with the transforms in each place that they can be."""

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
