"""The commands for your own data, on files as people really have them."""

import csv
import errno
import io
import multiprocessing
import os
import signal
import threading
import tracemalloc
import unicodedata
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from clair_nb import ContinualClassifier
from clair_nb.classifier.image_files import read_image
from clair_nb.cli.app import main
from clair_nb.core import storage

CLEAN = """\
length,mass,origin,label
5.1,1234.5,NA,007
4.9,1345.25,Côte,007
,1100.5,NA,007
-6.25,987.5,FR,no
-5.5,800.75,Côte,no
-6.0,,,no
0.5,12000.75,FR,café
0.25,11500.5,NA,café
"""
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def each_line(change):
    return "".join(change(line) + "\n" for line in CLEAN.splitlines())


SAME = {
    "semicolons and decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("12000", "12.000").replace("1234", "1.234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands spaces": EUROPEAN.replace("1234", "1\u202f234"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("no\n", "no\n\n  \n"),
    "title": "Harvest, autumn 2024\n\n" + CLEAN,
    "padded title": "Harvest;;;\nExported;2024-01-02;;\n;;;\n" + EUROPEAN,
    "separator line": "sep=;\n" + EUROPEAN,
    "reversed columns": each_line(lambda line: ",".join(line.split(",")[::-1])),
    "quotes and spaces": each_line(lambda line: ", ".join(f'"{cell} "' for cell in line.split(","))),
    "trailing separator": each_line(lambda line: line + ","),
    "unnamed index": "," + CLEAN.replace("\n", "\n7,").removesuffix("7,"),
    "dates": "day," + CLEAN.replace("\n", "\n31/01/2024,").removesuffix("31/01/2024,"),
    "spelt-out gaps": CLEAN.replace(",1100", "n/a,1100").replace("-6.0,,", "−6.0,NA,"),
    "gaps in words": CLEAN.replace(",1100", "unknown,1100"),
    "respelt categories": CLEAN.replace("FR,café", " fr ,café").replace("Côte,no", "CÔTE,no"),
    "money": CLEAN.replace("1234.5", '"$1,234.50"').replace("987.5", "$987.50"),
    "footnotes": CLEAN + "\nSource: the farm's books\nRevised in May\n",
    "capital label": CLEAN.replace("label", "Label"),
}


@pytest.mark.parametrize("form", SAME)
def test_a_messy_csv_gives_the_clean_result(run, form):
    write("clean.csv", CLEAN)
    write("messy.CSV", SAME[form])
    run("learn clean.clair clean.csv")
    run("learn messy.clair messy.CSV")
    expected = run("predict clean.clair clean.csv --json")
    assert [row["label"] for row in expected] == ["007"] * 3 + ["no"] * 3 + ["café"] * 2
    assert run("predict messy.clair clean.csv --json") == expected
    assert run("predict clean.clair messy.CSV --json") == expected


DOUBTFUL = {
    "row 3, column 'length': 'about 5'": CLEAN.replace("4.9", "about 5"),
    "row 3, column 'length': '#DIV/0!'": CLEAN.replace("4.9", "#DIV/0!"),
    "row 3, column 'length': 'inf'": CLEAN.replace("4.9", "inf"),
    "row 3, column 'length': '1e999'": CLEAN.replace("4.9", "1e999"),
    "row 3, column 'length': '4.9' does not use": EUROPEAN.replace("4,9", "4.9"),
    "row 3, column 'x': '6' has another unit": "x,label\n5%,a\n6,b\n",
    "row 2, column 'x': '1,234' may have": "x;label\n1,234;a\n7;b\n",
    "row 3 has 5 cell(s)": CLEAN.replace("4.9", "4,9"),
    "row 9 has 2 cell(s)": CLEAN[:-12],
    "row 5 has no label": CLEAN.replace("FR,no", "FR,"),
    "row 3 has a stray quote": CLEAN.replace("4.9", '"4.9'),
    "column 'label': 'Café' looks like": CLEAN.replace("NA,café", "NA,Café"),
    "row 1 names the column 'mass' twice": CLEAN.replace("length", "mass"),
    "row 2 holds no values": CLEAN.replace("label", "label\n-,-,,"),
    "row 3, column 'x': 'heavy'": "x,label\n1.5,a\nheavy,b\nheavy,b\n",
    "column 'label': 1 row(s) have the label 'Total'": "label,x\n" + "a,1\n" * 20 + "Total,20\nb,2\n",
    "row 10 repeats the header": CLEAN + CLEAN,
    "row 1 looks like data": "1.5,2.5,3.5,a\n" + CLEAN,
    "row 10 is not UTF-8 text. If this is a CSV file": CLEAN.encode() + "1,2,FR,café\n".encode("cp1252"),
    "column 'label': '1.0' looks like": "x,label\n5,1\n6,1.0\n",
    "column 'label': 'd’Or' looks like": "label,x\nd'Or,a\nd’Or,b\n",
    "row 3, column 'x': 'true' is not": "x,label\n1.5,a\ntrue,b\n",
    "column 'label': the labels are amounts": "x,label\n" + "".join(f"1,{i}.5\n" for i in range(21)),
    "there is no label column 'label'": CLEAN.replace("label", "kind"),
    "there are no rows": CLEAN.splitlines()[0],
    "the file is empty": "",
    "row 1 is not UTF-8 text": b"PK\3\4\xb5 a workbook",
    "there is no column to learn from. The column 'x' looks like an id": "x,label\n"
    + "".join(f"n{i},a\n" for i in range(1001)),
}


