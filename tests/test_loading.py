"""Collate and Loader."""

import collections
import copy
from pathlib import Path

import loader_helpers
import numpy as np
import pytest
import torch
from common import assert_same, encode_image, make_noise, make_smooth_image, record_plans, to_pil
from loader_helpers import NOISE_PIPELINE, collect_outputs, make_blank_samples, make_noise_samples
from test_flow import make_flow_sample as flow_sample
from test_targets import BOX_ROWS, SIZE, make_instances
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler
from torchvision import datasets, tv_tensors

import torchaug_ext as T
from torchaug_ext._ir.hashing import derive_seed
from torchaug_ext.loading import serialization
from torchaug_ext.loading.sampling import BatchRequest
from torchaug_ext.loading.worker import BatchWorker

pytestmark = loader_helpers.WARNING_FILTERS


def encode_samples(samples):
    return [(T.EncodedImage(encode_image(image)), *rest) for image, *rest in samples]


def make_detection_samples():
    return encode_samples(
        (make_noise(3, *SIZE, seed=count), make_instances(BOX_ROWS[:count]) | {"image_id": count})
        for count in (2, 0, 4, 1)
    )


MIXING_PIPELINE = T.presets.deit_train(16, num_classes=3)
CASES = {
    "resnet": (T.presets.resnet_train(16), lambda: encode_samples(make_noise_samples(4))),
    "reduced": (T.presets.imagenet_eval(4), lambda: encode_samples(make_noise_samples(4))),
    "channels last": (
        T.Compose([T.presets.resnet_train(16, dtype=torch.bfloat16)], memory_format=torch.channels_last),
        lambda: make_noise_samples(4),
    ),
    "mixing": (MIXING_PIPELINE, lambda: make_noise_samples(4)),
    "external after mixing": (T.Compose([MIXING_PIPELINE, loader_helpers.double_image]), lambda: make_noise_samples(4)),
    "external in a branch": (
        T.Compose([T.Resize((9, 9)), T.ToDtype(torch.float32), T.RandomApply([loader_helpers.negate_image])]),
        lambda: make_noise_samples(4),
    ),
    "floats first": (
        T.Compose([T.ToDtype(torch.float32, True), T.RandomResizedCrop(8)]),
        lambda: make_noise_samples(4),
    ),
    "float64": (T.presets.resnet_train(8, dtype=torch.float64), lambda: make_noise_samples(4)),
    "uint8 of different sizes": (T.RandomHorizontalFlip(), lambda: make_noise_samples(4)),
    "views": (T.presets.simclr_train(16), lambda: [(to_pil(image), label) for image, label in make_noise_samples(4)]),
    "dicts": (
        T.presets.resnet_train(8),
        lambda: [
            {"image": image.permute(1, 2, 0).numpy(), "label": label, "name": "a"}
            for image, label in make_noise_samples(4)
        ],
    ),
    "bare": (T.presets.resnet_train(8), lambda: [image for image, _ in make_noise_samples(4)]),
    "flow": (
        T.presets.raft_train(crop_size=(16, 24)),
        lambda: [flow_sample(seed=seed)[: 3 + seed % 2] for seed in range(4)],
    ),
    "flow with an optional flip": (
        T.flow.Compose([T.RandomHorizontalFlip()]),
        lambda: [flow_sample(seed=seed) for seed in range(4)],
    ),
    "lsj": (T.presets.detection_train("lsj", size=200), make_detection_samples),
    "maskrcnn": (T.presets.maskrcnn_mlperf_train(40, 60, mask_size=8), make_detection_samples),
    "boxes": (T.RandomResizedCrop(20), make_detection_samples),
    "segmentation": (
        T.presets.segmentation_train(30, 20),
        lambda: [(make_noise(), tv_tensors.Mask(make_noise(37, 53)))] * 4,
    ),
}


