"""Reads the table of a race, and draws oarlock's lead over the fastest peer on each workload.

python benchmarks/race.py --engines ... | python benchmarks/chart.py lead.svg
"""

import statistics
import sys
from math import log
from pathlib import Path

OURS = "oarlock-frozen"
LEFT, WIDTH, ROW = 130, 430, 24


def leads(table):
    """By workload: the fastest engine that is not oarlock, and its time over ours."""
    rows = [line.strip(" |").split(" | ") for line in table.splitlines() if line.startswith("| ")]
    (_, *engines), found = rows[0], {}
    for name, *cells in rows[1:]:
        pairs = zip(engines, cells, strict=True)
        times = {engine: float(cell.split()[0]) for engine, cell in pairs if cell[0].isdigit()}
        peer = min((engine for engine in times if "oarlock" not in engine), key=times.get)
        if "torch" in times:  # Without a twin, the only peers are Paddle's own.
            found[name] = peer, times[peer] / times[OURS]
    return found


def drawing(found, mean):
    """Bars start at a tie, on a logarithmic scale."""
    logs = [log(ratio) for _, ratio in found.values()]
    low, high = min(0, *logs), max(0, *logs)
    tie, height = LEFT - WIDTH * low / (high - low), ROW * (len(found) + 2)
    title = f"Times as fast as the fastest peer (log scale). Geometric mean: {mean:.2f}x"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="20" font-weight="bold">{title}</text>',
    ]
    for row, (name, (peer, ratio)) in enumerate(found.items()):
        y, length = ROW * row + 36, WIDTH * log(ratio) / (high - low)
        start, end = sorted((tie, tie + length))
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{name}</text>',
            f'<rect x="{start:.0f}" y="{y}" width="{end - start:.0f}" height="17" fill="#2f6fb3"/>',
            f'<text x="{end + 6:.0f}" y="{y + 13}">{ratio:.2f}x {peer}</text>',
        ]
    parts.append(f'<path d="M{tie:.0f} 32V{height - 12}" stroke="black"/></svg>')
    return "\n".join(parts) + "\n"


def main():
    found = leads(sys.stdin.read())
    mean = statistics.geometric_mean(ratio for _, ratio in found.values())
    Path(sys.argv[1]).write_text(drawing(found, mean))
    for name, (peer, ratio) in found.items():
        print(f"{name}: {ratio:.2f}x {peer}")
    print(f"geometric mean: {mean:.2f}x")


if __name__ == "__main__":
    main()
