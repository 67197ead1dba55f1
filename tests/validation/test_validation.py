"""The verdicts, the report and the command line."""

import html
import os
import re
import shutil
import subprocess

import numpy as np
import pymc as pm
import pytest
from checks import example
from oracles.dense import noise

import pymc_exact as pe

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
