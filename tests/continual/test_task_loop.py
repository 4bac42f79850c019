"""Every method through the task loop: resuming, devices, a user's own data, and bad input."""

import json
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from clair_nb.cli.app import main
from clair_nb.continual import learners
from clair_nb.continual.clair import AdaCLAIR, MasCLAIR, PlaCLAIR
from clair_nb.continual.memory import FineTune, Replay
from clair_nb.continual.quadratic import EWC
from clair_nb.continual.scenarios import Task, from_tasks, load_benchmark
from clair_nb.continual.task_loop import learn_tasks
from clair_nb.experiments.folders import _benchmark
from clair_nb.experiments.methods import METHODS, run_benchmark
from clair_nb.propagation import layers
from clair_nb.propagation.mask import variance_mask

pytestmark = pytest.mark.filterwarnings("ignore:.*forgets old classes", "ignore:.*did not learn")
FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {"epochs": 1, "batch_size": 16, "samples": 3, "fisher_examples": 4, "references": 4, "kernels": 4}
SMALL |= {"width": 32, "units": 8, "image_size": 56, "curvature_examples": 4}


def small(method, **settings):
    known = {each.name for each in fields(METHODS[method])}
    return METHODS[method](**{key: value for key, value in SMALL.items() if key in known}, **settings)


@pytest.fixture(scope="module")
def tiny():
    def shrink(tasks):
        return [replace(task, x=task.x[:32], y=task.y[:32]) for task in tasks[:3]]

    whole = {kind: load_benchmark("split-digits", kind) for kind in ("domain", "class", "task")}
    return {kind: replace(s, train=shrink(s.train), test=shrink(s.test)) for kind, s in whole.items()}


def blobs(labels, n=40):
    y = np.repeat(labels, n)
    centres = np.stack([np.random.RandomState(sum(map(ord, str(label)))).randn(6) for label in y])
    return 3 * centres + 0.3 * np.random.RandomState(n).randn(len(y), 6), y


def crash_in(learner, task_number):
    learn, calls = learner.learn, iter(range(1, 99))

    def failing(task):
        learn(task)
        if next(calls) == task_number:
            raise KeyboardInterrupt

    learner.learn = failing
    return learner


@pytest.mark.parametrize("kind", ["domain", "class", "task"])
@pytest.mark.parametrize("method", METHODS)
def test_a_resumed_run_equals_an_uninterrupted_one(tiny, tmp_path, method, kind):
    state = torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        learn_tasks(crash_in(small(method), 3), tiny[kind], device="cpu", out=tmp_path)
    resumed, whole = small(method), small(method)
    result = learn_tasks(resumed, tiny[kind], device="cpu", out=tmp_path)
    assert result == learn_tasks(whole, tiny[kind], device="cpu")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="the switch is newer")
@pytest.mark.parametrize("method", ["adaclair", "ewc"])
def test_pytorchs_precision_switch_changes_nothing_on_a_cpu(tiny, method, monkeypatch):
    expected = learn_tasks(small(method), tiny["domain"], device="cpu")
    monkeypatch.setattr(torch.backends, "fp32_precision", "ieee")
    assert learn_tasks(small(method), tiny["domain"], device="cpu") == expected


