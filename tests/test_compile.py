"""torch.compile, and the operators' contracts with torch's tracers."""

import collections
import ctypes
import itertools

import pytest
import torch
from common import MEAN, STD, assert_same, assert_same_sample, encode_image, make_noise, make_smooth_image
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision import tv_tensors
from torchvision.transforms import v2

import torchaug_ext as T
from torchaug_ext._backends import cuda
from torchaug_ext._compat import skip_compilation
from torchaug_ext._native import cpu_library
from torchaug_ext._native.status import Status, call_operator


class Model(nn.Module):
    def __init__(self, augment):
        super().__init__()
        self.augment = augment
        self.convolve = nn.Conv2d(3, 2, 3)

    def forward(self, images):
        return self.convolve(self.augment(images.flip(-1))).relu()


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    torch.compiler.reset()


def scale_to_unit(image):
    return image / 255


FIXED_SHAPE_PIPELINES = {
    "plain": lambda: T.presets.deit_train(8),
    "batched": lambda: T.Batched(T.presets.deit_train(8)),
    "channels_last": lambda: T.Batched(T.presets.resnet_train(8), memory_format=torch.channels_last),
    "portable": lambda: T.Compose([T.presets.resnet_train(8)], backend="torch"),
    "input size": lambda: T.Compose([T.RandomHorizontalFlip(), T.ConvertImageDtype()]),
    "equal branches": lambda: T.Compose(
        [T.ToImage(), T.RandomChoice([T.Resize((8, 8)), T.RandomResizedCrop(8)]), T.ConvertImageDtype()]
    ),
    "deterministic": lambda: T.Batched(T.Compose([T.Resize(12), T.ConvertImageDtype()])),
}
GRAPH_BREAK_PIPELINES = {
    "external": lambda: T.Batched(T.Compose([T.RandomResizedCrop(8), scale_to_unit, T.ColorJitter(0.4)])),
    "dtype in a branch": lambda: T.Compose([T.RandomApply([T.ConvertImageDtype()]), T.ConvertImageDtype()]),
}


def assert_compiles_once(model, compiled, *inputs):
    for seed in range(8):
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            torch.manual_seed(seed)
            actual = compiled(*inputs)
        torch.manual_seed(seed)
        assert_same(actual, model(*inputs))


@pytest.mark.parametrize("name", FIXED_SHAPE_PIPELINES)
def test_fixed_shape_pipeline_compiles_to_one_graph(name, capfd):
    model = Model(FIXED_SHAPE_PIPELINES[name]())
    assert_compiles_once(model, torch.compile(model, backend="aot_eager", fullgraph=True), make_noise(4, 3, 20, 30))
    assert not capfd.readouterr().err


