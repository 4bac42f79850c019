"""Curved boundaries: what stays exact, and what they gain."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import make_blobs, make_moons
from sklearn.utils.estimator_checks import check_estimator

from clair_nb import ContinualClassifier

properties = settings(max_examples=4, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32 - 1)


def curved(**options):
    return ContinualClassifier(boundary="curved", **options)


def rings(seed):
    """Three rings, with wild scales, gaps and a text column, cut into uneven lessons."""
    rng = np.random.default_rng(seed)
    y, angle = rng.integers(3, size=400), rng.uniform(0, 2 * np.pi, 400)
    x = (1 + y[:, None]) * np.column_stack([np.cos(angle), np.sin(angle)]) + rng.normal(0, 0.1, (400, 2))
    x = (x + rng.choice([0, 1e5], 2)) * 10.0 ** rng.integers(-4, 4, 2)
    x[rng.random(x.shape) < rng.choice([0, 0.03])] = np.nan
    frame = pd.DataFrame(x, columns=["u", "v"]).assign(constant=0.1, shop=rng.choice(["a", "b", ""], 400))
    order = np.argsort(y) if rng.random() < 0.5 else rng.permutation(400)
    return frame, y, np.split(order, [rng.integers(1, 5), rng.integers(100, 200), rng.integers(250, 390)])


def taught(frame, y, pieces):
    clf = curved()
    for rows in pieces:
        clf.learn(frame.iloc[rows], y[rows], name=f"from {rows.min()}")
    return clf


def saved(clf, folder):
    clf.save(folder / "model.clair")
    return (folder / "model.clair").read_bytes()


@properties
@given(seeds)
def test_order_and_merging_change_no_bit(seed):
    frame, y, pieces = rings(seed)
    clf = taught(frame, y, pieces)
    assert clf.score(frame, y) > 0.85
    a, b = taught(frame, y, pieces[:3]), taught(frame, y, pieces[2:])
    for other in taught(frame, y, pieces[::-1]), b.merge(a):
        np.testing.assert_array_equal(other.predict_proba(frame), clf.predict_proba(frame))


@properties
@given(seed=seeds, which=st.integers(0, 3))
def test_forget_equals_never_learning(tmp_path_factory, seed, which):
    frame, y, pieces = rings(seed)
    clf, folder = taught(frame, y, pieces), tmp_path_factory.mktemp("forget")
    clf.predict(frame)
    clf.forget(f"from {pieces.pop(which).min()}")
    assert saved(clf, folder) == saved(taught(frame, y, pieces), folder)


@properties
@given(seed=seeds)
def test_shuffling_sealing_and_reloading_change_no_answer(tmp_path_factory, seed):
    frame, y, pieces = rings(seed)
    path = tmp_path_factory.mktemp("seal") / "model.clair"
    other = taught(frame[frame.columns[::-1]], y, [rows[::-1] for rows in pieces])
    other.seal(list(other.lessons_)[1:], "old").save(path)
    expected = taught(frame, y, pieces).predict_proba(frame)
    np.testing.assert_allclose(ContinualClassifier.load(path).predict_proba(frame), expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_check_estimator():
    check_estimator(curved())


def test_moons_in_batches_and_with_priors():
    x, y = make_moons(3000, noise=0.2, random_state=0)
    clf = curved().fit(x[:2100], y[:2100])  # three batches, clustered together
    assert clf.score(x[2100:], y[2100:]) > 0.955 > ContinualClassifier().fit(x, y).score(x, y) + 0.05
    p = clf.predict_proba(x[:50])
    tilted = clf.set_params(priors=dict(enumerate(clf.class_count_ * [1, 9]))).predict_proba(x[:50])
    np.testing.assert_allclose(tilted[:, 1] / tilted[:, 0], 9 * p[:, 1] / p[:, 0])


def test_flat_classes_get_exactly_the_linear_answers():
    x, y = make_blobs(600, n_features=4, cluster_std=6, random_state=0)
    np.testing.assert_array_equal(*(c.fit(x, y).predict_proba(x) for c in (curved(), ContinualClassifier())))


def test_a_category_is_still_heard():
    x, y = make_moons(800, noise=0.1, random_state=0)
    frame = pd.DataFrame(x, columns=["u", "v"]).assign(flag=np.where(np.arange(800) % 3, "no", "yes"))
    y = np.where(frame.flag == "yes", 2, y)
    assert curved().fit(frame[:500], y[:500]).score(frame[500:], y[500:]) > 0.98


@pytest.mark.parametrize(
    "x",
    [
        np.ones((60, 2)),
        np.arange(60.0)[:, None] % 2,
        np.column_stack([np.arange(60) % 4, np.full(60, np.nan)]),
        np.random.default_rng(0).normal(size=(60, 400)),
        pd.DataFrame({"text": list("abc") * 20}),
    ],
)
def test_awkward_lessons_give_probabilities(x):
    y = np.arange(60) % 2
    for clf in curved().fit(x, y), curved().learn(x[:1], y[:1]).learn(x[1:], y[1:]):
        np.testing.assert_allclose(clf.predict_proba(x).sum(axis=1), 1)


def test_boundaries_do_not_mix():
    x, y = make_moons(60, random_state=0)
    flat, bent = ContinualClassifier().fit(x, y), curved().fit(x[::2], y[::2])
    assert ContinualClassifier().merge(bent).boundary == "curved"
    with pytest.raises(ValueError, match="different boundaries"):
        flat.merge(bent)
    with pytest.raises(ValueError, match="boundary 'linear', and cannot change"):
        flat.set_params(boundary="curved").learn(x[:9], y[:9])
    with pytest.raises(ValueError, match="boundary must be one of"):
        ContinualClassifier(boundary="wavy").fit(x, y)
