"""Draws passes as SVG. Nodes stand in graph order, as in a diff, so no layout program is needed."""

from collections.abc import Iterator
from html import escape

from gradhooks.fx.nodes import NodeInfo

_COLUMN, _BOX, _MARGIN, _ROW, _HEIGHT, _TOP, _LETTERS = 340, 260, 70, 36, 24, 44, 34
_STYLES = {
    "kept": ("", "#f1f3f5", "#6c757d"),
    "added": ("+ ", "#d3f9d8", "#2b8a3e"),
    "removed": ("- ", "#ffe3e3", "#c92a2a"),
}


def draw(passes: list[tuple[str, list[NodeInfo]]]) -> str:
    columns = [(name, _rows(nodes)) for name, nodes in passes]
    width = _COLUMN * max(len(columns), 1)
    height = _TOP + _ROW * max((len(rows) for _, rows in columns), default=0)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="monospace" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for index, (name, rows) in enumerate(columns):
        parts.append(f'<g transform="translate({index * _COLUMN + _MARGIN})">')
        parts.append(f'<text y="24" font-weight="bold">{_label(name)}</text>')
        parts += [*_edges(rows), *_boxes(rows), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _rows(nodes: list[NodeInfo]) -> list[NodeInfo | int]:
    """The changed nodes and their neighbours. Each run of other nodes becomes its length."""
    changed = [node for node in nodes if node.change != "kept"]
    names = {node.name for node in changed}
    shown = names.union(*(node.inputs for node in changed))
    rows: list[NodeInfo | int] = []
    for node in nodes:
        if node.name in shown or names.intersection(node.inputs):
            rows.append(node)
        elif rows and isinstance(rows[-1], int):
            rows[-1] += 1
        else:
            rows.append(1)
    return rows


def _boxes(rows: list[NodeInfo | int]) -> Iterator[str]:
    for index, row in enumerate(rows):
        y = _TOP + index * _ROW
        if isinstance(row, int):
            yield f'<text x="8" y="{y + 16}" fill="#6c757d">... {row} unchanged</text>'
            continue
        sign, fill, stroke = _STYLES[row.change]
        text = row.name if row.name == row.target else f"{row.name}: {row.target}"
        yield (
            f"<g><title>{escape(f'{row.op} {text}')}</title>"
            f'<rect y="{y}" width="{_BOX}" height="{_HEIGHT}" rx="4" fill="{fill}" stroke="{stroke}"/>'
            f'<text x="8" y="{y + 16}">{_label(sign + text)}</text></g>'
        )


def _edges(rows: list[NodeInfo | int]) -> Iterator[str]:
    """An arc from each input down to its user, in the user's colour."""
    old: dict[str, int] = {}
    new: dict[str, int] = {}
    for index, row in enumerate(rows):
        if isinstance(row, int):
            continue
        y = _TOP + index * _ROW + _HEIGHT // 2
        sources = old if row.change == "removed" else new
        for start in (sources[name] for name in row.inputs if name in sources):
            bend = min(16 + (y - start) // 4, _MARGIN + 10)
            stroke = _STYLES[row.change][2]
            arc = f"M0 {start + 5} C-{bend} {start + 5} -{bend} {y - 5} -6 {y - 5}"
            yield f'<path d="{arc}" fill="none" stroke="{stroke}"/>'
            yield f'<path d="M0 {y - 5} l-7 -3 v6 z" fill="{stroke}"/>'
        if row.change != "added":
            old[row.name] = y
        if row.change != "removed":
            new[row.name] = y


def _label(text: str) -> str:
    return escape(text if len(text) <= _LETTERS else text[: _LETTERS - 3] + "...")
