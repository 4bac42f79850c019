"""Calibration: the promised rates, and that it never outlives the model that it was made for."""

import pickle

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_iris
from sklearn.exceptions import NotFittedError

from clair_nb import ContinualClassifier

X, Y = load_iris(return_X_y=True)


def calibrated():
    clf = ContinualClassifier().learn(X[::3], Y[::3], "a").learn(X[1::3], Y[1::3], "b")
    return clf.calibrate(X[2::3], Y[2::3])


@pytest.mark.parametrize("boundary", ["linear", "curved"])
def test_rates_hold_on_average(boundary):
    x, y = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    learnt, rest = np.split(rng.permutation(np.flatnonzero(y < 7)), [500])
    clf, rates = ContinualClassifier(boundary=boundary).fit(x[learnt], y[learnt]), []
    for _ in range(25):
        held, new = np.split(rng.permutation(rest), [199])
        sets = clf.calibrate(x[held], y[held]).predict_set(x[new])
        rates.append([sets[np.arange(len(new)), y[new]].mean(), clf.unfamiliar(x[new]).mean()])
    np.testing.assert_allclose(np.mean(rates, axis=0), [0.9, 0.05], atol=0.015)
    assert sets.dtype == bool and clf.unfamiliar(x[y >= 7]).mean() > 0.5
    wrong_unit = x[new] * np.where(np.arange(64) == 20, 1000, 1)
    assert clf.unfamiliar(wrong_unit[x[new, 20] > 0]).all()


def test_it_is_saved_and_survives_sealing(tmp_path):
    clf = calibrated()
    sets, flags = clf.predict_set(X), clf.unfamiliar(X)
    clf.seal(["a", "b"], "ab").save(tmp_path / "m")
    for other in ContinualClassifier.load(tmp_path / "m"), pickle.loads(pickle.dumps(clf)):
        assert other.calibration_ == "fresh"
        assert (other.predict_set(X) == sets).all() and (other.unfamiliar(X) == flags).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda clf: clf.learn(X[:5], Y[:5]),
        lambda clf: clf.partial_fit(X[:5], Y[:5]),
        lambda clf: clf.fit(X[::3], Y[::3]),
        lambda clf: clf.forget("a"),
        lambda clf: ContinualClassifier().learn(X[:5], Y[:5]).merge(clf),
    ],
)
def test_new_lessons_make_it_stale(change):
    clf = calibrated()
    with pytest.warns(UserWarning, match="calibration is stale"):
        clf = change(clf)
    assert clf.calibration_ == "stale"
    for use in clf.predict_set, clf.unfamiliar:
        with pytest.raises(ValueError, match="calibration is stale"):
            use(X)
    assert clf.calibrate(X[2::3], Y[2::3]).calibration_ == "fresh"


def test_a_new_setting_suspends_it(tmp_path):
    clf = calibrated().set_params(priors="uniform")
    clf.save(tmp_path / "m")
    assert (clf.calibration_, ContinualClassifier.load(tmp_path / "m").calibration_) == ("stale", "none")
    assert clf.set_params(priors="empirical").calibration_ == "fresh"


@pytest.mark.filterwarnings("ignore:The lessons have changed")
def test_a_forgotten_lesson_leaves_no_trace(tmp_path):
    calibrated().forget("b").save(tmp_path / "forgot")
    ContinualClassifier().learn(X[::3], Y[::3], "a").save(tmp_path / "never")
    assert (tmp_path / "forgot").read_bytes() == (tmp_path / "never").read_bytes()


def test_misuse_is_named_and_changes_nothing():
    clf = calibrated()
    before = clf.predict_set(X)
    wrong = {
        "learnt exactly these rows": lambda: clf.calibrate(X[::3], Y[::3]),
        "not on 7": lambda: clf.calibrate(X[:2], [0, 7]),
        "coverage must be": lambda: clf.predict_set(X, 90),
        "false_alarms must be": lambda: clf.unfamiliar(X, 0),
        "not calibrated": lambda: ContinualClassifier().fit(X, Y).predict_set(X),
    }
    for message, call in wrong.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(NotFittedError):
        ContinualClassifier().calibrate(X, Y)
    assert (clf.predict_set(X) == before).all()
    with pytest.warns(UserWarning, match="needs 99 calibration rows, not 50"):
        assert clf.predict_set(X, 0.99).all()
