"""A request for a GPU is answered by a GPU, or not at all."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from clair_nb.cli import main
from clair_nb.continual.scenarios import load_benchmark
from clair_nb.core.devices import pick_device
from clair_nb.experiments import _runs, reproduce
from clair_nb.experiments.methods import METHODS, make_learner

ROOT = Path(__file__).parents[2]
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


def test_auto_passes_over_a_gpu_whose_driver_is_too_old(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert pick_device().type != "cuda"
    with pytest.raises(ValueError, match="not available"):
        pick_device("cuda")


@without_gpu
def test_kept_cpu_results_do_not_answer_for_a_missing_gpu(capsys):
    assert main(["reproduce", "--device", "cuda", "--out", str(ROOT / "paper_figures")]) == 1
    printed = capsys.readouterr()
    assert "'cuda' is not available" in printed.err and not printed.out
    assert not (ROOT / "paper_figures/cuda").exists()


@without_gpu
@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("make"), reason="needs make")
def test_make_gpu_stops_without_one(tmp_path):
    command = ["make", "gpu", f"PYTHON={sys.executable}", f"GPU_OUT={tmp_path / 'out'}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode and "needs an NVIDIA GPU" in done.stdout and not list(tmp_path.iterdir())


def test_each_kind_of_device_trains_and_keeps_its_own_results(tmp_path, monkeypatch):
    trained = []

    def run(config, device, data_dir):
        trained.append(device)
        return {"environment": {"device": device.partition(":")[0]}}

    def devices(device, folder=tmp_path):
        return {r["environment"]["device"] for r in reproduce.run_protocol(["gem"], 1, folder, device=device)}

    monkeypatch.setattr(reproduce, "_run", run)
    monkeypatch.setattr(_runs, "pick_device", lambda name: None)
    monkeypatch.setattr(reproduce, "load_images", lambda *_: None)
    for device, kind in {"cpu": "cpu", "cuda": "cuda", "cuda:1": "cuda", "auto": "cpu"}.items():
        assert devices(device) == {kind}
    assert trained == ["cpu"] * 3 + ["cuda"] * 3
    assert len(list(tmp_path.glob("runs/*"))) == len(list(tmp_path.glob("cuda/runs/*"))) == 3
    assert devices("cpu", tmp_path / "cuda") == {"cpu"}


def test_the_papers_own_rows_are_trained_first():
    methods = [row for row, _ in reproduce._protocol(reproduce._ROWS, 1, False)]
    assert {method.removesuffix("-full") for method in methods[:18]} == set(reproduce._PAPER)


def trained_on(device, method, **settings):
    scenario = load_benchmark("split-digits")
    learner = make_learner(method, "split-digits", epochs=1, **settings).start(
        scenario.problem, device=device
    )
    for task in scenario.train[:3]:
        learner.learn(task)
    return learner.predict(scenario.test[0].x).probabilities.cpu()


CASES = [(name, {}) for name, kind in METHODS.items() if hasattr(kind, "epochs")]
CASES.append(("adaclair", {"covariance": "full"}))


@pytest.mark.cuda
@pytest.mark.parametrize(("method", "settings"), CASES)
def test_a_gpu_run_repeats_and_its_cuda_graph_changes_nothing(method, settings, monkeypatch):
    monkeypatch.delenv("CLAIR_NB_CUDA_GRAPHS", raising=False)
    plain = trained_on("cuda", method, **settings)
    assert torch.equal(trained_on("cuda", method, **settings), plain)
    monkeypatch.setenv("CLAIR_NB_CUDA_GRAPHS", "1")
    torch.testing.assert_close(trained_on("cuda", method, **settings), plain, atol=5e-3, rtol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("method", ["adaclair", "masclair", "finetune"])
def test_a_gpu_learns_what_the_cpu_learns(method):
    torch.testing.assert_close(trained_on("cuda", method), trained_on("cpu", method), atol=2e-2, rtol=0)
