"""The inputs of one call other than its samples, and how its plans are run."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchaug_ext import _backends
from torchaug_ext._ir.expr import Value
from torchaug_ext._ir.hashing import KeyArray, combine_keys
from torchaug_ext._ir.plan import Plan
from torchaug_ext._runtime.keys import Seed, derive_batch_keys, derive_key, needs_validation
from torchaug_ext._sample.tree import SampleValue
from torchaug_ext._trace.tracer import Settings
from torchaug_ext.distributions import Arg, PerSample, plain

type Inputs = tuple[SampleValue, ...]  # the positional arguments of a call
type Keywords = Mapping[str, object]  # the caller's values of Args
# The validated values of Args. An array has a row for each sample.
type BoundArguments = Mapping[str, float | tuple[float, ...] | np.ndarray]
type ExternalFunction = Callable[..., SampleValue]
type PlanRunner = Callable[[Plan], list[Tensor]]

DEFAULT_SETTINGS = Settings()


class Executor(NamedTuple):
    """Runs the last plan of a call. With `run_tail`, that plan is split where its images stop being uint8."""

    run: PlanRunner = _backends.run
    run_tail: PlanRunner | None = None
    defers_unsplit_plan: bool = False  # pass the whole plan to `run_tail` if no later step reads its pixels


DEFAULT_EXECUTOR = Executor()


class Call:
    """The keys and arguments of a call, and its progress through the segments of a pipeline. It pickles."""

    __slots__ = (
        "_batch_call",
        "_keys",
        "_seed",
        "arguments",
        "count",
        "history",
        "is_seeded",
        "position",
        "settings",
        "unpacks",
    )

    def __init__(
        self,
        count: int | None,
        seed: Seed,
        arguments: BoundArguments,
        unpacks: bool,
        keys: int | KeyArray | None = None,
    ) -> None:
        self.count = count  # None for a single sample
        self.arguments = arguments
        self.unpacks = unpacks  # a sample is several positional values
        self.is_seeded = seed is not None
        self.history: list[Plan | str] | None = None  # what has run, if the caller requested the plan
        self.position = 0
        self.settings = DEFAULT_SETTINGS
        self._batch_call: Call | None = None
        self._keys, self._seed = keys, seed
        if needs_validation(seed):
            self._keys, self._seed = self._derive_keys(seed), None

    def _derive_keys(self, seed: Seed) -> int | KeyArray:
        return derive_key(seed) if self.count is None else derive_batch_keys(seed, self.count)

    def get_keys(self) -> int | KeyArray:
        """Return the key of each sample. Without a seed, the first request consumes torch's generator."""
        if self._keys is None:
            batch_keys = self._batch_call and self._batch_call.get_keys()
            self._keys = (
                combine_keys(batch_keys) if isinstance(batch_keys, np.ndarray) else self._derive_keys(self._seed)
            )
        return self._keys

    def derive_joint_call(self, key: int | None = None) -> "Call":
        """Return a call that continues this one on the batch as a single sample, by default with a combined key."""
        joint = Call(None, None, self.arguments, self.unpacks, key)
        joint._batch_call, joint.is_seeded, joint.history = self, self.is_seeded, self.history
        joint.position, joint.settings = self.position, self.settings
        return joint

    def run_plan(self, runner: PlanRunner, plan: Plan) -> list[Tensor]:
        """Return the plan's outputs, and add it to the history if one is kept."""
        outputs = runner(plan)
        if self.history is not None:
            self.history.append(plan.detach_records())
        return outputs


def select_sample_arguments(arguments: BoundArguments, index: int) -> dict[str, Value]:
    """Return one sample's values of the bound `arguments`."""
    selected: dict[str, Value] = dict(arguments)
    for name, value in selected.items():
        if type(value) is np.ndarray:
            selected[name] = tuple(value[index].tolist()) if value.ndim == 2 else value[index].item()
    return selected


def bind_arguments(owner: str, args: Sequence[Arg], keywords: Keywords, count: int) -> BoundArguments:
    """Return the call's keywords, validated against every Arg, whether or not a sample will reach it."""
    if not args and not keywords:
        return {}
    names = sorted({arg.name for arg in args})
    if unused := [name for name in keywords if name not in names]:
        raise TypeError(f"{owner}: no Arg is named {unused[0]!r}; the names are {names}")
    bound = {}
    for arg in args:
        if arg.name not in keywords:
            raise TypeError(f"{owner}: the call must pass {arg.name}=..., for Arg({arg.name!r})")
        keyword = keywords[arg.name]
        is_per_sample = isinstance(keyword, PerSample)
        values = keyword.values if isinstance(keyword, PerSample) else [plain(keyword)]
        if is_per_sample and len(values) != count:
            raise ValueError(f"{owner}: {arg.name} has {len(values)} values for {count} samples")
        try:
            values = [arg.validate_value(value) for value in values]
        except (TypeError, ValueError) as error:
            raise type(error)(f"{owner}: {error}") from None
        bound[arg.name] = np.array(values, dtype=float) if is_per_sample else values[0]
    return bound
