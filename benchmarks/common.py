"""Timing, and running a case in a process of its own."""

import json
import logging
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)


def timed(function):
    """The seconds that a call takes, and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def typical(function, budget=3.0, most=21):
    """The median time of a few calls, after one that is not counted."""
    repeats = max(1, min(most, int(budget / timed(function)[0])))
    return statistics.median(timed(function)[0] for _ in range(repeats))


def peak_memory():
    """The most memory that this process has held, in GB. Linux only."""
    status = Path("/proc/self/status").read_text()  # getrusage would count the parent's too
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9


def isolated(module, function, *arguments):
    """Call a function in a fresh process. Its result must fit in JSON."""
    script = f"import json, {module} as m; print(json.dumps(m.{function}(*{arguments!r})))"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=sys.path[0], stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def table(title, header, rows):
    """Print a Markdown table, a row at a time."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def seconds(value):
    return f"{1e3 * value:.3g} ms" if value < 0.9995 else f"{value:.3g} s"


def times(ratio):
    return f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.1f}×"
