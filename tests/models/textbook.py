"""Textbook-style models on simulated data, with the dtypes and labels that real data has."""

import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt


def _rng():
    return np.random.default_rng(7)


def difference_in_differences():
    """Two groups and two periods, with boolean pm.Data columns."""
    r = _rng()
    g, p = r.random(80) < 0.5, r.random(80) < 0.5
    y = r.normal(1 + g + 0.5 * p + 2 * (g & p))
    with pm.Model(coords={"obs": r.permutation(80)}) as m:
        g, p = pm.Data("g", g, dims="obs"), pm.Data("p", p, dims="obs")
        b = pm.Normal("b", 0, 5, shape=4)
        mu = pm.Deterministic("mu", b[0] + b[1] * g + b[2] * p + b[3] * g * p, dims="obs")
        pm.Normal(
            "y", mu, pm.HalfNormal("sigma", 2), observed=pm.Data("out", y, dims="obs"), dims="obs"
        )
    return m


def synthetic_control():
    """Dirichlet weights on six donors, with datetime coords."""
    r = _rng()
    X = 20 + r.normal(size=(60, 6)).cumsum(0)
    y = r.normal(X @ [0.5, 0.3, 0.2, 0, 0, 0], 0.3)
    with pm.Model(
        coords={"t": pd.date_range("2020", periods=60, freq="W"), "donor": list("abcdef")}
    ) as m:
        w = pm.Dirichlet("w", np.ones(6), dims="donor")
        mu = pm.Deterministic("mu", pm.Data("X", X, dims=("t", "donor")) @ w, dims="t")
        pm.Normal(
            "y", mu, pm.HalfNormal("sigma", 1), observed=pm.Data("out", y, dims="t"), dims="t"
        )
    return m


def meta_analysis():
    """Random-effects meta-regression on raw years, with tuple labels and Float64 columns."""
    r = _rng()
    d = pd.DataFrame({"se": r.uniform(0.1, 0.5, 12), "year": r.integers(1990, 2020, 12)})
    d["y"] = r.normal(0.3, np.hypot(d.se, 0.2))
    d = d.convert_dtypes()
    with pm.Model(coords={"study": [(f"s{i}", int(v)) for i, v in enumerate(d.year)]}) as m:
        mu = pm.Normal("mu", 0, 100) + pm.Normal("trend", 0, 1) * d.year.to_numpy(int)
        theta = pm.Normal("theta", mu, pm.HalfCauchy("tau", 0.5), dims="study")
        pm.Normal("y", theta, d.se.to_numpy(float), observed=d.y.astype(float), dims="study")
    return m


def measurement_error():
    """Errors in both variables, with string labels."""
    r = _rng()
    x = r.normal(size=50)
    with pm.Model(coords={"state": [f"st {i}" for i in r.permutation(50)]}) as m:
        xt = pm.Normal("x_true", 0, 1, dims="state")
        pm.Normal("x_obs", xt, 0.4, observed=r.normal(x, 0.4), dims="state")
        yt = pm.Normal(
            "y_true",
            pm.Normal("a", 0, 1) + pm.Normal("b", 0, 1) * xt,
            pm.Exponential("sigma", 1),
            dims="state",
        )
        pm.Normal("y_obs", yt, 0.3, observed=r.normal(0.7 * x, 0.6), dims="state")
    return m


def mediation():
    """Indirect, total and proportion-mediated effects, in float32."""
    r = _rng()
    x = r.normal(size=100).astype("f4")
    med = r.normal(0.5 * x).astype("f4")
    y = r.normal(0.6 * med + 0.3 * x).astype("f4")
    with pm.Model() as m:
        x, med = pm.Data("x", x), pm.Data("med", med)
        a, b, c = (pm.Normal(n, 0, 1) for n in "abc")
        pm.Normal("m", pm.Normal("im", 0, 1) + a * x, pm.HalfCauchy("sm", 1), observed=med)
        pm.Normal(
            "y",
            pm.Normal("iy", 0, 1) + b * med + c * x,
            pm.HalfCauchy("sy", 1),
            observed=pm.Data("out", y),
        )
        pm.Deterministic("indirect effect", a * b)
        pm.Deterministic("share", a * b / (a * b + c))
    return m


