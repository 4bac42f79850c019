"""ContinualClassifier: its algebra, its accuracy with defaults, and what it refuses."""

import copy
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn import datasets
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from clair_nb import ContinualClassifier
from clair_nb.continual.metrics import auroc, calibration_error
from clair_nb.core.data import load_images
from clair_nb.core.storage import read_tensors, write_tensors

FIXTURES = Path(__file__).parents[1] / "fixtures"
IRIS = datasets.load_iris(return_X_y=True)
properties = settings(max_examples=25, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32 - 1)


def messy(seed):
    """A table with wild scales, gaps and categories, its labels, and its rows cut into uneven pieces."""
    rng = np.random.default_rng(seed)
    rows, width = rng.integers(12, 90), rng.choice([1, 4, 40])
    y = rng.integers(rng.integers(2, 6), size=rows)
    x = rng.normal(size=(rows, width)) + rng.normal(size=(5, width))[y]
    x = (x + rng.choice([0, 1e5], width)) * 10.0 ** rng.integers(-4, 5, width)
    x[rng.random(x.shape) < rng.choice([0, 0.2])] = np.nan
    frame = pd.DataFrame(x).add_prefix("x").assign(constant=0.1, noise=rng.normal(size=rows))
    frame["colour"] = np.array(["red", "green", "blue", "grey", "pink", None, "red"])[
        y + rng.integers(3, size=rows)
    ]
    order = np.argsort(y) if rng.random() < 0.5 else rng.permutation(rows)
    cuts = np.sort(rng.choice(np.arange(1, rows), rng.integers(2, 6), replace=False))
    return frame, y * 7, np.split(order, cuts)


def exact():
    """The pieces are so small that some colour is too rare to store by default."""
    return ContinualClassifier(keep=["colour"])


def taught(frame, y, pieces):
    clf = exact()
    for rows in pieces:
        columns = np.random.default_rng(rows[0]).permutation(frame.columns).tolist()
        clf.learn(frame.iloc[rows][columns], y[rows], name=f"from {rows[0]}")
    return clf


def assert_same(a, b, x, tolerance=1e-6):
    np.testing.assert_array_equal(a.classes_, b.classes_)
    np.testing.assert_allclose(a.predict_proba(x), b.predict_proba(x), atol=tolerance, rtol=0)
    np.testing.assert_allclose(a.uncertainty(x), b.uncertainty(x), rtol=10 * tolerance, atol=10 * tolerance)


def saved(clf, folder):
    clf.save(folder / "model.clair")
    return (folder / "model.clair").read_bytes()


@properties
@given(seeds)
def test_any_order_equals_one_fit(seed):
    frame, y, pieces = messy(seed)
    forwards = taught(frame, y, pieces)
    assert_same(forwards, exact().fit(frame, y), frame)
    assert_same(forwards, taught(frame, y, pieces[::-1]), frame, tolerance=0)


@properties
@given(seeds)
def test_any_batching_equals_one_fit(seed):
    frame, y, pieces = messy(seed)
    clf = ContinualClassifier()
    for rows in pieces:
        clf.partial_fit(frame.iloc[rows], y[rows])
    assert list(clf.lessons_) == ["unnamed"]
    assert_same(clf, ContinualClassifier().fit(frame, y), frame)


@properties
@given(seeds)
def test_merge_equals_one_fit_and_counts_a_shared_lesson_once(seed):
    frame, y, pieces = messy(seed)
    a, b = taught(frame, y, pieces[:2]), taught(frame, y, pieces[1:])
    before = copy.deepcopy((a.lessons_, b.lessons_))
    for both in (a.merge(b), b.merge(a), a.merge(b).merge(a)):
        assert both.class_count_.sum() == len(y)
        assert_same(both, exact().fit(frame, y), frame)
    assert (a.lessons_, b.lessons_) == before


@properties
@given(seed=seeds, which=st.integers(0, 2))
def test_forget_equals_never_learning(tmp_path_factory, seed, which):
    frame, y, pieces = messy(seed)
    clf, folder = taught(frame, y, pieces), tmp_path_factory.mktemp("forget")
    clf.predict(frame)
    clf.forget(f"from {pieces.pop(which)[0]}")
    rest = np.concatenate(pieces)
    assert_same(clf, exact().fit(frame.iloc[rest], y[rest]), frame)
    assert saved(clf, folder) == saved(taught(frame, y, pieces), folder)


