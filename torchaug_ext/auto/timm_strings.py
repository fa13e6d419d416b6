"""timm's configuration strings, such as "rand-m9-mstd0.5-inc1"."""

import math
import re
from collections.abc import Sequence
from typing import Any

from torchaug_ext.auto import tables
from torchaug_ext.auto.policy import Policy
from torchaug_ext.auto.transforms import AugMix, AutoAugment, RandAugment
from torchaug_ext.transforms.arguments import InterpolationArg
from torchaug_ext.transforms.base import Transform

_LOW_WEIGHT_OPERATIONS = ("Solarize", "SolarizeAdd", "Contrast", "Brightness", "Equalize", "Posterize", "Invert")
_UNIT_WEIGHT_OPERATIONS = (
    "Posterize",
    "AutoContrast",
    "Color",
    "Sharpness",
    "Contrast",
    "Brightness",
    "Equalize",
    "Invert",
)
_THREE_AUGMENT_OPERATIONS = ("Solarize", "Desaturate", "GaussianBlur")
_GEOMETRIC_WEIGHTS = {"Rotate": 3, "ShearX": 2, "ShearY": 2}
_OPERATION_SETS = {
    "weights": _GEOMETRIC_WEIGHTS
    | {"TranslateX": 1, "TranslateY": 1}
    | dict.fromkeys(("Color", "Sharpness", "AutoContrast"), 0.25)
    | dict.fromkeys(_LOW_WEIGHT_OPERATIONS, 0.05),
    "3a": _THREE_AUGMENT_OPERATIONS,
    "3aw": dict.fromkeys(_THREE_AUGMENT_OPERATIONS, 6) | _GEOMETRIC_WEIGHTS | dict.fromkeys(_UNIT_WEIGHT_OPERATIONS, 1),
}
_POLICIES = {"v0": "v0", "v0r": "v0", "original": "imagenet", "originalr": "imagenet", "3a": "3a"}


def _parse_keys(config: str, sections: list[str], keys: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for section in sections:
        match = re.fullmatch(r"([a-z]+)(\d+\.?\d*)", section)
        if "t" in keys and section[:1] == "t" and section[1:] in _OPERATION_SETS:
            values["t"] = _OPERATION_SETS[section[1:]]
        elif match and match[1] in keys and match[1] != "t":
            values[match[1]] = float(match[2])
        else:
            sets = f" (t takes one of {list(_OPERATION_SETS)})" if "t" in keys else ""
            raise ValueError(f"from_timm: {section!r} in {config!r} must be one of {list(keys)} and a number{sets}")
    if values.get("mstd", 0) > 100:
        values["mstd"] = math.inf
    return values


def _create_auto_augment(name: str, **options: Any) -> AutoAugment:
    if not name.endswith("r"):
        return AutoAugment(_POLICIES[name], convention="timm", **options)
    rows = tables.sub_policies(_POLICIES[name], "PosterizeIncreasing")
    return AutoAugment(Policy(name, 11, rows, convention="timm"), **options)


def from_timm(config: str, *, interpolation: InterpolationArg = ("bilinear", "bicubic"), fill: Any = 128) -> Transform:
    """Return the transform for one of timm's `auto_augment` strings, with timm's magnitudes and pixel values.

    Args:
        config: "rand", "augmix", "v0", "v0r", "original", "originalr" or "3a", followed by timm's keys, as in
            "rand-m9-mstd0.5-inc1".
        interpolation: The filter of geometric operations, as for `RandomAffine`.
        fill: The value of pixels outside the input, or one for each channel, in [0, 255] for every dtype. timm's
            factory passes the dataset's mean.

    Example:
        >>> transform = T.from_timm("rand-m9-mstd0.5-inc1")
        >>> transform.magnitude, transform.p, transform.monotonic
        (9.0, 0.5, True)
    """
    name, *sections = str(config).split("-")
    style = {"interpolation": interpolation, "fill": fill}
    if name == "rand":
        keys = _parse_keys(config, sections, ("m", "n", "p", "inc", "mmax", "mstd", "t"))
        return RandAugment(
            keys.get("n", 2),
            keys.get("m", 10),
            11,
            **style,
            operations=keys.get("t"),
            p=keys.get("p", 0.5),
            magnitude_std=keys.get("mstd", 0),
            magnitude_max=keys.get("mmax"),
            convention="timm",
            monotonic=bool(keys.get("inc")) or "t" in keys,
        )
    if name == "augmix":
        keys = _parse_keys(config, sections, ("m", "w", "d", "a", "b", "mstd"))  # b only changes how timm sums
        sizes = keys.get("m", 3), keys.get("w", 3), keys.get("d", -1), keys.get("a", 1.0)
        return AugMix(*sizes, **style, magnitude_std=keys.get("mstd", math.inf), convention="timm")
    if name not in _POLICIES:
        raise ValueError(f"from_timm: {config!r} must start with one of {['rand', 'augmix', *_POLICIES]}")
    return _create_auto_augment(name, **style, magnitude_std=_parse_keys(config, sections, ("mstd",)).get("mstd", 0))