def splines():
    """A penalised B-spline of an integer response on raw years."""
    from scipy.interpolate import BSpline

    r = _rng()
    year = np.sort(r.choice(np.arange(800, 2000), 300, replace=False))
    B = BSpline.design_matrix(
        year, np.r_[[799] * 3, np.linspace(799, 2001, 14), [2001] * 3], 3
    ).toarray()
    y = r.normal(105 + 4 * np.sin(year / 150), 6).round().astype(int)
    with pm.Model(coords={"year": year}) as m:
        w = pm.GaussianRandomWalk(
            "w", sigma=pm.HalfNormal("tau", 3), init_dist=pm.Normal.dist(0, 5), shape=B.shape[1]
        )
        mu = pm.Deterministic(
            "mu", pm.Normal("a", 100, 10) + pm.math.dot(np.asfortranarray(B), w.T), dims="year"
        )
        pm.Normal("y", mu, pm.Exponential("sigma", 1), observed=y, dims="year")
    return m


def _prophet(prior, multiplicative):
    r = _rng()
    dates = pd.date_range("2010", periods=144, freq="MS")
    t, s = np.linspace(0, 1, 144), np.linspace(0, 0.8, 9)[1:]
    F = np.column_stack(
        [f(2 * np.pi * k * dates.dayofyear / 365.25) for k in (1, 2, 3) for f in (np.sin, np.cos)]
    )
    y = r.normal((0.2 + 0.6 * t) * (1 + 0.2 * F[:, 0]), 0.02)
    with pm.Model(coords={"date": dates}) as m:
        t = pm.Data("t", t, dims="date")
        A, delta = t[:, None] > s, prior("delta", 0, 0.1, shape=8)
        trend = (
            (pm.Normal("k", 0, 1) + pt.dot(A, delta)) * t
            + pm.Normal("m", 0, 5)
            + pt.dot(A, -s * delta)
        )
        season = pm.Data("F", F) @ pm.Normal("beta", 0, 0.1, shape=6)
        mu = trend * (1 + season) if multiplicative else trend + season
        pm.Normal(
            "y",
            mu,
            pm.HalfNormal("sigma", 0.1),
            observed=pm.Data("out", y, dims="date"),
            dims="date",
        )
    return m


def prophet_additive():
    """Laplace changepoints plus Fourier seasonality."""
    return _prophet(pm.Laplace, False)


def prophet_multiplicative():
    """Normal changepoints times Fourier seasonality."""
    return _prophet(pm.Normal, True)