@properties
@given(seed=seeds)
def test_seal_and_reload_change_no_answer(tmp_path_factory, seed):
    frame, y, pieces = messy(seed)
    clf, path = taught(frame, y, pieces), tmp_path_factory.mktemp("seal") / "model.clair"
    taught(frame, y, pieces).seal(list(clf.lessons_)[:2], "old").save(path)
    sealed = ContinualClassifier.load(path)
    assert_same(sealed, clf, frame)
    assert sealed.merge(clf).lessons_ == sealed.lessons_
    assert clf.merge(sealed).class_count_.sum() == len(y)


@pytest.mark.filterwarnings("ignore")
def test_check_estimator():
    check_estimator(ContinualClassifier())


def gap_to_logistic_regression(x, y, seed):
    train_x, test_x, train_y, test_y = train_test_split(x, y, test_size=0.3, stratify=y, random_state=seed)
    clf = ContinualClassifier()
    for label in np.unique(y):
        clf.learn(train_x[train_y == label], train_y[train_y == label])
    baseline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(train_x, train_y)
    return baseline.score(test_x, test_y) - clf.score(test_x, test_y)


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_one_class_at_a_time_is_close_to_logistic_regression(name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    assert np.mean([gap_to_logistic_regression(x, y, seed) for seed in range(3)]) <= 0.03


def test_scales_offsets_and_constants_do_not_matter():
    x, y = IRIS
    odd = np.column_stack([x * [1e6, 1, 1e-9, 1] + [0, 1.7e9, 0, 0], np.full(150, 0.1)])
    plain = np.column_stack([x, np.zeros(150)])
    expected = ContinualClassifier().fit(plain, y).predict_proba(plain)
    np.testing.assert_allclose(ContinualClassifier().fit(odd, y).predict_proba(odd), expected, atol=1e-4)
    assert gap_to_logistic_regression(odd, y, seed=0) <= 0.03


def test_a_wide_table_with_one_huge_column_is_standardised():
    x, y = datasets.make_blobs(300, n_features=140, cluster_std=15, random_state=0)
    x[:, 0] = np.random.default_rng(0).normal(size=300) * 1e6
    assert ContinualClassifier().fit(x[:150], y[:150]).score(x[150:], y[150:]) > 0.9


@pytest.mark.parametrize("wobble", [0, 1e-6])
def test_a_still_column_that_moves_raises_uncertainty_not_errors(wobble):
    x, y = IRIS
    still = 1 + wobble * np.random.default_rng(0).normal(size=150)
    clf = ContinualClassifier().fit(np.column_stack([x, still]), y)
    moved = np.column_stack([x, still + 50])
    assert clf.score(moved, y) > 0.9
    assert clf.uncertainty(moved).min() > 10


@pytest.mark.parametrize("shared_noise", [0, 10])
def test_many_classes_along_one_direction(shared_noise):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(800, 6)), np.arange(800) % 20
    x[:, 0] = y + 0.1 * x[:, 0] + shared_noise * x[:, 1]
    assert ContinualClassifier().fit(x[:400], y[:400]).score(x[400:], y[400:]) > 0.95


def test_one_obvious_class_does_not_make_the_others_overconfident():
    y = np.arange(6000) % 3
    x = np.column_stack([y == 0, np.random.default_rng(0).normal(size=6000) + (y == 2)])
    p = ContinualClassifier().fit(x[:3000], y[:3000]).predict_proba(x[3000:])
    assert calibration_error(torch.tensor(p), torch.tensor(y[3000:])) < 0.04


