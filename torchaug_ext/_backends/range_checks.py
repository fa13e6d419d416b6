"""Reports float inputs on a GPU whose values lie far outside [0, 1]."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from torchaug_ext._ir.plan import Plan, RangeCheck
from torchaug_ext._memory import deferred_checks


def allocate_report(plan: Plan) -> Plan:
    """Return `plan` with the report in which its back end stores the values that are out of range."""
    return plan._replace(range_report=deferred_checks.allocate_report(len(plan.range_checks), torch.float32))


def defer_validation(plan: Plan, device: torch.device) -> None:
    """Have a later call raise ValueError if the queued `plan` reports a value."""
    assert plan.range_report is not None
    deferred_checks.defer_check(device, plan.range_report, functools.partial(validate_report, plan.range_checks))


def validate_report(checks: Sequence[RangeCheck], report: Tensor) -> None:
    """Raise ValueError for the first of `checks` whose entry in `report` is not 0."""
    values = report.numpy()
    for slot in values.nonzero()[0]:
        transform_name, sample = checks[slot]
        location = "" if sample is None else f" (sample {sample})"
        raise ValueError(
            f"{transform_name}: floats must be in the range [0, 1], got a value of {values[slot]:.4g} in an "
            f"earlier call on a GPU; scale them, or pass uint8{location}"
        )
