"""torchvision's extension points for fused transforms: overridden methods and registered kernels.

A transform that one of them applies to runs as its torchvision counterpart, unfused.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, override

from torchvision.transforms import v2

from torchaug_ext._runtime.eager import EagerSample, reject_unmovable_fields
from torchaug_ext._runtime.steps import PipelineStep
from torchaug_ext._sample.adapters import ALPHA_MODES
from torchaug_ext._targets.guards import get_custom_functionals, is_unknown_class
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Distribution
from torchaug_ext.transforms import torchvision_counterparts as counterparts
from torchaug_ext.transforms.arguments import find_distributions


def is_builtin(definition: object) -> bool:
    """Return whether a class or a function is defined in this package."""
    return (getattr(definition, "__module__", None) or "").startswith("torchaug_ext.")


class TorchvisionExtensionPoints(v2.Transform):
    """Gives a fused transform the methods of torchvision's class of the same name."""

    _builtin_class: ClassVar[type]  # the closest base that this package defines
    _counterpart_class: ClassVar[Any] = None
    _counterpart: Any = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._builtin_class = next(filter(is_builtin, cls.__mro__))
        cls._counterpart_class = counterparts.find_counterpart_class(cls._builtin_class)
        if is_builtin(cls) and hasattr(cls._counterpart_class, "get_params"):
            cls.get_params = staticmethod(cls._counterpart_class.get_params)

    def get_attributes(self) -> dict[str, Any]:
        """Return the public attributes."""
        return {name: value for name, value in vars(self).items() if name[0] != "_" and name != "training"}

    def _get_distributions(self) -> list[Distribution]:
        return find_distributions(self.get_attributes().values())

    def _get_counterpart(self) -> Any:
        """Return torchvision's transform with the present attributes."""
        if self._counterpart is None:
            try:
                if distributions := self._get_distributions():
                    raise TypeError(f"it takes no distribution or Arg, got {distributions[0]!r}")
                counterpart = counterparts.build_counterpart(self, self._builtin_class, self._counterpart_class)
            except (TypeError, ValueError) as error:
                name = self._counterpart_class.__name__
                raise TypeError(
                    f"{type(self).__name__}: needs torchvision's {name} to run unfused, but {error}"
                ) from None
            self.__dict__["_counterpart"] = counterpart
        return self._counterpart

    @property
    def _fill(self) -> Any:
        """The fills by class, which torchvision's subclasses read."""
        return self.__dict__["_fill"] if "_fill" in self.__dict__ else self._get_counterpart()._fill

    @_fill.setter
    def _fill(self, fill: object) -> None:
        self.__dict__["_fill"] = fill

    @override
    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        """Return parameters from torch's generator, as torchvision's class does."""
        owner: Any = super() if self._counterpart_class is None else self._get_counterpart()
        return owner.make_params(flat_inputs)

    @override
    def transform(self, inpt: object, params: dict[str, Any]) -> Any:
        """Apply the result of `make_params` to one value, with torchvision's kernels."""
        owner: Any = super() if self._counterpart_class is None else self._get_counterpart()
        return owner.transform(inpt, params)

    def find_overrides(self) -> list[str]:
        """Return the names of the counterpart's methods and tables that the user has replaced."""
        if self._counterpart_class is None:
            return []
        names = counterparts.get_extension_points(self._counterpart_class)
        overrides = names.intersection(self.__dict__)
        for base in type(self).__mro__[: type(self).__mro__.index(self._builtin_class)]:
            overrides |= names.intersection(vars(base))
        return sorted(overrides)

    def find_unfusable_input(self, draw: Draw) -> str | None:
        """Return why only the counterpart can transform the sample, or None if that is not so."""
        counterpart_class = self._counterpart_class
        if counterpart_class is None or not is_builtin(type(self).draw):
            return None
        for tensor_class in draw.host.custom_classes if isinstance(draw.host, EagerSample) else ():
            functionals = get_custom_functionals(tensor_class)
            # Once a class has kernels, torchvision's rule holds: a functional without one leaves it as it is.
            is_skipped = functionals and is_unknown_class(tensor_class) and counterparts.is_geometric(counterpart_class)
            if is_skipped or counterparts.calls_functional(counterpart_class, functionals):
                return f"{tensor_class.__name__} has registered kernels"
        has_alpha = any(image.mode in ALPHA_MODES for image in draw.images)
        if has_alpha and counterparts.preserves_alpha(counterpart_class) and not self._get_distributions():
            return "the image has an alpha channel"
        return None

    def call_counterpart(self, *inputs: object) -> Any:
        """Transform a sample with torchvision's `forward`, and with the user's overrides."""
        names = ("make_params", "transform", *self.find_overrides())
        overrides = {name: getattr(self, name) for name in names}
        return counterparts.bind_overrides(self._get_counterpart(), overrides).forward(*inputs)

    def is_geometric(self) -> bool:
        """Return whether the counterpart moves pixels."""
        return counterparts.is_geometric(self._counterpart_class)


@dataclass(frozen=True)
class UnfusedStep(PipelineStep):
    """A built-in transform that runs as its torchvision counterpart."""

    transform: Any
    reason: str

    @override
    def reads_images(self) -> bool:
        return not self.mixes_samples()  # torchvision takes neither arrays nor files

    @override
    def calls_external_code(self) -> bool:
        return True

    @override
    def mixes_samples(self) -> bool:
        return self.transform.mixes_samples()

    @override
    def get_args(self) -> Iterable[Any]:
        return self.transform.get_args()

    @override
    def draw(self, draw: Draw) -> None:
        draw.tracer.transform = self.transform
        if self.transform.is_geometric():
            reject_unmovable_fields(draw)
        name = f"{type(self.transform).__name__}, unfused: {self.reason}"
        draw.call(self.transform.call_counterpart, name, seeded=True)