def test_a_small_class_is_not_starved():
    x, y = datasets.load_digits(return_X_y=True)
    keep = (y[:900] != 3) | (np.cumsum(y[:900] == 3) <= 5)
    threes, recall = x[900:][y[900:] == 3], {}
    for name, priors in [("empirical", "empirical"), ("boosted", dict.fromkeys(range(10), 1) | {3: 1e4})]:
        clf = ContinualClassifier(priors=priors).fit(x[:900][keep], y[:900][keep])
        recall[name] = (clf.predict(threes) == 3).mean()
    assert 0.5 < recall["empirical"] < recall["boosted"]


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([[1.0, 2.0]], [0]),
        ([[0.0], [1.0]], [0, 1]),
        ([[1.0], [1.0], [1.0]], [0, 0, 0]),
        ([[0.0], [0.0], [1.0], [1.0]], [0, 0, 1, 1]),
        ([[0.0, np.nan], [0.1, np.nan], [5.0, np.nan]], [0, 0, 1]),
    ],
)
def test_tiny_lessons(x, y):
    clf = ContinualClassifier().learn(x, y)
    assert clf.predict(x).tolist() == y
    assert np.isfinite(clf.uncertainty(x)).all()


def test_classes_arrive_across_a_save_under_their_own_labels(tmp_path):
    x, y = datasets.make_blobs(240, centers=[(i, i % 2) for i in range(6)], cluster_std=0.1, random_state=1)
    y = np.array([70, 5, 12, -1, 1000, 8])[y]
    first, second, third = (np.isin(y, group) for group in ([70, 5], [12, -1, 1000], [8]))
    clf = (
        ContinualClassifier(priors=dict.fromkeys(y, 2)).learn(x[first], y[first]).learn(x[second], y[second])
    )
    clf.save(tmp_path / "model.clair")
    loaded = ContinualClassifier.load(tmp_path / "model.clair").learn(x[third], y[third])
    assert loaded.classes_.tolist() == [-1, 5, 8, 12, 70, 1000]
    assert loaded.score(x, y) == 1
    assert_same(loaded, clf.learn(x[third], y[third]), x, tolerance=0)


def test_forget_undoes_a_typo_and_leaves_no_name(tmp_path):
    good = pd.DataFrame({"size": IRIS[0][:, 2], "shop": "north"})
    clf = ContinualClassifier().learn(
        pd.DataFrame({"shop": ["secret"], "size": [1e9]}), ["private"], name="oops"
    )
    labels = IRIS[1].astype(str)
    content = saved(clf.learn(good, labels, name="good").forget("oops"), tmp_path)
    assert not any(word in content for word in (b"secret", b"private", b"oops"))
    assert_same(clf, ContinualClassifier().fit(good, labels), good, tolerance=0)
    clf.forget("good").save(tmp_path / "empty.clair")
    with pytest.raises(NotFittedError):
        ContinualClassifier.load(tmp_path / "empty.clair").predict(good)
    assert clf.learn(*IRIS).n_features_in_ == 4


def test_repeats():
    x, y = IRIS
    clf = ContinualClassifier().learn(x[:100], y[:100], name="folder")
    with pytest.raises(ValueError, match="already learnt exactly this data"):
        clf.learn(x[99::-1], y[99::-1])
    assert clf.learn(x, y, name="folder", replace=True).class_count_.tolist() == [50] * 3
    assert clf.partial_fit(x, y).partial_fit(x, y).class_count_.tolist() == [150] * 3


def test_merge_keeps_different_lessons_of_one_name():
    x, y = IRIS
    a, b = (ContinualClassifier().learn(x[i::2], y[i::2], name="monday") for i in range(2))
    with pytest.warns(UserWarning, match="Two lessons are called 'monday'"):
        assert_same(a.merge(b), ContinualClassifier().fit(x, y), x)
    assert a.fit(x[::2], y[::2]).merge(b.fit(x[1::2], y[1::2])).class_count_.sum() == 150


def test_a_respelt_label_is_refused():
    cats = ContinualClassifier().learn([[0.0]], ["Cat"])
    with pytest.raises(ValueError, match=r"'cat ' looks like another spelling of 'Cat'.*keep=\['label'\]"):
        cats.merge(other := ContinualClassifier().learn([[1.0]], ["cat "]))
    assert len(other.set_params(keep=["label"]).merge(cats).classes_) == 2
    with pytest.raises(ValueError, match="'cat' looks like another spelling of 'Cat'"):
        cats.learn([[1.0]], ["cat"])


