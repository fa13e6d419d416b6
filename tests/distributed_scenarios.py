"""The script that torchrun starts on two ranks. It saves what each scenario's loader yields in each epoch."""

import contextlib
import os
import pickle
import sys
from pathlib import Path

import accelerate
import lightning
import torch
from common import encode_image, make_smooth_image
from compatibility.examples import extract_examples
from lightning.pytorch.callbacks import ModelCheckpoint
from loader_helpers import (
    FORK,
    NOISE_PIPELINE,
    RepeatingSampler,
    ShardedStream,
    collect_outputs,
    get_labels,
    make_blank_samples,
)
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler, WeightedRandomSampler
from torch.utils.data.datapipes.iter import IterableWrapper

import torchaug_ext as T

SAMPLE_COUNT, SEED = 12, 3
PERSISTENT = {"num_workers": 2, "persistent_workers": True, **FORK}


def create_loader(**options):
    options = (
        options if "batch_sampler" in options else {"batch_size": 2, "shuffle": "sampler" not in options, **options}
    )
    return T.Loader(make_blank_samples(SAMPLE_COUNT), NOISE_PIPELINE, seed=SEED, **options)


def run_epochs(loader):
    return [collect_outputs(loader), collect_outputs(loader)]


def collate_columns(samples):
    images, labels = zip(*samples, strict=True)
    return torch.stack(images), torch.tensor(labels)


def run_torch_scenarios(rank):
    samples = make_blank_samples(7)
    yield (
        "padded",
        run_epochs(T.Loader(samples, NOISE_PIPELINE, sampler=DistributedSampler(samples), batch_size=2, seed=SEED)),
    )
    yield (
        "repeating",
        run_epochs(
            T.Loader(samples, NOISE_PIPELINE, sampler=RepeatingSampler(samples), seed=SEED, num_workers=1, **FORK)
        ),
    )
    yield "unsharded", run_epochs(create_loader(sampler=[0, 1, 2]))
    pipe = IterableWrapper(make_blank_samples(SAMPLE_COUNT)).shuffle().sharding_filter()
    yield "datapipe", run_epochs(T.Loader(pipe, NOISE_PIPELINE, seed=rank, **PERSISTENT))

    # A rank with fewer batches would hang in the collective.
    files = [
        (T.EncodedImage(b"bad" if rank == 0 and index < 2 else encode_image(make_smooth_image())), index)
        for index in range(6)
    ]
    for name, dataset in (("bad files", files), ("bad files in a stream", ShardedStream(files))):
        batches = T.Loader(dataset, T.CenterCrop(8), batch_size=2, skip_bad_files=True)
        yield name, [get_labels([batch]) for batch in batches if not torch.distributed.barrier()]


def run_manual_scenarios():
    """Run the manual's streaming examples, and then their datasets in workers."""
    namespace, examples = {"__name__": __name__}, extract_examples(Path(__file__).parents[1])["loading.md"]
    exec(examples[0], namespace)
    for name, label_key in (("shards", 1), ("stream", "label")):
        exec(next(example for example in examples if f"T.Loader({name}," in example), namespace)
        loader = T.Loader(namespace[name], namespace["train"], batch_size=2, **PERSISTENT)
        yield name, [[label for batch in loader for label in batch[label_key].tolist()] for _ in range(2)]


class RecordingModule(lightning.LightningModule):
    def __init__(self, create_loader=None):
        super().__init__()
        self.weight, self.epochs = torch.nn.Parameter(torch.zeros(1)), {}
        if create_loader:
            self.train_dataloader = create_loader

    def training_step(self, batch):
        self.epochs.setdefault(self.current_epoch, []).extend(collect_outputs([batch]))
        return self.weight.sum()

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def create_trainer(checkpoint=None, devices=2, **options):
    return lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=checkpoint is not None,
        callbacks=checkpoint,
        **options,
    )


