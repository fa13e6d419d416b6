"""Converts between Albumentations' dict of arrays and a sample of labeled tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors

from torchaug_ext._runtime.eager import get_sample
from torchaug_ext._sample import adapters
from torchaug_ext._sample.files import EncodedImage
from torchaug_ext._sample.rows import select_rows
from torchaug_ext._targets.coordinates import Boxes, Points
from torchaug_ext._trace.draw import Draw

# By Albumentations' name: torchvision's format, and whether the coordinates are fractions of the image's sides.
BOX_FORMATS = {
    "pascal_voc": ("XYXY", False),
    "coco": ("XYWH", False),
    "yolo": ("CXCYWH", True),
    "albumentations": ("XYXY", True),
}
_TARGET_TYPES = ("image", "mask", "masks", "bboxes", "keypoints")
_STATE_KEY = "albumentations_state"


@dataclass
class _State:
    """What a sample keeps out of the pipeline's sight."""

    data: dict[str, Any]
    rows: dict[str, np.ndarray] = field(default_factory=dict)  # by key: the indices of the boxes or keypoints left


@dataclass(frozen=True)
class SampleFormat:
    """The settings of an Albumentations `Compose` that say what its keywords hold."""

    bbox_params: Mapping[str, Any] | None
    keypoint_params: Mapping[str, Any] | None
    additional_targets: Mapping[str, str]
    is_x: bool  # selects the semantics of AlbumentationsX

    def _get_type(self, key: str) -> str | None:
        return self.additional_targets.get(key, key if key in _TARGET_TYPES else None)

    def _get_params(self, target_type: str) -> Mapping[str, Any]:
        return (self.bbox_params if target_type == "bboxes" else self.keypoint_params) or {}

    def _get_columns(self, target_type: str) -> list[int]:
        if target_type == "bboxes":
            return [0, 1, 2, 3]
        return [1, 0] if self._get_params(target_type)["format"] == "yx" else [0, 1]

    def _get_unit(self, target_type: str, size: tuple[int, int]) -> Any:
        """Return the pixels in a unit of each coordinate."""
        is_normalized = target_type == "bboxes" and BOX_FORMATS[self._get_params(target_type)["format"]][1]
        return np.array(size[::-1] * 2) if is_normalized else 1

    def label_sample(self, draw: Draw, data: object) -> dict[str, Any]:
        """Return the labeled sample of Albumentations' keywords."""
        if not isinstance(data, Mapping) or "image" not in data:
            draw.fail("takes keywords or a dict with an image, as in pipeline(image=image)", TypeError)
        if unsupported := {"images", "volume", "volumes", "mask3d", "masks3d"} & data.keys():
            draw.fail(f"does not take {sorted(unsupported)}; pass several images as additional_targets", TypeError)
        state, sample = _State(dict(data)), {}
        for key in sorted(data, key=lambda key: key != "image"):
            value, target_type = data[key], self._get_type(key)
            if value is None or target_type is None:
                continue
            if target_type == "image":
                value = value.decode() if isinstance(value, EncodedImage) else value
                if isinstance(value, np.ndarray) and value.ndim > 1:  # Image's constructor is slow
                    sample[key] = adapters.from_numpy(value).as_subclass(tv_tensors.Image)
                else:
                    sample[key] = tv_tensors.Image(value)
            elif target_type in ("mask", "masks"):
                array = np.asarray(value) if len(value) else np.empty((0, *sample["image"].shape[-2:]), np.uint8)
                has_channels = array.ndim == (3 if target_type == "mask" else 4)
                mask = adapters.from_numpy(array) if has_channels else adapters.as_tensor(array)
                sample[key] = mask.as_subclass(tv_tensors.Mask)
            else:
                sample[key] = self._label_coordinates(draw, key, data, tuple(sample["image"].shape[-2:]))
                state.rows[key] = np.arange(len(value))
        return sample | {_STATE_KEY: state}

    def _label_coordinates(self, draw: Draw, key: str, data: Mapping[str, Any], size: Any) -> Tensor:
        target_type = str(self._get_type(key))
        params, rows = self._get_params(target_type), data[key]
        if not params:
            draw.fail(f"{key} needs the pipeline to have {'bbox' if target_type == 'bboxes' else 'keypoint'}_params")
        for name in params.get("label_fields") or () if key == target_type else ():
            if name not in data or len(data[name]) != len(rows):
                draw.fail(f"label field {name!r} must have a row for each of the {len(rows)} {key}")
        columns = self._get_columns(target_type)
        values = np.array([[row[column] for column in columns] for row in rows], float).reshape(-1, len(columns))
        tensor = torch.from_numpy(values * self._get_unit(target_type, size))
        if target_type == "keypoints":
            return tv_tensors.KeyPoints(tensor, canvas_size=size)
        return tv_tensors.BoundingBoxes(tensor, format=BOX_FORMATS[params["format"]][0], canvas_size=size)

    def validate_boxes(self, draw: Draw) -> None:
        """Clip the input boxes if the pipeline says so, and reject those that are inverted or out of range."""
        for boxes in get_sample(draw).targets:
            if isinstance(boxes, Boxes):
                if self._get_params("bboxes").get("clip"):
                    boxes.clamp("hard")
                    boxes.clampings = ()
                margin = 1e-5 * max(boxes.size)
                is_outside = (boxes.values < -margin) | (boxes.values > np.array(boxes.size[::-1] * 2) + margin)
                for row in (is_outside.any(1) | (boxes.sides() <= 0).any(1)).nonzero()[0]:
                    draw.fail(
                        f"box {row} must have an area inside the image of {boxes.size}, got the corners "
                        f"{boxes.values[row].tolist()}; check the format of bbox_params, or let it clip"
                    )

    def filter_instances(self, draw: Draw) -> None:
        """Drop the boxes and keypoints that the steps since the last call have moved too far out of view."""
        sample = get_sample(draw)
        keys = sample.tree.get_keys()
        state = next(node.get_value() for node, key in keys.items() if key == _STATE_KEY)
        for target in sample.targets:
            if isinstance(target, Boxes):
                params, sides = self._get_params("bboxes"), target.sides()
                is_kept = (sides.prod(1) > 1e-7) & (sides.prod(1) >= params.get("min_area", 0) - 1e-6)
                is_kept &= (sides >= (params.get("min_width", 0), params.get("min_height", 0))).all(1)
                is_kept &= target.compute_visibility() >= params.get("min_visibility", 0) - 1e-6
                is_kept &= sides.max(1) <= (params.get("max_accept_ratio") or np.inf) * sides.min(1).clip(1e-9)
                target.clampings = ()
            elif isinstance(target, Points) and self._get_params("keypoints").get("remove_invisible", True):
                positions = target.values + 0.5 * self.is_x  # AlbumentationsX keeps the first pixel's outer half
                is_kept = ((positions > -1e-6) & (positions < target.size[::-1])).all(1)
            else:
                continue
            if not is_kept.all():
                target.keep(is_kept.nonzero()[0])
                state.rows[keys[target.node]] = state.rows[keys[target.node]][is_kept]

    def restore_data(self, sample: Mapping[str, Any], to_tensor: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return Albumentations' result for a labeled sample. `to_tensor` has the arguments of a last ToTensorV2."""
        state = sample[_STATE_KEY]
        data = state.data.copy()
        for key in sample.keys() - {_STATE_KEY}:
            tensor, target_type = sample[key].as_subclass(Tensor), str(self._get_type(key))
            if key in state.rows:
                data |= self._restore_coordinates(key, sample[key], state)
                continue
            input_rank = np.ndim(data[key]) if isinstance(data[key], (np.ndarray, list, tuple)) else tensor.ndim
            is_planar = to_tensor is not None and (target_type == "image" or to_tensor.get("transpose_mask"))
            if target_type == "image" and input_rank == 2 and len(tensor) == 1 and not is_planar:
                tensor = tensor[0]
            elif not is_planar and tensor.ndim == (4 if target_type == "masks" else 3):
                tensor = tensor.movedim(-3, -1)
            elif is_planar and self.is_x and tensor.ndim == (3 if target_type == "masks" else 2):
                tensor = tensor.unsqueeze(-3)
            result = np.ascontiguousarray(tensor.numpy(force=True)) if to_tensor is None else tensor
            data[key] = list(result) if target_type == "masks" and isinstance(data[key], list) else result
        return data

    def _restore_coordinates(self, key: str, tensor: Any, state: _State) -> dict[str, Any]:
        target_type, rows = str(self._get_type(key)), state.rows[key]
        values = tensor.as_subclass(Tensor).numpy() / self._get_unit(target_type, tensor.canvas_size)
        columns, result = self._get_columns(target_type), select_rows(state.data[key], rows)
        if isinstance(result, np.ndarray):
            result = result.astype(np.float32).reshape(len(rows), max(result.shape[-1], len(columns)))
            result[:, columns] = values
        else:
            result = [[*values[index, columns].tolist(), *row[len(columns) :]] for index, row in enumerate(result)]
        names = self._get_params(target_type).get("label_fields") if key == target_type else None
        return {key: result} | {name: select_rows(state.data[name], rows) for name in names or ()}
