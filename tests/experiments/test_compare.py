"""`compare` as a researcher meets it: their own files, outside the checkout, and their own mistakes."""

import csv
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import clair_nb
from clair_nb import compare, from_tasks, learn_tasks
from clair_nb.cli import main
from clair_nb.continual.learners import GradientLearner
from clair_nb.continual.memory import FineTune
from clair_nb.continual.watching import TensorBoard
from clair_nb.experiments import comparison
from clair_nb.experiments.folders import from_folder

IDEA = """
import os
from dataclasses import dataclass

import numpy as np
from torch import nn

import lab_helpers
from clair_nb.continual.learners import GradientLearner

NOT_CODE = 3


def net(shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(np.prod(shape), 9), nn.ReLU(), nn.Linear(9, outputs))


def flip(x):
    return x.flip(-1) if np.random.rand() < 0.5 else x


class Unfinished(GradientLearner.__base__):
    pass


@dataclass(kw_only=True)
class Noisy(GradientLearner):
    strength: float = 0.1

    def regularise(self):
        if self.seed == self.tasks == 1 and os.environ.get("DIE"):
            os.kill(os.getpid(), 9)
        for weight in self.trained:
            weight.grad += lab_helpers.pull(weight.detach()) * self.strength * np.random.rand()
"""
COMMAND = "compare --benchmark photos --methods lab_idea:Noisy,ewc,replay,adaclair --network lab_idea:net"
COMMAND += " --seeds 2 --epochs 1 --set batch_size=8 --augment lab_idea:flip --device cpu"


def forget_modules():
    for name in ("lab_idea", "lab_helpers"):
        sys.modules.pop(name, None)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    rng = np.random.default_rng(0)
    for name in ("ant", "bee", "cat", "dog"):
        pattern = rng.integers(0, 100, (8, 8, 3))
        for part, count in ("train", 12), ("test", 5):
            (folder := Path("photos", part, name)).mkdir(parents=True)
            for i in range(count):
                pixels = pattern + rng.integers(0, 150, pattern.shape)
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{i}.png")
    Path("lab_idea.py").write_text(IDEA)
    Path("lab_helpers.py").write_text("def pull(weight):\n    return weight\n")
    yield
    forget_modules()


@pytest.fixture
def no_figure(monkeypatch):
    monkeypatch.setattr("clair_nb.experiments._comparison_report._figure", lambda *_: None)
    monkeypatch.setattr("clair_nb.experiments._comparison_report.save_figure", lambda *_: None)


@pytest.fixture
def trained(monkeypatch, no_figure):
    """The row of each run that is trained."""
    rows, train = [], comparison.train_or_diverge

    def counting(learner, scenario, key, *arguments, **options):
        rows.append(key["row"])
        return train(learner, scenario, key, *arguments, **options)

    monkeypatch.setattr(comparison, "train_or_diverge", counting)
    return rows


def untimed(rows):
    return [{name: value for name, value in row.items() if "seconds" not in name} for row in rows]