@pytest.mark.parametrize("message", DOUBTFUL)
def test_a_doubtful_csv_names_the_file_row_and_cause(run, message):
    write("data.csv", DOUBTFUL[message])
    run("learn model.clair data.csv", error=f"data.csv: {message}")
    assert not Path("model.clair").exists()


def test_options_settle_doubts_and_the_model_remembers_them(run):
    write("one.csv", "who;zip;mass;kind\nann;007;1,234;山\nbob;7;2,345;川\n".encode("shift_jis"))
    run("learn m.clair one.csv --label kind --ignore who --text zip --decimal , --encoding shift_jis")
    write("two.csv", "MASS,Zip,who,kind\n1.234,007,cy,山\n2.345,8,di,川\n")
    assert run("evaluate m.clair two.csv --json")["accuracy"] == 1
    assert "no column 'who'" in run.notes and "column 'zip': the model has not learnt '8'" in run.notes
    write("three.csv", "zip\n7\n")
    run("predict m.clair three.csv", error="there is no column 'mass'")


@pytest.mark.parametrize(("encoding", "row"), [("cp1252", 3), ("utf-16", 1)])
def test_another_encoding_must_be_named(run, encoding, row):
    write("data.csv", CLEAN.encode(encoding))
    run(
        "learn m.clair data.csv", error=f"row {row} is not UTF-8 text. If this is a CSV file, pass --encoding"
    )
    run(f"learn m.clair data.csv --encoding {encoding}")
    assert run("info m.clair --json")["classes"] == ["007", "café", "no"]


def test_booleans_mean_the_same_however_they_are_written(run):
    frame = pd.DataFrame({"ripe": [True, True, False, False], "mass": [1.5, 2.5, 2.0, 3.0]})
    clf = ContinualClassifier().fit(frame, list("aabb"))
    for cells in ("true true false false", "TRUE True FALSE false", "1 1 0 0"):
        frame.assign(ripe=cells.split(), label=list("aabb")).to_csv("data.csv", index=False)
        np.testing.assert_array_equal(clf.predict_proba("data.csv"), clf.predict_proba(frame))
        np.testing.assert_array_equal(
            ContinualClassifier().fit("data.csv").predict_proba(frame), clf.predict_proba(frame)
        )


def test_whole_labels_with_a_point_never_become_new_classes(run):
    write("whole.csv", "x,label\n0,0\n9,1\n")
    write("point.csv", "x,label\n1,0.0\n8,1.0\n")
    assert ContinualClassifier().fit(pd.DataFrame({"x": [0, 9]}), [0, 1]).score("point.csv") == 1
    run("learn m.clair whole.csv")
    for command in ("learn", "evaluate"):
        run(f"{command} m.clair point.csv", error="'0.0' looks like another spelling of '0'")


def test_formulas_are_escaped_in_csv_only(run):
    labels = ["=1+1", "@SUM(A1)", "-2+3", "-1", 'a "b",\nc']
    with open("data.csv", "w", newline="") as file:
        csv.writer(file).writerows([("x", "label"), *enumerate(labels)])
    run("learn m.clair data.csv")
    rows = list(csv.DictReader(io.StringIO(run("predict m.clair data.csv"))))
    assert list(rows[0]) == ["input", "label", "probability", "uncertainty"]
    assert [row["label"] for row in rows] == ["'=1+1", "'@SUM(A1)", "'-2+3", *labels[3:]]
    assert [row["label"] for row in run("predict m.clair data.csv --json")] == labels


