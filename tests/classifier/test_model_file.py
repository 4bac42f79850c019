"""The model file among kills, other writers and other users."""

import multiprocessing
import os
import signal
import stat
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris

from clair_nb import ContinualClassifier
from clair_nb.classifier._model_file import locked
from clair_nb.core import storage

X, Y = load_iris(return_X_y=True)
GROUP, ANN, BOB = 60100, 60101, 60102
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
as_root = pytest.mark.skipif(
    not hasattr(os, "geteuid") or os.geteuid(), reason="needs root, to play two users"
)
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def model():
    return ContinualClassifier().learn(X[::2], Y[::2], "plain").learn(X[1::2], Y[1::2], "secret")


def exit_code(job, user=None):
    def run():
        if user:
            os.setgroups([GROUP])
            os.setgid(user)
            os.setuid(user)
            os.umask(0o022)
        job()

    child = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    child.start()
    child.join(120)
    return child.exitcode


def killed_while_saving(path, step):
    def die(*_, **__):
        os.kill(os.getpid(), signal.SIGKILL)

    if step == "writing":
        write = storage.save_file
        storage.save_file = lambda *args, **options: die(write(*args, **options))
    else:
        os.fsync = die
    model().save(path)


@forks
@pytest.mark.parametrize("step", ["writing", "flushing"])
def test_forget_removes_what_a_killed_save_left(tmp_path, step):
    model().save(path := tmp_path / "model.clair")
    assert exit_code(lambda: killed_while_saving(path, step)) == -signal.SIGKILL
    assert any(
        b"secret" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file() and file != path
    )
    ContinualClassifier.load(path).forget("secret").save(path)
    assert list(tmp_path.iterdir()) == [path] and b"secret" not in path.read_bytes()


def test_what_release_0_1_left_is_removed_too(tmp_path):
    (tmp_path / ".m.0123abcd.partial").touch()
    (folder := tmp_path / ".m.0123abcd.partialk2_x9q0z").mkdir()
    (folder / "model").write_text("secret")
    model().save(tmp_path / "m")
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_a_live_save_is_not_harmed(tmp_path, monkeypatch):
    path, write = tmp_path / "model.clair", storage.save_file

    def interrupted(*args, **options):
        write(*args, **options)
        monkeypatch.undo()
        with locked(path):
            model().forget("secret").save(path)

    monkeypatch.setattr(storage, "save_file", interrupted)
    model().save(path)
    assert list(ContinualClassifier.load(path).lessons_) == ["plain", "secret"]


@pytest.fixture
def shared():
    """Ann's model, in a folder of her group's."""
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 0, GROUP)
        os.chmod(folder, 0o770)
        model().save(path := Path(folder, "model.clair"))
        os.chown(path, ANN, GROUP)
        path.chmod(0o660)
        yield path


@as_root
@pytest.mark.parametrize("old_lock", [False, True])
def test_a_group_takes_turns_and_owner_and_mode_are_kept(shared, old_lock):
    def add():
        with locked(shared):
            ContinualClassifier.load(shared).partial_fit(X[:1], Y[:1]).save(shared)

    def access():
        return shared.stat().st_uid, shared.stat().st_gid, stat.S_IMODE(shared.stat().st_mode)

    if old_lock:
        shared.with_name(".model.clair.lock").touch(0o644)
    assert exit_code(add, ANN) == 0
    add()
    assert access() == (ANN, GROUP, 0o660)
    assert exit_code(add, BOB) == exit_code(add, ANN) == 0 and access() == (ANN, GROUP, 0o660)
    assert ContinualClassifier.load(shared).lessons_["unnamed"] == {0: 4}


@as_root
def test_one_user_removes_what_another_s_killed_save_left(shared):
    assert exit_code(lambda: killed_while_saving(shared, "writing"), ANN) == -signal.SIGKILL
    assert exit_code(lambda: model().forget("secret").save(shared), BOB) == 0
    assert list(shared.parent.iterdir()) == [shared]


@as_root
def test_an_unreadable_model_and_a_read_only_folder_are_named(shared):
    def attempt():
        with pytest.raises(PermissionError, match="model.clair"):
            ContinualClassifier.load(shared)
        with pytest.raises(PermissionError, match="other.clair, as its folder is read-only"):
            model().save(shared.with_name("other.clair"))

    shared.chmod(0o600)
    shared.parent.chmod(0o750)
    assert exit_code(attempt, BOB) == 0


def test_a_read_only_model_is_left_alone(tmp_path):
    model().save(path := tmp_path / "model.clair")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="model.clair is read-only"):
        ContinualClassifier.load(path).forget("secret").save(path)
    assert len(ContinualClassifier.load(path).lessons_) == 2


@forks
def test_a_loop_of_links_is_named(tmp_path):
    (loop := tmp_path / "loop").symlink_to(loop)
    for use in model().save, ContinualClassifier.load:
        with pytest.raises(OSError, match="symbolic links.*loop"):
            use(loop)


def test_format_2_files_still_open():
    """Two rings in two lessons, curved and calibrated, with a class that was only declared."""
    clf = ContinualClassifier.load(Path(__file__).parents[1] / "fixtures/classifier-curved-v2.clair")
    assert (clf.boundary, clf.calibration_) == ("curved", "fresh")
    assert clf.lessons_ == {"old": {"inner": 40, "outer": 40}, "unnamed": {"inner": 10, "outer": 10}}
    rows = pd.DataFrame({"u": [1.0, -3.0, 30.0], "v": [0.0, 0.0, np.nan], "shop": "north"})
    assert clf.classes_.tolist() == ["inner", "later", "outer"]
    assert clf.predict(rows[:2]).tolist() == ["inner", "outer"]
    assert clf.unfamiliar(rows).tolist() == [False, False, True]
    assert clf._model.lessons[0].rows.tolist() == list(range(80))


@pytest.mark.parametrize(
    ("name", "inner"), [("table", [0.342912, 0.342513, 0.341803]), ("curved", [0.976501, 0.074504, 0.040117])]
)
def test_format_3_files_still_open(name, inner):
    """Two calibrated rings, with an identifier, a gap and one rare shop. The linear one has keys."""
    clf = ContinualClassifier.load(Path(__file__).parents[1] / f"fixtures/classifier-{name}-v3.clair")
    rows = pd.DataFrame({"u": [1.0, -3.0, 30.0], "v": [0.0, 0.0, np.nan], "shop": "North", "zip": "007"})
    np.testing.assert_allclose(clf.predict_proba(rows)[:, 0], inner, atol=1e-6)
    assert clf.unfamiliar(rows).tolist() == [False, False, True]
    assert clf.predict_set(rows)[1].tolist() == [False, True]
    assert clf._model.schema.roles["id"] == "unused"
    assert [lesson.tally.sum() for lesson in clf._model.lessons] == ([50, 30] if name == "table" else [90])
    if name == "table":
        assert (clf.priors, clf._model.schema.kept) == ({"inner": 1, "outer": 2}, {"zip"})
        rare = pd.DataFrame({"id": [1004], "u": -0.689, "v": -0.798, "shop": "pier", "zip": "007"})
        with pytest.warns(UserWarning):
            assert clf.erase(rare, ["inner"]).lessons_["may"] == {"inner": 24, "outer": 25}
        assert not clf._model.lessons[0].hosts
