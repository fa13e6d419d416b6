"""EncodedImage: regions, orientations, and unusual or damaged files."""

import io
import pickle
import random
import struct
import time

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import strategies
import torch
from common import (
    assert_same,
    create_exif,
    encode_image,
    make_noise,
    make_smooth_image,
    measure_differences,
    use_torch_backend,
)
from hypothesis import given
from hypothesis import strategies as st

import torchaug_ext as T
from torchaug_ext._native import cpu_library


def decode_with_pillow(source):
    with PIL.Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
        image = PIL.ImageOps.exif_transpose(image)
        return torch.from_numpy(np.array(image.convert("RGBA").convert("RGB"))).permute(2, 0, 1)


def encode_with_orientation(image, orientation, **options):
    return encode_image(image, exif=create_exif(orientation), **options)


class FixedCrop(T.Transform):
    def __init__(self, *rectangle):
        super().__init__()
        self.rectangle = rectangle

    def draw(self, draw):
        draw.crop(*self.rectangle)


def assert_regions_match(source, count):
    expected, generator = decode_with_pillow(source), random.Random(0)
    for _ in range(count):
        spans = []
        for side in expected.shape[1:]:
            start, end = sorted(generator.choice([0, side - 1, *[generator.randrange(side)] * 2]) for _ in range(2))
            spans.append((start, generator.choice([end - start + 1, 1])))
        (top, height), (left, width) = spans
        assert_same(
            FixedCrop(top, left, height, width)(T.EncodedImage(source)),
            expected[:, top : top + height, left : left + width],
        )


def test_this_build_decodes_natively():
    assert T.RandomCrop(4).plan(T.EncodedImage(encode_image(make_smooth_image()))).inputs[0].ndim == 1


@pytest.mark.parametrize(
    "options",
    [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"progressive": True}, {"restart_marker_blocks": 3}],
)
@pytest.mark.parametrize("shape", [(3, 67, 83), (3, 64, 96), (1, 33, 20), (3, 3, 5)])
def test_a_region_equals_the_slice_of_a_full_decode(shape, options):
    assert_regions_match(encode_image(make_noise(*shape), quality=90, **options), 60)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_orientation_is_equal_on_every_decoding_path(orientation, format, kernel_backend):
    source = encode_with_orientation(make_noise(3, 45, 70), orientation, format=format)
    image, expected = T.EncodedImage(source), decode_with_pillow(source)
    assert image.size == expected.shape[:0:-1] == tuple(T.functional.get_size(image)[::-1])
    assert_same(
        [image.decode(), use_torch_backend(T.Identity())(T.RGB()(image)), use_torch_backend(T.RGB())(image)],
        [expected] * 3,
    )
    assert_regions_match(source, 8)
    assert_same(
        T.EncodedImage(source, apply_exif_orientation=False).decode(),
        decode_with_pillow(encode_with_orientation(make_noise(3, 45, 70), 1, format=format)),
    )


