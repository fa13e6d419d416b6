"""Random pipelines on every kind of sample, against the torch back end. `--stress SECONDS` goes on with new seeds."""

import itertools
import threading
import time

import hypothesis
import numpy as np
import PIL.Image
import pytest
import strategies as some
import torch
from common import assert_same, encode_image, make_noise, measure_differences, to_pil, use_torch_backend
from hypothesis import strategies as st
from scenes import make_smooth_flow
from test_properties import run_or_reject
from torchvision import tv_tensors

import torchaug_ext as T

FORMS = {
    "pil": to_pil,
    "numpy": lambda image: image.permute(1, 2, 0).numpy()[::-1],
    "jpeg": lambda image: T.EncodedImage(encode_image(image), exact=True),
    "labeled": tv_tensors.Image,
}


@st.composite
def samples(draw):
    if draw(st.booleans()):
        image = draw(some.images((torch.uint8, torch.float32, torch.float16, torch.bfloat16)))
        size = image.shape[-2:]
    else:
        image = make_noise(
            draw(st.sampled_from([1, 3])), *(size := draw(some.sizes | st.just((40, 300)))), seed=draw(some.seeds)
        )
        image = FORMS[draw(st.sampled_from(list(FORMS)))](image)
    arrange, sample = some.LAYOUTS[draw(st.sampled_from(list(some.LAYOUTS)))], {"image": image}
    if draw(st.booleans()):
        count = draw(st.integers(0, 3))
        corners = (make_noise(count, 2, 2, dtype=torch.float32).sort(1).values * torch.tensor(size[::-1])).flatten(1)
        sample["boxes"] = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=tuple(size))
        masks = make_noise(count, *size).to(draw(st.sampled_from([torch.uint8, torch.bool, torch.int16, torch.int64])))
        sample["masks"] = tv_tensors.Mask(arrange(masks) if count else masks)
    if draw(st.booleans()):
        flow = make_smooth_flow(*size)
        flow[0, make_noise(*size) < draw(st.sampled_from([0, 2, 200]))] = torch.nan
        sample["flow"] = T.Flow(arrange(flow))
        if draw(st.booleans()):
            sample["valid"] = T.ValidMask(arrange(make_noise(1, *size, seed=1) > 128)[0])
    return sample


steps = st.one_of(
    some.single_steps,
    st.builds(T.RandomZoomOut),
    st.builds(T.RandomIoUCrop),
    st.builds(T.SanitizeBoundingBoxes),
    st.builds(T.ScaleJitter, some.sizes),
    st.builds(T.flow.RandomResizeAndCrop, some.sizes, st.just(-2), st.just(1), scatter=st.booleans()),
)


WARPS = (T.RandomRotation, T.RandomAffine, T.RandomPerspective)


def assert_agree(actual, expected, step):
    """Nearest sampling and Pillow's hard edge may differ at ties, of which a whole row or column may be made."""
    image = actual["image"]
    limit = {torch.float32: 0.1, torch.float16: 2.1, torch.bfloat16: 2.1}.get(getattr(image, "dtype", None), 1.001)
    if not isinstance(image, T.EncodedImage):
        apart = (measure_differences(image, expected["image"]) > limit).flatten(0, -3).any(0)
        has_hard_edge = isinstance(image, PIL.Image.Image) and isinstance(step, WARPS)
        assert apart.sum() <= has_hard_edge * 2 * max(apart.shape)
    for key in actual.keys() - {"image"}:
        actual_values, expected_values = (each[key].as_subclass(torch.Tensor).double() for each in (actual, expected))
        apart = ~torch.isclose(actual_values, expected_values, 1e-3, 1e-2, equal_nan=True)
        assert apart.sum() <= (0 if key == "boxes" else 0.03 * apart.numel() + 2 * max(apart.shape)), key


def check(sample, image_steps, sample_steps, seed):
    start = sample
    for step in image_steps:
        native = run_or_reject(lambda sample=sample, step=step: step(sample, seed=seed))
        assert_agree(native, use_torch_backend(step)(sample, seed=seed), step)
        is_float = isinstance(native["image"], torch.Tensor) and native["image"].is_floating_point()
        sample = native | ({"image": native["image"].clamp(0, 1)} if is_float else {})
    pipeline = T.Compose([T.PILToTensor(), *image_steps, *sample_steps])
    single = run_or_reject(lambda: pipeline(start, seed=seed))
    torch.testing.assert_close(
        T.Batched(pipeline)([start] * 2, seed=[seed] * 2)[1], single, rtol=0, atol=0, equal_nan=True
    )


def test_random_pipelines_agree_with_the_torch_back_end(kernel_backend, request):
    seconds, count, start = request.config.getoption("--stress"), itertools.count(), time.monotonic()
    for round in itertools.count(int(time.time()) * 1000 if seconds else 0):

        @hypothesis.seed(round)
        @hypothesis.settings(derandomize=False)
        @hypothesis.given(
            samples(), st.lists(steps, min_size=1, max_size=4), st.lists(some.any_transform, max_size=2), some.seeds
        )
        def run(sample, image_steps, sample_steps, seed):
            check(sample, image_steps, sample_steps, seed)
            next(count)

        run()
        if time.monotonic() - start >= seconds:
            break
    print(f"{request.node.name}: {next(count)} pipelines in {time.monotonic() - start:.0f} s")


def test_eight_threads_share_one_pipeline():
    pipeline = T.Compose([T.RandomIoUCrop(), T.RandomResizedCrop(300), T.RandAugment(), T.SanitizeBoundingBoxes()])
    sample = {
        "image": T.EncodedImage(encode_image(make_noise(3, 90, 80))),
        "boxes": tv_tensors.BoundingBoxes([[9.0, 9, 60, 70]], format="XYXY", canvas_size=(90, 80)),
        "masks": tv_tensors.Mask(make_noise(1, 90, 80)),
        "flow": T.Flow(make_smooth_flow(90, 80)),
    }
    expected, results = [pipeline(sample, seed=seed) for seed in range(20)], {}

    def work(index):
        results[index] = {seed: pipeline(sample, seed=seed) for seed in np.random.default_rng(index).permutation(20)}

    threads = [threading.Thread(target=work, args=[index]) for index in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same([[results[index][seed] for seed in range(20)] for index in range(8)], [expected] * 8)


@pytest.mark.usefixtures("cpu_isa")
def test_threads_share_one_large_image():
    image, pipeline = make_noise(3, 700, 900), T.Compose([T.Resize((1001, 777)), T.Pad(50), T.ToDtype(torch.float32)])
    before, results = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(pipeline(image, T.Flow(make_smooth_flow(700, 900))))
    torch.set_num_threads(before)
    assert_same(*results)
