"""The base class of the detection transforms that combine the samples of a batch."""

from collections.abc import Sequence
from typing import Any, override

from torchaug_ext._runtime.eager import EagerSample, get_sample
from torchaug_ext._runtime.keys import derive_key
from torchaug_ext._trace.draw import Draw
from torchaug_ext.transforms.base import Transform


class BatchStep(Transform):
    """A transform that is called once with all images and targets."""

    @override
    def reads_images(self) -> bool:
        return False

    @override
    def mixes_samples(self) -> bool:
        return True

    @override
    def draw(self, draw: Draw) -> None:
        sample, key = get_sample(draw), derive_key(draw.seed())
        draw.call(lambda *inputs: self._transform_batch(sample, key, inputs), type(self).__name__)

    def _transform_batch(self, sample: EagerSample, key: int, inputs: Sequence[Any]) -> Any:
        """Return the images and targets that `inputs` become, with the random parameters of `key`."""
        raise NotImplementedError
