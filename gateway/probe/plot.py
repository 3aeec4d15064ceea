"""A probe's results as one SVG file, drawn by pygal."""

from collections.abc import Callable, Sequence

import pygal
from pygal.style import Style

from gateway.money import NANOS_PER_USD
from gateway.probe.probing import Measured

_WIDTH, _HEIGHT = 480, 320
_STYLE = Style(
    background="white",
    plot_background="white",
    colors=("#2b62c9", "#d9822b"),
    font_family="sans-serif",
    title_font_size=14,
    label_font_size=11,
    major_label_font_size=11,
    legend_font_size=12,
)

_Figure = Callable[[Measured], float | None]
_FIGURES: dict[str, _Figure] = {
    "First token, ms": lambda row: row.first_token_ms,
    "Tokens a second": lambda row: row.tokens_per_second,
    "Dollars for 1,000 calls": lambda row: row.cost_usd and 1000 * row.cost_usd / NANOS_PER_USD,
}


def plot(rows: Sequence[Measured]) -> str:
    """Draws each figure against input size, and below that against output size."""
    charts = [
        _chart(rows, series, title, figure, x=across * _WIDTH, y=down * _HEIGHT)
        for down, series in enumerate(("input", "output"))
        for across, (title, figure) in enumerate(_FIGURES.items())
    ]
    box = f"0 0 {len(_FIGURES) * _WIDTH} {2 * _HEIGHT}"
    return f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{box}">{"".join(charts)}</svg>\n'


def _chart(rows: Sequence[Measured], series: str, title: str, figure: _Figure, **place: int) -> str:
    chart = pygal.XY(
        width=_WIDTH,
        height=_HEIGHT,
        explicit_size=True,
        title=title,
        x_title=f"{series.capitalize()} tokens",
        style=_STYLE,
        js=[],
        include_x_axis=True,
        max_scale=6,
        legend_at_bottom=True,
        disable_xml_declaration=True,
        value_formatter=lambda value: f"{value:,g}",
        no_data_text="Not measured",
    )
    drawn = {series: "cold"} | ({"same prefix": "cached"} if series == "input" else {})
    for name, legend in drawn.items():
        points = [(getattr(r, f"{series}_tokens"), figure(r)) for r in rows if r.series == name]
        chart.add(legend, [point for point in points if point[1] is not None], dots_size=4)
    return f'<g transform="translate({place["x"]} {place["y"]})">{chart.render()}</g>'
