"""The errors that stand for a refusal, and the one warning."""

from collections.abc import Iterable


class SolveError(ValueError):
    """The request was refused. The message gives the cause and the way forward."""


class UnsupportedModelError(SolveError):
    """The model is not provably linear-Gaussian, or is past a documented limit."""


class InvalidModelError(SolveError):
    """The model or its data have bad values, or the posterior is improper."""


class AccuracyError(SolveError):
    """The promised accuracy cannot be reached."""


class BroadcastWarning(UserWarning):
    """The model counts each observed value several times, probably by mistake."""


def quoted(names: Iterable[str], most: int = 8) -> str:
    """Names for a message: 'a', 'b' and 'c'."""
    words = [f"'{name}'" for name in dict.fromkeys(names)]
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
