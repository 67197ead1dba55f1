"""Compiling a loop."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba


def compiled(loop: Callable[..., Any]) -> Any:
    """A loop under Numba, kept on disk between processes if there is anywhere to write."""
    function = numba.njit(loop, nogil=True, error_model="numpy")
    with suppress(RuntimeError):  # as in a read-only container
        function.enable_caching()
    return function
