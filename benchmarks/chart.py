"""Draw the results of cost.py."""

from pathlib import Path

OURS, THEIRS = "#2563eb", "#94a3b8"


def _color(name: str) -> str:
    return THEIRS if name.startswith(("Bare", "Peer")) else OURS


def draw(ratios: dict[str, float], sizes: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure  # only the chart needs it

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(1, 1.15))

    names = sorted(ratios, key=ratios.get, reverse=True)
    bars = left.barh(names, [ratios[name] for name in names], color=list(map(_color, names)))
    left.bar_label(bars, fmt="%.2f×", padding=3)
    left.set(title="CPU per turn on a short thread", xmargin=0.15)

    for name, megabytes in sizes.items():
        turns = [50 * step for step in range(len(megabytes) + 1)]
        right.plot(turns, [0, *megabytes], "o-", color=_color(name), label=name)
        end = (turns[-1], megabytes[-1])
        right.annotate(f"{end[1]:.1f}", end, (7, -3), textcoords="offset points")
    right.set(title="Size on SQLite, in MB", xlabel="Turns", xticks=turns, xmargin=0.12)
    right.legend(frameon=False, fontsize="small")

    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
