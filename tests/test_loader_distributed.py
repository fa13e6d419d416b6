"""Loader on two ranks: by itself, and under Lightning's Trainer, Fabric and accelerate. One launch runs them all."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

from loader_helpers import NOISE_PIPELINE, RepeatingSampler, collect_outputs, make_blank_samples

import torchaug_ext as T

ROOT = Path(__file__).parents[1]


def run_scenarios(directory):
    """Return the results of rank 0, of rank 1, and of a Trainer on one device."""
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    command = [sys.executable, *torchrun.split(), ROOT / "tests" / "distributed_scenarios.py", directory]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, cwd=directory, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return [pickle.loads((directory / f"{name}.pickle").read_bytes()) for name in ("0", "1", "one device")]


def join_ranks(ranks, scenario):
    """Return each epoch's samples of both ranks, sorted by label."""
    return [sorted(first + second) for first, second in zip(*(rank[scenario] for rank in ranks), strict=True)]


def run_one_rank(length, **options):
    loader = T.Loader(make_blank_samples(length), NOISE_PIPELINE, seed=3, **options)
    return [sorted(collect_outputs(loader)) for _ in range(2)]


def check_frameworks_shard_the_samples_and_keep_their_parameters(ranks):
    expected = run_one_rank(12)
    scenarios = ["trainer", "trainer with workers", "trainer with a hook", "fabric", "fabric with threads"]
    for scenario in [*scenarios, "accelerate", "accelerate with workers", "accelerate with a batch sampler"]:
        assert join_ranks(ranks, scenario) == expected, scenario
        first, second = ([label for label, _ in epoch] for epoch in ranks[0][scenario])
        assert len(first) == 6 and (first == second) == ("batch sampler" in scenario), scenario
    assert join_ranks(ranks, "prediction") == expected[:1]


def check_other_scenarios_have_new_parameters_for_every_sample(ranks):
    for scenario in ("datapipe", "accelerate with a stream", "accelerate with its own sampler"):
        epochs = join_ranks(ranks, scenario)
        assert [[label for label, _ in epoch] for epoch in epochs] == [list(range(12))] * 2, scenario
        assert len({values for epoch in epochs for _, values in epoch}) == 24, scenario
    for scenario, count in (("trainer with repeats", 24), ("accelerate with repeats", 24), ("unsharded", 12)):
        assert len({values for epoch in join_ranks(ranks, scenario) for _, values in epoch}) == count, scenario


def check_samplers_give_the_parameters_of_one_rank(ranks):
    assert join_ranks(ranks, "repeating") == run_one_rank(7, sampler=RepeatingSampler(make_blank_samples(7), 1, 0))
    for actual, expected in zip(join_ranks(ranks, "padded"), run_one_rank(7), strict=True):
        assert set(expected) < set(actual) and len(set(actual)) == 8


def check_trainer_resumes_from_its_checkpoints(ranks):
    for rank in ranks:
        first, second = rank["trainer"]
        batch_size = len(first) // 3
        assert rank["trainer from step 2"] == [first[2 * batch_size :], second]
        assert rank["trainer from step 3"] == rank["trainer from an epoch"] == [second]
        assert rank["trainer from step 4"] == [second[batch_size:]]
        assert rank["limited trainer"] == [first[: 2 * batch_size], second[: 2 * batch_size]]
        assert rank["limited trainer from an epoch"] == [second[: 2 * batch_size]]


def check_bad_batch_is_replaced(ranks):
    for scenario in ("bad files", "bad files in a stream"):
        assert [rank[scenario] for rank in ranks] == [[[2, 3], [2, 3], [4, 5]], [[0, 1], [2, 3], [4, 5]]]


def check_streaming_examples_yield_each_sample_once(ranks):
    for scenario in ("shards", "stream"):
        assert join_ranks(ranks, scenario) == [list(range(16))] * 2, scenario
    assert ranks[0]["stream"][0] != ranks[0]["stream"][1]


def test_two_ranks(tmp_path):
    *ranks, one_device = run_scenarios(tmp_path)
    check_streaming_examples_yield_each_sample_once(ranks)
    check_frameworks_shard_the_samples_and_keep_their_parameters(ranks)
    check_other_scenarios_have_new_parameters_for_every_sample(ranks)
    check_samplers_give_the_parameters_of_one_rank(ranks)
    check_trainer_resumes_from_its_checkpoints([*ranks, one_device])
    assert list(map(sorted, one_device["trainer"])) == run_one_rank(12)
    check_bad_batch_is_replaced(ranks)
