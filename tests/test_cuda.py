"""The CUDA back end. Its kernel also runs every test that uses the `kernel_backend` fixture."""

import numpy as np
import pytest
import strategies
import torch
from common import assert_same, make_noise, make_smooth_image, measure_differences, to_pil
from hypothesis import given
from hypothesis import strategies as st

import torchaug_ext as T
from torchaug_ext._backends import cuda
from torchaug_ext._backends.cuda import Kernel
from torchaug_ext._ir.ops import Filter, Op
from torchaug_ext._ir.plan import Plan
from torchaug_ext._native.libraries import load_library

CROP = T.presets.classification_train(32)
RESNET = T.presets.resnet_train(32)


@given(strategies.images((torch.uint8,)), st.lists(strategies.single_steps, min_size=1, max_size=4), strategies.seeds)
def test_same_seed_gives_the_cpu_result_after_each_step(cuda_backend, image, steps, seed):
    for step in steps:
        with cuda_backend.in_use():
            actual = step(image, seed=seed)
        image = step(image, seed=seed)
        assert measure_differences(actual, image).max() <= 1.001


def get_usage(kernel, pipeline, images, seed=0):
    with kernel.in_use():
        T.Batched(pipeline)(images, seed=seed)
    return kernel.usages[-1]


@pytest.mark.parametrize(
    ("pipeline", "kernels"),
    [
        (CROP, Kernel.TABLES | Kernel.RESIZE_RGB),
        (RESNET, Kernel.TABLES | Kernel.RESIZE_RGB | Kernel.COPY_RGB),
        (T.presets.cifar_train(), Kernel.COPY_RGB),
        (T.RandomRotation(30), Kernel.WARP_RGB),
        (T.Compose([T.Grayscale(), T.Resize(9, "nearest")]), Kernel.COPY_RGB | Kernel.TABLES | Kernel.COPY_GRAY),
        (T.Compose([T.ConvertImageDtype(), T.Resize(9)]), Kernel.COPY_RGB | Kernel.TABLES | Kernel.RESIZE_FLOAT),
        (T.Compose([T.ConvertImageDtype(), T.RandomAutocontrast(1)]), Kernel.COPY_RGB | Kernel.COPY_FLOAT),
        (T.RandomEqualize(1), Kernel.HISTOGRAM | Kernel.EQUALIZATION | Kernel.COPY_RGB),
    ],
)
@pytest.mark.parametrize("layout", ["planar", "interleaved", "padded pixels", "window"])
def test_rgb_images_use_the_specialized_kernels_at_any_batch_size(cuda_backend, pipeline, kernels, layout):
    usages = [
        get_usage(
            cuda_backend,
            pipeline,
            [strategies.LAYOUTS[layout](make_smooth_image(40 + index, 50)) for index in range(count)],
        )
        for count in (1, 5, 40)
    ]
    assert {usage.kernels for usage in cuda_backend.usages} == {kernels}
    assert len({usage.launch_count for usage in usages}) == 1


def test_launches_and_scratch_are_bounded_by_the_number_of_stages(cuda_backend):
    pipeline = T.presets.classification_train(32, auto_augment_policy="ra")
    for count in (20, 400):
        usage = get_usage(cuda_backend, pipeline, [make_smooth_image()] * count)
        # The tables and the resize, and for each of two operations a histogram, its table and three fetch kernels.
        assert usage.launch_count <= 2 + 2 * 5
        assert usage.scratch_bytes <= 3 * count * 4 * 32 * 32
    scratch_bytes = [
        get_usage(cuda_backend, T.Compose([T.RandomRotation(9)] * length), [make_smooth_image()] * 4).scratch_bytes
        for length in (3, 9)
    ]
    assert scratch_bytes == [2 * 4 * 4 * make_smooth_image()[0].numel()] * 2


@given(
    st.tuples(st.integers(1, 20), st.integers(1, 300)),
    st.tuples(*[st.integers(0, 3)] * 2),
    st.lists(strategies.index_maps | strategies.resizes | strategies.blurs, min_size=1, max_size=3),
    strategies.seeds,
)
def test_every_layout_and_alignment_gives_the_general_kernels_bytes(cuda_backend, size, offsets, steps, seed):
    top, left = offsets
    canvas, pipeline = make_noise(3, size[0] + top, size[1] + left, seed=seed), T.Compose([*steps, T.RandomInvert(1)])
    views = {name: arrange(canvas)[:, top:, left:] for name, arrange in strategies.LAYOUTS.items()}
    with cuda_backend.in_use():
        # Only the general kernel takes four channels.
        expected = pipeline(canvas[[0, 1, 2, 2], top:, left:], seed=seed)[:3]
        assert cuda_backend.usages[-1].kernels | Kernel.TABLES == Kernel.GENERAL | Kernel.TABLES
        for name in ("planar", "interleaved", "padded pixels", "every third column"):
            assert_same(pipeline(views[name], seed=seed), expected)


