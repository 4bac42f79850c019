"""One table gives one model by every route, and the model holds no identifier and no row twice."""

import json
import tracemalloc
import unicodedata
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from clair_nb import ContinualClassifier
from clair_nb.classifier._columns import Survey, as_numbers, read
from clair_nb.classifier._tables import option
from clair_nb.classifier.csv_files import CsvFile

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WORDS = ["Côte d'Or", "new york", 'a 9" nail', "ΟΔΟΣ", "Việt", "a,b;c", "NA", "x.(y)*", "山"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plain(rows=120, seed=0):
    rng, y = np.random.default_rng(seed), np.arange(rows) * 3 // rows
    frame = pd.DataFrame(rng.normal(size=(rows, 3)) + 3 * np.eye(3)[y], columns=list("abc"))
    return frame.round(6), np.array(["ant", "bee", "cat"])[y]


def random_table(seed):
    """Cells as people type them, and the numbers that they mean."""
    rng = np.random.default_rng(seed)
    n = rng.integers(30, 150)
    y = rng.integers(3, size=n)
    spellings = [str, str.upper, str.lower, " {}  ".format, lambda w: unicodedata.normalize("NFD", w)]
    spellings += [lambda w: w.replace(" ", "\u00a0 ").replace("'", "’")]
    words = rng.permutation(WORDS)[(y + rng.geometric(0.5, n)) % len(WORDS)]
    cents, points = rng.integers(-(10**5), 10**7, n) + 10**6 * y, rng.integers(2000, size=n)
    meant = {"mass": rng.normal(y).round(9), "count": rng.poisson(3 + y), "ripe": rng.random(n) < 0.2 + y / 4}
    meant |= {"pay": cents / 100, "rate": points / 10**4}
    typed = meant | {
        "count": ["?" if i == 0 else str(k) for i, k in enumerate(meant["count"])],
        "pay": [f"${c / 100:,.2f}" if c >= 0 else f"(${-c / 100:,.2f})" for c in cents],
        "rate": [f"{p / 100:.2f}%" for p in points],
        "place": [rng.choice(spellings)(word) for word in words.tolist()],
        "zip": rng.choice(["00123", "01234", "90210"], n),
        "order_no": 500 + np.cumsum(rng.integers(1, 9, n)),
        "email": [f"person{i}@example.com" for i in range(n)],
        "day": pd.date_range("2024", periods=n),
        "blank": np.nan,
    }
    cells = pd.DataFrame(typed)
    numbers = pd.DataFrame(meant).astype(float).assign(blank=np.nan)
    numbers.loc[0, "count"] = np.nan
    for column in ("mass", "pay", "place"):
        cells.loc[gaps := rng.random(n) < rng.choice([0, 0.1]), column] = None
        numbers.loc[gaps, column] = np.nan
    chosen = rng.permutation(cells.columns)[: rng.integers(7, 12)]
    return cells[chosen], numbers, np.array(["no", "é", "7b"])[y]


@pytest.mark.parametrize("seed", range(6))
def test_every_format_gives_one_model_and_its_export_agrees(seed):
    onnxruntime, *_ = map(pytest.importorskip, ["onnxruntime", "onnx", "openpyxl", "pyarrow"])
    cells, numbers, y = random_table(seed)
    labelled = cells.assign(label=y)
    labelled.to_csv("t.csv", index=False)
    labelled.to_csv("t.tsv", index=False, sep="\t")
    labelled.to_excel("t.xlsx", index=False)
    labelled.to_parquet("t.parquet")
    clf = ContinualClassifier().fit(cells, y)
    (ours,), expected = clf._model.lessons, clf.predict_proba(cells)
    assert not {"order_no", "email", "day"} & {*clf.feature_names_in_}
    for path in ("t.csv", "t.tsv", "t.xlsx", "t.parquet"):
        other = ContinualClassifier().fit(path)
        (theirs,) = other._model.lessons
        assert (theirs.schema, theirs.fingerprint) == (ours.schema, ours.fingerprint)
        np.testing.assert_array_equal(other.predict_proba(cells), expected)
        np.testing.assert_array_equal(clf.predict_proba(path), expected)

    clf.export("t.onnx")
    session = onnxruntime.InferenceSession("t.onnx")
    columns = session.get_modelmeta().custom_metadata_map
    given = {"numbers": numbers, "text": cells.astype(object).fillna("")}
    inputs = {i.name: given[i.name][json.loads(columns[i.name])].to_numpy() for i in session.get_inputs()}
    np.testing.assert_allclose(session.run(None, inputs)[0], expected, atol=1e-9)


IDENTIFIERS = {
    "id": lambda rng: rng.permutation(10**6)[:120],
    "CustomerID": lambda rng: [f"C{k // 3}" for k in range(120)],
    "invoice": lambda rng: 7000 + np.cumsum(rng.integers(1, 40, 120)),
    "Unnamed: 0": lambda rng: rng.permutation(120),
    "contact": lambda rng: [f"secret{k % 30}@example.com" for k in range(120)],
    "who": lambda rng: [f"secret {k}" for k in range(120)],
    "mobile": lambda rng: rng.integers(7 * 10**9, 8 * 10**9, 120),
}


@pytest.mark.parametrize("name", IDENTIFIERS)
def test_an_identifier_is_left_out_unless_kept(name):
    frame, y = plain()
    full = frame.assign(**{name: IDENTIFIERS[name](np.random.default_rng(0))})
    with pytest.warns(UserWarning, match=rf"looks like an identifier.*keep=\['{name}'\]"):
        ContinualClassifier().learn(full[:80], y[:80]).save("m")
    assert b"secret" not in Path("m").read_bytes()
    with warnings.catch_warnings(action="error"):
        clf = ContinualClassifier.load("m").learn(full[80:], y[80:])
        for rows in (full, frame):
            expected = ContinualClassifier().fit(frame, y).predict_proba(frame)
            np.testing.assert_allclose(clf.predict_proba(rows), expected, atol=1e-9)
    assert name in ContinualClassifier(keep=[name]).fit(full, y).feature_names_in_


def test_an_array_loses_its_counter_and_one_after_a_frame_is_warned_of():
    frame, y = plain()
    x = np.column_stack([np.arange(120), frame])
    clf = ContinualClassifier().fit(frame, y)
    with pytest.warns(UserWarning, match="X does not have valid feature names"):
        expected = clf.predict_proba(x[:, 1:])
    np.testing.assert_allclose(ContinualClassifier().fit(x, y).predict_proba(x), expected)
    with pytest.warns(UserWarning, match="Nothing is learnt from 'd'"):
        ContinualClassifier().fit(frame.assign(d=np.nan), y)
    mixed = frame.assign(d=y).to_numpy()
    assert ContinualClassifier().fit(mixed.tolist(), y).score(mixed, y) == 1


@pytest.mark.parametrize("rare", [1, 2, 9])
@pytest.mark.parametrize("width", [0, 300])  # the scatter is a triangle, or a factor
def test_no_rare_category_gives_its_row_away(rare, width):
    frame, y = plain()
    frame = frame.join(pd.DataFrame(np.random.default_rng(1).normal(size=(120, width))).add_prefix("x"))
    towns = [f"secret{i}" for i in range(rare)] + ["Ayr", "Ely", "Rye"] * 40
    with pytest.warns(UserWarning, match="under three rows"):
        ContinualClassifier().fit(frame.assign(town=towns[:120]), y).save("m")
    assert b"secret" not in Path("m").read_bytes()
    # The file has the sums of a table in which nothing marks these rows out.
    unmarked = frame.assign(town=(["Ayr" if rare < 3 else None] * rare + towns[rare:])[:120])
    found, expected = (
        clf._model.statistics
        for clf in (ContinualClassifier.load("m"), ContinualClassifier().fit(unmarked, y))
    )
    assert found.features == expected.features and len(found.packed) == len(expected.packed)
    np.testing.assert_allclose(found.scatter(), expected.scatter(), atol=1e-9)
    np.testing.assert_allclose(found.means, expected.means, atol=1e-12)


def test_small_batches_lose_no_category_and_lessons_none_that_is_common():
    frame, y = plain(600)
    frame["shop"] = [f"s{k % 15}" for k in range(600)]
    streamed, weekly = ContinualClassifier(), ContinualClassifier()
    for start in range(0, 600, 30):
        streamed.partial_fit(frame[start : start + 30], y[start : start + 30])
    for start in range(0, 600, 200):
        weekly.learn(frame[start : start + 200], y[start : start + 200])
    expected = ContinualClassifier().fit(frame, y).predict_proba(frame)
    np.testing.assert_allclose(weekly.predict_proba(frame), expected, atol=1e-9)
    np.testing.assert_allclose(streamed.predict_proba(frame), expected, atol=1e-9)


def test_no_row_counts_twice():
    frame, y = plain(600)
    order = np.random.default_rng(0).permutation(600)
    old = ContinualClassifier().learn(frame[:400], y[:400], "log")
    for rows in (order, np.arange(399), np.arange(300, 600)):
        with pytest.raises(ValueError, match="'log' already holds some of these rows.*replace=True"):
            old.learn(frame.iloc[rows], y[rows])
        with pytest.raises(ValueError, match="would count twice"):
            old.merge(new := ContinualClassifier().learn(frame.iloc[rows], y[rows]))
    assert old.merge(new, repeats=True).class_count_.sum() == 700
    assert old.learn(frame[300:], y[300:], repeats=True).class_count_.sum() == 700


def test_rows_that_are_equal_by_chance_are_not_repeats():
    rng = np.random.default_rng(0)
    x, y, clf = rng.integers(2, size=(3000, 3)), rng.integers(2, size=3000), ContinualClassifier()
    for start in range(0, 2000, 100):
        clf.learn(x[start : start + 100], y[start : start + 100], f"from {start}")
    with pytest.raises(ValueError, match="'from 0' already holds"):
        clf.learn(x, y)


NOT_CLASSES = {
    "are amounts": pd.Series(np.random.default_rng(0).integers(18, 70, 120), name="age"),
    "lists several tags": pd.Series(["billing", "card", "billing;card"] * 40, name="topic"),
    "'NA'": pd.Series(["yes", "no", "NA"] * 40, name="left"),
    "another spelling": pd.Series(["cat", "dog", "Cat"] * 40, name="pet"),
}


@pytest.mark.parametrize("cause", NOT_CLASSES)
def test_labels_that_are_not_classes_are_refused_until_the_user_insists(cause):
    frame, y = plain()[0], NOT_CLASSES[cause]
    frame.assign(label=y).to_csv("t.csv", index=False)
    with pytest.raises(ValueError, match=rf"{cause}.*keep=\['label'\]"):
        ContinualClassifier().fit(frame, y)
    with pytest.raises(ValueError, match=rf"{cause}.*CsvFile\(path, text=\['label'\]\)"):
        ContinualClassifier().fit("t.csv")
    assert len(ContinualClassifier(keep=["label"]).fit(frame, y).classes_) == y.nunique()
    assert len(ContinualClassifier().fit(CsvFile("t.csv", text=["label"])).classes_) == y.nunique()


def test_large_or_missing_labels_in_an_array_are_refused_but_not_letters():
    frame, y = plain()
    with pytest.raises(ValueError, match="are amounts"):
        ContinualClassifier().fit(frame, np.arange(120) ** 2)
    with pytest.raises(ValueError, match="40 row.* have the label 'nan'"):
        ContinualClassifier().fit(frame, np.where(y == "ant", "nan", y))
    assert len(ContinualClassifier().fit(frame, list("aAb") * 40).classes_) == 3


def test_quotes_in_tabs_are_text_and_in_commas_are_refused():
    notes = ['"never again', "fine", "fine", "fine", 'a screen of 9"', '"so" it goes'] * 5
    for name, separator in ("t.tsv", "\t"), ("t.csv", ","):
        rows = [("note", "size", "label"), *((note, f"{i}.5", "ab"[i % 2]) for i, note in enumerate(notes))]
        Path(name).write_text("".join(separator.join(row) + "\n" for row in rows))
    features = ContinualClassifier().fit("t.tsv")._model.features
    assert {f.category for f in features} == {"", *notes}
    with pytest.raises(ValueError, match="row 2 has a stray quote"):
        ContinualClassifier().fit("t.csv")
    pd.DataFrame({"note": ["two\nlines", "a\ttab"] * 3, "label": "a"}).to_csv("t.tsv", sep="\t", index=False)
    assert {f.category for f in ContinualClassifier().fit("t.tsv")._model.features} == {"two lines", "a tab"}


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_an_empty_row_is_answered_and_a_total_is_not_learnt(suffix, width):
    pytest.importorskip("openpyxl")
    frame, y = plain()
    frame = frame.iloc[:, :width]
    save = pd.DataFrame.to_csv if suffix == "csv" else pd.DataFrame.to_excel
    total = frame.sum().to_frame().T.assign(label="Total")
    save(
        pd.concat([frame.assign(label=y).reindex([*range(60), -1, *range(60, 120)]), total]),
        f"t.{suffix}",
        index=False,
    )
    with pytest.warns(UserWarning, match="row 123, which is a total"):
        clf = ContinualClassifier().fit(f"t.{suffix}")
    assert clf.class_count_.tolist() == [40, 40, 40]
    save(new := frame.reindex([-1, 0, -2, 119]), f"new.{suffix}", index=False)
    np.testing.assert_array_equal(clf.predict_proba(f"new.{suffix}"), clf.predict_proba(new))


def test_parquet_in_parts_and_a_repeated_string():
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    frame, y = plain()
    frame.assign(label=y).to_parquet("rows", partition_cols=["label"], index=False)
    expected = ContinualClassifier().fit(frame, y).predict_proba(frame)
    np.testing.assert_allclose(ContinualClassifier().fit("rows").predict_proba(frame), expected, atol=1e-9)

    long = arrow.DictionaryArray.from_arrays([0] * 120, ["w" * 10**6])
    table = arrow.table(frame.assign(label=y)).append_column("long", long)
    parquet.write_table(table, "t.parquet", store_schema=False)

    tracemalloc.start()
    try:
        assert ContinualClassifier().fit("t.parquet").n_features_in_ == 3
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("seed", range(8))
def test_plain_numbers_are_passed_over_only_where_that_changes_nothing(seed):
    rng = np.random.default_rng(seed)
    pieces = ["", "", "", "-", "0", "7", "12", "345", ",345", ".345", ",", ".", "e-2", "NA", " ", "\n"]
    pool = ["".join(rng.choice(pieces[: 15 + seed % 2], 3)) for _ in range(200)]
    for mark, field in (".", "point"), (",", "comma"):
        np.testing.assert_array_equal(as_numbers(pool, mark), [getattr(read(c), field) for c in pool])
    for cell in pool:
        cells = [["3", "0.5", "0,5", "1.234"][seed % 4]] * 5 + [cell]
        (survey := Survey("x", False, option)).add(range(6), cells)
        telling = {read(c).sort for c in cells} - {"whole", "either"}
        assert survey.first.keys() >= telling and survey.counts.total() == 6
        assert "either" in survey.first or telling & {*".,"} or read(cell).sort != "either"
