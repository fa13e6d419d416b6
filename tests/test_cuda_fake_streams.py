"""The ordering of stream operations and deferred errors, with fake CUDA streams. No GPU is needed."""

import collections
import contextlib
import dataclasses
import gc
import types
import weakref
from unittest import mock

import pytest
import torch
from common import assert_same, make_noise, use_torch_backend
from torchvision import tv_tensors

import torchaug_ext as T
from torchaug_ext import _backends
from torchaug_ext._backends import range_checks
from torchaug_ext._backends.implementations import CpuBackend, ReferenceBackend
from torchaug_ext._memory import deferred_checks, transfer
from torchaug_ext._trace import value_ranges
from torchaug_ext.loading import prefetch
from torchaug_ext.loading.sampling import BatchRequest
from torchaug_ext.loading.worker import BatchWorker

GPU = torch.device("cuda", 0)


@pytest.fixture
def streams(monkeypatch):
    """A mock whose `consumer` and `side` children are the streams, so that it logs their calls in order."""
    streams = mock.Mock()
    streams.create.return_value = streams.side
    monkeypatch.setattr(torch.cuda, "Stream", streams.create)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: streams.consumer)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(deferred_checks, "_pending_checks", collections.deque())
    prefetch._get_side_stream.cache_clear()
    yield streams
    prefetch._get_side_stream.cache_clear()


def test_all_epochs_share_one_side_stream(streams):
    for _ in range(3):
        assert list(prefetch.CudaPrefetchIterator(mock.Mock(side_effect=[1, 2, StopIteration]), GPU)) == [1, 2]
    streams.create.assert_called_once()


def test_last_batch_is_freed_without_the_garbage_collector(streams):
    batches = [torch.ones(2)]
    reference, remaining = weakref.ref(batches[0]), (batches.pop() for _ in range(1))
    gc.disable()
    try:
        assert len(list(prefetch.CudaPrefetchIterator(lambda _: next(remaining), GPU))) == 1
        assert reference() is None
    finally:
        gc.enable()


def test_side_stream_waits_for_the_consumer_before_each_batch(streams):
    next(prefetch.CudaPrefetchIterator(streams.load_batch, GPU))
    queue_batch = ["side.wait_stream", "load_batch", "side.record_event"]
    assert [call[0] for call in streams.mock_calls] == ["create", *queue_batch * 2, "consumer.wait_event"]
    streams.side.wait_stream.assert_called_with(streams.consumer)


def test_moved_tensors_are_recorded_on_the_consumer_stream(streams):
    hidden, visible = (mock.Mock(torch.Tensor, is_cuda=True) for _ in range(2))
    next(prefetch.CudaPrefetchIterator(lambda tensors: tensors.append(hidden) or [visible], GPU))
    for tensor in (hidden, visible):
        tensor.record_stream.assert_called_once_with(streams.consumer)


def test_tensors_inside_arbitrary_objects_are_listed_as_moved():
    samples = [(make_noise(), collections.UserDict(values=torch.ones(2)), types.SimpleNamespace(values=torch.ones(3)))]
    worker, consumer = (BatchWorker(T.CenterCrop(8), device) for device in (GPU, None))
    moved = []
    images, (mapping,), (namespace,) = consumer.finish(
        worker.start(samples, BatchRequest([0], [0], {})), None, moved
    ).batch
    assert {tensor.data_ptr() for tensor in moved} == {
        tensor.data_ptr() for tensor in (images, mapping["values"], namespace.values)
    }


@pytest.mark.parametrize("thread_count", [0, 2])
def test_prefetched_batch_is_neither_consumed_nor_in_inference_mode(streams, monkeypatch, thread_count):
    samples, options = [(make_noise(seed=index), index) for index in range(6)], {"seed": 0, "batch_size": 2}
    expected = list(T.Loader(samples, T.presets.resnet_train(8), **options))
    monkeypatch.setattr(BatchWorker, "get_device", lambda self: GPU)  # the consumer's part stays on the CPU
    loader, resumed = (
        T.Loader(samples, T.presets.resnet_train(8), num_threads=thread_count, **options) for _ in range(2)
    )
    iterator = iter(loader)
    with torch.inference_mode():
        next(iterator)
    assert streams.side.record_event.call_count == 2
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(resumed), expected[1:])
    assert not next(iterator)[0].is_inference()


