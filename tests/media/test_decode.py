import base64
import io
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.photos import noise
from vlm import RequestError
from vlm.media.documents import Document, is_document
from vlm.media.images import LazyImage


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def opened(source):
    if isinstance(source, bytes) and is_document(source):
        return Document(source, "image", most=1).pages()[0]
    return LazyImage(source, "image")


def decoded(source):
    return np.asarray(opened(source).decode())


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_turned_upright_before_sizing(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(noise(12, 20), kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    for source in (data, Image.open(io.BytesIO(data))):
        assert opened(source).size == ((20, 12) if orientation > 4 else (12, 20))
        np.testing.assert_array_equal(decoded(source), expected)


def test_damaged_metadata_is_ignored():
    np.testing.assert_array_equal(decoded(saved(noise(5, 7), exif=b"Exif\0\0nonsense")), noise(5, 7))


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "PNG", {}, (255, 127, 127)),
        ("LA", (0, 0), "PNG", {}, (255, 255, 255)),
        ("P", 0, "PNG", {"transparency": 0}, (255, 255, 255)),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("I;16", 100 * 257, "PNG", {}, (100, 100, 100)),
        ("I;16", 200, "PNG", {}, (1, 1, 1)),
        ("I;16", 200, "PNG", {"transparency": 200}, (255, 255, 255)),
        ("F", 0.2, "TIFF", {}, (51, 51, 51)),
        ("1", 1, "PNG", {}, (255, 255, 255)),
        ("L", 9, "BMP", {}, (9, 9, 9)),
        ("CMYK", (255, 0, 0, 0), "JPEG", {}, (0, 255, 255)),
        ("RGB", "red", "GIF", {"save_all": True, "append_images": [Image.new("RGB", (3, 3), "blue")]}, (255, 0, 0)),
    ],
)
def test_every_mode_looks_as_in_a_viewer(mode, colour, kind, options, expected):
    pixels = decoded(saved(Image.new(mode, (3, 3), colour), kind, **options))
    np.testing.assert_array_equal(pixels, np.full((3, 3, 3), expected))


def test_every_spelling_of_a_source_gives_the_same_pixels(tmp_path):
    data = saved(noise(9, 7)) + b"\0"
    text = base64.b64encode(data).decode()
    (tmp_path / "image").write_bytes(data)
    for source in (
        tmp_path / "image",
        bytearray(data),
        f"data:image/jpeg;base64,{text}",
        f" DATA:;charset=utf-8;BASE64,{text.rstrip('=')}\n",
        f"data:image/png;base64,{base64.encodebytes(data).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(data).decode()}",
        f"data:image/png;base64,{quote(text, safe='')}",
        f"data:image/png,{quote(data)}",
    ):
        np.testing.assert_array_equal(decoded(source), noise(9, 7))


def declaring(edge):
    data = saved(noise(1, 1))
    header = b"IHDR" + struct.pack(">II", edge, edge) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "empty"),
        (b"plain text", "not an image"),
        (saved(noise(64, 64))[:2000], "truncated"),
        (saved(noise(64, 64), "JPEG")[:1500], "truncated"),
        (saved(noise(4, 4), "EPS"), "EPS"),
        (b"\0\0\0\x18ftypheic\0\0\0\0", "HEIC"),
        (declaring(30000), "pixels"),
        (declaring(9000), "9000x9000"),
        (Image.new("RGB", (0, 4)), "0x4"),
        ("data:image/png;base64,$$$$", "base64"),
        ("data:image/png;base64", "comma"),
        ("data:,\ud800", "corrupt"),
        ("https://example.invalid/cat.png", "send a data URL"),
        (7, "not int"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_a_bad_image_is_refused_with_its_cause(source, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        decoded(source)
    assert caught.value.param == "image"


def test_an_image_whose_file_was_closed_says_so():
    with Image.open(io.BytesIO(saved(noise(4, 4)))) as image:
        pass
    with pytest.raises(RequestError, match="file was closed"):
        decoded(image)


def test_a_string_never_names_a_file(tmp_path):
    noise(4, 4).save(path := tmp_path / "image.png")
    for source in (str(path), path.as_uri()):
        with pytest.raises(RequestError, match="send a data URL"):
            decoded(source)


def test_keys_cover_shape_and_palette():
    grey = Image.new("P", (32, 128))
    red = grey.copy()
    red.putpalette([255, 0, 0])
    assert len({LazyImage(image, "image").key for image in (grey, grey.copy(), red, Image.new("P", (128, 32)))}) == 3


def test_transparency_is_flattened_alike_in_every_band():
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(1500, 1500, 4), dtype=np.uint8))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    np.testing.assert_array_equal(decoded(image), expected)


def test_a_data_url_of_many_pieces():
    data = saved(image := noise(300, 300))
    text = base64.encodebytes(data).decode()
    np.testing.assert_array_equal(decoded(f"data:;base64,{quote(text, safe='')}"), image)
    with pytest.raises(RequestError, match="not valid base64"):
        decoded(f"data:;base64,{'AA==':{2**16}}{text}")


def test_numpy_arrays():
    pixels = np.asarray(noise(9, 7))
    for array in (pixels, pixels.transpose(2, 0, 1), np.dstack([pixels, np.full((7, 9), 255, np.uint8)])):
        np.testing.assert_array_equal(decoded(array), pixels)
    for grey in (pixels[..., 0], pixels[..., :1]):
        np.testing.assert_array_equal(decoded(grey), pixels[..., [0, 0, 0]])
    for bad in (pixels / 255, pixels[None], pixels[..., :2]):
        with pytest.raises(RequestError, match="an array must be uint8"):
            decoded(bad)
