"""The errors that stand for a refusal, and the one warning."""

import unicodedata
from collections.abc import Iterable

_UNPRINTABLE = ("Cc", "Cf", "Cs", "Zl", "Zp")


class SolveError(ValueError):
    """The request was refused. The message gives the cause and the way forward."""

    def __init__(self, message: str) -> None:
        super().__init__("\n".join(map(printable, message.split("\n"))))


class UnsupportedModelError(SolveError):
    """The model is not provably linear-Gaussian, or is past a documented limit."""


class InvalidModelError(SolveError):
    """The model or its data have bad values, or the posterior is improper."""


class AccuracyError(SolveError):
    """The promised accuracy cannot be reached."""


class BroadcastWarning(UserWarning):
    """The model counts each observed value several times, probably by mistake."""


def printable(text: str) -> str:
    """Text with its control characters written out, so that a terminal does not obey them."""
    if text.isprintable():
        return text
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in _UNPRINTABLE else c for c in text)


def quoted(names: Iterable[str], most: int = 8) -> str:
    """Names for a message: 'a', 'b' and 'c'."""
    words = [f"'{printable(str(name))}'" for name in dict.fromkeys(names)]
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
