"""Mutated JPEG files against Pillow. `make fuzz` runs many more of them under the sanitizers."""

import collections
import io
import os
import random
import time

import numpy as np
import PIL.Image
import pytest
import torch
from common import encode_image, make_smooth_image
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

from torchaug_ext._native import file_reader
from torchaug_ext._native.status import DecodeError

INPUT_COUNT = int(os.environ.get("TORCHAUG_EXT_FUZZ_INPUTS", 2000))
FIRST_SEED = int(os.environ.get("TORCHAUG_EXT_FUZZ_SEED", 0))
TIMEOUT_SECONDS = 5


@pytest.fixture(scope="module")
def corpus():
    generator, originals = random.Random(0), []
    for index in range(200):
        content = generator.choice(["noise", "binary", "scene", "scene", "flat", "mixed"])
        max_side = 700 if index % 100 == 0 else 200 if index % 10 == 0 else 70
        size = [generator.randint(max_side - 69, max_side) for _ in range(2)]
        options = generator.randint(5, 100), generator.choice([0, 0, 0, 1, 3, 20]), generator.random() < 0.5
        originals.append(encode_jpeg(create_image(content, *size, index), generator.choice(SAMPLINGS), *options))
    originals += [encode_with_factors(*factors, 30, 45) for factors in UNUSUAL_FACTORS]
    exif = PIL.Image.Exif()
    exif.update({0x112: 6, 0x10F: "camera", 0x11A: 72.0, 0x128: 2})
    photoshop = b"\xff\xed\0\x20Photoshop 3.0\x008BIM\4\4\0\0\0\0\0\4data"
    adobe = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\1"
    for metadata in (
        {"exif": exif, "xmp": b'<a tiff:Orientation="3"/>'},
        {"xmp": b'<a tiff:Orientation="1"/>'},
        {"icc_profile": b"profile"},
    ):
        contents = encode_image(make_smooth_image(16, 24), optimize=True, **metadata)
        originals += [contents, contents[:2] + photoshop + adobe + contents[20:]] * 3  # the second has no JFIF segment
    return originals


def mutate(original, generator):
    contents = bytearray(original)
    scan_start = original.rindex(b"\xff\xda") + 10
    for _ in range(generator.choice([1, 1, 1, 2, 3, 8])):
        low, high = generator.choice([(2, scan_start), (scan_start, len(contents)), (scan_start, len(contents))])
        offset = min(generator.randint(*sorted((low, high))), len(contents) - 1)
        length = generator.choice([1, 1, 2, 5, 40])
        match generator.randrange(10):
            case 0 | 1 | 2 | 3:
                contents[offset] ^= 1 << generator.randrange(8)
            case 4:
                contents[offset] = generator.choice([0, 1, 0x11, 0x22, 0x7F, 0xFF])
            case 5:
                contents[offset : offset + length] = generator.randbytes(length)
            case 6:
                contents[offset : offset + length] = b"\0"
            case 7:
                source = generator.randrange(len(contents))
                contents[offset:offset] = contents[source : source + length]
            case 8:
                contents[offset:offset] = bytes([0xFF, generator.choice([0, 0xFF, *range(0xD0, 0xDB)])]) * length
            case 9:
                contents[offset:] = generator.choice([b"\0", b"\xff", b"\xff\xd9", b"\xff\xd9"])
    return bytes(contents)


def check_input(contents, generator, isa):
    """Return the outcome. Whatever the native decoder accepts, Pillow must decode to the same pixels."""
    headers = file_reader.read_jpeg_headers([torch.tensor(np.frombuffer(contents, np.uint8))])
    *size, orientation = (column[0] for column in headers)
    if not size[0]:
        return "unsupported header"
    try:
        with PIL.Image.open(io.BytesIO(contents)) as image:
            if orientation:
                expected_orientation = image.getexif().get(0x112)
                assert orientation == (expected_orientation if expected_orientation in range(2, 9) else 1)
    except (OSError, SyntaxError):
        assert not orientation
        return "invalid metadata"
    reduction = generator.choice([1, 1, 1, 1, 1, 2, 4, 8]) if min(size) >= 8 else 1
    region = sample_region(generator, size, reduction)
    try:
        actual = decode_natively(contents, size, region, isa)
    except DecodeError:
        return "rejected scan"
    assert np.array_equal(actual, crop_region(decode_with_pillow(contents, reduction), region))
    return "decoded"


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_mutated_files_are_rejected_or_equal_pillows(cpu_isa, corpus):
    outcomes = collections.Counter()
    for seed in range(FIRST_SEED, FIRST_SEED + INPUT_COUNT):
        generator, start = random.Random(f"{cpu_isa} {seed}"), time.thread_time()
        try:
            outcomes[check_input(mutate(generator.choice(corpus), generator), generator, cpu_isa)] += 1
            assert time.thread_time() - start < TIMEOUT_SECONDS
        except Exception as error:
            error.add_note(f"TORCHAUG_EXT_FUZZ_SEED={seed} reproduces this")
            raise
    print(dict(outcomes))
    assert min(outcomes[name] for name in ("unsupported header", "rejected scan", "decoded")) >= INPUT_COUNT // 20