def table(out):
    with Path(out, "table.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def edit(file, old, new):
    assert old in (text := Path(file).read_text())
    Path(file).write_text(text.replace(old, new))
    forget_modules()


def test_killed_and_repeated_it_gives_the_same_table(trained):
    script = "import sys; from clair_nb.cli import main; main(sys.argv[1:])"
    env = os.environ | {"DIE": "1", "PYTHONPATH": str(Path(clair_nb.__file__).parents[1])}
    env |= {"OMP_NUM_THREADS": "1"}
    killed = subprocess.run([sys.executable, "-Pc", script, *COMMAND.split(), "--out=a"], env=env)
    assert killed.returncode and len(list(Path("a/runs").iterdir())) == 4
    assert main([*COMMAND.split(), "--out=a"]) == 0 and len(trained) == 4
    assert main([*COMMAND.split(), "--out=b"]) == 0
    assert untimed(table("a")) == untimed(table("b"))
    assert [row["method"] for row in table("a")] == ["Noisy", "EWC", "replay", "AdaCLAIR"]
    assert all(float(row["nll_sd"]) > 0 for row in table("a"))


def test_only_what_changed_is_trained_again(trained):
    def again(**options):
        trained.clear()
        methods = ["lab_idea:Noisy", "finetune", "exact"]
        compare("photos", methods, 1, "out", **{"network": "lab_idea:net", "epochs": 1} | options)
        return list(trained)

    everything = ["Noisy", "fine-tuning", "exact"]
    assert again() == everything
    edit("lab_idea.py", "NOT_CODE = 3", "# A comment.\n\nNOT_CODE = 4")
    assert again() == []
    edit("lab_helpers.py", "return weight", "return weight.sign()")
    assert again() == ["Noisy"]
    edit("lab_idea.py", "nn.ReLU()", "nn.Tanh()")
    assert again() == everything[:2]
    assert again(settings={"noisy.strength": 2}) == ["Noisy"]
    assert again(augment="lab_idea:flip") == again(order_seed=1) == everything
    shutil.copy("photos/train/ant/0.png", "photos/train/ant/1.png")
    assert again() == everything


def test_a_damaged_run_is_refused_under_the_name_that_the_table_gives_it(no_figure):
    compare("photos", {"two\rlines | here": "exact"}, 1, "out")
    with Path("out/seeds.csv").open(encoding="utf-8", newline="") as file:
        (row,) = csv.DictReader(file)
    assert row["method"] == "two lines | here"
    assert (
        Path("out/table.md").read_text(encoding="utf-8").splitlines()[-1].startswith(r"| two lines \| here |")
    )
    edit(Path("out", row["file"]), '"stored_bytes": ', '"stored_bytes": 8')
    with pytest.raises(ValueError, match=Path(row["file"]).name + " is damaged"):
        compare("photos", {"two\rlines | here": "exact"}, 1, "out")


def test_a_network_that_loads_other_weights_is_another_network(trained):
    def load():
        layer = torch.nn.Linear(192, 4)
        layer.load_state_dict(torch.load("weights.pt"))
        return torch.nn.Sequential(torch.nn.Flatten(), layer)

    for save, expected in (True, 1), (False, 1), (True, 2):
        if save:
            torch.save(torch.nn.Linear(192, 4).state_dict(), "weights.pt")
        compare("photos", ["finetune"], 1, "out", network=load, epochs=1)
        assert len(trained) == expected


def test_tuning_is_equal_and_blind_to_the_test_set(no_figure):
    class Timid(FineTune):  # learns nothing until it is tuned
        tunable = {"lr": (1e-5, 1e-4, 0.01, 2e-4, 5e-4, 2e-3)}

        def optimizer(self, examples):
            return torch.optim.Adam(self.trained, self.lr * (self.lr > 0.005))

    honest = from_folder("photos", scenario="task")
    spoilt = replace(honest, test=[replace(task, y=task.y.flip(0)) for task in honest.test])
    methods, options = [Timid, "ewc", "exact"], {"epochs": 8, "settings": {"batch_size": 4}}
    options["network"] = lambda outputs: torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(192, outputs)
    )
    a, b = (compare(each, methods, 1, "out", tune=True, **options) for each in (honest, spoilt))
    assert a.trials == b.trials and len(list(Path("out/tuning").iterdir())) == 21
    for label, trials in a.trials.items():
        best = max(trials, key=lambda trial: trial["metrics"]["final_accuracy"])
        assert len(trials) == 7 and a.runs[label][0]["config"]["settings"] == best["config"]["settings"]
    assert a.runs["Timid"][0]["config"]["trial"] == {"lr": 0.01}
    assert a.rows[2]["final_accuracy"] > 0.8 > b.rows[2]["final_accuracy"]


