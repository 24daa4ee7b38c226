"""A chart as plotly.js takes it. Colours are named as `var(--name)`, and the page fills them in for light or dark."""

import html
from dataclasses import dataclass, field
from typing import Any

Data = dict[str, Any]
BAD, MUTED = "var(--bad)", "var(--muted)"


@dataclass
class Chart:
    title: str
    traces: list[Data]
    layout: Data = field(default_factory=dict)
    caption: str = ""
    height: int = 320
    is_alarming: bool = False

    def figure(self) -> Data:
        return {"data": self.traces, "layout": self.layout | {"height": self.height}}


def text(words: object) -> str:
    """plotly.js reads tags, links among them, in every label."""
    return html.escape(str(words), quote=False)


def axis(title: str, **more: Any) -> Data:
    return {"title": {"text": text(title)}, **more}


def line(name: str, points: list[tuple[Any, float]], **more: Any) -> Data:
    x, y = zip(*points, strict=True)
    return {"type": "scatter", "mode": "lines+markers", "name": text(name), "x": x, "y": y, **more}


def bars(title: str, unit: str, series: dict[str, dict[str, float]], caption: str = "", stacked: bool = False) -> Chart:
    """Horizontal bars, from each series' values by row."""
    rows = list(dict.fromkeys(row for values in series.values() for row in values))
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": text(name),
            "y": list(map(text, values)),
            "x": list(values.values()),
        }
        | ({} if stacked else {"texttemplate": "%{x:.3r}", "textposition": "outside", "cliponaxis": False})
        for name, values in series.items()
    ]
    order = {"type": "category", "categoryarray": list(map(text, rows)), "autorange": "reversed", "showgrid": False}
    layout: Data = {"barmode": "stack" if stacked else "group", "xaxis": axis(unit, hoverformat=".4r"), "yaxis": order}
    layout |= {"showlegend": len(series) > 1, "legend": {"traceorder": "normal"}}
    return Chart(title, traces, layout, caption, height=130 + len(rows) * (40 if stacked else 14 + 16 * len(series)))