def test_score_is_the_weighted_accuracy():
    x, y = IRIS
    clf, weights = ContinualClassifier().fit(x[:, :1], y), np.arange(150)
    assert clf.score(x[:, :1], y, weights) == accuracy_score(y, clf.predict(x[:, :1]), sample_weight=weights)


def test_merge_refuses_what_it_cannot_add():
    x, y = IRIS
    frame = pd.DataFrame(x, columns=list("abcd"))
    clf = ContinualClassifier().fit(frame, y)
    others = {
        "missing 'd'; new 'e'": ContinualClassifier().fit(frame.rename(columns={"d": "e"}), y),
        "'a' holds text": ContinualClassifier().fit(frame.assign(a="big"), y),
        "different columns": ContinualClassifier().fit(x, y),
        "different backbones": ContinualClassifier(nn.Linear(4, 4)).fit(x, y),
        "labels like": ContinualClassifier().fit(frame, y.astype(str)),
    }
    for message, other in others.items():
        with pytest.raises(ValueError, match=message):
            clf.merge(other)
    with pytest.raises(ValueError, match="weights"):
        others["different backbones"].merge(ContinualClassifier(nn.Linear(4, 4)).fit(x, y))
    fork = copy.deepcopy(clf).partial_fit(frame[:9], y[:9])
    with pytest.raises(ValueError, match="would count twice"):
        clf.partial_fit(frame[9:], y[9:]).merge(fork)


@pytest.mark.parametrize(
    ("message", "x", "y", "name"),
    [
        ("Row 1500 has inf", np.r_[np.zeros((1499, 4)), np.full((1, 4), np.inf)], [0] * 1500, None),
        ("expecting 4 features", np.zeros((2, 3)), [0, 1], None),
        ("all text or all numbers", np.zeros((2, 4)), ["a", "b"], None),
        ("label is missing", np.zeros((2, 4)), [0, np.nan], None),
        ("2 rows, but y has 1", np.zeros((2, 4)), [0], None),
        ("already a lesson", np.zeros((2, 4)), [0, 1], "iris"),
        ("limit is 8,192", np.broadcast_to(0.0, (2, 10**6)), [0, 1], None),
        ("limit is 10,000", np.zeros((10_001, 4)), np.arange(10_001), None),
        ("not images", [Image.new("L", (2, 2))], [0], None),
    ],
)
def test_a_refused_lesson_changes_nothing(tmp_path, message, x, y, name):
    clf = ContinualClassifier().learn(*IRIS, name="iris")
    before = saved(clf, tmp_path)
    with pytest.raises(ValueError, match=message):
        clf.learn(x, y, name=name)
    assert saved(clf, tmp_path) == before


def test_the_limit_on_lessons(monkeypatch):
    monkeypatch.setattr("clair_nb.classifier._lessons._MAX_LESSONS", 2)
    clf = ContinualClassifier().learn([[0]], [0], "a").learn([[1]], [1], "b")
    with pytest.raises(ValueError, match="Seal some"):
        clf.learn([[2]], [2], "c")
    assert list(clf.seal(["a", "b"], "ab").learn([[2]], [2], "c").lessons_) == ["ab", "c"]


