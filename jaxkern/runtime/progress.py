"""A progress bar that appears only on long runs that someone is watching."""

import sys
from typing import Any

_SECONDS_BEFORE_SHOWING = 2.0


def progress_bar(title: str, unit: str, show: bool | None, total: int | None = None) -> Any:
    """A tqdm bar. With `show=None` it appears after a while, in a terminal or a notebook."""
    from tqdm import tqdm

    # The text bar works in notebooks too, with no need for their widget extension.
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        desc=title,
        unit=unit,
        disable=not (is_watched if show is None else show),
        delay=0 if show else _SECONDS_BEFORE_SHOWING,
        leave=False,
        total=total,
        miniters=0,
    )
