"""The magnitude ranges of the built-in operations in torchvision, DALI (which follows TensorFlow) and timm."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

from torchaug_ext import values as v
from torchaug_ext._ir.expr import Value
from torchaug_ext._ir.ops import MAX_PIXELS, Border, Op
from torchaug_ext._trace.draw import Draw
from torchaug_ext.auto import builtin
from torchaug_ext.auto.operation import Augmentation
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.filters import pillow_blur

BORDERS = {"torchvision": None, "dali": Border.BLEND, "timm": Border.HARD}
FAMILIES = ("auto", "rand", "trivial", "augmix")
_ENHANCEMENTS = {
    "Brightness": Op.BRIGHTNESS,
    "Color": Op.SATURATION,
    "Contrast": Op.CONTRAST,
    "Sharpness": Op.SHARPNESS,
}
TORCHVISION_MAX_TRANSLATION = 150 / 331
# The largest translation: (amount, whether it is a fraction of the side).
_TRANSLATIONS = {
    "torchvision": {
        "auto": (TORCHVISION_MAX_TRANSLATION, True),
        "rand": (TORCHVISION_MAX_TRANSLATION, True),
        "trivial": (32, False),
        "augmix": (1 / 3, True),
    },
    "dali": {"auto": (250, False), "rand": (100, False), "trivial": (32, False), "augmix": (1 / 3, True)},
    "timm": dict.fromkeys(FAMILIES, (0.45, True)),
}

check_convention = arguments.one_of(*BORDERS)


def _check_max_translation(limits: arguments.Limits) -> arguments.Check:
    """Return the validator for a translation limit: None, a number, or (vertical, horizontal)."""
    return arguments.optional(lambda value: (arguments.numbers(limits, 1, 2)(value) * 2)[:2])


check_pixels = _check_max_translation(arguments.Limits(0, MAX_PIXELS))
check_fraction = _check_max_translation(arguments.FRACTION)


def _around_one(minimum: float, change: Value) -> Value:
    return v.maximum(1 + change, minimum)


def _rounded_bits(minimum: int, bits: Value) -> Value:
    return v.clip(v.rounded(bits), minimum, 8)


def _truncated_bits(start: int, direction: int, bits: Value) -> Value:
    return v.clip(start + direction * v.truncated(bits), 0, 8)


def _level(level: Value) -> Value:
    return level / 255


def _truncated_level(start: int, direction: int, level: Value) -> Value:
    return (start + direction * v.minimum(v.truncated(level), 256)) / 255


def _create_operation(
    name: str,
    function: Callable[..., Any],
    mag_range: Sequence[float] | None = None,
    to_param: Callable[[Value], Value] | None = None,
    *,
    signed: bool = False,
) -> Augmentation:
    return Augmentation(function, mag_range, signed, to_param, name, fused=True)


def _generate_geometric_operations(
    convention: str, family: str, absolute: tuple[float, float] | None, relative: tuple[float, float] | None
) -> Iterable[Augmentation]:
    is_wide = family == "trivial"
    amount, is_relative = _TRANSLATIONS[convention][family]
    amounts = (amount, amount)
    if limits := absolute or relative:
        amounts, is_relative = limits, bool(relative)
    slope = (0.99 if is_wide else 0.3) * (-1 if convention == "dali" else 1)
    for axis, vertical in (("X", False), ("Y", True)):
        yield _create_operation(f"Shear{axis}", partial(builtin.shear, vertical), (0, slope), signed=True)
        move = partial(builtin.translate, vertical, is_relative, convention == "torchvision")
        yield _create_operation(
            f"Translate{axis}", move, (0, amounts[not vertical] * (-1 if convention == "timm" else 1)), signed=True
        )
    yield _create_operation("Rotate", builtin.rotate, (0, 135 if is_wide else 30), signed=True)


def _generate_color_operations(convention: str, family: str, monotonic: bool) -> Iterable[Augmentation]:
    change = (0.01 if convention == "dali" else 0, 0.99) if family == "trivial" else (0, 0.9)
    for name, op in _ENHANCEMENTS.items():
        if monotonic:
            yield _create_operation(
                name,
                partial(builtin.enhance, op),
                change,
                partial(_around_one, 0.1 if convention == "timm" else 0),
                signed=True,
            )
        else:
            yield _create_operation(name, partial(builtin.enhance, op), (0.1, 1.9))

    if convention == "timm":
        yield _create_operation(
            "Posterize", Draw.posterize, (0, 4), partial(_truncated_bits, *((4, -1) if monotonic else (0, 1)))
        )
        yield _create_operation(
            "Solarize", Draw.solarize, (0, 256), partial(_truncated_level, *((256, -1) if monotonic else (0, 1)))
        )
    elif monotonic:
        bits = {"trivial": (8, 2), "augmix": (4, 0)}.get(family, (8, 4))
        yield _create_operation("Posterize", Draw.posterize, bits, partial(_rounded_bits, 0))
        yield _create_operation("Solarize", Draw.solarize, (256 if convention == "dali" else 255, 0), _level)
    else:
        yield _create_operation("Posterize", Draw.posterize, (0, 4), partial(_rounded_bits, 1))
        yield _create_operation("Solarize", Draw.solarize, (0, 256), _level)


def _added_level(level: Value) -> Value:
    return v.minimum(v.truncated(level), 128) / 255


def _at_least_zero(factor: Value) -> Value:
    return v.maximum(factor, 0)


_SHARED = (
    _create_operation("Identity", builtin.identity),
    _create_operation("AutoContrast", partial(builtin.without_parameter, "autocontrast")),
    _create_operation("Equalize", partial(builtin.without_parameter, "equalize")),
    _create_operation("Invert", partial(builtin.without_parameter, "invert")),
    _create_operation("SolarizeAdd", Draw.solarize_add, (0, 110), _added_level),
    # timm's own additions
    _create_operation("PosterizeOriginal", Draw.posterize, (0, 4), partial(_truncated_bits, 4, 1)),
    _create_operation("PosterizeIncreasing", Draw.posterize, (0, 4), partial(_truncated_bits, 4, -1)),
    _create_operation("Desaturate", partial(builtin.enhance, Op.SATURATION), (0.5, 0), _at_least_zero),
    _create_operation("GaussianBlur", pillow_blur, (0.1, 2), partial(v.minimum, 2)),
    _create_operation("GaussianBlurRand", builtin.blur_up_to, (0, 2), partial(v.minimum, 2)),
)


@functools.lru_cache(maxsize=64)
def _build_operations(
    convention: str,
    family: str,
    monotonic: bool | None,
    absolute: tuple[float, float] | None,
    relative: tuple[float, float] | None,
) -> Mapping[str, Augmentation]:
    if monotonic is None:
        monotonic = (
            convention == "torchvision" or family in ("trivial", "augmix") or (convention, family) == ("dali", "rand")
        )
    members = (
        *_generate_geometric_operations(convention, family, absolute, relative),
        *_generate_color_operations(convention, family, monotonic),
        *_SHARED,
    )
    return MappingProxyType({operation.name: operation for operation in members})


def operations(
    convention: str = "torchvision",
    family: str = "auto",
    *,
    monotonic: bool | None = None,
    max_translate_abs: arguments.Numbers | None = None,
    max_translate_rel: arguments.Numbers | None = None,
) -> Mapping[str, Augmentation]:
    """Return the built-in operations by name, with the magnitude ranges that a library gives them.

    Args:
        convention: "torchvision", "dali" (which follows TensorFlow) or "timm".
        family: The policy whose ranges apply: "auto", "rand", "trivial" or "augmix".
        monotonic: Whether every operation gets stronger with the magnitude. None follows the convention.
        max_translate_abs: The largest translation, or (vertical, horizontal), in pixels, at least 0.
        max_translate_rel: The same as a fraction of the side, in [0, 1]. Pass at most one of the two.

    Example:
        >>> T.auto.operations("torchvision", "trivial")["Rotate"].mag_range
        (0, 135)
    """
    if convention not in BORDERS or family not in FAMILIES:
        raise ValueError(
            f"convention must be one of {list(BORDERS)} and family one of {list(FAMILIES)}, "
            f"got {convention!r} and {family!r}"
        )
    if max_translate_abs is not None and max_translate_rel is not None:
        raise ValueError(
            f"pass max_translate_abs or max_translate_rel, not both; got {max_translate_abs} and {max_translate_rel}"
        )
    absolute, relative = (
        check_pixels(max_translate_abs),
        check_fraction(max_translate_rel),
    )
    return _build_operations(convention, family, monotonic, absolute, relative)


def resolve(operation: object, known: Mapping[str, Augmentation]) -> Augmentation:
    """Return `operation` if it is an `Augmentation`, and otherwise the built-in one of that name."""
    if isinstance(operation, Augmentation):
        return operation
    if not isinstance(operation, str) or operation not in known:
        raise ValueError(f"an operation must be an Augmentation or one of {list(known)}, got {operation!r}")
    return known[operation]