@pytest.mark.parametrize("name", GRAPH_BREAK_PIPELINES)
def test_other_pipelines_run_between_two_graphs(name, capfd):
    model, counter = Model(GRAPH_BREAK_PIPELINES[name]()), CompileCounter()
    assert_compiles_once(model, torch.compile(model, backend=counter), make_noise(4, 3, 20, 30))
    assert (counter.frame_count, counter.op_count) == (2, 3)
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("pipeline", "inputs"),
    [
        (T.Batched(T.presets.deit_train(8, num_classes=5)), (make_noise(4, 3, 20, 30), torch.arange(4))),
        (T.CutMix(num_classes=4), (make_noise(4, 3, 20, 30), torch.eye(4, dtype=torch.float64))),
        (T.Batched(T.presets.simclr_train(8)), ([make_noise(3, 20, 30), make_noise(3, 11, 9)], torch.arange(2))),
        (T.Compose([T.Resize(12), T.FiveCrop(8)]), (make_noise(),)),
        (T.Identity(), (make_noise(),)),
        (T.Compose([T.ToImage(), T.RGB(), T.ToPureTensor()]), (make_noise(1, 9, 9),)),
    ],
)
def test_labels_lists_and_views_compile_to_one_graph(pipeline, inputs):
    assert_compiles_once(pipeline, torch.compile(pipeline, backend="aot_eager", fullgraph=True), *inputs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from Inductor's own imports
def test_inductor_draws_independently_for_two_equal_calls():
    pipeline = T.presets.resnet_train(8)

    def make_views(image):
        return pipeline(image), pipeline(image)

    assert_compiles_once(make_views, torch.compile(make_views, fullgraph=True), make_noise())


@pytest.mark.parametrize("name", ["plain", "batched", "input size"])
def test_changing_sizes_and_seeds_compile_twice(name):
    pipeline, counter = FIXED_SHAPE_PIPELINES[name](), CompileCounter()
    compiled = torch.compile(pipeline, backend=counter, fullgraph=True)
    for seed in range(2, 14):
        images = make_noise(2, 3, 20 + seed, 30)
        assert_same(compiled(images, seed=seed), pipeline(images, seed=seed))
    assert counter.frame_count == 2


def test_transform_without_attributes_compiles_inside_a_function():
    to_rgb = T.RGB()
    compiled = torch.compile(lambda image: to_rgb(image) + 1, backend="aot_eager", fullgraph=True)
    assert_same(compiled(make_noise(1, 9, 9)), make_noise(1, 9, 9).expand(3, -1, -1) + 1)


def test_edits_take_effect_in_a_compiled_pipeline():
    pipeline = T.Compose([T.CenterCrop(8)])
    compiled = torch.compile(pipeline, backend="aot_eager", fullgraph=True)
    assert compiled(make_noise()).shape == (3, 8, 8)
    pipeline.transforms[0].size = 6
    assert compiled(make_noise()).shape == (3, 6, 6)
    pipeline.transforms.append(T.Pad(2))
    assert compiled(make_noise()).shape == (3, 10, 10)


def test_random_output_size_cannot_enter_a_graph():
    pipeline = T.RandomResize(8, 20)
    assert_compiles_once(pipeline, torch.compile(pipeline, backend="eager"), make_noise())
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="the size of the result is random"):
        torch.compile(pipeline, backend="eager", fullgraph=True)(make_noise())


def assert_graph_matches_eager(pipeline, make_call):
    """Compare six calls. Dynamo compiles again for the second, to make the values that changed symbolic."""
    compiled = torch.compile(pipeline, backend="aot_eager", fullgraph=True)
    for step in range(2, 8):
        inputs, keywords = make_call(step)
        with torch.compiler.set_stance("fail_on_recompile" if step > 3 else "default"):
            torch.manual_seed(step)
            actual = compiled(*inputs, **keywords)
        torch.manual_seed(step)
        assert_same_sample(actual, pipeline(*inputs, **keywords))


def make_detection_sample(step):
    size = 20 + step, 30
    boxes = torch.tensor([[1.0, 2, 9, 12]]).repeat(step, 1)
    target = {
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYWH", canvas_size=size),
        "masks": tv_tensors.Mask(make_noise(step, *size)),
        "points": tv_tensors.KeyPoints(boxes.view(-1, 2, 2), canvas_size=size),
        "labels": torch.arange(step),
        "id": step,
    }
    return tv_tensors.Image(make_noise(3, *size)), target


SAMPLE_FACTORIES = {
    "dict": lambda step: ({"image": make_noise(3, 20 + step, 30), "label": step, "meta": {"source": "train"}},),
    "video": lambda step: (tv_tensors.Video(make_noise(2, 3, 20 + step, 30)), [step, None]),
    "detection": make_detection_sample,
    "flow": lambda step: (
        *(tv_tensors.Image(make_noise(3, 20 + step, 30, seed=seed)) for seed in range(2)),
        T.Flow(make_noise(2, 20 + step, 30, dtype=torch.float32).half()),
        T.ValidMask(make_noise(1, 20 + step, 30)[0]),
    ),
}


@pytest.mark.parametrize("name", SAMPLE_FACTORIES)
def test_nested_and_labeled_samples_compile_to_one_graph(name):
    pipeline = T.Compose([T.RandomResizedCrop((8, 12)), T.RandomHorizontalFlip(), T.ToDtype(torch.float32, scale=True)])
    assert_graph_matches_eager(pipeline, lambda step: (SAMPLE_FACTORIES[name](step), {}))


