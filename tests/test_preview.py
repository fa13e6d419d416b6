"""Contact sheets, and the preview and info commands."""

import json
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest
import torch
from scenes import read_flo, warp_by_flow
from torchvision import tv_tensors
from torchvision.transforms import v2

import torchaug_ext as T
from references.optical_flow.generated import write_flo
from torchaug_ext.__main__ import main
from torchaug_ext._native import cpu_library
from torchaug_ext.cli import samples
from torchaug_ext.previews import layout, painting
from torchaug_ext.previews.reading import Reader

TO_FLOAT = T.ToDtype(torch.float32, scale=True)
BOX = [20, 10, 50, 40]


def read_views(pipeline, *sample, seed=0):
    reader = Reader(pipeline, sample if len(sample) > 1 else sample[0])
    return reader.get_views(pipeline(*sample, seed=seed), pipeline.plan(*sample, seed=seed))


def make_random_image(height=48, width=64):
    return torch.randint(256, (3, height, width), dtype=torch.uint8)


def make_white_box_sample():
    image = torch.zeros(3, 48, 64, dtype=torch.uint8)
    image[:, BOX[1] : BOX[3], BOX[0] : BOX[2]] = 255
    return image, {"boxes": torch.tensor([BOX]), "labels": torch.tensor([7]), "masks": image[:1] // 255}


def has_color(sheet, color):
    return (np.array(sheet) == color).all(-1).any()


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [T.ToPILImage()],
        [T.ToDtype(torch.float32)],
        [TO_FLOAT, T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.1])],
        [TO_FLOAT, T.Normalize([0.5], [0.5]), T.Normalize([0.1], [2])],
        [TO_FLOAT, T.Normalize([0.4], [3]), torch.clone, T.CenterCrop((48, 64))],
        [T.ToDtype(torch.float32), T.Normalize([120], [60])],
        [TO_FLOAT, T.Normalize([0.3], [2]), T.Views([T.Identity(), T.Normalize([0.2], [0.1]), T.Normalize([1], [4])])],
        [TO_FLOAT, v2.Normalize([0.5], [0.2])],
    ],
)
def test_displayed_pixels_equal_the_input_for_any_output_format(steps):
    image = make_random_image()
    assert all(torch.equal(view.pixels, image) for view in read_views(T.Compose(steps), image))


@pytest.mark.parametrize(
    "pipeline",
    [
        T.presets.retinanet_train(128, scale_range=(0.8, 1.3)),
        T.presets.maskrcnn_mlperf_train(96, 160),
        T.presets.detr_train(max_size=128),
        T.presets.detection_train("lsj", size=160, fill=(0, 0, 0)),
        T.Compose([T.detection.LabelTarget(), T.ConvertBoundingBoxFormat("CXCYWH"), T.ToPureTensor()]),
    ],
)
def test_plain_padded_normalized_and_cropped_targets_align_with_their_object(pipeline):
    for seed in (0, 2, 4):
        (view,) = read_views(pipeline, *make_white_box_sample(), seed=seed)
        white = view.pixels[0] > 160
        assert view.labels == [7]
        assert compute_iou(view.masks[0], white) > 0.9
        assert view.boxes[0].tolist() == pytest.approx(PIL.Image.fromarray(white.numpy()).getbbox(), abs=1.5)


def test_each_view_gets_separate_targets():
    image, target = make_white_box_sample()
    boxes = tv_tensors.BoundingBoxes([[20, 10, 30, 30]], format="XYWH", canvas_size=(48, 64))
    points = tv_tensors.KeyPoints([[4, 5]], canvas_size=(48, 64))
    pipeline = T.Compose([T.Views([T.Identity(), T.RandomHorizontalFlip(1)]), T.ToPureTensor()])
    first, second = read_views(pipeline, image, {"a": boxes, "b": points, "c": tv_tensors.Mask(target["masks"])})
    assert (first.boxes.tolist(), second.boxes.tolist()) == ([BOX], [[14, 10, 44, 40]])
    assert first.keypoints[0, 0] == 4 and second.keypoints[0, 0] > 58
    assert torch.equal(second.masks, first.masks.flip(-1))


def test_boxes_and_labels_may_be_lists():
    (view,) = Reader(T.presets.detr_train(), (make_random_image(), {"boxes": [BOX], "labels": [3]})).get_input_views()
    assert (view.boxes.tolist(), view.labels) == ([BOX], [3])


