"""Seeds what external code draws from torch, in the calling thread only."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchaug_ext import _compat
from torchaug_ext._compat import OpOverload


def _get_device(arguments: Sequence[object], keywords: Mapping[str, Any]) -> torch.device:
    tensor_devices = (argument.device for argument in arguments if isinstance(argument, torch.Tensor))
    return keywords.get("device") or next(tensor_devices, torch.device("cpu"))


class _SeededMode(_compat.TorchDispatchMode):
    """Passes a private generator to each random operator that would use a default one."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def _get_generator(self, device: torch.device) -> torch.Generator:
        if device.type != "cpu" and device.index is None:
            device = torch.empty(0, device=device).device
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        keywords = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags or (device := _get_device(args, keywords)).type == "meta":
            return func(*args, **keywords)
        if (found := _compat.find_generator_overload(func)) is None:
            return self._call_with_default_generator(func, args, keywords, device)
        overload, index = found
        if keywords.get("generator") is not None or len(args) > index:  # the caller passed a generator
            return func(*args, **keywords)
        return overload(*args, **keywords | {"generator": self._get_generator(device)})

    def _call_with_default_generator(
        self, func: OpOverload, args: Sequence[object], keywords: dict[str, object], device: torch.device
    ) -> object:
        """Swap the state into the default generator, for operators such as dropout that take no generator."""
        generator = self._get_generator(device)
        is_cpu = device.type == "cpu"
        default = (
            torch.default_generator
            if is_cpu
            else torch.get_device_module(device).default_generators[generator.device.index]
        )
        state = default.get_state()
        default.set_state(generator.get_state())
        try:
            return func(*args, **keywords)
        finally:
            generator.set_state(default.get_state())
            default.set_state(state)


def seed_torch(seed: int) -> contextlib.AbstractContextManager[None]:
    """Return a context in which this thread draws what it would after `torch.manual_seed(seed)`."""
    return _compat.enter_dispatch_mode(_SeededMode(seed))