@pytest.mark.parametrize(
    "last_step", [T.Identity(), T.ToPureTensor(), T.ToDtype({tv_tensors.Mask: torch.int64, "others": None})], ids=repr
)
def test_compiled_targets_have_the_eager_canvas_class_and_dtype(last_step):
    pipeline = T.Compose([T.RandomHorizontalFlip(), last_step])
    assert_graph_matches_eager(pipeline, lambda step: (make_detection_sample(step), {}))


BATCH_FACTORIES = {
    "dict of stacks": lambda step: (
        {"image": make_noise(step, 3, 20, 30), "mask": tv_tensors.Mask(make_noise(step, 20, 30)), "split": "train"},
    ),
    "lists": lambda step: (
        [tv_tensors.Image(make_noise(3, height, 30)) for height in (20, 20 + step)],
        [tv_tensors.Mask(make_noise(1, height, 30)[0]) for height in (20, 20 + step)],
    ),
    "videos": lambda step: ([make_noise(2, 3, height, 30) for height in (20, 20 + step)],),
    "list of dicts": lambda step: ([{"image": make_noise(3, 20 + step, 30), "label": label} for label in (0, step)],),
    "detection": lambda step: tuple(map(list, zip(*map(make_detection_sample, (step, step + 10)), strict=True))),
}


@pytest.mark.parametrize("name", BATCH_FACTORIES)
def test_nested_and_labeled_batches_compile_to_one_graph(name):
    assert_graph_matches_eager(T.Batched(T.RandomResizedCrop(8)), lambda step: (BATCH_FACTORIES[name](step), {}))


KEYWORD_FACTORIES = {
    "float": lambda step: {"gain": step / 7},
    "integer": lambda step: {"gain": step},
    "tensor": lambda step: {"gain": torch.tensor(step / 7)},
    "per sample": lambda step: {"gain": T.PerSample([step / 7, step / 9])},
    "seed list": lambda step: {"gain": 0.5, "seed": [step, 10 * step]},
    "seed tensor": lambda step: {"gain": 0.5, "seed": torch.tensor([step, 10 * step])},
    "unsigned seed": lambda step: {"gain": 0.5, "seed": 2**64 - 3},
}


@pytest.mark.parametrize("name", KEYWORD_FACTORIES)
def test_args_and_seeds_change_without_recompilation(name):
    pipeline = T.Batched(T.Compose([T.RandomResizedCrop(8), T.ColorJitter(T.Arg("gain"))]))
    assert_graph_matches_eager(pipeline, lambda step: ((make_noise(2, 3, 20, 30),), KEYWORD_FACTORIES[name](step)))


def test_compiled_call_with_args_and_seeds_has_the_eager_gradients():
    pipeline = T.Batched(T.Compose([T.RandomResizedCrop(8), T.ColorJitter(T.Arg("gain"))]))
    images, gradients = make_floats(2).requires_grad_(), []
    for function in (torch.compile(pipeline, backend="aot_eager", fullgraph=True), pipeline):
        result = function({"image": images}, seed=[3, 4], gain=0.7)
        gradients += torch.autograd.grad(result["image"].square().sum(), images)
    assert_close(*gradients)


@pytest.mark.parametrize(
    ("pipeline", "inputs", "keywords", "reason"),
    [
        (T.CenterCrop(T.Arg("side")), (make_noise(),), {"side": 5}, "depends on an Arg"),
        (T.SanitizeBoundingBoxes(), make_detection_sample(2), {}, "SanitizeBoundingBoxes cannot be traced"),
        (T.Compose([scale_to_unit]), (make_noise(),), {}, "step scale_to_unit returns are unknown"),
        (T.FiveCrop(8), (make_noise(3, 9, 9), tv_tensors.Mask(make_noise(1, 9, 9))), {}, "neither views nor gradients"),
        (
            T.Batched(T.CenterCrop(8)),
            ([make_noise(2, 3, 9, 9), make_noise(4, 3, 9, 9)],),
            {},
            "images of a list differ",
        ),
    ],
)
def test_fullgraph_error_names_the_reason(pipeline, inputs, keywords, reason):
    with pytest.raises(torch._dynamo.exc.Unsupported, match=reason):
        torch.compile(pipeline, backend="eager", fullgraph=True)(*inputs, **keywords)
    torch.compiler.reset()
    actual = torch.compile(pipeline, backend="eager")(*inputs, **keywords)
    assert_same_sample(actual, pipeline(*inputs, **keywords))


