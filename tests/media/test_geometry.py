import random

import numpy as np
import pytest
from PIL import Image
from transformers import Idefics3ImageProcessorPil, PixtralImageProcessorPil

from tests.support.photos import noise
from vlm.media.geometry import PatchRows, Slots, SquareTiles

RAW_PIXELS = {"do_rescale": False, "do_normalize": False}


def sizes(*edges):
    rng = random.Random(0)
    near = [max(1, edge * times + offset) for edge in edges for times in (1, 2, 3) for offset in (-1, 0, 1)]
    return [(1, 1), (40, 3), (3, 3), (3, 40), *((rng.choice(near), rng.choice(near)) for _ in range(25))]


def pixels(tile):
    return np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, 3).transpose(2, 0, 1)


def slot_counts(layout):
    runs = [piece for piece in layout if isinstance(piece, Slots)]
    return [sum(run.count for run in runs if run.tile == tile) for tile in range(runs[-1].tile + 1)]


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("longest_edge", [20, 32, 33, 65, 96, 127])
def test_square_tiles_equal_the_reference(longest_edge, split):
    geometry = SquareTiles(longest_edge, 32, 4, split, Image.Resampling.LANCZOS)
    reference = Idefics3ImageProcessorPil(
        size={"longest_edge": longest_edge}, max_image_size={"longest_edge": 32}, do_image_splitting=split, **RAW_PIXELS
    )
    for size in sizes(32, longest_edge):
        image = noise(*size)
        expected = reference([image], input_data_format="channels_last", return_row_col_info=True)
        np.testing.assert_array_equal([pixels(tile) for tile in geometry.cut(image)], expected.pixel_values[0], size)
        layout, rows, columns = geometry.layout(*size), expected.rows[0][0], expected.cols[0][0]
        assert slot_counts(layout) == [4] * (rows * columns + 1)
        assert not rows or layout[-5].endswith(f"<row_{rows}_col_{columns}>")


def test_square_tiles_stop_at_the_references_largest_edge():
    reference = Idefics3ImageProcessorPil(
        size={"longest_edge": 5000}, max_image_size={"longest_edge": 64}, **RAW_PIXELS
    )
    tiles = SquareTiles(5000, 64, 4, True, Image.Resampling.LANCZOS).cut(noise(500, 7))
    np.testing.assert_array_equal([pixels(tile) for tile in tiles], reference([noise(500, 7)]).pixel_values[0])


@pytest.mark.parametrize("patch", [14, 16])
@pytest.mark.parametrize("longest_edge", [16, 49, 64, 101])
def test_patch_rows_equal_the_reference(longest_edge, patch):
    geometry = PatchRows(longest_edge, patch, Image.Resampling.BICUBIC)
    reference = PixtralImageProcessorPil(size={"longest_edge": longest_edge}, patch_size=patch, **RAW_PIXELS)
    for size in sizes(patch, longest_edge):
        if min(size) * longest_edge < max(size):  # the reference rounds such a side to zero
            continue
        image = noise(*size)
        expected = reference([image], input_data_format="channels_last").pixel_values[0]
        np.testing.assert_array_equal(pixels(*geometry.cut(image)), expected, size)
        rows, columns = (side // patch for side in expected.shape[1:])
        layout = geometry.layout(*size)
        assert layout == [Slots(0, columns), "[IMG_BREAK]"] * (rows - 1) + [Slots(0, columns), "[IMG_END]"]


@pytest.mark.parametrize("size", [(4, 10000), (10000, 4)])
def test_no_side_rounds_to_zero(size):
    square = SquareTiles(128, 32, 4, True, Image.Resampling.LANCZOS)
    assert len(square.cut(noise(*size))) == len(slot_counts(square.layout(*size))) == 5
    rows = PatchRows(128, 16, Image.Resampling.BICUBIC)
    [tile] = rows.cut(noise(*size))
    assert sorted([tile.width, tile.height]) == [16, 128]
    assert slot_counts(rows.layout(*size)) == [8]
