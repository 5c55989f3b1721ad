#!/usr/bin/env python3
"""Draws the rows of docs/performance.md that have an outside peer: chart.py >docs/performance.svg"""

import math
import re
from html import escape
from pathlib import Path

PAGE = Path(__file__).resolve().parents[2] / "docs/performance.md"
PEERS = {"UCX": "#2b6cb0", "Open MPI": "#b7791f", "NIXL": "#2f855a", "Mooncake": "#805ad5"}
TICKS = (0.5, 1, 2, 5, 10, 20, 50, 100, 200)
WIDTH, LEFT, RIGHT, TOP, ROW = 860, 370, 60, 62, 20


def rows():
    """Work, peer, and how many times as fast gpurdma is. A target of 'at most' marks a ratio of times."""
    for line in PAGE.read_text().splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        peer = next((name for name in PEERS if len(cells) > 4 and cells[2].startswith(name)), None)
        ratio = peer and re.fullmatch(r"([\d.]+)×", cells[3])
        if ratio and "held" not in cells[0]:
            yield cells[0].replace("`", ""), peer, float(ratio[1]) ** (-1 if "≤" in cells[-2] else 1)


def x_of(speed):
    return round(LEFT + (WIDTH - LEFT - RIGHT) * math.log(speed / TICKS[0], TICKS[-1] / TICKS[0]))


def text(x, y, words, anchor="start", colour="#1a202c"):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def bar(y, work, peer, speed):
    start, end = sorted((x_of(1), x_of(speed)))
    yield text(10, y + 11, work)
    yield f'<rect x="{start}" y="{y}" width="{max(end - start, 1)}" height="14" fill="{PEERS[peer]}"/>'
    yield text(end + 5, y + 11, f"{speed:.{0 if speed >= 10 else 2}f}× {peer}", colour=PEERS[peer])


def drawing():
    measured = list(rows())
    bottom = TOP + ROW * len(measured)
    size = f'width="{WIDTH}" height="{bottom + 10}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    yield f'<rect {size} fill="white"/>'
    yield text(10, 20, "How many times as fast as the peer (log scale; left of 1× is slower). Host memory, 2 cores.")
    for tick in TICKS:
        yield f'<path d="M{x_of(tick)} {TOP - 8}V{bottom}" stroke="{"#4a5568" if tick == 1 else "#e2e8f0"}"/>'
        yield text(x_of(tick), TOP - 14, f"{tick}×", "middle")
    for index, row in enumerate(measured):
        yield from bar(TOP + ROW * index, *row)
    yield "</svg>"


if __name__ == "__main__":
    print("\n".join(drawing()))