def test_validation_examples_are_not_trained_on():
    x, y = torch.arange(45.0)[:, None], [0] * 30 + [1] * 14 + [2]
    split = from_tasks([(x, y)], [(x + 100, y)]).for_validation()
    assert sorted(torch.cat([split.train[0].x, split.test[0].x])[:, 0].tolist()) == list(range(45))
    assert split.test[0].y.bincount(minlength=3).tolist() == [3, 2, 0]


def test_an_ablation_with_awkward_names_and_a_row_that_diverges():
    rows = {
        "=slow_1 $^": FineTune(lr=1e-4, epochs=1),
        "_wild 100%": FineTune(lr=1e30, epochs=1, batch_size=2),
    }
    found = compare("photos", rows, 2, "out", network="lab_idea:net")
    assert found.runs["=slow_1 $^"][0]["config"]["settings"]["lr"] == 1e-4
    assert [(row["method"], row["diverged"]) for row in table("out")] == [
        ("'=slow_1 $^", "0"),
        ("_wild 100%", "2"),
    ]
    assert r"\_wild 100\% & diverged in 2 of 2" in Path("out/table.tex").read_text(encoding="utf-8")
    assert Path("out/figure.pdf").read_bytes().startswith(b"%PDF") and Path("out/figure.png").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--methods ewc,lab_ideas:Noisy", "there is no module lab_ideas in"),
        ("--methods ewc,lab_idea:Nosy", "lab_idea has no Nosy. It defines net, flip"),
        ("--methods ewc,lab_idea:net", "must be a subclass of Learner"),
        ("--methods ewc,lab_idea:Unfinished", "must define learn and predict"),
        ("--methods ewc,src/gone.py:Noisy", "there is no file src/gone.py"),
        ("--methods ewc,broken:Noisy", "ZeroDivisionError: division by zero ("),
        ("--methods ewc,random:Noisy", "has taken the name random"),
        ("--methods ewc,EWC", "Two rows would be called EWC"),
        ("--methods ,", "at least one method"),
        ("--network net", "not an import path"),
        ("--network lab_idea:NOT_CODE", "must be a function or a module"),
        ("--tasks 5", "only 4 class(es), which is too few for 5"),
        ("--tasks 0", "tasks must be a positive whole number"),
        ("--benchmark split-digits --tasks 11", "there are only 10"),
        ("--tasks 4 --scenario task", "has nothing to ask"),
        ("--order-seed -1", "order_seed must be"),
        ("--benchmark photos/train", "must hold train/ and test/"),
        ("--benchmark fotos", "Unknown benchmark 'fotos'"),
        ("--set strenght=1", "No method has the setting 'strenght'"),
        ("--set gem.margin=1", "names no row"),
        ("--set ewc.strength=high", "strength must be of type float"),
        ("--methods ewc,exact --image-size 128", "over Exact's limit"),
        ("--seeds 0", "seeds must be"),
    ],
)
def test_a_mistake_is_named_before_any_training(flags, message, trained, capsys):
    Path("broken.py").write_text("1 / 0")
    Path("random.py").write_text("")
    assert main(f"compare --benchmark photos --methods ewc --out out {flags}".split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not trained and not Path("out").exists()


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("photos/train/eel").mkdir(), "hold no images: eel"),
        (lambda: shutil.rmtree("photos/test/cat"), "no test examples: cat"),
        (lambda: shutil.copytree("photos/test/cat", "photos/test/Cats"), "no training examples: Cats"),
        (lambda: os.truncate("photos/test/dog/4.png", 80), "Cannot read .*dog.4.png"),
    ],
)
def test_a_bad_folder_is_named(spoil, message, lazy):
    spoil()
    with pytest.raises(ValueError, match=message):
        from_folder("photos", lazy=lazy)


