"""A diagnosis as one HTML page, with no script and nothing to fetch."""

import html
import math

from ep_comm.data.printable import printable
from ep_comm.diff.report import Cell, Diagnosis, ErrorMap

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2024; background: #fff; margin: 2em auto; max-width: 66em;
       padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.4em } h2 { font-size: 1.1em; margin: 1.6em 0 .3em } p { margin: .3em 0 .7em; color: #555 }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .3em 1em; padding: .8em 1em; background: #f5f6f8;
     border-left: 4px solid #2f7d4f } dl.bad { border-color: #b3261e } dt { font-weight: 600 } dd { margin: 0 }
div { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th { font-weight: 500; color: #555 } #findings th, #findings td { text-align: left; padding: .1em 1.4em .1em 0 }
#heat th { padding: 0 .5em; font-size: .85em } #heat tr > :first-child { text-align: right }
#heat td { min-width: 2.4em; height: 2em; padding: 0 .4em; text-align: center; font-size: .8em; border: 2px solid #fff }
#heat td.bad { color: #fff } #heat td.first { box-shadow: inset 0 0 0 3px #000 }
svg { width: 100%; min-width: 40em; font-size: 12px } svg text { fill: #555 }
"""
_PLOT_WIDTH, _MARGIN = 940, 56
_NOT_FINITE = "#6a1b9a"


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def _strength(error: float) -> float:
    """0 at a relative error of 1e-3 and 1 at 1, by the logarithm."""
    return min(max(math.log10(max(error, 1e-9)) / 3 + 1, 0), 1)


def _red(error: float, lightest: float) -> str:
    return _NOT_FINITE if math.isinf(error) else f"hsl(4 72% {lightest - (lightest - 40) * _strength(error):.0f}%)"


def render(diagnosis: Diagnosis) -> str:
    title = _text("ep-comm diff " + " ".join(diagnosis.runs))
    headline = "".join(f"<dt>{label}</dt><dd>{_text(text)}</dd>" for label, text in diagnosis.headline())
    parts = [f'<h1>{title}</h1><dl class="{"" if diagnosis.ok else "bad"}">{headline}</dl>', _heat_map(diagnosis)]
    if diagnosis.first and diagnosis.error_map:
        first = diagnosis.first
        where = f"step {first.step}, layer {first.layer}, stage {first.stage}, rank {first.rank}"
        parts += [f"<h2>Errors by row and column: {where}</h2>", _error_map(diagnosis.error_map)]
        header, *rows = diagnosis.table()
        body = "".join("<tr>" + "".join(f"<td>{_text(cell)}</td>" for cell in row) + "</tr>" for row in rows)
        parts.append(f"<h2>Findings: the first {len(rows)} of {diagnosis.finding_count}</h2>")
        parts.append(f'<div><table id="findings"><tr><th>{"</th><th>".join(header)}</th></tr>{body}</table></div>')
    for heading, remarks in (("Damage", diagnosis.damage), ("Notes", diagnosis.notes)):
        if remarks:
            parts.append(f"<h2>{heading}</h2><ul>{''.join(f'<li>{_text(remark)}</li>' for remark in remarks)}</ul>")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f'<meta name="viewport" content="width=device-width"><title>{title}</title><style>{_STYLE}</style></head>\n'
        "<body>\n" + "\n".join(parts) + "\n</body></html>\n"
    )


def _heat_map(diagnosis: Diagnosis) -> str:
    layers = sorted({layer for cells in diagnosis.cells.values() for layer in cells})
    first = diagnosis.first and (
        diagnosis.first.run,
        diagnosis.first.group,
        diagnosis.first.rank,
        diagnosis.first.layer,
    )
    rows = [f"<tr><th>layer</th>{''.join(f'<th>{layer}</th>' for layer in layers)}</tr>"]
    for (run, group, rank), cells in sorted(diagnosis.cells.items()):
        label = f"{run}, " * (len(diagnosis.runs) > 1) + f"{group}, " * diagnosis.has_groups + f"rank {rank}"
        row = "".join(_cell(cells.get(layer), (run, group, rank, layer) == first) for layer in layers)
        rows.append(f"<tr><th>{_text(label)}</th>{row}</tr>")
    return (
        "<h2>Ranks and layers</h2><p>The worst row of all steps. Blue is within tolerance, and red, with its first bad "
        "stage, is not. Darker is further off, and purple is not finite. The first divergence has a frame.</p>"
        f'<div><table id="heat">{"".join(rows)}</table></div>'
    )


def _cell(cell: Cell | None, is_first: bool) -> str:
    if cell is None:
        return '<td title="not recorded">&ndash;</td>'
    tip = f"worst relative error {cell.error:.2g}"
    if cell.first_bad is None:
        return f'<td title="{tip}" style="background: hsl(208 55% {93 - 35 * _strength(cell.error):.0f}%)"></td>'
    step, stage = cell.first_bad
    attributes = f'class="bad{" first" * is_first}" title="{tip}; first bad in step {step}"'
    return f'<td {attributes} style="background: {_red(cell.error, 55)}">{stage}</td>'


def _error_map(errors: ErrorMap) -> str:
    rows, columns = len(errors.cells), len(errors.cells[0])
    width, height = _PLOT_WIDTH / columns, min(18, 384 // rows)
    shapes = []
    for row, cells in enumerate(errors.cells):
        top = 22 + row * height
        for column, error in enumerate(cells):
            place = f'x="{_MARGIN + column * width:.1f}" y="{top}" width="{width + 0.2:.1f}" height="{height}"'
            shapes.append(f'<rect {place} fill="{_red(error, 97)}"/>')
        if row % -(-14 // height) == 0:
            label = errors.first_rows[row]
            shapes.append(f'<text x="{_MARGIN - 6}" y="{top + height / 2 + 4}" text-anchor="end">{label}</text>')
    for column in range(0, columns, -(-columns // 8)):
        shapes.append(f'<text x="{_MARGIN + column * width:.1f}" y="15">{column * errors.tile[1]}</text>')
    return (
        "<p>The difference from what was expected, relative to the row's RMS: palest up to 0.001, darkest from 1. "
        "Rows run down and columns across. "
        f"A cell is the worst of {errors.tile[0]} &times; {errors.tile[1]} elements.</p>"
        f'<div><svg id="errors" role="img" aria-label="errors by row and column" shape-rendering="crispEdges" '
        f'viewBox="0 0 1000 {26 + rows * height}">{"".join(shapes)}</svg></div>'
    )
