"""The classifier on tables of every shape, against scikit-learn, on log-loss as well as accuracy."""

import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, log_loss
from sklearn.model_selection import train_test_split
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from clair_nb import ContinualClassifier

REAL = {"mushrooms": "type", "credit": "default", "letterdata": "letter"}


def real(name):
    path = Path(os.environ.get("CLAIR_NB_DATA", ""), "tables", f"{name}.csv")
    if not path.exists():
        pytest.skip(f"needs tables/{name}.csv under $CLAIR_NB_DATA")
    frame = pd.read_csv(path)[:8200]
    return frame, frame.pop(REAL[name]).to_numpy()


def made(rows=1500, width=4, bias=(0, 0, 0), categories=0, effect=0.0, skewed=False):
    """Labels that follow a softmax of some numbers and, if there is one, a text column."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, width))
    frame, logits = pd.DataFrame(x).add_prefix("x"), 2 * x[:, : len(bias)] + bias
    if categories:
        k = rng.zipf(1.3, rows) % categories if skewed else rng.integers(categories, size=rows)
        frame["name"] = [f"v{value}" for value in k]
        logits += effect * rng.normal(size=(categories, len(bias)))[k]
    return frame, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def wide():
    x, y = datasets.make_blobs(200, n_features=600, cluster_std=40, random_state=0)
    return pd.DataFrame(x).add_prefix("x"), y


TABLES = {
    "categories": lambda: made(categories=8, effect=2),
    "rare values that matter": lambda: made(categories=400, effect=3),
    "a hundred categories": lambda: made(categories=100, effect=10),
    "rare values of noise": lambda: made(categories=400),
    "a long tail": lambda: made(categories=500, effect=2, skewed=True),
    "a long tail that names the class": lambda: made(categories=500, effect=100, skewed=True),
    "imbalance": lambda: made(rows=4000, bias=(7, 0, 0)),
    "wide": wide,
    "tiny": lambda: made(rows=60, bias=(0, 0), categories=3, effect=1),
    "breast cancer": lambda: datasets.load_breast_cancer(return_X_y=True, as_frame=True),
    **{name: lambda name=name: real(name) for name in REAL},
}


def split(*arrays):
    return train_test_split(*arrays, test_size=0.3, stratify=arrays[-1], random_state=0)


def judged(clf, x, y):
    return clf.score(x, y), log_loss(y, clf.predict_proba(x), labels=clf.classes_)


@pytest.mark.parametrize("name", TABLES)
def test_as_good_as_scikit_learn(name):
    frame, y = TABLES[name]()
    train, test, coded, test_coded, y, test_y = split(frame, pd.get_dummies(frame).astype(float), y)
    keep = ["name"] * ("name" in frame)  # the peers have every rare value too
    accuracy, loss = judged(ContinualClassifier(keep=keep).fit(train, y), test, test_y)
    logistic, discriminant = (
        judged(make_pipeline(StandardScaler(), peer).fit(coded, y), test_coded, test_y)
        for peer in (LogisticRegression(max_iter=300), LinearDiscriminantAnalysis())
    )
    noise = len(test_y) ** -0.5  # about one standard error of a log-loss, and two of an accuracy
    assert accuracy >= discriminant[0] - noise and loss <= discriminant[1] + 0.02 + noise
    gap = max(logistic[0] - discriminant[0], 0), max(discriminant[1] - logistic[1], 0)
    if name != "letterdata":  # where no shared covariance fits, and the peer loses as much
        gap = min(gap[0], 0.04), min(gap[1], 0.04)
    assert accuracy >= logistic[0] - gap[0] - noise and loss <= logistic[1] + gap[1] + 0.02 + noise


def test_mushrooms():
    train, test, y, test_y = split(*real("mushrooms"))
    assert (ContinualClassifier().fit(train, y).predict(test) != test_y).sum() <= 3


@pytest.mark.parametrize("coding", ["text", "0 and 1", "1 and 2", "standardised"])
def test_a_rare_value_that_settles_the_class_is_heard(coding):
    rows = [("none", "a", 0)] * 1000 + [("none", "b", 1)] * 990 + [("musty", "a", 1)] * 10
    frame = pd.DataFrame(rows, columns=["odour", "ring", "label"])
    y = frame.pop("label")
    if coding != "text":
        x = pd.get_dummies(frame).astype(float)
        frame = {"0 and 1": x, "1 and 2": x + 1, "standardised": (x - x.mean()) / x.std()}[coding]
    assert ContinualClassifier().fit(frame, y).score(frame, y) == 1


@pytest.mark.parametrize("names", [5, 120, 10**6])
def test_new_names_do_not_hide_small_classes(names):
    rng = np.random.default_rng(0)
    y = rng.choice(3, 700, p=[0.62, 0.18, 0.2])
    frame = pd.DataFrame(rng.normal(size=(700, 3)) + 1.5 * np.eye(3)[y]).add_prefix("x")
    named = frame.assign(
        name=[f"{k}/{rng.integers(names)}" if i < 400 else f"new{i}" for i, k in enumerate(y)]
    )
    without, with_names = (
        balanced_accuracy_score(
            y[400:], ContinualClassifier(keep=list(x)).fit(x[:400], y[:400]).predict(x[400:])
        )
        for x in (frame, named)
    )
    assert with_names >= without > 0.65


def test_rare_values_alone_and_in_lessons():
    k = np.random.default_rng(0).integers(200, size=500)
    frame, y = pd.DataFrame({"postcode": [f"p{i}" for i in k]}), k % 3
    whole = ContinualClassifier(keep=["postcode"]).fit(frame, y)
    parts = clone(whole).learn(frame[300:], y[300:]).learn(frame[:300], y[:300])
    assert whole.score(frame, y) == 1
    np.testing.assert_allclose(parts.predict_proba(frame), whole.predict_proba(frame), atol=1e-9)
    unseen = whole.predict_proba(pd.DataFrame({"postcode": ["elsewhere"]}))
    np.testing.assert_allclose(unseen[0], np.bincount(y) / 500, atol=0.01)


def test_classes_that_lean_towards_their_neighbours_are_not_too_sure():
    """As sentence features do. One shared covariance makes them seem far apart."""
    rng, y = np.random.default_rng(0), np.arange(6000) % 60
    centres, lean = 0.8 * rng.normal(size=(60, 150)), 0.65 * rng.random((6000, 1)) ** 4
    x = centres[y] + lean * (centres[(y + rng.integers(1, 3, 6000)) % 60] - centres[y])
    x += rng.normal(size=x.shape)
    clf = ContinualClassifier().fit(x[:4200], y[:4200])
    p = clf.predict_proba(x[4200:])
    wrong = p.argmax(axis=1) != y[4200:]
    assert wrong.mean() > 0.03 and (p.max(axis=1)[wrong] >= 0.99).mean() < 0.02
    assert abs(p.max(axis=1).mean() - (1 - wrong.mean())) < 0.03


@pytest.mark.hub
def test_banking_questions_are_not_too_sure():
    """From ten examples of each intent, release 0.1 had a log-loss near 3."""
    pytest.importorskip("transformers")
    if not (path := Path(os.environ.get("CLAIR_NB_DATA", ""), "banking77/train.csv")).exists():
        pytest.skip("needs banking77/train.csv under $CLAIR_NB_DATA")
    intents = pd.read_csv(path).sample(frac=1, random_state=0).groupby("category")
    train, test = intents.head(10), intents.tail(3)
    accuracy, loss = judged(ContinualClassifier().learn(train.text, train.category), test.text, test.category)
    assert accuracy > 0.75 and loss < 1.1


def test_curved_boundaries_read_letters():
    train, test, y, test_y = split(*real("letterdata"))
    accuracy, loss = judged(ContinualClassifier(boundary="curved").fit(train, y), test, test_y)
    assert accuracy > 0.94 and loss < 0.2


def test_a_wide_short_table_needs_no_square_matrix():
    x, y = datasets.make_blobs(100, n_features=8000, cluster_std=30, random_state=0)
    tracemalloc.start()
    try:
        assert ContinualClassifier().fit(x[:80], y[:80]).score(x[80:], y[80:]) == 1
        assert tracemalloc.get_traced_memory()[1] < 100e6  # one 8,000 x 8,000 matrix is 512 MB
    finally:
        tracemalloc.stop()


def test_declared_classes_get_a_column(tmp_path):
    x, y = datasets.load_iris(return_X_y=True)
    clf = ContinualClassifier(priors={0: 1, 2: 1}).partial_fit(x[y != 1], y[y != 1], classes=[0, 1, 2])
    clf.save(tmp_path / "m")
    for each in clf, ContinualClassifier.load(tmp_path / "m"):
        p = each.predict_proba(x)
        assert p.shape == (150, 3) and not p[:, 1].any() and each.class_count_.tolist() == [50, 0, 50]
        assert each.score(x[y != 1], y[y != 1]) == 1
    clf.set_params(priors="empirical").partial_fit(x[y == 1], y[y == 1])
    np.testing.assert_allclose(
        clf.predict_proba(x), ContinualClassifier().fit(x, y).predict_proba(x), atol=1e-9
    )
    rest = OneVsRestClassifier(ContinualClassifier()).partial_fit(x[:100], y[:100], [0, 1, 2])
    assert rest.score(x[:100], y[:100]) == 1
    with pytest.raises(ValueError, match="all text or all numbers"):
        clf.partial_fit(x, y, classes=["a"])


def test_one_long_label_does_not_pad_every_prediction():
    clf = ContinualClassifier().fit([[0.0], [1.0]], ["a", "b" * 1000])
    found = clf.predict(np.zeros((5000, 1)))
    assert found.nbytes <= 8 * 5000 and set(found) == {"a"}


def test_a_table_needs_no_torch(tmp_path):
    program = """
import sys, numpy as np
from clair_nb import ContinualClassifier
x = np.random.default_rng(0).normal(size=(200, 2))
y = x.prod(axis=1) > 0
clf = ContinualClassifier(boundary="curved").learn(x[:100], y[:100]).calibrate(x[100:], y[100:])
clf.save("model.clair")
ContinualClassifier.load("model.clair").predict_set(x)
assert "torch" not in sys.modules
"""
    root = str(Path(__file__).parents[2])
    subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=os.environ | {"PYTHONPATH": root}, check=True
    )
