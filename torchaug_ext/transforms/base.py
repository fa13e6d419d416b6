"""The base classes of all transforms."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, override

from torch import nn
from torch.compiler import is_dynamo_compiling
from torchvision.transforms import v2

from torchaug_ext import values as v
from torchaug_ext._compat import get_forward_hooks, skip_compilation
from torchaug_ext._ir.expr import Value
from torchaug_ext._runtime import graph, module_calls
from torchaug_ext._runtime.inversion import Plan
from torchaug_ext._runtime.keys import Seed
from torchaug_ext._runtime.pipeline import Pipeline
from torchaug_ext._runtime.steps import PipelineStep
from torchaug_ext._trace import value_ranges
from torchaug_ext._trace.draw import Draw
from torchaug_ext.distributions import Arg, Choice
from torchaug_ext.transforms import arguments
from torchaug_ext.transforms.arguments import FloatArg, InterpolationArg, ValidatedAttribute
from torchaug_ext.transforms.extension_points import TorchvisionExtensionPoints, UnfusedStep, is_builtin

_edit_counter = itertools.count()  # used as strings, since Dynamo would make a changing integer symbolic


class _CachedPipeline:
    """A transform's pipeline, and what is needed to detect an edit of the transform or of its members."""

    latest_version = ""  # that of the transform that was edited last

    def __init__(self, transform: "Transform") -> None:
        self._checked_version = _CachedPipeline.latest_version
        transforms = list(transform.walk_transforms())
        self._versions = [(vars(each), vars(each).get("_edit_token")) for each in transforms]
        attributes = (
            value
            for each in transforms
            for name, value in each.get_attributes().items()
            if each.cacheable or name == "transforms"
        )
        self._containers = [value for value in attributes if isinstance(value, list | dict)]
        self._containers += [hooks for each in transforms for hooks in get_forward_hooks(each)]
        self._snapshots = [container.copy() for container in self._containers]
        self.pipeline = transform.build_pipeline()

    def is_current(self) -> bool:
        if (latest_version := _CachedPipeline.latest_version) is not self._checked_version:
            if any(state.get("_edit_token") is not version for state, version in self._versions):
                return False
            self._checked_version = latest_version
        try:
            return self._containers == self._snapshots
        except (RuntimeError, ValueError):  # an element was replaced by a tensor or an array
            return False


def _call_with_seed(transform: "Transform", *inputs: Any, seed: Seed = None, **keywords: Any) -> Any:
    """The `__call__` of a class that overrides `forward`. It makes `seed` govern the override too."""
    if seed is None:
        return nn.Module.__call__(transform, *inputs, **keywords)
    if "seed" in inspect.signature(transform.forward).parameters:
        keywords["seed"] = seed
    return Pipeline(type(transform).__name__, transform.get_steps(keywords)).run_sample(inputs, seed, {})


