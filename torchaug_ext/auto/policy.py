"""AutoAugment policies, compiled into one small table for each stage."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torchaug_ext.auto import conventions
from torchaug_ext.auto.operation import Augmentation
from torchaug_ext.distributions import Limits, is_sequence
from torchaug_ext.transforms import arguments

BIN_COUNT = Limits(2, 2**16, is_integer=True)


class Entry(NamedTuple):
    """One operation of a sub-policy."""

    operation: Augmentation
    p: float
    magnitude: int | None


class Stage(NamedTuple):
    """The operations at one position of the sub-policies. The last three fields are indexed by sub-policy."""

    operations: tuple[Augmentation, ...]  # only those that occur here
    indices: tuple[int, ...]
    probabilities: tuple[float, ...]
    magnitudes: tuple[int, ...]


def _compile_stage(sub_policies: Sequence[Sequence[Entry]], position: int) -> Stage:
    entries = [row[position] if position < len(row) and row[position].p else None for row in sub_policies]
    operations = tuple(dict.fromkeys(entry.operation for entry in entries if entry))
    return Stage(
        operations,
        tuple(operations.index(entry.operation) if entry else 0 for entry in entries),
        tuple(entry.p if entry else 0.0 for entry in entries),
        tuple(entry.magnitude or 0 if entry else 0 for entry in entries),
    )


class Policy:
    """A table of sub-policies for `AutoAugment`. Each sample chooses one, and applies its operations in order.

    Args:
        name: The name in error messages.
        num_magnitude_bins: The number of bins that span each operation's range, in [2, 65536].
        sub_policies: Lists, of any length, of (operation, probability, magnitude). An operation is an `Augmentation` or
            the name of a built-in one. The magnitude is a bin index, or None for an operation without a range.
        convention: The library whose ranges the built-in operations have: "torchvision", "dali" or "timm".
        **ranges: `monotonic`, `max_translate_abs` or `max_translate_rel`, as for `auto.operations`.

    Example:
        >>> policy = T.Policy("invert", 11, [[("Invert", 1.0, None), ("Posterize", 1.0, 10)]])
        >>> T.AutoAugment(policy)(torch.tensor([[[0, 100]]], dtype=torch.uint8)).tolist()
        [[[240, 144]]]
    """

    def __init__(
        self,
        name: str,
        num_magnitude_bins: int,
        sub_policies: Iterable[Iterable[Sequence[Any]]],
        *,
        convention: str = "torchvision",
        **ranges: Any,
    ) -> None:
        self.name = name
        self.convention = convention
        location = "num_magnitude_bins"
        try:
            self.num_magnitude_bins = BIN_COUNT.check(num_magnitude_bins)
            location = "the convention:"
            known = conventions.operations(convention, "auto", **ranges)
            rows: list[list[Entry]] = []
            for row in sub_policies:
                rows.append([])
                for entry in row:
                    location = f"sub-policy {len(rows) - 1}, entry {entry!r}:"
                    rows[-1].append(self._check_entry(entry, known))
        except (TypeError, ValueError) as error:
            raise type(error)(f"Policy {name!r}: {location} {error}") from None
        if not any(rows):
            raise ValueError(f"Policy {name!r}: needs a sub-policy with at least one operation")
        self.sub_policies = tuple(map(tuple, rows))
        self.stages = tuple(_compile_stage(rows, position) for position in range(max(map(len, rows))))

    def _check_entry(self, entry: Sequence[Any], known: Mapping[str, Augmentation]) -> Entry:
        if not is_sequence(entry) or len(entry) not in (2, 3):
            raise ValueError("must be (operation, probability, magnitude)")
        operation = conventions.resolve(entry[0], known)
        operation.check_bins(self.num_magnitude_bins)
        p = _check_field("the probability", arguments.FRACTION, entry[1])
        if operation.mag_range is None:
            return Entry(operation, p, None)
        bins = Limits(0, self.num_magnitude_bins - 1, is_integer=True)
        return Entry(operation, p, _check_field("the magnitude", bins, entry[2] if len(entry) == 3 else None))

    def __repr__(self) -> str:
        return f"Policy({self.name!r}, {len(self.sub_policies)} sub-policies, convention={self.convention!r})"


def _check_field(name: str, limits: Limits, value: object) -> Any:
    try:
        return limits.check(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} {error}") from None
