"""Random images and pipelines, for hypothesis."""

import torch
from common import make_noise
from hypothesis import strategies as st

import torchaug_ext as T

sides = st.integers(1, 9) | st.integers(1, 80)
sizes = st.tuples(sides, sides)
seeds = st.integers(0, 2**32)
probabilities = st.sampled_from([0.5, 1.0])
pad_modes = st.sampled_from(["constant", "edge", "reflect", "symmetric"])
smooth_filters = st.sampled_from(["bilinear", "bicubic", "lanczos", "box", "hamming"])
filters = smooth_filters | st.sampled_from(["nearest", "nearest-exact", ("bilinear", "bicubic")])
warp_filters = st.sampled_from(["nearest", "bilinear", "bicubic"])

LAYOUTS = {
    "planar": lambda image: image,
    "interleaved": lambda image: image.movedim(-3, -1).contiguous().movedim(-1, -3),
    "padded pixels": lambda image: (
        torch.cat([image, image[..., :1, :, :]], -3).movedim(-3, -1).contiguous().movedim(-1, -3)[..., :-1, :, :]
    ),
    "transposed": lambda image: image.mT.contiguous().mT,
    "every third column": lambda image: image.repeat_interleave(3, -1)[..., ::3],
    "window": lambda image: image.repeat(*[1] * (image.ndim - 2), 2, 2)[..., image.shape[-2] :, : image.shape[-1]],
    "one row repeated": lambda image: image[..., :1, :].expand_as(image),
}


@st.composite
def images(draw, dtypes=(torch.uint8, torch.float32), channels=(1, 3), frames=((), (), (2,))):
    shape = (*draw(st.sampled_from(frames)), draw(st.sampled_from(channels)), *draw(sizes))
    image = make_noise(*shape, dtype=draw(st.sampled_from(dtypes)), seed=draw(seeds))
    return LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))](image)


index_maps = st.one_of(
    st.builds(T.RandomHorizontalFlip, probabilities),
    st.builds(T.RandomVerticalFlip, probabilities),
    st.builds(T.CenterCrop, sizes),
    st.builds(T.RandomD4, probabilities),
    st.builds(T.RandomCrop, sizes, st.none() | st.integers(0, 5), st.just(True), st.just(1), pad_modes),
    st.builds(T.Pad, st.tuples(*[st.integers(0, 20)] * 4), st.sampled_from([0, 1]), pad_modes),
)
resizes = st.one_of(
    st.builds(T.Resize, sizes, filters, antialias=st.booleans()),
    st.builds(T.Resize, st.integers(1, 40), filters, st.just(100)),
    st.builds(T.RandomResizedCrop, sizes, interpolation=filters),
)
blurs = st.builds(T.GaussianBlur, st.sampled_from([3, (1, 9), 35]), st.just((0.1, 6))) | st.one_of(
    st.builds(T.PillowBlur),
    st.builds(T.MedianBlur, st.just((1, 9)), probabilities),
    st.builds(T.MotionBlur, p=probabilities),
)
patches = st.builds(T.RandomErasing, probabilities, value=st.sampled_from([0, 1])) | st.builds(T.GaussianNoise)
tables = st.one_of(
    st.builds(T.RandomInvert, probabilities),
    st.builds(T.RandomEqualize, probabilities),
    st.builds(T.RandomPosterize, st.just(T.Uniform(0, 8)), probabilities),
    st.builds(T.RandomSolarize, st.just(T.Uniform(0, 1)), probabilities),
    st.builds(T.RandomChannelPermutation),
    st.builds(T.RandomGamma, st.just((0.7, 1.5)), probabilities),
    st.builds(T.RandomBrightnessContrast, p=probabilities),
)
colors = st.one_of(
    st.sampled_from([{"brightness": 0.9}, {"contrast": 3}, {"saturation": 3}, {"hue": 0.5}]).map(
        lambda one: T.ColorJitter(**one)
    ),
    st.builds(T.PCALighting, st.just(1)),
    st.builds(T.RandomHSV, st.just(0), value_shift=st.just(0.2)),
    st.builds(T.RandomGrayscale, probabilities),
    st.builds(T.Grayscale, st.sampled_from([1, 3])),
    st.builds(T.RGB),
    st.builds(T.RandomAutocontrast, probabilities),
    st.builds(T.RandomAdjustSharpness, st.just(T.Uniform(0, 3)), probabilities),
)


def warps(filters):
    return st.one_of(
        st.builds(T.RandomRotation, st.just(180), filters, st.booleans(), fill=st.sampled_from([None, 1])),
        st.builds(T.RandomAffine, st.just(40), st.just((0.3, 0.3)), st.just((0.5, 2)), st.just(20), filters),
        st.builds(T.RandomRotation, st.just(180), filters, padding_mode=st.sampled_from(["reflect", "symmetric"])),
        st.builds(T.RandomPerspective, st.just(0.5), probabilities, filters),
        st.builds(T.GridDistortion, p=probabilities, interpolation=filters),
        st.builds(T.OpticalDistortion, st.just(0.5), probabilities, interpolation=filters),
        st.builds(T.ElasticTransform, st.just(9), st.just(1), filters),
    )


any_channels = index_maps | resizes | blurs | patches | tables | warps(st.just("bilinear") | st.just("bicubic"))
single_steps = any_channels | colors
conversions = st.builds(T.ToDtype, st.sampled_from([torch.uint8, torch.float32]), st.just(True))
compound = st.one_of(
    warps(warp_filters),
    st.builds(T.ColorJitter, *[st.just(0.4)] * 4),
    st.builds(T.RandomPhotometricDistort),
    st.builds(T.RandomErasing, probabilities, scale=st.just((0.1, 0.3)), value=st.just(1)),
    st.builds(T.AutoAugment, st.sampled_from(["imagenet", "cifar10", "v0", "3a"])),
    st.builds(T.RandAugment, interpolation=warp_filters, fill=st.sampled_from([None, "edge"])),
    st.builds(T.TrivialAugmentWide, convention=st.sampled_from(["dali", "timm"])),
    st.builds(T.AugMix),
    st.builds(T.Sharpen, p=probabilities),
    st.builds(T.CLAHE, tile_grid_size=st.integers(1, 9), p=probabilities),
    st.builds(T.from_timm, st.sampled_from(["rand-m9-mstd0.5-inc1", "rand-tweights", "augmix-m5"])),
)
any_transform = st.recursive(
    single_steps | compound | conversions,
    lambda inner: st.builds(
        lambda container, parts: container(parts),
        st.sampled_from([T.Compose, T.RandomApply, T.RandomChoice, T.RandomOrder]),
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=4,
)
pipelines = st.lists(any_transform, min_size=1, max_size=5)
