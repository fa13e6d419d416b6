"""Generates synthetic scenes with exact instance masks and optical flow."""

import colorsys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageDraw

type Shapes = list[tuple[tuple[int, ...], np.ndarray]]  # colored polygons, back to front

CLASSES = ("sky", "balloon", "kite", "bird")
_SUPERSAMPLING = 3
_WHITE = (255, 250, 240)


class Layer(NamedTuple):
    """Shapes around a center. In the second frame they are translated by `motion` and scaled by `scale_factor`."""

    shapes: Shapes
    center: np.ndarray
    radius: float
    motion: np.ndarray
    scale_factor: float
    label: int = 0


class Scene(NamedTuple):
    """Two frames and the flow between them, and the first one's instances."""

    image: PIL.Image.Image
    second: PIL.Image.Image
    flow: np.ndarray
    masks: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray


def _convert_hsv(hue: float, saturation: float, value: float) -> tuple[int, ...]:
    return tuple(round(255 * component) for component in colorsys.hsv_to_rgb(hue % 1, saturation, value))


def _make_points(*coordinates: float) -> np.ndarray:
    return np.reshape(coordinates, (-1, 2))


def _make_disc(x: float, y: float, radius: float) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 48)
    return np.stack([x + radius * np.cos(angles), y + radius * np.sin(angles)], 1)


def _make_balloon(hue: float) -> Shapes:
    angles = np.linspace(0, 0.75 * np.pi, 24)
    edge = np.concatenate([np.stack([0.72 * np.sin(angles), -0.28 - 0.72 * np.cos(angles)], 1), [[0.16, 0.62]]])
    outline = np.concatenate([edge, edge[::-1] * (-1, 1)])
    stripes = [_convert_hsv(hue, 0.8, 0.92), _WHITE, _convert_hsv(hue + 0.07, 0.8, 1), _WHITE]
    shapes = [(color, outline * (width, 1)) for color, width in zip(stripes, (1, 0.76, 0.5, 0.17), strict=True)]
    ropes = [((80, 50, 40), _make_points(0.15, 0.6, 0.12, 0.6, 0.09, 0.8, 0.12, 0.8) * (side, 1)) for side in (-1, 1)]
    return [*ropes, *shapes, ((130, 80, 45), _make_points(-0.14, 0.78, 0.14, 0.78, 0.11, 1, -0.11, 1))]


def _make_kite(hue: float) -> Shapes:
    center, tips = (0.2, -0.5), _make_points(0.4, -1, 0.75, -0.3, -0.15, 0.4, -0.35, -0.7)
    colors = [_convert_hsv(hue, 0.85, 0.95), _WHITE, _convert_hsv(hue + 0.45, 0.8, 0.85), _convert_hsv(0.13, 0.8, 1)]
    steps = np.linspace(0, 1, 24)
    tail = np.stack([-0.15 - 0.6 * steps + 0.1 * np.sin(9 * steps), 0.36 + 0.6 * steps], 1)
    sails = [(color, np.array([center, tips[index - 1], tips[index]])) for index, color in enumerate(colors)]
    return [(colors[0], np.concatenate([tail - 0.04, tail[::-1] + 0.04])), *sails]


def _make_bird(hue: float) -> Shapes:
    return [
        (_convert_hsv(hue, 0.7, 0.5), _make_points(0, 0.1, 0.2, -0.7, 0.42, 0.05)),
        (_convert_hsv(0.1, 0.9, 1), _make_points(0.7, -0.1, 1, 0.02, 0.7, 0.1)),
        (_WHITE, _make_points(-1, 0.2, -0.5, 0.2, 0.45, -0.08, 0.68, 0.16, 0.2, 0.48, -0.45, 0.4, -0.85, 0.55)),
        (_WHITE, _make_disc(0.58, 0, 0.19)),
        ((30, 30, 40), _make_disc(0.64, -0.04, 0.04)),
        (_convert_hsv(hue, 0.7, 0.8), _make_points(0.3, 0.15, -0.05, -0.5, -0.7, -0.75, -0.3, 0.25)),
    ]


