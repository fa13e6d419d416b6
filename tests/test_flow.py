"""Flow and its validity mask stay consistent with the transformed frames."""

import collections
import pickle

import numpy as np
import PIL.Image
import pytest
import strategies
import torch
import torchvision
from common import assert_near, assert_same, make_noise, make_smooth_image, to_pil, to_unit_range, use_torch_backend
from hypothesis import given
from hypothesis import strategies as st
from scenes import load_real_pair, make_position_sample, make_smooth_flow, warp_by_flow
from torchvision import tv_tensors
from torchvision.transforms import v2

import torchaug_ext as T

ADD_VALID_MASK = T.flow.MakeValidFlowMask()


def make_constant_flow(u, v, height, width):
    return T.Flow(torch.tensor([u, v], dtype=torch.float32).view(2, 1, 1).repeat(1, height, width))


def make_flow_sample(height=20, width=30, density=0.7, seed=0):
    valid = make_noise(height, width, seed=seed) < 256 * density - 1
    return (
        make_noise(3, height, width),
        make_noise(3, height, width, seed=1),
        make_smooth_flow(height, width, seed),
        valid,
    )


def create_scatter_resize(scale, size):
    exponent = float(np.log2(scale))
    return T.flow.RandomResizeAndCrop(size, exponent, exponent, 0, resize_prob=1, size_margin=0, scatter=True)


@pytest.mark.parametrize(
    ("steps", "flow", "expected"),
    [
        ([T.RandomHorizontalFlip(1), T.Resize((8, 12))], make_constant_flow(3, 0, 4, 6), (-6, 0)),
        ([T.RandomVerticalFlip(1)], make_constant_flow(3, 2, 4, 6), (3, -2)),
        ([T.Resize((4, 6))], make_constant_flow(1, 1, 2, 2), (3, 2)),
        ([T.RandomRotation((90, 90), expand=True)], make_constant_flow(1, 0, 4, 6), (0, -1)),
    ],
)
def test_known_vectors(steps, flow, expected, kernel_backend):
    output_flow, valid = T.Compose([*steps, ADD_VALID_MASK])(flow)
    assert (type(output_flow), type(valid)) == (T.Flow, T.ValidMask)
    assert valid.all()
    torch.testing.assert_close(output_flow, make_constant_flow(*expected, *valid.shape), rtol=0, atol=1e-6)


geometric_steps = st.one_of(
    st.builds(T.RandomHorizontalFlip),
    st.builds(T.RandomVerticalFlip),
    st.builds(T.RandomCrop, st.just((40, 44)), st.integers(0, 4), st.just(True)),
    st.builds(T.CenterCrop, st.sampled_from([36, 70])),
    st.builds(T.Resize, st.tuples(st.integers(40, 90), st.integers(40, 90)), antialias=st.just(False)),
    st.builds(T.RandomResizedCrop, st.just((50, 60)), st.just((0.5, 1)), antialias=st.just(False)),
    st.builds(T.RandomRotation, st.just(180), st.just("bilinear"), st.booleans()),
    st.builds(T.RandomAffine, st.just(20), st.just((0.1, 0.1)), st.just((0.8, 1.3)), st.just(10), st.just("bilinear")),
    st.builds(T.RandomPerspective, st.just(0.3), st.just(1)),
    st.builds(T.RandomZoomOut, side_range=st.just((1, 1.5))),
    st.builds(T.ScaleJitter, st.just((60, 60)), st.just((0.8, 1.5)), antialias=st.just(False)),
    st.builds(T.flow.RandomResizeAndCrop, st.just((40, 50)), antialias=st.just(False)),
    st.builds(T.flow.PadToMultiple),
    st.builds(T.RandAugment, operations=st.just(["ShearX", "TranslateY", "Rotate"]), interpolation=st.just("bilinear")),
)
same_size_steps = st.one_of(
    st.builds(T.RandomAffine, st.just(8), st.just((0.05, 0.05)), interpolation=st.just("bilinear")),
    st.builds(T.RandomPerspective, st.just(0.2), st.just(0.7)),
    st.builds(T.RandomCrop, st.just(40), pad_if_needed=st.just(True)),
    st.builds(T.RandomHorizontalFlip),
)
geometries = st.lists(geometric_steps | st.builds(T.Asymmetric, same_size_steps, st.just(1)), min_size=1, max_size=3)


