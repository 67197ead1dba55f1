"""The verdicts, the report and the command line."""

import html
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from click.testing import CliRunner
from oracles import ROOT, example, noise
from pymc_exact_cli import main

import pymc_exact as pe
from pymc_exact.validation import report

QUIET = {"random_seed": 0, "progressbar": False}
NAMES = ["<script>alert(1)</script>", "a$b$", "1|g", r"$\frac$"]


@pytest.mark.parametrize(
    ("name", "sampler"),
    [("trajectory", "pymc"), ("regression", "nutpie"), ("discrete_hypothesis", "pymc")],
)
def test_nuts_agrees(name, sampler):
    result = pe.assert_agrees(example(name).build(), nuts_sampler=sampler, draws=2000)
    assert sampler in result.sampler.lower()
    assert result.table["z_mean"].abs().max() < 4


def test_a_struggling_sampler_is_inconclusive():
    result = pe.validate(
        example("eight_schools").build(centred=True), nuts_sampler="nutpie", **QUIET
    )
    assert result.verdict == "inconclusive"
    assert "sampler is in doubt" in result.explanation


@pytest.fixture(scope="module")
def correlated():
    covariance = np.eye(20)
    covariance[3, 7] = covariance[7, 3] = 0.8
    with pm.Model() as model:
        pm.MvNormal("x", np.zeros(20), covariance)
    return model


@pytest.mark.parametrize(
    ("spoil", "worst"),
    [
        (lambda x: x + 0.25, "x[3]"),
        (lambda x: x * 1.25, "x[3]"),
        (lambda x: x[::-1], "x[3] - x[7]"),
    ],
)
def test_planted_faults_are_named(correlated, spoil, worst):
    tree = pe.sample(250, model=correlated, random_seed=5)
    assert pe.validate(correlated, idata=tree, random_seed=0).verdict == "agree"
    x = tree["posterior"]["x"].to_numpy()
    x[..., 3] = spoil(x[..., 3].copy())
    result = pe.validate(correlated, idata=tree, random_seed=0)
    assert result.verdict == "disagree"
    assert worst in result.worst
    with pytest.raises(AssertionError, match="disagree"):
        pe.assert_agrees(correlated, idata=tree)


def test_the_posterior_of_other_data_fails_the_density_check():
    m = example("normal_mean")
    result = pe.validate(m.build(), posterior=pe.solve(m.build(m.READINGS + 0.01)), mcmc=False)
    assert result.verdict == "disagree"
    assert "exact side is in doubt" in result.explanation
    with pytest.raises(pe.SolveError, match="differ in the unknowns"):
        pe.validate(m.build(), posterior=pe.solve(example("trajectory").build()))


def test_mean_field_advi_loses_the_correlation(correlated):
    fitted = pm.fit(3000, model=correlated, **QUIET).sample(1000, random_seed=0)
    assert "x[3] - x[7]" in pe.validate(correlated, idata=fitted, random_seed=0).worst


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with pm.Model(coords={"odd": NAMES}) as model:
        top = pm.Normal(NAMES[0].replace("/", ""), dims="odd")
        many = pm.Normal("many", top[0], pm.HalfNormal(NAMES[1]), shape=5000)
        pm.Normal(NAMES[2], many + top[np.arange(5000) % 4], 1, observed=1.5 * noise(5000))
    path = tmp_path_factory.mktemp("report") / "report.html"
    pe.validate(model, idata=pe.sample(150, model=model, random_seed=1), random_seed=0).to_html(
        path
    )
    return path


def test_the_page_is_small_self_contained_and_escaped(page):
    text = page.read_text()
    assert page.stat().st_size < 5e6
    assert "<script" not in text
    assert not re.search(r'(src|href)="(?!data:|#)', text)
    assert text.count("<img") == 5
    assert all(html.escape(name) in text for name in NAMES)
    assert text.index('class="verdict') < text.index("What was detected")


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_in_a_browser(page, tmp_path):
    # A copy that lists, once loaded, what the browser has made of it.
    probe = (
        "<script>onload = () => document.title = JSON.stringify([document.scripts.length, "
        "[...document.images].filter(i => i.naturalWidth > 300).length, "
        "document.body.innerText.includes('alert(1)')])</script>"
    )
    (tmp_path / "page.html").write_text(page.read_text() + probe)
    flags = "headless dump-dom no-first-run disable-gpu disable-quic disable-sync"
    flags += " disable-background-networking disable-component-update"
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    shown = subprocess.run(
        [*command, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    assert "<title>[1,5,true]</title>" in shown.stdout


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
    script = f"import sys, pymc_exact_cli as c; c.main(['{flag}'], standalone_mode=False)"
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
