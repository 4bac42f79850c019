"""Tables from other people's programs: headers, row names, labels, codes and free text."""

import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris

from clair_nb import ContinualClassifier

IRIS = load_iris(as_frame=True)
FLOWERS = IRIS.data.set_axis(list("abcd"), axis=1).assign(label=IRIS.target_names[IRIS.target])
WORDS = np.array(["where", "is", "my", "new", "card", "why", "was", "the", "fee", "so", "high"])


def save(frame, name="data.csv", **options):
    frame.to_csv(name, index=False, **options)


def sentences(count):
    return [" ".join(row) for row in np.random.default_rng(0).choice(WORDS, (count, 7))]


@pytest.fixture
def expected(run):
    save(FLOWERS, "clean.csv")
    run("learn clean.clair clean.csv")
    return run("predict clean.clair clean.csv")


@pytest.mark.parametrize("advice", ["", "--label setosa", "--label virginica", "--label 0.2"])
def test_a_row_of_data_never_becomes_the_header(run, advice):
    save(FLOWERS, header=False)
    run(f"learn m.clair data.csv {advice}", error="--no-header")


def test_a_row_of_words_never_becomes_the_header(run):
    Path("data.csv").write_text("p,x,s\ne,b,y\ne,x,y\np,b,s\n")
    run("learn m.clair data.csv --label p", error="row 1 looks like data")
    assert "3 examples" in run("learn m.clair data.csv --label p --header")


@pytest.mark.parametrize("header", ["0,1,2", "400.5,401.5,spam", "x,y,1"])
def test_a_header_of_numbers_is_still_a_header(run, header):
    Path("data.csv").write_text(f"{header}\n0.5,3,2\n0.7,4,1\n0.2,5,2\n")
    assert "3 examples" in run(f"learn m.clair data.csv --label {header.split(',')[-1]}")


@pytest.mark.parametrize("separator", [",", " ", "\t"])
@pytest.mark.parametrize(("order", "option"), [([*"abcd", "label"], ""), (["label", *"abcd"], "--label 1")])
def test_no_header_gives_the_clean_result(run, expected, order, option, separator):
    save(FLOWERS[order], header=False, sep=separator)
    save(FLOWERS[list("abcd")], "bare.csv", header=False, sep=separator)
    assert "150 examples" in run(f"learn m.clair data.csv --no-header {option}")
    for command in ("m.clair data.csv", "m.clair bare.csv", "clean.clair bare.csv"):
        assert run(f"predict {command} --no-header") == expected
    assert run("evaluate m.clair data.csv --no-header --json")["accuracy"] == 0.98
    run("predict m.clair data.csv", error="--no-header")
    run("predict clean.clair data.csv --no-header", error="Give the number of each other column")


@pytest.mark.parametrize(
    "style",
    [
        {"sep": " ", "quoting": csv.QUOTE_NONNUMERIC},
        {"sep": "\t", "quoting": csv.QUOTE_NONNUMERIC},
        {"sep": ",", "quoting": csv.QUOTE_NONNUMERIC},
        {"sep": ";", "decimal": ","},
        {"sep": " "},
    ],
)
def test_write_table_gives_the_clean_result(run, expected, style):
    FLOWERS.rename(index=lambda i: str(i + 1)).to_csv("data.txt", index_label=False, **style)
    run("learn m.clair data.txt")
    assert "column 1 has no name" in run.notes
    assert run("predict m.clair data.txt") == expected


def test_a_decimal_comma_does_not_pass_for_row_names(run):
    Path("data.csv").write_text("mass,label\n1,5,a\n2,5,b\n3,25,a\n")
    run("learn m.clair data.csv", error="row 2 has 3 cell(s)")


@pytest.mark.parametrize("gap", ["", "NA", "?", "NaN"])
def test_rows_without_a_label(run, expected, gap):
    save(pd.concat([FLOWERS[:3].assign(label=gap), FLOWERS]))
    if gap:
        run("learn kept.clair data.csv", error=f"only {gap!r}. Fill it in")
        assert "--text 'label'" in run.notes and "--skip-unlabelled" in run.notes
        assert "4 classes" in run("learn meant.clair data.csv --text label --skip-unlabelled")
    else:
        run("learn m.clair data.csv", error="--skip-unlabelled")
    run("learn m.clair data.csv --skip-unlabelled")
    assert "3 row(s) have no label" in run.notes and run("predict m.clair clean.csv") == expected
    with_gaps = run("evaluate m.clair data.csv --skip-unlabelled --json")["least_certain"]
    clean = run("evaluate m.clair clean.csv --json")["least_certain"]
    assert [row["input"] for row in with_gaps] == [row["input"] + 3 for row in clean]


def test_prices_are_not_classes_but_class_numbers_are(run):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=3000), "label": rng.lognormal(8, 1, 3000).astype(int)})
    save(frame)
    run("learn m.clair data.csv", error="column 'label': the labels are amounts")
    save(frame[:300].assign(label=range(300)))
    run("learn m.clair data.csv")
    assert "300 classes in 300 rows" in run.notes
    save(frame.assign(label=np.arange(3000) % 150 * 1017))
    assert "150 classes" in run("learn codes.clair data.csv") and not run.notes


def test_free_text_is_named(run):
    for rows in (300, 1100):
        save(frame := pd.DataFrame({"note": sentences(rows), "label": np.arange(rows) % 2}))
        run("learn m.clair data.csv", error="holds free text")
    save(frame[:60].assign(x=np.arange(60) % 2 + 0.5))
    run("learn m.clair data.csv")
    assert "'note' holds free text" in run.notes


