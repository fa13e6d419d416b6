"""AutoAugment, RandAugment, TrivialAugment and AugMix."""

import enum
import math
from collections.abc import Mapping
from typing import Any, override

from torchvision.transforms import AutoAugmentPolicy

from torchaug_ext import values as v
from torchaug_ext._ir.expr import Value
from torchaug_ext._ir.geometry import Fill
from torchaug_ext._trace.draw import Draw
from torchaug_ext._trace.random import argsort
from torchaug_ext.auto import conventions, tables
from torchaug_ext.auto.base import ENHANCEMENTS, GEOMETRIC, TONE_CURVES, OperationsArg, PolicyTransform, check_list
from torchaug_ext.auto.operation import Augmentation
from torchaug_ext.auto.policy import BIN_COUNT, Policy
from torchaug_ext.distributions import Arg, Limits, Normal, are_weights, plain
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import FloatArg, IntArg, InterpolationArg, ValidatedAttribute

_MAX_CHAIN_LENGTH = 256
_MAX_MIXTURE_WIDTH = 64


def _check_deviation(value: object) -> Any:
    return value if value == math.inf else arguments.number(arguments.NON_NEGATIVE)(value)


def _jitter_magnitude(draw: Draw, magnitude: Value, deviation: FloatArg, max_magnitude: float) -> Value:
    """Add timm's noise to a magnitude. An infinite `deviation` means uniform in [0, magnitude]."""
    if deviation == 0:
        return magnitude
    noisy = draw.uniform(0, magnitude) if deviation == math.inf else draw.normal(magnitude, draw.value(deviation))
    return v.clip(noisy, 0, max_magnitude)


def _check_policy(value: object) -> Any:
    name = value.value if isinstance(value, enum.Enum) else value
    if not isinstance(value, Policy) and name not in list(tables.TABLES):
        raise ValueError(f"must be a Policy, an AutoAugmentPolicy or one of {list(tables.TABLES)}")
    return value


