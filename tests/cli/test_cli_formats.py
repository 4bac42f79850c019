"""Compressed files, workbooks and Parquet give the model that the CSV file gives."""

import sys
import zipfile
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pytest

openpyxl = pytest.importorskip("openpyxl")
pytest.importorskip("pyarrow")

FRAME = pd.DataFrame(
    {
        "mass": [1.234, None, 12000.125, 1e-7, 0.3, 7.0],
        "count": pd.array([1, 2, None, 4, 5, 6], dtype="Int64"),
        "ripe": [True, False] * 3,
        "origin": ["NA", "Côte", None, "FR", "NA", "FR"],
        "day": pd.date_range("2024-01-31", periods=6),
        "label": ["007", "7b", "007", "7b", "é", "é"],
    }
)


@pytest.fixture
def same(run):
    """Check that a file holds the clean file's rows, to the last bit."""
    FRAME.to_csv("clean.csv", index=False)
    run("learn m.clair clean.csv")

    def check(arguments):
        run(f"learn m.clair {arguments}", error="already learnt exactly this data")
        assert run(f"predict m.clair {arguments}") == run("predict m.clair clean.csv")

    return check


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.bz2", "csv.xz", "zip", "xlsx", "parquet"])
def test_each_format_is_read_and_its_damage_named(run, same, suffix):
    name = f"data.{suffix}"
    {"xlsx": FRAME.to_excel, "parquet": FRAME.to_parquet}.get(suffix, FRAME.to_csv)(name, index=False)
    same(name)
    for damaged in (Path(name).read_bytes()[:-30], b"x,label\n1,a\n"):
        Path(name).write_bytes(damaged)
        run(f"learn m.clair {name}", error=f"{name}: it is damaged, or is not")


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("a.xlsx", "openpyxl", "excel"), ("a.pq", "pyarrow.parquet", "parquet")]
)
def test_a_missing_extra_is_named(run, monkeypatch, name, module, extra):
    Path(name).touch()
    monkeypatch.setitem(sys.modules, module, None)
    run(f"learn m.clair {name}", error=f"pip install 'clair_nb[{extra}]'")


def test_what_is_not_one_table_is_refused(run):
    with zipfile.ZipFile("two.zip", "w") as archive:
        for name in ("train.csv", "test.csv", "__MACOSX/._train.csv"):
            archive.writestr(name, "x,label\n1,a\n")
    run("learn m.clair two.zip", error="has 'train.csv', 'test.csv'. Unpack")
    Path("old.xls").touch()
    run("learn m.clair old.xls", error="save it as .csv, .xlsx")


def test_parquet_keeps_its_types(run, same):
    typed = FRAME.assign(origin=FRAME.origin.astype("category"), day=FRAME.day.dt.tz_localize("UTC"))
    typed["count"] = [None if pd.isna(n) else Decimal(int(n)) for n in FRAME["count"]]
    typed.set_axis([9, 3, 4, 1, 0, 7]).to_parquet("typed.parquet")
    same("typed.parquet")
    same("typed.parquet --decimal ,")
    FRAME.assign(zip=["007", "7"] * 3, tags=[[1]] * 6).to_parquet("more.parquet")
    run("learn z.clair more.parquet", error="'tags' holds lists or bytes")
    run("learn z.clair more.parquet --ignore tags")
    FRAME.assign(zip="07").to_csv("new.csv", index=False)
    run("predict z.clair new.csv")
    assert "column 'zip': the model has not learnt '07'" in run.notes


def test_the_sheet_with_the_columns_is_read(run, same):
    with pd.ExcelWriter("book.xlsx") as book:
        pd.DataFrame({"about": ["the harvest"]}).to_excel(book, sheet_name="notes")
        FRAME.to_excel(book, sheet_name="autumn", index=False, startrow=3, startcol=1)
        columns = pd.DataFrame({"column": list(FRAME), "meaning": "see the manual"})
        columns.to_excel(book, sheet_name="columns", index=False)
    same("book.xlsx")
    assert "6 examples" in run("learn new.clair book.xlsx") and "not 'notes', 'columns'" in run.notes
    with pd.ExcelWriter("book.xlsx", mode="a") as book:
        FRAME[:2].to_excel(book, sheet_name="spring", index=False)
    for command in ("learn other.clair", "predict m.clair"):
        run(f"{command} book.xlsx", error="'autumn', 'spring'. Choose a sheet with --sheet")
    assert len(run("predict m.clair book.xlsx --sheet spring --json")) == 2
    run("predict m.clair book.xlsx --sheet winter", error="only 'notes', 'autumn', 'columns', 'spring'")


def test_merged_cells_errors_and_formulas(run):
    book = openpyxl.Workbook()
    for row in [("x", "label"), (1, "a"), (2, None), (8, "b")]:
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save("book.xlsx")
    run("learn m.clair book.xlsx")
    assert run("info m.clair --json")["class_counts"] == [2, 1]
    for cell, message in {"#DIV/0!": "row 3, column 'x': '#DIV/0!'", "=A2+1": "A3 was never calc"}.items():
        book.active["A3"] = cell
        book.save("book.xlsx")
        run("predict m.clair book.xlsx", error=message)


def test_a_sheet_costs_only_its_cells(run):
    book = openpyxl.Workbook()
    for row in [("x", "label"), *((i % 7, "ab"[i % 2]) for i in range(80))]:
        book.active.append(row)
    book.active["XFD75"] = "see above"
    book.active["XFD90"].number_format = "0.00"
    book.save("book.xlsx")
    assert "80 examples" in run("learn m.clair book.xlsx") and "to the right of the header" in run.notes
    book.active["A20000"] = 1
    book.save("book.xlsx")
    run("predict m.clair book.xlsx", error="row 20000 lies far below")
