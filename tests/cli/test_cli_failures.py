"""When the system or the input is at fault: one true message, at once, and output that stays valid."""

import _pyio
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from clair_nb import ContinualClassifier


@pytest.fixture
def model(run):
    Path("data.csv").write_text("x,label\n1,a\n2,a\n8,b\n9,b\n")
    run("learn m.clair data.csv --name one")
    Path("more.csv").write_text("x,label\n20,c\n")
    return Path("m.clair")


def imported_by(*commands):
    """The large libraries that a fresh process imports for `commands`, their statuses, and their errors."""
    script = (
        "import json, sys; from clair_nb.cli import main\n"
        "statuses = [main(line.split()) for line in sys.argv[1:]]\n"
        "print(json.dumps([sorted({'torch', 'sklearn', 'matplotlib'} & set(sys.modules)), statuses]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, *commands], capture_output=True, text=True, check=True
    )
    return *json.loads(done.stdout.splitlines()[-1]), done.stderr


def test_a_missing_or_oversized_file_is_refused_before_the_large_imports(model):
    Path("wide.csv").write_text(("1," * 50_000 + "label\n") * 3)
    Path("long.csv").write_text("x" * 20_000_000)
    commands = {
        "learn m.clair absent.csv": "no file or folder at absent.csv",
        "predict absent.clair data.csv": "no classifier file at absent.clair",
        "evaluate m.clair nowhere": "no file or folder at nowhere",
        "merge out.clair m.clair lost.clair": "no classifier file at lost.clair",
        "info gone.clair": "no classifier file at gone.clair",
        "learn m.clair wide.csv": "50,001 columns, and the limit is 8,192",
        "learn m.clair long.csv": "line 1 is longer than the limit",
    }
    libraries, statuses, errors = imported_by(*commands)
    assert (libraries, set(statuses)) == ([], {1})
    assert all(message in line for message, line in zip(commands.values(), errors.splitlines(), strict=True))


def test_a_wide_file_below_a_title_is_refused(run):
    Path("wide.csv").write_text("Genes, 2024\n" + ("1," * 50_000 + "label\n") * 3)
    run("learn m.clair wide.csv", error="row 2 has 50,001 columns")


def test_a_huge_label_is_refused_in_a_short_message(run):
    labels = ["a"] * 50 + ["x" * 100_000]
    Path("data.csv").write_text("x,label\n" + "".join(f"1,{label}\n" for label in labels))
    np.savez_compressed("data.npz", X=np.ones((51, 1)), y=labels)
    for name in ("data.csv", "data.npz"):
        run(f"learn m.clair {name}", error="100,000 characters, and the limit is 1,000")
        assert len(run.notes) < 300


@pytest.mark.parametrize(
    "allocate", [lambda: np.empty(2**59), lambda: torch.empty(2**59), lambda: bytes(2**62)]
)
def test_out_of_memory(run, model, monkeypatch, allocate):
    monkeypatch.setattr(ContinualClassifier, "learn", lambda *_, **__: allocate())
    run("learn m.clair more.csv", error="Out of memory")


@pytest.mark.parametrize(
    "command", ["learn loop data.csv", "learn m.clair loop", "info loop", "merge loop m.clair m.clair"]
)
def test_a_loop_of_links(run, model, command):
    os.symlink("loop", "loop")
    run(command, error="Cannot read loop: Too many levels of symbolic links")


def test_an_unreadable_model(run, model, monkeypatch):
    def denied(self, *_, **__):  # permissions would not stop a test that runs as root
        raise PermissionError(13, "Permission denied", str(self))

    monkeypatch.setattr(Path, "open", denied)
    run("info m.clair", error="Cannot read m.clair: Permission denied")


def test_a_read_only_model_predicts_and_is_never_replaced(run, model):
    before = model.read_bytes()
    model.chmod(0o444)
    for command in ("learn m.clair more.csv", "forget m.clair one", "merge m.clair m.clair m.clair"):
        run(command, error="m.clair is read-only")
    assert model.read_bytes() == before and len(run("predict m.clair data.csv --json")) == 4


@pytest.mark.filterwarnings("error:Glyph")
def test_control_characters_stay_text(run):
    Path("data.csv").write_text("x,label\n1,a\x01<b>\n2,a\x01<b>\n8,\x1b[2Jc\n9,\x1b[2Jc\n")
    run("learn m.clair data.csv")
    for printed in (run("evaluate m.clair data.csv --plot report.svg"), run("info m.clair")):
        assert r"\x1b[2Jc" in printed and "\x1b" not in printed
    assert ElementTree.parse("report.svg").getroot().tag.endswith("svg")


def test_no_blank_lines_where_lines_end_as_on_windows(run, monkeypatch):
    Path("data.csv").write_bytes(b'x,label\n1,a\n9,"b\rc"\n')
    run("learn m.clair data.csv")
    monkeypatch.setattr(os, "linesep", "\r\n")  # which the Python version of `open` obeys
    monkeypatch.setattr(
        tempfile, "TemporaryFile", lambda *args, **options: _pyio.open("held", *args, **options)
    )
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), newline="\r\n"))
    run("predict m.clair data.csv")
    assert [line.split(b",")[1] for line in written.getvalue().split(b"\n")[:-1]] == [
        b"label",
        b"a",
        b'"b\rc"',
    ]
    assert written.getvalue().count(b"\r") == 1


def test_work_on_a_table_imports_no_torch(model):
    Path("held.csv").write_text("x,label\n" + "1.5,a\n8.5,b\n" * 20)
    commands = ["learn m.clair more.csv", "calibrate m.clair held.csv", "predict m.clair data.csv --abstain"]
    commands += ["evaluate m.clair data.csv", "review m.clair data.csv", "info m.clair", "forget m.clair one"]
    libraries, statuses, errors = imported_by(*commands)
    assert (libraries, set(statuses)) == (["sklearn"], {0}), errors
    assert imported_by("predict m.clair data.csv")[:2] == ([], [0])
