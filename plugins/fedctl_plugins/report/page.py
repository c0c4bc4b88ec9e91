"""Puts the page together. Every name and message goes through ``_tag``, which escapes whatever is not ``_Html``."""

import html
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template

import numpy as np

from fedctl import SpecError, missing_extra
from fedctl_plugins.report import charts
from fedctl_plugins.report.flat import flatten
from fedctl_plugins.report.runs import COMPLETED, Note, Run

MAX_METRICS, MAX_ROWS = 12, 200
_FIRST_METRICS = ("test_accuracy", "test_loss", "train_loss")


class _Html(str):
    pass


def _tag(name: str, *children: object, **attributes: str) -> _Html:
    inner = "".join(child if isinstance(child, _Html) else html.escape(str(child)) for child in children)
    opening = "".join(f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items())
    return _Html(f"<{name}{opening}>{inner}</{name}>")


def _table(header: Sequence[object], rows: Sequence[Sequence[object]]) -> _Html:
    lines = [_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows[:MAX_ROWS]]
    table = _tag("table", _tag("tr", *(_tag("th", cell) for cell in header)), *lines)
    return _tag("div", table, _more(len(rows) - MAX_ROWS, "rows"), class_="scroll")


def _more(count: int, what: str) -> _Html:
    return _tag("p", f"{count:,} more {what} are not shown.", class_="aside") if count > 0 else _Html()


def _chart(figure: charts.Figure, caption: str = "", width: str = "") -> _Html:
    text = json.dumps(figure, separators=(",", ":")).replace("<", "\\u003c")
    parts = _tag("div", class_="chart"), _tag("script", _Html(text), type="application/json")
    return _tag("figure", _tag("figcaption", caption), *parts, class_=width)


def _name(run: Run, number: int) -> _Html:
    colour, dash = charts.run_style(number)
    line = {"solid": "solid", "dot": "dotted"}.get(dash, "dashed")
    return _tag("span", _tag("i", style=f"border-top: 3px {line} {colour}"), run.label, class_="run")


def _size(count: float) -> str:
    power = min(4, int(np.log10(max(count, 1)) // 3))
    return f"{count / 1000**power:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _last(run: Run, metric: str) -> str:
    return f"{run.last[metric]:.4g}" if metric in run.last else ""


def _overview(runs: Sequence[Run], metrics: Sequence[str]) -> _Html:
    rows = [
        [
            _name(run, number),
            str(run.summary.get("status", "unfinished")) + ", resumed" * bool(run.resumes),
            f"{len(run.metrics):,}",
            *(_last(run, metric) for metric in metrics),
            f"{(run.ended['outcome'] == COMPLETED).sum():,} of {len(run.sent):,}",
            _size(run.sent["bytes"].sum()),
            _size(run.ended["bytes"].sum()),
            f"{run.axes['elapsed'].max(initial=0):,.2f} s",
        ]
        for number, run in enumerate(runs)
    ]
    return _table(["run", "status", "rounds", *metrics, "tasks completed", "sent", "received", "wall time"], rows)


def _differences(runs: Sequence[Run]) -> Iterator[_Html]:
    specs = [
        {name: json.dumps(value, ensure_ascii=False) for name, value in flatten(run.spec).items() if name != "base"}
        for run in runs
    ]
    names = sorted({name for spec in specs for name in spec})
    differing = [name for name in names if len({spec.get(name, "null") for spec in specs}) > 1]
    rows = [[name, *(spec.get(name, "")[:200] for spec in specs)] for name in differing]
    yield _tag("h2", "Options that differ")
    yield _table(["option", *map(_name, runs, range(len(runs)))], rows) if rows else _tag("p", "None.")


def _failures(run: Run) -> Iterator[_Html]:
    groups: defaultdict[tuple[str, str], list[Note]] = defaultdict(list)
    for note in run.notes:
        groups[note.kind, note.message.strip().rpartition("\n")[2]].append(note)  # a traceback ends with its cause
    rows = []
    for (kind, cause), notes in sorted(groups.items(), key=lambda item: (item[0][0] != "job failed", -len(item[1]))):
        clients, first = list(dict.fromkeys(note.client for note in notes if note.client)), notes[0]
        who = ", ".join(clients[:5]) + f" and {len(clients) - 5:,} more" * (len(clients) > 5)
        whole = _tag("details", _tag("summary", cause[:300]), _tag("pre", first.message[-5000:]))
        message = cause if cause[:300] == first.message.strip() else whole
        rows.append([kind, f"{len(notes):,}", "" if first.round is None else first.round, who, message])
    yield _tag("h3", "Failures and warnings")
    yield _table(["what", "count", "first round", "clients", "message"], rows) if rows else _tag("p", "None.")
    if run.damaged_lines:
        yield _tag("p", f"Damaged lines left out: {run.damaged_lines:,}.", class_="aside")


def _details(run: Run, number: int) -> Iterator[_Html]:
    yield _tag("h2", _name(run, number))
    figures = []
    if len(run.sent):
        figures += [_chart(*charts.timeline(run), width="wide")]
        figures += [_chart(charts.outcomes(run), "Outcomes"), _chart(charts.staleness(run), "Staleness")]
    if run.label_counts:
        caption = f"Label skew: training examples of {len(run.label_counts)} clients"
        figures.append(_chart(charts.label_skew(run), caption))
    yield _tag("div", *figures, class_="charts")
    yield from _failures(run)


def _body(runs: Sequence[Run]) -> Iterator[_Html]:
    found = dict.fromkeys(name for run in runs for name in run.last)
    metrics = list(dict.fromkeys([*(name for name in _FIRST_METRICS if name in found), *found]))
    yield _overview(runs, metrics[:4])
    yield _tag("h2", "Metrics")
    if not metrics:
        yield _tag("p", "No round has reported a metric.")
    for metric in metrics[:MAX_METRICS]:
        yield _tag("div", *map(_chart, charts.metric_charts(runs, metric)), class_="charts")
    if rest := metrics[MAX_METRICS:]:
        yield _tag("h3", "Other metrics, as last reported")
        rows = [[metric, *(_last(run, metric) for run in runs)] for metric in rest]
        yield _table(["metric", *map(_name, runs, range(len(runs)))], rows)
    if len(runs) > 1:
        yield from _differences(runs)
    for number, run in enumerate(runs):
        yield from _details(run, number)


def _read_runs(paths: Iterable[Path]) -> list[Run]:
    """Each is labelled by its folder's name, or by as much of its path as tells it from the others."""
    folders = list(dict.fromkeys(path.resolve() for path in paths))
    unique = len({folder.name for folder in folders}) == len(folders)
    shared = os.path.commonpath([folder.parent for folder in folders])
    return [Run(folder, folder.name if unique else str(folder.relative_to(shared))) for folder in folders]


def write_report(paths: Iterable[Path], output: Path) -> None:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise missing_extra("report") from None
    if output.suffix.lower() not in (".html", ".htm") and output.is_file():
        raise SpecError(f"{output} exists and is not an HTML page; choose another --output")
    runs = _read_runs(paths)
    template = Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    title = html.escape(", ".join(dict.fromkeys(str(run.spec.get("name", run.label)) for run in runs)))
    page = template.substitute(title=title, body="\n".join(_body(runs)), plotly=get_plotlyjs())
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise SpecError(f"cannot write {output}: {error.strerror}; choose another --output") from None
