"""Draw the README's gallery from generated images."""

import argparse
from pathlib import Path

import PIL.Image
import PIL.ImageDraw
import torch

import torchaug_ext as T
from references.common.scenes import CLASSES, make_scene
from torchaug_ext.previews import layout
from torchaug_ext.previews.painting import get_font


def _add_heading(title: str, code: str, sheet: PIL.Image.Image) -> PIL.Image.Image:
    heading = PIL.Image.new("RGB", (sheet.width, 30), layout.BACKGROUND)
    drawing = PIL.ImageDraw.Draw(heading)
    drawing.text((layout.MARGIN, 26), title, (20, 24, 34), get_font(18), anchor="ls")
    drawing.text((sheet.width - layout.MARGIN, 26), code, (50, 90, 170), get_font(14), anchor="rs")
    return layout.stack([heading, sheet])


def make_gallery() -> PIL.Image.Image:
    """A row each for classification, a policy, detection and flow."""
    balloon, kite = make_scene(3, (480, 480), [1]).image, make_scene(8, (480, 480), [2]).image
    objects, moving = make_scene(5, (640, 640), [1, 2, 3]), make_scene(7, (440, 440), [1, 2])
    target = {name: torch.from_numpy(getattr(objects, name)) for name in ("boxes", "labels", "masks")}
    policy = T.presets.classification_train(auto_augment_policy="ta_wide", random_erase_prob=0.25)
    detection = T.presets.detection_train("lsj", size=640)
    flow = T.presets.raft_train(crop_size=400)
    rows = [
        ("Classification", "resnet_train()", T.preview(T.presets.resnet_train(), balloon, seeds=range(5), size=180)),
        (
            "A policy",
            'classification_train(auto_augment_policy="ta_wide", random_erase_prob=0.25)',
            T.preview(policy, kite, seeds=range(5), size=180),
        ),
        (
            "Detection",
            'detection_train("lsj", size=640)',
            T.preview(detection, objects.image, target, seeds=(0, 5, 16, 20, 21), size=180, class_names=CLASSES),
        ),
        (
            "Optical flow",
            "raft_train(crop_size=400)",
            T.preview(flow, moving.image, moving.second, moving.flow, seeds=[22], size=185),
        ),
    ]
    return layout.stack([_add_heading(title, f"T.presets.{code}", sheet) for title, code, sheet in rows])


def main() -> None:
    """Save the gallery."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("docs/gallery.png"))
    make_gallery().save(parser.parse_args().out, optimize=True)


if __name__ == "__main__":
    main()
