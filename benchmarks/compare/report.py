"""Usage: report.py FOLDER

Holds the results of all.sh in FOLDER against the targets, as Markdown tables on standard output,
and draws each comparison there as an SVG.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from cells import BadReportError, Key, Times, read_cells, size_text
from cliffs import cliffs
from plot import draw


class Comparison(NamedTuple):
    name: str
    title: str
    peer: str
    target: tuple[float, float] | None  # The geometric mean, and the worst cell.
    cases: tuple[str, ...] = ()  # If not its name alone.
    floor: str | None = None
    rank_target: float | None = None  # The geometric mean at each rank count.
    bare: bool = False  # A bare loop stands in for the library, and shows how much is to be had.


COMPARISONS = (
    Comparison("gpu", "GPU, plain buffers", "NCCL", (2, 0.95), floor="gpu-floor", rank_target=1.5),
    Comparison("gpu-8-blocks", "GPU, 8 blocks a rank", "NCCL", (1.5, 0.9)),
    Comparison(
        "gpu-windows", "GPU, windows", "NCCL's windows", (1.5, 0.95), floor="gpu-windows-floor"
    ),
    Comparison("gpu-floor", "GPU, all-reduce in graphs", "The bare kernels", (0.85, 0.7)),
    Comparison(
        "gpu-windows-floor", "GPU, all-reduce on windows in graphs", "The bare kernels", (0.85, 0.7)
    ),
    Comparison("gpu-groups", "GPU, 64 small all-reduces in a group", "NCCL", (2, 1)),
    Comparison("gpu-uneven", "GPU, uneven all-to-all", "NCCL", (2, 1)),
    Comparison("cpu", "CPU, 2 ranks", "Open MPI", (2, 0.9), floor="cpu-floor"),
    Comparison(
        "cpu-best",
        "CPU, 2 ranks",
        "Best of Open MPI, MPICH and UCC",
        (1.2, 0.8),
        cases=("cpu", "cpu-mpich", "cpu-ucc"),
        floor="cpu-floor",
    ),
    Comparison("cpu-crowded", "CPU, 8 ranks on 2 cores", "Open MPI", (1.5, 0.9)),
    Comparison("cpu-tcp", "CPU, 2 ranks over TCP", "Open MPI", (1.5, 0.9)),
    Comparison("cpu-windows", "CPU, windows, from 64 KiB", "Open MPI", None),
    Comparison("cpu-floor", "CPU, all-reduce", "The bare loop", None),
    Comparison("cpu-bare-tcp", "Bare sockets", "Open MPI", None, bare=True),
    Comparison(
        "cpu-bare-mpich", "A bare short broadcast that waits for all", "MPICH", None, bare=True
    ),
    Comparison("cpu-bare-crowded", "The same, 8 ranks on 2 cores", "Open MPI", None, bare=True),
)

# The case, the settings of the peer that is the library itself, and the title.
NEIGHBOURS = (
    ("gpu-unaligned", "shift=1", "GPU, unaligned pointers"),
    ("gpu-unaligned", "fewer=1", "GPU, odd counts"),
    ("cpu-unaligned", "shift=1", "CPU, unaligned pointers"),
    ("cpu-unaligned", "fewer=1", "CPU, odd counts"),
)
# The most that a neighbour may cost, and the highest cliff.
COST_LIMIT = 1.3
UNFINISHED = "**did not finish**"

Row = tuple[str, ...]


def verdict(target: float, met: bool) -> str:
    return f"{target:g} {'met' if met else '**missed**'}"


def place(cells: dict[Key, Times], *keys: Key) -> str:
    """Names one of the cells, or a step between two."""
    key = keys[0]
    where = f"{key.collective}, {' to '.join(size_text(each.size_bytes) for each in keys)}"
    if len({other[1:4] for other in cells}) > 1:
        where += f", {key.ranks} ranks, {key.mode}, {key.type}"
    return where


def ratio_row(comparison: Comparison, cells: dict[Key, Times]) -> Row:
    mean = geometric_mean(times.ratio for times in cells.values())
    means = f"{mean:.2f}"
    by_ranks = {
        ranks: geometric_mean(times.ratio for key, times in cells.items() if key.ranks == ranks)
        for ranks in sorted({key.ranks for key in cells})
    }
    if len(by_ranks) > 1:
        means += f" ({', '.join(f'{ranks} ranks {each:.2f}' for ranks, each in by_ranks.items())})"
    key = min(cells, key=lambda key: cells[key].ratio)
    worst = cells[key].ratio
    targets = [
        verdict(target, figure >= target)
        for figure, target in zip((mean, worst), comparison.target or (), strict=False)
    ]
    if least := comparison.rank_target:
        targets.append(f"at each rank count {verdict(least, min(by_ranks.values()) >= least)}")
    worst_cell = f"{worst:.2f} ({place(cells, key)})"
    return comparison.title, comparison.peer, means, worst_cell, " / ".join(targets)


def cost_row(title: str, what: str, cost: float, where: str) -> Row:
    return title, what, f"{cost:.2f} ({where})", verdict(COST_LIMIT, cost <= COST_LIMIT)


def neighbour_rows(folder: Path) -> Iterator[Row]:
    what = "Time over the aligned call's"
    for case, settings, title in NEIGHBOURS:
        if (folder / case / "unfinished").exists():
            yield title, what, UNFINISHED, ""
        elif cells := read_cells(folder / case, settings=settings):
            cost, key = max((times.ratio, key) for key, times in cells.items())
            mean = geometric_mean(times.ratio for times in cells.values())
            yield cost_row(title, what, cost, f"{place(cells, key)}; geometric mean {mean:.2f}")


def table(heading: Row, rows: list[Row]) -> str:
    lines = [heading, ("---",) * len(heading), *rows] if rows else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def report(folder: Path) -> str:
    ratios: list[Row] = []
    costs = list(neighbour_rows(folder))
    for comparison in COMPARISONS:
        folders = [folder / case for case in comparison.cases or [comparison.name]]
        if any((case / "unfinished").exists() for case in folders):
            ratios.append((comparison.title, comparison.peer, UNFINISHED, "", ""))
            continue
        if not all(map(read_cells, folders)):
            continue
        cells = read_cells(*folders)
        ratios.append(ratio_row(comparison, cells))
        if comparison.bare:
            continue
        floor = read_cells(folder / comparison.floor) if comparison.floor else {}
        draw(folder / f"{comparison.name}.svg", comparison.title, comparison.peer, cells, floor)
        # Cells from several runs make no one curve.
        if len(folders) == 1 and (heights := cliffs(cells)):
            height, step = max((height, step) for step, height in heights.items())
            costs.append(cost_row(comparison.title, "Cliff", height, place(cells, *step)))
    if not ratios and not costs:
        raise BadReportError(f"{folder} has no results of all.sh")
    tables = (
        table(("Case", "Peer", "Geometric mean", "Worst cell", "Targets"), ratios),
        table(("Case", "Cost", "Highest", "Limit"), costs),
    )
    return "\n\n".join(filter(None, tables))


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    try:
        print(report(Path(sys.argv[1])))
    except (BadReportError, OSError) as error:
        sys.exit(f"report.py: {error}")
