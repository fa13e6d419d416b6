"""The native JPEG decoder against Pillow, on each instruction set."""

import random
import warnings

import numpy as np
import PIL.Image
import PIL.ImageFile
import pytest
import torch
from common import assert_same, create_exif, encode_image, make_noise, make_smooth_image
from hypothesis import given
from hypothesis import strategies as st
from jpeg_files import (
    SAMPLINGS,
    UNUSUAL_FACTORS,
    create_image,
    crop_region,
    decode_natively,
    decode_with_pillow,
    encode_jpeg,
    encode_with_factors,
    sample_region,
)

import torchaug_ext as T
from torchaug_ext._native.status import DecodeError

CONTENTS = ["noise", "binary", "scene", "flat", "mixed"]


def assert_regions_equal_pillows(contents, isa, count, reductions=(1, 2, 4, 8)):
    size, generator = decode_with_pillow(contents).shape[1:], random.Random(0)
    for reduction in (candidate for candidate in reductions if candidate <= min(size)):
        expected = decode_with_pillow(contents, reduction)
        regions = [(reduction, 0, 0, *expected.shape[1:])]
        for region in regions + [sample_region(generator, size, reduction) for _ in range(count)]:
            assert np.array_equal(decode_natively(contents, size, region, isa), crop_region(expected, region)), region


@given(
    content=st.sampled_from(CONTENTS),
    size=st.tuples(st.integers(1, 150), st.integers(1, 150)),
    sampling=st.sampled_from(SAMPLINGS),
    quality=st.integers(1, 100),
    restart_interval=st.sampled_from([0, 0, 1, 2, 7, 50]),
    optimize=st.booleans(),
)
def test_regions_equal_pillows(cpu_isa, content, size, sampling, quality, restart_interval, optimize):
    contents = encode_jpeg(create_image(content, *size), sampling, quality, restart_interval, optimize)
    assert_regions_equal_pillows(contents, cpu_isa, 3)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_narrow_images_equal_pillows(cpu_isa, sampling):
    for side in range(1, 19):
        for size in ((side, 19), (19, side)):
            assert_regions_equal_pillows(encode_jpeg(make_noise(3, *size), sampling), cpu_isa, 1)


@pytest.mark.parametrize("content", CONTENTS)
@pytest.mark.parametrize(
    "options", [("444", 100, 0, True), ("420", 75, 0, False), ("gray", 95, 1, True), ("422", 90, 61, False)]
)
def test_scans_of_many_chunks_equal_pillows(cpu_isa, content, options):
    assert_regions_equal_pillows(encode_jpeg(create_image(content, 901, 1003), *options), cpu_isa, 3, [1])


@pytest.mark.parametrize("factors", UNUSUAL_FACTORS)
def test_unusual_sampling_factors_equal_pillows(cpu_isa, factors):
    assert_regions_equal_pillows(encode_with_factors(*factors, 45, 71), cpu_isa, 10)


def test_16_bit_quantization_tables_equal_pillows(cpu_isa):
    assert_regions_equal_pillows(encode_image(make_noise(), qtables=[[3] * 32 + [300] * 32] * 2), cpu_isa, 3)


def test_photographs_equal_pillows(data_directory, cpu_isa):
    paths = sorted((data_directory / "imagenet").iterdir())[::4] + sorted((data_directory / "coco").rglob("*.jpg"))
    for path in [*paths, data_directory / "odd/pillow/sugarshack.mpo", data_directory / "odd/dali/440.jpg"]:
        assert_regions_equal_pillows(path.read_bytes(), cpu_isa, 2, [1, 4])


@pytest.mark.parametrize("orientation", range(2, 9))
def test_orientations_of_images_larger_than_a_tile(cpu_isa, orientation):
    image = T.EncodedImage(encode_image(make_noise(3, 131, 197), exif=create_exif(orientation)))
    assert image.open().tensor.ndim == 1
    assert_same(image.decode(), T.PILToTensor()(image.open_with_pillow()))


@pytest.mark.parametrize(
    "pipeline",
    [
        T.RandomResizedCrop(50),
        T.Resize(3),
        T.Resize(37, antialias=False),
        T.Resize((700, 90), "bicubic"),
        T.Compose([T.Resize((70, 70)), T.RandomCrop(50), T.RandomHorizontalFlip(1), T.RandomAutocontrast(1)]),
        T.Compose([T.RandomVerticalFlip(1), T.Resize(40)]),
        T.GaussianBlur(9),
    ],
)
def test_filter_of_a_large_region_equals_that_of_decoded_pixels(cpu_isa, pipeline):
    for options in (("420", 90), ("444", 90, 5)):
        contents = encode_jpeg(make_noise(3, 517, 431), *options)
        expected = pipeline(torch.from_numpy(decode_with_pillow(contents).copy()), seed=1)
        assert_same(pipeline(T.EncodedImage(contents), seed=1), expected)


