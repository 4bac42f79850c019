"""A request for a GPU is answered by a GPU, or not at all."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import timm
import torch

from clair_nb import linearise
from clair_nb.cli import main
from clair_nb.continual.scenarios import Problem, Task, load_benchmark
from clair_nb.core.devices import pick_device
from clair_nb.duality.compact_memory import CompactMemory
from clair_nb.duality.exact import Exact
from clair_nb.duality.exact_wide import ExactWide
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


def test_the_cuda_tests_import_only_what_a_bare_machine_has():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    wanted = {re.split("[<>=]", each)[0] for each in project["dependencies"]} | {"pytest"}
    bare = {name for name, homes in packages_distributions().items() if wanted & {h.lower() for h in homes}}
    for path in (ROOT / "tests").rglob("*.py"):
        if "mark.cuda" in (text := path.read_text(encoding="utf-8")) or path.name == "conftest.py":
            body = ast.parse(text).body
            names = [node.module for node in body if isinstance(node, ast.ImportFrom)]
            names += [alias.name for node in body if isinstance(node, ast.Import) for alias in node.names]
            extra = {name.partition(".")[0] for name in names} - bare - sys.stdlib_module_names
            assert extra <= {"clair_nb"}, f"`make gpu` could not collect {path.name}"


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


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("learner", "shape", "tolerance"),
    [(each, (6,), 1e-3) for each in (Exact(), Exact(rank=3), CompactMemory())]
    + [(ExactWide(width=37, ridge=1.0), shape, 1e-2) for shape in ((1, 12, 9), (3, 40, 33), (5,))],
)
def test_an_exact_posterior_on_a_gpu_agrees_with_the_cpu(learner, shape, tolerance):
    x, y = torch.rand(90, *shape, generator=torch.Generator().manual_seed(0)), torch.arange(90) % 3
    x[torch.arange(90), ..., y] += 1
    answers = {}
    for device in ("cpu", "cuda"):
        learner.start(Problem(shape, 3, "class"), device=device).learn(Task(x, y, torch.ones(3).bool()))
        answers[device] = learner.predict(x).probabilities
    assert answers["cuda"].is_cuda
    torch.testing.assert_close(answers["cuda"].cpu(), answers["cpu"], atol=tolerance, rtol=0)


class Recurrent(torch.nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


def small_network(name):
    if name == "lstm":
        return Recurrent(4, 3, batch_first=True), torch.randn(3, 5, 4).double()
    if name == "gpt2":
        hf = pytest.importorskip("transformers")
        config = hf.GPT2Config(vocab_size=7, n_embd=8, n_layer=1, n_head=2, num_labels=3, pad_token_id=0)
        return hf.GPT2ForSequenceClassification(config), torch.randint(1, 7, (3, 4))
    return timm.create_model(name, num_classes=3), torch.randn(3, 3, 160, 160).double()


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "gpt2", "lstm"])
def test_a_linearised_network_on_a_gpu_agrees_with_the_cpu(name):
    torch.manual_seed(0)
    model, x = small_network(name)
    net = linearise(model.double(), 0.1)
    expected = net(x).var
    torch.testing.assert_close(net.cuda()(x).var.cpu(), expected)
