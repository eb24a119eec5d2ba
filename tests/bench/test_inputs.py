import io

import numpy as np
import pytest
from PIL import Image

from tests.support.documents import heic
from vlm.bench import Pictures


def regions(jpeg):
    """The 64-pixel squares of a picture, after a server has halved it."""
    pixels = np.asarray(Image.open(io.BytesIO(jpeg)).reduce(2))
    assert pixels.shape == (256, 512, 3)
    return [pixels[y : y + 32, x : x + 32].tobytes() for y in range(0, 256, 32) for x in range(0, 512, 32)]


@pytest.mark.parametrize("flat_colour", [None, "white", "black"])
def test_no_region_repeats_within_a_run_or_across_runs(tmp_path, flat_colour):
    photo = flat_colour and tmp_path / "flat.png"
    if photo:
        Image.new("RGB", (300, 400), flat_colour).save(photo)
    run, other_run = Pictures(photo=photo), Pictures(photo=photo)
    seen = [region for jpeg in (run.jpeg(), run.jpeg(), other_run.jpeg()) for region in regions(jpeg)]
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PDF", "HEIC"])
def test_pictures_still_show_the_photo(tmp_path, kind):
    pink, path = Image.new("RGB", (300, 400), (200, 30, 90)), tmp_path / "pink"
    if kind == "HEIC":
        path.write_bytes(heic(pink))
    else:
        pink.save(path, kind)
    pixels = np.asarray(Image.open(io.BytesIO(Pictures((64, 48), path).jpeg())), int)
    assert np.abs(pixels - (200, 30, 90)).max() < 16
