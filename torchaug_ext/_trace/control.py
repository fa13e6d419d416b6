"""Control flow for draws: which samples, and which of their images, the next operations apply to."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Self, override

import numpy as np
from numpy.typing import NDArray

from torchaug_ext import values as v
from torchaug_ext._ir.expr import ROOT_SCOPE, Expr, Scope, UntraceableError, Value, fold_branches, infer_domain, merge
from torchaug_ext._ir.geometry import GeometryObserver
from torchaug_ext._ir.hashing import ATTEMPT_STRIDE, MASK, POSITION_STRIDE, hash_array, hash_bits, split_key
from torchaug_ext._ir.instructions import Opcode
from torchaug_ext._trace.images import ImageState
from torchaug_ext._trace.random import RandomStream
from torchaug_ext._trace.tracer import SampleHost, Tracer
from torchaug_ext.distributions import Distribution


class DrawControl(RandomStream):
    """A view of a tracer: a scope of samples, a random position and the selected images.

    The order of random calls must not depend on drawn values: branch with `where` and `branches`, and
    loop with `retry`, never with Python's `if` or `while`.
    """

    __slots__ = ("host", "images", "key_offset", "scope", "tracer")

    def __init__(
        self,
        tracer: Tracer,
        host: SampleHost,
        position: int = 0,
        scope: Scope = ROOT_SCOPE,
        images: list[ImageState] | None = None,
        key_offset: int = 0,
    ) -> None:
        self.tracer = tracer
        self.host = host
        self.position = position
        self.scope = scope
        self.images = tracer.images if images is None else images
        self.key_offset = key_offset  # distinguishes the attempts of `retry`

    def _derive(self, position: int, scope: Scope, images: list[ImageState]) -> Self:
        return type(self)(self.tracer, self.host, position, scope, images, self.key_offset)

    def split_off(self) -> Self:
        """Return a draw that continues from this position, and move this one to positions that it will not reach."""
        continuation = self._derive(self.position, self.scope, self.images)
        self.position = hash_bits(self.skip_position())
        return continuation

    @override
    def _draw_unit(self) -> Value:
        key, position = self.host.get_key(), self.skip_position()
        if key is None:
            return Expr(Opcode.UNIFORM, (), float, self.key_offset + position & MASK)
        return (hash_bits(key + self.key_offset + position & MASK) >> 11) * 2.0**-53

    def uniform_matrix(self, row_count: int, column_count: int) -> NDArray[np.float64]:
        """Return independent floats in [0, 1). This needs a concrete key, so the sample is drawn eagerly.

        Args:
            row_count: The number of rows.
            column_count: The number of columns.
        """
        if (key := self.host.get_key()) is None:
            raise UntraceableError("uniform_matrix needs a concrete key")
        start = self._open_nested_position()
        positions = np.array([[start + (row + 1) * POSITION_STRIDE & MASK] for row in range(row_count)], np.uint64)
        return (hash_array(split_key(key + self.key_offset, column_count) + positions) >> 11) * 2.0**-53

    @property
    def size(self) -> tuple[Value, Value]:
        """The height and the width, which all of a sample's images must share."""
        height, width = self.images[0].height, self.images[0].width
        for image in self.images[1:]:
            differs = (height != image.height) | (width != image.width)
            message = "a sample's images must have one size, got {}x{} and {}x{}"
            self.fail_where(differs, message, height, width, image.height, image.width)
        return height, width

    def fail(self, message: str, error_type: type[Exception] = ValueError) -> NoReturn:
        """Raise an error whose message names the transform.

        Args:
            message: The description of the error.
            error_type: The class of the exception.
        """
        self.tracer.fail(message, error_type)

    def fail_where(self, condition: Value, message: str, *values: Value) -> None:
        """Raise ValueError for the first sample that meets a condition.

        Args:
            condition: A bool or a symbolic condition.
            message: A format string with one `{}` for each of `values`.
            *values: The values to report for that sample.
        """
        if condition is not False:
            self.tracer.fail_where(condition, self.scope, message, *values)

    def value(self, argument: object) -> Value:
        """Return the sample's value of a transform's argument.

        Args:
            argument: A number, which is returned; a tuple (low, high), which is sampled uniformly; or a distribution or
                an `Arg`.
        """
        if type(argument) is tuple:
            low, high = argument
            return self.uniform(low, high)
        return argument.sample(self) if isinstance(argument, Distribution) else argument

    def pair(self, argument: object) -> tuple[Value, Value]:
        """Return the sample's two values of an argument such as a size.

        Args:
            argument: A tuple of two arguments for `value`, or one that is sampled once for both.
        """
        if type(argument) is tuple:
            return self.value(argument[0]), self.value(argument[1])
        drawn = self.value(argument)
        return drawn if type(drawn) is tuple else (drawn, drawn)

    def argument(self, name: str) -> Value:
        """Return the sample's value of the call's keyword `name`.

        Args:
            name: The name of one of the pipeline's `Arg`s.
        """
        return self.tracer.arguments[name]

    def _narrow(self, condition: Value, position: int) -> Self | None:
        if type(condition) is Expr:
            return self._derive(position, self.tracer.create_scope(self.scope, condition), self.images)
        return self._derive(position, self.scope, self.images) if condition else None

    def where(self, condition: Value) -> Self | None:
        """Return a `Draw` for the samples that meet a condition, or None if it is known that there are none.

        Args:
            condition: A bool or a symbolic condition.
        """
        return self._narrow(condition, self._open_nested_position())

    def restrict(self, condition: Value) -> Self | None:
        """Act as `where`, for a branch that samples no random values. It consumes no random position.

        Args:
            condition: A bool or a symbolic condition.
        """
        return self._narrow(condition, self.position)

    def branches(self, index: Value) -> Iterator[tuple[int, Self]]:
        """Yield each value that `index` may take, with a `Draw` for the samples that have it.

        Args:
            index: An integer with at most 1024 possible values, such as the result of `choice`.
        """
        position, scopes = self._open_nested_position(), []
        for candidate in infer_domain(index):
            if branch := self._narrow(index == candidate, position):
                scopes.append(branch.scope)
                yield int(candidate), branch
        if type(index) is Expr:
            for image in self.images:
                image.height, image.width = fold_branches(image.height, scopes), fold_branches(image.width, scopes)

    def select(self, values: Value, drawn_by: "DrawControl") -> Value:
        """Return `values`. A value that an enclosing draw drew is valid in its branches as it is."""
        return values

    def retry(self, attempts: int, propose: Callable[[Self], Sequence[Value]]) -> Sequence[Value]:
        """Return the first accepted proposal, or else the last.

        Args:
            attempts: The largest number of proposals, a Python integer of at least 1.
            propose: Receives a `Draw` for one attempt, and returns (accepted, *values).
        """
        position, scope = self._open_nested_position(), self.scope
        undecided: list[tuple[Scope, Sequence[Value]]] = []  # each with the samples that reject it
        for attempt in range(attempts):
            draw = self._derive(position, scope, self.images)
            draw.key_offset += attempt * ATTEMPT_STRIDE
            proposal = propose(draw)
            if type(proposal[0]) is not Expr:
                if proposal[0]:
                    break
            elif attempt < attempts - 1:
                scope = self.tracer.create_scope(scope, proposal[0] == 0)
                undecided.append((scope, proposal))
        for scope, earlier in reversed(undecided):
            proposal = [merge(scope, *pair) for pair in zip(proposal, earlier, strict=True)]
        return proposal

    def dirichlet(self, alpha: Value, count: int) -> list[Value]:
        """Return `count` fractions that sum to 1. The first of two is Beta(alpha, alpha).

        Args:
            alpha: The concentration of the symmetric Dirichlet distribution, above 0.
            count: The number of fractions, a Python integer of at least 1.
        """
        logs = [self._draw_log_gamma(alpha) for _ in range(count)]
        largest = functools.reduce(v.maximum, logs)
        weights = [v.exp(log - largest) for log in logs]
        weight_sum = v.total(weights)
        return [weight / weight_sum for weight in weights]

    def _draw_log_gamma(self, shape: Value) -> Value:
        """Apply Marsaglia and Tsang's method at shape + 1, and scale down. Logarithms avoid underflow."""
        d = shape + 2 / 3

        def propose(attempt: DrawControl) -> tuple[Value, Value]:
            x = attempt.normal()
            cube = v.maximum(1 + x / v.sqrt(9 * d), 1e-9) ** 3
            return v.log(1 - attempt.uniform()) < x * x / 2 + d * (1 - cube + v.log(cube)), d * cube

        _, gamma = self.retry(8, propose)  # an attempt is accepted with probability 0.95
        return v.log(gamma) + v.log(1 - self.uniform()) / shape

    def each_image(self) -> Sequence[Self]:
        """Return a `Draw` for each image, for operations that depend on its size. They must sample no random values."""
        if len(self.images) == 1:
            return (self,)
        return [self._derive(self.position, self.scope, [image]) for image in self.images]

    def frame(self, index: int) -> Self:
        """Return a `Draw` for one of the sample's images, with independent random values.

        Args:
            index: The position of the image in the sample, a Python integer.
        """
        return self._derive(self._open_nested_position(), self.scope, [self.images[index]])

    def release(self, observers: Sequence[GeometryObserver]) -> None:
        """Stop passing geometric operations to `observers`."""
        for image in self.images:
            image.observers = tuple(observer for observer in image.observers if observer not in observers)

    def fork(self, *, with_targets: bool = False) -> Self:
        """Return a `Draw` on copies of the images, with independent random values.

        End it with `discard` or `replace_with`.

        Args:
            with_targets: Whether to copy the targets too. Otherwise, a fork of a sample with targets ignores warps and
                shifts.
        """
        forks = [self.tracer.fork_image(image, self.scope) for image in self.images]
        if with_targets:
            self.host.fork_targets(self.images, forks)
        elif self.tracer.has_targets:
            for fork in forks:
                fork.is_pinned = True
        return self._derive(self._open_nested_position(), self.scope, forks)

    def discard(self, fork: "DrawControl") -> None:
        """End a fork without returning it.

        Args:
            fork: A result of `fork`.
        """
        self.tracer.forks = [image for image in self.tracer.forks if image not in fork.images]

    def replace_with(self, forks: Sequence["DrawControl"], container: type = list) -> None:
        """Replace each image and target by a list or a tuple of its copies in `forks`.

        Args:
            forks: Results of `fork`, one for each view.
            container: `list` or `tuple`.
        """
        self.require_unconditional()
        if self.images is not self.tracer.images:
            self.fail("cannot make views inside a view")
        self.host.replace_targets([fork.images for fork in forks], container)
        for image, *views in zip(self.images, *(fork.images for fork in forks), strict=True):
            for view, node in zip(views, image.node.replace_with_views(len(views), container), strict=True):
                view.node = node
        self.images[:] = [image for fork in forks for image in fork.images]
        for fork in forks:
            self.discard(fork)

    def require_unconditional(self) -> None:
        """Call this before changing what all samples of a program share, such as the dtype."""
        if self.scope is not ROOT_SCOPE:
            raise UntraceableError("a branch changes the format or the structure of the sample")

    def defer_seed(self) -> Callable[[], int]:
        """Act as `seed`, but take the sample's key only if the returned function is called."""
        get_seed = self._derive(self.position, self.scope, self.images).seed
        self.skip_position()
        return get_seed

    def call(self, function: Callable[..., Any], name: str, *, seeded: bool = False) -> None:
        """Execute the recorded operations, and pass the sample through a function. In a fork, it gets only the image.

        Args:
            function: Takes the sample, and returns the transformed sample.
            name: The name in plans and error messages.
            seeded: Whether the call's seed also determines what `function` samples from torch's generator.
        """
        get_seed = self.defer_seed() if seeded else None
        if self.images is self.tracer.images:
            self.host.call(function, name, get_seed)
        else:
            self._require_no_observers(name)
            self.host.map_images(self.images, function, name, get_seed)

    def execute(self) -> None:
        """Execute the operations so far, so that later ones start from their results."""
        self.call(lambda *sample: sample if len(sample) > 1 else sample[0], "execute")
        self.host.open()

    def map_images(self, function: Callable[[Any], Any], name: str, *, keeps_geometry: bool = False) -> None:
        """Execute the recorded operations, and pass each image through a function.

        Args:
            function: Takes an image, and returns an image.
            name: The name in plans and error messages.
            keeps_geometry: Whether `function` moves no pixel. Otherwise a sample with targets is an error.
        """
        if not keeps_geometry:
            self._require_no_observers(name)
        self.host.map_images(self.images, function, name, None)

    def _require_no_observers(self, name: str) -> None:
        if self.tracer.has_pixels and any(image.observers for image in self.images):
            self.fail(
                f"{name} would see only the image, and could move it away from its boxes, masks or flow", TypeError
            )