def test_a_killed_command_resumes_to_the_same_result(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    args = [
        "run",
        "--benchmark",
        "split-digits",
        "--method",
        "MASclair",
        "--epochs",
        "2",
        "--device",
        "cpu",
        "--set",
        "adaptive=true",
    ]
    program = "import sys; from clair_nb.cli.app import main; main(sys.argv[1:])"
    with subprocess.Popen([sys.executable, "-c", program, *args, "--out", tmp_path / "a"]) as process:
        while process.poll() is None and not (tmp_path / "a/checkpoint.safetensors").exists():
            time.sleep(0.002)
        process.kill()
    assert (tmp_path / "a/checkpoint.safetensors").exists() and not (tmp_path / "a/result.json").exists()
    for folder in "ab":
        assert main([*args, "--out", str(tmp_path / folder)]) == 0
    assert (tmp_path / "a/result.json").read_text() == (tmp_path / "b/result.json").read_text()


def test_repeating_a_finished_run_keeps_its_hardware(tiny, tmp_path):
    result = learn_tasks(small("finetune"), tiny["domain"], device="cpu", out=tmp_path)
    result["environment"]["hardware"] = "another machine"
    (tmp_path / "result.json").write_text(json.dumps(result))
    assert learn_tasks(small("finetune"), tiny["domain"], device="cpu", out=tmp_path) == result
    with pytest.raises(ValueError, match="is a file"):
        learn_tasks(small("finetune"), tiny["domain"], out=tmp_path / "result.json")


def test_seeds_differ(tiny):
    first, second = (learn_tasks(small("placlair"), tiny["domain"], seed, "cpu") for seed in (0, 1))
    assert first["variance"] != second["variance"]


def stored_run():
    pairs = [blobs([0, 1], 8), blobs([2, 3], 8)]
    network = nn.Sequential(layers.Linear(6, 4))
    return AdaCLAIR(network=network, epochs=20, lr=0.05), from_tasks(pairs, pairs, "task")


def test_the_kept_version_1_run_opens(tmp_path):
    shutil.copytree(FIXTURES / "run_v1", tmp_path / "run")
    stored = json.loads((tmp_path / "run/result.json").read_text())
    learner, scenario = stored_run()
    learner.learn = None  # nothing may be trained again
    with pytest.warns(UserWarning, match="Release 0.1 .* These are its results"):
        result = learn_tasks(learner, scenario, device="cpu", out=tmp_path / "run")
    assert result["metrics"] == stored["metrics"]
    last = scenario.test[-1]
    assert learner.predict(last.x).variance.mean().item() == pytest.approx(
        stored["variance"][-1][-1], rel=1e-3
    )


def test_the_kept_version_2_run_resumes(tmp_path):
    shutil.copytree(FIXTURES / "run_v2", tmp_path / "run")
    learner, scenario = small_run()
    learnt, learn = [], learner.learn
    learner.learn = lambda task: learnt.append(learn(task))
    assert learn_tasks(learner, scenario, device="cpu", out=tmp_path / "run")["accuracy"] == [[1], [1, 1]]
    assert len(learnt) == 1


def small_run(start=0.0):
    network = nn.Linear(2, 4)
    for weight in network.parameters():
        nn.init.constant_(weight, start)
    pairs = [(torch.eye(2), [0, 1]), (-torch.eye(2), [2, 3])]
    return FineTune(network=network, epochs=5, lr=0.1), from_tasks(pairs, pairs, "task")


def test_other_weights_are_another_run(tmp_path):
    first = learn_tasks(*small_run(), device="cpu", out=tmp_path)
    for _ in ("with the checkpoint", "with only the result"):
        with pytest.raises(ValueError, match="another run .its network started from other weights"):
            learn_tasks(*small_run(0.5), device="cpu", out=tmp_path)
        assert learn_tasks(*small_run(), device="cpu", out=tmp_path) == first
        (tmp_path / "checkpoint.safetensors").unlink()


def test_a_function_is_known_by_what_it_builds(tmp_path):
    def run(activation):
        learner = FineTune(
            network=lambda outputs: nn.Sequential(nn.Linear(2, 3), activation(), nn.Linear(3, outputs))
        )
        return learn_tasks(learner, small_run()[1], device="cpu", out=tmp_path)

    assert run(nn.ReLU) == run(nn.ReLU)
    with pytest.raises(ValueError, match="another run"):
        run(nn.Tanh)


def test_a_setting_that_only_one_run_records_had_its_default_in_the_other(tmp_path):
    @dataclass(kw_only=True)
    class Newer(FineTune):
        extra: int = field(default=0, metadata={"optional": True})

    assert Newer().settings() == FineTune().settings()
    for stored, asked in ((0, 1), (1, 0)):
        learn_tasks(Newer(extra=stored), small_run()[1], device="cpu", out=tmp_path / str(stored))
        with pytest.raises(ValueError, match=f"extra is {stored} there and {asked} here"):
            learn_tasks(Newer(extra=asked), small_run()[1], device="cpu", out=tmp_path / str(stored))


def test_a_flipped_bit_anywhere_in_a_checkpoint_is_refused(tmp_path):
    whole = (FIXTURES / "run_v2/checkpoint.safetensors").read_bytes()
    learner, scenario = small_run()
    for position in range(0, len(whole), 3):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << position % 8
        (tmp_path / "checkpoint.safetensors").write_bytes(damaged)
        with pytest.raises(ValueError, match="checkpoint.safetensors"):
            learn_tasks(learner, scenario, device="cpu", out=tmp_path)


# The meta device holds no values: mixing in a CPU tensor raises, as does any read that would stall a GPU.
@pytest.mark.parametrize(
    ("method", "settings"),
    [(name, {}) for name in ("adaclair", "masclair", "vcl", "finetune", "rwalk", "adaclair-replay", "gem")]
    + [("placlair", {"covariance": "full"}), ("placlair", {"per_weight": True, "likelihood": "categorical"})],
)
def test_steps_stay_on_the_device_and_never_wait_for_it(tiny, monkeypatch, method, settings):
    waits = []
    monkeypatch.setattr(learners, "_require_finite", lambda *_: waits.append(1))
    scenario = tiny["task"]
    learner = small(method, **settings).start(scenario.problem, device="meta")
    for task in scenario.train[:2]:
        learner.learn(task)
    assert len(waits) == 2  # once per epoch
    assert learner.predict(scenario.test[0].x).probabilities.is_meta
    assert all(tensor.is_meta for name, tensor in learner.state_dict().items() if name != "tasks")


@pytest.mark.cuda
@pytest.mark.parametrize("method", METHODS)
def test_a_run_begun_on_a_gpu_finishes_on_a_cpu(tiny, tmp_path, method):
    learner = small(method)
    with pytest.raises(KeyboardInterrupt):
        learn_tasks(crash_in(learner, 3), tiny["domain"], device="cuda", out=tmp_path)
    assert learner.predict(tiny["domain"].test[0].x.cuda()).probabilities.is_cuda
    assert len(learn_tasks(small(method), tiny["domain"], device="cpu", out=tmp_path)["accuracy"]) == 3


def test_own_labels_datasets_and_late_classes():
    x, y = blobs([12])
    train = [blobs([70, 5]), TensorDataset(torch.tensor(x), torch.tensor(y))]
    result = learn_tasks(Replay(epochs=30), from_tasks(train, [blobs([70, 5], 9), blobs([12], 9)]))
    assert result["labels"] == [5, 70, 12] and result["accuracy"][-1] == [1, 1]


def test_predicting_disturbs_no_buffer_or_mode():
    pairs = [blobs(["cat", "dog"])]
    network = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    learner, scenario = EWC(network=network), from_tasks(pairs, pairs, "domain")
    learn_tasks(learner, scenario, device="cpu")
    before = learner.state_dict()
    first, second = (learner.predict(scenario.test[0].x).probabilities for _ in range(2))
    assert torch.equal(first, second) and learner.net.training
    torch.testing.assert_close(learner.state_dict(), before, atol=0, rtol=0)
    assert network[1].num_batches_tracked == 0  # the user's own module was copied


@pytest.mark.parametrize("per_weight", [False, True])
def test_masked_means_stay_bit_identical(tiny, per_weight):
    learner = MasCLAIR(epochs=2, batch_size=8, layers="all", per_weight=per_weight, weight_decay=0.1)
    learner.start(tiny["domain"].problem).learn(tiny["domain"].train[0])
    for i in (0, 4):
        nn.init.uniform_(learner.net[i].log_variance, -8, -6)
    mask, before = variance_mask(learner.net), [learner.net[i].means.detach() for i in (0, 4)]
    learner.learn(tiny["domain"].train[1])
    for i, old in zip((0, 4), before, strict=True):
        changed, free = learner.net[i].means != old, mask[str(i)].expand_as(old)
        assert not changed[~free].any() and changed[free].any() and not free.all()


def test_an_unfit_method_warns_before_it_trains(tiny):
    learner = FineTune()
    learner.learn = None
    with pytest.warns(UserWarning, match="forgets old classes"), pytest.raises(TypeError):
        learn_tasks(learner, tiny["class"])


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ([], "at least one task"),
        ([(np.zeros((0, 3)), [])], "Task 1 is empty"),
        ([(np.zeros((2, 3)), [0])], "one label per row"),
        ([(np.zeros((2, 3)), [0, np.nan])], "label that is missing"),
        ([(np.zeros((2, 3)), [0, 0.5])], "whole number"),
        ([(np.array([[0.0], [np.inf]]), [0, 1])], "infinite input in row 1"),
        ([([["a"], ["b"]], [0, 1])], "must be numbers"),
        ([(np.zeros((1, 3)), [0]), (np.zeros((1, 4)), [1])], "one shape"),
        ([np.zeros((5, 3))], "pair or a Dataset"),
    ],
)
def test_bad_tasks_are_named(train, message):
    with pytest.raises(ValueError, match=message):
        from_tasks(train, train)


