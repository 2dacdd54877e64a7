from collections.abc import Mapping

Figures = dict[str, float]


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def table(results: Mapping[str, Figures]) -> str:
    """A Markdown table with a column for each server, and the first one's ratio to each other."""
    first, *others = results
    rows = [["", *results, *(f"first / {name}" for name in others)]]
    for figure, ours in results[first].items():
        theirs = [results[name][figure] for name in others]
        ratios = (f"{ours / value:.2f}" if value else "" for value in theirs)
        rows.append([figure, *map(_number, [ours, *theirs]), *ratios])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
