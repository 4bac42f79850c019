"""The study of protecting and merging, on a tiny network and made-up images and sentences."""

from functools import cache
from statistics import fmean

import pytest
import torch
from torch import nn

from clair_nb.experiments import _keeping_study as study


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    def pool(name, test):
        random = torch.Generator().manual_seed(len(name))
        centres = torch.randint(40, 216, (4, 3, 2, 2), generator=random)
        y = torch.arange(400) % 4
        noise = torch.randint(-40, 40, (2, 400, 3, 2, 2), generator=random)[int(test)]
        return (centres[y] + noise).to(torch.uint8), y

    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 512))
    monkeypatch.setattr(study, "_pool", pool)
    monkeypatch.setattr(study, "_backbone", lambda text: backbone)
    monkeypatch.setattr(study, "tasks", study.tasks.__wrapped__)
    for name in "images", "objects":
        rows = {"train": 160, "validation": 40, "test": 40}
        monkeypatch.setitem(study.SUITES, name, study.SUITES[name]._replace(rows=rows, batch=16))


@pytest.mark.parametrize("suite", ["images", "objects"])
def test_no_row_is_in_two_parts(suite):
    train, validation, test = (
        {tuple(row.flatten().tolist()) for task in study.tasks(suite, part, 1) for x, _ in task for row in x}
        for part in ("train", "validation", "test")
    )
    assert len(train) > len(validation) > 0 and not (train & validation or (train | validation) & test)


@pytest.mark.parametrize(
    ("suite", "methods"),
    [
        ("images", ["alone", "plain", "ewc", "protected", "merged", "merged, no data", "task arithmetic"]),
        ("objects", ["frozen", "all at once", "protected", "merged, sums again"]),
    ],
)
def test_each_method_learns_and_a_baseline_is_tested_at_its_best_validation_value(tmp_path, suite, methods):
    pytest.importorskip("peft")
    where = tmp_path / "runs", tmp_path / "scratch"
    for method in methods:
        [run] = study.tested(*where, suite, method, 1e-3, seeds=[0])
        assert run["config"]["part"] == "test" and fmean(run["accuracy"]) > 80, method
        scores = {
            value: fmean(study.runs(*where, suite, method, value, 1e-3, "validation", [0])[0]["accuracy"])
            for value in study.GRIDS.get(method, [])
        }
        assert not scores or scores[run["config"]["value"]] == max(scores.values())


@pytest.fixture
def texts(tmp_path, monkeypatch):
    """Each set's files, in which a sentence's first words give its class, and tiny models to read them."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("peft")
    monkeypatch.undo()  # the made-up images
    monkeypatch.setenv("CLAIR_NB_DATA", str(tmp_path))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "d", *map(str, range(10))]
    tokeniser = transformers.BertTokenizer({word: i for i, word in enumerate(words)})
    rows = [(i % 2, " ".join(4 * "ab"[i % 2] + f"{i:04}")) for i in range(3000)]
    labelled = "\n".join(f"{y} {text}" for y, text in rows)
    files = dict.fromkeys(["sentences/mpqa.all", "sentences/subj.all"], labelled)
    for part in "train", "test":
        files[f"sentences/TREC.{part}.all"] = files[f"sentences/stsa.binary.{part}"] = labelled
        files[f"emotion/{part}_text.txt"] = "\n".join(text for _, text in rows)
        files[f"emotion/{part}_labels.txt"] = "\n".join(str(y) for y, _ in rows)
        files[f"banking77/{part}.csv"] = "text,category\n" + "\n".join(f"c d c d c,{y}" for y, _ in rows)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    sizes = {"vocab_size": len(words), "num_hidden_layers": 1, "num_attention_heads": 2}
    models = {
        "MINILM": transformers.BertModel(
            transformers.BertConfig(**sizes, hidden_size=384, intermediate_size=8)
        ),
        "_DECODER": transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, hidden_size=32)),
    }
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
        tokeniser.save_pretrained(tmp_path / name)
        monkeypatch.setattr(study, name, str(tmp_path / name))
    for name in "_pool", "_tokeniser", "_backbone", "tasks":
        monkeypatch.setattr(study, name, cache(getattr(study, name).__wrapped__))
    rows = {"train": 96, "validation": 16, "test": 32}
    monkeypatch.setitem(study.SUITES, "text", study.Suite(("emotion", "mpqa"), 0, rows, 8))
    return tmp_path / "runs", tmp_path


def test_text_is_learnt_in_turn_and_merged_by_the_peers(texts):
    assert not set(study.sentences("mpqa", "train")) & set(study.sentences("mpqa", "test"))
    for method, value in ("osf", 0.5), ("ties", 1.0):
        [run] = study.runs(*texts, "text", method, value, 1e-4, "test", [0])
        assert min(run["accuracy"]) > 90, method


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_protected_decoder_forgets_less(texts, method):
    plain, protected = (
        study.runs(*texts, "decoder", method, strength, 3e-3, "test", [0])[0]["losses"]
        for strength in (None, 10.0)
    )
    (old, new), (plain_old, _), (kept_old, kept_new) = plain["0"], plain["24"], protected["24"]
    assert kept_new < new and abs(kept_old - old) < plain_old - old