class AutoAugment(PolicyTransform):
    """Apply a learned policy: choose a sub-policy, and apply each of its operations with its probability.

    Args:
        policy: An `AutoAugmentPolicy`, "imagenet", "cifar10", "svhn", "v0", "3a", or a `Policy`.
        interpolation: The filter of geometric operations, as for `RandomAffine`.
        fill: The value of pixels outside the input: a number, one for each channel, or "edge" to repeat the edge. It is
            in the image's own units under torchvision's convention, and otherwise in [0, 255]. None means 0.
        magnitude_std: The standard deviation of timm's Gaussian noise on each magnitude, in bins, at least 0. `inf`
            samples uniformly between 0 and the magnitude.
        **options: The keywords below, which all four policy transforms accept.

    Keyword Args:
        convention (str | None): The library whose magnitude ranges apply: "torchvision", "dali" or "timm". None means
            "torchvision", or "timm" for the policies "v0" and "3a".
        monotonic (bool | None): Whether every operation gets stronger with the magnitude. None follows the convention.
        excluded (Sequence[str]): The names of operations to omit.
        max_translate_abs (Numbers | None): The largest translation, or (vertical, horizontal), in pixels, at least 0.
        max_translate_rel (Numbers | None): The same as a fraction of the side, in [0, 1]. Pass at most one of the two.

    Example:
        >>> policy = T.AutoAugment("cifar10", excluded=["Invert"])
        >>> policy(torch.zeros(3, 32, 32, dtype=torch.uint8)).shape, len(policy.compiled.sub_policies)
        (torch.Size([3, 32, 32]), 25)
    """

    policy = ValidatedAttribute(_check_policy)
    magnitude_std = ValidatedAttribute(_check_deviation)

    def __init__(
        self,
        policy: AutoAugmentPolicy | str | Policy = AutoAugmentPolicy.IMAGENET,
        interpolation: InterpolationArg = "nearest",
        fill: Fill | str = None,
        *,
        magnitude_std: FloatArg = 0,
        **options: Any,
    ) -> None:
        super().__init__(interpolation, fill, **options)
        self.policy = policy
        self.magnitude_std = magnitude_std
        self._get_tables()

    @property
    def compiled(self) -> Policy:
        """The `Policy` that runs, after `excluded` and the convention have been applied."""
        return self._get_tables()

    @override
    def _compile(self) -> Policy:
        policy = self.policy
        if not isinstance(policy, Policy):
            policy = self._build_published_policy(getattr(policy, "value", policy))
        elif self.convention not in (None, policy.convention) or any(
            value is not None for value in self._get_range_options().values()
        ):
            raise ValueError("a Policy has its own convention and ranges; pass them to the Policy instead")
        kept = self._drop_excluded([entry.operation for row in policy.sub_policies for entry in row])
        rows = [[entry for entry in row if entry.operation in kept] for row in policy.sub_policies]
        return Policy(policy.name, policy.num_magnitude_bins, rows, convention=policy.convention)

    def _build_published_policy(self, table: str) -> Policy:
        has_eleven_bins = table in ("v0", "3a")
        convention, ranges = (
            self.convention or ("timm" if has_eleven_bins else "torchvision"),
            self._get_range_options(),
        )
        keeps_more_bits = (convention, table) == ("timm", "imagenet") and not self.monotonic
        posterize: str | Augmentation = "PosterizeOriginal" if keeps_more_bits else "Posterize"
        if (self.convention, table) == (None, "v0") and not self.monotonic:
            posterize = conventions.operations("dali")["Posterize"]  # timm's keeps 0 bits at level 2, which is black
        rows = tables.sub_policies(table, posterize)
        if (
            convention == "dali"
            and table in ("cifar10", "svhn")
            and not (self.max_translate_abs or self.max_translate_rel)
        ):
            # DALI's limit of 250 pixels exceeds the size of these images.
            ranges["max_translate_rel"] = conventions.TORCHVISION_MAX_TRANSLATION
        bins = 10 if convention == "torchvision" and not has_eleven_bins else 11
        return Policy(table, bins, rows, convention=convention, **ranges)

    @override
    def draw(self, draw: Draw) -> None:
        policy = self.compiled
        row, last_bin = draw.integer(0, len(policy.sub_policies) - 1), policy.num_magnitude_bins - 1
        for stage in policy.stages:
            index = v.where(
                draw.coin(v.pick(row, stage.probabilities)), v.pick(row, stage.indices), len(stage.operations)
            )
            magnitude = _jitter_magnitude(draw, v.pick(row, stage.magnitudes), self.magnitude_std, last_bin)
            self._apply_selected(draw, stage.operations, index, magnitude / last_bin, policy.convention)


