"""Grids, pixels and the forms that an image comes in."""

import hashlib
import random

import numpy as np
import pytest
import torch
from PIL import Image
from support import PeakMemory, assert_close, picture

from nemotron_h_vl import NemotronNanoVLV2ImageProcessor
from nemotron_h_vl.nano.tiling import choose_grid


@pytest.mark.parametrize(
    ("size", "grid", "tiles"),
    [
        ((724, 724), (1, 1), 1),
        ((725, 725), (2, 2), 5),
        ((1087, 1087), (3, 3), 10),
        ((1024, 512), (2, 1), 3),
        ((640, 480), (4, 3), 13),
        ((1920, 1080), (4, 2), 9),
        ((481, 202), (5, 2), 11),
        ((1178, 1779), (2, 3), 7),
        ((1, 1), (1, 1), 1),
        ((20000, 2), (12, 1), 13),
    ],
)
def test_published_grids(size, grid, tiles):
    assert choose_grid(*size, tile_size=512, max_tiles=12) == grid
    assert NemotronNanoVLV2ImageProcessor().count_image_tokens(*size) == 256 * tiles


def test_one_tile_has_the_digest_that_vllm_metal_records_for_the_published_processor():
    image = Image.fromarray(np.random.default_rng(11).integers(0, 256, (512, 512, 3), dtype=np.uint8))
    pixels = NemotronNanoVLV2ImageProcessor()(image, return_tensors="pt").pixel_values
    assert hashlib.sha256(pixels.bfloat16().view(torch.int16).numpy()).hexdigest().startswith("392ed61fe22d2685")


@pytest.mark.parametrize("use_thumbnail", [True, False])
def test_tiles_equal_pillows_bicubic_resize_in_floats(use_thumbnail):
    image, processor = picture(0, 250, 170), NemotronNanoVLV2ImageProcessor(64, 6, use_thumbnail)

    def resized(size):
        planes = [np.array(band.convert("F").resize(size, Image.Resampling.BICUBIC)) for band in image.split()]
        return ((np.stack(planes, axis=-1) / 255 - processor.norm_mean) / processor.norm_std).transpose(2, 0, 1)

    want = [resized((192, 128))[:, y : y + 64, x : x + 64] for y in (0, 64) for x in (0, 64, 128)]
    want += [resized((64, 64))] * use_thumbnail
    output = processor(image, return_tensors="pt")
    assert (output.pixel_values.dtype, output.num_patches.tolist()) == (torch.float32, [len(want)])
    assert_close(output.pixel_values, torch.from_numpy(np.stack(want)))


@pytest.mark.parametrize("limit", [1, 2, 5, 6, 7, 12, 13, 24, 40])
def test_counts_equal_what_is_made_and_no_image_beats_the_largest(processor, limit):
    rng, processor.max_num_tiles = random.Random(limit), limit
    largest = processor.largest_image_size()
    assert processor.count_image_tokens(*largest) == 4 * (limit + (limit > 1))
    for size in [largest, *((rng.randint(1, 600), rng.randint(1, 600)) for _ in range(8))]:
        made = processor(Image.new("RGB", size), "<image>").input_ids[0].count(processor.image_token_id)
        assert made == processor.count_image_tokens(*size) <= processor.count_image_tokens(*largest)
    assert processor.count_image_tokens(*processor.largest_image_size(3), max_num_tiles=3) == 16


def test_the_tiles_of_a_batch_are_not_held_twice():
    images = [picture(seed, 160, 120) for seed in range(5)]
    with PeakMemory() as memory:
        pixels = NemotronNanoVLV2ImageProcessor(image_size=64)(images, return_tensors="pt").pixel_values
    assert memory.peak <= 1.2 * pixels.nbytes


def test_a_page_whose_grid_changes_when_exif_turns_it():
    image_processor = NemotronNanoVLV2ImageProcessor(image_size=32)
    upright = [picture(0, 210, 297), picture(1, 30, 30), picture(2, 297, 210)]
    stored = [image.transpose(Image.Transpose.ROTATE_90) for image in upright]
    for image in stored:
        image.getexif()[0x0112] = 6
    got = image_processor(stored)
    assert got.num_patches == [7, 1, 13]
    assert torch.equal(got.pixel_values, image_processor(upright).pixel_values)
