"""Input samples for the recorded outputs. They use no random generator, so no library upgrade changes them."""

import io

import numpy as np
import PIL.Image
import torch
from torchvision import tv_tensors

import torchaug_ext as T

SIZES = [(48, 64), (60, 44), (52, 52)]


def make_pixels(index, size=None):
    """An HWC uint8 array: a ramp, a checkerboard and a sawtooth, each with fine texture."""
    height, width = size or SIZES[index]
    y, x = np.mgrid[:height, :width]
    channels = [
        30 + 170 * x // width,
        40 + 90 * ((y * 3 // height + x * 4 // width + index) % 2) + 60 * y // height,
        20 + (5 * y + 2 * x + 50 * index) % 160,
    ]
    texture = (x * 7 + y * 13 + x * y + index) % 5 * 8
    return (np.stack(channels, -1) + texture[..., None]).astype(np.uint8)


def make_image(index, size=None):
    return torch.from_numpy(make_pixels(index, size)).permute(2, 0, 1).contiguous()


def make_jpeg(index):
    file = io.BytesIO()
    PIL.Image.fromarray(make_pixels(index)).save(file, "JPEG", quality=95, subsampling=0)
    return T.EncodedImage(file.getvalue())


def make_plain_target(index):
    height, width = SIZES[index]
    boxes = torch.tensor([[4, 6, 30, 25], [20, 15, width - 3, height - 5], [1, 30, 12, 43]]) + index
    masks = torch.zeros(len(boxes), height, width, dtype=torch.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.tolist(), strict=True):
        mask[top:bottom, left:right] = torch.ones(bottom - top, right - left).tril(3)
    return {
        "boxes": boxes.float(),
        "masks": masks,
        "labels": torch.tensor([1, 2, 3]) + index,
        "iscrowd": torch.tensor([0, 0, 1]),
        "image_id": index,
    }


def make_target(index):
    target = make_plain_target(index)
    return target | {
        "boxes": tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=SIZES[index]),
        "masks": tv_tensors.Mask(target["masks"]),
    }


def make_keypoint_target(index):
    target = make_target(index)
    points = target["boxes"].as_subclass(torch.Tensor).view(-1, 2, 2) + 2
    return target | {"keypoints": tv_tensors.KeyPoints(points, canvas_size=SIZES[index])}


def make_label_map(index):
    return tv_tensors.Mask(make_plain_target(index)["masks"].cumsum(0).sum(0).to(torch.uint8))


def make_flow_sample(index, is_sparse):
    size = height, width = 72 + 4 * index, 90
    y, x = np.mgrid[:height, :width]
    flow = torch.from_numpy(np.stack([(x - y) / 16 + index, (x + 2 * y) / 32 - 3]).astype(np.float32))
    valid = torch.from_numpy((x // 9 + y // 7) % 4 != 0) if is_sparse else None
    return make_image(index, size), make_image(index + 1, size), flow, valid


# Each function maps a sample index to the positional arguments of one call.
SAMPLE_FACTORIES = {
    "image": lambda index: (make_image(index),),
    "float": lambda index: (make_image(index) / 255,),
    "gray": lambda index: (make_image(index)[1:2],),
    "pil": lambda index: (PIL.Image.fromarray(make_pixels(index)),),
    "array": lambda index: (make_pixels(index),),
    "jpeg": lambda index: (make_jpeg(index), index),
    "tiny_float": lambda index: (make_image(index, (4, 4)) / 255,),
    "video": lambda index: (tv_tensors.Video(torch.stack([make_image(index + i, (24, 32)) for i in range(3)])),),
    "classification": lambda index: (make_image(index, (32, 32)), index),
    "detection": lambda index: (make_image(index), make_target(index)),
    "plain_detection": lambda index: (make_image(index), make_plain_target(index)),
    "keypoints": lambda index: (make_image(index), make_keypoint_target(index)),
    "segmentation": lambda index: (make_image(index), make_label_map(index)),
    "dense_flow": lambda index: make_flow_sample(index, is_sparse=False),
    "sparse_flow": lambda index: make_flow_sample(index, is_sparse=True),
}


def make_samples(sample_type):
    return [SAMPLE_FACTORIES[sample_type](index) for index in range(len(SIZES))]
