"""The command line."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from checks import ROOT, example
from click.testing import CliRunner

import pymc_exact as pe
from pymc_exact.cli import main
from pymc_exact.validation import report


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_explain_and_solve(tmp_path):
    file = ROOT / "models" / "change_point.py"
    assert "DiscreteUniform prior is not Gaussian" in run("explain", file).stdout
    result = run(
        "solve",
        f"{file}:build",
        "--json",
        "--output",
        tmp_path / "d.nc",
        "--report",
        tmp_path / "r.html",
    )
    assert result.exit_code == 0
    assert json.loads(result.stdout)[0]["summary"][0]["variable"] == "change"
    assert xr.open_datatree(tmp_path / "d.nc")["posterior"]["sigma"].shape == (4, 1000)
    assert (tmp_path / "r.html").read_text().count("<img") == 4


def test_a_batch_goes_on_past_broken_files(tmp_path):
    (tmp_path / "a_broken.py").write_text("print('hello')\n1 / 0\n")
    (tmp_path / "b_empty.py").write_text("")
    (tmp_path / "c_syntax.py").write_text("def")
    shutil.copy(ROOT / "models" / "sensor_fusion.py", tmp_path)
    result = run(
        "validate",
        tmp_path,
        tmp_path / "missing.py",
        "--no-mcmc",
        "--json",
        "--output",
        tmp_path / "d.nc",
    )
    assert result.exit_code == 4
    assert [r["status"] for r in json.loads(result.stdout)] == ["refused"] * 3 + [
        "agree",
        "refused",
    ]
    assert "line 2 failed with ZeroDivisionError" in result.stderr
    assert "Traceback" not in result.output
    assert list(xr.open_datatree(tmp_path / "d.nc").children) == ["sensor_fusion"]
    assert re.search(r"sensor_fusion.py +agree", run("validate", tmp_path, "--no-mcmc").stdout)


def test_exit_codes_of_the_verdicts(monkeypatch):
    file = ROOT / "models" / "normal_mean.py"
    assert run("validate", file, "--draws", 10, "--sampler", "nutpie").exit_code == 3
    wrong = pe.sample(model=example("normal_mean").build(np.zeros(6)))
    monkeypatch.setattr(pm, "sample", lambda **_: wrong)
    assert run("validate", file).exit_code == 1


def test_an_interrupt_leaves_no_half_written_file(tmp_path, monkeypatch):
    def interrupted(self, text, **_):
        self.write_bytes(text[:100].encode())
        raise KeyboardInterrupt

    monkeypatch.setattr(type(tmp_path), "write_text", interrupted)
    monkeypatch.setattr(report._View, "figures", lambda self: [])
    assert (
        run("solve", ROOT / "models" / "normal_mean.py", "--report", tmp_path / "r.html").exit_code
        == 130
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_does_not_import_pymc(flag):
    script = f"import sys, pymc_exact.cli as c; c.main(['{flag}'], standalone_mode=False)"
    script += "; sys.exit('pymc' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_output_with_labels_that_netcdf_lacks(tmp_path):
    file, output = tmp_path / "model.py", tmp_path / "draws.nc"
    file.write_text(
        "import pandas as pd, pymc as pm\n"
        "with pm.Model(coords={'t': pd.period_range('2020', periods=2, freq='M')}) as model:\n"
        "    pm.Normal('y', pm.Normal('x', dims='t'), 1, observed=[0, 1], dims='t')\n"
    )
    assert run("validate", file, "--no-mcmc", "--draws", 10, "--output", output).exit_code == 0
    draws = xr.load_datatree(output)["posterior"]["x"]
    assert (draws.shape, list(draws["t"])) == ((4, 10, 2), ["2020-01", "2020-02"])
    assert run("solve", file, "--output", output, "--report", output).exit_code == 2
    assert run("solve", file, "--tolerance", "nan").exit_code == 2
