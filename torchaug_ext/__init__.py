"""Fused, per-sample image augmentation. Import it in place of `torchvision.transforms.v2`."""

from torchvision.transforms.v2 import (
    AutoAugmentPolicy,
    InterpolationMode,
    check_type,
    get_bounding_boxes,
    get_keypoints,
    has_all,
    has_any,
    query_chw,
    query_size,
)

from torchaug_ext import _pickle_aliases, auto, detection, flow, functional, presets, stereo, values
from torchaug_ext._ir.ops import Border, Filter, Op, PadMode
from torchaug_ext._memory.pool import empty_cache
from torchaug_ext._runtime.inversion import Plan
from torchaug_ext._sample.files import EncodedImage, ImageFileError
from torchaug_ext._sample.flow_tensors import Depth, Disparity, Flow, ValidMask
from torchaug_ext._trace.draw import Draw
from torchaug_ext.albumentations_compat import from_albumentations
from torchaug_ext.auto import AugMix, AutoAugment, Policy, RandAugment, TrivialAugmentWide, augmentation, from_timm
from torchaug_ext.config import from_config, to_config
from torchaug_ext.distributions import Arg, Choice, LogUniform, Normal, PerSample, Uniform
from torchaug_ext.loading import Collate, Loader
from torchaug_ext.previews import preview
from torchaug_ext.torchvision_compat import from_torchvision
from torchaug_ext.transforms.base import Transform
from torchaug_ext.transforms.boxes import (
    ClampBoundingBoxes,
    ConvertBoundingBoxFormat,
    RandomIoUCrop,
    SanitizeBoundingBoxes,
)
from torchaug_ext.transforms.color import (
    RGB,
    ColorJitter,
    Grayscale,
    PCALighting,
    RandomAutocontrast,
    RandomChannelPermutation,
    RandomEqualize,
    RandomGrayscale,
    RandomInvert,
    RandomPhotometricDistort,
    RandomPosterize,
    RandomSolarize,
)
from torchaug_ext.transforms.containers import (
    Batched,
    Compose,
    Identity,
    RandomApply,
    RandomChoice,
    RandomOrder,
    SomeOf,
)
from torchaug_ext.transforms.conversion import (
    ConvertImageDtype,
    Normalize,
    PILToTensor,
    ToDtype,
    ToImage,
    ToPILImage,
    ToPureTensor,
    ToTensor,
)
from torchaug_ext.transforms.distortions import ElasticTransform, GridDistortion, OpticalDistortion
from torchaug_ext.transforms.erasing import CoarseDropout, RandomErasing
from torchaug_ext.transforms.filters import (
    BoxBlur,
    GaussianBlur,
    GaussianNoise,
    MedianBlur,
    MotionBlur,
    PillowBlur,
    RandomAdjustSharpness,
    Sharpen,
)
from torchaug_ext.transforms.geometry import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from torchaug_ext.transforms.mixing import CutMix, MixUp
from torchaug_ext.transforms.scales import RandomResize, RandomShortestSize, RandomZoomOut, ScaleJitter
from torchaug_ext.transforms.symmetries import RandomD4, RandomRotate90, RandomTranspose
from torchaug_ext.transforms.tone import CLAHE, LookupTable, RandomBrightnessContrast, RandomGamma, RandomHSV
from torchaug_ext.transforms.unfused import (
    JPEG,
    ClampKeyPoints,
    Lambda,
    LinearTransformation,
    SanitizeKeyPoints,
    SetClampingMode,
    UniformTemporalSubsample,
)
from torchaug_ext.transforms.views import Asymmetric, FiveCrop, TenCrop, Views
from torchaug_ext.transforms.warps import RandomAffine, RandomPerspective, RandomRotation

_pickle_aliases.register_aliases()

__version__ = "0.3.0"

__all__ = [
    "CLAHE",
    "JPEG",
    "RGB",
    "Arg",
    "Asymmetric",
    "AugMix",
    "AutoAugment",
    "AutoAugmentPolicy",
    "Batched",
    "Border",
    "BoxBlur",
    "CenterCrop",
    "Choice",
    "ClampBoundingBoxes",
    "ClampKeyPoints",
    "CoarseDropout",
    "Collate",
    "ColorJitter",
    "Compose",
    "ConvertBoundingBoxFormat",
    "ConvertImageDtype",
    "CutMix",
    "Depth",
    "Disparity",
    "Draw",
    "ElasticTransform",
    "EncodedImage",
    "Filter",
    "FiveCrop",
    "Flow",
    "GaussianBlur",
    "GaussianNoise",
    "Grayscale",
    "GridDistortion",
    "Identity",
    "ImageFileError",
    "InterpolationMode",
    "Lambda",
    "LinearTransformation",
    "Loader",
    "LogUniform",
    "LookupTable",
    "MedianBlur",
    "MixUp",
    "MotionBlur",
    "Normal",
    "Normalize",
    "Op",
    "OpticalDistortion",
    "PCALighting",
    "PILToTensor",
    "Pad",
    "PadMode",
    "PerSample",
    "PillowBlur",
    "Plan",
    "Policy",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomBrightnessContrast",
    "RandomChannelPermutation",
    "RandomChoice",
    "RandomCrop",
    "RandomD4",
    "RandomEqualize",
    "RandomErasing",
    "RandomGamma",
    "RandomGrayscale",
    "RandomHSV",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomIoUCrop",
    "RandomOrder",
    "RandomPerspective",
    "RandomPhotometricDistort",
    "RandomPosterize",
    "RandomResize",
    "RandomResizedCrop",
    "RandomRotate90",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomTranspose",
    "RandomVerticalFlip",
    "RandomZoomOut",
    "Resize",
    "SanitizeBoundingBoxes",
    "SanitizeKeyPoints",
    "ScaleJitter",
    "SetClampingMode",
    "Sharpen",
    "SomeOf",
    "TenCrop",
    "ToDtype",
    "ToImage",
    "ToPILImage",
    "ToPureTensor",
    "ToTensor",
    "Transform",
    "TrivialAugmentWide",
    "Uniform",
    "UniformTemporalSubsample",
    "ValidMask",
    "Views",
    "augmentation",
    "auto",
    "check_type",
    "detection",
    "empty_cache",
    "flow",
    "from_albumentations",
    "from_config",
    "from_timm",
    "from_torchvision",
    "functional",
    "get_bounding_boxes",
    "get_keypoints",
    "has_all",
    "has_any",
    "presets",
    "preview",
    "query_chw",
    "query_size",
    "stereo",
    "to_config",
    "values",
]