def test_targets_are_painted():
    image, target = make_white_box_sample()
    black = torch.zeros_like(image)
    assert has_color(T.preview(T.presets.retinanet_eval(64), black, target, seeds=[0]), painting.get_label_color(7))
    points = tv_tensors.KeyPoints([[9, 9]], canvas_size=(48, 64))
    assert has_color(T.preview(T.Identity(), black, points, seeds=[0]), (255, 255, 0))
    rotated = tv_tensors.BoundingBoxes([[30.0, 20, 20, 10, 30]], format="CXCYWHR", canvas_size=(48, 64))
    assert has_color(T.preview(T.Identity(), black, rotated, seeds=[0]), painting.get_label_color(1))
    classes = PIL.Image.fromarray(target["masks"][0].numpy() * 3)
    sheet = T.preview(T.presets.segmentation_train(48, 48), black, classes, seeds=[0])
    assert has_color(sheet, [int(0.4 * level) for level in painting.get_label_color(3)])


def test_boxes_that_are_empty_or_on_the_edge_are_drawn():
    for rows in (torch.empty(0, 4), torch.tensor([[63.9, 47.9, 64, 48], [5, 5, 5, 5]])):
        boxes = tv_tensors.BoundingBoxes(rows, format="XYXY", canvas_size=(48, 64))
        sheet = T.preview(T.Identity(), torch.zeros(3, 48, 64), boxes, seeds=[0])
        assert has_color(sheet, painting.get_label_color(2)) == bool(len(rows))


def test_flow_shares_one_wheel_and_marks_invalid_pixels():
    flow, valid = torch.zeros(2, 48, 64), torch.ones(48, 64, dtype=torch.bool)
    flow[0], flow[0, :8], valid[:, :8] = 2, 1e9, False
    views = read_views(T.presets.raft_eval(), make_random_image(), make_random_image(), flow, valid)
    assert torch.equal(views[0].flow[0].isnan(), ~valid | (flow[0] > 2))
    for max_magnitude, color in ((2, (255, 0, 0)), (4, (255, 127, 127))):
        *frames, wheel = painting.render_panels(views, 1, max_magnitude, ())
        assert len(frames) == 2 and wheel.getpixel((2, 30)) == painting.INVALID
        assert wheel.getpixel((30, 30)) == pytest.approx(color, abs=1)


@pytest.mark.parametrize("pipeline", [T.RandomCrop(16), v2.Compose([v2.RandomCrop(16)])])
def test_cell_shows_the_output_of_its_seed(pipeline):
    image, state = make_random_image(), torch.get_rng_state()
    first, repeated, other = (T.preview(pipeline, image, seeds=[seed], size=16, columns=1) for seed in (5, 5, 6))
    assert torch.equal(state, torch.get_rng_state())
    assert first == repeated != other
    torch.manual_seed(5)
    expected = pipeline(image, seed=5) if isinstance(pipeline, T.Transform) else pipeline(image)
    assert np.array_equal(np.array(first)[-26:-10, 10:26], expected.permute(1, 2, 0))


def test_every_image_type_gives_the_same_sheet(tmp_path):
    image = make_random_image()
    pil_image = T.ToPILImage()(image)
    pil_image.save(tmp_path / "image.png")
    inputs = [
        image,
        pil_image,
        np.array(pil_image),
        T.EncodedImage(tmp_path / "image.png"),
        {"image": image, "label": 3},
    ]
    sheets = [T.preview(T.RandomCrop(16), input_value, seeds=[0]) for input_value in inputs]
    assert sheets.count(sheets[0]) == len(inputs)


def test_batches_and_arguments():
    images = torch.stack([make_random_image(), make_random_image(), make_random_image()])
    assert len(read_views(T.Batched(T.presets.deit_train(16, num_classes=3)), images, torch.arange(3))) == 3
    jitter, gray = T.ColorJitter(brightness=T.Arg("gain")), torch.full((1, 8, 8), 100, dtype=torch.uint8)
    assert has_color(T.preview(jitter, gray, seeds=[0], gain=2), (200, 200, 200))


def test_small_views_are_stacked_beside_large_ones():
    panels = [PIL.Image.new("RGB", (side, side)) for side in (100, 100, 40, 40, 40)]
    assert layout.arrange_row(panels).size == (289, 100)


