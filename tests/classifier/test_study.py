"""Learning only what is new, learning on many workers, and reviewing labels."""

import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

from clair_nb import ContinualClassifier
from clair_nb.classifier.reviewing import review
from clair_nb.core._workers import spread

X, Y = load_digits(return_X_y=True)


def photos(folder, rows):
    for i in rows:
        (folder / str(Y[i])).mkdir(parents=True, exist_ok=True)
        Image.fromarray((X[i] * 15).astype(np.uint8).reshape(8, 8)).save(folder / str(Y[i]) / f"{i}.png")
    return folder


def sizes(clf):
    return [sum(counts.values()) for counts in clf.lessons_.values()]


def assert_same_sums(a, b):
    (ours,), (theirs,) = a._model.lessons, b._model.lessons
    assert ours.fingerprint == theirs.fingerprint
    np.testing.assert_allclose(ours.statistics.means, theirs.statistics.means, atol=1e-6)
    np.testing.assert_allclose(ours.statistics.scatter(), theirs.statistics.scatter(), atol=1e-4)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**32 - 1))
def test_a_growing_table_equals_one_fit(tmp_path_factory, seed):
    """With repeated rows, columns that start empty, and a shuffle and a save each week."""
    rng, path = np.random.default_rng(seed), tmp_path_factory.mktemp("weekly") / "model"
    y = rng.integers(3, size=90)
    frame = pd.DataFrame({"n": y + rng.integers(2, size=90), "shop": rng.choice(["a", "b", None], 90)})
    frame = frame.assign(late=pd.Series(rng.normal(size=90))[40:], word=pd.Series(["x"] * 90)[50:])
    ContinualClassifier().save(path)
    for end in (20, 45, 45, 90):
        rows = rng.permutation(end)
        week = frame.iloc[rows, rng.permutation(4)]
        ContinualClassifier.load(path).learn(week, y[rows], new_only=True).save(path)
    clf = ContinualClassifier.load(path)
    assert sizes(clf) == [20, 25, 45]
    np.testing.assert_allclose(
        clf.predict_proba(frame), ContinualClassifier().fit(frame, y).predict_proba(frame), atol=1e-6
    )


def test_keys_follow_seal_merge_and_forget():
    a, b = (
        ContinualClassifier().learn(X[i : i + 50], Y[i : i + 50], f"at {i}", new_only=True) for i in (0, 50)
    )
    clf = a.merge(b).seal(["at 0", "at 50"], "old").learn(X[:130], Y[:130], new_only=True)
    assert sizes(clf) == [100, 30]
    assert sizes(clf.forget("old").learn(X[:140], Y[:140], new_only=True)) == [30, 110]
    with pytest.warns(UserWarning, match="without new_only=True"):
        clf.partial_fit(X[200:220], Y[200:220])
    with pytest.raises(ValueError, match="'unnamed' were learnt without"):
        clf.learn(X, Y, new_only=True)


def test_a_renamed_photo_is_old_and_a_moved_one_is_pointed_out(tmp_path):
    clf = ContinualClassifier("conv", shrinkage=1).learn(
        photos(tmp_path, range(12)), name="one", new_only=True
    )
    (tmp_path / "0/0.png").rename(tmp_path / "0/renamed.png")
    assert sizes(clf.learn(photos(tmp_path, range(12, 17)), new_only=True)) == [12, 5]
    shutil.move(tmp_path / "1/1.png", tmp_path / "7")
    with pytest.warns(UserWarning, match=r"1 input\(s\) now have another label.*'one'"):
        assert sizes(clf.learn(tmp_path, new_only=True)) == [12, 5, 1]


def fragile(folder):
    """A backbone that kills the first worker to use it. Each later one waits until a second has come."""
    parent = os.getpid()

    class Fragile(nn.Module):
        def forward(self, x):
            if os.getpid() != parent:
                try:
                    (folder / "killed").touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)
                except FileExistsError:
                    (folder / f"worker-{os.getpid()}").touch()
                deadline = time.monotonic() + 240
                while len(list(folder.glob("worker-*"))) < 2 and time.monotonic() < deadline:
                    time.sleep(0.1)
            return x[:, 0].flatten(1)

    return Fragile()


