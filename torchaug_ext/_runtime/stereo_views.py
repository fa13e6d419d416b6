"""Binds disparities to the two views of a stereo sample, and swaps the views after a horizontal flip."""

from collections.abc import Sequence

from torchaug_ext._ir.geometry import TargetError
from torchaug_ext._targets.base import Target
from torchaug_ext._targets.disparities import Disparities
from torchaug_ext._targets.flows import SecondFrame
from torchaug_ext._trace.images import ImageState
from torchaug_ext._trace.tracer import Tracer


def attach_disparities(tracer: Tracer, disparities: Sequence[Disparities]) -> None:
    """Make a second disparity, which was attached to the first image as any flow is, follow the right view."""
    images, tracer.is_stereo = tracer.images, True
    if len(images) > 2 or len(disparities) > len(images):
        counts = f"{len(images)} images and {len(disparities)} disparities"
        tracer.fail(f"a stereo sample has two views, with at most one Disparity each; got {counts}")
    if len(disparities) == 2:
        disparity, (left, right) = disparities[1], images
        (second_frame,) = (
            each for each in right.observers if isinstance(each, SecondFrame) and each.flows is disparity
        )
        left.observers = (*(each for each in left.observers if each is not disparity), second_frame)
        right.observers = (*(each for each in right.observers if each is not second_frame), disparity)


def swap_views(images: list[ImageState], targets: Sequence[Target]) -> None:
    """Exchange two mirrored views and their disparities. Raises TargetError if the sample does not allow that."""
    disparities = [target for target in targets if isinstance(target, Disparities)]
    if len(disparities) != 2:
        raise TargetError(
            "a horizontal flip makes the right view the left one, so it needs both views with a Disparity each; pass "
            "the right view's too, or remove the flip"
        )
    if len(targets) > 2:
        raise TargetError("a horizontal flip swaps a stereo pair's views, but the other targets describe the left one")
    disparities[0].swap_with(disparities[1])
    images[0].node, images[1].node = images[1].node, images[0].node
    images.reverse()
