"""Draw what `benchmarks/run --json results.json` measured.

python benchmarks/chart.py results.json > docs/speed.svg
"""

import json
import sys
from html import escape
from pathlib import Path

TITLES = {
    "wide": "Wide table",
    "narrow": "Narrow table",
    "cifar": "CIFAR",
    "coco": "COCO with masks",
}
PANEL, LABEL, BAR, ROW, HEIGHT = 400, 115, 210, 19, 175


def panel(left, top, title, speeds):
    yield f'<text x="{left}" y="{top}" font-weight="bold">{escape(title)}, samples/s</text>'
    for row, (name, speed) in enumerate(sorted(speeds.items(), key=lambda item: -item[1]), 1):
        x, y, length = left + LABEL, top + row * ROW, BAR * speed / max(speeds.values())
        colour = "#1f6feb" if name.startswith("shardload") else "#afb8c1"
        yield f'<text x="{x - 6}" y="{y}" text-anchor="end">{escape(name)}</text>'
        yield f'<rect x="{x}" y="{y - 11}" width="{length:.1f}" height="14" fill="{colour}"/>'
        yield f'<text x="{x + length + 5:.1f}" y="{y}">{float(f"{speed:.3g}"):,.0f}</text>'


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    size = f'width="{2 * PANEL + 20}" height="{-(-len(results) // 2) * HEIGHT + 10}"'
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    print(f'<rect {size} fill="white"/>')
    for number, (name, speeds) in enumerate(results.items()):
        corner = 10 + number % 2 * PANEL, 22 + number // 2 * HEIGHT
        print(*panel(*corner, TITLES[name], speeds), sep="\n")
    print("</svg>")