@pytest.mark.parametrize(
    "settings", [{"priors": "flat"}, {"priors": {0: 1}}, {"shrinkage": 0}, {"backbone": 3}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        ContinualClassifier(**settings).fit(*IRIS).predict(IRIS[0])


def test_pandas_types_and_warnings():
    frame = pd.DataFrame(
        {
            "count": pd.array([1, None, 8, 9], dtype="Int64"),
            "ripe": pd.array([True, True, None, False], dtype="boolean"),
            "mass": pd.Series([0.5, pd.NA, 2, 3], dtype=object),
            "shop": pd.Categorical([1, 1, None, 2]),
        }
    )
    plain = pd.DataFrame(
        {
            "count": [1, None, 8, 9],
            "ripe": [1, 1, None, 0],
            "mass": [0.5, None, 2, 3],
            "shop": ["1", "1", "", "2"],
        }
    )
    y = [False, False, True, True]
    assert_same(ContinualClassifier().fit(frame, y), ContinualClassifier().fit(plain, y), frame)
    with pytest.warns(UserWarning, match="'timestamp' looks like an identifier or a time"):
        ContinualClassifier().fit(plain.assign(timestamp=range(4)), y)
    with pytest.raises(ValueError, match="Row 3, column 'mass': 'heavy' is not a plain"):
        ContinualClassifier().fit(plain.assign(mass=["0.5", "1.5", "heavy", "2.5"]), y)
    assert ContinualClassifier().fit(plain, pd.Series([1, 1, 2, 2], dtype="Int64")).classes_.dtype.kind == "i"
    with pytest.warns(UserWarning, match="'picked' holds dates"):
        ContinualClassifier().fit(plain.assign(picked=pd.date_range("2024", periods=4)), y)


def test_many_classes_need_little_memory():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 128))
    clf = ContinualClassifier().fit(x, np.arange(6000) // 2)
    tracemalloc.start()
    try:
        assert np.isfinite(clf.uncertainty(x[:1000])).all()
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


def test_data_sets_and_loaders_learn_in_one_call():
    x, y = IRIS
    pairs, expected = TensorDataset(torch.tensor(x), torch.tensor(y)), ContinualClassifier().fit(x, y)
    for data in (pairs, DataLoader(pairs, batch_size=7)):
        assert_same(ContinualClassifier().learn(data), expected, x)
    with pytest.raises(ValueError, match="must be pairs"):
        expected.predict(DataLoader([{"x": row} for row in x]))


def test_a_module_is_left_alone_and_a_change_is_noticed(tmp_path):
    x, y = IRIS
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.ReLU())
    module[3].eval()
    state = copy.deepcopy(module.state_dict())
    frame = pd.DataFrame(x, columns=list("abcd"))
    clf = ContinualClassifier(module).learn(frame[::2], y[::2]).learn(frame[list("dcba")][1::2], y[1::2])
    assert_same(clf, ContinualClassifier(module).fit(x, y), x, tolerance=1e-4)
    assert [layer.training for layer in module] == [True, True, True, False]
    assert all(torch.equal(value, state[key]) for key, value in module.state_dict().items())

    clf.save(path := tmp_path / "model.clair")
    assert_same(ContinualClassifier.load(path, backbone=module), clf, frame, tolerance=0)
    assert_same(ContinualClassifier.load(path).merge(clf), clf, frame, tolerance=0)
    with pytest.raises(ValueError, match="backbone=module"):
        ContinualClassifier.load(path).predict(x)
    module[0].weight.data[0, 0] += 1
    for use in (lambda: clf.predict(x), lambda: ContinualClassifier.load(path, backbone=module)):
        with pytest.raises(ValueError, match="have changed"):
            use()
    module[0].weight.data[0, 0] = torch.nan
    with pytest.raises(FloatingPointError):
        ContinualClassifier(module).fit(x, y)


def test_conv_keeps_old_digits_whatever_form_they_come_in():
    x, y, test_x, test_y = load_images("digits")
    clf = ContinualClassifier("conv", shrinkage=0.1).learn(x[y < 2], y[y < 2])
    clf.learn(x[(y == 2) | (y == 3)], y[(y == 2) | (y == 3)])
    old = test_x[test_y < 2]
    assert clf.score(old, test_y[test_y < 2]) > 0.9
    pictures = [Image.fromarray(image[0].numpy()) for image in old]
    for form in (old[:, 0].numpy(), old / 255, old.expand(-1, 3, -1, -1).permute(0, 2, 3, 1), pictures):
        np.testing.assert_allclose(clf.predict_proba(form), clf.predict_proba(old), atol=1e-4)
    assert (pickle.loads(pickle.dumps(clf)).predict(old) == clf.predict(old)).all()
    wrong = {
        "between 0 and 1": old.float(),
        "takes images": old.flatten(1),
        "one image": np.ones((28, 28, 3)),
    }
    for message, bad in wrong.items():
        with pytest.raises(ValueError, match=message):
            clf.predict(bad)


