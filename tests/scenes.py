"""Synthetic flow samples with known ground truth, and loaders for real ones."""

import numpy as np
import PIL.Image
import pytest
import torch

import torchaug_ext as T


def make_pixel_centers(height, width):
    return torch.stack(torch.meshgrid(torch.arange(width) + 0.5, torch.arange(height) + 0.5, indexing="xy"))


def make_smooth_flow(height, width, seed=0):
    """Return an affine flow field, which bilinear interpolation reproduces exactly."""
    coefficients = torch.rand(2, 3, generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return (
        torch.einsum("ij,jhw->ihw", coefficients[:, :2] * 0.04, make_pixel_centers(height, width))
        + coefficients[:, 2, None, None] * 3
    )


def make_position_sample(height, width, seed=0):
    """Return frames whose colors are second-frame positions / 100, plus a channel that is 1 away from the border."""
    flow, ones = make_smooth_flow(height, width, seed), torch.ones(1, height, width)
    inner = torch.nn.functional.pad(ones[:, 2:-2, 2:-2], (2, 2, 2, 2))
    first, second = (
        torch.cat([positions / 100, inner])
        for positions in (make_pixel_centers(height, width) + flow, make_pixel_centers(height, width))
    )
    return first, second, flow, None


def warp_by_flow(second, flow):
    """Return `second` sampled at each vector's end point, and whether that point is inside the frame."""
    height, width = second.shape[-2:]
    end_points = (make_pixel_centers(*flow.shape[-2:]) + flow).permute(1, 2, 0)
    grid = end_points / torch.tensor([width, height]) * 2 - 1
    is_inside = ((end_points > 1) & (end_points < torch.tensor([width - 1, height - 1]))).all(-1)
    return torch.nn.functional.grid_sample(second[None].float(), grid[None], align_corners=False)[0], is_inside


def read_flo(path):
    width, height = np.fromfile(path, "<i4", 3)[1:]
    return np.fromfile(path, "<f4", offset=12).reshape(height, width, 2).transpose(2, 0, 1)


def load_real_pair(data, name):
    """Return (img1, img2, flow, valid) with the types of torchvision's datasets."""
    directory = data / "flow" / name
    files = {
        "sintel": ("clean_0002", "clean_0003"),
        "middlebury": ("frame10", "frame11"),
        "kitti": ("frame1", "frame2"),
    }
    frames = [T.RGB()(PIL.Image.open(directory / f"{stem}.png")).copy() for stem in files[name]]
    if name == "kitti":
        cv2 = pytest.importorskip("cv2")  # Pillow reads only 8 of its 16 bits
        raw = (
            torch.from_numpy(cv2.imread(directory / "flow_gt.png", cv2.IMREAD_UNCHANGED))
            .float()
            .permute(2, 0, 1)
            .flip(0)
        )
        return *frames, ((raw[:2] - 2**15) / 64).numpy(), raw[2].bool().numpy()
    if name == "middlebury":
        return *frames, read_flo(directory / "flow10.flo"), None
    with PIL.Image.open(directory / "occlusions_0002.png") as occlusions:
        return *frames, read_flo(directory / "flow_0002.flo"), np.array(occlusions.convert("L")) == 0