def test_compiled_call_transforms_the_values_of_a_custom_mapping():
    sample = tv_tensors.Image(make_noise(3, 9, 9)), collections.UserDict(mask=tv_tensors.Mask(make_noise(1, 9, 9)))
    assert torch.compile(T.CenterCrop(4), backend="eager")(*sample)[1]["mask"].shape == (1, 4, 4)


# Each with the same function in torchvision.
DETERMINISTIC_STEPS = {
    "eval": lambda lib: [lib.Resize(12), lib.CenterCrop(10), lib.Normalize(MEAN, STD)],
    "pad": lambda lib: [lib.Pad(2, fill=0.5), lib.Pad((1, 2), padding_mode="reflect"), lib.CenterCrop(40)],
    "gray": lambda lib: [lib.Grayscale(), lib.RGB(), lib.Resize((9, 7), v2.InterpolationMode.BICUBIC)],
    "nearest": lambda lib: [lib.Resize((9, 7), v2.InterpolationMode.NEAREST_EXACT), lib.ToDtype(torch.float64)],
}


@pytest.fixture(params=itertools.product(DETERMINISTIC_STEPS, [False, True]), ids=str)
def deterministic(request):
    """A pipeline and torchvision's equivalent, both for NCHW floats."""
    name, is_batched = request.param
    pipeline = T.Compose([T.ToImage(), *DETERMINISTIC_STEPS[name](T)])
    return T.Batched(pipeline) if is_batched else pipeline, v2.Compose(DETERMINISTIC_STEPS[name](v2))


def make_floats(*shape, seed=0):
    return make_noise(*shape, 3, 20, 30, dtype=torch.float32, seed=seed)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("strict", [False, True])
def test_deterministic_pipeline_exports_to_torch_operators(deterministic, strict):
    pipeline, reference = deterministic
    program = torch.export.export(pipeline, (make_floats(2),), strict=strict)
    assert "torchaug_ext" not in program.graph_module.code
    assert_close(program.module()(make_floats(2, seed=1)), reference(make_floats(2, seed=1)))


def test_export_of_uint8_input_is_within_one_level():
    pipeline = T.presets.imagenet_eval(8)
    exported = torch.export.export(pipeline, (make_noise(),)).module()
    torch.testing.assert_close(
        exported(make_noise(seed=1)), pipeline(make_noise(seed=1)), atol=1.01 / 255 / min(STD), rtol=0
    )


def test_export_rejects_a_random_pipeline():
    with pytest.raises(RuntimeError, match="random pipeline"):
        torch.export.export(T.RandomCrop(8), (make_noise(),))


def test_deterministic_pipeline_supports_func_transforms(deterministic):
    pipeline, reference = deterministic
    assert_close(torch.func.vmap(pipeline)(make_floats(4, 2)), reference(make_floats(4, 2)))
    actual, expected = (torch.func.grad(lambda x, f=f: f(x).square().sum())(make_floats(2)) for f in deterministic)
    assert_close(actual, expected)


def test_compiled_deterministic_pipeline_has_gradients(deterministic):
    pipeline, reference = deterministic
    images = make_floats(2).requires_grad_()
    compiled = torch.compile(pipeline, backend="aot_eager", fullgraph=True)
    assert_close(*(torch.autograd.grad(f(images).square().sum(), images) for f in (compiled, reference)))


