"""Runs one training process for each scenario until a signal ends it, and prints its PID and its exit code."""

import os
import signal
import sys
import time
from typing import NamedTuple

import torch

import torchaug_ext as T


class Scenario(NamedTuple):
    options: dict
    signal_number: int
    step_seconds: int = 0


SCENARIOS = [
    Scenario({"num_threads": 2}, signal.SIGINT),
    Scenario({"num_threads": 2}, signal.SIGINT, step_seconds=10**4),
    Scenario({"num_workers": 2, "multiprocessing_context": "fork"}, signal.SIGINT),
    Scenario({"num_workers": 2, "multiprocessing_context": "fork"}, signal.SIGKILL),
    Scenario({"num_workers": 1, "multiprocessing_context": "forkserver"}, signal.SIGKILL),
]


class SlowDataset(torch.utils.data.Dataset):
    def __getitem__(self, index):
        time.sleep(0.05 * index)
        return T.EncodedImage(sys.argv[1])


def train(scenario):
    batch_sampler = [[0], *[[1] * 10**4] * 8]  # every batch but the first takes minutes
    for _ in T.Loader(SlowDataset(), T.CenterCrop(8), batch_sampler=batch_sampler, cache="1MB", **scenario.options):
        print(os.getpid(), flush=True)
        time.sleep(scenario.step_seconds)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    for scenario in SCENARIOS:
        if not os.fork():
            os.setpgrp()
            train(scenario)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
