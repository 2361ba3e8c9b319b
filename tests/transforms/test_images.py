"""These tests check `ImageFolder` and `DecodeImages`."""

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

EXIF_ORIENTATION = 0x0112
ROTATE_CLOCKWISE = 6  # the orientation of an image that a viewer must turn by a quarter


def encode_image(pixels, format="PNG", **options):
    """Return the bytes of an image file that has these pixels."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format=format, **options)
    return file.getvalue()


@pytest.fixture
def pictures(tmp_path):
    """Write images and a few other files under "root". Return the pixels by path, in row order."""
    rng = np.random.default_rng(0)
    pixels_by_path = {}
    for folder in ("cat", "dog", "dog/puppy", "émeu"):
        (tmp_path / "root" / folder).mkdir(parents=True)
        for number in range(12):
            suffix = "PNG" if number % 2 else "png"
            path = tmp_path / "root" / folder / f"{number}.{suffix}"
            height, width = rng.integers(2, 9, 2)
            pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
            path.write_bytes(encode_image(pixels))
            pixels_by_path[str(path)] = pixels
    for name in ("notes.txt", "cat/Thumbs.db", "cat/._0.png"):
        (tmp_path / "root" / name).write_text("no image")
    return pixels_by_path


def test_labels_come_without_opening_an_image(tmp_path, pictures):
    source = ImageFolder(tmp_path / "root")
    dataset = Dataset(source)
    first_path = next(iter(pictures))
    os.remove(first_path)
    assert source.classes == ["cat", "dog", "émeu"]
    assert dataset.schema["label"].cardinality == 3
    assert dataset.column("label").tolist() == [0] * 12 + [1] * 24 + [2] * 12
    assert dataset.column("path").tolist() == list(pictures)
    with pytest.raises(DataError, match=f"{first_path} is gone"):
        dataset[0]


def test_classes_can_be_given(tmp_path, pictures):
    source = ImageFolder(tmp_path / "root", classes=["ant", "émeu", "dog", "cat"])
    assert Dataset(source).column("label")[::12].tolist() == [3, 2, 2, 1]
    with pytest.raises(ValueError, match="'dog'; add it to classes"):
        ImageFolder(tmp_path / "root", classes=["cat"])
    with pytest.raises(DataError, match=r"0\.png has no class"):
        ImageFolder(tmp_path / "root" / "cat")


def test_bytes_pixels_and_resized_pixels_can_all_be_cached(tmp_path, pictures):
    def stretch(pixels):
        return np.asarray(Image.fromarray(pixels).resize((3, 5), Image.Resampling.BILINEAR))

    dataset = Dataset(tmp_path / "root")
    cache = tmp_path / "cache"
    resize = DecodeImages("image", (5, 3), crop=False)
    for loader, change in [
        (Loader(dataset.map(DecodeImages("image")).cache(cache), 7, shuffle=True), np.asarray),
        (Loader(dataset.map(resize).cache(cache), 7, shuffle="global"), stretch),
        (Loader(dataset.cache(cache), 7, shuffle=True, transforms=resize), stretch),
    ]:
        found = {row["path"]: row["image"] for row in rows_of(loader)}
        assert found == {path: change(pixels).tolist() for path, pixels in pictures.items()}
        assert loader.schema["image"].dtype == np.uint8
    check_ranks_and_resume(dataset, list(pictures), "path", 4, shuffle=True, transforms=resize)

    # A file that has changed is not served from the old cache.
    with open(next(iter(pictures)), "wb") as file:
        file.write(b"changed")
    assert dataset.cache(cache)[0]["image"] == b"changed"


def test_a_folder_on_a_server_is_read(tmp_path, pictures, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with Server(files_in(tmp_path)) as server:
        source = ImageFolder(f"{server.url}/root/")
        found = column_of(Loader(source, 16, transforms=DecodeImages("image")), "image")
    assert source.classes == ["cat", "dog", "émeu"]
    assert sorted(found) == sorted(pixels.tolist() for pixels in pictures.values())


def test_images_in_parquet_are_decoded_from_any_mode(device, tmp_path):
    wide = np.zeros((2, 6, 3), np.uint8)
    wide[:, 1:5] = 200
    rotation = Image.Exif()
    rotation[EXIF_ORIENTATION] = ROTATE_CLOCKWISE
    images = [
        encode_image(wide),
        encode_image(np.full((2, 2), 0x4000, np.uint16)),
        encode_image(np.full((40, 40), 128, np.uint8), format="JPEG"),
        encode_image(np.array([[1, 2], [3, 4]], np.uint8), exif=rotation),
    ]
    path = write(tmp_path / "x.parquet", {"image": [{"bytes": image} for image in images]})
    decode = DecodeImages("image.bytes", 2, mode="L", dtype="float32")
    batch = Loader(path, 4, transforms=decode).peek()
    assert batch.device == device
    assert batch["image.bytes"].dtype == np.float32
    assert batch["image.bytes"].reshape(4, 4).tolist() == [
        [200] * 4,
        [64] * 4,
        [128] * 4,
        [3, 1, 4, 2],
    ]


@pytest.mark.parametrize("kept_bytes", [0, 20, 60])
def test_a_broken_image_is_named(tmp_path, pictures, kept_bytes):
    broken = list(pictures)[40]
    os.truncate(broken, kept_bytes)
    with pytest.raises(DataError, match=f"broken image, '{broken}'"):
        list(Loader(tmp_path / "root", 8, transforms=DecodeImages("image", 4)))


def test_images_of_more_than_8_bits_are_never_clipped():
    decode = DecodeImages("image", 1, mode="L")
    pgm_of_16_bits = b"P5 1 1 65535\n\x40\x00"
    tiff_of_32_bits = encode_image(np.full((1, 1), 7, np.int32), format="TIFF")
    decoded = decode({"image": [pgm_of_16_bits, tiff_of_32_bits]})
    assert decoded["image"].ravel().tolist() == [64, 7]
    for pixels in (np.full((1, 1), 300, np.int32), np.full((1, 1), 0.5, np.float32)):
        with pytest.raises(DataError, match="not all whole numbers from 0 to 255"):
            decode({"image": [encode_image(pixels, format="TIFF")]})
