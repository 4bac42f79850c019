"The benchmark's clock and report. No test here asserts a speed."

import itertools
import re
import time
from types import SimpleNamespace

import pytest
import torch

from clair_nb.cli import main
from clair_nb.experiments import _linearise_speed, speed


def test_a_coarse_clock_still_times_a_quick_call(monkeypatch):
    now = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(time, "process_time", lambda: int(now.seconds * 64) / 64)

    def job():
        now.seconds += 0.001

    assert speed._turn(job, torch.device("cpu")) == pytest.approx(0.001, rel=0.02)


def test_a_turn_on_a_gpu_counts_its_own_queued_work_and_no_other(monkeypatch):
    gpu = SimpleNamespace(seconds=0.0, queued=5.0)

    def launch():
        gpu.seconds, gpu.queued = gpu.seconds + 0.01, gpu.queued + 0.02

    def synchronize(device):
        assert device == torch.device("cuda:1")
        gpu.seconds, gpu.queued = gpu.seconds + gpu.queued, 0.0

    monkeypatch.setattr(time, "perf_counter", lambda: gpu.seconds)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    assert speed._turn(launch, torch.device("cuda:1")) == pytest.approx(0.03)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_missing_gpu_is_never_replaced_by_the_cpu():
    with pytest.raises(ValueError, match="cuda"):
        speed.benchmark(device="cuda")


def test_every_contender_keeps_to_its_device(monkeypatch):
    "The meta device refuses to mix with the CPU, as a GPU does."
    monkeypatch.setattr("clair_nb.continual.learners._require_finite", lambda *_: None)
    contenders = speed._contenders(8, 16, "meta", dense=True)
    assert not any("no C" in name for name in contenders)
    for name, kind in itertools.product(contenders, ("train", "predict")):
        contenders[name][kind]()


def test_the_report_names_the_device_and_leaves_out_what_did_not_run():
    def rows(clair):
        costs = {"tuned": 2.0, "CLAIR": clair}
        keys = ("train_ms", "train_mb", "predict_ms", "predict_mb")
        return {name: dict.fromkeys(keys, cost) for name, cost in costs.items()}

    machine = {"device": "cuda", "hardware": "A card", "torch": "2", "cuda_graphs": True}
    cases = {"base": rows(3.0), "dense": rows(2.5), "batch_x10": rows(9.0), "width_x10": rows(9.0)}
    report = speed.speed_report({"environment": machine, **cases})
    assert report.startswith("A card (cuda), torch 2, CUDA graphs on.")
    assert "CLAIR ÷ tuned | 1.50 | 1.25" in report
    assert "no C" not in report


@pytest.mark.parametrize("oracle", [True, False])
def test_the_section_on_linearise_runs_from_the_command_line(oracle, monkeypatch, capsys):
    if oracle:
        pytest.importorskip("laplace")
    else:
        monkeypatch.setattr(_linearise_speed, "find_spec", lambda name: None)
    monkeypatch.setattr(_linearise_speed, "_NETWORKS", {"tiny": "test_resnet"})
    main(["bench", "--only", "linearise", "--rounds", "1"])
    report = capsys.readouterr().out
    assert re.search(r"`predict`, in plain passes \| \d", report) and "CLAIR" not in report
    assert ("not installed" in report) != oracle


def test_the_section_on_protect_runs_from_the_command_line(monkeypatch, capsys):
    tiny = {"tiny": lambda: (torch.nn.Linear(8, 2), torch.randn(4, 8))}
    monkeypatch.setattr(_linearise_speed, "_TIMED", tiny)
    main(["bench", "--only", "protect", "--rounds", "1"])
    report = capsys.readouterr().out
    assert re.search(r"with four sites \| \d", report) and "`predict`" not in report
