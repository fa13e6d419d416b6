"""The exception for an image file that cannot be decoded."""

import re
from typing import Self

# A reason contains neither ": " nor a line break, so any name parses unambiguously.
_MESSAGE_PATTERN = re.compile(
    r"(?:.*ImageFileError: )?cannot read (?P<name>.*): (?P<reason>[^\n]*?)(?: \(sample (?P<sample>\d+)\))?\n*",
    re.DOTALL,
)


class ImageFileError(OSError, ValueError):
    """An image file is missing, empty, truncated, corrupt, too large or unsupported.

    Attributes:
        name: The file's path, or its byte count in angle brackets.
        reason: The cause of the failure.
        sample: The index of the sample in its batch or dataset, or None outside a batch.

    Example:
        >>> try:
        ...     T.EncodedImage(b"").decode()
        ... except T.ImageFileError as error:
        ...     print(error.name, error.reason)
        <0 bytes> the file is empty
    """

    name = "<bytes>"
    reason = ""
    sample: int | None = None

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        # DataLoader re-raises a worker's exception from its type and its formatted traceback alone.
        if match := _MESSAGE_PATTERN.fullmatch(str(self)):
            self.name, self.reason = match["name"], match["reason"]
            self.sample = int(match["sample"]) if match["sample"] else None

    @classmethod
    def about(cls, name: str, reason: str, sample: int | None = None) -> Self:
        """Return the error for the file `name`."""
        reason = " ".join(reason.split()).replace(": ", ", ")
        error = cls(f"cannot read {name}: {reason}" + ("" if sample is None else f" (sample {sample})"))
        error.name, error.reason, error.sample = name, reason, sample
        return error

    def with_sample(self, sample: int | None) -> Self:
        """Return the same error for the sample index `sample`."""
        return self.about(self.name, self.reason, sample)