@pytest.mark.parametrize("cluster", [2], indirect=True)
def test_two_ray_workers_give_the_one_process_model_though_one_dies(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, backbone = photos(Path("photos"), range(300)), fragile(tmp_path)
    on_ray = ContinualClassifier(backbone).learn(folder, ray_address=cluster)
    assert (tmp_path / "killed").exists() and len(list(tmp_path.glob("worker-*"))) >= 2
    assert_same_sums(on_ray, ContinualClassifier(backbone).learn(folder))


@pytest.mark.parametrize("boundary", ["linear", "curved"])
def test_jobs_give_the_same_file(tmp_path, boundary):
    x, y = np.random.default_rng(0).normal(size=(3500, 3)), np.arange(3500) % 3
    for jobs in (1, 2):
        ContinualClassifier(boundary=boundary).learn(x, y, jobs=jobs, new_only=True).save(
            tmp_path / str(jobs)
        )
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


@pytest.mark.filterwarnings("error")
def test_a_fault_in_a_worker_or_in_the_stream_changes_nothing():
    x, y, clf = np.zeros((9000, 1)), [0] * 9000, ContinualClassifier().learn([[1.0]], [0])
    with pytest.raises(ValueError, match="all text or all numbers"):
        clf.learn(x, [*y[1:], "last"], jobs=2)
    x[1500] = np.inf
    with pytest.raises(ValueError, match="Row 1501 has inf"):
        clf.learn(x, y, jobs=2)
    assert sizes(clf) == [1]


def test_a_lost_local_worker_loses_nothing(tmp_path):
    def square(n):
        if n == 5 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return n * n

    outcomes = sorted(spread(square, ((n, (n,)) for n in range(30)), 2, None, "cpu"))
    assert (tmp_path / "killed").exists() and outcomes == [(n, n * n) for n in range(30)]


@pytest.mark.parametrize("boundary", ["linear", "curved"])
@pytest.mark.parametrize("way", ["whole", "in two", "with keys"])
def test_review_judges_each_row_without_it(boundary, way):
    """With more columns than rows, a model agrees with any label that it has learnt."""
    rng = np.random.default_rng(0)
    y = np.arange(80) % 2
    x, given = rng.normal(size=(80, 150)) + 0.5 * y[:, None], np.where(np.arange(80) < 4, 1 - y, y)
    clf = ContinualClassifier(shrinkage=0.3, boundary=boundary)
    for rows in {"whole": [slice(80)], "in two": [slice(40), slice(40, 80)], "with keys": [slice(70)]}[way]:
        clf.learn(x[rows], given[rows], new_only=way == "with keys")
    before = clf.predict_proba(x)
    listed = review(clf, x, given, top=80)
    assert sorted(row["input"] for row in listed) == list(range(1, 81))
    assert all(row["predicted"] == y[row["input"] - 1] != row["label"] for row in listed if row["input"] <= 4)
    assert {1, 2, 3, 4} <= {row["input"] for row in listed[:8]}
    assert (before.argmax(axis=1) == given)[:4].any() and (clf.predict_proba(x) == before).all()


def test_review_of_other_data_is_the_models_own_ranking():
    clf = ContinualClassifier().fit(X[:200], Y[:200])
    p = clf.predict_proba(X[200:])
    assert [row["input"] - 1 for row in review(clf, X[200:], top=9)] == p.max(axis=1).argsort()[:9].tolist()
    given = np.sort(p[np.arange(len(p)), Y[200:]])[:9]
    np.testing.assert_allclose([row["probability"] for row in review(clf, X[200:], Y[200:], top=9)], given)


def test_review_knows_class_folders_from_loose_photos(tmp_path):
    shutil.move(photos(tmp_path, np.flatnonzero(Y < 2)[:40]) / "1/1.png", tmp_path / "0")
    clf = ContinualClassifier("conv", shrinkage=1).learn(tmp_path)
    (row,) = review(clf, tmp_path, top=1)
    assert (Path(row["input"]).name, row["label"], row["predicted"]) == ("1.png", "0", "1")
    assert "label" not in review(clf, tmp_path / "1")[0]
