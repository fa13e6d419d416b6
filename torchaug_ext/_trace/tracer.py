"""Records one sample's operations. On numbers this is eager mode; on expressions it yields a program."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch

from torchaug_ext._ir.expr import ROOT_SCOPE, Expr, Scope, UntraceableError, Value, merge
from torchaug_ext._ir.fragment import Fragment, Load, RangeRequirement
from torchaug_ext._ir.geometry import GeometricOp, TargetError
from torchaug_ext._ir.instructions import Opcode
from torchaug_ext._ir.ops import MAX_PIXELS, Op
from torchaug_ext._ir.plan import DTYPE_CODES
from torchaug_ext._sample.adapters import ALPHA_MODES
from torchaug_ext._sample.images import ImageFormat, SourceType
from torchaug_ext._sample.tree import Node
from torchaug_ext._trace.images import ImageState

_MAX_SCOPES = 2048


class Settings(NamedTuple):
    """Options that hold for the rest of a call, across external callables."""

    backend: str = ""  # empty for the fastest
    channels_last: bool = False
    from_numpy: bool = False  # the images were arrays or files, even if they are tensors by now
    is_flow: bool = False  # a tuple is (img1, img2, flow, valid), whatever their classes


class SampleHost(Protocol):
    """A tracer's access to its sample. A symbolic sample raises UntraceableError for what needs concrete data."""

    def open(self) -> None:
        """Add the sample's images to the tracer."""

    def get_key(self) -> int | None:
        """Return the sample's key, or None if it is symbolic."""

    def check_input_range(self, image: ImageState, scope: Scope, requirement: RangeRequirement) -> None:
        """Check that the source of `image` meets `requirement`, for the samples of `scope`."""

    def fork_targets(self, images: Sequence[ImageState], forks: Sequence[ImageState]) -> None:
        """Give `forks` copies of the targets that follow `images`."""

    def replace_targets(self, views: Sequence[Sequence[ImageState]], container: type) -> None:
        """Replace each target by a `container` of its copies in `views`."""

    def swap_stereo_views(self, images: list[ImageState]) -> None:
        """Exchange the two mirrored `images` and their disparities. Raises TargetError if that is not possible."""

    def call(self, function: Callable[..., Any], name: str, get_seed: Callable[[], int] | None) -> None:
        """Execute the recorded operations, and pass the sample through `function`."""

    def map_images(
        self,
        images: Sequence[ImageState],
        function: Callable[[Any], Any],
        name: str,
        get_seed: Callable[[], int] | None,
    ) -> None:
        """Execute the recorded operations, and pass each of `images` through `function`."""


