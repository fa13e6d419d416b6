"""The training loop."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, distributed, nn

import torchaug_ext as T
from references.common import checkpoints
from references.common.loaders import add_progress_bar
from references.common.processes import gather_items, is_main_process
from torchaug_ext._ir.hashing import derive_seed
from torchaug_ext.loading.sampling import get_rank_and_world_size

type Metrics = dict[str, float]
type RankState = dict[str, Any]  # what one process needs to resume inside an epoch
type LossFunction = Callable[[nn.Module, Any], Tensor]


def make_model(options: argparse.Namespace, **arguments: Any) -> nn.Module:
    """Return the torchvision model `options.model` on `options.device`."""
    is_file = options.weights is not None and Path(options.weights).is_file()
    weights = None if is_file else options.weights
    model = torchvision.models.get_model(options.model, weights=weights, **arguments | options.model_options)
    if is_file:
        model.load_state_dict(checkpoints.load(options.weights)["model"])
    return model.to(options.device)


def _make_optimizer(model: nn.Module, options: argparse.Namespace) -> torch.optim.Optimizer:
    if options.opt == "adamw":
        return torch.optim.AdamW(model.parameters(), options.lr, weight_decay=options.weight_decay, fused=True)
    return torch.optim.SGD(model.parameters(), options.lr, options.momentum, weight_decay=options.weight_decay)


def _compute_learning_rate(fractional_epoch: float, options: argparse.Namespace) -> float:
    warmup_factor = min(fractional_epoch / options.lr_warmup_epochs, 1) if options.lr_warmup_epochs else 1
    return options.lr * warmup_factor * (1 + math.cos(math.pi * fractional_epoch / options.epochs)) / 2


def _get_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def _train_epoch(
    model: nn.Module,
    loader: T.Loader,
    compute_loss: LossFunction,
    optimizer: torch.optim.Optimizer,
    options: argparse.Namespace,
    rank_state: RankState | None,
    save_checkpoint: Callable[[list[RankState]], None],
) -> float:
    """Run the loader's next epoch, or with `rank_state` the rest of an interrupted one, and return the mean loss."""
    model.train()
    epoch, generator = loader.epoch, _get_generator(options.device)
    # Seeds the model's random operations, such as dropout and the sampling of proposals.
    torch.manual_seed(derive_seed(options.seed, epoch, get_rank_and_world_size()[0]))
    first_step, loss_sum = 0, torch.zeros((), device=options.device)
    if rank_state:
        first_step, loss_sum = rank_state["step_count"], loss_sum + rank_state["loss_sum"]
        generator.set_state(rank_state["generator"])
    batches = add_progress_bar(loader, f"epoch {epoch}", first_step)
    for step, batch in enumerate(batches, first_step):
        optimizer.param_groups[0]["lr"] = _compute_learning_rate(epoch + (step + 0.5) / len(loader), options)
        with torch.autocast(options.device.type, torch.bfloat16, enabled=options.amp):
            loss = compute_loss(model, batch)
        optimizer.zero_grad()
        loss.backward()
        if options.clip_grad_norm:
            nn.utils.clip_grad_norm_(model.parameters(), options.clip_grad_norm)
        optimizer.step()
        loss_sum += loss.detach()
        if step % 10 == 0:  # reading the loss synchronizes with the device
            batches.set_postfix(loss=loss_sum.item() / (step + 1), refresh=False)
        interval = options.checkpoint_interval
        if interval and (step + 1) % interval == 0 and step + 1 < len(loader):
            states = gather_items(
                [{"step_count": step + 1, "loss_sum": loss_sum.item(), "generator": generator.get_state()}]
            )
            _check_loss(sum(state["loss_sum"] for state in states), epoch)
            save_checkpoint(states)
    losses = gather_items([loss_sum.item() / len(loader)])
    return _check_loss(sum(losses) / len(losses), epoch)


def _check_loss(loss: float, epoch: int) -> float:
    if not math.isfinite(loss):
        raise SystemExit(f"the loss of epoch {epoch} is {loss}; the last checkpoint is kept")
    return loss


def _restore_loader(loader: T.Loader, state: dict[str, Any], options: argparse.Namespace) -> RankState | None:
    """Continue from the checkpoint `state`. If it is from inside an epoch, return this process's part of it."""
    loader.seed = loader.sampler.seed = options.seed = state["seed"]  # type: ignore[attr-defined]
    if "loader" not in state:  # release 0.2.0 saved only at the end of an epoch
        loader.set_epoch(state["epoch"] + 1)
        return None
    loader.load_state_dict(state["loader"])
    (rank, world_size), rank_states = get_rank_and_world_size(), state["ranks"]
    if len(rank_states) not in (0, world_size):
        raise SystemExit(f"the checkpoint is from inside an epoch on {len(rank_states)} processes, not {world_size}")
    return rank_states[rank] if rank_states else None


def _run_evaluation(model: nn.Module, evaluate: Callable[[nn.Module], Metrics]) -> Metrics:
    if distributed.is_initialized():
        for buffer in model.buffers():
            distributed.broadcast(buffer, 0)  # so that the metrics are those of the checkpoint
    with torch.no_grad():
        return evaluate(model.eval())


def _report_metrics(title: str, metrics: Metrics) -> Metrics:
    if is_main_process():
        print(f"{title}: " + "  ".join(f"{name} {value:.3f}" for name, value in metrics.items()), flush=True)
    return metrics


def train_model(
    model: nn.Module,
    loader: T.Loader,
    compute_loss: LossFunction,
    evaluate: Callable[[nn.Module], Metrics],
    options: argparse.Namespace,
) -> list[Metrics]:
    """Train, save and evaluate, and return the metrics of each epoch."""
    optimizer, rank_state = _make_optimizer(model, options), None
    if options.resume:
        state = checkpoints.load(options.resume)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        rank_state = None if options.test_only else _restore_loader(loader, state, options)
    if options.test_only:
        return [_report_metrics("test", _run_evaluation(model, evaluate))]

    def save_checkpoint(rank_states: list[RankState]) -> None:
        if is_main_process():
            state: dict[str, Any] = {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "loader": loader.state_dict(),
            }
            state |= {"epoch": state["loader"]["epoch"] - 1, "seed": options.seed, "ranks": rank_states}
            checkpoints.save(state, options.output_dir / "checkpoint.pth")

    training_model = nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model
    history = []
    for epoch in range(loader.epoch, options.epochs):
        loss = _train_epoch(training_model, loader, compute_loss, optimizer, options, rank_state, save_checkpoint)
        rank_state = None
        save_checkpoint([])
        history.append(_report_metrics(f"epoch {epoch}", {"loss": loss, **_run_evaluation(model, evaluate)}))
    return history