def measure_position_errors(first, second, flow, valid):
    """Return the errors in source pixels, where neither frame contains fill or border pixels."""
    warped, is_inside = warp_by_flow(second, flow)
    is_compared = valid & is_inside & (warped[2] > 0.9999) & (first[2] > 0.9999)
    return (warped - first)[:2, is_compared].abs().flatten() * 100


@given(geometries, strategies.seeds)
def test_the_second_frame_warps_back_to_the_first(kernel_backend, steps, seed):
    first, second, flow, valid = T.flow.Compose([*steps, ADD_VALID_MASK])(
        *make_position_sample(56, 64, seed), seed=seed
    )
    assert flow.shape == (2, *first.shape[1:]) == (2, *valid.shape)
    assert not flow[:, ~valid].any()
    errors = measure_position_errors(first, second, flow, valid)
    # A resize repeats the edge that a crop left, and PadToMultiple adds up to 4 pixels of 2 source pixels each.
    max_error = 1.5 + 8 * any(isinstance(step, T.flow.PadToMultiple) for step in steps)
    assert (errors < max_error).all()
    assert (errors > 0.05).sum() <= 0.1 * len(errors)  # vectors may end in a repeated edge


def test_position_check_detects_an_incorrect_flow():
    first, second, flow, valid = T.flow.Compose([T.RandomRotation(40, "bilinear"), ADD_VALID_MASK])(
        *make_position_sample(56, 64)
    )
    assert measure_position_errors(first, second, flow, valid).numel() > 2000
    assert measure_position_errors(first, second, flow * 1.1, valid).max() > 0.1


any_geometric_steps = (
    strategies.index_maps
    | strategies.resizes
    | strategies.warps(strategies.warp_filters)
    | st.builds(T.flow.RandomResizeAndCrop, strategies.sizes, st.just(-3), st.just(1), scatter=st.just(True))
)


@given(
    st.lists(any_geometric_steps, min_size=1, max_size=3),
    strategies.sizes,
    st.sampled_from(list(strategies.LAYOUTS)),
    st.booleans(),
    strategies.seeds,
)
def test_back_ends_agree(kernel_backend, steps, size, layout, has_mask, seed):
    first, second, flow, valid = make_flow_sample(*size, seed=seed)
    flow[0, make_noise(*size, seed=seed + 1) < 20] = torch.nan
    apply_layout = strategies.LAYOUTS[layout]
    inputs = first, second, apply_layout(flow), apply_layout(valid[None])[0] if has_mask else None
    pipeline = T.flow.Compose([*steps, ADD_VALID_MASK])
    (*_, flow, valid), (*_, expected, expected_valid) = (
        pipeline(*inputs, seed=seed),
        use_torch_backend(pipeline)(*inputs, seed=seed),
    )
    is_different = (valid != expected_valid) | ~torch.isclose(flow, expected, 1e-3, 1e-2).all(0)
    assert is_different.float().mean() <= 0.02  # nearest sampling may differ at ties


@given(st.lists(geometric_steps, min_size=2, max_size=3), strategies.seeds)
def test_fused_and_unfused_flow_agree(steps, seed):
    inputs, unfused_steps = (
        make_flow_sample(56, 64, seed=seed),
        [part for step in steps for part in (step, lambda *values: values)],
    )
    for mask in (inputs[3], None):
        fused, unfused = (
            T.flow.Compose([*step_list, ADD_VALID_MASK])(*inputs[:3], mask, seed=seed)
            for step_list in (steps, unfused_steps)
        )
        is_different = (fused[3] != unfused[3]) | ~torch.isclose(fused[2], unfused[2], 0, 0.05).all(0)
        assert is_different.float().mean() < 0.1  # a fused flip reverses the ties of nearest sampling


