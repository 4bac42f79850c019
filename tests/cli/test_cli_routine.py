"""The weekly routine from the command line: learn what is new, calibrate, abstain, review and export."""

import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from clair_nb import ContinualClassifier


@pytest.fixture
def table(run):
    rng = np.random.default_rng(0)
    y = np.arange(900) % 3
    frame = pd.DataFrame(rng.normal(size=(900, 2)) + 2.5 * y[:, None] * [1, 0], columns=["a", "b"])
    frame = frame.assign(label=np.array(["ant", "bee", "cat"])[y])
    for i, name in enumerate(["train", "held", "test"]):
        frame[300 * i : 300 * (i + 1)].to_csv(f"{name}.csv", index=False)
    return frame


def test_new_only(run, table):
    assert "300 examples" in run("learn m.clair train.csv --new-only")
    table.to_csv("train.csv", index=False, sep=";", decimal=",")
    assert "600 examples" in run("learn m.clair train.csv --new-only")
    before = Path("m.clair").read_bytes()
    assert "Nothing in train.csv is new" in run("learn m.clair train.csv --new-only")
    assert Path("m.clair").read_bytes() == before
    run("learn old.clair held.csv --name spring")
    run("learn old.clair train.csv --new-only", error="'spring'")


def test_abstaining_agrees_with_the_library(run, table):
    run("learn m.clair train.csv")
    run("predict m.clair test.csv --abstain", error="alibrate")
    run("calibrate m.clair held.csv")
    assert run("info m.clair --json")["calibration"] == "fresh"
    rows = run("predict m.clair test.csv --abstain --coverage 0.97 --false-alarms 0.1 --json")
    clf = ContinualClassifier.load("m.clair")
    sets, unfamiliar = clf.predict_set("test.csv", 0.97), clf.unfamiliar("test.csv", 0.1)
    assert [row["candidates"] for row in rows] == [clf.classes_[members].tolist() for members in sets]
    assert [row["abstained"] == "unfamiliar" for row in rows] == unfamiliar.tolist()
    assert [row["label"] is None for row in rows] == (unfamiliar | (sets.sum(axis=1) != 1)).tolist()
    assert {row["abstained"] for row in rows} == {None, "unsure", "unfamiliar"}
    printed = list(csv.DictReader(io.StringIO(run("predict m.clair test.csv --abstain --coverage 0.97"))))
    assert {"ant|bee", "cat"} <= {row["candidates"] for row in printed} and "" in {
        r["label"] for r in printed
    }
    run("learn m.clair test.csv")
    assert "stale" in run.notes
    run("predict m.clair test.csv --abstain", error="stale")


def test_candidates_can_be_split_again_whatever_the_labels(run):
    rng = np.random.default_rng(0)
    for name in "train.csv", "held.csv":
        y = rng.choice(["a", "b", "a|b", 'say "a"'], 200)
        table = pd.DataFrame({"x": rng.normal(size=200) + 20 * (y == "a|b"), "label": y})
        table.to_csv(name, index=False)
    run("learn m.clair train.csv")
    run("calibrate m.clair held.csv")
    cells = [
        row["candidates"] for row in csv.DictReader(io.StringIO(run("predict m.clair held.csv --abstain")))
    ]
    meant = [row["candidates"] for row in run("predict m.clair held.csv --abstain --json")]
    assert list(csv.reader(cells, delimiter="|")) == meant and ["a|b"] in meant


@pytest.mark.parametrize("boundary", ["linear", "curved"])
def test_predict_uses_the_saved_settings(run, table, boundary):
    clf = ContinualClassifier(priors={"ant": 5, "bee": 1, "cat": 2}, shrinkage=0.5, boundary=boundary)
    clf.partial_fit("train.csv", classes=["ant", "asp", "bee", "cat"]).save("m.clair")
    rows = pd.DataFrame(run("predict m.clair test.csv --json"))
    assert rows.label.tolist() == clf.predict("test.csv").tolist()
    np.testing.assert_allclose(rows.probability, clf.predict_proba("test.csv").max(axis=1), atol=1e-6)
    np.testing.assert_allclose(rows.uncertainty, clf.uncertainty("test.csv"), atol=1e-6)


def test_a_curved_model_stays_curved(run, table):
    run("learn m.clair train.csv --boundary curved")
    run("learn m.clair held.csv")
    assert run("info m.clair --json")["boundary"] == "curved"
    run("learn m.clair test.csv --boundary linear", error="cannot change")


def test_review(run, table):
    table = table.assign(key=[f"r{i}" for i in range(900)])
    table.loc[table.a.idxmax(), "label"] = "ant"
    table.to_csv("all.csv", index=False)
    run("learn m.clair all.csv --id key")
    rows = run("review m.clair all.csv --id key --json")
    assert len(rows) == 50 and (rows[0]["key"], rows[0]["predicted"]) == (f"r{table.a.idxmax()}", "cat")
    table.assign(label="").to_csv("blank.csv", index=False)
    to_label = run("review m.clair blank.csv --top 3")
    assert to_label.startswith("input,predicted,predicted_probability\n") and to_label.count("\n") == 4
    assert run("review m.clair all.csv --unlabelled --top 3") == to_label


def test_export(run, table):
    runtime = pytest.importorskip("onnxruntime")
    run("learn m.clair train.csv")
    run("export m.clair m.clair", error="must end in .onnx")
    run("export m.clair m.onnx")
    assert runtime.InferenceSession("m.onnx").get_outputs()[0].shape[1] == 3


@pytest.mark.hub
def test_sentences(run):
    pytest.importorskip("transformers")
    texts = ["my card is lost", "what is the exchange rate", "someone stole my card", "how much is a euro"]
    pd.DataFrame({"n": range(4), "said": texts, "label": ["card", "rate"] * 2}).to_csv("a.csv", index=False)
    run("learn m.clair a.csv --sentences said --new-only")
    Path("b.csv").write_text('said,n\n"help, I cannot find my card.jpg",07\nrate for dollars to euros,08\n')
    rows = run("predict m.clair b.csv --id n --json")
    assert [(row["n"], row["input"], row["label"]) for row in rows] == [("07", 1, "card"), ("08", 2, "rate")]
    assert "Nothing" in run("learn m.clair a.csv --new-only")
    assert len(run("review m.clair a.csv --json")) == 4
    run("evaluate m.clair a.csv --plot report.png")