class Tracer:
    """The images of one sample, and the operations recorded on them since they were loaded."""

    transform: object = None  # the one that is drawing, for errors
    is_symbolic = False  # it yields a program
    is_open = False  # the sample's images have been added
    has_pixels = True  # if not, the first image only stands for the targets' canvas
    has_targets = False
    is_stereo = False  # the sample has a disparity
    has_irregular_inputs = False  # each step must check whether it can be fused for them
    pending_device: torch.device | None = None  # where targets and other tensors move when the plan runs
    scope_count = 0

    def __init__(self, settings: Settings, arguments: Mapping[str, Value], sample_index: int | None = None) -> None:
        self.settings = settings
        self.arguments = arguments  # the values of Args
        self.sample_index = sample_index  # in its batch, for errors
        self.fragment: Fragment[Any] = Fragment()
        self.checks: list[Expr] = []
        self.roots: list[ImageState] = []  # those that start from sources
        self.images: list[ImageState] = []  # those in the sample; draws share this list object
        self._constants: list[tuple[int, torch.Tensor]] = []  # buffers, and the tensors that start them
        self.forks: list[ImageState] = []  # in use, but not part of the sample

    def fail(self, message: str, error_type: type[Exception] = ValueError) -> NoReturn:
        """Raise an error that names the transform and the sample."""
        location = "" if self.sample_index is None else f" (sample {self.sample_index})"
        raise error_type(f"{type(self.transform).__name__}: {message}{location}") from None

    def fail_where(self, condition: Value, scope: Scope, message: str, *values: Value) -> None:
        """Raise if `condition` holds. If a program's check fails, the call is repeated eagerly to raise the error."""
        if type(condition) is Expr:
            self.checks.append(Expr(Opcode.CHECK, (condition,), bool, scope))
        elif condition:
            self.fail(message.format(*values))

    def check_size(self, height: Value, width: Value, scope: Scope) -> None:
        """Reject a size that is empty or beyond the limit."""
        is_invalid = (height < 1) | (width < 1) | (height * 1.0 * width > MAX_PIXELS)
        if is_invalid is not False:
            self.fail_where(is_invalid, scope, "an image must have from 1 to 2^28 pixels, got {}x{}", height, width)

    def create_scope(self, parent: Scope, condition: Expr) -> Scope:
        """Return the samples of `parent` for which `condition` holds."""
        self.scope_count += 1
        if self.scope_count > _MAX_SCOPES:
            raise UntraceableError(f"a program has at most {_MAX_SCOPES} branches")
        return Scope(parent, condition)

    def load_image(
        self, image: ImageState, source_index: int, format: ImageFormat, height: Value, width: Value
    ) -> None:
        """Start `image` from a source, which must be one that operations accept."""
        if format.dtype not in DTYPE_CODES:
            self.fail(f"images must have a real dtype that torchvision supports, got {format.dtype}", TypeError)
        if 0 in format.leading_shape:
            self.fail(f"an image is empty: its leading dimensions are {format.leading_shape}")
        self.check_size(height, width, ROOT_SCOPE)
        image.reset(source_index, self.fragment.add_buffer(), format, height, width)
        if image.unchecked_layout or format.mode in ALPHA_MODES:
            self.has_irregular_inputs = True
        self.fragment.dtypes.add(format.dtype)
        self.fragment.needs_torch_ops |= format.needs_torch_ops

    def add_image(self, node: Node, source_index: int, format: ImageFormat, height: Value, width: Value) -> None:
        """Add an image of the sample, whose result goes to `node`."""
        image = ImageState(node)
        self.load_image(image, source_index, format, height, width)
        self.roots.append(image)
        self.images.append(image)
        if format.source_type >= SourceType.ARRAY and not self.settings.from_numpy:
            self.settings = self.settings._replace(from_numpy=True)

    def add_constant(self, tensor: torch.Tensor) -> int:
        """Return a new buffer that holds `tensor`, on the device on which the images end up."""
        if self.is_symbolic:
            raise UntraceableError("a program holds no tensors")
        self._constants.append((buffer := self.fragment.add_buffer(), tensor))
        self.fragment.target_buffers += (buffer,)
        return buffer

    def record(self, image: ImageState, scope: Scope, op: Value, parameters: Sequence[Value]) -> None:
        """Append an operation for the samples of `scope`."""
        if image.is_modified is not True:
            image.is_modified = merge(scope, True, image.is_modified)
        self.fragment.records.append((op, image.buffer, scope, parameters))

    def notify_observers(self, image: ImageState, operation: GeometricOp) -> None:
        """Pass a geometric operation to the boxes, keypoints, masks and flow of `image`."""
        try:
            for observer in image.observers:
                observer.follow(operation)
        except TargetError as error:
            self.fail(str(error), error.error_type)

    def fork_image(self, image: ImageState, scope: Scope) -> ImageState:
        """Return a copy of `image` in a new buffer."""
        image.is_modified = merge(scope, True, image.is_modified)
        fork = copy.copy(image)
        fork.observers, fork.buffer, fork.is_modified = (), self.fragment.add_buffer(), True
        self.record(fork, scope, Op.FORK, (image.buffer - fork.buffer,))
        self.forks.append(fork)
        return fork

    def get_read_rows(self, image: ImageState) -> tuple[Value, Value] | None:
        """Return the top and the bottom of a crop that precedes all other operations, if there is one."""
        for op, buffer, scope, parameters in self.fragment.records[:1]:
            if op is Op.CROP and buffer == image.buffer and scope is ROOT_SCOPE:
                return parameters[0], parameters[0] + parameters[2]
        return None

    def store_images(self, images: Sequence[ImageState], *, is_in_batch: bool) -> list[ImageState]:
        """Append a store for each of `images` that may differ from its source, and return those images."""
        self.fragment.is_traced = 0 < self.fragment.traced_record_count == len(self.fragment.records)
        # As in torchvision, a single image that no operation modified is returned itself.
        if is_in_batch or self.settings.channels_last:
            for image in self.roots:
                image.is_modified = image.is_modified if image.is_pil else True
        stored = [image for image in images if image.is_modified is not False]
        for image in stored:
            if image.is_padded():
                self.fragment.add_record(Op.CHANNELS, image.buffer, 0, 1, 2, 2)
            self.fragment.stores.append(image.create_store(self.settings.channels_last))
        while self._constants:
            buffer, tensor = self._constants.pop()
            if self.roots:
                self.fragment.loads.append(Load(buffer, tensor, self.roots[0].device))
        self.fragment.backend = self.settings.backend
        return stored

    def close(self) -> None:
        """Forget the images, after their results have replaced them in the sample."""
        self.is_open, self.has_pixels, self.has_targets, self.pending_device = False, True, False, None
        self.roots, self.images[:], self.forks = [], [], []
        self.has_irregular_inputs = self.is_stereo = False
