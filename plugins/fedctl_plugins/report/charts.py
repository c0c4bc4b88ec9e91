"""Plotly figures, as plain JSON. Each has a bounded size, whatever the size of the run."""

import html
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedctl_plugins.report.runs import COMPLETED, OUTCOMES, Run

Figure = dict[str, Any]

MAX_POINTS, MAX_CLIENTS, MAX_TASKS, MAX_BARS = 2000, 50, 4000, 100
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#999999")
_DASHES = ("solid", "dash", "dot", "dashdot")
_OUTCOME_COLOURS = ("#7db3de", "#e69f00", "#c0272d", "#cc79a7", "#b5b5b5")
_AXES = {"round": "round", "time": "job clock (s)", "elapsed": "wall time (s)", "bytes": "bytes sent and received"}


def run_style(number: int) -> tuple[str, str]:
    """A run's colour and dash."""
    return _COLOURS[number % len(_COLOURS)], _DASHES[number // len(_COLOURS) % len(_DASHES)]


def _text(name: object, limit: int = 60) -> str:
    """Plotly reads tags and entities in every label."""
    text = str(name)
    return html.escape(text if len(text) <= limit else f"{text[: limit - 1]}…", quote=False)


def _numbers(values: NDArray[Any]) -> list[float | None]:
    return [float(f"{value:.8g}") if value - value == 0 else None for value in values.tolist()]


def _figure(traces: list[dict[str, Any]], x: str, y: str | None, height: int = 250, **more: Any) -> Figure:
    axis = {"automargin": True, "gridcolor": "#e8e8e8", "zeroline": False}
    layout = {
        "height": height,
        "margin": {"l": 48, "r": 12, "t": 24, "b": 40},
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "showlegend": False,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        "hoverlabel": {"namelength": -1},
        "xaxis": {**axis, "title": {"text": x, "standoff": 6}, **more.pop("xaxis", {})},
        "yaxis": {**axis, "title": {"text": y, "standoff": 6}, **more.pop("yaxis", {})},
    }
    return {"data": traces, "layout": layout | more}


def _whole_ticks(largest: float) -> dict[str, Any]:
    return {"dtick": 1} if largest < 8 else {}


def _thinned(values: NDArray[np.float64]) -> NDArray[np.int64]:
    """Which points to draw: the ends, and the extremes of each stretch, so that no spike is hidden."""
    if len(values) <= MAX_POINTS:
        return np.arange(len(values))
    stretches = np.array_split(np.arange(len(values)), MAX_POINTS // 2 - 1)
    extremes = [rows[pick(values[rows])] for rows in stretches for pick in (np.argmin, np.argmax)]
    return np.unique([0, *extremes, len(values) - 1])


def metric_charts(runs: Sequence[Run], metric: str) -> list[Figure]:
    """One for each axis, with the runs overlaid."""
    axes = [axis for axis in _AXES if axis != "time" or any(run.clock == "time" for run in runs)]
    traces: dict[str, list[dict[str, Any]]] = {axis: [] for axis in axes}
    for number, run in enumerate(runs):
        values = np.array([metrics.get(metric, np.nan) for metrics in run.metrics])
        rows = np.flatnonzero(np.isfinite(values))
        rows = rows[_thinned(values[rows])]
        colour, dash = run_style(number)
        trace = {
            "name": _text(run.label),
            "y": _numbers(values[rows]),
            "mode": "lines+markers" if len(rows) <= 20 else "lines",
            "line": {"color": colour, "dash": dash, "width": 1.8},
            "marker": {"size": 5},
        }
        for axis in axes if len(rows) else ():
            traces[axis].append({**trace, "x": _numbers(run.axes[axis][rows])})
    most_rounds = max(run.axes["round"].max(initial=0) for run in runs)
    formats = {"round": _whole_ticks(most_rounds), "bytes": {"tickformat": "~s", "ticksuffix": "B"}}
    return [_figure(traces[axis], _AXES[axis], _text(metric, 30), xaxis=formats.get(axis, {})) for axis in axes]


def _client_axis(names: Sequence[str]) -> dict[str, Any]:
    """Numbered rows, since plotly would take a name such as 2024-01 for a date."""
    step = 1 + len(names) // 60
    ticks = {"tickvals": list(range(0, len(names), step)), "ticktext": [_text(name, 24) for name in names[::step]]}
    return {**ticks, "range": [len(names) - 0.5, -0.5], "showgrid": False, "tickfont": {"size": 10}}


def _rows_height(rows: int) -> int:
    return max(250, 90 + 12 * min(rows, 60))


def _natural(name: str) -> list[tuple[int, str]]:
    """Puts site-2 before site-10."""
    return [(len(part) * (i % 2), part) for i, part in enumerate(re.split(r"([0-9]+)", name))]


def timeline(run: Run) -> tuple[Figure, str]:
    """A bar for each task, and a caption that says if some are left out."""
    names = sorted(run.clients, key=_natural)[:MAX_CLIENTS]
    lanes = np.full(len(run.clients), -1)
    lanes[[run.clients[name] for name in names]] = np.arange(len(names))
    shown = np.flatnonzero(lanes[run.sent["client"]] >= 0)[:MAX_TASKS]
    traces = []
    for outcome, (name, colour) in enumerate(zip(OUTCOMES, _OUTCOME_COLOURS, strict=True)):
        if len(rows := shown[run.ended["outcome"][shown] == outcome]):
            starts = run.sent[run.clock][rows]
            traces.append(
                {
                    "type": "bar",
                    "orientation": "h",
                    "name": name,
                    "base": _numbers(starts),
                    "x": _numbers(run.ended[run.clock][rows] - starts),
                    "y": lanes[run.sent["client"][rows]].tolist(),
                    "width": 0.7,
                    "customdata": run.sent["round"][rows].tolist(),
                    "hovertemplate": "round %{customdata}: %{base:.4~g} s to %{x:.4~g} s",
                    "marker": {"color": colour, "line": {"color": "rgba(20,40,70,0.6)", "width": 0.7}},
                }
            )
    height, axis = _rows_height(len(names)), _client_axis(names)
    figure = _figure(traces, _AXES[run.clock], None, height, yaxis=axis, barmode="overlay", showlegend=True)
    if len(shown) == len(run.sent):
        return figure, "Client tasks"
    return figure, f"Client tasks: the first {len(shown):,} on {len(names)} clients, out of {len(run.sent):,} in all"


def _bar_width(values: NDArray[np.int64]) -> int:
    return 1 + int(values.max(initial=0)) // MAX_BARS


def _per_bar(what: str, width: int) -> str:
    return what if width == 1 else f"{what} per {width} rounds"


def _histogram(values: NDArray[np.int64], width: int) -> dict[str, Any]:
    counts = np.bincount(values.clip(0) // width)
    return {"type": "bar", "x": (np.arange(len(counts)) * width).tolist(), "y": counts.tolist()}


def outcomes(run: Run) -> Figure:
    """How all the tasks ended, by the round in which they were sent."""
    rounds = run.sent["round"]
    width, axis = _bar_width(rounds), _whole_ticks(rounds.max())
    traces = [
        {**_histogram(rounds[chosen], width), "name": name, "marker": {"color": colour}}
        for outcome, (name, colour) in enumerate(zip(OUTCOMES, _OUTCOME_COLOURS, strict=True))
        if (chosen := run.ended["outcome"] == outcome).any()
    ]
    return _figure(traces, "round", _per_bar("tasks", width), xaxis=axis, barmode="stack", showlegend=True)


def staleness(run: Run) -> Figure:
    values = run.ended["staleness"][run.ended["outcome"] == COMPLETED]
    width = _bar_width(values)
    trace = {**_histogram(values, width), "name": "results", "marker": {"color": _OUTCOME_COLOURS[COMPLETED]}}
    axis = {"dtick": 1, "range": [-0.6, 7.6]} if values.max(initial=0) < 8 else {}
    return _figure([trace], "rounds between a task and its result", _per_bar("results", width), xaxis=axis)


def label_skew(run: Run) -> Figure:
    classes = max(map(len, run.label_counts.values()))
    trace = {
        "type": "heatmap",
        "z": [counts + [0] * (classes - len(counts)) for counts in run.label_counts.values()],
        "zmin": 0,
        "colorscale": [[0, "#f7fbff"], [0.4, "#6baed6"], [1, "#08306b"]],
        "colorbar": {"thickness": 10, "outlinewidth": 0},
        "hovertemplate": "%{y}, class %{x}: %{z} examples<extra></extra>",
    }
    names, ticks = list(run.label_counts), {"showgrid": False} | ({"dtick": 1} if classes <= 20 else {})
    return _figure([trace], "class", None, _rows_height(len(names)), xaxis=ticks, yaxis=_client_axis(names))
