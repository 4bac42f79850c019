"""Erasing rows: the result is a model that never saw them, or a refusal that changes nothing."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from sklearn.datasets import load_digits, load_iris

from clair_nb import ContinualClassifier
from clair_nb.cli import main

X, Y = load_iris(return_X_y=True)
pytestmark = pytest.mark.filterwarnings(
    "ignore:Values of", "ignore:Nothing is learnt", "ignore:.*the model has not learnt"
)


def people(rng):
    """Wild scales, gaps, rare towns, and a town, a class and a column that the first rows alone have."""
    n, few, width = rng.integers(90, 300), rng.integers(1, 6), rng.choice([2, 6, 70])
    y = rng.choice(["stay", "go", "wait"], n).astype(object)
    x = rng.normal(size=(n, width)) + (y == "go")[:, None] + rng.choice([0, 1e4], width)
    x[rng.random(x.shape) < rng.choice([0, 0.02]) * (np.arange(width) < 2)] = np.nan
    frame = pd.DataFrame(x * 10.0 ** rng.integers(-3, 4, width)).add_prefix("x")
    towns = rng.choice(["bath", "york", "hull"], n).astype(object)
    towns[:few], odd = "nether wallop", rng.choice(np.arange(10, n), rng.choice([0, 0, 1, 4]))
    towns[odd] = rng.choice(["ely", "rye", ""], len(odd))
    y[: rng.integers(few + 1)] = "whistleblower"
    bonus = np.where(np.arange(n) < rng.integers(few + 1), rng.normal(size=n), np.nan)
    return (
        frame.assign(town=towns, bonus=bonus),
        y,
        (np.arange(n) < few) | (rng.random(n) < rng.choice([0, 0.1])),
    )


def taught(x, y, lesson_of, chosen=True, **options):
    clf = ContinualClassifier(**options)
    for lesson in np.unique(lesson_of):
        if (rows := chosen & (lesson_of == lesson)).any():
            clf.learn(x[rows], y[rows], new_only=True)
    return clf


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**32 - 1))
@example(seed=96)  # a column whose scatter rounds to under zero
def test_erasing_equals_never_learning(tmp_path_factory, seed):
    frame, y, leaving = people(rng := np.random.default_rng(seed))
    lesson_of, path = np.arange(len(y)) * rng.integers(1, 4) // len(y), tmp_path_factory.mktemp("erase") / "m"
    taught(frame, y, lesson_of).save(path)
    clf, never = ContinualClassifier.load(path), taught(frame, y, lesson_of, ~leaving)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for rows in np.array_split(rng.permutation(np.flatnonzero(leaving)), min(2, leaving.sum())):
            clf.erase(frame.iloc[rows], y[rows])
    clf.save(path)
    assert b"wallop" not in path.read_bytes() and b"whistle" not in path.read_bytes()
    assert [*clf.lessons_.values()] == [*never.lessons_.values()]
    if any("counted otherwise" in str(each.message) for each in said):
        assert frame.town.isin(["ely", "rye", ""]).any()
    else:
        np.testing.assert_allclose(clf.predict_proba(frame), never.predict_proba(frame), atol=1e-8, rtol=0)


def test_nothing_in_the_file_can_confirm_a_guess(tmp_path):
    x, y = load_digits(return_X_y=True)
    x, y, stays = x[:30], y[:30] % 3, np.arange(30) > 3
    clf = taught(x, y, np.arange(30) % 2)
    clf.seal(list(clf.lessons_), "all").erase(x[~stays], y[~stays]).save(tmp_path / "erased")
    ContinualClassifier().learn(x[stays], y[stays], "all", new_only=True).save(tmp_path / "never")
    erased, never = load_file(tmp_path / "erased"), load_file(tmp_path / "never")
    for key in "0.rows", "0.tally", "0.counts":
        np.testing.assert_array_equal(erased[key], never[key])
    assert np.linalg.matrix_rank(erased["0.scatter"]) == 26 - 3
    ours, theirs = (
        ContinualClassifier.load(tmp_path / name)._model.lessons[0] for name in ("erased", "never")
    )
    assert ours.contents == theirs.contents


@pytest.mark.parametrize("rows", [20, 50, 300])
def test_through_a_network_up_to_its_rounding(rows):
    x, y = load_digits(return_X_y=True)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Linear(64, 48), torch.nn.ReLU())
    x, y, stays = x[:rows] / 7, y[:rows] % 4, np.arange(rows) != 3
    clf = taught(x, y, np.zeros(rows), backbone=network).erase(x[~stays], y[~stays])
    never = taught(x, y, np.zeros(rows), stays, backbone=network)
    np.testing.assert_allclose(clf.predict_proba(x), never.predict_proba(x), atol=1e-5)
    assert clf.lessons_ == never.lessons_


def test_correcting_a_label_and_a_row_that_came_twice():
    wrong = np.where(np.arange(150) == 7, 2, Y)
    clf = ContinualClassifier().learn(X[np.r_[:150, 0, 0]], wrong[np.r_[:150, 0, 0]], new_only=True)
    with pytest.raises(ValueError, match="row 2. It was learnt under another label"):
        clf.erase(X[[0, 7]], Y[[0, 7]])
    with pytest.raises(ValueError, match="1 of 4 row.*or not so often"):
        clf.erase(X[[0] * 4], Y[[0] * 4])
    clf.erase(X[[0, 7, 0]], wrong[[0, 7, 0]]).learn(X, Y, new_only=True)
    np.testing.assert_allclose(
        clf.predict_proba(X), ContinualClassifier().fit(X, Y).predict_proba(X), atol=1e-10
    )


@pytest.mark.parametrize("boundary", ["linear", "curved"])
def test_a_whole_lesson_needs_no_keys_and_the_calibration_goes(boundary):
    clf = ContinualClassifier(boundary=boundary).learn(X[::3], Y[::3], "a").learn(X[1::3], Y[1::3], "b")
    with pytest.warns(UserWarning, match="calibration is stale"):
        clf.calibrate(X[2::3], Y[2::3]).erase(X[::3][::-1], Y[::3][::-1])
    assert (list(clf.lessons_), clf.calibration_) == (["b"], "stale")


def test_what_cannot_be_exact_is_refused_and_changes_nothing():
    typo, towns = X.copy(), pd.DataFrame({"size": np.sqrt(np.arange(150)), "town": ["ely"] + ["bath"] * 149})
    typo[0, 1], halves = 1e9, np.arange(150) // 75
    with pytest.warns(UserWarning, match="can no longer be erased"):
        sealed = (sealed := taught(towns, Y, halves)).seal(list(sealed.lessons_), "all")
    for message, clf, x in [
        ("only lessons learnt with new_only=True are erasable", ContinualClassifier().fit(X, Y), X),
        ("boundary is curved", taught(X, Y, halves, boundary="curved"), X),
        ("far out in the column '1'", taught(typo, Y, halves), typo),
        ("has not learnt it", taught(X, Y, halves), X + 1e-9),
        ("sealed from lessons that dropped rare values", sealed, towns),
    ]:
        before = clf._model
        with pytest.raises(ValueError, match=message):
            clf.erase(x[:2], Y[:2])
        assert clf._model is before


def test_other_rows_rare_values_are_not_vouched_for():
    frame = pd.DataFrame({"size": np.sqrt(np.arange(99)), "town": ["ely"] * 3 + ["rye"] + ["bath"] * 95})
    clf = taught(frame, y := np.arange(99) % 2, np.zeros(99))
    with pytest.warns(UserWarning, match="The rows are gone.*rare values of 'town'"):
        clf.erase(frame[:1], y[:1])
    assert clf.erase(frame[1:4], y[1:4]).class_count_.sum() == 95
    never = ContinualClassifier().fit(frame[4:], y[4:])
    np.testing.assert_allclose(clf.predict_proba(frame), never.predict_proba(frame), atol=1e-8)


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"email": [f"p{i}@example.org" for i in range(80)], "mass": rng.normal(size=80)})
    table = table.assign(shop=rng.choice(["a", "b"], 80), label=["secret", *rng.choice(["u", "v"], 79)])
    for name, rows in {"all": table, "one": table[:1], "rest": table[1:]}.items():
        rows.to_csv(f"{name}.csv", index=False)
    for words in "learn m all.csv --new-only", "learn never rest.csv", "erase m one.csv":
        assert main(words.split()) == 0
    assert "Erased 1 example. m has 79 examples of 2 classes" in capsys.readouterr().out
    after = (tmp_path / "m").read_bytes()
    assert (
        main(["erase", "m", "one.csv"]) and (tmp_path / "m").read_bytes() == after and b"secret" not in after
    )
    assert main(["erase", "never", "one.csv"]) and "learnt with --new-only" in capsys.readouterr().err
    found, expected = (ContinualClassifier.load(name).predict_proba("rest.csv") for name in ("m", "never"))
    np.testing.assert_allclose(found, expected, atol=1e-10)