@pytest.mark.parametrize("options", [{"seeds": []}, {"size": 0}, {"columns": 0}])
def test_invalid_options_are_rejected(options):
    with pytest.raises(ValueError, match="preview: "):
        T.preview(T.Identity(), make_random_image(), **options)


def test_synthetic_flow_matches_the_synthetic_frame():
    image = T.Resize((60, 80))(torch.rand(3, 4, 5))
    second, flow = samples.create_zoomed_pair(image)
    warped, is_inside = warp_by_flow(second, flow)
    assert (warped - image)[:, is_inside].abs().mean() < 0.002 < 0.02 < (second - image).abs().mean()


@pytest.fixture
def input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    T.ToPILImage()(make_random_image()).save("a.png")
    write_flo(np.full((2, 48, 64), 1e9), tmp_path / "unknown.flo")
    write_flo(np.random.default_rng(0).normal(size=(2, 4, 6)), tmp_path / "small.flo")
    instance = {
        "id": 1,
        "image_id": 4,
        "category_id": 9,
        "bbox": [5, 5, 30, 20],
        "segmentation": [[5, 5, 35, 5, 5, 25]],
    }
    images, categories = [{"id": 4, "file_name": "a.png", "height": 48, "width": 64}], [{"id": 9, "name": "wedge"}]
    (tmp_path / "a.json").write_text(
        json.dumps({"images": images, "annotations": [instance], "categories": categories})
    )
    return tmp_path


def create_sheet(command_line):
    main(["preview", *command_line.split(), "--draws", "1"])
    with PIL.Image.open("sheet.png") as sheet:
        return sheet.copy()


@pytest.mark.parametrize("name", T.presets.__all__)
def test_every_preset_takes_a_single_image(input_directory, name):
    assert np.array(create_sheet(f"a.png --preset {name} --columns 1"))[-100:-20, 10:100].std() > 5


def test_second_frame_flow_and_annotation_options(input_directory):
    assert np.array_equal(samples.read_flo(input_directory / "small.flo"), read_flo(input_directory / "small.flo"))
    assert has_color(create_sheet("a.png --preset raft_eval --second a.png --flow unknown.flo"), painting.INVALID)
    assert create_sheet("a.png --preset raft_train --second a.png --set crop_size=32").width == 2 * (224 * 2 + 3) + 30
    sheet = create_sheet("a.png --preset detection_train --set policy=ssdlite --annotations a.json")
    assert has_color(sheet, painting.get_label_color(9))


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("b.png", "cannot read b.png: No such file"),
        ("a.json", "cannot read a.json: it is not an image"),
        ("a.png --preset resnet", "no preset is named 'resnet'; the names are cifar_train, "),
        ("a.png --set side=3", "unexpected keyword argument 'side'"),
        ("a.png --set side", "OPTION=VALUE"),
        ("a.png --out nowhere/sheet.png", "No such file"),
        ("a.png --annotations a.json", "resnet_train takes no --annotations"),
        ("a.png --preset detr_train --annotations a.png", "not a file of COCO annotations"),
        ("a.png --preset raft_eval --flow small.flo", "--flow needs --second"),
        ("a.png --preset raft_eval --second a.png --flow a.json", "not a whole .flo file"),
        ("a.png --preset raft_eval --second a.png --flow small.flo", "the flow must have shape"),
    ],
)
def test_invalid_input_exits_with_a_one_line_message(input_directory, command_line, message):
    with pytest.raises(SystemExit, match=message) as caught:
        create_sheet(command_line)
    assert "\n" not in caught.value.code


def test_real_annotations(data_directory, input_directory):
    annotations = data_directory / "coco" / "instances.json"
    with pytest.raises(SystemExit, match="lists no image named a"):
        create_sheet(f"a.png --preset detr_train --annotations {annotations}")
    for path in (data_directory / "coco").glob("*.jpg"):  # one is empty, and two have crowds
        target, _ = samples.read_annotated_target(annotations, path)
        (view,) = read_views(T.presets.maskrcnn_mlperf_eval(200, 333), T.EncodedImage(path), target)
        assert view.labels == target["labels"].tolist() and len(view.masks) == len(view.labels)


def test_info():
    command = [sys.executable, "-m", "torchaug_ext", "info"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    expected_strings = (
        T.__version__,
        torch.__version__,
        f"the {cpu_library.get_isa()} kernels",
        "native for baseline files",
    )
    assert all(text in output for text in expected_strings)
