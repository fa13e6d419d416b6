"""Published training and evaluation recipes. Each function returns a `Compose`, whose list may be edited."""

from torchaug_ext.presets.classification import (
    cifar_train,
    classification_train,
    deit_train,
    imagenet_eval,
    resnet_train,
)
from torchaug_ext.presets.detection import (
    detection_train,
    detr_train,
    maskrcnn_mlperf_eval,
    maskrcnn_mlperf_train,
    retinanet_eval,
    retinanet_train,
    segmentation_train,
)
from torchaug_ext.presets.flow import raft_eval, raft_train
from torchaug_ext.presets.mxnet import mxnet_augmenter
from torchaug_ext.presets.self_supervised import dino_multicrop, mae_train, moco_train, simclr_train
from torchaug_ext.presets.stereo import stereo_train
from torchaug_ext.presets.yolo import yolo_eval, yolo_train

__all__ = [
    "cifar_train",
    "classification_train",
    "deit_train",
    "detection_train",
    "detr_train",
    "dino_multicrop",
    "imagenet_eval",
    "mae_train",
    "maskrcnn_mlperf_eval",
    "maskrcnn_mlperf_train",
    "moco_train",
    "mxnet_augmenter",
    "raft_eval",
    "raft_train",
    "resnet_train",
    "retinanet_eval",
    "retinanet_train",
    "segmentation_train",
    "simclr_train",
    "stereo_train",
    "yolo_eval",
    "yolo_train",
]
