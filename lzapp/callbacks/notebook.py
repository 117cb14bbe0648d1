"""Shows progress in a notebook, as one output that is updated and needs no widgets."""

import html
from collections.abc import Sequence

from rich.console import Console


def is_notebook() -> bool:
    """Return whether this process is the kernel of a Jupyter notebook."""
    return Console().is_jupyter


class NotebookPanel:
    """An IPython display handle with a progress bar and lines of text."""

    def __init__(self) -> None:
        from IPython.display import display

        self._output = display({"text/plain": ""}, raw=True, display_id=True)

    def show_progress(self, fraction: float, lines: Sequence[str]) -> None:
        """Replace the output by a bar at `fraction` (0 to 1) and the non-empty `lines`."""
        text = "\n".join(line for line in lines if line)
        bar = f'<progress value="{fraction:.4f}" style="width: 36em; max-width: 100%"></progress>'
        markup = f'{bar}<pre style="white-space: pre-wrap">{html.escape(text)}</pre>'
        self._output.update({"text/html": markup, "text/plain": text}, raw=True)
