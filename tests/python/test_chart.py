import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_the_chart_shows_the_figures_of_its_page():
    drawn = subprocess.check_output([sys.executable, ROOT / "tests/bench/chart.py"], text=True)
    assert "× UCX" in drawn
    assert drawn == (ROOT / "docs/performance.svg").read_text(), "run tests/bench/chart.py >docs/performance.svg"
