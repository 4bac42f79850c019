"""The ten-client benchmark, its table, and their commands."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from clair_nb.cli.app import main
from clair_nb.core.data import Images
from clair_nb.experiments import federated_table as table_module
from clair_nb.experiments.federated_benchmark import (
    _client_data,
    _configure,
    _run,
    run_federated,
    split_among_clients,
)
from clair_nb.federated import Server

ROOT = Path(__file__).parents[2]
KEPT = ROOT / "paper_figures/federated"


def federate(out, *more, method="fedlap-cov", rounds=2):
    words = (
        f"federate --method {method} --split heterogeneous --dataset digits --set epochs=1 --rounds {rounds}"
    )
    return main([*words.split(), "--out", str(out), *more])


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(rows=st.integers(10, 300), clients=st.integers(1, 10), seed=st.integers(0, 999))
def test_a_split_gives_each_row_to_one_client_and_each_client_a_row(rows, clients, seed):
    for split in "heterogeneous", "homogeneous":
        shares = split_among_clients(torch.arange(rows) % 7, split, clients=clients, seed=seed)
        assert sorted(torch.cat(shares).tolist()) == list(range(rows))
        assert len(shares) == clients and min(map(len, shares)) >= 1
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_both_splits_hold_the_same_6000_images_and_none_from_validation():
    rows = torch.arange(20_000)
    images = Images(rows, rows % 10, rows[:0], rows[:0])
    held = []
    for split in "homogeneous", "heterogeneous":
        clients, (validation, _) = _client_data(images, split, seed=1)
        held.append({row for x, _ in clients for row in x.tolist()})
        assert torch.cat([y for _, y in clients]).bincount().tolist() == [600] * 10
        assert len(validation) == 6000 and held[-1].isdisjoint(validation.tolist())
    assert held[0] == held[1] and len(held[0]) == 6000


def test_repeating_the_command_resumes_it(tmp_path, monkeypatch):
    assert federate(tmp_path / "unbroken") == 0
    update, updated = Server.update, []

    def interrupt_round_2_once(server, replies):
        updated.append(server.round + 1)
        if updated == [1, 2]:
            raise OSError("the power failed")
        return update(server, replies)

    monkeypatch.setattr(Server, "update", interrupt_round_2_once)
    assert [federate(tmp_path / "resumed") == 0 for _ in range(3)] == [False, True, True]
    assert updated == [1, 2, 2]
    resumed, unbroken = (
        json.loads((tmp_path / name / "result.json").read_text()) for name in ("resumed", "unbroken")
    )
    assert resumed == unbroken and len(resumed["accuracy"]) == 2


def test_mistakes_give_one_message_and_lose_nothing(tmp_path, capsys):
    assert federate(tmp_path, method="FedAvg") == 0
    before = (tmp_path / "result.json").read_bytes()
    for more, message in [
        (["--seed", "1"], "seed is 0 there and 1 here"),
        (["--seed", "-1"], "seed must be"),
        (["--rounds", "1"], "already holds 2 rounds"),
        (["--set", "alpha=1"], "not 'alpha'"),
        (["--set", "epochs=many"], "epochs must be"),
    ]:
        assert federate(tmp_path, *more, method="fedavg") != 0
        assert message in capsys.readouterr().err
    assert (tmp_path / "result.json").read_bytes() == before


def test_a_version_1_result_is_still_read(tmp_path):
    shutil.copy(ROOT / "tests/fixtures/federate_result_v1.json", tmp_path / "result.json")
    kept = json.loads((tmp_path / "result.json").read_text())
    local = {"epochs": 1, "batch_size": 64, "learning_rate": 1e-3}
    assert (
        run_federated("fedavg", "homogeneous", tmp_path, rounds=2, dataset="digits", settings=local) == kept
    )
    assert not (tmp_path / "federation.safetensors").exists()


TABLE = ["federate-table", "--dataset", "digits", "--seeds", "1", "--rounds", "1"]


@pytest.fixture(scope="module")
def tabled(tmp_path_factory):
    """A folder in which two processes have made the table."""
    assert main([*TABLE, "--out", str(folder := tmp_path_factory.mktemp("table")), "--jobs", "2"]) == 0
    return folder


def test_the_table_command_runs_everything_once(tabled, capsys, monkeypatch):
    table = (tabled / "table.md").read_text()
    assert "FedLap-Func" in table and "published" not in table
    runs = [json.loads(path.read_text()) for path in (tabled / "runs").iterdir()]
    merged = [run["accuracy"] for run in runs if run["config"]["method"] == "one-round"]
    assert len(runs) == 14 and merged[0] == merged[1] > [0.95]  # merging is exact, so the split cannot matter
    monkeypatch.setattr(table_module, "_measure", lambda *_, **__: pytest.fail("a finished run ran again"))
    assert main([*TABLE, "--out", str(tabled)]) == 0
    assert capsys.readouterr().out == table


def test_the_table_is_the_same_on_ray(tabled, cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("clair_nb.core._workers._on_cores", lambda *_: pytest.fail("it ran here"))
    assert main([*TABLE, "--out", str(tmp_path), "--ray-address", cluster]) == 0
    assert (tmp_path / "table.md").read_text() == (tabled / "table.md").read_text()


def test_the_kept_table_is_what_the_kept_runs_give(tmp_path, monkeypatch):
    monkeypatch.setattr(table_module, "load_images", lambda *_: pytest.fail("a kept run is missing"))
    shutil.copytree(KEPT / "runs", tmp_path / "runs")
    assert table_module.federated_table(tmp_path) + "\n" == (KEPT / "table.md").read_text()


def test_the_code_still_gives_a_kept_run(data_dir):
    config = _configure("fedlap-cov", "heterogeneous", 50, 0, "fashion-mnist")
    (kept,) = [
        run for p in (KEPT / "runs").iterdir() if (run := json.loads(p.read_text()))["config"] == config
    ]
    # Rounding differs between processors, and training amplifies it.
    assert _run(config | {"rounds": 2}, data_dir)["accuracy"] == pytest.approx(kept["accuracy"][:2], abs=0.03)