def test_npz(run):
    y = np.arange(1500) % 3
    x = np.random.default_rng(0).normal(size=(1500, 4)) + 9 * y[:, None]
    np.savez_compressed("rows.npz", X=x, y=y)
    np.savez("columns.npz", X=np.asfortranarray(x).astype(">f8"), y=y.astype(str))
    np.savez("unlabelled.npz", X=x)
    np.savez("pickled.npz", X=x, y=y.astype(object))
    write("cut.npz", Path("rows.npz").read_bytes()[:-99])
    run("learn m.clair rows.npz")
    assert run("evaluate m.clair columns.npz --json")["accuracy"] == 1
    assert [row["label"] for row in run("predict m.clair unlabelled.npz --json")] == y.tolist()
    run("learn m.clair columns.npz", error="already learnt")
    run("learn m.clair unlabelled.npz", error="no array 'y'")
    run("learn new.clair rows.npz --ignore 0", error="--ignore does not apply")
    run("learn m.clair pickled.npz", error="y has type object")
    run("learn m.clair cut.npz", error="cut.npz is damaged")


def picture(path, upright=False, shade=0, size=(32, 32), mode="RGB", **options):
    """A dark bar on white."""
    image = Image.new("RGB", (32, 32), "white")
    image.paste((shade,) * 3, (12, 0, 20, 32) if upright else (0, 12, 32, 20))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.resize(size).convert(mode).save(path, **options)


def test_a_messy_folder(run):
    forms = {"a.JPG": "RGB", "b.png": "P", "c.TIFF": "CMYK", "d.bmp": "L", "é/e.webp": "RGB", "f.png": "LA"}
    for i, (name, mode) in enumerate(forms.items()):
        picture(f"train/couche\u0301/{name}", shade=9 * i, size=(20 + 30 * i, 50), mode=mode)
        picture(f"train/upright/{name}", True, shade=9 * i, size=(50, 20 + 30 * i), mode=mode)
    for hidden in (".ipynb_checkpoints/a.png", "upright/.b.png", "__MACOSX/c.png"):
        picture(f"train/{hidden}")
    for stray in ("README.txt", "upright/Thumbs.db", "upright/._a.JPG", "upright/g.heic"):
        write(f"train/{stray}", "not an image")
    os.mkdir("train/nothing")
    os.symlink("..", "train/upright/loop")
    run("learn m.clair train --backbone conv")
    assert "Skipped 1 file(s) of a type that is not read (.txt)" in run.notes
    assert "Skipped 1 HEIC photo(s)" in run.notes and "hold no images: nothing" in run.notes
    info = run("info m.clair --json")
    assert (info["backbone"], info["classes"], info["class_counts"]) == (
        "conv",
        ["couché", "upright"],
        [6, 6],
    )

    exif = Image.Exif()
    exif[0x0112] = 6
    picture("test/upright/turned.jpg", exif=exif)
    assert run("evaluate m.clair test --json")["accuracy"] == 1
    (row,) = run("predict m.clair test/upright/turned.jpg --json")
    assert (Path(row["input"]).name, row["label"]) == ("turned.jpg", "upright")
    picture("test/$new^$/a.png")
    report = run("evaluate m.clair test --json --plot report.png")
    assert (report["accuracy"], report["unknown_classes"]) == (0.5, ["$new^$"])
    assert Image.open("report.png").width > 500
    both = run("predict m.clair test --json")
    assert len(both) == 2
    assert run("predict m.clair test/$new^$/a.png test/upright/turned.jpg --json") == both
    run("predict m.clair test train", error="Only images")

    before = Path("m.clair").read_bytes()
    write("test/upright/cut.jpg", Path("train/upright/a.JPG").read_bytes()[:-20])
    for command in ("learn", "predict"):
        run(f"{command} m.clair test", error="cut.jpg")
    run("learn m.clair train --backbone resnet18", error="cannot change")
    run("learn m.clair test/$new^$", error="no class folders")
    picture("set/train/cat/a.png")
    run("learn m.clair set", error="splits, not classes")
    assert Path("m.clair").read_bytes() == before


def test_image_folders_are_matched_by_name_not_by_number(run):
    picture("week1/flat/a.png")
    picture("week2/upright/a.png", upright=True)
    first, second = (ImageFolder(week, ToTensor()) for week in ("week1", "week2"))
    clf = ContinualClassifier("conv", shrinkage=1).learn(first).learn(DataLoader(Subset(second, [0])))
    assert clf.classes_.tolist() == ["flat", "upright"]
    assert clf.score(second) == clf.score("week1") == 1
    assert clf.predict(Path("week2").rglob("*.png")).tolist() == ["upright"]


