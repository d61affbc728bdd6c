"""Draws each engine's speed relative to llama.cpp's, as one SVG figure with a panel for each model.

The figure has no background and uses only middle tones, so that it is legible on both light and dark pages.
"""

import io
import statistics
from itertools import cycle

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from api.errors import CommandError
from benchmarks.measures import FLOOR, LLAMA_CPP, PARKADE, Measure
from benchmarks.results import Comparison, Results

GREY, BLUE, RED = "#787f88", "#2f7de1", "#e5484d"
PEER_COLOURS = ("#c27a12", "#2a9672", "#a064d8")
WIDTH_INCHES, ROW_INCHES, PANEL_MARGIN_INCHES, HEADER_INCHES = 8.0, 0.36, 0.55, 0.6
ROW_FILL = 0.8  # The share of a row's height that its bars take.
STYLE = {
    "font.size": 9,
    "text.parse_math": False,  # A title may be a path with dollar signs in it.
    "svg.fonttype": "none",
    "svg.hashsalt": "parkade",  # The same results then give the same file.
    **dict.fromkeys(("text.color", "xtick.color", "ytick.color", "grid.color"), GREY),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
}


def svg(results: Results) -> str:
    with matplotlib.rc_context(STYLE), io.StringIO() as text:
        draw(results).savefig(text, format="svg", transparent=True, metadata={"Date": None})
        return text.getvalue()


def draw(results: Results) -> Figure:
    """Return a figure of the measures on which llama.cpp was timed. Raise CommandError if there are none."""
    panels = [(each, measures) for each in results.comparisons if (measures := _comparable(each))]
    if not panels:
        raise CommandError(f"there is nothing to plot, since no speed was measured beside {LLAMA_CPP}'s")
    further = sorted({runs.engine for each, _ in panels for runs in each.runs} - {PARKADE, LLAMA_CPP, FLOOR})
    colours = {PARKADE: BLUE} | dict(zip(further, cycle(PEER_COLOURS)))

    rows = [len(measures) for _, measures in panels]
    height_inches = HEADER_INCHES + PANEL_MARGIN_INCHES * len(rows) + ROW_INCHES * sum(rows)
    figure = Figure((WIDTH_INCHES, height_inches), layout="constrained")
    column = figure.subplots(len(rows), sharex=True, squeeze=False, height_ratios=rows)[:, 0]
    legend: dict[str, Artist] = {}
    for axes, (comparison, measures) in zip(column, panels, strict=True):
        for row, measure in enumerate(measures):
            _draw_row(axes, row, comparison, measure, colours)
        axes.set_title(comparison.title, loc="left", fontsize="medium", fontweight="bold", wrap=True)
        axes.set_yticks(range(len(measures)), [measure.label for measure in measures])
        axes.set_ylim(len(measures) - 0.5, -0.5)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.tick_params(length=0, labelbottom=True)
        axes.grid(axis="x", alpha=0.2)
        axes.axvline(1, color=GREY, linewidth=1)
        legend |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    caption = f"Speed over {LLAMA_CPP}'s median. Bars are medians, and whiskers are ranges."
    figure.legend(legend.values(), legend, title=caption, loc="outside upper center", ncols=len(legend), frameon=False)
    return figure


def _comparable(comparison: Comparison) -> list[Measure]:
    return [measure for measure in comparison.measures if comparison.speeds(measure, LLAMA_CPP)]


def _draw_row(axes: Axes, row: int, comparison: Comparison, measure: Measure, colours: dict[str, str]) -> None:
    """Draw one measure: the range of llama.cpp's runs, a bar for each other engine, and Parkade's target."""
    baseline = statistics.median(comparison.speeds(measure, LLAMA_CPP))
    ratios = {name: [each / baseline for each in comparison.speeds(measure, name)] for name in (LLAMA_CPP, *colours)}
    timed = [engine for engine in colours if ratios[engine]]
    top, height = row - ROW_FILL / 2, ROW_FILL / len(timed)
    low, high = min(ratios[LLAMA_CPP]), max(ratios[LLAMA_CPP])
    axes.fill_betweenx([top, top + ROW_FILL], low, high, color=GREY, alpha=0.3, lw=0, label=f"{LLAMA_CPP}'s range")
    for index, engine in enumerate(timed):
        y, colour, median = top + (index + 0.5) * height, colours[engine], statistics.median(ratios[engine])
        whisker = [[median - min(ratios[engine])], [max(ratios[engine]) - median]]
        axes.barh(
            y, median, 0.8 * height, color=colour, alpha=0.6, xerr=whisker, ecolor=colour, capsize=2, label=engine
        )
        axes.text(1.01, y, f"{median:.2f}×", color=colour, va="center", transform=axes.get_yaxis_transform())
    axes.vlines(measure.target, top, top + height, color=RED, linewidth=2, zorder=3, label="Parkade's target")
