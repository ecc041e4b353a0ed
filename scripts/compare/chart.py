"""Draws the README's bar chart as SVG."""

from html import escape

Panels = dict[str, dict[str, dict[str, float]]]  # Tokens a second by model, job and contestant.
NAMES = {"sharkrun": "sharkrun", "llama": "llama.cpp", "openvino": "OpenVINO GenAI"}
_COLOURS = {"sharkrun": "#0b6fb8", "llama": "#d9822b", "openvino": "#8a8f98"}
_LEFT, _PANEL, _LONGEST, _TOP, _BAR, _GROUP = 165, 290, 235, 62, 15, 60


def draw(panels: Panels) -> str:
    """Each job's bars are scaled to the fastest of them."""
    jobs = list(next(iter(panels.values()), ()))
    width, height = _LEFT + _PANEL * max(len(panels), 2), _TOP + _GROUP * len(jobs)
    parts = [
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(8, 22, "Tokens a second"),
    ]
    for index, (who, name) in enumerate(NAMES.items()):
        parts += [_bar(_LEFT + 110 * index, 11, 13, who), _text(_LEFT + 110 * index + 18, 22, name)]
    parts += [_text(8, _TOP + _GROUP * row + 26, job) for row, job in enumerate(jobs)]
    for column, (model, results) in enumerate(panels.items()):
        left = _LEFT + _PANEL * column
        parts.append(_text(left, _TOP - 10, model))
        for row, rates in enumerate(results.values()):
            for index, (who, rate) in enumerate(rates.items()):
                top, length = (
                    _TOP + _GROUP * row + _BAR * index,
                    round(_LONGEST * rate / max(rates.values())),
                )
                parts += [
                    _bar(left, top, length, who),
                    _text(left + length + 5, top + 11, f"{rate:.0f}"),
                ]
    size = f'width="{width}" height="{height}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def _bar(x: int, y: int, length: int, who: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length}" height="{_BAR - 2}" fill="{_COLOURS[who]}"/>'


def _text(x: int, y: int, text: str) -> str:
    return f'<text x="{x}" y="{y}">{escape(text)}</text>'
