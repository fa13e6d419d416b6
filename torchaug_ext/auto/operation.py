"""An operation that a policy can choose, and how its magnitude becomes its parameter."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, SupportsIndex

from torchaug_ext import values as v
from torchaug_ext._ir.expr import UntraceableError, Value
from torchaug_ext._ir.ops import Border, PadMode
from torchaug_ext._ir.plan import get_max_value
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import plain
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.extension_points import is_builtin


class Style(NamedTuple):
    """The interpolation and the fill of a policy, which a fused operation receives if it has a `style` parameter.

    Args:
        filter: The sample's `Filter`.
        fill: The policy's `fill`: None, a number, one for each channel, a dict by class, or "edge".
        border: How a warp blends with the fill. None is torchvision's rule, with `fill` in the image's own units.
            Otherwise `fill` is in [0, 255].

    Example:
        >>> @T.augmentation(mag_range=(0, 2), fused=True)
        ... def shift_right(draw, pixels, style):
        ...     style.shift(draw, T.values.rounded(pixels), 0)
        >>> augment = T.RandAugment(1, 30, fill=9, operations=[shift_right])
        >>> augment(torch.tensor([[[1, 2, 3, 4]]], dtype=torch.uint8)).tolist()
        [[[9, 9, 1, 2]]]
    """

    filter: Value
    fill: Any  # or "edge"
    border: Border | None = None  # None is torchvision's, whose fills are in the image's own units

    def warp(self, draw: Draw, matrix: Sequence[Value]) -> None:
        """Record `draw.warp` with this interpolation and fill.

        Args:
            draw: The operation's `Draw`.
            matrix: The map from output to input coordinates, as for `Draw.warp`.
        """
        if self.fill == "edge":
            draw.warp(matrix, self.filter, border=Border.EDGE)
        else:
            for single in draw.each_image():
                single.warp(matrix, self.filter, self._get_fill(single), border=self.border)

    def shift(self, draw: Draw, right: Value, down: Value) -> None:
        """Record `draw.shift` with this fill.

        Args:
            draw: The operation's `Draw`.
            right: The horizontal shift, in whole pixels.
            down: The vertical shift, in whole pixels.
        """
        for single in draw.each_image():
            if self.fill == "edge":
                single.shift(right, down, PadMode.EDGE)
            else:
                single.shift(right, down, fill=self._get_fill(single))

    def _get_fill(self, single: Draw) -> Any:
        max_value = get_max_value(single.images[0].dtype)
        if single.tracer.has_targets and isinstance(self.fill, int | float):  # as a color, it is not the masks' fill
            return self._replace(fill=(self.fill,))._get_fill(single)
        if self.border is None or max_value == 255 or self.fill is None or isinstance(self.fill, dict):
            return self.fill
        return [level * max_value / 255 for level in arguments.pixel_values(self.fill)]


@dataclass(frozen=True, eq=False)
class Augmentation:
    """A policy operation with a range of magnitudes. Create one with `augmentation`.

    Args:
        function: `(image, parameter) -> image`, or `(draw, parameter)` if `fused`.
        mag_range: (low, high), spread evenly over the bins, or one magnitude for each bin. With None, the parameter is
            None.
        randomly_negate: Whether to negate the magnitude with probability 0.5.
        mag_to_param: Converts the signed magnitude to the parameter.
        name: The name for `excluded` and for error messages. It defaults to the function's.
        fused: Whether `function` records operations on a `Draw`, instead of computing on an image.

    Example:
        >>> rotate = T.auto.operations()["Rotate"].replace(mag_range=(0, 10))
        >>> rotate.parameter(0.5)
        5.0
    """

    function: Callable[..., Any]
    mag_range: Sequence[float] | None = None
    randomly_negate: bool = False
    mag_to_param: Callable[[float], Any] | None = None
    name: str = ""
    fused: bool = False
    _takes_style: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.function, Augmentation) or not callable(self.function):
            raise TypeError(f"augmentation: function must be a plain function, got {self.function!r}; use replace()")
        set_field = vars(self).__setitem__
        set_field("name", self.name or getattr(self.function, "__name__", "augmentation"))
        set_field("_takes_style", self.fused and "style" in inspect.signature(self.function).parameters)
        set_field("__module__", getattr(self.function, "__module__", __name__))
        if self.mag_range is not None:
            if not isinstance(plain(self.mag_range), list) or len(self.mag_range) < 2:
                raise ValueError(
                    f"{self.name}: mag_range must be (low, high) or one value for each bin, got {self.mag_range!r}"
                )
            set_field("mag_range", arguments.numbers(arguments.FINITE)(self.mag_range))

    def replace(self, **settings: Any) -> "Augmentation":
        """Return a copy with some fields replaced.

        Args:
            **settings: The new values, by the constructor's parameter names.
        """
        return dataclasses.replace(self, **settings)

    def check_bins(self, bins: int) -> None:
        """Raise ValueError if `mag_range` lists magnitudes, and their count differs from `bins`."""
        if self.mag_range and len(self.mag_range) not in (2, bins):
            raise ValueError(f"{self.name}: mag_range has {len(self.mag_range)} values for {bins} bins")

    def parameter(self, strength: Value, negated: Value = False) -> Value:
        """Return the parameter that the function receives.

        Args:
            strength: The position in the magnitude range, from 0 for the first bin to 1 for the last.
            negated: Whether to negate the magnitude, if `randomly_negate` is set.
        """
        if self.mag_range is None:
            return None
        if len(self.mag_range) == 2:
            magnitude = self.mag_range[0] + strength * (self.mag_range[1] - self.mag_range[0])
        else:
            magnitude = v.pick(v.rounded(v.minimum(strength, 1) * (len(self.mag_range) - 1)), self.mag_range)
        if self.randomly_negate:
            magnitude = v.where(negated, -magnitude, magnitude)
        if self.mag_to_param is None:
            return magnitude
        try:
            return self.mag_to_param(magnitude)
        except UntraceableError:  # it takes only Python numbers
            return v.tabulate(self.mag_to_param, magnitude)

    def is_builtin(self) -> bool:
        """Return whether all its functions are this package's, and so read no outside state."""
        functions = (self.function, self.mag_to_param or self.function)
        return all(is_builtin(each.func if isinstance(each, functools.partial) else each) for each in functions)

    def apply(self, draw: Draw, strength: Value, negated: Value, style: Style) -> None:
        """Record the operation for the selected samples, or call it on them if it is not fused."""
        if not self.fused:
            draw.map_images(lambda image: self.function(image, self.parameter(strength, negated)), self.name)
        elif self._takes_style:
            self.function(draw, self.parameter(strength, negated), style=style)
        else:
            self.function(draw, self.parameter(strength, negated))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # A decorator rebinds the function's name to this object, so the function cannot be pickled by name.
        name = getattr(self.function, "__qualname__", "")
        decorated = getattr(sys.modules.get(self.__module__), name, None)
        if decorated is self:
            return name
        settings = {
            setting.name: getattr(self, setting.name) for setting in dataclasses.fields(self)[1:] if setting.init
        }
        return _rebuild, (decorated if isinstance(decorated, Augmentation) else self.function, settings)

    def __repr__(self) -> str:
        return self.name


