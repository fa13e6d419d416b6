"""Computes average precision with pycocotools."""

import contextlib
import io
from typing import Any

from pycocotools.cocoeval import COCOeval
from torch import Tensor, nn
from torchvision.ops import box_convert

import torchaug_ext as T
from references.common import loaders, processes
from references.common.training import Metrics
from references.detection.dataset import encode_mask


def _convert_to_coco_results(image_id: int, output: dict[str, Tensor]) -> list[dict[str, Any]]:
    columns = {
        "bbox": box_convert(output["boxes"], "xyxy", "xywh").tolist(),
        "category_id": output["labels"].tolist(),
        "score": output["scores"].tolist(),
    }
    if "masks" in output:
        columns["segmentation"] = list(map(encode_mask, (output["masks"][:, 0] > 0.5).cpu().numpy()))
    return [dict(zip(columns, row, strict=True), image_id=image_id) for row in zip(*columns.values(), strict=True)]


def _compute_average_precisions(annotations: Any, results: list[dict[str, Any]], iou_type: str) -> list[float]:
    if not results:  # pycocotools cannot load an empty list
        return [0.0, 0.0]
    annotations.dataset.setdefault("info", {})  # some versions require it
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(annotations, annotations.loadRes(results), iou_type)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[:2].tolist()


def evaluate(model: nn.Module, loader: T.Loader, *, with_masks: bool) -> Metrics:
    """Return COCO's AP and AP50 in percent, of the boxes and optionally the masks. Ranks other than 0 return none."""
    results = []
    for images, targets in loaders.add_progress_bar(loader, "evaluation"):
        for target, output in zip(targets, model(list(images)), strict=True):
            results += _convert_to_coco_results(int(target["image_id"]), output)
    results = processes.gather_items(results)
    if not processes.is_main_process():
        return {}
    metrics: Metrics = {}
    for iou_type in ("bbox", "segm") if with_masks else ("bbox",):
        ap, ap50 = _compute_average_precisions(loader.dataset.annotations, results, iou_type)  # type: ignore[attr-defined]
        metrics |= {f"{iou_type}/AP": 100 * ap, f"{iou_type}/AP50": 100 * ap50}
    return metrics
