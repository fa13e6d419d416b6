"""The training scripts, and the images that they generate."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from scenes import warp_by_flow

import torchaug_ext as T
from references import demo, gallery
from references.classification import pipelines
from references.classification import train as classification
from references.common import checkpoints, loaders
from references.common.scenes import make_scene
from references.detection import evaluation
from references.detection import generated as generated_coco
from references.detection import train as detection
from references.detection.dataset import CocoFileDataset, encode_mask
from references.optical_flow import train as optical_flow
from references.optical_flow.generated import write_flo
from torchaug_ext import coco

ROOT = Path(__file__).parent.parent
# The model has dropout, and detection samples its proposals, so resuming must restore their random state too.
CLASSIFICATION = "--generated-samples 18 -b 4 --model squeezenet1_1 --mixup-alpha 0.2 --cutmix-alpha 1"
SCRIPTS = {
    "classification": (classification, CLASSIFICATION),
    "optical_flow": (optical_flow, "--generated-samples 4"),
    "detection": (detection, "--generated-samples 4 -b 2 --data-augmentation ssd"),
}


def run_script(script, command_line):
    return script.main(["--device", "cpu", *command_line.split()])


def load_weights(directory):
    return checkpoints.load(directory / "checkpoint.pth")["model"]


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loaders.tqdm, "monitor_interval", 0)  # its thread would outlive the test, into others' forks


@pytest.mark.parametrize(("name", "interval"), [*((name, 0) for name in SCRIPTS), ("classification", 3)])
def test_resumed_run_equals_an_uninterrupted_run(name, interval, tmp_path, monkeypatch):
    script, command_line = SCRIPTS[name]
    uninterrupted, save = (
        run_script(script, f"{command_line} --epochs 2 --seed 3 --output-dir uninterrupted"),
        checkpoints.save,
    )

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "save", save_and_stop)
        run_script(script, f"{command_line} --epochs 2 --seed 3 --checkpoint-interval {interval}")
    interrupted_weights = load_weights(tmp_path / "runs")
    loading = "--threads 2 --cache 10MB" if interval else ""
    assert (
        run_script(script, f"{command_line} --epochs 2 --resume runs/checkpoint.pth {loading}")
        == uninterrupted[0 if interval else 1 :]
    )
    final_weights = load_weights(tmp_path / "uninterrupted")
    torch.testing.assert_close(load_weights(tmp_path / "runs"), final_weights, rtol=0, atol=0)
    assert not all(torch.equal(interrupted_weights[key], final_weights[key]) for key in final_weights)


def test_two_processes_train_and_evaluate_each_sample_once(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command_line = "--generated-samples 28 -b 4 --epochs 2 -j 1"  # 7 are evaluated
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    command = f"{torchrun} -m references.classification.train --device cpu {command_line}"
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, *command.split()], env=environment, capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode()
    _, last = result.stdout.decode().splitlines()
    (single_process_metrics,) = run_script(
        classification, f"{command_line} -j 0 --weights runs/checkpoint.pth --test-only"
    )
    assert f"acc@1 {single_process_metrics['acc@1']:.3f}" in last
    assert load_weights(tmp_path / "runs")["bn1.num_batches_tracked"] == 2 * (14 // 4)


def test_a_failed_write_keeps_the_old_checkpoint(tmp_path):
    checkpoints.save({"epoch": 1}, tmp_path / "checkpoint.pth")
    with pytest.raises(TypeError, match="pickle"):
        checkpoints.save({"epoch": (character for character in "unpicklable")}, tmp_path / "checkpoint.pth")
    assert checkpoints.load(tmp_path / "checkpoint.pth") == {"epoch": 1}


def test_classifier_loss_decreases():
    first, *_, last = run_script(classification, "--generated-samples 48 -b 16 --epochs 6")
    assert last["loss"] < 0.7 * first["loss"]


@pytest.mark.parametrize("preset", pipelines.PRESETS)
def test_each_preset_is_evaluated_as_it_is_trained(preset):
    options = classification.parse_options(["--preset", preset, "--mixup-alpha", "1"])
    train = pipelines.build_training_pipeline(options, 3)
    gray = [torch.full((3, 40, 40), 180, dtype=torch.uint8)] * 64
    images, labels = T.Batched(train)(gray, [1] * 64)
    assert images.shape == (64, 3, 32, 32) and labels.shape == (64, 3)
    assert images.mean() == pytest.approx(pipelines.build_evaluation_pipeline(options)(gray[0]).mean(), abs=0.5)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("--preset mae_train --auto-augment ra", "mae_train takes no --auto-augment"),
        ("-b 64", "too few for a batch of 64"),
        ("-b 4 --opt sgd --lr 1e30 --amp", "the loss of epoch 0 is nan"),
    ],
)
def test_invalid_run_exits_with_the_reason(command_line, message):
    with pytest.raises(SystemExit, match=message):
        run_script(classification, f"--generated-samples 12 {command_line}")


def test_the_flow_loss_and_error_count_only_valid_pixels():
    flow = torch.tensor([[3.0, 100, 500, 1], [4, 0, 0, 1]]).view(1, 2, 1, 4)
    valid = torch.tensor([[[True, True, True, False]]])
    assert optical_flow.compute_sequence_loss([flow + 2, flow + 1], flow, valid, 0.8) == pytest.approx(
        (0.8 * 2 + 1) / 2
    )
    assert optical_flow.compute_error_sums(flow + torch.tensor([0, 4.0]).view(2, 1, 1), flow, valid) == [12, 1, 3]


def test_flow_from_files_whose_sides_need_padding(tmp_path):
    scene = make_scene(0, (141, 130), [1])
    for part in ("clean", "final", "flow"):
        directory = tmp_path / "Sintel" / "training" / part / "sky"
        directory.mkdir(parents=True)
        if part == "flow":
            write_flo(scene.flow, directory / "1.flo")
        else:
            scene.image.save(directory / "1.png")
            scene.second.save(directory / "2.png")
    command_line = (
        "--dataset-root . --train-dataset sintel --val-dataset sintel-clean sintel-final --crop-size 128 128 -j 0"
    )
    updates = "--num-train-flow-updates 1 --num-val-flow-updates 1"
    (metrics,) = run_script(optical_flow, f"{command_line} {updates} --epochs 1 --freeze-batch-norm")
    assert 0 < metrics["sintel-clean/epe"] == metrics["sintel-final/epe"] < 20
    assert not any(value for key, value in load_weights(tmp_path / "runs").items() if key.endswith("batches_tracked"))


def test_ground_truth_predictions_have_full_precision(tmp_path):
    generated_coco.generate_dataset(tmp_path, 6)
    dataset = CocoFileDataset(tmp_path, "train", with_masks=True)
    loader = T.Loader(dataset, T.presets.detection_train(hflip_prob=0))
    targets = (target for _, target in map(dataset.__getitem__, range(6)))
    predictions = (
        [{**target, "masks": target["masks"][:, None], "scores": torch.ones(len(target["boxes"]))}]
        for target in targets
    )
    metrics = evaluation.evaluate(lambda _: next(predictions), loader, with_masks=True)
    assert metrics == pytest.approx(dict.fromkeys(["bbox/AP", "bbox/AP50", "segm/AP", "segm/AP50"], 100))


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
def test_masks_equal_those_of_pycocotools(data_directory):
    annotations = coco.read_annotations(data_directory / "coco" / "instances.json")
    annotations.imgs[0] = {"height": 5, "width": 7}
    annotations.imgToAnns[0] = [
        {"image_id": 0, "category_id": 1, "bbox": [0, 0, 1, 1], "segmentation": encode_mask(mask)}
        for mask in np.random.default_rng(0).random((200, 5, 7)) < np.linspace(-0.1, 1.1, 200)[:, None, None]
    ]
    for image_id, instances in annotations.imgToAnns.items():
        masks = coco.build_target(annotations, image_id, with_masks=True)["masks"]
        assert np.array_equal(masks, [annotations.annToMask(instance) for instance in instances])


def test_masks_train_on_real_annotations(data_directory, tmp_path):
    (tmp_path / "annotations").mkdir()
    for split in ("train2017", "val2017"):
        (tmp_path / split).symlink_to(data_directory / "coco")
        (tmp_path / "annotations" / f"instances_{split}.json").symlink_to(data_directory / "coco" / "instances.json")
    model_options = {**detection.SMALL_MODEL_OPTIONS, "min_size": 48, "max_size": 64, "box_batch_size_per_image": 4}
    model = json.dumps({**model_options, "box_detections_per_img": 2}, separators=(",", ":"))
    (metrics,) = run_script(detection, f"--data-path . -j 0 -b 6 --epochs 1 --lr 1e-4 --model-options {model}")
    assert metrics["loss"] > 0 and "segm/AP" in metrics


def test_scene_flow_matches_its_second_frame():
    scene = make_scene(1, (160, 120), [1, 2, 3])
    first, second = (T.PILToTensor()(frame).float() for frame in (scene.image, scene.second))
    warped, is_inside = warp_by_flow(second, torch.from_numpy(scene.flow))
    assert (warped - first)[:, is_inside].abs().mean() < 0.4 * (second - first).abs().mean()


def test_the_gallery_is_current_and_small():
    path = ROOT / "docs" / "gallery.png"
    with PIL.Image.open(path) as saved:
        assert np.abs(np.array(saved, int) - np.array(gallery.make_gallery())).mean() < 2
    assert path.stat().st_size < 400_000


def test_the_demos_sheet_has_a_row_for_each_image(tmp_path):
    demo.save_sheet([make_scene(seed, (64, 48), [1]).image for seed in range(2)], tmp_path / "sheet.png")
    with PIL.Image.open(tmp_path / "sheet.png") as sheet:
        assert (sheet.width // 224, sheet.height // 224) == (1 + demo.SEEDS_PER_ROW, 2)
