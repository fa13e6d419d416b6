"""Print each GPU target with its measurement. Without a GPU, measure only the host's time."""

import argparse
from pathlib import Path

import torch

from benchmarks import gpu_cases
from benchmarks.gpu_device import report_device_times
from benchmarks.gpu_host import report_host_times
from benchmarks.gpu_loader import report_loader_rates
from benchmarks.gpu_peers import report_speedups

_TABLES = ("host", "device", "peers", "loader")


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory of photographs; generated images by default")
    parser.add_argument("--tables", nargs="+", choices=_TABLES, default=_TABLES)
    parser.add_argument("--cases", nargs="+", default=[""], help="prefixes of the device table's rows to measure")
    options = parser.parse_args()

    images = gpu_cases.load_batch(options.data)
    reports = {"host": report_host_times(images)}
    if torch.cuda.is_available():
        batch = gpu_cases.stack_images(images).cuda()
        reports["device"] = report_device_times(batch, tuple(options.cases))
        reports["peers"] = report_speedups(batch)
        reports["loader"] = report_loader_rates(images)
    device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    print(f"{device_name}, torch {torch.__version__}, batches of {len(images)} images")
    for name, report in reports.items():
        if name in options.tables:
            print()
            for line in report:
                print(line, flush=True)


if __name__ == "__main__":
    main()