class RandAugment(PolicyTransform):
    """Apply `num_ops` randomly chosen operations at one magnitude.

    Args:
        num_ops: The number of operations for each sample, in [0, 256].
        magnitude: The magnitude, in bins, from 0 to `num_magnitude_bins - 1` or `magnitude_max`.
        num_magnitude_bins: The number of bins that span each operation's range, in [2, 65536].
        interpolation: The filter of geometric operations, as for `RandomAffine`.
        fill: The value of pixels outside the input, as for `AutoAugment`.
        operations: The names and `Augmentation`s to choose from. A dict maps them to weights above 0, and they are then
            sampled without replacement. None means the convention's set.
        p: The probability that a chosen operation is applied, in [0, 1].
        magnitude_std: The standard deviation of Gaussian noise on each operation's magnitude, in bins, at least 0.
            `inf` samples uniformly between 0 and `magnitude`.
        magnitude_max: The largest magnitude, above 0. It may exceed the last bin, which extrapolates the ranges.
        **options: `convention`, `monotonic`, `excluded` and the translation limits, as for `AutoAugment`.

    Example:
        >>> augment = T.RandAugment(num_ops=1, magnitude=30, operations=["Posterize"])
        >>> augment(torch.tensor([[[100, 255]]], dtype=torch.uint8)).tolist()
        [[[96, 240]]]
    """

    _FAMILY = "rand"

    num_ops = ValidatedAttribute(Limits(0, _MAX_CHAIN_LENGTH, is_integer=True).check)
    magnitude = ValidatedAttribute(arguments.number(arguments.NON_NEGATIVE))
    num_magnitude_bins = ValidatedAttribute(BIN_COUNT.check)
    operations = ValidatedAttribute(
        arguments.optional(lambda value: dict(value) if isinstance(value, Mapping) else check_list(value))
    )
    p = ValidatedAttribute(arguments.probability)
    magnitude_std = ValidatedAttribute(_check_deviation)
    magnitude_max = ValidatedAttribute(arguments.optional(arguments.POSITIVE.check))

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: FloatArg = 9,
        num_magnitude_bins: int = 31,
        interpolation: InterpolationArg = "nearest",
        fill: Fill | str = None,
        *,
        operations: OperationsArg | None = None,
        p: FloatArg = 1.0,
        magnitude_std: FloatArg = 0,
        magnitude_max: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(interpolation, fill, **options)
        self.num_ops = num_ops
        self.magnitude = magnitude
        self.num_magnitude_bins = num_magnitude_bins
        self.operations = operations
        self.p = p
        self.magnitude_std = magnitude_std
        self.magnitude_max = magnitude_max
        self._get_tables()

    @override
    def _compile(self) -> tuple[list[Augmentation], list[float] | None, float]:
        max_magnitude = self.magnitude_max or self.num_magnitude_bins - 1
        try:
            arguments.number(Limits(0, max_magnitude))(self.magnitude)
        except ValueError as error:
            raise ValueError(f"magnitude {error}, got {self.magnitude}") from None
        listed = self._resolve_operations(self.operations, self.num_magnitude_bins)
        kept = self._drop_excluded(listed)
        if not isinstance(self.operations, dict):
            return kept, None, max_magnitude
        weights = [
            plain(weight)
            for operation, weight in zip(listed, self.operations.values(), strict=True)
            if operation in kept
        ]
        if not are_weights(weights, len(kept)) or 0 in weights or len(kept) < self.num_ops:
            raise ValueError(
                f"operations must have {self.num_ops} or more entries with weights above 0, got {self.operations}"
            )
        return kept, [math.log(weight) for weight in weights], max_magnitude

    @override
    def draw(self, draw: Draw) -> None:
        operations, log_weights, max_magnitude = self._get_tables()
        magnitude, p = draw.value(self.magnitude), draw.value(self.p)
        if isinstance(self.magnitude, Normal):
            magnitude = v.minimum(magnitude, max_magnitude)
        elif isinstance(self.magnitude, Arg):
            draw.fail_where(
                magnitude > max_magnitude, f"magnitude must be at most {max_magnitude}, got {{}}", magnitude
            )
        order = log_weights and argsort([-(weight + draw.gumbel()) for weight in log_weights])
        for stage in range(self.num_ops):
            index = order[stage] if order else draw.integer(0, len(operations) - 1)
            if self.p != 1:
                index = v.where(draw.coin(p), index, len(operations))
            strength = _jitter_magnitude(draw, magnitude, self.magnitude_std, max_magnitude) / (
                self.num_magnitude_bins - 1
            )
            self._apply_selected(draw, operations, index, strength, self.convention)


class TrivialAugmentWide(PolicyTransform):
    """Apply one uniformly chosen operation at a uniformly chosen magnitude.

    Args:
        num_magnitude_bins: The number of bins that span each operation's range, in [2, 65536].
        interpolation: The filter of geometric operations, as for `RandomAffine`.
        fill: The value of pixels outside the input, as for `AutoAugment`.
        operations: The names and `Augmentation`s to choose from. None means the convention's set.
        **options: `convention`, `monotonic`, `excluded` and the translation limits, as for `AutoAugment`.

    Example:
        >>> augment = T.Batched(T.TrivialAugmentWide(operations=["Brightness"]))
        >>> augment(torch.full((4, 1, 1, 1), 100, dtype=torch.uint8), seed=0).flatten().tolist()
        [189, 136, 110, 166]
    """

    _FAMILY = "trivial"

    num_magnitude_bins = ValidatedAttribute(BIN_COUNT.check)
    operations = ValidatedAttribute(arguments.optional(check_list))

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: InterpolationArg = "nearest",
        fill: Fill | str = None,
        *,
        operations: OperationsArg | None = None,
        **options: Any,
    ) -> None:
        super().__init__(interpolation, fill, **options)
        self.num_magnitude_bins = num_magnitude_bins
        self.operations = operations
        self._get_tables()

    @override
    def _compile(self) -> list[Augmentation]:
        return self._drop_excluded(self._resolve_operations(self.operations, self.num_magnitude_bins))

    @override
    def draw(self, draw: Draw) -> None:
        operations, last_bin = self._get_tables(), self.num_magnitude_bins - 1
        index = draw.integer(0, len(operations) - 1)
        self._apply_selected(draw, operations, index, draw.integer(0, last_bin) / last_bin, self.convention)