def multi_outcome():
    """Three correlated outcomes with an LKJ residual covariance."""
    r = _rng()
    X = r.normal(size=(80, 2))
    Y = pd.DataFrame(
        X @ r.normal(size=(2, 3)) + r.normal(size=(80, 3)) + r.normal(size=(80, 1)),
        columns=list("uvw"),
    )
    with pm.Model(coords={"outcome": Y.columns, "x": ["p", "q"], "obs": Y.index}) as m:
        chol, _, _ = pm.LKJCholeskyCov("L", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
        mu = pm.Data("X", X, dims=("obs", "x")) @ pm.Normal("B", 0, 2, dims=("x", "outcome"))
        pm.MvNormal(
            "y",
            mu,
            chol=chol,
            observed=pm.Data("out", Y, dims=("obs", "outcome")),
            dims=("obs", "outcome"),
        )
    return m


def _slopes(centred):
    r = _rng()
    g = pd.Categorical(r.choice([f"cafe{i}" for i in range(15)], 150))
    x = r.random(150) < 0.5
    y = r.normal(r.normal(3.5, 1, 15)[g.codes] + r.normal(-1, 0.5, 15)[g.codes] * x, 0.5)
    with pm.Model(coords={"cafe": pd.CategoricalIndex(g.categories), "effect": ["a", "b"]}) as m:
        chol, _, _ = pm.LKJCholeskyCov("L", n=2, eta=2, sd_dist=pm.Exponential.dist(1, shape=2))
        mu = pm.Normal("mu", [5, -1], [2, 0.5], dims="effect")
        if centred:
            ab = pm.MvNormal("ab", mu, chol=chol, dims=("cafe", "effect"))
        else:
            ab = pm.Deterministic(
                "ab",
                mu + (chol @ pm.Normal("z", dims=("effect", "cafe"))).T,
                dims=("cafe", "effect"),
            )
        i, x = pm.Data("i", g.codes), pm.Data("x", x)
        pm.Normal(
            "y", ab[i, 0] + ab[i, 1] * x, pm.Exponential("sigma", 1), observed=pm.Data("out", y)
        )
    return m


def slopes_centred():
    """Centred LKJ varying slopes, indexed by int8 codes."""
    return _slopes(True)


def slopes_noncentred():
    """Non-centred LKJ varying slopes, indexed by int8 codes."""
    return _slopes(False)


def instrumental_variables():
    """Treatment and outcome as one bivariate Normal."""
    r = _rng()
    z, u = r.normal(size=(2, 200))
    t = r.normal(z + u)
    y = r.normal(0.5 * t + u)
    with pm.Model() as m:
        a, b = pm.Normal("a", 0, 2, shape=2), pm.Normal("b", 0, 2, shape=2)
        chol, _, _ = pm.LKJCholeskyCov("L", n=2, eta=2, sd_dist=pm.HalfCauchy.dist(2, shape=2))
        pm.Deterministic("cov", chol @ chol.T)
        pm.MvNormal(
            "ty",
            pt.stack([a[0] + a[1] * z, b[0] + b[1] * t], axis=1),
            chol=chol,
            observed=np.c_[t, y],
        )
    return m


def regression_discontinuity():
    """A jump at a known income, in unscaled float32 currency."""
    r = _rng()
    x = r.uniform(2e4, 8e4, 200).astype("f4")
    y = r.normal(0.3 * x + 2000 * (x > 5e4), 1500).astype("f4")
    with pm.Model() as m:
        x, b = pm.Data("x", x), pm.Normal("b", 0, 1e4, shape=4)
        mu = b[0] + b[1] * x + b[2] * x**2 + pt.switch(x > 5e4, b[3], 0)
        pm.Normal("y", mu, pm.HalfNormal("sigma", 5000), observed=pm.Data("out", y))
    return m


def interrupted_time_series():
    """Zero-sum months and a truncated trend, with timezone-aware dates."""
    r = _rng()
    d = pd.date_range("2015", periods=72, freq="MS", tz="Europe/London")
    y = r.normal(40000 + 30 * np.arange(72) + 4000 * np.cos(d.month / 2), 1500).round()
    with pm.Model(coords={"date": d, "month": d.month_name()[:12]}) as m:
        season = pm.ZeroSumNormal("season", 3000, dims="month")
        mu = pm.Normal("a", 40000, 10000) + pm.TruncatedNormal("trend", 0, 50, lower=0) * pm.Data(
            "t", np.arange(72), dims="date"
        )
        mu += season[pm.Data("mo", d.month.to_numpy(), dims="date") - 1]
        pm.Normal(
            "y",
            mu,
            pm.HalfNormal("sigma", 2000),
            observed=pm.Data("out", y, dims="date"),
            dims="date",
        )
    return m


def anova():
    """Two-way zero-sum ANOVA, with pd.cut intervals as labels."""
    r = _rng()
    age, arm = pd.cut(r.uniform(20, 80, 120), 4), r.integers(3, size=120)
    with pm.Model(coords={"age": age.categories, "arm": ["z", "a", "m"]}) as m:
        a = pm.ZeroSumNormal("a", pm.HalfNormal("sa", 1), dims="age")
        b = pm.ZeroSumNormal("b", pm.HalfNormal("sb", 1), dims="arm")
        ab = pm.ZeroSumNormal("ab", pm.HalfNormal("sab", 1), n_zerosum_axes=2, dims=("age", "arm"))
        i, j = pm.Data("i", age.codes), pm.Data("j", arm)
        pm.Normal(
            "y",
            pm.Flat("mu") + a[i] + b[j] + ab[i, j],
            pm.HalfNormal("sigma", 2),
            observed=pm.Data("out", r.normal(age.codes + arm)),
        )
    return m


def panel_multiindex():
    """Two-way fixed effects on rows labelled by a shuffled MultiIndex."""
    r = _rng()
    ix = pd.MultiIndex.from_product([list("dcbae"), range(2000, 2008)], names=["firm", "yr"])[
        r.permutation(40)
    ]
    with pm.Model(
        coords={
            "obs": ix,
            "unit": ix.levels[0],
            "period": pd.period_range("2000", periods=8, freq="Y"),
        }
    ) as m:
        mu = (
            pm.Normal("u", 0, 3, dims="unit")[ix.codes[0]]
            + pm.Normal("v", 0, 3, dims="period")[ix.codes[1]]
        )
        pm.Normal(
            "y",
            pm.Deterministic("mu", mu, dims="obs"),
            pm.HalfNormal("sigma"),
            observed=pd.Series(r.normal(ix.codes[0]), ix),
            dims="obs",
        )
    return m


def imputation():
    """Missing predictors and missing responses, both imputed."""
    r = _rng()
    x = r.normal(size=60)
    y = r.normal(1 + 2 * x)
    x[::7], y[3::11] = np.nan, np.nan
    with pm.Model(coords={"obs": range(60)}) as m:
        xi = pm.Normal(
            "x", pm.Normal("mx", 0, 2), pm.Exponential("sx", 1), observed=pd.Series(x), dims="obs"
        )
        pm.Normal(
            "y",
            pm.Normal("a", 0, 3) + pm.Normal("b", 0, 3) * xi,
            pm.Exponential("sigma", 1),
            observed=y,
            dims="obs",
        )
    return m


def bym2():
    """BYM2 on a 6 by 6 lattice with a Gaussian response."""
    r = _rng()
    xy = np.indices((6, 6)).reshape(2, -1).T
    W = (np.abs(xy[:, None] - xy).sum(-1) == 1).astype(int)
    with pm.Model(coords={"area": [f"E{i:03}" for i in range(36)]}) as m:
        phi, theta = pm.ICAR("phi", W=W, dims="area"), pm.Normal("theta", dims="area")
        rho = pm.Beta("rho", 0.5, 0.5)
        mix = pm.Deterministic(
            "mix", pt.sqrt(1 - rho) * theta + pt.sqrt(rho / 0.55) * phi, dims="area"
        )
        pm.Normal(
            "y",
            pm.Normal("a", 0, 2) + pm.HalfNormal("s", 1) * mix,
            0.3,
            observed=r.normal(xy.sum(1) / 4, 0.4),
            dims="area",
        )
    return m


def ar_errors():
    """Regression with AR(1) errors, written on lagged residuals."""
    from scipy.signal import lfilter

    r = _rng()
    x = r.normal(size=120)
    y = 1 + 2 * x + lfilter([1], [1, -0.7], r.normal(size=120))
    with pm.Model() as m:
        mu = pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * x
        rho, s = pm.Uniform("rho", -1, 1), pm.HalfNormal("sigma", 2)
        pm.Normal("y0", mu[0], s / pt.sqrt(1 - rho**2), observed=y[0])
        pm.Normal("y", mu[1:] + rho * (y[:-1] - mu[:-1]), s, observed=y[1:])
    return m


def ar2_observed():
    """An observed AR(2) with a constant and Normal coefficients."""
    from scipy.signal import lfilter

    y = lfilter([1], [1, -0.5, -0.2], _rng().normal(1, 1, 150))
    with pm.Model(coords={"t": pd.to_timedelta(np.arange(150), "h")}) as m:
        pm.AR(
            "y",
            pm.Normal("rho", 0, 1, shape=3),
            sigma=pm.HalfNormal("sigma", 2),
            constant=True,
            init_dist=pm.Normal.dist(0, 10),
            observed=y,
            dims="t",
        )
    return m


def gp_conditional():
    """A marginal GP with a conditional at 40 new inputs."""
    r = _rng()
    X = r.uniform(0, 10, (50, 1))
    with pm.Model() as m:
        gp = pm.gp.Marginal(
            cov_func=pm.HalfNormal("eta", 2) ** 2 * pm.gp.cov.ExpQuad(1, pm.Gamma("ell", 2, 1))
        )
        gp.marginal_likelihood(
            "y", X=X, y=r.normal(np.sin(X[:, 0]), 0.3), sigma=pm.HalfNormal("sigma", 1)
        )
        gp.conditional("f_new", np.linspace(0, 12, 40)[:, None])
    return m


def media_mix():
    """Geometric adstock and logistic saturation on three channels."""
    r = _rng()
    X = r.gamma(1, 0.3, (104, 3)) * (r.random((104, 3)) < 0.7)
    lags = np.stack([np.r_[np.zeros((k, 3)), X[: 104 - k]] for k in range(6)])
    y = r.normal(
        1 + np.tanh((lags * 0.5 ** np.arange(6)[:, None, None]).sum(0)) @ [1, 0.5, 0.2], 0.1
    )
    with pm.Model(
        coords={
            "channel": ["tv", "radio", "web"],
            "week": pd.date_range("2022", periods=104, freq="W").date,
        }
    ) as m:
        w = pm.Beta("alpha", 1, 3, dims="channel") ** np.arange(6)[:, None]
        stock = (lags * (w / w.sum(0))[:, None]).sum(0) * pm.Gamma("lam", 3, 1, dims="channel")
        part = pm.Deterministic(
            "part",
            pm.HalfNormal("beta", 2, dims="channel") * (1 - pt.exp(-stock)) / (1 + pt.exp(-stock)),
            dims=("week", "channel"),
        )
        pm.Normal(
            "y",
            pm.Normal("a", 0, 2) + part.sum(1),
            pm.HalfNormal("sigma", 1),
            observed=y,
            dims="week",
        )
    return m


def two_groups():
    """Two-group comparison with uniform scales, an effect size and boolean labels."""
    r = _rng()
    g = r.integers(2, size=60).astype("uint8")
    with pm.Model(coords={"treated": [False, True]}) as m:
        mu, sd = pm.Normal("mu", 100, 20, dims="treated"), pm.Uniform("sd", 0.1, 10, dims="treated")
        i = pm.Data("i", g)
        pm.Normal("y", mu[i], sd[i], observed=pm.Data("out", r.normal(100 + g, 1 + g)))
        pm.Deterministic("effect", (mu[1] - mu[0]) / pt.sqrt((sd**2).mean()))
    return m


def _frame():
    r = _rng()
    d = pd.DataFrame(
        {"x": r.normal(size=150), "days": r.integers(10, size=150), "flag": r.random(150) < 0.5},
        index=r.permutation(150) + 1000,
    )
    g = r.integers(12, size=150)
    d["g"], d["arm"] = (
        300 + g,
        pd.Categorical(r.choice(["lo", "mid", "hi"], 150), ["lo", "mid", "hi"], ordered=True),
    )
    d["site"] = pd.array(r.choice(list("pqrst"), 150), dtype="string")
    d["y"] = r.normal(250 + r.normal(0, 20, 12)[g] + r.normal(10, 5, 12)[g] * d.days + 10 * d.x, 20)
    return d


def _bambi(*formulas, data=None, **options):
    return bambi.Model(bambi.Formula(*formulas), _frame() if data is None else data, **options)


def bambi_interaction():
    """Ordered-categorical and boolean interactions."""
    return _bambi("y ~ x * arm + flag * days")


def bambi_splines():
    """A bs() basis beside a scaled column."""
    return _bambi("y ~ bs(x, df=6) + scale(days)")


def bambi_slopes():
    """Varying intercepts and slopes by an integer identifier."""
    return _bambi("y ~ days + (days|g)", categorical="g")


def bambi_crossed():
    """A categorical slope by group, crossed with a string-typed site."""
    return _bambi("y ~ 0 + arm + (0 + arm|g) + (1|site)")


def bambi_distributional():
    """A log-linear sigma."""
    return _bambi("y ~ x + days", "sigma ~ x + arm")


def bambi_nullable():
    """Nullable dtypes, with missing rows dropped."""
    d = _frame().convert_dtypes()
    d.loc[d.index[:5], "x"] = pd.NA
    return _bambi("y ~ x + days + site", data=d, dropna=True)