def test_crops_and_flips_are_bit_exact(kernel_backend):
    first, second, flow, valid = make_flow_sample(300, 1100)
    *_, output_flow, output_valid = T.flow.Compose([T.CenterCrop((100, 1000)), T.RandomHorizontalFlip(1)])(
        first, second, flow, valid
    )
    assert_same(output_valid, valid[100:200, 50:1050].flip(-1))
    assert_same(output_flow, (flow * valid)[:, 100:200, 50:1050].flip(-1) * torch.tensor([-1, 1]).view(2, 1, 1))


@pytest.mark.parametrize("marker", [1.67e9, torch.nan, -torch.inf, 1000])
def test_invalid_vectors_do_not_affect_valid_ones(marker, kernel_backend):
    flow = make_constant_flow(2, 1, 8, 8)
    flow[1, 2:5, 3] = marker
    output_flow, valid = T.Compose([T.Resize((12, 12)), ADD_VALID_MASK])(flow)
    assert_same(valid, T.Resize((12, 12))(T.ValidMask(flow[1] == 1)))
    torch.testing.assert_close(output_flow, make_constant_flow(3, 1.5, 12, 12) * valid)


def test_validity_is_determined_from_the_input():
    output_flow, valid = T.Compose([T.Resize(8), T.RandomRotation((0, 0)), ADD_VALID_MASK])(
        make_constant_flow(900, 0, 4, 4)
    )
    assert valid.all()
    assert output_flow[0].min() > 1799
    assert not T.flow.MakeValidFlowMask(400)(make_constant_flow(900, 0, 4, 4))[1].any()


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
def test_padding_is_invalid(mode, kernel_backend):
    _, valid = T.Compose([T.Pad(2, padding_mode=mode), T.Resize(16), ADD_VALID_MASK])(make_constant_flow(1, 1, 4, 4))
    assert_same(valid.as_subclass(torch.Tensor), torch.nn.functional.pad(torch.ones(8, 8, dtype=torch.bool), [4] * 4))


def test_a_dense_mask_stays_dense_when_enlarged():
    *_, valid = T.flow.Compose([T.Resize((40, 60))])(*make_flow_sample(density=1.1))
    assert valid.all()


@pytest.mark.parametrize("scale", [1, 2, 1.3, 0.5, 0.7, 0.2])
@pytest.mark.parametrize("backend", [None, "torch"])
def test_scattering_keeps_the_vector_nearest_to_each_pixel_center(scale, backend, kernel_backend):
    first, second, flow, valid = make_flow_sample(20, 30, 0.4)
    size = round(20 * scale), round(30 * scale)
    *_, output_flow, output_valid = T.flow.Compose([create_scatter_resize(scale, size)], backend=backend)(
        first, second, flow, valid
    )
    sources_by_pixel = collections.defaultdict(list)
    for y, x in valid.nonzero().tolist():
        position = (np.array([y, x]) + 0.5) * scale
        pixel = np.floor(position + 1e-6)
        sources_by_pixel[tuple(pixel.astype(int))].append((-round(np.prod(1 - abs(position - pixel - 0.5)), 5), y, x))
    assert sorted(sources_by_pixel) == sorted(map(tuple, output_valid.nonzero().tolist()))
    for (row, column), candidates in sources_by_pixel.items():
        best = [flow[:, y, x] * scale for score, y, x in sorted(candidates) if score < min(candidates)[0] + 0.005]
        assert any(
            torch.allclose(output_flow[:, row, column], vector) for vector in (best[:1] if scale == 0.5 else best)
        )


def test_scattering_keeps_the_first_row_and_column(kernel_backend):
    assert create_scatter_resize(1, 2)(*make_flow_sample(2, 2, 1.1))[3].sum() == 4


