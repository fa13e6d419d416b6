"""Shared test inputs and assertions."""

import contextlib
import io

import numpy as np
import PIL.Image
import torch
from torch.utils._pytree import tree_flatten

import torchaug_ext as T
from torchaug_ext._backends import override_backend
from torchaug_ext._backends.implementations import CpuBackend
from torchaug_ext._runtime.eager import get_sample
from torchaug_ext._runtime.steps import apply_steps
from torchaug_ext.transforms.containers import Container, flatten

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# In levels of 255. Kernels round once, and fixed point adds a little to that half level.
TOLERANCE = {torch.uint8: 0.75, torch.float32: 0.02, torch.float16: 0.3, torch.bfloat16: 2.0}


def make_noise(*shape, dtype=torch.uint8, seed=0):
    """Return uniform noise, the worst case for a filter. Float dtypes get the same 256 levels."""
    levels = torch.randint(
        0, 256, shape or (3, 37, 53), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed)
    )
    return levels if dtype is torch.uint8 else (levels / 255).to(dtype)


def make_smooth_image(height=48, width=64, seed=0):
    """Return a smooth image that uses only part of the range, as photographs do."""
    control_points = make_noise(1, 3, 5, 6, seed=seed).float()
    smooth = torch.nn.functional.interpolate(control_points, (height, width), mode="bilinear")[0]
    return (smooth * 0.7 + 30 + make_noise(3, height, width, seed=seed) / 16).to(torch.uint8)


def to_pil(image):
    return PIL.Image.fromarray(image.permute(1, 2, 0).squeeze(-1).contiguous().numpy())


def encode_image(image, format="JPEG", **options):
    to_pil(image).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def create_exif(orientation):
    exif = PIL.Image.Exif()
    exif[0x112] = orientation
    return exif.tobytes()


def get_storage_view(tensor):
    """Return a flat view of the storage from the first element of `tensor` to its last."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([extent], [1])


def to_unit_range(image):
    """Return `image` as CHW floats in [0, 1]."""
    if isinstance(image, PIL.Image.Image):
        image = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
    return image / 255 if image.dtype is torch.uint8 else image.float()


def measure_differences(actual, expected):
    """Return the absolute difference of each element, in levels of 255."""
    actual, expected = to_unit_range(actual), to_unit_range(expected)
    assert actual.shape == expected.shape
    return (actual - expected).abs() * 255


def assert_near(actual, expected, levels=None):
    """Assert that `actual` is within `levels` of `expected`, which is clamped if `actual` is uint8."""
    dtype = getattr(actual, "dtype", torch.uint8)
    expected = to_unit_range(expected).clamp(0, 1) if dtype is torch.uint8 else expected
    max_difference = measure_differences(actual, expected).max().item()
    assert max_difference <= (TOLERANCE[dtype] if levels is None else levels + 1e-3)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_sample(actual, expected):
    (actual_leaves, actual_structure), (expected_leaves, expected_structure) = map(tree_flatten, (actual, expected))
    assert actual_structure == expected_structure
    for actual_leaf, expected_leaf in zip(actual_leaves, expected_leaves, strict=True):
        assert type(actual_leaf) is type(expected_leaf)
        if isinstance(expected_leaf, torch.Tensor):
            assert_same(actual_leaf.as_subclass(torch.Tensor), expected_leaf.as_subclass(torch.Tensor))
            for name in ("canvas_size", "format", "clamping_mode"):
                assert getattr(actual_leaf, name, None) == getattr(expected_leaf, name, None)
        else:
            assert actual_leaf == expected_leaf


def use_torch_backend(transform):
    return T.Compose([transform], backend="torch")


class _Untraceable(Container):
    def draw(self, draw):
        get_sample(draw)
        apply_steps(flatten(self.transforms), draw)


def make_eager(pipeline):
    """Return a pipeline with the same random positions that no program serves."""
    return _Untraceable([pipeline])


def compose_unfused(steps):
    """Return a Compose in which an identity function after each step prevents fusion."""
    return T.Compose([part for step in steps for part in (step, lambda image: image)])


class RecordingBackend:
    """Runs plans on the CPU, and records them."""

    supports = CpuBackend().supports

    def __init__(self):
        self.plans = []

    def execute(self, plan, allocate):
        self.plans.append(plan.detach_records())
        return CpuBackend().execute(plan, allocate)


@contextlib.contextmanager
def record_plans():
    with override_backend("cpu", backend := RecordingBackend()):
        yield backend.plans


def sample_steps(transform, image, count=1, seed=0, **arguments):
    """Return, for each of `count` samples, the plan's steps between its load and its store."""
    plan = T.Batched(transform).plan(image.expand(count, *image.shape), seed=seed, **arguments)
    samples = [[] for _ in range(count)]
    row = 0
    for step in plan.steps():  # a sample's records are consecutive, and end with its store
        if step.op is T.Op.LOAD:
            row = int(step.parameters[1]) if step.parameters[1] >= 0 else int(step.parameters[0])
        elif step.op is not T.Op.STORE:
            samples[row].append(step)
    return samples


def sample_parameters(transform, image, op, count=4000, seed=0):
    """Return the parameters of every `op` in the plans of `count` samples, with one row per step."""
    return np.array(
        [step.parameters for steps in sample_steps(transform, image, count, seed) for step in steps if step.op is op]
    )


def get_step_arguments(transform, image, op, seed):
    """Return the arguments of the plan's only `op`."""
    (step,) = (step for step in transform.plan(image, seed=seed).steps() if step.op is op)
    return step.arguments()
