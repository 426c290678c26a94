"""Reads the table of a race, and draws oarlock's lead over the fastest peer on each workload.

python benchmarks/race.py --engines ... | python benchmarks/chart.py docs/lead.svg

It prints the times to two digits, as the table of docs/benchmarks.md, and the mean lead.
"""

import statistics
import sys
from math import log
from pathlib import Path

from measuring import print_header, print_row

OURS = "oarlock-frozen"
LEFT, WIDTH, ROW = 130, 430, 24


def two_digits(cell):
    """A cell's milliseconds, without its first call. A cell with no time stays as it is."""
    return f"{float(f'{float(cell.split()[0]):.2g}'):g}" if cell[0].isdigit() else cell


def leads(rows):
    """By workload: the fastest engine that is not oarlock, and its time over ours."""
    (_, *engines), by_name = rows[0], {}
    for name, *cells in rows[1:]:
        pairs = zip(engines, cells, strict=True)
        times = {engine: float(cell.split()[0]) for engine, cell in pairs if cell[0].isdigit()}
        peer = min((engine for engine in times if "oarlock" not in engine), key=times.get)
        if "torch" in times:  # Without a twin, the only peers are Paddle's own.
            by_name[name] = peer, times[peer] / times[OURS]
    return by_name


def drawing(by_name, mean):
    """Bars start at a tie, on a logarithmic scale."""
    logs = [log(ratio) for _, ratio in by_name.values()]
    low, high = min(0, *logs), max(0, *logs)
    tie, height = LEFT - WIDTH * low / (high - low), ROW * (len(by_name) + 2)
    title = f"Times as fast as the fastest peer (log scale). Geometric mean: {mean:.1f}x"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="20" font-weight="bold">{title}</text>',
    ]
    for row, (name, (peer, ratio)) in enumerate(by_name.items()):
        y, length = ROW * row + 36, WIDTH * log(ratio) / (high - low)
        start, end = sorted((tie, tie + length))
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{name}</text>',
            f'<rect x="{start:.0f}" y="{y}" width="{end - start:.0f}" height="17" fill="#2f6fb3"/>',
            f'<text x="{end + 6:.0f}" y="{y + 13}">{ratio:.1f}x {peer}</text>',
        ]
    parts.append(f'<path d="M{tie:.0f} 32V{height - 12}" stroke="black"/></svg>')
    return "\n".join(parts) + "\n"


def main():
    rows = [line.strip(" |\n").split(" | ") for line in sys.stdin if line.startswith("| ")]
    by_name = leads(rows)
    mean = statistics.geometric_mean(ratio for _, ratio in by_name.values())
    Path(sys.argv[1]).write_text(drawing(by_name, mean))
    print_header(*rows[0])
    for name, *cells in rows[1:]:
        print_row(name, *map(two_digits, cells))
    print(f"\ngeometric mean: {mean:.2f}x")


if __name__ == "__main__":
    main()