def test_depth_transparency_and_size(tmp_path, monkeypatch):
    for level, name in [(1000, "a.png"), (1010, "b.png"), (40_000, "c.tif")]:
        Image.fromarray(np.full((3, 5), level, np.uint16)).save(tmp_path / name)
        torch.testing.assert_close(read_image(tmp_path / name), torch.full((3, 3, 5), level / 65535))
    Image.new("P", (2, 2)).save(tmp_path / "clear.png", transparency=0)
    assert read_image(tmp_path / "clear.png").min() == 1
    assert read_image(Image.new("L", (2100, 2048))).shape == (3, 1024, 1050)
    monkeypatch.setattr("clair_nb.classifier.image_files._MAX_PIXELS", 10)
    with pytest.raises(ValueError, match="a.png: it has 5 x 3 pixels"):
        read_image(tmp_path / "a.png")


@pytest.fixture
def weeks(run):
    """Three one-class files, and a model that has learnt the first."""
    for k, name in enumerate("abc"):
        write(f"{name}.csv", "x,label\n" + "".join(f"{k + i / 50},{name}\n" for i in range(9)))
    run("learn m.clair a.csv --name a")


def test_merge_forget_seal_and_replace(run, weeks):
    only_a = Path("m.clair").read_bytes()
    run("learn other.clair b.csv --name b")
    run("merge other.clair m.clair m.clair", error="'b' would be lost")
    run("merge m.clair m.clair other.clair")
    assert run("evaluate m.clair b.csv --json --plot table.pdf")["accuracy"] == 1
    run("forget m.clair z", error="The model has 'a', 'b'")
    run("forget m.clair b")
    assert Path("m.clair").read_bytes() == only_a
    run("learn m.clair b.csv --name a", error="already a lesson")
    run("learn m.clair b.csv --name a --replace")
    run("learn m.clair c.csv --name c")
    run("seal m.clair a c --name old")
    assert run("info m.clair --json")["lessons"] == [{"name": "old", "examples": 18, "classes": ["b", "c"]}]
    run("forget m.clair old")
    assert "classes   none" in run("info m.clair")
    run("predict m.clair a.csv", error="has not learnt anything")


def test_swapped_or_missing_arguments_destroy_nothing(run, weeks):
    data = Path("b.csv").read_bytes()
    run("learn b.csv m.clair", error="b.csv is damaged, or is not a classifier")
    run("merge b.csv m.clair m.clair", error="b.csv is damaged, or is not a classifier")
    run("learn . b.csv", error="is a folder")
    run("learn m.clair absent", error="no file or folder")
    run("forget absent.clair a", error="no classifier file")
    assert Path("b.csv").read_bytes() == data


def test_a_full_disk_leaves_the_model(run, weeks, monkeypatch):
    def fill_up(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = Path("m.clair").read_bytes()
    monkeypatch.setattr(storage, "save_file", fill_up)
    run("learn m.clair b.csv", error="No space left")
    assert Path("m.clair").read_bytes() == before and not list(Path().glob(".*.partial*"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_while_saving_leaves_the_model_and_frees_the_lock(run, weeks):
    def die_before_the_rename():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        main(["learn", "m.clair", "b.csv"])

    child = multiprocessing.get_context("fork").Process(target=die_before_the_rename, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == -signal.SIGKILL and list(Path().glob(".*.partial*"))
    run("learn m.clair c.csv")
    assert run("info m.clair --json")["classes"] == ["a", "c"]
    assert not list(Path().glob(".*.partial*"))


def test_two_learns_at_once_keep_both_lessons(run, weeks, monkeypatch):
    """The second starts after the first has read the model. The first saves once the second waits."""
    second = threading.Thread(target=main, args=(["learn", "m.clair", "c.csv"],))
    waiting, save = threading.Event(), ContinualClassifier.save

    def slow_save(self, path):
        if threading.current_thread() is not second:
            second.start()
            assert waiting.wait(120)
        save(self, path)

    monkeypatch.setattr("clair_nb.cli._models.note", lambda text: "Waiting" in str(text) and waiting.set())
    monkeypatch.setattr(ContinualClassifier, "save", slow_save)
    with warnings.catch_warnings():  # the two commands restore the warning hooks out of order
        main(["learn", "m.clair", "b.csv"])
        second.join()
    assert ContinualClassifier.load("m.clair").classes_.tolist() == ["a", "b", "c"]


def test_a_longer_csv_needs_no_more_memory(run):
    peaks = []
    for rows in (3_000, 3_000, 15_000):  # the first run also pays for imports
        write("data.csv", "x,z,label\n" + "".join(f"{i / 7},{i % 13},{i % 3}\n" for i in range(rows)))
        tracemalloc.start()
        try:
            run(f"learn {len(peaks)}.clair data.csv")
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]
