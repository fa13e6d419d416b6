"""`Plan.invert` maps a transformed target back to the input's coordinates."""

import pytest
import torch
from common import assert_same, encode_image, make_noise, to_pil
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import interpolate
from torchvision import tv_tensors

import torchaug_ext as T

SIZE = (40, 60)
IMAGE = make_noise(3, *SIZE)
MASK = tv_tensors.Mask((torch.arange(40)[:, None] // 10 * 3 + torch.arange(60) // 20 + 1).byte())
BOXES = tv_tensors.BoundingBoxes([[24.0, 16, 10, 6]], format="XYWH", canvas_size=SIZE, clamping_mode=None)
POINTS = tv_tensors.KeyPoints([[[25.0, 17], [33, 21], [1, 2]]], canvas_size=SIZE)

axis_aligned_steps = st.sampled_from(
    [
        T.RandomHorizontalFlip(keypoint_pairs=[(0, 1)]),
        T.RandomVerticalFlip(keypoint_pairs=[(0, 1)]),
        T.RandomCrop((36, 50), 4, True),
        T.RandomResizedCrop((70, 90), (0.7, 1)),
        T.Pad((1, 2, 3, 4), padding_mode="reflect"),
        T.RandAugment(1, 4, operations=["TranslateX"]),
        T.ColorJitter(0.4),
    ]
)
warps = st.sampled_from(
    [T.RandomRotation(90, expand=True), T.RandomPerspective(0.2), T.RandomAffine(9, scale=(1, 1.2))]
)


@given(st.lists(axis_aligned_steps | warps, min_size=1, max_size=3), st.integers(0, 99), st.booleans())
def test_inverted_targets_match_the_input(steps, seed, plans_with_targets):
    pipeline, targets = T.Compose(steps), {"mask": MASK, "keypoints": POINTS, "boxes": BOXES}
    plan = pipeline.plan(IMAGE, *[targets] * plans_with_targets, seed=seed)
    restored = plan.invert(pipeline(IMAGE, targets, seed=seed)[1])
    torch.testing.assert_close(restored["keypoints"], POINTS, rtol=0, atol=1e-3)
    assert restored["boxes"].canvas_size == restored["keypoints"].canvas_size == SIZE
    if "warp(" not in str(plan):
        torch.testing.assert_close(restored["boxes"], BOXES, rtol=0, atol=1e-3)
    is_visible = restored["mask"] != 0
    assert is_visible.sum() > 20
    assert (restored["mask"] == MASK)[is_visible].float().mean() > 0.9


@pytest.mark.parametrize("image", [IMAGE, to_pil(IMAGE).convert("P"), T.EncodedImage(encode_image(IMAGE))], ids=type)
def test_logits_are_cropped_and_interpolated(image):
    plan = T.presets.retinanet_eval(30).plan(image, {})
    logits = torch.randn(21, 30, 30) * 9
    expected = interpolate(logits[None, :, :20], SIZE, mode="bilinear")[0]
    torch.testing.assert_close(plan.invert(logits), expected, rtol=0, atol=1e-3)
    assert_same(
        plan.invert(logits.argmax(0)),
        interpolate(logits.argmax(0)[None, None, :20].float(), SIZE, mode="nearest-exact")[0, 0].long(),
    )
    assert_same(plan.invert(logits.numpy()), plan.invert(logits).numpy())


def test_views_and_batches_take_a_prediction_for_each_output():
    crops, plan = T.TenCrop(30)(MASK), T.TenCrop(30).plan(IMAGE)
    restored = torch.stack(plan.invert(crops, fill=255))
    assert ((restored == MASK) | (restored == 255)).all()
    assert (restored != 255).sum((1, 2)).tolist() == [900] * 10
    assert_same(plan.invert(crops[7], 7, fill=255), restored[7])

    batched = T.Batched(T.Compose([T.RandomHorizontalFlip(), T.Resize((80, 120))]))
    masks = [MASK, tv_tensors.Mask(MASK[:20, :30]), MASK]
    images = [make_noise(3, *mask.shape) for mask in masks]
    for plan in (batched.plan(images, seed=1), batched.plan(images, masks, seed=1)):
        assert_same(plan.invert(batched(images, masks, seed=1)[1]), masks)


def test_invalid_inversions_are_rejected():
    with pytest.raises(ValueError, match=r"size of the pipeline's output, \(20, 30\), got \(5, 4\)"):
        T.Resize(20).plan(IMAGE).invert(torch.ones(5, 4))
    with pytest.raises(ValueError, match="'call <lambda>', which may move pixels"):
        T.Compose([lambda image: image.flip(-1), T.Resize(20)]).plan(IMAGE).invert(MASK)
    with pytest.raises(ValueError, match="has 5 output images; pass a prediction for each, or index"):
        T.FiveCrop(8).plan(IMAGE).invert(torch.ones(8, 8))
    with pytest.raises(ValueError, match="index must be below the 1 output images, got 1"):
        T.Resize(20).plan(IMAGE).invert(MASK, 1)