def assert_equal(actual, expected):
    """Assert equal values, classes, strides and metadata."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert_same(actual.cpu(), expected)
        assert vars(actual) == vars(expected)
        assert expected.ndim < 4 or actual.stride() == expected.stride()
    elif isinstance(expected, dict | list | tuple):
        assert len(actual) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_equal(actual[key], expected[key])
    else:
        assert actual == expected


SEEDS = [derive_seed(5, 0, index, 0) for index in range(4)]


def compute_expected_batch(pipeline, samples):
    return T.Collate(pipeline)(samples, seed=SEEDS)


@pytest.mark.parametrize("mode", loader_helpers.MODES)
@pytest.mark.parametrize("name", CASES)
def test_split_pipeline_equals_unsplit_pipeline(name, mode):
    pipeline, samples = CASES[name][0], CASES[name][1]()
    loader = T.Loader(samples, pipeline, batch_size=4, seed=5, cache="20MB", **loader_helpers.MODES[mode])
    for _ in range(2):  # the second pass reads the cache
        loader.set_epoch(0)
        (batch,) = loader
        assert_equal(batch, compute_expected_batch(pipeline, samples))


@pytest.mark.parametrize("name", CASES)
def test_plain_dataloader_from_the_loaders_attributes_gives_its_batches(name):
    pipeline, samples = CASES[name][0], CASES[name][1]()
    loader = T.Loader(samples, pipeline, batch_size=4, seed=5)
    (batch,) = DataLoader(loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=loader.collate_fn)
    assert_equal(batch, compute_expected_batch(pipeline, samples))


@pytest.mark.parametrize("mode", loader_helpers.MODES)
@pytest.mark.parametrize("name", CASES)
def test_collate_fn_receives_the_transformed_samples(name, mode):
    pipeline, samples = CASES[name][0], CASES[name][1]()
    (actual,) = T.Loader(samples, pipeline, batch_size=4, seed=5, collate_fn=list, **loader_helpers.MODES[mode])
    if "mixing" in name:
        expected = list(zip(*compute_expected_batch(pipeline, samples), strict=True))
    else:
        inputs = [sample if isinstance(sample, tuple) else (sample,) for sample in samples]
        expected = [pipeline(*values, seed=seed) for values, seed in zip(inputs, SEEDS, strict=True)]
    assert_equal(actual, expected)


@pytest.mark.parametrize("name", CASES)
def test_worker_defers_the_unsplit_plan_for_a_gpu(name, cuda_backend):
    pipeline, samples = CASES[name][0], CASES[name][1]()
    expected = compute_expected_batch(pipeline, samples)
    with record_plans() as worker_plans:
        worker = BatchWorker(pipeline, torch.device("cuda"))
        serialized = worker.start(samples, BatchRequest([0, 1, 2, 3], SEEDS, {}))
    if name in ("resnet", "reduced", "mixing", "flow", "lsj", "boxes", "views"):
        assert not worker_plans
    consumer = BatchWorker(pipeline)
    assert_equal(consumer.finish(copy.deepcopy(serialized), None, []).batch, expected)
    with cuda_backend.in_use():
        torch.testing.assert_close(
            *(
                batch["image"] if name == "dicts" else batch[0]
                for batch in (consumer.finish(serialized, None, []).batch, expected)
            ),
            rtol=0,
            atol=255 if name == "mixing" else 1.01,
        )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet", "flow", "lsj", "maskrcnn"])
def test_gpu_batches_are_correct_and_not_overwritten(name):
    pipeline, samples = CASES[name][0], CASES[name][1]() * 8
    options = {"batch_size": 4, "seed": 5, "num_workers": 2}
    retained_batches = []
    for batch in T.Loader(samples, pipeline, device="cuda", **options):
        torch.cuda._sleep(2_000_000)
        retained_batches.append((batch[0], batch[0].clone()))
    for (images, snapshot), expected in zip(retained_batches, T.Loader(samples, pipeline, **options), strict=True):
        assert images.is_cuda
        assert_same(images, snapshot)
        torch.testing.assert_close(images.cpu(), expected[0], rtol=0, atol=0.1)


def test_workers_send_uint8_in_reused_slots(monkeypatch):
    opened_slots, open_batch = [], serialization.SerializedBatch.open
    monkeypatch.setattr(
        serialization.SerializedBatch,
        "open",
        lambda self, *rest: opened_slots.append(self.slot) or open_batch(self, *rest),
    )
    options = {"batch_size": 2, "seed": 0}
    with record_plans() as plans:
        retained_batches = list(T.Loader(make_noise_samples(60), T.presets.resnet_train(64), num_workers=1, **options))
    assert {tensor.dtype for plan in plans for tensor in plan.inputs} == {torch.uint8}
    assert {step.op for plan in plans for step in plan.steps()} == {T.Op.LOAD, T.Op.CONVERT, T.Op.NORMALIZE, T.Op.STORE}
    assert len(set(opened_slots)) <= 4
    assert_same(retained_batches, list(T.Loader(make_noise_samples(60), T.presets.resnet_train(64), **options)))
    assert_same(
        *(
            list(T.Loader(make_noise_samples(60), T.RandomResizedCrop(64), num_workers=count, **options))
            for count in (1, 0)
        )
    )


def test_external_code_runs_in_the_workers():
    pipeline = T.Compose([T.Resize((4, 4)), loader_helpers.mark_worker_label, T.ToDtype(torch.float32)])
    assert next(iter(T.Loader(make_noise_samples(2), pipeline, batch_size=2, num_workers=1)))[1].tolist() == [100, 101]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("context", loader_helpers.START_METHODS)
def test_parameters_depend_only_on_seed_epoch_and_index(context, persistent):
    options = {"num_workers": 2, "persistent_workers": persistent, "multiprocessing_context": context}
    loader, plain = (
        T.Loader(make_blank_samples(4), NOISE_PIPELINE, seed=7, shuffle=True, **options),
        T.Loader(make_blank_samples(4), NOISE_PIPELINE, seed=7, batch_size=3),
    )
    epochs = [sorted(collect_outputs(loader)) for _ in range(2)]
    assert epochs == [collect_outputs(plain), collect_outputs(plain)]
    assert len({values for epoch in epochs for _, values in epoch}) == 8
    assert (
        tuple(NOISE_PIPELINE(make_blank_samples(1)[0][0], seed=loader.seed_of(2, epoch=1)).flatten().tolist())
        == epochs[1][2][1]
    )


def test_seed_and_epoch_determine_the_shuffle():
    def run_two_epochs(seed, start=0):
        loader = T.Loader(make_blank_samples(20), NOISE_PIPELINE, seed=seed, shuffle=True, batch_size=8)
        loader.set_epoch(start)
        return collect_outputs(loader), collect_outputs(loader)

    weighted = (
        T.Loader(make_blank_samples(9), NOISE_PIPELINE, seed=1, sampler=WeightedRandomSampler([1] * 9, 20))
        for _ in range(2)
    )
    assert collect_outputs(next(weighted)) == collect_outputs(next(weighted))
    assert run_two_epochs(1) == run_two_epochs(1) != run_two_epochs(2)
    assert run_two_epochs(1)[1] == run_two_epochs(1, start=1)[0]
    assert [label for label, _ in run_two_epochs(1)[0]] != [label for label, _ in run_two_epochs(1)[1]]
    assert collect_outputs(T.Loader(make_blank_samples(2), NOISE_PIPELINE)) != collect_outputs(
        T.Loader(make_blank_samples(2), NOISE_PIPELINE)
    )


def test_repeated_index_gets_new_parameters():
    results = collect_outputs(T.Loader(make_blank_samples(3), NOISE_PIPELINE, seed=0, batch_sampler=[[1, 1], [2, 1]]))
    assert len(set(results)) == 4
    assert results[0] == collect_outputs(T.Loader(make_blank_samples(3), NOISE_PIPELINE, seed=0))[1]
    assert len(set(collect_outputs(T.Loader(make_blank_samples(3), NOISE_PIPELINE, sampler=iter([0, 0, 0]))))) == 3
    named = dict(zip("ab", make_blank_samples(2), strict=True))
    assert len(set(collect_outputs(T.Loader(named, NOISE_PIPELINE, sampler=["a", "b", "a"])))) == 3


def test_set_epoch_reaches_the_sampler():
    sampler = DistributedSampler(make_blank_samples(4), 2, 1)
    loader = T.Loader(make_blank_samples(4), NOISE_PIPELINE, sampler=sampler)
    loader.set_epoch(9)
    assert (sampler.epoch, len(loader)) == (9, 2)


@pytest.mark.parametrize("dataset", [make_blank_samples(4), loader_helpers.BlankStream()], ids=["indexed", "iterable"])
def test_arguments_change_between_epochs(dataset):
    loader = T.Loader(dataset, T.Resize(T.Arg("size")), batch_size=2, num_workers=1, persistent_workers=True)
    with pytest.raises(TypeError, match="size="):
        iter(loader)
    for size in (3, 5):
        loader.set_arguments(size=(size, size))
        assert {images.shape[-1] for images, _ in loader} == {size}


@pytest.mark.parametrize("persistent", [False, True])
def test_iterable_datasets_are_keyed_by_worker_and_position(persistent):
    loader = T.Loader(
        loader_helpers.BlankStream(), NOISE_PIPELINE, seed=1, batch_size=4, num_workers=2, persistent_workers=persistent
    )
    epochs = [collect_outputs(loader) for _ in range(2)]
    assert len({values for epoch in epochs for _, values in epoch}) == 24
    loader.set_epoch(1)
    assert collect_outputs(loader) == epochs[1]
    assert sorted(
        collect_outputs(T.Loader(loader_helpers.BlankStream(), NOISE_PIPELINE, seed=1, num_workers=2))
    ) == sorted(epochs[0])
    strided_loader = T.Loader(
        loader_helpers.BlankStream(),
        NOISE_PIPELINE,
        batch_size=2,
        drop_last=True,
        num_workers=1,
        worker_init_fn=loader_helpers.set_stream_step,
    )
    assert [label for label, _ in collect_outputs(strided_loader)] == [0, 2]


@pytest.fixture
def file_dataset(tmp_path):
    (tmp_path / "a").mkdir()
    for index in range(6):
        contents = encode_image(make_smooth_image(seed=index))
        (tmp_path / "a" / f"{index}.jpg").write_bytes(contents[: {1: 0, 2: -300}.get(index)])
    return datasets.ImageFolder(tmp_path, loader=T.EncodedImage)


@pytest.mark.parametrize("workers", [0, 2])
def test_bad_file_is_named_and_the_next_batch_is_correct(file_dataset, workers, capsys):
    pipeline, options = T.presets.resnet_train(8), {"seed": 0, "num_workers": workers}
    batches = iter(T.Loader(file_dataset, pipeline, batch_sampler=[[0, 2, 3], [4, 5]], **options))
    with pytest.raises(T.ImageFileError, match=r"2\.jpg: the file is truncated \(sample 2\)"):
        next(batches)
    expected = T.Loader(file_dataset, pipeline, batch_sampler=[[0], [3], [4, 5]], **options)
    assert_same(list(batches), list(expected)[2:])

    expected.set_epoch(0)
    skipping_loader = T.Loader(
        file_dataset, pipeline, batch_sampler=[[2, 0], [1], [3], [4, 5]], skip_bad_files=True, **options
    )
    assert_same(list(skipping_loader), list(expected))
    assert [(skipped_file.index, Path(skipped_file.name).name) for skipped_file in skipping_loader.skipped] == [
        (2, "2.jpg"),
        (1, "1.jpg"),
    ]
    assert "1.jpg' (sample 1): the file is empty" in capsys.readouterr().err


@pytest.mark.parametrize("context", loader_helpers.START_METHODS)
def test_collate_in_a_worker(file_dataset, context):
    loader = DataLoader(
        file_dataset,
        batch_sampler=[[0, 2], [3, 4]],
        collate_fn=T.Collate(T.presets.imagenet_eval(8)),
        num_workers=1,
        multiprocessing_context=context,
    )
    batches = iter(loader)
    with pytest.raises(T.ImageFileError, match=r"2\.jpg.*sample 1"):
        next(batches)
    assert_same(next(batches), loader.collate_fn([file_dataset[3], file_dataset[4]]))


def test_collate_writes_into_shared_memory_with_one_call(monkeypatch):
    monkeypatch.setattr("torchaug_ext.loading.collate.get_worker_info", lambda: True)
    with record_plans() as plans:
        for name in ("resnet", "flow", "lsj"):
            assert T.Collate(CASES[name][0])(CASES[name][1]())[0].is_shared()
    assert len(plans) == 3


def test_collate_output_structures():
    collate, image = T.Collate(T.Resize((4, 4))), make_noise()
    Named = collections.namedtuple("Named", "image label")
    assert_same(collate([Named(image, np.float32(0.5))] * 2).label, torch.tensor([0.5, 0.5]))
    batch = collate([{"image": image, "id": 2**60 + 1, "weights": torch.ones(5), "path": "a"}] * 2)
    assert (batch["id"].tolist(), batch["weights"].shape, batch["path"]) == ([2**60 + 1] * 2, (2, 5), ["a", "a"])
    images, targets = collate([(make_noise(3, *SIZE), make_instances(BOX_ROWS))] * 2)
    assert (images.shape, targets[1]["masks"].shape) == ((2, 3, 4, 4), (4, 4, 4))
    assert [
        type(value) for value in collate([{"image": make_noise(3, *SIZE), **make_instances(BOX_ROWS)}] * 2).values()
    ] == [
        torch.Tensor,
        list,
        list,
        list,
    ]
    assert T.Collate(T.presets.raft_eval())([(image, image, None)] * 2)[2:] == (None, None)
    assert len(T.Collate(T.presets.retinanet_eval(32))([image] * 2)[1]) == 2


@pytest.mark.parametrize("name", ["flow", "maskrcnn", "segmentation"])
def test_a_device_around_a_preset_moves_every_tensor(name):
    pipeline, samples = CASES[name][0], CASES[name][1]()
    for device in ("cpu", "meta"):
        result = T.Compose([pipeline], device=device)(*samples[0], seed=1)
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        assert {tensor.device.type for tensor in tensors} == {device}
    assert_equal(T.Compose([pipeline], device="cpu")(*samples[0], seed=1), pipeline(*samples[0], seed=1))