def test_samples_in_this_process_reach_the_gpus_plan_without_a_copy():
    image = make_noise(3, 200, 200)
    result = BatchWorker(T.RandomHorizontalFlip(1), GPU).start([image], BatchRequest([0], [0], {}))
    assert [tensor.data_ptr() for tensor in result.batch.deferred.plan.inputs] == [image.data_ptr()]


def test_deferred_check_raises_once_after_its_event_has_completed(streams):
    event = streams.consumer.record_event.return_value
    event.query.return_value = False
    deferred_checks.defer_check(GPU, torch.ones(1), mock.Mock(side_effect=ValueError("reported")))
    deferred_checks.run_completed_checks()
    event.query.return_value = True
    with pytest.raises(ValueError, match="reported"):
        deferred_checks.run_completed_checks()
    deferred_checks.run_completed_checks()
    event.synchronize.assert_not_called()


def test_graph_capture_is_rejected_before_any_work_is_queued(monkeypatch):
    plan = T.RandomResizedCrop(8).plan(make_noise())._replace(backend="cuda", devices=[GPU])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="during CUDA graph capture"):
        _backends.run(plan)


@pytest.mark.parametrize("transform", [T.GaussianBlur(9), T.RandomAdjustSharpness(2, 1)])
def test_torch_back_end_ignores_cpu_autocast(transform):
    expected = use_torch_backend(transform)(make_noise(), seed=0)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(use_torch_backend(transform)(make_noise(), seed=0), expected)


@dataclasses.dataclass
class RangeReportingBackend:
    """Runs a plan on `backend` with a range report, and validates that at once."""

    backend: object
    supports = CpuBackend().supports

    def execute(self, plan, allocate):
        report = torch.zeros(len(plan.range_checks), pin_memory=torch.cuda.is_available())
        outputs = self.backend.execute(plan._replace(range_report=report), allocate)
        range_checks.validate_report(plan.range_checks, report)
        return outputs


@pytest.mark.parametrize("uses_kernels", [False, True])
@pytest.mark.parametrize("container", [torch.stack, list])
@pytest.mark.parametrize("create_transform", [T.AugMix, lambda: T.presets.simclr_train(8, strength=0.1)])
def test_back_ends_report_the_sample_with_unscaled_floats(
    cuda_backend, monkeypatch, create_transform, container, uses_kernels
):
    monkeypatch.setattr(value_ranges, "is_checked_on_gpu", lambda format, image: True)
    pipeline, images = T.Batched(create_transform()), list(make_noise(8, 3, 20, 20, dtype=torch.float32))
    unscaled = [*images[:5], torch.full_like(images[5], 200), *images[6:]]
    with _backends.override_backend("cpu", RangeReportingBackend(cuda_backend if uses_kernels else ReferenceBackend())):
        for _ in range(3):  # eagerly, and then from the traced program
            pipeline(container(images), seed=0)
            with pytest.raises(ValueError, match=r"got a value of 200 in an earlier call.*\(sample 5\)"):
                pipeline(container(unscaled), seed=0)


@pytest.fixture
def uploads(monkeypatch):
    """Replaces copies to a GPU by aliases, as if they ran arbitrarily late, and lists their options."""
    uploads, convert, allocate_like = [], torch.Tensor.to, torch.empty_like

    def upload(tensor, *arguments, **options):
        if arguments != (GPU,):
            return convert(tensor, *arguments, **options)
        uploads.append(options)
        return tensor.detach()

    monkeypatch.setattr(torch.Tensor, "to", upload)
    monkeypatch.setattr(torch, "empty_like", lambda tensor, device, pin_memory: allocate_like(tensor, device=device))
    return uploads


def test_uploads_do_not_block_or_read_the_callers_memory_later(uploads):
    boxes = tv_tensors.BoundingBoxes([[0, 1, 2, 3]], format="XYXY", canvas_size=(4, 4))
    moved = transfer.move_tensor(boxes, GPU)
    boxes.zero_()
    assert (type(moved), moved.canvas_size, moved.tolist()) == (tv_tensors.BoundingBoxes, (4, 4), [[0, 1, 2, 3]])
    assert uploads == [{"non_blocking": True}]


def test_views_of_uploaded_labels_have_a_host_snapshot(uploads):
    labels = transfer.move_tensor(torch.arange(4).view(torch.uint8), GPU).view(torch.int64)[1:]
    labels.zero_()
    assert transfer.get_upload_snapshot(labels).tolist() == [1, 2, 3]
    assert transfer.get_upload_snapshot(torch.arange(4)) is None