class Transform(TorchvisionExtensionPoints, PipelineStep, graph.GraphTransform):
    """The base class of all transforms.

    Override `draw` to write a transform that is fused, batched and seeded. A subclass written for torchvision, with
    `make_params` and `transform`, works too, and is called once for each sample.

    Attributes:
        cacheable: Set it to True in a subclass whose `draw` reads only its argument and the transform's public
            attributes. Its trace is then reused between calls. It is not inherited.

    Example:
        >>> class KeepTopHalf(T.Transform):
        ...     def draw(self, draw):
        ...         height, width = draw.size
        ...         draw.crop(0, 0, height // 2, width)
        >>> KeepTopHalf()(torch.zeros(3, 8, 8)).shape
        torch.Size([3, 4, 8])
    """

    cacheable: ClassVar[bool] = False

    _args: tuple[Arg, ...] = ()
    _cached_pipeline: _CachedPipeline | None = None
    _takes_batch = False
    _is_deterministic = False  # a built-in that draws nothing but the distributions among its arguments
    _is_seeded = True  # if unfused, a call's seed determines what it draws from torch's generator
    _depends_on_layout = True  # it must know which dimension holds the channels

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        namespace = vars(cls)
        cls.cacheable = namespace.get("cacheable", is_builtin(cls))
        if not is_builtin(cls.forward) and cls.__call__ is nn.Module.__call__:
            cls.__call__ = _call_with_seed
        is_replaceable = cls._counterpart_class is not None and is_builtin(cls.draw)
        if cls.draw is not Transform.draw and not is_replaceable and {"make_params", "transform"} & set(namespace):
            raise TypeError(
                f"{cls.__name__} overrides make_params or transform, which a transform with its own draw never calls. "
                "Override draw, or derive from torchaug_ext.Transform or from a transform that torchvision has too."
            )

    def _mark_edited(self) -> None:
        self.__dict__["_edit_token"] = _CachedPipeline.latest_version = str(next(_edit_counter))
        self.__dict__.pop("_cached_pipeline", None)
        self.__dict__.pop("_counterpart", None)

    def __setattr__(self, name: str, value: Any) -> None:
        is_unchanged = name == "training" and vars(self).get(name) is value  # train() is called in every epoch or step
        super().__setattr__(name, value)
        if not is_unchanged:
            self._mark_edited()

    @override
    def register_forward_hook(self, *arguments: Any, **options: Any) -> Any:
        self._mark_edited()
        return super().register_forward_hook(*arguments, **options)

    @override
    def register_forward_pre_hook(self, *arguments: Any, **options: Any) -> Any:
        self._mark_edited()
        return super().register_forward_pre_hook(*arguments, **options)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in super().__getstate__().items()
            if name not in ("_cached_pipeline", "_counterpart", "_edit_token")
        }

    def forward(self, *inputs: Any, seed: Seed = None, **arguments: Any) -> Any:
        """Transform one sample. Calling the transform calls this.

        Args:
            *inputs: The sample: images and targets, nested in any tuples, lists and dicts.
            seed: An integer that determines all random parameters. None takes one from torch's default generator.
            **arguments: The values of the pipeline's `Arg`s, by name.

        Returns:
            The transformed sample, with the structure of `inputs`.
        """
        if is_dynamo_compiling():
            return graph.call_from_compiler(self, self._takes_batch, inputs, seed, arguments)
        if module_calls.waiting_draws and (draw := module_calls.take_waiting_draw(self)) and seed is None:
            return module_calls.continue_draw(draw, self._get_sample_pipeline(), inputs, arguments)
        return self.run_outside_graph(inputs, seed, arguments)

    @skip_compilation
    def run_outside_graph(self, inputs: tuple[Any, ...], seed: Seed, arguments: dict[str, Any]) -> Any:
        """Make the call of `forward`, which torch.compile does not trace."""
        return self.get_pipeline().run_sample(inputs, seed, arguments)

    def plan(self, *inputs: Any, seed: int | None = None, **arguments: Any) -> Plan:
        """Return the plan that the same call would run. Only the steps before an external callable are executed.

        Args:
            *inputs: The sample, as for `forward`.
            seed: The seed, as for `forward`.
            **arguments: The values of the pipeline's `Arg`s, by name.
        """
        return self.get_pipeline().run_sample(inputs, seed, arguments, plans=True)

    @override
    def draw(self, draw: Draw) -> None:
        """Sample random parameters and record operations. Subclasses override this.

        Args:
            draw: The source of random values and image sizes, and the recorder of operations.
        """
        self.draw_unfused(draw)

    def draw_unfused(self, draw: Draw) -> None:
        """Pass the sample through torchvision's `forward`."""
        if self._is_seeded and self._is_deterministic and is_builtin(type(self)):
            draw.skip_position()  # that of the seed, which it does not need
            draw.call(super().forward, type(self).__name__)
        else:
            draw.call(super().forward, type(self).__name__, seeded=self._is_seeded)

    @override
    def draw_irregular(self, draw: Draw) -> None:
        for image in draw.images:
            value_ranges.validate_layout(draw, image, only_arrays=not self._depends_on_layout)
        if reason := self.find_unfusable_input(draw):
            UnfusedStep(self, reason).draw(draw)
        else:
            self.draw(draw)

    def get_steps(self, keywords: dict[str, Any] | None = None) -> Sequence[PipelineStep]:
        """Return the steps that stand for a call of this transform, with `keywords` if it is made directly."""
        has_override = type(self).__call__ is not nn.Module.__call__ or "forward" in self.__dict__
        if not has_override and not get_forward_hooks(self):
            return self._get_forward_steps()
        reason = "it overrides forward or __call__" if has_override else "it has a forward hook"
        call = self if keywords is None else functools.partial(nn.Module.__call__, self)
        return (module_calls.ModuleCall(self, call, self._get_sample_pipeline(), reason, has_override, keywords),)

    def _get_forward_steps(self) -> Sequence[PipelineStep]:
        if overrides := self.find_overrides():
            return (UnfusedStep(self, f"it overrides {', '.join(overrides)}"),)
        return self.flattened()

    def _get_sample_pipeline(self) -> Pipeline:
        return Transform.build_pipeline(self) if self._takes_batch else self.get_pipeline()

    def flattened(self) -> Sequence[PipelineStep]:
        """Return the steps that this transform expands to, in order."""
        return (self,)

    def build_pipeline(self) -> Pipeline:
        """Return a new pipeline for calls of this transform."""
        return Pipeline(type(self).__name__, self._get_forward_steps())

    def get_pipeline(self) -> Pipeline:
        """Return the pipeline of the present attributes. It is the same object until something is edited."""
        cached = self._cached_pipeline
        if cached is None or not cached.is_current():
            cached = self.__dict__["_cached_pipeline"] = _CachedPipeline(self)
        return cached.pipeline

    def get_members(self) -> Iterable[Callable[..., Any]]:
        """Return the transforms and other callables that it holds."""
        return ()

    def walk_transforms(self) -> Iterator["Transform"]:
        """Yield this transform, and those that it holds at any depth."""
        yield self
        for member in self.get_members():
            if isinstance(member, Transform):
                yield from member.walk_transforms()

    @override
    def is_cacheable(self) -> bool:
        return self.cacheable and "draw" not in vars(self) and all(map(is_builtin, self._get_distributions()))

    @override
    def draws_random_values(self) -> bool:
        if not is_builtin(type(self).draw):  # it takes a key from torch's generator only if it draws
            return False
        return not self._is_deterministic or any(not isinstance(each, Arg) for each in self._get_distributions())

    @override
    def reads_images(self) -> bool:
        return type(self).draw is not Transform.draw

    @override
    def calls_external_code(self) -> bool:
        return type(self).draw is Transform.draw

    @override
    def get_args(self) -> Iterable[Arg]:
        return self._args

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={_format_attribute(value)}" for name, value in self.get_attributes().items())


