import numpy as np
import pytest
from PIL import Image
from transformers import AutoImageProcessor, Qwen2VLImageProcessorPil

from tests.support.photos import noise
from vlm import ConfigError, RequestError
from vlm.media.geometry import BoundedArea, MistralPatchRows, PatchRows, Slots, SquareTiles

FILTER = Image.Resampling.BICUBIC
SQUARES, ROWS = SquareTiles(2048, 512, 64, True, FILTER), PatchRows(1024, 16, FILTER)
AREA = BoundedArea(256**2, 1024**2, None, 32, FILTER)
SIZES = [(1, 1), (40, 3), (4, 10000), (3000, 17), (250, 260), (513, 511), (640, 480), (4000, 3000)]


def tokens(geometry, size):
    return sum(run.count for run in geometry.layout(*size) if isinstance(run, Slots))


def edge(length):
    return {"size": {"longest_edge": length}}


@pytest.mark.parametrize(
    "geometry",
    [SQUARES, ROWS, MistralPatchRows(1540, 28, FILTER), AREA, BoundedArea(256**2, 4096**2, 300, 32, FILTER)],
)
def test_low_detail_is_fewer_tokens_and_never_more(geometry):
    low = geometry.low_detail()
    assert all(0 < tokens(low, size) <= tokens(geometry, size) for size in SIZES)
    assert 3 * tokens(low, (4000, 3000)) <= tokens(geometry, (4000, 3000))


def test_settings_and_detail_are_in_the_cache_key(tokenizing, tiny_vision_model):
    tokenize, image = tokenizing(tiny_vision_model), noise(200, 150)
    both = tokenize(image, {"url": image, "detail": "low"})
    assert both.image_tokens[0] > both.image_tokens[1] and len(both.decode_seconds) == 2
    assert sum(both.image_tokens) == sum(len(span.slots) for span in both.prompt.spans)
    processor = AutoImageProcessor.from_pretrained(tiny_vision_model, backend="pil")
    for length in (100, 65):
        expected = processor([image], do_rescale=False, do_normalize=False, **edge(length)).pixel_values[0]
        tiles = [span.tile for span in tokenize(image, settings=edge(length)).prompt.spans]
        assert b"".join(tile.pixels for tile in tiles) == np.moveaxis(expected, -3, -1).astype(np.uint8).tobytes()
    assert not tokenize(image, settings={}).decode_seconds


@pytest.mark.parametrize(
    "settings",
    [
        {"max_pixels": 40_000},
        {"min_pixels": 1024, "max_pixels": 9000},
        {"size": {"shortest_edge": 5000, "longest_edge": 90_000}},
        {"size": {"shortest_edge": 5000, "longest_edge": 90_000}, "max_pixels": 20_000},
    ],
    ids=str,
)
def test_areas_equal_the_reference(settings):
    bounds = {"size": {"shortest_edge": AREA.min_pixels, "longest_edge": AREA.max_pixels}} | settings
    reference = Qwen2VLImageProcessorPil(patch_size=16, **bounds)
    for size in [(40, 30), (97, 95), (640, 480)]:
        assert 4 * tokens(AREA.with_settings(settings), size) == reference([noise(*size)]).image_grid_thw.prod()


def test_min_pixels_cannot_round_past_the_limit():
    geometry = AREA.with_settings({"min_pixels": AREA.max_pixels})
    assert all(tokens(geometry, size) <= 1024 for size in SIZES)


@pytest.mark.parametrize(
    ("geometry", "settings", "named"),
    [
        (ROWS, [], "must be an object"),
        (ROWS, {"max_pixels": 9}, "max_pixels is not supported; this model takes size.longest_edge"),
        (ROWS, {"size": {"height": 9}}, "size.height"),
        (ROWS, {"\ud800": 1}, "ud800"),
        *((ROWS, edge(bad), "longest_edge must be an integer from 1 to 1024") for bad in (0, 1025, True, 9.5, "9")),
        (SQUARES, edge(2049), "to 2048"),
        (SQUARES, {"do_image_splitting": "no"}, "do_image_splitting"),
        (SQUARES, {"max_image_size": {"longest_edge": 364}}, "must be 512"),
        (AREA, {"max_pixels": 1024**2 + 1}, "max_pixels"),
        (AREA, {"min_pixels": 9000, "max_pixels": 8000}, "min_pixels"),
    ],
)
def test_other_keys_and_values_are_refused_by_name(geometry, settings, named):
    with pytest.raises(RequestError, match=named) as caught:
        geometry.with_settings(settings)
    assert caught.value.param == "mm_processor_kwargs"


def test_a_requests_keys_win_within_the_operators_limit(tokenizing, tiny_idefics3):
    image = noise(300, 300)
    tokenize = tokenizing(max_image_edge=64, mm_processor_kwargs=edge(32))
    assert [tokenize(image, settings=settings).image_tokens for settings in (None, edge(64))] == [[4], [16]]
    with pytest.raises(RequestError, match="1 to 64"):
        tokenize(image, settings=edge(65))
    with pytest.raises(ConfigError, match="1 to 128"):
        tokenizing(mm_processor_kwargs=edge(129))
    tokenize = tokenizing(tiny_idefics3, mm_processor_kwargs=edge(256) | {"do_image_splitting": False})
    assert tokenize(image).image_tokens == [4]
    assert tokenize(image, settings={"do_image_splitting": True}).image_tokens == [17 * 4]
