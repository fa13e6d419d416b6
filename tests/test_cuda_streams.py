"""Streams, pinned memory and errors on a GPU. test_cuda_fake_streams.py covers the parts that need none."""

import collections
import contextlib
import dataclasses

import pytest
import torch
from common import assert_same, encode_image, make_noise, use_torch_backend
from test_flow import make_flow_sample as flow_sample
from test_targets import BOX_ROWS, SIZE, make_instances
from torch.utils._pytree import tree_leaves
from torch.utils.data import WeightedRandomSampler
from torchvision import tv_tensors

import torchaug_ext as T

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Synchronization debug mode")]

CYCLES_PER_MILLISECOND = 2_000_000


def stall_stream(milliseconds):
    """Returns an event that completes when the stall ends."""
    torch.cuda._sleep(milliseconds * CYCLES_PER_MILLISECOND)
    return torch.cuda.current_stream().record_event()


@contextlib.contextmanager
def forbid_synchronization():
    torch.cuda.synchronize()
    stall_end = stall_stream(1000)
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not stall_end.query()


def create_gpu_pipeline(pipeline):
    return T.Batched(T.Compose([pipeline], device="cuda"))


def make_detection_batch():
    targets = [make_instances(BOX_ROWS) | {"iscrowd": torch.arange(len(BOX_ROWS)) % 2} for _ in range(4)]
    return [make_noise(3, *SIZE, seed=seed) for seed in range(4)], targets


HOST_BATCHES = {
    "mixing": (T.presets.deit_train(32, num_classes=4), lambda: (make_noise(8, 3, 50, 50), torch.arange(8) % 4)),
    "large label tensor": (T.presets.resnet_train(8), lambda: (make_noise(4, 3, 9, 9), torch.rand(4, 2**20))),
    "lsj": (T.presets.detection_train("lsj", size=40), make_detection_batch),
    "masks that do not move": (T.presets.detection_train(hflip_prob=0), make_detection_batch),
    "maskrcnn": (T.presets.maskrcnn_mlperf_train(40, 60, mask_size=8), make_detection_batch),
    "detr": (T.presets.detr_train(), make_detection_batch),
    "segmentation": (
        T.presets.segmentation_train(30, 20),
        lambda: ([make_noise()] * 4, [tv_tensors.Mask(make_noise(37, 53))] * 4),
    ),
    "flow": (T.presets.raft_train(crop_size=(16, 24)), lambda: [[part] * 4 for part in flow_sample()]),
    "flow that does not move": (T.presets.raft_eval(), lambda: [[part] * 4 for part in flow_sample()]),
}