def test_a_folder_as_people_keep_it():
    clean = from_folder("photos")
    Path("photos/train").rename("photos/Train")
    Path("photos/Train/.ipynb_checkpoints").mkdir()
    Path("photos/Train/ant/._0.png").write_bytes(b"resource fork")
    Path("photos/Train/bee/Thumbs.db").write_bytes(b"")
    exif = Image.Exif()
    exif[0x0112] = 6
    with Image.open("photos/test/cat/0.png") as image:
        image.rotate(90).convert("RGBA").save("photos/test/cat/0.png", exif=exif)
    messy = from_folder("photos")
    assert all(
        torch.equal(a.x, b.x) for a, b in zip(clean.train + clean.test, messy.train + messy.test, strict=True)
    )
    assert messy.limited(6).train[1].y.tolist().count(2) == 3

    Image.new("L", (50, 20), 77).save("photos/test/dog/0.png")
    with pytest.warns(UserWarning, match="differ in size"):
        assert from_folder("photos").test[1].x[5].unique().tolist() == [77]


def test_run_takes_the_same_pieces_and_refuses_changed_code(capsys, monkeypatch):
    monkeypatch.setattr("clair_nb.core.plots.save_figure", lambda *_: None)
    command = "run --benchmark photos --method lab_idea.py:Noisy --network lab_idea:net --epochs 1 --out a"
    assert main([*command.split(), "--lazy"]) == main([*command.split(), "--lazy"]) == 0
    edit("lab_helpers.py", "return weight", "return -weight")
    assert main([*command.split(), "--lazy"]) == 1
    assert "your code has changed" in capsys.readouterr().err


def test_a_fault_in_the_users_code_is_located(no_figure):
    edit("lab_helpers.py", "return weight", "raise ValueError('mine')")
    with pytest.raises(ValueError, match="mine") as caught:
        compare("photos", ["lab_idea:Noisy"], 1, "out", network="lab_idea:net")
    assert "lab_helpers.py, line 2" in caught.value.__notes__[0]


def test_tensorboard_gets_the_loss_and_the_scores(no_figure):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    found = compare("photos", [GradientLearner], 1, "out", network="lab_idea:net", epochs=3, tensorboard=True)
    (folder,) = Path("out/tensorboard/GradientLearner").iterdir()
    log = events.EventAccumulator(str(folder)).Reload()
    assert [event.step for event in log.Scalars("loss")] == [1, 2, 3, 4, 5, 6]
    assert log.Scalars("accuracy/all so far")[-1].value == pytest.approx(found.rows[0]["final_accuracy"])


def test_tensorboard_shows_each_step_once_after_a_resume():
    events = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
    pair = torch.eye(2).repeat(4, 1), [0, 1] * 4
    tasks = from_tasks([pair] * 2, [pair] * 2, "domain")

    def stop(event):
        board(event)
        if (event["task"], event.get("epoch")) == (2, 2):
            raise InterruptedError

    with TensorBoard("log") as board, pytest.raises(InterruptedError):
        learn_tasks(FineTune(epochs=3, lr=0.1), tasks, device="cpu", out="run", callback=stop)
    with TensorBoard("log") as board:
        learn_tasks(FineTune(epochs=3, lr=0.1), tasks, device="cpu", out="run", callback=board)
    log = events.EventAccumulator("log").Reload()
    assert [event.step for event in log.Tensors("loss")] == [1, 2, 3, 4, 5, 6]
    assert [event.step for event in log.Tensors("nll")] == [1, 2]


def test_a_cluster_needs_neither_the_code_nor_the_images(cluster, no_figure):
    options = {"network": "lab_idea:net", "epochs": 1, "augment": "lab_idea:flip", "device": "cpu"}
    local = compare(scenario := from_folder("photos"), ["lab_idea:Noisy"], 2, "local", **options)
    shutil.rmtree("photos")
    for file in Path().glob("*.py"):
        file.unlink()
    remote = compare(scenario, ["lab_idea:Noisy"], 2, "remote", ray_address=cluster, **options)
    assert untimed(remote.rows) == untimed(local.rows)
