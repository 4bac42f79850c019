"""What the classifier makes of data frames, arrays in files, and photos."""

import struct
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_iris

from clair_nb import ContinualClassifier
from clair_nb.classifier import image_files
from clair_nb.classifier._sources import open_source
from clair_nb.classifier.csv_files import CsvFile
from clair_nb.classifier.image_files import read_image

X, Y = load_iris(return_X_y=True)
HEIC = Path(__file__).parents[1] / "fixtures/turned.heic"
LABELS = {
    "mixed": ["age", "size", 2020, 2021],
    "years": [2019, 2020, 2021, 2022],
    "default": [0, 1, 2, 3],
    "shuffled": [3, 2, 1, 0],
    "floats": [0.5, 1.0, 1.5, float("nan")],
    "dates": pd.date_range("2024", periods=4),
    "levels": pd.MultiIndex.from_product([["a", "b"], [1, 2]]),
}


@pytest.mark.filterwarnings("ignore:The model has no column names, so the labels")
@pytest.mark.parametrize("kind", LABELS)
def test_columns_are_matched_by_any_label(kind, tmp_path):
    frame, expected = pd.DataFrame(X, columns=LABELS[kind]), ContinualClassifier().fit(X, Y).predict_proba(X)
    backwards = frame.iloc[:, ::-1]
    ContinualClassifier().learn(frame[::2], Y[::2]).learn(backwards[1::2], Y[1::2]).save(tmp_path / "model")
    for table in (frame, backwards, X):
        found = ContinualClassifier.load(tmp_path / "model").predict_proba(table)
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_other_labels_are_refused_and_repeated_ones_warned_of():
    frame = pd.DataFrame(X, columns=LABELS["years"])
    with pytest.raises(ValueError, match="missing '2019'; new '2023'"):
        ContinualClassifier().fit(frame, Y).predict(frame.rename(columns=lambda year: year + 1))
    with pytest.warns(UserWarning, match="appears twice, so columns are matched by position"):
        assert ContinualClassifier().fit(pd.DataFrame(X, columns=[0, 1, 0, 1]), Y).score(X, Y) == 0.98


def test_arrow_tables_and_records_are_matched_by_name():
    frame = pd.DataFrame(X, columns=list("abcd"))
    clf, backwards = ContinualClassifier().fit(frame, Y), frame.iloc[:, ::-1]
    for table in (pytest.importorskip("pyarrow").table(backwards), backwards.to_records(index=False)):
        np.testing.assert_array_equal(clf.predict_proba(table), clf.predict_proba(frame))


def test_a_frame_names_every_fault_and_predicts_any_number_of_new_values():
    frame = pd.DataFrame({"code": [f"N{i}" for i in range(1100)], "x": np.arange(1100) % 2})
    faulty = frame.assign(note="say a word about " + frame.code, odd=[[]] * 1100)
    with pytest.raises(ValueError, match=r"(?s)3 things.*'code'.*'note'.*'odd' holds lists"):
        ContinualClassifier(keep=["code", "note"]).fit(faulty, frame.x)
    few = frame.assign(code=["N0", "N0", "N1", "N1"] * 275)
    assert ContinualClassifier().fit(few, frame.x).score(frame, frame.x) == 1


@pytest.mark.parametrize("shape", [(40_000, 50), (2100, 3, 5, 4)])
def test_a_fortran_array_streams(tmp_path, shape):
    x = np.random.default_rng(0).normal(size=shape)
    np.savez(tmp_path / "rows.npz", X=np.asfortranarray(x))
    tracemalloc.start()
    try:
        start = 0
        for batch, _ in open_source(tmp_path / "rows.npz", None, labelled=False).batches:
            assert np.array_equal(batch, x[start : (start := start + len(batch))])
        assert start == len(x) and tracemalloc.get_traced_memory()[1] < 4e6
    finally:
        tracemalloc.stop()


PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_every_orientation_agrees_with_pillow(tmp_path, suffix):
    for orientation in range(10):
        (exif := Image.Exif())[0x0112] = orientation
        PHOTO.save(path := tmp_path / f"photo.{suffix}", exif=exif)
        with Image.open(path) as image:
            assert torch.equal(read_image(path), read_image(np.asarray(ImageOps.exif_transpose(image))))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_no_odd_tag_stops_a_photo(tmp_path, suffix):
    def read(exif):
        PHOTO.save(path := tmp_path / f"photo.{suffix}", exif=b"Exif\0\0" + exif)
        return read_image(path)

    def tags(*odd):
        entries = struct.pack("<HHHIIHHIII", 2, 274, 3, 1, 6, *odd, 0)
        return b"II*\0\x08\0\0\0" + entries + struct.pack("<ii", -1, 0)

    turned = read(tags(296, 3, 1, 2))
    assert turned.shape == (3, 9, 6)
    for tag in (282, 296, 306, 34665, 34853):  # numbers, text, and pointers to other tags
        for kind in range(14):
            for count, value in (1, 38), (0, 0), (2, 2**31):
                assert torch.equal(read(tags(tag, kind, count, value)), turned), (tag, kind, count)
    for rubbish in (b"", b"II*", b"not a directory"):
        assert read(rubbish).shape == (3, 6, 9)


@pytest.mark.parametrize("name", ["a.jpg", "a.heic"])
def test_heic_is_read_upright_under_any_suffix(name, tmp_path, monkeypatch):
    pytest.importorskip("pi_heif")
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)  # as in a fresh process
    image_files._register_heic.cache_clear()
    (tmp_path / name).write_bytes(HEIC.read_bytes())
    image = read_image(tmp_path / name)
    assert image.shape == (3, 64, 32)
    assert (image[:, 8, 16].round().tolist(), image[:, 56, 16].round().tolist()) == ([1, 0, 0], [0, 0, 1])


def test_heic_without_its_plug_in_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    image_files._register_heic.cache_clear()
    (tmp_path / "red").mkdir()
    (tmp_path / "red/a.HEIC").write_bytes(HEIC.read_bytes())
    with pytest.raises(ImportError, match=r"clair_nb\[heic\]"):
        read_image(HEIC)
    with pytest.raises(ValueError, match=r"only HEIC photos.*clair_nb\[heic\]"):
        open_source(tmp_path, None, labelled=True)
    PHOTO.save(tmp_path / "red/b.png")
    with pytest.warns(UserWarning, match=r"Skipped 1 HEIC photo.*clair_nb\[heic\]"):
        assert open_source(tmp_path, None, labelled=True).size == 1


def test_an_empty_sentence_is_pointed_out(tmp_path):
    (tmp_path / "a.csv").write_text("said,label\nhello,a\n,b\n ,b\n")
    with pytest.warns(UserWarning, match="'said' is empty in 2 row.s., first in row 3"):
        assert open_source(CsvFile(tmp_path / "a.csv", sentences="said"), None, labelled=True).size == 3