@pytest.mark.parametrize("name", HOST_BATCHES)
def test_calls_on_host_inputs_do_not_synchronize(name):
    pipeline, make_batch = HOST_BATCHES[name]
    batch = make_batch()
    for seed in range(4):  # loading a kernel may synchronize
        create_gpu_pipeline(pipeline)(*batch, seed=seed)
    with forbid_synchronization():
        results = [create_gpu_pipeline(pipeline)(*batch, seed=seed) for seed in range(4)]
    for seed, result in enumerate(results):
        assert all(leaf.is_cuda for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        expected = T.Batched(pipeline)(*batch, seed=seed)
        for actual_leaf, expected_leaf in zip(tree_leaves(result), tree_leaves(expected), strict=True):
            assert type(actual_leaf) is type(expected_leaf)
            if isinstance(expected_leaf, torch.Tensor) and expected_leaf.numel():
                assert (actual_leaf.cpu().double() - expected_leaf.double()).abs().mean() < 0.02


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_calls_on_device_inputs_do_not_synchronize(dtype):
    pipeline = T.Batched(T.presets.deit_train(32, num_classes=4))
    images, labels = make_noise(8, 3, 50, 50, dtype=dtype).cuda(), torch.arange(8).cuda() % 4
    for seed in range(4):
        pipeline(images, labels, seed=seed)
    with forbid_synchronization():
        for seed in range(4):
            pipeline(images, labels, seed=seed)


@pytest.mark.parametrize("uploads", [False, True])
def test_outputs_stay_correct_on_a_busy_side_stream(uploads):
    batched = create_gpu_pipeline(T.presets.classification_train(64, auto_augment_policy="ra"))
    batches = [make_noise(16, 3, 90, 90, seed=seed) for seed in range(12)]
    expected = [batched(batch, seed=seed).cpu() for seed, batch in enumerate(batches)]
    pinned, stream = [batch.pin_memory() for batch in batches], torch.cuda.Stream()
    with torch.cuda.stream(stream):
        stall_stream(200)
        outputs = [
            batched(batch if uploads else batch.cuda(non_blocking=True), seed=seed) for seed, batch in enumerate(pinned)
        ]
    stream.synchronize()
    assert_same([batch.cpu() for batch in outputs], expected)


@pytest.mark.parametrize("backend", [None, "torch"])
def test_pinned_inputs_can_be_overwritten_once_the_call_returns(backend):
    pipeline = T.Batched(T.Compose([T.CenterCrop((37, 53))], device="cuda", backend=backend))
    images, labels = make_noise(4, 3, 37, 53).pin_memory(), torch.arange(4).pin_memory()
    pipeline(images, labels)
    stall_stream(200)
    result = pipeline(images, labels)
    images.zero_(), labels.zero_()
    assert_same([tensor.cpu() for tensor in result], [make_noise(4, 3, 37, 53), torch.arange(4)])


def test_loader_reserves_no_more_memory_after_its_first_epochs():
    samples, reserved_bytes = [(make_noise(), 0)] * 32, []
    for _ in range(8):
        for _ in T.Loader(samples, T.presets.resnet_train(512), batch_size=8, device="cuda"):
            torch.cuda.synchronize()
        reserved_bytes.append(torch.cuda.memory_reserved())
    assert reserved_bytes[-1] == reserved_bytes[1]


def test_threads_and_the_cache_give_the_batches_of_the_main_thread():
    samples, options = (
        [(T.EncodedImage(encode_image(make_noise(seed=index))), index) for index in range(16)],
        {"seed": 0},
    )
    options |= {"pipeline": T.presets.resnet_train(64), "batch_size": 4, "device": "cuda"}
    loader, reference = T.Loader(samples, num_threads=2, cache="1MB", **options), T.Loader(samples, **options)
    assert_same([list(loader), list(loader)], [list(reference), list(reference)])


def test_loader_reads_a_gpu_dataset_after_the_caller_has_written_it():
    images = torch.zeros(8, 3, 9, 9, dtype=torch.uint8, device="cuda")
    loader = T.Loader(images, T.RandomHorizontalFlip(), batch_size=4, device="cuda")
    list(loader)
    images.fill_(1)
    stall_stream(200)
    images.fill_(7)
    assert torch.cat(list(loader)).unique().tolist() == [7]


@dataclasses.dataclass
class Annotation:
    values: torch.Tensor

    def __getitem__(self, name):
        return getattr(self, name)


@pytest.mark.parametrize("container", [Annotation, collections.UserDict])
def test_loader_does_not_reuse_memory_that_the_caller_still_reads(container, monkeypatch):
    # Without the wait, only record_stream protects the memory.
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda self, other_result: None)
    samples = [(make_noise(), container(values=torch.full([1000], index))) for index in range(12)]
    loader = T.Loader(samples, T.CenterCrop(8), batch_size=1, device="cuda")
    for _ in range(2):
        copies = []
        for _, (annotation,) in loader:
            stall_stream(20)
            copies.append(annotation["values"].clone())
        assert torch.stack(copies)[:, 0].tolist() == list(range(12))


@pytest.mark.parametrize("device", [None, "cuda"])
@pytest.mark.parametrize("order", ["sequential", "shuffled", "weighted"])
def test_loader_runs_with_cuda_as_the_default_device(order, device):
    samples = [(make_noise(), index) for index in range(8)]
    with torch.device("cuda"):
        sampler = WeightedRandomSampler([1.0] * 8, 8, replacement=False) if order == "weighted" else None
        options = {"shuffle": order == "shuffled", "sampler": sampler, "device": device}
        batches = list(T.Loader(samples, T.presets.resnet_train(8), batch_size=4, **options))
    assert sorted(label for _, labels in batches for label in labels.tolist()) == list(range(8))