def _generate_landscape(generator: np.random.Generator) -> Iterator[Shapes]:
    """Yield the sky and the ridges, back to front. The image's longer side spans [-1, 1]."""
    hue = generator.uniform(0.53, 0.62)
    top, horizon = np.array(_convert_hsv(hue, 0.7, 0.85)), np.array(_convert_hsv(generator.uniform(0.03, 0.1), 0.35, 1))
    sky: Shapes = []
    for y in np.linspace(-1.5, 0.5, 160).tolist():
        color = top + (horizon - top) * np.clip((y + 0.8) / 1.1, 0, 1)
        sky.append((tuple(color.astype(int).tolist()), _make_points(-2, y, 2, y, 2, min(y + 0.1, 2), -2, y + 0.1)))
    sky.append(((255, 238, 180), _make_disc(generator.uniform(-0.7, 0.7), 0.05, 0.17)))
    for cloud_x, cloud_y in generator.uniform((-1, -0.7), (1, -0.1), (4, 2)):
        cloud_discs = ((-0.1, 0.05), (-0.02, 0.085), (0.08, 0.06), (0.15, 0.035))
        sky += [
            ((240, 243, 252), np.minimum(_make_disc(cloud_x + dx, cloud_y - r / 2, r), (9, cloud_y)))
            for dx, r in cloud_discs
        ]
    yield sky
    x = np.linspace(-2, 2, 161)
    for depth in range(4):
        waves = np.sin(x[:, None] * (2.3, 5.1, 11) + generator.uniform(0, 7, 3))
        y = 0.14 + 0.15 * depth + (np.abs(waves) - 0.5 if depth < 2 else waves / 2) @ (0.16, 0.07, 0.02)
        color = _convert_hsv(hue + 0.1 - 0.08 * depth, 0.3 + 0.13 * depth, 0.76 - 0.11 * depth)
        ridge = [(color, np.concatenate([np.stack([x, y], 1), _make_points(2, 2, -2, 2)]))]
        for index in generator.integers(len(x), size=30 * (depth > 1)):
            tree = _make_points(0, -1, 0.3, 0.2, -0.3, 0.2) * generator.uniform(0.02, 0.045) * depth
            tree_position = x[index], y[index] + generator.uniform(0, 0.2)
            ridge.append((_convert_hsv(0.45, 0.7, 0.5 - 0.08 * depth), tree + tree_position))
        yield ridge


def _render_frame(layers: Sequence[Layer], size: tuple[int, int], time: int) -> tuple[PIL.Image.Image, np.ndarray]:
    """Return the frame at `time`, and the index of the visible layer in each pixel."""
    supersampled_size = size[0] * _SUPERSAMPLING, size[1] * _SUPERSAMPLING
    image, indices = PIL.Image.new("RGB", supersampled_size), PIL.Image.new("L", supersampled_size)
    image_draw, index_draw = PIL.ImageDraw.Draw(image), PIL.ImageDraw.Draw(indices)
    for index, layer in enumerate(layers):
        for color, points in layer.shapes:
            positions = layer.center + time * layer.motion + points * layer.radius * layer.scale_factor**time
            polygon = (positions * _SUPERSAMPLING).ravel().tolist()
            image_draw.polygon(polygon, color)
            index_draw.polygon(polygon, index)
    return image.reduce(_SUPERSAMPLING), np.array(indices.resize(size, PIL.Image.Resampling.NEAREST))


def make_scene(seed: int, size: tuple[int, int], labels: Sequence[int]) -> Scene:
    """Return a scene of `size` (width, height) with one object for each label. The second frame is zoomed in."""
    generator, extent = np.random.default_rng(seed), np.array(size)
    pan = generator.normal(0, 0.01, 2) * min(size)
    layers = [
        Layer(shapes, extent / 2, max(size) / 2, pan * (0.5 + depth / 5), 1.06 + depth / 50)
        for depth, shapes in enumerate(_generate_landscape(generator))
    ]
    for label, column in zip(labels, generator.permutation(len(labels)), strict=True):
        shapes = (_make_balloon, _make_kite, _make_bird)[label - 1](generator.uniform(-0.15, 0.1))
        center = extent * ((column + generator.uniform(0.4, 0.6)) / len(labels), generator.uniform(0.33, 0.55))
        radius = min(size) * generator.uniform(0.3, 0.42) / len(labels) ** 0.4
        motion = 0.12 * (center - extent / 2) + generator.normal(0, 0.035, 2) * min(size)
        layers.append(Layer(shapes, center, radius, motion, 1.12, label))

    (image, indices), (second, _) = (_render_frame(layers, size, time) for time in (0, 1))
    positions = np.stack(np.meshgrid(np.arange(size[0]), np.arange(size[1])), -1) + 0.5
    flow = np.zeros((*indices.shape, 2), np.float32)
    for index, layer in enumerate(layers):
        flow[indices == index] = layer.motion + (layer.scale_factor - 1) * (positions[indices == index] - layer.center)
    masks = indices == np.arange(len(layers) - len(labels), len(layers))[:, None, None]
    boxes = np.array([PIL.Image.fromarray(mask).getbbox() for mask in masks], np.float32)
    return Scene(image, second, flow.transpose(2, 0, 1), masks, boxes, np.array(labels))
