"""Finding and running the Python files that define models."""

import importlib.util
import sys
import traceback
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pymc_exact.errors import InvalidModelError


@dataclass(frozen=True)
class ModelFile:
    """A file that defines `build()` or `model`, or the given `name`."""

    path: Path
    name: str | None = None

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else str(self.path)

    def load(self) -> Any:
        """Run the file and return its model. What it prints goes to standard error."""
        if self.path.is_dir():
            raise InvalidModelError(f"The folder {self.path} has no Python files.")
        if not self.path.is_file():
            raise InvalidModelError(f"There is no file {self.path}.")
        spec = importlib.util.spec_from_file_location(f"_model_{self.path.stem}", self.path)
        if spec is None or spec.loader is None:
            raise InvalidModelError(f"{self.path} is not a Python file.")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        wanted = [self.name] if self.name else ["build", "model"]
        sys.path.insert(0, folder := str(self.path.parent))
        try:
            with redirect_stdout(sys.stderr):
                spec.loader.exec_module(module)
                found = next((vars(module)[k] for k in wanted if k in vars(module)), None)
                model = found() if callable(found) else found
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {f.lineno}" for f in frames if f.filename == spec.origin]
            raise InvalidModelError(
                f"{self.path}{''.join(lines[-1:])} failed with {type(error).__name__}: {error}"
            ) from error
        finally:
            sys.path.remove(folder)
        if not (hasattr(model, "free_RVs") or hasattr(model, "backend")):
            what = f"`{self.name}`" if self.name else "`build()` or `model`"
            raise InvalidModelError(f"{self.path} must define {what}, giving a pm.Model.")
        return model


def find(paths: Iterable[str]) -> list[ModelFile]:
    """Each path is a file, `file.py:name`, or a folder, whose `_*.py` are skipped."""
    found = []
    for text in paths:
        file, _, name = text.rpartition(":")
        if file.endswith(".py") and name.isidentifier():
            found.append(ModelFile(Path(file), name))
        else:
            inside = sorted(Path(text).glob("[!_.]*.py"))
            found += map(ModelFile, inside or [Path(text)])
    return found