@pytest.mark.parametrize("label", [-1, 4])
@pytest.mark.parametrize("entry_point", ["stacked", "list", "loader"])
def test_out_of_range_host_labels_raise_in_the_same_call(entry_point, label):
    images, labels, mix = make_noise(2, 3, 8, 8), torch.tensor([0, label]), T.MixUp(num_classes=4)
    calls = {
        "stacked": lambda: create_gpu_pipeline(mix)(images, labels),
        "list": lambda: create_gpu_pipeline(mix)(images, list(labels)),
        "loader": lambda: next(iter(T.Loader(list(zip(images, [0, label], strict=True)), mix, batch_size=2, device=0))),
    }
    with pytest.raises(ValueError, match=rf"labels must be in \[0, 3\], got {min(label, 0)} to {max(label, 0)}$"):
        calls[entry_point]()
    assert create_gpu_pipeline(mix)(images, labels % 4)[1].sum().item() == pytest.approx(2)


def test_labels_that_were_corrected_on_the_device_are_accepted():
    images, labels = create_gpu_pipeline(T.Identity())(make_noise(2, 3, 8, 8), torch.tensor([1, 4]))
    assert T.MixUp(num_classes=4)(images, labels.sub_(1))[1].sum().item() == pytest.approx(2)


def test_out_of_range_device_labels_raise_in_a_later_call():
    images, mix = make_noise(2, 3, 8, 8).cuda(), T.CutMix(num_classes=4)
    with pytest.raises(ValueError, match="got 0 to 4 in an earlier call"):
        for labels in ([0, 4], [0, 3]):
            mix(images, torch.tensor(labels, device="cuda"))
            torch.cuda.synchronize()
    assert mix(images, torch.tensor([0, 3], device="cuda"))[1].sum().item() == pytest.approx(2)


@pytest.mark.parametrize("backend", [None, "torch"])
@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize("transform", [T.presets.resnet_train(8), T.presets.simclr_train(8, strength=0.1), T.AugMix()])
def test_unscaled_floats_raise_in_a_later_call(transform, is_stacked, backend):
    pipeline = T.Batched(T.Compose([transform], backend=backend))
    images = make_noise(8, 3, 20, 20, dtype=torch.float32).cuda()
    unscaled = images.clone()
    unscaled[5] = 200
    pipeline(unscaled if is_stacked else list(unscaled), seed=0)
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=r"range \[0, 1\], got a value of 200 in an earlier call.*\(sample 5\)"):
        pipeline(images)
    for _ in range(2):
        pipeline(images)
        torch.cuda.synchronize()


class AddDeviceNoise(T.Transform):
    def transform(self, image, params):
        return image + torch.rand_like(image)


def test_seed_controls_the_device_generator_and_restores_it():
    image, state = torch.zeros(3, 8, 8, device="cuda"), torch.cuda.get_rng_state()
    first, other_result = (AddDeviceNoise()(image, seed=seed) for seed in (1, 2))
    assert_same(torch.cuda.get_rng_state(), state)
    torch.rand(9, device="cuda")
    assert_same(AddDeviceNoise()(image, seed=1), first)
    assert not torch.equal(first, other_result)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("backend", [None, "torch"])
def test_graph_capture_is_rejected(backend):
    image, pipeline = make_noise().cuda(), T.Compose([T.RandomResizedCrop(8)], backend=backend)
    expected = pipeline(image, seed=0)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="during CUDA graph capture"):
        pipeline(image)
    assert_same(pipeline(image, seed=0), expected)


@pytest.mark.parametrize("transform", [T.GaussianBlur(9), T.RandomAdjustSharpness(2, 1), T.RandomRotation(9, 2)])
def test_torch_back_end_ignores_autocast_and_tf32(transform):
    images, pipeline = make_noise(4, 3, 128, 128, dtype=torch.float32), use_torch_backend(transform)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = pipeline(images.cuda(), seed=0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True), torch.autocast("cuda", torch.bfloat16):
        assert_same(pipeline(images.cuda(), seed=0), expected)
    torch.testing.assert_close(expected.cpu(), pipeline(images, seed=0), rtol=0, atol=5e-5)