def test_a_named_backbone_notices_new_weights(tmp_path):
    timm = pytest.importorskip("timm")

    def publish():
        network = timm.create_model("test_resnet")
        timm.models.save_for_hf(network, tmp_path / "net", safe_serialization=False)  # as older timm reads

    publish()
    images = [Image.new("RGB", (40 + i, 30), (200 * (i % 2), i, 90)) for i in range(8)]
    state = torch.get_rng_state()
    clf = ContinualClassifier(f"local-dir:{tmp_path / 'net'}").learn(images, [0, 1] * 4)
    assert torch.equal(state, torch.get_rng_state())
    clf.save(tmp_path / "model.clair")
    assert ContinualClassifier.load(tmp_path / "model.clair").score(images, [0, 1] * 4) == 1
    publish()
    with pytest.raises(ValueError, match="have changed"):
        ContinualClassifier.load(tmp_path / "model.clair").predict(images)
    with pytest.raises(OSError, match="Could not load the backbone"):
        ContinualClassifier("no_such_network").learn(images, [0, 1] * 4)


@pytest.mark.hub
@pytest.mark.parametrize("backbone", ["auto", "facebook/dinov2-small"])
def test_pretrained_backbones_tell_two_photos_apart(backbone, tmp_path):
    if backbone != "auto":
        pytest.importorskip("transformers")
    photos = datasets.load_sample_images().images
    crops = [photo[40 * i :, 50 * i :] for i in range(3) for photo in photos]
    ContinualClassifier(backbone).learn(crops[:4], ["temple", "flower"] * 2).save(tmp_path / "model.clair")
    assert ContinualClassifier.load(tmp_path / "model.clair").predict(crops[4:]).tolist() == [
        "temple",
        "flower",
    ]


def test_mnist_is_calibrated_and_fashion_is_unfamiliar(data_dir):
    mnist, fashion = load_images("mnist", data_dir), load_images("fashion-mnist", data_dir)
    clf = ContinualClassifier("conv").learn(mnist.train_x[:8000], mnist.train_y[:8000])
    p = torch.tensor(clf.predict_proba(mnist.test_x[::4]))
    assert (p.argmax(1) == mnist.test_y[::4]).float().mean() > 0.97
    assert calibration_error(p, mnist.test_y[::4]) <= 0.02
    assert auroc(*(torch.tensor(clf.uncertainty(data.test_x[:500])) for data in (mnist, fashion))) >= 0.98


def test_format_1_files_still_open():
    table = ContinualClassifier.load(FIXTURES / "classifier-table-v1.clair")
    assert table.lessons_ == {"old": {"lime": 2, "plum": 2}, "new": {"plum": 1, "é": 2}}
    fruit = pd.DataFrame({"colour": ["green", "blue", "red"], "mass": [10.5, None, 91.0]})
    assert table.predict(fruit).tolist() == ["lime", "plum", "é"]
    with pytest.raises(ValueError, match="already learnt"):
        table.learn(pd.DataFrame({"mass": [10.0, 11.0], "colour": "green"}), ["lime"] * 2)
    shouted = fruit.assign(colour=" " + fruit.colour.str.upper())
    np.testing.assert_array_equal(table.predict_proba(shouted), table.predict_proba(fruit))
    assert table.learn(shouted, ["lime", "plum", "fig"]).class_count_.tolist() == [1, 3, 4, 2]

    conv, bars = ContinualClassifier.load(FIXTURES / "classifier-conv-v1.clair"), np.zeros((2, 28, 28))
    bars[0, 12:16], bars[1, :, 12:16] = 1, 1
    assert conv.predict(bars).tolist() == [0, 90]
    assert conv.uncertainty(bars).max() < 0.01  # the features are still the ones that it stored


def test_damaged_and_newer_files_are_refused(tmp_path):
    path, content = tmp_path / "model.clair", saved(ContinualClassifier().fit(*IRIS), tmp_path)
    tensors, document = read_tensors(path, "classifier", 3)
    flipped = [content[:i] + bytes([content[i] ^ 4]) + content[i + 1 :] for i in range(0, len(content), 7)]
    for damaged in [b"", content[:-1], content[:100], pickle.dumps({}), *flipped]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="model.clair"):
            ContinualClassifier.load(path)
    write_tensors(path, tensors, document | {"format": 4}, "classifier", 4)
    with pytest.raises(ValueError, match="Upgrade clair_nb"):
        ContinualClassifier.load(path)
