"""The presets on what torchvision's datasets return, from small generated files, and on other common targets."""

import io
import json

import numpy as np
import PIL.Image
import pytest
import torch
from common import assert_same, encode_image, make_noise, to_pil
from torchvision import datasets, tv_tensors
from torchvision.datasets import wrap_dataset_for_transforms_v2 as wrap

import torchaug_ext as T

SIZE = (40, 60)
IMAGE = make_noise(3, *SIZE)
CLASS_IDS = np.repeat(np.array([[0, 3, 7]], np.uint8), 20, 1).repeat(40, 0)
DETECTION_PRESETS = [T.presets.detection_train(), T.presets.detr_train(), T.presets.retinanet_eval(64)]
SEGMENTATION = T.presets.segmentation_train(20, 64)  # it always pads


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, PIL.Image.Image):
        content.save(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def make_palette_mask():
    mask = PIL.Image.fromarray(CLASS_IDS)
    mask.putpalette(make_noise(768).tolist())
    return mask


def assert_flips_box(sample):
    _, target = T.presets.detection_train(hflip_prob=1)(*sample)
    assert target["boxes"].tolist() == [[35, 5, 50, 25]]
    for preset in DETECTION_PRESETS:
        preset(*sample)
    return target


def assert_rejected(presets, sample, message):
    for preset in presets:
        with pytest.raises((TypeError, ValueError), match=message):
            preset(*sample)


def assert_keeps_class_ids(mask, class_ids=(0, 3, 7)):
    assert (mask.dtype, mask.shape[-2:], mask.unique().tolist()) == (torch.int64, (64, 64), sorted([*class_ids, 255]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
def test_coco_detection(tmp_path):
    pytest.importorskip("pycocotools")
    write_file(tmp_path / "0.jpg", to_pil(IMAGE))
    annotation = {"id": 1, "image_id": 0, "category_id": 3, "bbox": [10, 5, 15, 20], "area": 300, "iscrowd": 0}
    annotation["segmentation"] = [[10, 5, 25, 5, 25, 25, 10, 25]]
    images = [{"id": index, "file_name": "0.jpg", "height": 40, "width": 60} for index in range(2)]
    write_file(tmp_path / "coco.json", json.dumps({"images": images, "annotations": [annotation]}))
    dataset = datasets.CocoDetection(tmp_path, tmp_path / "coco.json")
    assert_rejected(DETECTION_PRESETS, dataset[0], "format is unknown.*wrap_dataset_for_transforms_v2")
    assert_rejected([SEGMENTATION], dataset[0], "must be a mask of class ids")
    assert_flips_box(wrap(dataset)[0])
    assert assert_flips_box(wrap(dataset, "all")[0])["masks"][0, 5:25, 35:50].all()
    assert T.presets.detection_train()(*wrap(dataset)[1])[1]["boxes"].shape == (0, 4)
    assert_rejected(DETECTION_PRESETS, wrap(dataset, ["bbox", "labels"])[0], 'but no "boxes"')


def test_voc(tmp_path):
    root = tmp_path / "VOCdevkit" / "VOC2012"
    write_file(root / "JPEGImages" / "a.jpg", to_pil(IMAGE))
    write_file(root / "SegmentationClass" / "a.png", make_palette_mask())
    box = "<bndbox><xmin>10</xmin><ymin>5</ymin><xmax>25</xmax><ymax>25</ymax></bndbox>"
    write_file(root / "Annotations" / "a.xml", f"<annotation><object><name>cat</name>{box}</object></annotation>")
    for split in ("Main", "Segmentation"):
        write_file(root / "ImageSets" / split / "train.txt", "a\n")
    detection, segmentation = datasets.VOCDetection(tmp_path), datasets.VOCSegmentation(tmp_path)
    assert_rejected([*DETECTION_PRESETS, SEGMENTATION], detection[0], r"fields \['annotation'\] but no \"boxes\"")
    for keys in (None, "all"):
        assert_flips_box(wrap(detection, keys)[0])
    for sample in (segmentation[0], wrap(segmentation)[0]):
        assert_keeps_class_ids(SEGMENTATION(*sample)[1])
        assert_rejected(DETECTION_PRESETS, sample, "format is unknown")


def test_cityscapes(tmp_path):
    write_file(tmp_path / "leftImg8bit" / "train" / "city" / "a_leftImg8bit.png", to_pil(IMAGE))
    files = {
        "labelIds.png": PIL.Image.fromarray(CLASS_IDS),
        "instanceIds.png": PIL.Image.fromarray(CLASS_IDS.astype(np.uint16) * 1000),
        "color.png": make_palette_mask().convert("RGBA"),
        "polygons.json": json.dumps({"imgHeight": 40, "objects": [{"label": "car", "polygon": [[1, 2], [9, 8]]}]}),
    }
    for name, content in files.items():
        write_file(tmp_path / "gtFine" / "train" / "city" / f"a_gtFine_{name}", content)

    def open_dataset(target_type):
        return datasets.Cityscapes(tmp_path, target_type=target_type)

    for dataset in (open_dataset("semantic"), wrap(open_dataset("semantic"))):
        assert_keeps_class_ids(SEGMENTATION(*dataset[0])[1])
    semantic, instance = SEGMENTATION(*open_dataset(["semantic", "instance"])[0])[1]
    assert_keeps_class_ids(semantic)
    assert_keeps_class_ids(instance, (0, 3000, 7000))
    assert_rejected([SEGMENTATION], open_dataset("color")[0], "is color-coded")
    assert_rejected([SEGMENTATION, *DETECTION_PRESETS], open_dataset("polygon")[0], 'but no "boxes"')
    assert_rejected([SEGMENTATION], open_dataset(["semantic", "polygon"])[0], 'but no "boxes"')
    write_file(tmp_path / "gtFine" / "train" / "city" / "a_gtFine_instanceIds.png", PIL.Image.fromarray(CLASS_IDS))
    instances = wrap(open_dataset("instance"))[0]
    assert_keeps_class_ids(SEGMENTATION(*instances)[1]["masks"], (0, 1))
    assert_rejected(DETECTION_PRESETS, instances, 'but no "boxes"')


def test_oxford_pets(tmp_path):
    root = tmp_path / "oxford-iiit-pet"
    write_file(root / "images" / "pug_1.jpg", to_pil(IMAGE))
    write_file(root / "annotations" / "trimaps" / "pug_1.png", PIL.Image.fromarray(CLASS_IDS))
    write_file(root / "annotations" / "trainval.txt", "pug_1 1 2 1\n")
    both = datasets.OxfordIIITPet(tmp_path, target_types=["category", "segmentation"])
    for dataset in (both, wrap(both)):
        category, mask = SEGMENTATION(*dataset[0])[1]
        assert category == 0
        assert_keeps_class_ids(mask)
    sample = datasets.OxfordIIITPet(tmp_path)[0]
    assert T.presets.resnet_train(16)(*sample)[1] == 0
    assert_rejected([SEGMENTATION], sample, "must be a mask of class ids, alone or in a dict or a tuple, got 0")


def test_sintel(tmp_path):
    root = tmp_path / "Sintel" / "training"
    for index in range(2):
        write_file(root / "clean" / "alley" / f"frame_{index}.png", to_pil(IMAGE))
    vectors = np.full((*SIZE, 2), (3, -1), "<f4")
    write_file(
        root / "flow" / "alley" / "frame_0.flo", b"PIEH" + np.array([60, 40], "<i4").tobytes() + vectors.tobytes()
    )
    flip = T.flow.Compose([T.RandomHorizontalFlip(1)])
    assert datasets.Sintel(tmp_path, transforms=flip)[0][2][:, 0, 0].tolist() == [-3, -1]
    *_, flow, valid = datasets.Sintel(tmp_path, transforms=T.presets.raft_train(crop_size=24))[0]
    assert (flow.shape, valid.all()) == ((2, 24, 24), True)
    assert_rejected([T.RandomHorizontalFlip(1)], datasets.Sintel(tmp_path)[0], "use flow.Compose")


@pytest.mark.filterwarnings("ignore:The image decoding and encoding:DeprecationWarning")
def test_kitti_flow(tmp_path):
    cv2 = pytest.importorskip("cv2")
    root = tmp_path / "KittiFlow" / "training"
    for name in ("000_10.png", "000_11.png"):
        write_file(root / "image_2" / name, to_pil(IMAGE))
    channels = np.full((*SIZE, 3), (1, 32768 - 64, 32768 + 3 * 64), np.uint16)  # valid, v and u
    channels[:, :20] = 0
    write_file(root / "flow_occ" / "000_10.png", cv2.imencode(".png", channels)[1].tobytes())
    *_, flow, valid = datasets.KittiFlow(tmp_path, transforms=T.flow.Compose([T.RandomHorizontalFlip(1)]))[0]
    assert (flow[:, 0, 0].tolist(), valid[:, :40].all(), valid[:, 40:].any()) == ([-3, -1], True, False)
    *_, flow, valid = datasets.KittiFlow(tmp_path, transforms=T.presets.raft_train("kitti", crop_size=32))[0]
    assert (flow[0, valid] > 0).all()


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        ({"boxes": [[0.1, 0.2, 0.5, 0.9]]}, r"must be in pixels, but all lie in \[0, 1\]"),
        ({"boxes": [[0.5, 0.5, 0.2, 0.1], [0.2, 0.2, 0.3, 1.01]]}, "must be in pixels"),
        ({"boxes": [[30, 20, 15, 10]]}, r"must be x1, y1, x2, y2 .* got \[30.0, 20.0, 15.0, 10.0\].*XYWH"),
        ({"boxes": [[30, 20, 15, 10], [2, 2, 9, 9], [20, 5, 8, 30]]}, "must be x1, y1, x2, y2"),
        ({"bboxes": [[10, 5, 25, 25]], "labels": [1]}, 'but no "boxes"'),
        ({"objects": {"bbox": [[10, 5, 15, 20]]}}, 'but no "boxes"'),
        ({"xmin": 10, "ymin": 5, "xmax": 25, "ymax": 25}, 'but no "boxes"'),
        ({"boxes": [[10, 5, 25, 25]], "landmarks": torch.ones(1, 10)}, "field 'landmarks' is unlabeled"),
        ({"boxes": [[10, 5, 25, 25]], "depth": to_pil(IMAGE)}, "field 'depth' of the target is an image"),
        ({"boxes": [[10, 5, 25, 25], [1, 2]]}, "field 'boxes' must be a tensor, an array or a list of equal rows"),
        (torch.tensor([[10, 5, 25, 25]]), "format is unknown"),
    ],
)
def test_unsupported_detection_targets_are_rejected(annotation, message):
    assert_rejected(DETECTION_PRESETS, (IMAGE, annotation), message)


@pytest.mark.parametrize("degenerate", [[30, 20, 15, 10], [7, 7, 7, 9], [0, 0, 0, 0]])
def test_one_degenerate_box_is_dropped(degenerate):
    assert assert_flips_box((IMAGE, {"boxes": [degenerate, [10, 5, 25, 25]], "labels": [1, 2]}))["labels"] == [2]


def encode_pil(image):
    image.save(file := io.BytesIO(), "PNG")
    return T.EncodedImage(file.getvalue())


@pytest.mark.parametrize(
    "mask",
    [
        encode_pil(make_palette_mask()),
        encode_pil(PIL.Image.fromarray(CLASS_IDS)),
        encode_pil(PIL.Image.fromarray(CLASS_IDS.astype(np.uint16))),
        PIL.Image.fromarray(CLASS_IDS).convert("RGB"),
        CLASS_IDS[..., None],
        np.stack([CLASS_IDS] * 3, -1),
        torch.from_numpy(CLASS_IDS).float(),
        torch.from_numpy(CLASS_IDS).to(torch.int8),
    ],
    ids=type,
)
def test_masks_of_every_type_give_their_class_ids(mask):
    expected = SEGMENTATION(IMAGE, CLASS_IDS, seed=1)[1]
    assert_keeps_class_ids(expected)
    assert_same(SEGMENTATION(IMAGE, mask, seed=1)[1], expected)
    assert_same(SEGMENTATION(IMAGE, {"mask": mask}, seed=1)[1]["mask"], expected)
    assert_same(
        T.Batched(SEGMENTATION)([T.EncodedImage(encode_image(IMAGE))] * 3, [mask] * 3, seed=[1] * 3)[1][2], expected
    )


@pytest.mark.parametrize(
    "mask", [CLASS_IDS > 0, PIL.Image.fromarray(CLASS_IDS > 0), tv_tensors.Mask(CLASS_IDS > 0)], ids=type
)
def test_boolean_masks_are_padded_with_the_ignore_index(mask):
    assert_keeps_class_ids(SEGMENTATION(IMAGE, mask)[1], (0, 1))


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (make_palette_mask().convert("RGB"), "is color-coded"),
        (encode_pil(make_palette_mask().convert("RGB")), "is color-coded"),
        (np.array(make_palette_mask().convert("RGB")), "is color-coded"),
        ({"mask": IMAGE}, "field 'mask' is color-coded"),
        (CLASS_IDS / 255, "must hold class ids, got 0.01176"),
        ({"seg": make_palette_mask()}, r"the fields \['seg'\]"),
        ({"mask": CLASS_IDS, "parts": make_palette_mask()}, "field 'parts' of the target is an image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_masks_are_rejected(annotation, message):
    assert_rejected([SEGMENTATION], (IMAGE, annotation), message)