def test_xmp_orientation_is_applied():
    source = encode_image(make_noise(3, 20, 30), xmp=b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>')
    assert_same(T.EncodedImage(source).decode(), decode_with_pillow(source))
    assert T.EncodedImage(source).size == (20, 30)


def test_unusual_files_match_pillow(data_directory, kernel_backend):
    paths = sorted(
        path for path in (data_directory / "odd").glob("*/*") if T.EncodedImage(path).decode().dtype is torch.uint8
    )
    assert len(paths) > 25
    for path in paths:
        assert_regions_match(path, 3)
    batch = T.Batched(T.CenterCrop(16))(list(map(T.EncodedImage, paths)))
    assert_same(batch, T.Batched(T.CenterCrop(16))(list(map(decode_with_pillow, paths))))


@given(strategies.pipelines, strategies.sizes, st.integers(1, 8), strategies.seeds)
def test_any_pipeline_equals_its_result_on_decoded_pixels(kernel_backend, steps, size, orientation, seed):
    source, pipeline = encode_with_orientation(make_smooth_image(*size), orientation), T.Compose(steps)
    assert_same(
        pipeline(T.EncodedImage(source), seed=seed),
        T.Compose([T.RGB(), *steps])(decode_with_pillow(source), seed=seed),
    )


def get_reductions(pipeline, image):
    return [region[1] for region in cpu_library.find_file_regions(pipeline.plan(image, seed=0))]


def test_the_scale_is_reduced_only_while_three_times_the_output_is_left():
    source = encode_image(make_smooth_image(480, 500))
    image = T.EncodedImage(source, exact=False)
    assert [get_reductions(T.Resize((side, side)), image) for side in (81, 80, 41, 40, 20, 2)] == [
        [1],
        [2],
        [2],
        [4],
        [8],
        [8],
    ]
    for pipeline in (
        T.Resize(20, "nearest"),
        T.Resize(20, antialias=False),
        T.Resize((20, 400)),
        T.Views([T.Resize(20), T.CenterCrop(9)]),
    ):
        assert get_reductions(pipeline, image) == [1]
    assert get_reductions(T.Resize(20), T.EncodedImage(source)) == [1]


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_reduced_scale_changes_photographs_by_less_than_a_level(photographs, orientation, kernel_backend):
    for seed, pil_image in enumerate(photographs[:6]):
        source = encode_with_orientation(T.PILToTensor()(pil_image.resize((1203, 905))), orientation, quality=92)
        for side in (24, 60, 100):
            pipeline = T.Compose([T.RandomHorizontalFlip(), T.RandomResizedCrop(side, (0.5, 1))])
            assert get_reductions(pipeline, T.EncodedImage(source, exact=False))[0] > 1
            results = (pipeline(T.EncodedImage(source, exact=exact), seed=seed) for exact in (False, True))
            assert measure_differences(*results).mean() < 1


def test_views_share_one_decode_and_external_code_gets_pixels():
    image = T.EncodedImage(encode_image(make_smooth_image()))
    assert sum(step.op is T.Op.DECODE for step in T.presets.dino_multicrop().plan(image).steps()) == 1
    assert_same(T.Compose([lambda pixels: pixels + 1])(pickle.loads(pickle.dumps(image))), image.decode() + 1)
    assert_same([T.Identity()(image), T.Batched(T.Compose([]))([image] * 3)[2]], [image.decode()] * 2)
    assert_same(T.ToTensor()(image), image.decode() * (1 / 255))
    assert T.Batched(T.Resize((4, 4)))([image, make_smooth_image()]).shape == (2, 3, 4, 4)


VALID_JPEG = encode_image(make_noise(3, 120, 90), quality=90)
DAMAGED = {
    "half.jpg": (VALID_JPEG[: len(VALID_JPEG) // 2], "truncated"),
    "end.jpg": (VALID_JPEG[:-3], "truncated"),
    "header.jpg": (VALID_JPEG[:100], ""),
    "progressive.jpg": (encode_image(make_noise(3, 120, 90), progressive=True)[:-500], ""),
    "half.png": (encode_image(make_noise(), "PNG")[:2000], "truncated"),
    "empty.jpg": (b"", "empty"),
    "page.jpg": (b"<html>Not found</html>", "not an image"),
    "missing.jpg": (None, "No such file"),
}


@pytest.mark.parametrize(("name", "backend"), [(name, None) for name in DAMAGED] + [("half.jpg", "torch")])
def test_damaged_file_is_named_regardless_of_the_crop(name, backend, tmp_path):
    contents, reason = DAMAGED[name]
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    valid_image, crop = (
        T.EncodedImage(VALID_JPEG + b"trailing bytes"),
        T.Batched(T.Compose([FixedCrop(0, 0, 8, 8)], backend=backend)),
    )
    with pytest.raises(T.ImageFileError, match=rf"{name}: .*{reason if not backend else ''}.*\(sample 1\)"):
        crop([valid_image, T.EncodedImage(tmp_path / name), valid_image])
    assert_same(crop([valid_image, valid_image])[1], decode_with_pillow(VALID_JPEG)[:, :8, :8])


def test_oversized_header_is_rejected():
    offset = VALID_JPEG.index(b"\xff\xc0") + 5
    with pytest.raises(T.ImageFileError, match="pixels"):
        T.Resize(8)(T.EncodedImage(VALID_JPEG[:offset] + struct.pack(">2H", 60000, 60000) + VALID_JPEG[offset + 4 :]))
    with pytest.raises(T.ImageFileError, match="pixels"):
        T.Resize(8)(T.EncodedImage(b"P6 60000 60000 255 "))


@pytest.mark.filterwarnings("ignore:damaged image file")
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2, "subsampling": 1}])
def test_mutated_files_never_crash_or_hang(options):
    original, generator, outcomes = (
        encode_with_orientation(make_smooth_image(40, 56), 6, **options),
        random.Random(1),
        set(),
    )
    for seed in range(400):
        mutated = bytearray(original)
        for _ in range(generator.randint(1, 4)):
            offset = generator.randrange(2, len(mutated) if seed % 2 else 700)
            mutated[offset : offset + generator.choice([1, 1, 1, 0, 9])] = [
                generator.choice([0, 255, generator.randrange(256)])
            ]
        start = time.process_time()
        try:
            outcomes.add(T.RandomResizedCrop(4)(T.EncodedImage(mutated), seed=seed).shape)
        except T.ImageFileError:
            outcomes.add("rejected")
        assert time.process_time() - start < 20
    assert outcomes == {(3, 4, 4), "rejected"}


def test_without_the_library_pillow_decodes(monkeypatch, tmp_path):
    monkeypatch.setattr(cpu_library, "list_isas", list)
    (path := tmp_path / "image.jpg").write_bytes(encode_with_orientation(make_noise(), 6))
    assert T.EncodedImage(path).open().tensor.ndim == 3
    assert_regions_match(path, 3)