def test_compiled_random_pipeline_has_the_gradients_of_its_draws():
    pipeline = T.Batched(T.Compose([T.RandomResizedCrop(8), T.ColorJitter(0.2), T.MixUp(num_classes=3)]))
    images, gradients = make_floats(3).requires_grad_(), []
    for function in (torch.compile(pipeline, backend="aot_eager", fullgraph=True), pipeline):
        torch.manual_seed(1)
        gradients += torch.autograd.grad(function(images, torch.arange(3))[0].square().sum(), images)
    assert_close(*gradients)


def test_backward_pass_of_a_batch_allocates_linear_memory():
    def count_allocated_bytes(batch_size):
        loss = T.Batched(T.RandomResizedCrop(8))(make_floats(batch_size).requires_grad_(), seed=0).sum()
        with AllocationCounter() as counter:
            loss.backward()
        return counter.byte_count

    assert count_allocated_bytes(64) < 10 * count_allocated_bytes(8)


class AllocationCounter(TorchDispatchMode):
    byte_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.byte_count += result.nbytes if isinstance(result, torch.Tensor) else 0
        return result


def cosine(tensor):
    return tensor.cos()


# A mark stays on the code, so each case has its own.
@pytest.mark.parametrize(("has_private_names", "caller"), [(True, lambda x: cosine(x)), (False, lambda x: cosine(x))])
def test_nothing_below_a_marked_function_is_compiled(has_private_names, caller, monkeypatch):
    with monkeypatch.context() as patch:
        if not has_private_names:
            patch.delattr("torch._dynamo.types.FrameExecStrategy")
        marked = skip_compilation(caller)
    counter = CompileCounter()
    assert torch.compile(lambda tensor: marked(tensor + 1), backend=counter)(torch.tensor(-1.0)) == 1
    assert counter.op_count == 1


def make_status():
    return torch.zeros(ctypes.sizeof(Status), dtype=torch.uint8)


def check_run(operator, device, *last_arguments):
    plan = T.Batched(T.presets.resnet_train(8)).plan([make_noise(), make_noise(3, 9, 11)], seed=0)
    inputs = [tensor.to(device) for tensor in plan.inputs]
    outputs = [cuda.allocate(output, device).zero_() for output in plan.outputs]
    arguments = (plan.get_numbers(), len(plan.records), inputs, outputs, *last_arguments)
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_the_cpu_operator_passes_opcheck():
    check_run(cpu_library._get_operator(), "cpu", cpu_library.get_isa(), make_status())


@pytest.mark.parametrize("usage", [None, torch.zeros(4, dtype=torch.int64)])
def test_the_cuda_operator_passes_opcheck(cuda_backend, usage):
    check_run(cuda.get_operator(), cuda_backend.device, False, None, usage, make_status())


def test_the_cuda_operator_refuses_a_usage_that_it_would_overrun(cuda_backend):
    outputs = [torch.zeros(1, device=cuda_backend.device)]
    with pytest.raises(ValueError, match="usage must be 4"):
        call_operator(cuda.get_operator(), torch.zeros(0).double(), 0, [], outputs, False, None, torch.zeros(3).long())


def test_the_queries_pass_opcheck():
    plan, ops = T.RandomCrop(8).plan(T.EncodedImage(encode_image(make_smooth_image()))), torch.ops.torchaug_ext
    for operator, arguments in (
        (ops.describe, [torch.zeros(256, dtype=torch.uint8)]),
        (ops.read_jpeg_headers, [[plan.inputs[0].clone()], torch.zeros(3, dtype=torch.int64)]),
        (
            ops.file_regions,
            [plan.get_numbers(), len(plan.records), plan.inputs, torch.zeros(5).long(), make_status()],
        ),
    ):
        assert set(torch.library.opcheck(operator, tuple(arguments)).values()) == {"SUCCESS"}


def test_a_sequential_model_still_compiles_its_other_parts():
    model, counter = nn.Sequential(GRAPH_BREAK_PIPELINES["external"](), Model(nn.Identity())), CompileCounter()
    compiled = torch.compile(model, backend=counter)
    for _ in range(4):
        assert compiled(make_noise(4, 3, 20, 30)).shape == (4, 2, 6, 6)
    assert (counter.frame_count, counter.op_count) == (1, 3)
