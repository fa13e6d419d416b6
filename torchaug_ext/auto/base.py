"""The base class of the automatic policies."""

from collections.abc import Mapping, Sequence, Set
from typing import Any, override

from torchaug_ext._ir.expr import Value
from torchaug_ext._ir.geometry import Fill
from torchaug_ext._trace.draw import Draw
from torchaug_ext.auto import conventions
from torchaug_ext.auto.operation import Augmentation, Style
from torchaug_ext.auto.policy import Policy
from torchaug_ext.distributions import is_sequence
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import InterpolationArg, Numbers, ValidatedAttribute
from torchaug_ext.transforms.base import Transform, draw_filter

type OperationsArg = Sequence[str | Augmentation] | Mapping[str | Augmentation, float]


GEOMETRIC = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
ENHANCEMENTS = ("Brightness", "Color", "Contrast", "Sharpness")
TONE_CURVES = ("Posterize", "Solarize", "AutoContrast", "Equalize")


def check_list(value: Any) -> tuple[Any, ...]:
    """Return a list of operations or of their names as a tuple."""
    if not is_sequence(value) and not isinstance(value, Set):
        raise TypeError("must be a list")
    return tuple(value)


class PolicyTransform(Transform):
    """The base of the four policy transforms: it resolves the convention and applies each sample's operation."""

    _FAMILY: str

    interpolation = ValidatedAttribute(arguments.interpolation(warps=True))
    fill = ValidatedAttribute(
        lambda value: value if isinstance(value, str) and value == "edge" else arguments.fill(value)
    )
    convention = ValidatedAttribute(arguments.optional(conventions.check_convention))
    monotonic = ValidatedAttribute(arguments.one_of(None, False, True))
    excluded = ValidatedAttribute(check_list)
    max_translate_abs = ValidatedAttribute(conventions.check_pixels)
    max_translate_rel = ValidatedAttribute(conventions.check_fraction)

    def __init__(
        self,
        interpolation: InterpolationArg,
        fill: Fill | str,
        *,
        convention: str | None = None,
        monotonic: bool | None = None,
        excluded: Sequence[str] = (),
        max_translate_abs: Numbers | None = None,
        max_translate_rel: Numbers | None = None,
    ) -> None:
        super().__init__()
        self.interpolation = interpolation
        self.fill = fill
        self.convention = convention
        self.monotonic = monotonic
        self.excluded = excluded
        self.max_translate_abs = max_translate_abs
        self.max_translate_rel = max_translate_rel

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        self.__dict__["_compiled"] = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_compiled": None}

    def _get_tables(self) -> Any:
        """Return the cached result of `_compile` for the current attributes."""
        if self.__dict__["_compiled"] is None:
            try:
                self.__dict__["_compiled"] = self._compile()
            except (TypeError, ValueError) as error:
                raise type(error)(f"{type(self).__name__}: {error}") from None
        return self.__dict__["_compiled"]

    def _compile(self) -> Any:
        raise NotImplementedError

    @override
    def is_cacheable(self) -> bool:
        sources = getattr(self, "operations", None) or ()
        if isinstance(policy := getattr(self, "policy", None), Policy):
            sources = [entry.operation for row in policy.sub_policies for entry in row]
        return super().is_cacheable() and all(each.is_builtin() for each in sources if isinstance(each, Augmentation))

    def _get_range_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("monotonic", "max_translate_abs", "max_translate_rel")}

    def _drop_excluded(self, operations: Sequence[Augmentation]) -> list[Augmentation]:
        def normalize_name(name: object) -> str:  # DALI writes shear_x for ShearX
            return str(name).replace("_", "").lower()

        known = {normalize_name(operation) for operation in operations}
        if unknown := [name for name in self.excluded if normalize_name(name) not in known]:
            raise ValueError(f"excluded must name some of {list(dict.fromkeys(map(str, operations)))}, got {unknown}")
        kept = [
            operation for operation in operations if normalize_name(operation) not in map(normalize_name, self.excluded)
        ]
        if not kept:
            raise ValueError(f"no operation is left to choose from with excluded={list(self.excluded)}")
        return kept

    def _resolve_operations(self, listed: Sequence[Any] | None, bins: int) -> list[Augmentation]:
        known = conventions.operations(self.convention or "torchvision", self._FAMILY, **self._get_range_options())
        if listed is None:
            extra = ("Invert", "SolarizeAdd") if self.convention == "timm" else ("Identity",)
            listed = (*extra, *GEOMETRIC, *ENHANCEMENTS, *TONE_CURVES)
        operations = [conventions.resolve(operation, known) for operation in listed]
        for operation in operations:
            operation.check_bins(bins)
        return operations

    def _apply_selected(
        self, draw: Draw, operations: Sequence[Augmentation], index: Value, strength: Value, convention: str | None
    ) -> None:
        """Apply each sample's operation. An index of `len(operations)` means no operation."""
        negated, filter = draw.coin(), draw_filter(draw, self.interpolation)
        style = Style(filter, self.fill, conventions.BORDERS[convention or "torchvision"])
        for branch, chosen in draw.branches(index):
            if branch < len(operations):
                operation = operations[branch]
                operation.apply(chosen, strength, operation.randomly_negate and negated, style)
