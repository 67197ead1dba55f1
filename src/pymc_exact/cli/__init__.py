"""The arguments of `pymc-exact`.

Nothing here imports PyMC until a command runs, so that `--help` and `--version` are quick.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

_EPILOG = """\b
A PATH is a Python file that defines build() or model, or file.py:name,
or a folder of such files. The files are run.

\b
Exit codes: 0 success or agree, 1 disagree, 2 bad usage, 3 inconclusive,
4 refused or broken model file, 130 interrupted."""


def _writable(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    if path and not path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {path.parent}")
    return path


def _fraction(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 < value < 1:  # click.FloatRange lets NaN through
        raise click.BadParameter("it must be between 0 and 1")
    return value


def _file(name: str, text: str) -> Callable[..., Any]:
    kind = click.Path(dir_okay=False, writable=True, path_type=Path)
    return click.option(name, type=kind, callback=_writable, help=text)


_paths = click.argument("paths", nargs=-1, required=True, metavar="PATH...")
_json = click.option("--json", "to_json", is_flag=True, help="Print the results as JSON.")
_report = _file("--report", "Write a self-contained HTML page.")
_output = _file("--output", "Write the draws as netCDF.")
_draws = click.option(
    "--draws", type=click.IntRange(4), default=1000, show_default=True, help="In each of 4 chains."
)
_seed = click.option("--seed", type=click.IntRange(0), default=0, show_default=True)


def _run(command: str, paths: list[str], *files: Any, **options: Any) -> None:
    written = [file.resolve() for file in files if isinstance(file, Path)]
    if len(set(written)) < len(written):
        raise click.UsageError("--report and --output need different files")
    try:
        commands = importlib.import_module("pymc_exact.cli.commands")

        code = commands.run(functools.partial(getattr(commands, command), **options), paths, *files)
    except KeyboardInterrupt:
        click.echo("Interrupted.", err=True)
        code = 130
    except BrokenPipeError:
        raise  # click exits quietly
    except OSError as error:
        raise click.UsageError(str(error)) from error
    sys.exit(code)


@click.group(epilog=_EPILOG, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="pymc-exact", prog_name="pymc-exact")
def main() -> None:
    """Exact posteriors for PyMC models, without MCMC."""


@main.command(epilog=_EPILOG)
@_paths
@_json
def explain(paths: list[str], to_json: bool) -> None:
    """Show what each variable is, or what stands in the way."""
    _run("explain", paths, to_json)


@main.command(epilog=_EPILOG)
@_paths
@_json
@_report
@_output
@_draws
@_seed
@click.option(
    "--tolerance",
    type=float,
    callback=_fraction,
    help="The integration error allowed, in posterior sds.",
)
def solve(
    paths: list[str], to_json: bool, report: Path, output: Path, draws: int, **options: Any
) -> None:
    """Print the exact posterior."""
    _run("solve", paths, to_json, report, output, draws=output and draws, **options)


@main.command(epilog=_EPILOG)
@_paths
@_json
@_report
@_output
@_draws
@_seed
@click.option("--sampler", type=click.Choice(["pymc", "nutpie"]), default="pymc", show_default=True)
@click.option(
    "--target-accept",
    type=float,
    callback=_fraction,
    default=0.9,
    show_default=True,
)
@click.option("--no-mcmc", is_flag=True, help="Make only the density check.")
def validate(
    paths: list[str],
    to_json: bool,
    report: Path,
    output: Path,
    seed: int,
    sampler: str,
    no_mcmc: bool,
    **sampling: Any,
) -> None:
    """Check the exact posterior against PyMC's density and NUTS."""
    if sampler == "nutpie" and not importlib.util.find_spec("nutpie"):
        raise click.UsageError("nutpie is not installed: pip install 'pymc-exact[nutpie]'")
    sampling |= {"nuts_sampler": sampler, "progressbar": sys.stderr.isatty()}
    options = {"mcmc": False, "draws": sampling["draws"]} if no_mcmc else sampling
    _run("validate", paths, to_json, report, output, keep=bool(output), random_seed=seed, **options)
