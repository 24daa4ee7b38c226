"""Charts over the number of nodes, and over time."""

from collections import defaultdict
from collections.abc import Sequence

from orchestrator.results.findings import Finding, Verdict, format_value
from orchestrator.results.keys import Key, family, keyed, label
from orchestrator.results.report.chart import BAD, MUTED, Chart, axis, line, text
from workload.contract.record import Measurement, Record

_MOST_CHARTS = 12
# Rates that should grow with the nodes. The others should hold.
_ADDING_UP = ("save_throughput", "load_throughput", "samples_per_second")
_HEADLINES = (*_ADDING_UP, "peak_busbw", "busbw", "bandwidth")


def scaling(records: Sequence[Record]) -> list[Chart]:
    """From runs that differ only in their nodes. Of several with as many nodes, the first given counts."""
    curves: dict[Key, dict[int, Measurement]] = defaultdict(dict)
    for record in records:
        for key, each in keyed(record).items():
            setup = key.setup
            if _is_headline(each) and setup.nodes.isdecimal() and setup.ranks.isdecimal() and int(setup.nodes):
                source = "local" if record.environment.get("launcher") == "local" else setup.source
                per_node = setup._replace(nodes="", ranks=str(int(setup.ranks) / int(setup.nodes)), source=source)
                curves[key._replace(setup=per_node)].setdefault(int(setup.nodes), each)
    return [_scaling_chart(dict(sorted(curve.items()))) for curve in curves.values() if len(curve) > 1][:_MOST_CHARTS]


def _scaling_chart(curve: dict[int, Measurement]) -> Chart:
    fewest, first = next(iter(curve.items()))
    ideal = {nodes: first.value * (nodes / fewest if first.metric in _ADDING_UP else 1) for nodes in curve}
    shares = [f"{each.value / ideal[nodes]:.0%}" for nodes, each in curve.items()]
    points = [(nodes, each.value) for nodes, each in curve.items()]
    traces = [
        line("measured", points, mode="lines+markers+text", text=shares, textposition="top center", cliponaxis=False),
        line("ideal", list(ideal.items()), mode="lines", line={"dash": "dash", "color": MUTED, "width": 1}),
    ]
    layout = {
        "xaxis": axis("nodes", tickvals=list(curve)),
        "yaxis": axis(first.unit, rangemode="tozero"),
        "showlegend": False,
    }
    return Chart(label(first), traces, layout, "Percentages are of the ideal, which is dashed.", height=220)


def _is_headline(measurement: Measurement) -> bool:
    is_one_of_many_sizes = measurement.metric == "busbw" and "op" in measurement.params
    return measurement.metric in _HEADLINES and not is_one_of_many_sizes and measurement.value > 0


def trends(verdict: Verdict) -> list[Chart]:
    """What got worse, and then the headline figures."""
    headlines = [each for each in verdict.findings if _is_headline(each.measurement)]
    chosen: dict[object, Finding] = {}
    for finding in [*verdict.regressions, *verdict.alerts("unconfirmed", "accepted"), *(headlines or verdict.findings)]:
        if finding.earlier:
            chosen.setdefault(family(finding.measurement), finding)
    return [_trend(finding, verdict.record) for finding in list(chosen.values())[:_MOST_CHARTS]]


def _trend(finding: Finding, record: Record) -> Chart:
    runs, unit = [*finding.earlier, (record, finding.measurement.value)], finding.measurement.unit
    points = [(run.started_at.isoformat(), value) for run, value in runs]
    hover = [text(f"{run.run_id}: {format_value(value, unit)}") for run, value in runs]
    traces = [line("runs", points, text=hover, hoverinfo="text", marker={"size": 4})]
    if finding.baseline:
        level = [(points[0][0], finding.baseline), (points[-1][0], finding.baseline)]
        traces.append(line("baseline", level, mode="lines", line={"dash": "dash", "color": MUTED, "width": 1}))
    if finding.is_regression:
        onset = (finding.since or record).started_at.timestamp()
        bad = [point for point, (run, _) in zip(points, runs, strict=True) if run.started_at.timestamp() >= onset]
        marker = {"symbol": "diamond", "size": 9, "color": BAD}
        traces.append(line("regression", bad, mode="markers", marker=marker, hoverinfo="skip"))
    y_axis = {"ticksuffix": unit, "tickformat": "~s"} if unit in ("s", "B") else axis(unit)
    caption = ", ".join(filter(None, [finding.figures(), finding.onset()]))
    return Chart(
        label(finding.measurement),
        traces,
        {"yaxis": y_axis, "showlegend": finding.is_regression},
        caption,
        240,
        finding.is_regression,
    )