def fit_trainer(trainer, loader, checkpoint_path=None):
    module = RecordingModule(loader if callable(loader) else None)
    trainer.fit(module, None if callable(loader) else loader, ckpt_path=checkpoint_path)
    return list(module.epochs.values())


def run_checkpoint_scenarios(directory, devices):
    """Yield the results of runs that save or resume checkpoints. An epoch has three steps."""

    def run_scenario(name, checkpoint_name=None, loader_options=None, save_interval=None, **options):
        path = checkpoint_name and directory / f"{checkpoint_name}.ckpt"
        callback = ModelCheckpoint(directory / name, "{step}", save_top_k=-1, every_n_train_steps=save_interval)
        loader = create_loader(batch_size=4 // devices, **(loader_options or {}))
        return name, fit_trainer(create_trainer(callback, devices, **options), loader, path)

    yield run_scenario("trainer", save_interval=1)
    for step in (2, 3, 4):
        yield run_scenario(f"trainer from step {step}", f"trainer/step={step}", {"num_threads": 2})
    yield run_scenario("trainer with workers", loader_options=PERSISTENT)
    yield run_scenario("trainer from an epoch", "trainer with workers/step=3")
    yield run_scenario("limited trainer", limit_train_batches=2)
    yield run_scenario("limited trainer from an epoch", "limited trainer/step=2", limit_train_batches=2)


def run_lightning_scenarios(directory):
    yield from run_checkpoint_scenarios(directory, 2)
    yield "trainer with a hook", fit_trainer(create_trainer(), lambda: create_loader(collate_fn=collate_columns))
    sampler = WeightedRandomSampler([1, 1], SAMPLE_COUNT)
    torch.manual_seed(0)
    yield "trainer with repeats", fit_trainer(create_trainer(), create_loader(sampler=sampler))
    yield "prediction", [collect_outputs(create_trainer().predict(RecordingModule(), create_loader()))]

    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    yield "fabric", run_epochs(fabric.setup_dataloaders(create_loader(cache="1MB")))
    loader = create_loader(collate_fn=collate_columns, num_threads=2, prefetch_factor=1)
    yield "fabric with threads", run_epochs(fabric.setup_dataloaders(loader))


def run_accelerate_scenarios():
    accelerator = accelerate.Accelerator(cpu=True)
    yield "accelerate", run_epochs(accelerator.prepare(create_loader()))
    loader = create_loader(collate_fn=collate_columns, **PERSISTENT)
    yield "accelerate with workers", run_epochs(accelerator.prepare(loader))
    loader = create_loader(batch_sampler=BatchSampler(SequentialSampler(range(SAMPLE_COUNT)), 2, False))
    yield "accelerate with a batch sampler", run_epochs(accelerator.prepare(loader))
    loader = create_loader(sampler=WeightedRandomSampler([1, 1], SAMPLE_COUNT), **PERSISTENT)
    yield "accelerate with repeats", run_epochs(accelerator.prepare(loader))
    loader = T.Loader(ShardedStream(make_blank_samples(SAMPLE_COUNT)), NOISE_PIPELINE, batch_size=2)
    yield "accelerate with a stream", run_epochs(accelerator.prepare(loader))
    accelerate.utils.set_seed(0)
    accelerator.dataloader_config.use_seedable_sampler = True
    yield "accelerate with its own sampler", run_epochs(accelerator.prepare(create_loader(**PERSISTENT)))


def main(directory):
    if os.environ["RANK"] == "0":
        results = dict(run_checkpoint_scenarios(directory / "one device", 1))
        (directory / "one device.pickle").write_bytes(pickle.dumps(results))
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    torch.manual_seed(rank)
    results = dict(
        [
            *run_torch_scenarios(rank),
            *run_manual_scenarios(),
            *run_accelerate_scenarios(),
            *run_lightning_scenarios(directory),
        ]
    )
    (directory / f"{rank}.pickle").write_bytes(pickle.dumps(results))
    with contextlib.suppress(AssertionError):  # Lightning may have destroyed it
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
