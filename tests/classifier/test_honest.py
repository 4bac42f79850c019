"""Answers that must not be surer than the data allows, or depend on what should not matter."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits, load_iris, make_moons

from clair_nb import ContinualClassifier

X, Y = load_iris(return_X_y=True)
boundaries = pytest.mark.parametrize("boundary", ["linear", "curved"])


def wide(rows, seed=0):
    """Three classes among 150 correlated features."""
    rng, y = np.random.default_rng(seed), np.arange(rows) % 3
    mixing = rng.normal(size=(150, 150)) / np.arange(1, 151)[:, None] ** 0.5
    return rng.normal(size=(rows, 150)) @ mixing + 0.35 * rng.normal(size=(3, 150))[y], y


@pytest.mark.parametrize("rows", [90, 180])
@pytest.mark.parametrize("kind", ["one", "a tenth", "nearly a tenth", "one class", "all thrice"])
def test_repeated_rows_change_little(rows, kind):
    x, y = wide(1500)
    again = {"one": [5], "one class": np.r_[:rows:3], "all thrice": np.r_[:rows, :rows]}
    at = np.r_[:rows, again.get(kind, np.r_[:rows:10])]
    jitter = np.random.default_rng(0).normal(size=(len(at), 150)) * 1e-3 * kind.startswith("nearly")
    once = ContinualClassifier(priors="uniform").learn(x[:rows], y[:rows])
    twice = ContinualClassifier(priors="uniform").learn(x[at] + jitter, y[at])
    p = twice.predict_proba(x[rows:])
    right, sure = p.argmax(axis=1) == y[rows:], p.max(axis=1) > 0.99
    assert right.mean() > once.score(x[rows:], y[rows:]) - 0.02
    assert (sure & ~right).sum() <= 0.03 * sure.sum()
    assert 0.8 < np.median(twice.uncertainty(x[rows:])) < 1.3


def test_curved_is_not_sure_on_skewed_amounts():
    """Claims: most are zero, the others span decades, and no row is ever 99% safe."""
    rng = np.random.default_rng(0)
    size, active = rng.lognormal(0, 1.5, (4000, 1)), rng.random((4000, 8)) < rng.beta(0.3, 0.3, (4000, 1))
    x = active * size * rng.lognormal(0, 0.3, (4000, 8))
    y = rng.random(4000) < 0.1 + 0.4 * active.all(axis=1)
    linear, curved = (ContinualClassifier(boundary=b).fit(x[:2500], y[:2500]) for b in ("linear", "curved"))
    assert (curved.predict_proba(x[2500:]).max(axis=1) > 0.99).mean() < 0.005
    assert curved.score(x[2500:], y[2500:]) > linear.score(x[2500:], y[2500:]) - 0.01


@boundaries
@pytest.mark.parametrize("priors", ["empirical", {0: 1, 1: 9}])
def test_a_row_with_no_cells_gets_the_priors(boundary, priors):
    x, y = make_moons((400, 100), noise=0.1, random_state=0)
    frame = pd.DataFrame(x, columns=["u", "v"]).assign(shop=np.where(y ^ (np.arange(500) % 9 == 0), "a", "b"))
    clf = ContinualClassifier(boundary=boundary, priors=priors).fit(frame, y)
    empty = pd.DataFrame({"u": [np.nan, 0], "v": [np.nan, 0], "shop": ["", "a"]})
    expected = [0.8, 0.2] if priors == "empirical" else [0.1, 0.9]
    np.testing.assert_allclose(clf.predict_proba(empty)[0], expected, atol=1e-9)


def test_an_empty_column_gives_about_the_model_without_it():
    clf, narrow = (ContinualClassifier(shrinkage=1e-6).fit(x, Y) for x in (X, X[:, :2]))
    gappy = np.where([0, 0, 1, 1], np.nan, X)
    assert np.abs(clf.predict_proba(gappy) - narrow.predict_proba(X[:, :2])).max() < 0.05


@pytest.mark.parametrize("held", [np.r_[1:300], np.r_[:100], np.r_[200:450], np.r_[100:200, 300:400]])
def test_calibrating_on_learnt_rows_is_refused(held):
    x, y = load_digits(return_X_y=True)
    clf = ContinualClassifier(shrinkage=0.1)
    clf.learn(x[:150], y[:150], "may").learn(x[150:300], y[150:300], "june")
    with pytest.raises(ValueError, match="The lesson '(may|june)' holds many of these rows"):
        clf.calibrate(x[held], y[held])
    assert clf.calibration_ == "none"


def test_rows_that_are_equal_by_chance_do_calibrate():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.choice(list("abc"), 900, p=[0.7, 0.2, 0.1]) for name in "uvw"})
    y = (frame.u == "a") ^ (rng.random(900) < 0.2)
    assert (
        ContinualClassifier().fit(frame[:600], y[:600]).calibrate(frame[600:], y[600:]).calibration_
        == "fresh"
    )


@pytest.mark.parametrize(
    ("name", "first", "second", "merged"),
    [
        ("priors", "uniform", "empirical", "uniform"),
        ("priors", {0: 1, 1: 2}, {1: 2, 2: 5}, {0: 1, 1: 2, 2: 5}),
        ("shrinkage", None, 0.5, 0.5),
        ("priors", "uniform", {0: 1, 1: 2, 2: 3}, None),
        ("priors", {0: 1, 1: 2}, {1: 3, 2: 5}, None),
        ("shrinkage", 0.1, 0.5, None),
    ],
)
def test_a_merge_has_the_same_settings_in_either_order(name, first, second, merged):
    a = ContinualClassifier(**{name: first}).learn(X[:70], Y[:70])
    b = ContinualClassifier(**{name: second}).learn(X[70:], Y[70:])
    if merged is None:
        for ours, theirs in (a, b), (b, a):
            with pytest.raises(ValueError, match=f"disagree on {name}"):
                ours.merge(theirs)
    else:
        assert getattr(a.merge(b), name) == merged
        np.testing.assert_array_equal(a.merge(b).predict_proba(X), b.merge(a).predict_proba(X))


@pytest.mark.parametrize(
    "remove",
    [
        lambda clf: clf.forget("b"),
        lambda clf: clf.learn(X[100:], ["x"] * 50, "b", replace=True, new_only=True),
        lambda clf: clf.erase(X[100:], ["secret"] * 50),
    ],
)
def test_a_class_that_goes_leaves_the_priors(tmp_path, remove):
    priors = {"x": 1, "y": 2, "secret": 3, "to come": 4}
    clf = ContinualClassifier(priors=priors).learn(X[:100], ["x", "y"] * 50, "a", new_only=True)
    remove(clf.learn(X[100:], ["secret"] * 50, "b", new_only=True)).save(tmp_path / "m")
    assert b"secret" not in (tmp_path / "m").read_bytes() and "secret" in priors
    assert ContinualClassifier.load(tmp_path / "m").priors == {"x": 1, "y": 2, "to come": 4}


def test_choosing_a_mixture_needs_little_memory_for_each_class():
    rng, y = np.random.default_rng(0), np.arange(2000) % 400
    x = rng.normal(size=(400, 3, 8))[y, rng.integers(3, size=2000)] * 1.5 + rng.normal(size=(2000, 8))
    clf = ContinualClassifier(boundary="curved").learn(x, y)
    tracemalloc.start()
    clf.predict(x[:1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150e6
