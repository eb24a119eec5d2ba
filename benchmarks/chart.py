"""Draw the README's chart from the JSON files of servers.py.

python benchmarks/chart.py "16 bits=first.json" "8 bits=second.json" > docs/speed.svg
"""

import json
import sys
from pathlib import Path
from xml.sax.saxutils import escape

from servers import ROWS, speed_ups

PEER = "llama.cpp"
COLOURS = ("#2563b0", "#e08a1e")
LEFT, WIDTH, BAR = 215, 430, 17
LONGEST = 4  # a larger speed-up is drawn broken, so that the others stay readable


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" fill="{colour}"/>'


def main() -> None:
    series = {name: json.loads(Path(path).read_text()) for name, _, path in (a.partition("=") for a in sys.argv[1:])}
    parts, y = [text(12, 24, f"vlm's speed as a multiple of {PEER}'s: SmolVLM-256M over HTTP, on the same cores")], 62
    for index, name in enumerate(series):
        x = LEFT + 140 * index
        parts += [box(x, 38, 12, 12, COLOURS[index]), text(x + 18, 49, name)]
    for workload, row in ROWS.items():
        parts.append(text(LEFT - 10, y + BAR * len(series) / 2 + 4, row.title, "end"))
        for colour, results in zip(COLOURS, series.values(), strict=False):
            ratio = speed_ups(row, results[workload])[PEER]
            length = min(ratio, LONGEST) / LONGEST * WIDTH
            parts += [box(LEFT, y, length, BAR - 2, colour), text(LEFT + length + 6, y + 12, f"{ratio:.2f}x")]
            if ratio > LONGEST:
                parts.append(box(LEFT + length - 24, y, 6, BAR - 2, "white"))
            y += BAR
        y += 12
    one = LEFT + WIDTH / LONGEST
    parts += [box(one, 58, 1, y - 62, "#222"), text(one, y + 12, PEER, "middle")]
    size = f'width="{LEFT + WIDTH + 60}" height="{y + 24}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#222">')
    print(f'<rect {size} fill="white"/>', *parts, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