def test_labels_out_of_range(tiny):
    with pytest.raises(ValueError, match=r"labels \[7\] are out of range"):
        Task(torch.zeros(2, 3), torch.tensor([0, 7]), torch.ones(2).bool())
    with pytest.raises(ValueError, match="need 10 outputs"):
        learn_tasks(FineTune(network=nn.Sequential(nn.Flatten(), nn.Linear(784, 2))), tiny["task"])


def test_labels_and_networks_of_the_wrong_kind_are_named(tiny):
    with pytest.raises(ValueError, match="vector of torch.int64, not torch.int32"):
        Task(torch.zeros(2, 3), torch.tensor([0, 1], dtype=torch.int32), torch.ones(2).bool())
    gaussian = nn.Sequential(layers.Flatten(), layers.Linear(784, 2))
    with pytest.raises(ValueError, match="EWC needs a network that returns one tensor, not Moments"):
        learn_tasks(EWC(network=gaussian), tiny["domain"])


def test_zero_variance_is_named(tiny):
    with pytest.raises(ValueError, match="layer '0' has zero variance"):
        learn_tasks(PlaCLAIR(variance=0.0), tiny["domain"])


def test_a_nan_stops_the_run_and_keeps_finished_tasks(tiny, tmp_path):
    learner = PlaCLAIR(epochs=1)
    loss = learner.loss
    learner.loss = lambda x, y: loss(x, y) * (torch.nan if learner.tasks else 1)
    with pytest.raises(FloatingPointError, match="nan in task 2"):
        learn_tasks(learner, tiny["domain"], device="cpu", out=tmp_path)
    resumed = learn_tasks(PlaCLAIR(epochs=1), tiny["domain"], device="cpu", out=tmp_path)
    assert resumed == learn_tasks(PlaCLAIR(epochs=1), tiny["domain"], device="cpu")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method nope", "Unknown method 'nope'"),
        ("--method ewc --device cuda:99", "not available"),
        ("--method ewc --limit 0", "empty"),
        ("--method ewc --epochs 0", "epochs must be a positive number"),
        ("--method ewc --set kappa=once", "no setting 'kappa'"),
        ("--method ewc --set method=gem", "no setting 'method'"),
        ("--method ewc --set batch-size=true", "batch_size must be of type int, not True"),
        ("--method ewc --set network=resnet", "must be of type Module or"),
        ("--method ewc --set strength=nan", "strength must be finite"),
        ("--method gem --set memory=-1", "memory must be a non-negative"),
        ("--method ewc --set epochs=3", "epochs is given twice"),
        ("--method adaclair --set kappa=thrice", "kappa must be one of"),
        ("--method finetune --seed 1", "holds another run (seed is 0 there and 1 here)"),
        ("--method ewc", "holds another run (method is 'finetune' there"),
    ],
)
def test_a_mistake_gives_one_line_and_loses_nothing(tmp_path, capsys, flags, message):
    run_benchmark("split-digits", "finetune", epochs=1, limit=8, out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.glob("[!.]*")}
    base = ["run", "--benchmark", "split-digits", "--epochs", "1", "--limit", "8", "--out", str(tmp_path)]
    assert main([*base, *flags.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in tmp_path.glob("[!.]*")} == before


@pytest.mark.parametrize("seed", range(5))
def test_equation_3_loses_no_class_in_one_epoch_of_permuted_mnist(data_dir, seed):
    scenario = _benchmark("permuted-mnist", "domain", None, False, data_dir)
    learner, test = PlaCLAIR(epochs=1).start(scenario.problem, seed), scenario.test[0]
    learner.learn(scenario.train[0])
    correct = learner.predict(test.x).probabilities.argmax(1) == test.y
    print(f"seed {seed}: {correct.float().mean():.2%}")
    assert correct.float().mean() >= 0.89
    assert min(correct[test.y == label].float().mean() for label in range(10)) > 0.75
