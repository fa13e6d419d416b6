"""EncodedImage: bit depth, bands, metadata, errors and supplied pixels."""

import io
import pickle
import struct
import threading
import warnings

import cv2
import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps
import pytest
import torch
from common import assert_same, create_exif, encode_image, make_noise, make_smooth_image, to_pil, use_torch_backend
from torch.utils.data import DataLoader, Subset
from torchvision import tv_tensors

import torchaug_ext as T
from torchaug_ext._sample import files
from torchaug_ext._sample.pillow_decoder import PillowDecoder

LEVELS_16_BIT = np.random.default_rng(0).integers(0, 65536, (9, 14, 4), np.uint16)


def save_array(array, format, **options):
    PIL.Image.fromarray(array).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def encode_with_opencv(extension, rgba, *parameters):
    return cv2.imencode(extension, rgba[..., [2, 1, 0, 3][: rgba.shape[2]]], parameters)[1].tobytes()


def decode_upright(contents):
    with warnings.catch_warnings(action="ignore"), PIL.Image.open(io.BytesIO(contents)) as image:
        return T.PILToTensor()(PIL.ImageOps.exif_transpose(image).convert("RGB"))


@pytest.mark.parametrize(
    ("format", "dtype"),
    [("PNG", np.uint16), ("PPM", np.uint16), ("TIFF", np.uint16), ("TIFF", np.int32), ("TIFF", np.float32)],
)
def test_gray_files_keep_their_dtype(format, dtype):
    values = np.array([[1000, 1001, 40000]], dtype)
    image, expected = T.EncodedImage(save_array(values, format)), torch.from_numpy(values).expand(3, 1, 3)
    assert_same([image.decode(), T.Identity()(image)], [expected] * 2)
    flipped = torch.from_numpy(values[:, ::-1].copy()).expand(4, 3, 1, 3)
    assert_same(T.Batched(T.RandomHorizontalFlip(1))([image] * 4), flipped)


@pytest.mark.parametrize("channel_count", [3, 4])
@pytest.mark.parametrize("arguments", [[".png"], [".tif"], [".tif", cv2.IMWRITE_TIFF_COMPRESSION, 1]])
def test_16_bit_color_is_kept(arguments, channel_count):
    contents = encode_with_opencv(arguments[0], LEVELS_16_BIT[..., :channel_count], *arguments[1:])
    assert_same(T.EncodedImage(contents).decode(), torch.from_numpy(LEVELS_16_BIT[..., :3]).permute(2, 0, 1))


@pytest.mark.parametrize("extension", [".ppm", ".jp2"])
def test_bit_depth_that_pillow_would_reduce_is_an_error(extension):
    levels = np.tile(LEVELS_16_BIT[..., :3], (8, 8, 1))
    with pytest.raises(T.ImageFileError, match="8 bits per channel"):
        T.EncodedImage(encode_with_opencv(extension, levels)).decode()
    assert T.EncodedImage(encode_with_opencv(extension, levels.astype(np.uint8))).decode().dtype is torch.uint8


def test_batch_of_8_bit_and_16_bit_files_is_scaled_per_file():
    levels = make_noise(1, 8, 8)[0].numpy()
    images = [T.EncodedImage(save_array(array, "PNG")) for array in (levels, levels * np.uint16(257))] * 2
    batch = T.Batched(T.ToDtype(torch.float32, scale=True))(images)
    torch.testing.assert_close(batch, torch.from_numpy(levels / np.float32(255)).expand(4, 3, 8, 8))


def test_float_file_outside_the_unit_range_is_rejected_by_color_operations():
    with pytest.raises(ValueError, match="range"):
        T.ColorJitter(0.5)(T.EncodedImage(save_array(np.full((4, 4), 300, np.float32), "TIFF")))


def test_tiff_pages_of_one_size_are_an_error_and_pyramids_give_the_first():
    first = make_noise(1, 16, 24)
    with pytest.raises(T.ImageFileError, match="several pages of 16x24"):
        T.EncodedImage(encode_image(first, "TIFF", save_all=True, append_images=[to_pil(first)] * 4)).decode()
    for format in ("TIFF", "MPO"):
        contents = encode_image(first, format, save_all=True, append_images=[to_pil(make_noise(1, 8, 12))])
        assert_same(T.EncodedImage(contents).decode(), decode_upright(contents))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_tiff_orientation_is_optional(orientation, compression):
    stored_pixels = make_noise(3, 6, 9)
    contents = encode_image(stored_pixels, "TIFF", tiffinfo={0x112: orientation}, compression=compression)
    assert_same(T.EncodedImage(contents, apply_exif_orientation=False).decode(), stored_pixels)
    assert_same(
        T.EncodedImage(contents).decode(),
        decode_upright(encode_image(stored_pixels, "PNG", exif=create_exif(orientation))),
    )
    assert T.EncodedImage(contents).open().orientation == orientation


ROTATED_EXIF = create_exif(6)
MALFORMED_METADATA = {
    "truncated entry": {"exif": ROTATED_EXIF[:-6]},
    "entry count": {"exif": ROTATED_EXIF[:14] + b"\0\5" + ROTATED_EXIF[16:]},
    "magic number": {"exif": ROTATED_EXIF[:8] + b"\7\7" + ROTATED_EXIF[10:]},
    "rational": {"exif": ROTATED_EXIF[:18] + struct.pack(">HII4xII", 5, 1, 26, 12, 2)},
    "two XMP values": {"xmp": b'<tiff:Orientation>3</tiff:Orientation><a tiff:Orientation="6"/>'},
    "EXIF and XMP": {"exif": create_exif(1), "xmp": b'<a tiff:Orientation="6"/>'},
}


