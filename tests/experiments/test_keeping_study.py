"""The study of protecting and merging, on a tiny network and made-up images."""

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
