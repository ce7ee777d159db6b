"""A table of untrusted text that shows well in a terminal and in a notebook."""

import html
import io
import shutil
from collections.abc import Iterable, Sequence

from agentkit._text import printable


class Table:
    """Print it, or leave it as the last value of a notebook cell."""

    def __init__(self, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        self._columns = columns
        self._rows = [[printable(cell) for cell in row] for row in rows]

    def __rich__(self) -> object:
        from rich import box, table, text

        columns = (table.Column(name, overflow="fold") for name in self._columns)
        shown = table.Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in self._rows:
            shown.add_row(*map(text.Text, row))  # Text, so that [brackets] are not markup
        return shown

    def __repr__(self) -> str:
        from rich.console import Console

        page = io.StringIO()
        width = shutil.get_terminal_size((120, 24)).columns
        Console(file=page, width=width, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in page.getvalue().splitlines())

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            inner = (f'<{tag} style="{_style(cell)}">{html.escape(cell)}</{tag}>' for cell in cells)
            return f"<tr>{''.join(inner)}</tr>"

        body = "".join(line("td", row) for row in self._rows)
        # The classes stop Jupyter from typesetting text between two dollar signs.
        return (
            '<table class="tex2jax_ignore mathjax_ignore">'
            f"<thead>{line('th', self._columns)}</thead><tbody>{body}</tbody></table>"
        )


def _style(cell: str) -> str:
    # A long URL would push the other columns out of sight. Short words stay whole.
    breaks = ";overflow-wrap:anywhere" if any(len(word) > 40 for word in cell.split()) else ""
    return f"text-align:left;white-space:pre-wrap{breaks}"