def _rebuild(source: Any, settings: dict[str, Any]) -> Augmentation:
    return Augmentation(source.function if isinstance(source, Augmentation) else source, **settings)


def augmentation(
    function: Callable[..., Any] | None = None,
    *,
    mag_range: Sequence[float] | None = None,
    randomly_negate: bool = False,
    mag_to_param: Callable[[float], Any] | None = None,
    name: str = "",
    fused: bool = False,
) -> Any:
    """Turn a function into an operation for policies. It works as a decorator, with or without arguments.

    Args:
        function: `(image, parameter) -> image`, called only on the samples that chose it. If `fused`, it is `(draw,
            parameter)`, and may also take the policy's `style`.
        mag_range: (low, high), spread evenly over the bins, or one magnitude for each bin. With None, the parameter is
            None.
        randomly_negate: Whether to negate the magnitude with probability 0.5.
        mag_to_param: Converts the signed magnitude to the parameter.
        name: The name for `excluded` and for error messages. It defaults to the function's.
        fused: Whether `function` records operations on a `Draw`, instead of computing on an image.

    Example:
        >>> @T.augmentation(mag_range=(0, 0.2), fused=True)
        ... def warm(draw, amount):
        ...     draw.offset([amount, 0, -amount])
        >>> gray = torch.full((3, 1, 1), 100, dtype=torch.uint8)
        >>> T.RandAugment(1, 30, operations=[warm])(gray).flatten().tolist()
        [151, 100, 49]
    """

    def decorate(decorated: Callable[..., Any]) -> Augmentation:
        return Augmentation(decorated, mag_range, randomly_negate, mag_to_param, name, fused)

    return decorate if function is None else decorate(function)
