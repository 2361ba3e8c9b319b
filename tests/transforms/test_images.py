import io
import os

import numpy as np
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader.formats import ImageFolder
from gpuloader.transforms import DecodeImages
from tests.helpers import check_ranks_and_resume, column_of, rows_of, write
from tests.servers import Server, files_in

Image = pytest.importorskip("PIL.Image")


def encoded(pixels, **options):
    Image.fromarray(pixels).save(data := io.BytesIO(), **{"format": "PNG", **options})
    return data.getvalue()


@pytest.fixture
def pictures(tmp_path):
    """Pixels by path, in the order of the rows."""
    rng, made = np.random.default_rng(0), {}
    for folder in ("cat", "dog", "dog/puppy", "émeu"):
        (tmp_path / "root" / folder).mkdir(parents=True)
        for number in range(12):
            path = tmp_path / "root" / folder / f"{number}.{'PNG' if number % 2 else 'png'}"
            made[str(path)] = rng.integers(0, 256, (*rng.integers(2, 9, 2), 3), np.uint8)
            path.write_bytes(encoded(made[str(path)]))
    for name in ("notes.txt", "cat/Thumbs.db", "cat/._0.png"):
        (tmp_path / "root" / name).write_text("no image")
    return made


def test_labels_come_without_opening_an_image(tmp_path, pictures):
    dataset = Dataset(source := ImageFolder(tmp_path / "root"))
    os.remove(gone := next(iter(pictures)))
    assert source.classes == ["cat", "dog", "émeu"] and dataset.schema["label"].cardinality == 3
    assert dataset.column("label").tolist() == [0] * 12 + [1] * 24 + [2] * 12
    assert dataset.column("path").tolist() == list(pictures)
    with pytest.raises(DataError, match=f"{gone} is gone"):
        dataset[0]


def test_classes_can_be_given(tmp_path, pictures):
    source = ImageFolder(tmp_path / "root", classes=["ant", "émeu", "dog", "cat"])
    assert Dataset(source).column("label")[::12].tolist() == [3, 2, 2, 1]
    with pytest.raises(ValueError, match="'dog'; add it to classes"):
        ImageFolder(tmp_path / "root", classes=["cat"])
    with pytest.raises(DataError, match=r"0\.png has no class"):
        ImageFolder(tmp_path / "root" / "cat")


def test_bytes_pixels_and_resized_pixels_can_all_be_cached(tmp_path, pictures):
    def stretched(pixels):
        return np.asarray(Image.fromarray(pixels).resize((3, 5), Image.Resampling.BILINEAR))

    dataset, cache = Dataset(tmp_path / "root"), tmp_path / "cache"
    resize = DecodeImages("image", (5, 3), crop=False)
    for loader, change in [
        (Loader(dataset.map(DecodeImages("image")).cache(cache), 7, shuffle=True), np.asarray),
        (Loader(dataset.map(resize).cache(cache), 7, shuffle="global"), stretched),
        (Loader(dataset.cache(cache), 7, shuffle=True, transforms=resize), stretched),
    ]:
        found = {row["path"]: row["image"] for row in rows_of(loader)}
        assert found == {path: change(pixels).tolist() for path, pixels in pictures.items()}
        assert loader.schema["image"].dtype == np.uint8
    check_ranks_and_resume(dataset, list(pictures), "path", 4, shuffle=True, transforms=resize)
    with open(next(iter(pictures)), "wb") as file:
        file.write(b"changed")
    assert dataset.cache(cache)[0]["image"] == b"changed"


def test_a_folder_on_a_server(tmp_path, pictures, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with Server(files_in(tmp_path)) as server:
        source = ImageFolder(f"{server.url}/root/")
        found = column_of(Loader(source, 16, transforms=DecodeImages("image")), "image")
    assert source.classes == ["cat", "dog", "émeu"]
    assert sorted(found) == sorted(pixels.tolist() for pixels in pictures.values())


def test_bytes_in_parquet_of_any_mode(device, tmp_path):
    wide = np.zeros((2, 6, 3), np.uint8)
    wide[:, 1:5] = 200
    turned = Image.Exif()
    turned[0x0112] = 6
    images = [
        encoded(wide),
        encoded(np.full((2, 2), 0x4000, np.uint16)),
        encoded(np.full((40, 40), 128, np.uint8), format="JPEG"),
        encoded(np.array([[1, 2], [3, 4]], np.uint8), exif=turned),
    ]
    path = write(tmp_path / "x.parquet", {"image": [{"bytes": each} for each in images]})
    decode = DecodeImages("image.bytes", 2, mode="L", dtype="float32")
    batch = Loader(path, 4, transforms=decode).peek()
    assert batch.device == device and batch["image.bytes"].dtype == np.float32
    assert batch["image.bytes"].reshape(4, 4).tolist() == [
        [200] * 4,
        [64] * 4,
        [128] * 4,
        [3, 1, 4, 2],
    ]


@pytest.mark.parametrize("keep", [0, 20, 60])
def test_a_broken_image_is_named(tmp_path, pictures, keep):
    os.truncate(broken := list(pictures)[40], keep)
    with pytest.raises(DataError, match=f"broken image, '{broken}'"):
        list(Loader(tmp_path / "root", 8, transforms=DecodeImages("image", 4)))


def test_deep_images_are_never_clipped():
    decode = DecodeImages("image", 1, mode="L")
    whole = encoded(np.full((1, 1), 7, np.int32), format="TIFF")
    assert decode({"image": [b"P5 1 1 65535\n\x40\x00", whole]})["image"].ravel().tolist() == [
        64,
        7,
    ]
    for pixels in (np.full((1, 1), 300, np.int32), np.full((1, 1), 0.5, np.float32)):
        with pytest.raises(DataError, match="not all whole numbers from 0 to 255"):
            decode({"image": [encoded(pixels, format="TIFF")]})
