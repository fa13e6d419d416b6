"""Draw docs/speed.svg from the tables of docs/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
# Keyed by the first cell of a table row.
_LABELS = {
    "resnet": "ResNet recipe",
    "eval": "Evaluation",
    "randaugment": "RandAugment",
    "deit": "DeiT",
    "ssl": "Self-supervised",
    "flow": "Optical flow",
    "detection": "Detection",
    "jpeg": "ResNet from JPEG",
}
_LEFT, _TOP, _ROW_HEIGHT, _MAX_BAR_LENGTH = 130, 34, 24, 380


def render_chart(page: str) -> str:
    """Return an SVG with a bar for the first speed-up of each labeled row, annotated with the fastest peer."""
    rows = []
    for name, label in _LABELS.items():
        match = re.search(rf"^\| {name} \| (\D+?) \d.*?\| ([\d.]+)x", page, re.MULTILINE)
        assert match, f"no row for {name}"
        rows.append((label, match[1], float(match[2])))
    pixels_per_unit = _MAX_BAR_LENGTH / max(ratio for *_, ratio in rows)
    width, height = _LEFT + _MAX_BAR_LENGTH + 170, _TOP + _ROW_HEIGHT * len(rows) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" style="font: 13px sans-serif">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        '<text x="8" y="20" font-weight="bold">Speed-up over the fastest other library, on one core</text>',
    ]
    for index, (label, peer, ratio) in enumerate(rows):
        y, length = _TOP + _ROW_HEIGHT * index, round(ratio * pixels_per_unit)
        parts += (
            f'<text x="{_LEFT - 8}" y="{y + 13}" text-anchor="end">{label}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{length}" height="17" fill="#3465c0"/>',
            f'<rect x="{_LEFT}" y="{y}" width="{round(pixels_per_unit)}" height="17" fill="#b8bfca"/>',
            f'<text x="{_LEFT + length + 6}" y="{y + 13}">{ratio:.1f}x <tspan fill="#667">{peer}</tspan></text>',
        )
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(render_chart((DOCS / "performance.md").read_text()))
