"""An exported model gives the same answers under ONNX Runtime."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits, load_iris, load_sample_images, make_moons
from test_backbones import WORDS, sentence_model
from torch import nn

from clair_nb import ContinualClassifier
from clair_nb.classifier import _export, _networks

pytest.importorskip("onnxscript")
onnxruntime = pytest.importorskip("onnxruntime")


def served(clf, folder, **rates):
    clf.export(folder / "model.onnx", **rates)
    return onnxruntime.InferenceSession(folder / "model.onnx")


def assert_same_answers(session, inputs, clf, X, tolerance=1e-7, coverage=0.9, false_alarms=0.05):
    found = dict(zip([each.name for each in session.get_outputs()], session.run(None, inputs), strict=True))
    expected = {"probabilities": clf.predict_proba(X), "uncertainty": clf.uncertainty(X)}
    if clf.calibration_ == "fresh":
        expected |= {
            "candidates": clf.predict_set(X, coverage),
            "unfamiliar": clf.unfamiliar(X, false_alarms),
        }
    assert list(found) == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, tolerance, tolerance, err_msg=name, strict=True)


@pytest.mark.parametrize("columns", [["u", "shop", "v", "name", "empty"], ["name"]])
@pytest.mark.parametrize("boundary", ["linear", "curved"])
def test_a_messy_table(tmp_path, boundary, columns):
    rng, (x, y) = np.random.default_rng(0), make_moons(900, noise=0.2, random_state=0)
    x[rng.random(x.shape) < 0.03] = np.nan
    frame = pd.DataFrame(x + [0, 1e8], columns=["u", "v"]).assign(empty=np.nan)
    frame["shop"] = rng.choice(["é", "b", ""], 900)
    frame["name"] = [f"n{2 * k + label}" for k, label in zip(rng.integers(300, size=900), y, strict=True)]
    frame, clf = frame[columns], ContinualClassifier(boundary=boundary, priors={"a": 1, "c": 3})
    clf.partial_fit(frame[:600], np.array(["a", "c"])[y[:600]], classes=["a", "b", "c"])
    assert bool(clf._discriminant().mixture) == (boundary == "curved" and "u" in columns)
    clf.calibrate(frame[600:], np.array(["a", "c"])[y[600:]])
    session = served(clf, tmp_path, coverage=0.97, false_alarms=0.2)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    facts = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    inputs = {each.name: frame[facts[each.name]].to_numpy() for each in session.get_inputs()}
    assert facts["classes"] == clf.classes_.tolist()
    assert_same_answers(session, inputs, clf, frame, coverage=0.97, false_alarms=0.2)
    frame = frame[:30].assign(name=["", "never seen", " N7 "] * 10)
    inputs = {each.name: frame[facts[each.name]].to_numpy() for each in session.get_inputs()}
    assert_same_answers(session, inputs, clf, frame, coverage=0.97, false_alarms=0.2)


@pytest.mark.parametrize("rows", [20, 600])
def test_an_array(tmp_path, rows):
    x, y = load_digits(return_X_y=True)
    clf = ContinualClassifier(boundary="curved").fit(x[:rows], y[:rows]).calibrate(x[-99:], y[-99:])
    assert_same_answers(served(clf, tmp_path), {"numbers": x}, clf, x)
    clf.priors = "uniform"  # which makes the calibration stale
    assert_same_answers(served(clf, tmp_path), {"numbers": x[:1]}, clf, x[:1])


@pytest.mark.parametrize("rows, width", [(12, 64), (600, 64), (600, 9)])
def test_empty_cells_are_marginalised_as_in_python(tmp_path, rows, width):
    (x, y), rng = load_digits(return_X_y=True), np.random.default_rng(0)
    x, y = x[:, np.argsort(-x.std(axis=0))[:width]], y % 2  # each class has several clumps
    clf = ContinualClassifier(boundary="curved", priors={0: 1, 1: 4}).fit(x[:rows], y[:rows])
    solution = clf.calibrate(x[-99:], y[-99:])._discriminant()
    assert solution.linear.basis is not None if rows == 12 else solution.mixture
    asked = np.where(rng.random((40, width)) < np.linspace(-0.3, 1.05, 40)[:, None], np.nan, x[-40:])
    asked = rng.permutation(np.vstack([asked, asked[::-1] + 1]))
    assert_same_answers(session := served(clf, tmp_path), {"numbers": asked}, clf, asked)
    assert [len(each) for each in session.run(None, {"numbers": asked[:0]})] == [0] * 4


def test_rows_go_through_in_chunks_that_share_their_gaps():
    def place(part):
        return (part.columns([0]) * 0.0 + 1.0)("CumSum", 0)

    x = _export._by_chunks(_export._Graph().input("x", "DOUBLE", ["rows", 2]), 2, place, 3)
    given = np.c_[np.ones(7), [np.nan, 0, np.nan, np.nan, 0, np.nan, np.nan]]
    x.check({"x": given}, np.c_[[1, 1, 2, 3, 2, 1, 2]], 0)
    with pytest.raises(ValueError, match="not those of its library"):
        x.check({"x": given}, np.c_[1:8], 0.01)


def test_photos_of_any_size(tmp_path):
    photos = load_sample_images().images
    crops = [photo[40 * i :, 50 * i :] for i in range(2) for photo in photos]
    clf = ContinualClassifier("conv").learn(crops, [0, 1] * 2)
    session, blend = served(clf, tmp_path), Image.blend(*map(Image.fromarray, photos), 0.5)
    for image in map(blend.resize, [(640, 427), (19, 33), (28, 28)]):
        assert_same_answers(session, {"images": np.stack([image] * 3)}, clf, [image] * 3, 1e-4)
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize("kind", ["center", "squash", "ViT", "Bit", "ConvNext", "older"])
def test_a_photo_is_framed_as_in_python(monkeypatch, kind):
    inner, processor = nn.Identity(), None
    inner.pretrained_cfg = {"input_size": (3, 32, 32), "crop_pct": 0.9, "crop_mode": kind}
    if kind[0].isupper():
        size = {"height": 32, "width": 24} if kind == "ViT" else {"shortest_edge": 37}
        make = getattr(pytest.importorskip("transformers"), f"{kind}ImageProcessor")
        processor = make(size=size, crop_size={"height": 32, "width": 32})
    monkeypatch.setattr(_networks, "load_image_model", lambda _: (inner, processor, False))
    network = _networks._central_square("") if kind == "older" else _networks._Photos("")
    pixels = _export._prepared(_export._Graph().input("x", "UINT8", [1, 3, "h", "w"]), network).cast("DOUBLE")
    for size in (3, 90, 171), (3, 31, 19), (3, 35, 38):
        image = torch.randint(256, size, dtype=torch.uint8, generator=torch.manual_seed(0))
        pixels.check({"x": image.numpy()[None]}, network.prepare(image / 255).numpy(), 0.005)


def test_sentences_with_a_prompt_and_a_dense_layer(tmp_path):
    tokenizers, transformers = map(pytest.importorskip, ["tokenizers", "transformers"])
    sentence_model(transformers, tmp_path / "net", dense=True, prompt="the rate ")
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS[5:], rng.integers(1, 20))).title() for _ in range(150)]
    y = ["card" if "Card" in text else "other" for text in texts]
    clf = ContinualClassifier(tmp_path / "net").learn(texts[:50], y[:50])
    clf.calibrate(texts[50:100], y[50:100])
    session, tokeniser = (
        served(clf, tmp_path),
        tokenizers.Tokenizer.from_file(f"{tmp_path}/model.tokenizer.json"),
    )
    for batch in texts[100:], texts[-1:]:
        cut = tokeniser.encode_batch(batch)
        inputs = {"input_ids": [t.ids for t in cut], "attention_mask": [t.attention_mask for t in cut]}
        assert_same_answers(session, inputs, clf, batch, 1e-3)


def test_a_module_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="a module of your own cannot be exported"):
        ContinualClassifier(nn.Identity()).fit(*load_iris(return_X_y=True)).export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
