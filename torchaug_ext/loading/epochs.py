"""Keeps a loader's epoch consistent with those of its samplers and of an iterable dataset."""

import numbers
from collections.abc import Iterable
from typing import Any

_EPOCH_ATTRIBUTES = ("epoch", "_epoch", "current_epoch")


class _ObservedEpoch(int):
    """An epoch attribute that the loader has seen. Any later `set_epoch` replaces it, even with an equal value."""


def _read_epoch(component: object) -> Any:
    values = (getattr(component, name, None) for name in _EPOCH_ATTRIBUTES)
    return next((value for value in values if isinstance(value, numbers.Integral)), None)


class EpochCounter:
    """The epoch of a loader's next pass.

    Each pass takes the next epoch, and sets it on the components. Once the caller sets a component's epoch, the
    counter follows that, and leaves the components to the caller.

    Args:
        components: Samplers and an iterable dataset. Those without `set_epoch` are ignored.
    """

    def __init__(self, components: Iterable[Any]) -> None:
        self.epoch = 0
        self.component_epoch: int | None = None  # the latest that was set on the components, by anyone
        self.is_external = False  # the caller controls the components' epoch
        self._components = list({id(each): each for each in components if hasattr(each, "set_epoch")}.values())
        self._observed: list[Any] = [0] * len(self._components)

    def _observe_components(self) -> None:
        for component in self._components:
            attributes = getattr(component, "__dict__", {})
            for name in _EPOCH_ATTRIBUTES:
                if isinstance(attributes.get(name), int):
                    attributes[name] = _ObservedEpoch(attributes[name])
        self._observed = list(map(_read_epoch, self._components))

    def poll_external_epoch(self) -> int | None:
        """Return the epoch that the caller has set on a component since the last poll."""
        for component, observed in zip(self._components, self._observed, strict=True):
            value = _read_epoch(component)
            if value is not None and (value is not observed if type(observed) is _ObservedEpoch else value != observed):
                self._observe_components()
                self.component_epoch, self.is_external = int(value), True
                return self.component_epoch
        return None

    def set_epoch(self, epoch: int, component_epoch: int) -> None:
        """Set the epoch of the next pass, and `component_epoch` on all components."""
        self.epoch, self.component_epoch, self.is_external = epoch, component_epoch, component_epoch != epoch
        for component in self._components:
            component.set_epoch(component_epoch)
        self._observe_components()

    def start_pass(self) -> int:
        """Return the epoch of a new pass."""
        # An epoch that cannot be read may be the caller's, so it is not overwritten.
        readable = [component for component in self._components if _read_epoch(component) is not None]
        if readable and not self.is_external:
            self.component_epoch = self.epoch
            for component in readable:
                component.set_epoch(self.epoch)
            self._observe_components()
        self.epoch += 1
        return self.epoch - 1
