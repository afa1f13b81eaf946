"""Output that changes in place, in a Jupyter notebook."""

import sys
from typing import Any

from PIL import Image


def is_running() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Slot:
    """A place below the cell, which shows the last thing that it was given."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, content: str | Image.Image) -> None:
        is_text = isinstance(content, str)
        shown = {"text/plain": content} if is_text else content
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(shown, raw=is_text, display_id=True)
        else:
            self._handle.update(shown, raw=is_text)