def test_ticket_codes_are_text_and_a_stray_word_is_not(run):
    tickets = [f"{['A/5 ', '', '', ''][i % 4]}{21000 + i % 9}" for i in range(150)]
    save(FLOWERS.assign(ticket=tickets))
    run("learn m.clair data.csv")
    assert ContinualClassifier.load("m.clair")._model.schema.roles["ticket"] == "text"
    save(FLOWERS.assign(age=["about 5", "over 60", "under 9", *range(147)]))
    run("learn other.clair data.csv", error="'about 5' is not a plain")


def test_every_column_at_fault_is_named_at_once(run):
    rows = range(1100)
    columns = {"key": [f"{i:04}_01" for i in rows], "note": sentences(1100), "mass": "1,234"}
    columns["share"] = ["5%", "7"] * 550
    save(pd.DataFrame(columns).assign(x=7, label="a"))
    run("learn m.clair data.csv --keep key --keep note", error="4 things need mending")
    assert all(repr(name) in run.notes for name in columns)
    run("learn m.clair data.csv --ignore share --decimal .")


def test_new_postcodes_meet_no_limit_but_that_of_one_lesson(run):
    def postcodes(numbers):
        save(pd.DataFrame({"code": [f"N{i} 1AB" for i in numbers], "x": 0.5, "label": "a"}))

    postcodes(range(600))
    run("learn m.clair data.csv --keep code")
    postcodes(range(600, 2000))
    assert len(run("predict m.clair data.csv --json")) == 1400
    postcodes(range(600, 1001))
    assert "1,001 examples" in run("learn m.clair data.csv")


def test_top_and_id(run, expected):
    save(FLOWERS.assign(lot=[f"{i:03}" for i in range(149)] + ["=1+1"]))
    run("learn m.clair data.csv --id lot")
    assert run("predict m.clair clean.csv") == expected
    rows = list(csv.DictReader(io.StringIO(run("predict m.clair data.csv --id lot --top 9"))))
    assert (rows[7]["lot"], rows[-1]["lot"]) == ("007", "'=1+1") and "label_4" not in rows[0]
    for row, plain in zip(rows, csv.DictReader(io.StringIO(expected)), strict=True):
        p = [float(row[key]) for key in ("probability", "probability_2", "probability_3")]
        assert plain.items() <= row.items() and p == sorted(p)[::-1] and sum(p) == pytest.approx(1, abs=1e-5)
        assert {row["label"], row["label_2"], row["label_3"]} == set(IRIS.target_names)
    assert run("predict m.clair clean.csv --id label --json")[0]["id_label"] == "setosa"


def test_numbered_answers_are_categories_and_a_second_label_is_refused(run, capsys):
    save(FLOWERS.assign(ok=["1. Yes", "2. No"] * 75, stay=["1 yr", "2 yrs", "6 mo"] * 50, date=[1, 2] * 75))
    run("learn m.clair data.csv")
    roles = ContinualClassifier.load("m.clair")._model.schema.roles
    assert [roles[name] for name in ("ok", "stay", "date")] == ["text", "text", "numbers"] and not run.notes
    with pytest.raises(SystemExit):
        run("learn two.clair data.csv --label ok --label stay")
    assert "A model has one label" in capsys.readouterr().err


def test_a_refusal_comes_alone_and_notes_name_flags(run):
    save(FLOWERS.assign(id=range(150)))
    run("learn m.clair data.csv --new-only")
    assert "pass --keep 'id'" in run.notes
    run("learn m.clair data.csv", error="already learnt")
    assert len(run.notes.splitlines()) == 1
    run("learn m.clair data.csv --keep id", error="has left the column 'id' out")
    run("learn kept.clair data.csv --keep id")
    assert "id" in run("info kept.clair --json")["columns"]


def test_merging_two_spellings_of_a_label_is_refused(run):
    for name, rows in ("a", FLOWERS[::2]), ("b", FLOWERS[1::2].replace("setosa", "Setosa")):
        save(rows)
        run(f"learn {name}.clair data.csv")
    run("merge m.clair a.clair b.clair", error="'setosa'. Make them the same, or insist with --keep 'label'")
    assert "4 classes" in run("merge m.clair a.clair b.clair --keep label")


def test_rows_that_a_filter_hides_are_never_erased(run):
    with pd.ExcelWriter("filtered.xlsx") as writer:
        FLOWERS.to_excel(writer, index=False)
        for row in range(4, 152):
            writer.sheets["Sheet1"].row_dimensions[row].hidden = True
    assert "150 examples" in run("learn m.clair filtered.xlsx --new-only")
    assert "148 row(s) are hidden" in run.notes
    before = Path("m.clair").read_bytes()
    run("erase m.clair filtered.xlsx", error="would be erased too")
    assert Path("m.clair").read_bytes() == before


@pytest.mark.parametrize("later, start", [("", 100), ("--name first --replace", 0)])
def test_a_model_that_can_erase_stays_so(run, later, start):
    for name, rows in {"a": FLOWERS[:100], "b": FLOWERS[start:], "one": FLOWERS[-1:]}.items():
        save(rows, f"{name}.csv")
    run("learn m.clair a.csv --name first --new-only")
    run(f"learn m.clair b.csv {later}")
    assert "has 149 examples" in run("erase m.clair one.csv")
    assert ": 1 example" in run("learn m.clair b.csv --new-only")


def test_replacing_the_only_lesson_recalls_its_label_and_tells_of_new_columns(run):
    save(FLOWERS.rename(columns={"label": "species"}))
    run("learn m.clair data.csv --label species --ignore d --name all")
    run("learn m.clair data.csv --ignore d --name all --replace")
    assert not run.notes
    run("learn m.clair data.csv --name all --replace")
    assert "--ignore 'd'" in run.notes


def test_a_learnt_column_cannot_become_the_label(run, expected):
    run("learn clean.clair clean.csv --label a", error="the model predicts from 'a'")