class AugMix(PolicyTransform):
    """Blend the image with several versions of itself, each from a chain of random operations.

    Args:
        severity: The number of magnitude bins to sample from, out of 10, in [1, 10].
        mixture_width: The number of chains, in [1, 64].
        chain_depth: The number of operations in a chain, at most 256. Below 1, it is sampled from 1 to 3.
        alpha: The concentration of the Dirichlet and Beta distributions of the weights, above 0.
        all_ops: Whether the default operations include brightness, color, contrast and sharpness.
        interpolation: The filter of geometric operations, as for `RandomAffine`.
        fill: The value of pixels outside the input, as for `AutoAugment`.
        operations: The names and `Augmentation`s to choose from. None means the default set.
        magnitude_std: If set, the magnitude is `severity` plus Gaussian noise of this standard deviation, as in timm.
            At least 0; `inf` samples uniformly between 0 and `severity`.
        **options: `convention`, `monotonic`, `excluded` and the translation limits, as for `AutoAugment`.

    Example:
        >>> augment = T.Batched(T.AugMix(operations=["Invert"], chain_depth=1))
        >>> augment(torch.zeros(4, 1, 1, 1, dtype=torch.uint8), seed=0).flatten().tolist()
        [136, 150, 131, 32]
    """

    _FAMILY = "augmix"

    severity = ValidatedAttribute(arguments.number(Limits(1, 10, is_integer=True)))
    mixture_width = ValidatedAttribute(Limits(1, _MAX_MIXTURE_WIDTH, is_integer=True).check)
    chain_depth = ValidatedAttribute(Limits(high=_MAX_CHAIN_LENGTH, is_integer=True).check)
    alpha = ValidatedAttribute(arguments.number(arguments.POSITIVE))
    operations = ValidatedAttribute(arguments.optional(check_list))
    magnitude_std = ValidatedAttribute(arguments.optional(_check_deviation))

    def __init__(
        self,
        severity: IntArg = 3,
        mixture_width: int = 3,
        chain_depth: int = -1,
        alpha: FloatArg = 1.0,
        all_ops: bool = True,
        interpolation: InterpolationArg = "bilinear",
        fill: Fill | str = None,
        *,
        operations: OperationsArg | None = None,
        magnitude_std: FloatArg | None = None,
        **options: Any,
    ) -> None:
        super().__init__(interpolation, fill, **options)
        self.severity = severity
        self.mixture_width = mixture_width
        self.chain_depth = chain_depth
        self.alpha = alpha
        self.all_ops = all_ops
        self.operations = operations
        self.magnitude_std = magnitude_std
        self._get_tables()

    @override
    def _compile(self) -> list[Augmentation]:
        defaults = (*GEOMETRIC, *TONE_CURVES, *(ENHANCEMENTS if self.all_ops else ()))
        return self._drop_excluded(self._resolve_operations(self.operations or defaults, 10))

    @override
    def draw(self, draw: Draw) -> None:
        operations, severity, alpha = self._get_tables(), draw.value(self.severity), draw.value(self.alpha)
        mixed, augmented = draw.dirichlet(alpha, 2)
        weights = draw.dirichlet(alpha, self.mixture_width)
        chains = [draw.fork() for _ in weights]
        for chain in chains:
            depth = self.chain_depth if self.chain_depth > 0 else chain.integer(1, 3)
            for stage in range(self.chain_depth if self.chain_depth > 0 else 3):
                index = v.where(stage < depth, chain.integer(0, len(operations) - 1), len(operations))
                if self.magnitude_std is None:
                    strength = chain.integer(0, severity - 1) / 9
                else:
                    strength = _jitter_magnitude(chain, severity, self.magnitude_std, 10) / 10
                self._apply_selected(chain, operations, index, strength, self.convention)
        for chain, weight in zip(chains, weights, strict=True):
            mixed = mixed + augmented * weight  # the total weight so far
            draw.blend(chain, augmented * weight / v.maximum(mixed, 1e-300))
            draw.discard(chain)