@pytest.mark.parametrize("name", MALFORMED_METADATA)
def test_orientation_of_malformed_metadata_is_pillows(name):
    contents = encode_image(make_noise(3, 16, 24), **MALFORMED_METADATA[name])
    image = T.EncodedImage(contents)
    assert_same([image.decode(), use_torch_backend(T.RGB())(image)], [decode_upright(contents)] * 2)


@pytest.mark.parametrize("options", [{"format": "PNG"}, {"format": "JPEG", "dpi": (72, 72)}])
def test_unparsable_exif_gives_the_stored_pixels(options):
    contents = encode_image(make_noise(), exif=b"Exif\0\0no TIFF header", **options)
    assert_same(T.EncodedImage(contents).decode(), decode_upright(encode_image(make_noise(), **options)))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_rotated_file_with_targets_needs_an_explicit_choice(format):
    contents, mask = (
        encode_image(make_smooth_image(), format, exif=create_exif(3)),
        tv_tensors.Mask(make_noise(1, 48, 64)),
    )
    flip = T.RandomHorizontalFlip(1)
    with pytest.raises(ValueError, match=r"orientation 3.*apply_exif_orientation=False"):
        flip(T.EncodedImage(contents), mask)
    upright, stored_pixels = (
        flip(T.EncodedImage(contents, apply_exif_orientation=applies_orientation), mask)[0]
        for applies_orientation in (True, False)
    )
    assert_same([upright, stored_pixels.flip(1, 2)], [decode_upright(contents).flip(2)] * 2)


def test_open_with_pillow_keeps_palette_indices_and_applies_the_orientation():
    indices = np.array([[0, 3, 7], [7, 7, 0]], np.uint8)
    (palette_image := PIL.Image.fromarray(indices)).putpalette(bytes(range(24)))
    palette_image.save(file := io.BytesIO(), "PNG", exif=create_exif(3))
    image = T.EncodedImage(file.getvalue()).open_with_pillow()
    assert (image.mode, np.array(image).tolist()) == ("P", indices[::-1, ::-1].tolist())
    with pytest.raises(T.ImageFileError, match="not an image"):
        T.EncodedImage(b"text").open_with_pillow()


def test_supplied_pixels_replace_the_file_and_are_never_returned():
    pixels = make_smooth_image()
    image = T.EncodedImage("missing.jpg").with_pixels(pixels)
    pipeline = T.Batched(T.presets.resnet_train(16))
    assert_same(pipeline([image] * 4, seed=0), pipeline([pixels] * 4, seed=0))
    for result in (image.decode(), T.Identity()(image)):
        assert_same(result, pixels)
        assert result.data_ptr() != pixels.data_ptr()
    with pytest.raises(ValueError, match="orientation 3"):
        T.Resize(8)(image.with_pixels(pixels, 3), tv_tensors.Mask(pixels[0]))


def test_pickle_of_release_0_2_0_loads():
    slots = {"apply_exif_orientation": True, "exact": False, "source": encode_image(make_smooth_image())}
    state = pickle.dumps((None, slots), 2)[2:-1]
    image = pickle.loads(b"\x80\x02ctorchaug_ext.backends.files\nEncodedImage\n)\x81" + state + b"b.")
    assert image.exact is False
    assert_same(image.decode(), decode_upright(slots["source"]))


def test_any_exception_from_pillow_names_the_file(monkeypatch):
    def raise_error(_):
        raise RuntimeError("codec: failure")

    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", raise_error)
    with pytest.raises(T.ImageFileError, match=r"bytes>: codec, failure$"):
        T.EncodedImage(encode_image(make_noise(), "PNG")).decode()


def test_error_fields_survive_pickling_and_workers(tmp_path):
    path = tmp_path / "a: b (sample 7).jpg"
    path.write_bytes(encode_image(make_noise())[:900])
    dataset = Subset([T.EncodedImage(path), T.EncodedImage(encode_image(make_noise()))], [1, 0])
    loader = DataLoader(dataset, 2, num_workers=1, collate_fn=T.Collate(T.Resize(8)), multiprocessing_context="fork")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # fork beside threads
        batches = iter(loader)
    with pytest.raises(T.ImageFileError) as raised:
        next(batches)
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert (error.name, error.reason, error.sample) == (str(path), "the file is truncated", 1)


def test_header_that_claims_more_pixels_than_its_data_is_rejected():
    for options, marker in (({}, b"\xff\xc0"), ({"progressive": True}, b"\xff\xc2")):
        contents = encode_image(make_noise(), **options)
        offset = contents.index(marker) + 5
        image = T.EncodedImage(contents[:offset] + struct.pack(">2H", 9000, 8000) + contents[offset + 4 :])
        with pytest.raises(T.ImageFileError, match="claims 9000x8000"):
            T.RandomCrop(8)(image)


def test_pillow_decodes_a_batch_in_threads(monkeypatch):
    barrier, decode_pixels = threading.Barrier(2, timeout=30), PillowDecoder.decode_pixels

    def decode_concurrently(decoder):
        barrier.wait()
        return decode_pixels(decoder)

    monkeypatch.setattr(PillowDecoder, "decode_pixels", decode_concurrently)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    pixels = [make_noise(seed=seed) for seed in range(4)]
    images = [T.EncodedImage(encode_image(image_pixels, "PNG")) for image_pixels in pixels]
    assert_same(files.decode_files(files.load_files(images)), pixels)
    flip, masks = T.Batched(T.RandomVerticalFlip(1)), [tv_tensors.Mask(image_pixels[0]) for image_pixels in pixels]
    assert_same([flip(images), flip(images, masks)[0]], [torch.stack(pixels).flip(2)] * 2)
