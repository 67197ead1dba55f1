"""Labels of any usual type, as JSON that needs no pickle to come back the same."""

import datetime
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd


def _moment(text: str, zone: str | None) -> pd.Timestamp:
    return pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text)


_READERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *parts: tuple(map(decode, parts)),
    "interval": lambda left, right, closed: pd.Interval(decode(left), decode(right), closed),
    "period": pd.Period,
    "timestamp": _moment,
    "timedelta": pd.Timedelta,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
}


def encode(label: Any) -> Any:
    """A JSON scalar, or a list of a kind and its parts. An unknown type becomes its text."""
    match label:
        case tuple():
            return ["tuple", *map(encode, label)]
        case pd.Interval():
            return ["interval", encode(label.left), encode(label.right), label.closed]
        case pd.Period():
            return ["period", str(label.start_time), label.freqstr]
        case datetime.datetime() | np.datetime64() if not pd.isna(label):
            moment = pd.Timestamp(label)
            return ["timestamp", moment.isoformat(), getattr(moment.tz, "key", None)]
        case datetime.timedelta() | np.timedelta64():
            return ["timedelta", pd.Timedelta(label).isoformat()]
        case datetime.date() | datetime.time() if not pd.isna(label):
            return [type(label).__name__, label.isoformat()]
        case np.generic():
            return encode(label.item())
        case None | str() | int() | float():
            return label
    return str(label)


def decode(saved: Any) -> Any:
    """The label that `encode` was given."""
    return _READERS[saved[0]](*saved[1:]) if isinstance(saved, list) else saved
