"""Under Mistral's tokenizer, images are sized and resized as mistral-common does it."""

import numpy as np
import pytest
from mistral_common.protocol.instruct.chunk import ImageChunk
from mistral_common.tokens.tokenizers import image as reference
from PIL import Image

from tests.support.photos import noise, photo
from vlm.media import cubic
from vlm.media.geometry import MistralPatchRows, Slots

MODELS = {"pixtral": (16, 1024, 1), "mistral3": (14, 1540, 2)}


@pytest.fixture(params=MODELS)
def both(request):
    patch, edge, merge = MODELS[request.param]
    theirs = reference.ImageEncoder(reference.ImageConfig(patch, edge, merge), reference.SpecialImageIDs(10, 12, 13))
    return MistralPatchRows(edge, patch * merge, Image.Resampling.BICUBIC), theirs


def test_the_grids_are_equal(both):
    class Sized:
        size = 0, 0

    ours, theirs = both
    sizes = np.random.default_rng(0).integers(1, 5000, (5000, 2)).tolist()
    for Sized.size in [*sizes, *((2048, side) for side in range(1, 200)), (1, 1), (1, 9000), (1024, 1024), (1541, 28)]:
        rows = [piece.count for piece in ours.layout(*Sized.size) if isinstance(piece, Slots)]
        assert (rows[0], len(rows)) == theirs._image_to_num_tokens(Sized), Sized.size


@pytest.mark.parametrize("name", ["chelsea", "astronaut", "page", "large", "noise", "dot"])
def test_the_pixels_are_mistral_commons_rounded_to_bytes(both, name):
    ours, theirs = both
    made = {
        "large": lambda: photo("coffee").resize((2311, 1207)),
        "noise": lambda: noise(1700, 333),
        "dot": lambda: noise(1, 2),
    }
    image = made[name]() if name in made else photo(name)
    [tile] = ours.cut(image)
    pixels = np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, 3)
    normalised = theirs(ImageChunk(image=image)).image.transpose(1, 2, 0)
    expected = 255 * (normalised * reference.DATASET_STD + reference.DATASET_MEAN)
    # Half a level is the rounding, and the rest is float32. Bytes cannot hold the filter's overshoot at sharp edges.
    assert np.abs(pixels - expected.clip(0, 255)).max() < 0.501


def test_an_install_without_a_compiler_gives_the_same_bytes(monkeypatch):
    random = np.random.default_rng(0)
    sizes = [(1680, 2240, 768, 1024), (1, 1, 16, 16), (40_000, 3, 1024, 16), *random.integers(1, 300, (30, 4)).tolist()]
    cases = [(noise(*size[:2]), *size[2:]) for size in sizes]
    assert cubic._library(), "the native library was not built"
    native = [cubic.resize_cubic(*case) for case in cases]
    monkeypatch.setattr(cubic, "_library", lambda: None)
    assert [cubic.resize_cubic(*case) == each for case, each in zip(cases, native, strict=True)] == [True] * len(cases)
