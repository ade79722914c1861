"""A progress bar for Jupyter notebooks."""

import html
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_REDRAW_SECONDS = 0.2


def is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@contextmanager
def show_notebook_progress(start_time: float) -> Iterator[Callable[[int, int, str], None] | None]:
    """Yield a progress callback that needs no widget extension, or None outside a notebook."""
    if not is_in_notebook():
        yield None
        return
    from IPython.display import display

    handle = display({"text/plain": "Reading the data..."}, raw=True, display_id=True)
    last_draw_time, counts = 0.0, (0, 0)

    def draw(done: int, planned: int, status: str) -> None:
        line = f"{done}/{planned} fits, {time.monotonic() - start_time:.0f} s: {status}"
        bar = f'<progress value="{done}" max="{max(planned, 1)}"></progress> {html.escape(line)}'
        handle.update({"text/plain": line, "text/html": bar}, raw=True)

    def update(done: int, planned: int, latest_fit: str) -> None:
        nonlocal last_draw_time, counts
        counts = done, planned
        if done == planned or time.monotonic() - last_draw_time > _REDRAW_SECONDS:
            last_draw_time = time.monotonic()
            draw(done, planned, latest_fit)

    final_status = "stopped"
    try:
        yield update
        final_status = "done"
    finally:
        draw(*counts, final_status)