def _format_attribute(value: Any) -> str:
    return repr(value.value if isinstance(value, v2.InterpolationMode) else value)


class LabelingTransform(Transform):
    """The base of transforms that assign roles to the values of a sample, and open it themselves."""

    @override
    def reads_images(self) -> bool:
        return False

    @override
    def labels_sample(self) -> bool:
        return True


class RandomlyApplied(Transform):
    """A transform that is applied to each sample with probability `p`."""

    p = ValidatedAttribute(arguments.probability)

    def __init__(self, p: FloatArg = 0.5) -> None:
        super().__init__()
        self.p = p

    @override
    def draw(self, draw: Draw) -> None:
        if chosen := draw.where(draw.coin(draw.value(self.p))):
            self.draw_chosen(chosen)

    def draw_chosen(self, draw: Draw) -> None:
        """Record the operations for the samples to which the transform is applied."""
        raise NotImplementedError


def draw_filter(draw: Draw, interpolation: InterpolationArg) -> Value:
    """Return each sample's `Filter`, from a validated interpolation argument."""
    if type(interpolation) is not Choice:
        return arguments.FILTERS[interpolation]
    filters = [arguments.FILTERS[mode] for mode in interpolation.values]
    return v.pick(draw.choice(interpolation.p or [1] * len(filters)), filters)
