"""The examples and the chart of the manual."""

from pathlib import Path

import pytest
from compatibility.examples import extract_examples, run_examples

from benchmarks.chart import render_chart

ROOT = Path(__file__).parent.parent
PAGES = extract_examples(ROOT)


@pytest.mark.parametrize("page", PAGES)
def test_manual_examples_run(page):
    run_examples(PAGES[page])


def test_the_chart_shows_the_current_figures():
    assert (ROOT / "docs/speed.svg").read_text() == render_chart((ROOT / "docs/performance.md").read_text())