def test_a_nan_spreads_no_further_than_the_filters_taps(cuda_backend):
    image = make_noise(1, 64, 64, dtype=torch.float32)
    image[0, 20, 30] = torch.nan
    with cuda_backend.in_use():
        actual = T.GaussianBlur(3, 1)(image)
    assert actual.isnan().nonzero().tolist() == [[0, y, x] for y in (19, 20, 21) for x in (29, 30, 31)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("fetch", [(), (Op.RESIZE, 0, 4, 9, 9, Filter.BILINEAR, 1), (Op.SHARPNESS, 0, 1, 2)])
@pytest.mark.parametrize("outlier", [-1, 200])
def test_the_kernel_reports_a_value_outside_the_bounds(cuda_backend, dtype, fetch, outlier):
    images = make_noise(2, 3, 9, 40, dtype=dtype)
    images[1, 2, 8, 39] = outlier
    for image, expected in zip(images.to(cuda_backend.device), ([0, 0], [0, outlier]), strict=True):
        records = [Op.LOAD, 0, 2, 0, -1, Op.CHECK_RANGE, 0, 3, 1, -0.5, 2, *fetch, Op.STORE, 0, 2, 0, -1]
        report = torch.zeros(2, pin_memory=image.is_cuda)
        plan = Plan(np.array(records, np.float64), [image], [], [], "cuda", range_report=report)
        output = image.new_empty(3, 9, 9 if Op.RESIZE in fetch[:1] else 40)
        cuda.enqueue(plan, [output], transfers_inputs=False)
        output.cpu()
        assert plan.range_report.tolist() == expected
    plan = plan._replace(range_report=report[:1])
    with pytest.raises(ValueError, match="slot must be below the range report's length 1, got 1"):
        cuda.enqueue(plan, [output], transfers_inputs=False)


def test_only_the_read_region_is_uploaded_as_uint8(cuda_backend):
    pipeline = T.Compose([T.ToDtype(torch.float32, scale=True), T.CenterCrop(40), T.Resize(8)])
    region = 3 * 40 * 40
    assert region < get_usage(cuda_backend, pipeline, [make_noise(3, 500, 500)]).upload_bytes < region + 2000


def test_offsets_beyond_int32(cuda_backend):
    large_buffer = torch.empty(2**31 + 2**20, dtype=torch.uint8, device=cuda_backend.device)
    images, outputs = (large_buffer[start:].as_strided((2, 3, 37, 53), (2**31, 37 * 53, 53, 1)) for start in (0, 2**19))
    images.copy_(make_noise(2, 3, 37, 53))
    plan = T.Batched(T.RandomHorizontalFlip(1)).plan(images)
    cuda.enqueue(plan, [outputs], transfers_inputs=False)
    assert_same(outputs.cpu(), make_noise(2, 3, 37, 53).flip(-1))


@pytest.mark.skipif(not cuda.LIBRARY.exists(), reason="no nvcc was found")
def test_the_library_loads_with_or_without_a_gpu():
    assert load_library(cuda.LIBRARY) is None
    assert cuda.get_operator().has_kernel_for_dispatch_key(torch.DispatchKey.CUDA)


@pytest.mark.gpu
def test_all_input_types_give_equal_results_on_the_gpu():
    images = [make_smooth_image(40 + index, 60 - index, seed=index) for index in range(6)]
    batched, uploading = T.Batched(RESNET), T.Batched(T.Compose([RESNET], device="cuda"))
    on_gpu = [image.cuda() for image in images]
    assert batched.plan(on_gpu).backend == uploading.plan(images).backend == "cuda"
    expected = batched(on_gpu, seed=range(6))
    assert (expected.cpu() - batched(images, seed=range(6))).abs().mean() < 0.005
    for input_images in (
        images,
        [to_pil(image) for image in images],
        [np.array(to_pil(image)) for image in images],
        on_gpu[:3] + images[3:],
    ):
        result, labels = uploading(input_images, torch.arange(6), seed=range(6))
        assert labels.is_cuda
        assert_same(result, expected)
    assert_same(RESNET(on_gpu[2], seed=2), expected[2])
