"""Replaces the files among a plan's inputs by pixels."""

from collections.abc import Iterable

from torch import Tensor

from torchaug_ext._ir.plan import Allocator, Plan
from torchaug_ext._native import cpu_library
from torchaug_ext._sample import files


def _replace_inputs(plan: Plan, indices: Iterable[int], decoded: list[Tensor]) -> Plan:
    inputs = plan.inputs.copy()
    for index, pixels in zip(indices, decoded, strict=True):
        inputs[index] = pixels
    return plan._replace(inputs=inputs, files={})


def decode_read_regions(plan: Plan, allocate: Allocator) -> Plan:
    """Return `plan` with each file replaced by the pixels that it reads, which one native call decodes."""
    if not plan.files:
        return plan
    regions = {}
    if any(file.tensor.ndim == 1 for file, _ in plan.files.values()):
        regions = {
            index: region for index, *region in cpu_library.find_file_regions(plan) if plan.inputs[index].ndim == 1
        }
    decoded = files.decode_regions([plan.files[index] for index in regions], list(regions.values()), allocate)
    return _replace_inputs(plan, regions, decoded)


def decode_complete_files(plan: Plan) -> Plan:
    """Return `plan` with each file replaced by all its pixels, which Pillow decodes."""
    if not plan.files:
        return plan
    return _replace_inputs(plan, plan.files, files.decode_with_pillow(list(plan.files.values())))
