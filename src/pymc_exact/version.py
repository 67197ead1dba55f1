"""The installed version."""

import importlib.metadata

__version__ = importlib.metadata.version("pymc-exact")
