"""Draws panels of horizontal bars as SVG, all on one scale, with a line at 1."""

import math
from dataclasses import dataclass
from html import escape

COLUMNS = 2
MARGIN, HEADER, ROW = 16, 56, 16
# A panel's width is its names, its longest bar and that bar's label.
NAMES, BARS, LABELS = 76, 280, 54
INK, GREY, ACCENT = "#24292f", "#b6bec8", "#0b6bcb"


@dataclass(frozen=True)
class Bar:
    name: str
    label: str
    value: float = 0
    low: float = 0
    high: float = 0
    highlighted: bool = False


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(words)}</text>'


def draw_panel(title: str, bars: list[Bar], scale: float) -> list[str]:
    shapes = [
        text(0, 10, title, 'font-weight="bold" font-size="12"'),
        f'<path d="M{NAMES + scale:.1f} {ROW}v{ROW * len(bars)}" stroke="{GREY}" stroke-dasharray="2 2"/>',
    ]
    for index, bar in enumerate(bars):
        middle = ROW * (index + 1.5)
        colour, weight = (ACCENT, 'font-weight="bold"') if bar.highlighted else (GREY, "")
        shapes += [
            text(NAMES - 6, middle + 4, bar.name, f'text-anchor="end" {weight}'),
            f'<rect x="{NAMES}" y="{middle - 6}" width="{scale * bar.value:.1f}" height="12" fill="{colour}"/>',
            f'<path d="M{NAMES + scale * bar.low:.1f} {middle}H{NAMES + scale * bar.high:.1f}" stroke="{INK}"/>',
            text(NAMES + scale * bar.high + 5, middle + 4, bar.label, weight),
        ]
    return shapes


def draw(title: str, subtitle: str, panels: dict[str, list[Bar]]) -> str:
    scale = BARS / max((bar.high for bars in panels.values() for bar in bars), default=1)
    panel_width, panel_height = NAMES + BARS + LABELS, ROW * (max(map(len, panels.values()), default=0) + 2)
    width, height = 2 * MARGIN + COLUMNS * panel_width, HEADER + math.ceil(len(panels) / COLUMNS) * panel_height
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        f' font-family="sans-serif" font-size="11" fill="{INK}">',
        f"<title>{escape(title)}</title>",
        '<rect width="100%" height="100%" fill="white"/>',
        text(MARGIN, 24, title, 'font-weight="bold" font-size="14"'),
        text(MARGIN, 41, subtitle),
    ]
    for index, (name, bars) in enumerate(panels.items()):
        row, column = divmod(index, COLUMNS)
        corner = f"{MARGIN + column * panel_width} {HEADER + row * panel_height}"
        lines += [f'<g transform="translate({corner})">', *draw_panel(name, bars, scale), "</g>"]
    return "\n".join([*lines, "</svg>", ""])
