"""Time the workloads against the peers, and print a Markdown table of microseconds per sample."""

import argparse
import functools
from pathlib import Path
from typing import Any

import PIL.Image
import torch

import torchaug_ext as T
from benchmarks import workloads
from benchmarks.images import FORMS, load_images
from benchmarks.timing import format_comparison, make_candidate, measure_per_sample, use_one_thread
from torchaug_ext._native import cpu_library


def _run_batches(transform: T.Batched, batches: list[Any], thread_count: int) -> None:
    torch.set_num_threads(thread_count)
    make_candidate(transform, zip(batches))()
    torch.set_num_threads(1)


def measure_workload(
    workload: workloads.Workload, source_images: list[PIL.Image.Image], options: argparse.Namespace
) -> dict[str, float]:
    """Return the microseconds per sample of each peer, and of each interface of this package."""
    if workload.side:
        small = [source_image.resize((workload.side, workload.side)) for source_image in source_images]
        source_images = [small[index % len(small)] for index in range(2 * workload.batch_size)]
    convert_images = functools.cache(lambda form: [FORMS[form](source_image) for source_image in source_images])
    images, size = convert_images(options.form), workload.batch_size
    batches: list[Any] = [images[start : start + size] for start in range(0, len(images), size)]
    if workload.side and options.stack:
        batches = [torch.stack(batch) for batch in batches]

    pipeline = workloads.build_pipeline(workload)
    candidates = {
        name: make_candidate(peer, zip(convert_images(form)))
        for name, (peer, form) in workloads.build_peer_pipelines(workload).items()
    }
    candidates["single"] = make_candidate(pipeline, zip(images))
    candidates["batched"] = functools.partial(_run_batches, T.Batched(pipeline), batches, 1)
    candidates["threads"] = functools.partial(_run_batches, T.Batched(pipeline), batches, 2)
    return measure_per_sample(candidates, len(images), options.rounds)


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(workloads.WORKLOADS)}; all by default")
    parser.add_argument("--data", type=Path, help="a directory of photographs; synthetic images by default")
    parser.add_argument("--form", choices=FORMS, default="interleaved", help="this package's input format")
    parser.add_argument("--stack", action="store_true", help="pass images of one size as a tensor, not a list")
    parser.add_argument("--images", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.names) - set(workloads.WORKLOADS):
        parser.error(f"unknown workloads: {sorted(unknown)}")

    use_one_thread()
    source_images = load_images(options.data, options.images)
    print(f"torch {torch.__version__}, {cpu_library.get_isa()}, {options.form} input; microseconds per sample\n")
    print("| Workload | Peers | `Batched` | Speed-up (target) | One sample | Speed-up (target) | Two threads |")
    print("|---|---|---|---|---|---|---|")
    for name in options.names or workloads.WORKLOADS:
        workload = workloads.WORKLOADS[name]
        times = measure_workload(workload, source_images, options)
        single, batched, threads = (times.pop(key) for key in ("single", "batched", "threads"))
        fastest = min(times.values())
        cells = [
            name,
            ", ".join(f"{peer} {times[peer]:.0f}" for peer in sorted(times, key=times.__getitem__)),
            format_comparison(fastest, batched, workload.batched_target),
            format_comparison(
                times[workload.single_peer] if workload.single_peer else fastest, single, workload.single_target
            ),
            f"{batched / threads:.2f}x",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