VALID_JPEG = encode_jpeg(make_smooth_image(96, 128), "420", 95)
WITH_RESTARTS = encode_jpeg(make_smooth_image(96, 128), "420", 95, restart_interval=4)
MIDDLE = len(VALID_JPEG) // 2
DAMAGED = {
    "hole": VALID_JPEG[:MIDDLE] + VALID_JPEG[MIDDLE + 500 :],
    "repetition": VALID_JPEG[: MIDDLE + 500] + VALID_JPEG[MIDDLE:],
    "invalid code": VALID_JPEG[:MIDDLE] + b"\xff\0" * 6 + VALID_JPEG[MIDDLE:],
    "early end": VALID_JPEG[:MIDDLE] + b"\xff\xd9",
    "last block": VALID_JPEG[:-5] + b"\xff\xd9",
    "wrong restart marker": WITH_RESTARTS.replace(b"\xff\xd3", b"\xff\xd5", 1),
    "missing restart marker": WITH_RESTARTS.replace(b"\xff\xd3", b"", 1),
    "marker without an interval": VALID_JPEG[:MIDDLE] + b"\xff\xd0" + VALID_JPEG[MIDDLE:],
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damaged_file_gets_pillows_pixels_and_one_warning(kernel_backend, name, tmp_path):
    (path := tmp_path / "damaged.jpg").write_bytes(DAMAGED[name])
    images = [T.EncodedImage(source) for source in (VALID_JPEG, path, VALID_JPEG)]
    with pytest.warns(UserWarning, match=r"damaged image file .*damaged\.jpg") as caught:
        batch = T.Batched(T.RandomHorizontalFlip(1))(images)
    assert len(caught) == 1
    expected = np.stack([decode_with_pillow(contents) for contents in (VALID_JPEG, DAMAGED[name], VALID_JPEG)])
    assert_same(batch, torch.from_numpy(expected).flip(-1))


def test_any_flipped_bit_gives_pillows_pixels(cpu_isa):
    generator, warning_count = random.Random(0), 0
    for _ in range(100):
        contents = bytearray(VALID_JPEG)
        contents[offset := generator.randrange(700, len(contents) - 3)] ^= 1 << generator.randrange(8)
        if 0xFF in contents[offset - 1 : offset + 1]:
            continue
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert np.array_equal(T.EncodedImage(contents).decode(), decode_with_pillow(contents))
        warning_count += len(caught)
    assert warning_count > 0


def test_damaged_file_at_a_reduced_scale_stays_near_the_exact_result(kernel_backend):
    with pytest.warns(UserWarning, match="damaged"):
        reduced, exact = (T.Resize(8)(T.EncodedImage(DAMAGED["hole"], exact=is_exact)) for is_exact in (False, True))
    assert (reduced.float() - exact).abs().mean() < 1


def test_truncated_file_follows_pillows_setting(cpu_isa, monkeypatch):
    image = T.EncodedImage(VALID_JPEG[:MIDDLE])
    with pytest.raises(T.ImageFileError, match="truncated"):
        image.decode()
    monkeypatch.setattr(PIL.ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.warns(UserWarning, match="truncated"):
        assert np.array_equal(image.decode(), decode_with_pillow(image.source))


@pytest.mark.parametrize(
    "contents",
    [
        VALID_JPEG[:-2] + bytes(300) + b"\xff\xd9",
        VALID_JPEG[:-2] + b"\xff\xff\xff\xd9" + VALID_JPEG,
        WITH_RESTARTS.replace(b"\xff\xd3", b"\0\xff\xff\xd3"),
        WITH_RESTARTS[:-2] + b"\xff\xd3\xff\xd9",
    ],
    ids=["zeros", "fill bytes and a second image", "padded interval", "final restart marker"],
)
def test_padding_is_decoded_natively(cpu_isa, contents):
    assert_regions_equal_pillows(contents, cpu_isa, 5, [1])


def test_garbage_before_a_restart_marker_does_not_reach_the_next_block(cpu_isa):
    # With the standard tables: a DC code, 6 coefficients, 3 runs of 16 zeros, and a run past the block's end.
    bits = "00" + "001" * 6 + "11111111001" * 3 + "1111111111110101" + "1" + "11"
    garbage = int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
    contents = encode_jpeg(create_image("flat", 8, 24), "gray", 50, restart_interval=1)
    assert_regions_equal_pillows(contents.replace(b"\xff\xd0", garbage + b"\xff\xd0"), cpu_isa, 0, [1])


def test_out_of_range_coefficients_fall_back_to_pillow_without_a_warning(cpu_isa):
    contents = bytearray(encode_jpeg(make_noise(3, 16, 16), "gray", 100))
    table = contents.index(b"\xff\xdb") + 5
    contents[table : table + 64] = [200] * 64
    with pytest.raises(DecodeError, match="out of range"):
        decode_natively(contents, (16, 16), (1, 0, 0, 16, 16), cpu_isa)
    assert np.array_equal(T.EncodedImage(contents).decode(), decode_with_pillow(contents))