def measure_photometric_error(first, second, flow, valid):
    warped, is_inside = warp_by_flow(to_unit_range(second), flow)
    return (warped - to_unit_range(first)).abs().mean(0)[valid & is_inside].median().item()


@pytest.mark.parametrize("name", ["sintel", "middlebury", "kitti"])
@pytest.mark.parametrize(
    "transform",
    [
        *(T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1), T.Resize((300, 700)), T.RandomResizedCrop(300, (0.4, 1))),
        *(T.RandomRotation(60, "bilinear"), T.RandomPerspective(p=1), T.RandomCrop(300, 20)),
        T.Asymmetric(T.RandomAffine(5, (0.02, 0.02), interpolation="bilinear"), 1),
        *(
            T.presets.raft_train(stage, jitter=0, hue=0, erase_prob=0)
            for stage in ("chairs", "things", "sintel", "kitti", "hd1k")
        ),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_real_pairs_keep_a_low_photometric_error(data_directory, name, transform):
    pair = load_real_pair(data_directory, name)
    baseline_error = measure_photometric_error(*T.flow.Compose([ADD_VALID_MASK])(*pair))
    for seed in range(2):
        first, second, flow, valid = T.flow.Compose([transform, ADD_VALID_MASK])(*pair, seed=seed)
        if isinstance(transform, T.flow.Compose):
            first, second = first / 2 + 0.5, second / 2 + 0.5
        error = measure_photometric_error(first, second, flow, valid)
        assert error < 2.5 * baseline_error + 0.002  # a crop can contain the region with the largest error
        assert 2 * error < sum(measure_photometric_error(first, second, flow + offset, valid) for offset in (-1.5, 1.5))


def test_color_does_not_modify_flow():
    inputs = make_flow_sample()
    steps = [
        T.ColorJitter(0.4, 0.4),
        T.GaussianBlur(3),
        T.RandomErasing(1),
        T.ToDtype(torch.float16, True),
        T.Normalize([0.5], [0.5]),
    ]
    first, _, flow, valid = T.flow.Compose(steps)(*inputs)
    assert first.dtype is torch.float16
    assert_same((flow, valid), inputs[2:])
    assert T.ToDtype({"others": torch.float16})(inputs[0], T.Flow(inputs[2]))[1].dtype is torch.float32


@pytest.mark.parametrize(
    "external_transform",
    [v2.RandomHorizontalFlip(1), v2.Resize(8), v2.RandomCrop(8), v2.RandomRotation(9), v2.RandAugment()],
)
def test_torchvision_geometry_raises(external_transform):
    first, second, flow, valid = make_flow_sample()
    with pytest.raises(TypeError, match="torchaug_ext"):
        T.flow.Compose([external_transform])(to_pil(first), to_pil(second), flow.numpy(), None)
    with pytest.raises(TypeError, match="torchaug_ext"):
        T.Compose([external_transform])(first, T.Flow(flow), T.ValidMask(valid))
    with pytest.raises(TypeError, match="flow"):
        T.flow.Compose([T.Asymmetric(external_transform, 1)])(first, second, flow, valid)


def test_torchvision_color_transforms_apply_to_both_frames():
    first, second, flow, valid = make_flow_sample()
    result = T.flow.Compose([v2.RandomInvert(1)])(first, second, flow, valid)
    assert_same(result, (255 - first, 255 - second, flow, valid))
    assert {type(value) for value in result} == {torch.Tensor}


def test_elastic_and_five_crops_move_flow():
    result = T.flow.Compose([T.ElasticTransform(30.0, 8.0)])(*make_position_sample(56, 64), seed=1)
    assert measure_position_errors(*result).numel() > 2000
    assert measure_position_errors(*result).max() < 0.1
    for view in zip(*T.flow.Compose([ADD_VALID_MASK, T.TenCrop(40)])(*make_position_sample(56, 64)), strict=True):
        assert measure_position_errors(*view).max() < 0.01


def test_a_sample_may_be_a_dict_or_a_video():
    first, second, flow, _ = make_flow_sample()
    input_sample = {
        "frames": tv_tensors.Video(torch.stack([first, second, first])),
        "flow": T.Flow(torch.stack([flow, -flow])),
    }
    result = T.Compose([T.RandomResizedCrop(9), T.RandomRotation(20), ADD_VALID_MASK])(input_sample)
    assert (result["flow"].shape, result["valid"].shape) == ((2, 2, 9, 9), (2, 9, 9))
    assert_same(result["flow"][0], -result["flow"][1])


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_batch_equals_single_calls(has_mask, kernel_backend):
    samples = [make_flow_sample(40 + seed, 50, seed=seed)[: 3 + has_mask] for seed in range(4)]
    pipeline = T.presets.raft_train(crop_size=(24, 32), asymmetric_prob=0.5)
    batch = T.Batched(pipeline)(*map(list, zip(*samples, strict=True)), seed=range(4))
    singles = [pipeline(*values, seed=seed) for seed, values in enumerate(samples)]
    assert_same(batch, tuple(map(torch.stack, zip(*singles, strict=True))))
    stacks = [torch.stack([value] * 2) for value in make_flow_sample(40, 50)]
    assert_same(
        [values[1] for values in T.Batched(pipeline)(*stacks, seed=[0, 5])],
        list(pipeline(*make_flow_sample(40, 50), seed=5)),
    )


def test_gradients_reach_the_flow():
    flow = make_smooth_flow(6, 6).requires_grad_()
    T.Resize(12)(T.Flow(flow)).sum().backward()
    torch.testing.assert_close(flow.grad.sum(), torch.tensor(2.0 * 2 * 144))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({1: make_noise(3, 20, 31)}, r"\(3, 20, 30\) and \(3, 20, 31\)"),
        ({2: torch.zeros(2, 21, 30)}, r"\(2, 20, 30\).*got \(2, 21, 30\)"),
        ({2: np.zeros((20, 30, 2), np.float32)}, r"got \(20, 30, 2\); it looks like HWC"),
        ({3: torch.ones(30, 20)}, r"\(20, 30\).*got \(30, 20\)"),
        ({2: "flow.flo"}, "value 2 must be a tensor"),
    ],
)
def test_invalid_input_error_names_the_shapes(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        T.presets.raft_train()(*(change.get(index, value) for index, value in enumerate(make_flow_sample())))


def test_unlabeled_flow_array_is_rejected():
    first, second, flow, _ = make_flow_sample()
    with pytest.raises(TypeError, match=r"flow\.Compose"):
        T.RandomHorizontalFlip()(to_pil(first), to_pil(second), flow.numpy(), None)


def test_frames_are_asymmetric_with_probability_p():
    frame, jitter = make_smooth_image(8, 8), T.flow.AsymmetricColorJitter(0.4, 0.4, 0.4, 0.16, p=0.2)
    differs = [not torch.equal(*jitter(frame, frame, None, None, seed=seed)[:2]) for seed in range(1000)]
    assert 0.16 < np.mean(differs) < 0.24
    frames = [tv_tensors.Image(frame.expand(1000, 3, 8, 8))] * 2
    first, second = T.Batched(T.Asymmetric(T.ColorJitter(0.4, 0.4, 0.4, 0.16), 0.2))(
        frames[0], frames[1], seed=range(1000)
    )
    assert (first != second).flatten(1).any(1).tolist() == differs


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_erasing_fills_the_second_frame_with_its_mean(dtype, kernel_backend):
    first, second, flow, valid = make_flow_sample(120, 130)
    second = second.to(dtype)
    erase = T.flow.RandomErasing(1)
    result = erase(first, second, flow, valid, seed=3)
    assert_same((result[0], *result[2:]), (first, flow, valid))
    is_erased = (result[1] != second).any(0)
    assert is_erased.any()
    assert (result[1][:, is_erased] - second.float().mean((1, 2))[:, None]).abs().max() < 0.501
    assert_near(result[1].float() / 255, use_torch_backend(erase)(first, second, flow, valid, seed=3)[1].float() / 255)


def test_erasing_has_rafts_counts_and_sides():
    frame, rectangles = torch.zeros(1).expand(3, 4000, 4000), []
    for seed in range(1000):
        steps = T.flow.RandomErasing().plan(frame, frame, seed=seed).steps()
        rectangles.append(
            [
                rectangle
                for step in steps
                if step.op is T.Op.ERASE_WITH_MEAN
                for rectangle in np.reshape(step.parameters, (-1, 4))
            ]
        )
    np.testing.assert_allclose(np.bincount(list(map(len, rectangles))) / 1000, [0.5, 0.25, 0.25], atol=0.05)
    inner = np.array(
        [
            rectangle[2:]
            for sample_rectangles in rectangles
            for rectangle in sample_rectangles
            if max(rectangle[:2]) < 3900
        ]
    )
    assert (inner.min(), inner.max()) == (50, 99)


def test_every_offset_is_sampled_and_small_frames_are_enlarged():
    crop, frame = T.flow.RandomResizeAndCrop(4, resize_prob=0), make_noise(3, 5, 5)
    crops = [step for seed in range(40) for step in crop.plan(frame, frame, seed=seed).steps() if step.op is T.Op.CROP]
    assert {tuple(step.parameters[:2]) for step in crops} == {(0, 0), (0, 1), (1, 0), (1, 1)}
    for seed in range(20):
        assert T.flow.RandomResizeAndCrop((40, 31))(*make_flow_sample(), seed=seed)[2].shape == (2, 40, 31)


@pytest.mark.parametrize(("mode", "top"), [("sintel", 2), ("kitti", 0)])
def test_padding_for_evaluation(mode, top):
    first, second, flow, _ = make_flow_sample(19, 27)
    pad = T.flow.PadToMultiple(8, mode)
    padded, _, padded_flow, _ = pad(first, second, flow, None)
    assert_same(padded, v2.functional.pad(first, [2, top, 3, 5 - top], padding_mode="edge"))
    assert_same(pad.unpad(padded_flow[None], (19, 27))[0], flow)
    with pytest.raises(ValueError, match="does not pad to"):
        pad.unpad(flow, (19, 27))


def test_validation_requires_float_frames():
    with pytest.raises(ValueError, match=r"float tensors.*uint8"):
        T.flow.ValidateModelInput()(*make_flow_sample())


@pytest.mark.parametrize(
    ("stage", "size"),
    [
        ("chairs", (368, 496)),
        ("things", (400, 720)),
        ("sintel", (368, 768)),
        ("kitti", (288, 960)),
        ("hd1k", (368, 768)),
    ],
)
def test_presets_work_with_torchvisions_datasets(stage, size, tmp_path):
    frames, flows = tmp_path / "Sintel/training/clean/a", tmp_path / "Sintel/training/flow/a"
    for directory in (frames, flows):
        directory.mkdir(parents=True)
    for index in range(2):
        PIL.Image.new("L", (30, 20), 255 * index).save(frames / f"{index}.png")
    (flows / "0.flo").write_bytes(b"PIEH" + np.int32([30, 20]).tobytes() + np.ones((20, 30, 2), "<f4").tobytes())
    preset = pickle.loads(pickle.dumps(T.presets.raft_train(stage, dtype=torch.float16)))
    first, _, flow, valid = torchvision.datasets.Sintel(tmp_path, transforms=preset)[0]
    assert [(tensor.shape[-2:], tensor.dtype) for tensor in (first, flow, valid)] == [
        (size, torch.float16),
        (size, torch.float32),
        (size, torch.bool),
    ]
    first, second, flow = torchvision.datasets.Sintel(tmp_path, transforms=T.presets.raft_eval())[0]
    assert -1 == first.max() < 0.9999 < second.min() <= 1
    assert flow.shape == (2, 20, 30)
    assert preset(first / 2 + 0.5, second, None, None)[2:] == (None, None)
