"""Writing a file so that it appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

type PathLike = str | os.PathLike[str]


@contextmanager
def atomically(path: PathLike) -> Iterator[Path]:
    """A scratch path to write to, which replaces `path` if nothing goes wrong.

    A symbolic link is followed, and a file that is replaced keeps its permissions.
    """
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent}")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as folder:
        yield Path(folder) / path.name
        if path.exists():
            shutil.copymode(path, Path(folder) / path.name)
        (Path(folder) / path.name).replace(path)
