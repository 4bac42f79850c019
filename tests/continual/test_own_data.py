"""Lazy reading, augmentation, rows that are dicts, and the choice of tasks."""

import random
from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, Subset, TensorDataset

from clair_nb.continual.clair import AdaCLAIR
from clair_nb.continual.memory import FineTune, Replay
from clair_nb.continual.scenarios import from_tasks, load_benchmark, split_classes
from clair_nb.continual.task_loop import learn_tasks
from clair_nb.experiments.methods import METHODS

pytestmark = pytest.mark.filterwarnings("ignore:.*(did not learn|forgets old classes)")
X = torch.randint(256, (48, 1, 8, 8), generator=torch.Generator().manual_seed(0)).byte()
Y = torch.arange(48) % 4
DRAWS = {"torch": lambda: torch.rand(()).item(), "numpy": np.random.rand, "python": random.random}


class Jittered(Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return len(Y)

    def __getitem__(self, i):
        return X[i] / 255 + self.draw(), Y[i]


def scores(result):
    return result["accuracy"], result["metrics"]


@pytest.mark.parametrize("name", [name for name in METHODS if name != "l2p"])
def test_every_method_gives_the_same_result_lazily(name):
    small = {"epochs": 1, "batch_size": 8, "samples": 2, "width": 32, "fisher_examples": 4}
    settings = {each.name: small[each.name] for each in fields(METHODS[name]) if each.name in small}
    data = TensorDataset(X, Y)
    held, lazy = (
        learn_tasks(METHODS[name](**settings), split_classes(data, data, 2, "class", lazy=lazy), device="cpu")
        for lazy in (False, True)
    )
    assert scores(held) == scores(lazy)


def test_a_lazy_task_is_never_read_whole(monkeypatch):
    from clair_nb.continual import scenarios

    sizes, read = [], scenarios._read_pair
    monkeypatch.setattr(
        scenarios, "_read_pair", lambda data, *a: sizes.append(len(data[1])) or read(data, *a)
    )
    data = TensorDataset(torch.randn(1200, 3), torch.arange(1200) % 4)
    learn_tasks(Replay(epochs=1, memory=20), split_classes(data, data, 2, lazy=True), device="cpu")
    assert max(sizes) == 256


@pytest.mark.parametrize("source", DRAWS)
def test_random_transforms_are_fresh_and_resume_exactly(source, tmp_path):
    draw, seen = DRAWS[source], []

    class Watching(FineTune):
        def loss(self, x, y):
            seen.append(x.sum().item())
            return super().loss(x, y)

    def run(out, callback=None):
        scenario = split_classes(Jittered(draw), Jittered(draw), 2, lazy=True)
        return learn_tasks(Watching(epochs=2), scenario, 0, "cpu", out, augment=jitter, callback=callback)

    def jitter(x):
        return x + DRAWS[source]()

    def crash(event):
        draw()
        if event.get("epoch") == 1 and event["task"] == 2:
            raise KeyboardInterrupt

    whole, first = run(None), list(seen)
    assert abs(first[0] - first[1]) > 0.01  # each epoch is one batch of the same rows
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, crash)
    assert scores(run(tmp_path)) == scores(whole) and seen[-2:] == first[-2:]


def test_augmentation_touches_only_copies_of_training_batches(tmp_path):
    scenario, batches = from_tasks([(X / 255, Y)], [(X / 255, Y)]), []
    learn_tasks(FineTune(epochs=3), scenario, out=tmp_path, augment=lambda x: batches.append(x.zero_()) or x)
    assert len(batches) == 3 and torch.equal(scenario.train[0].x, X / 255)
    with pytest.raises(ValueError, match="another run .augment"):
        learn_tasks(FineTune(epochs=3), scenario, out=tmp_path)
    with pytest.raises(ValueError, match="augment must return a batch of the shape"):
        learn_tasks(FineTune(), scenario, augment=lambda x: x[0])


@pytest.mark.parametrize("draw", [*DRAWS.values(), np.random.default_rng(0).random])
def test_a_random_transform_is_drawn_anew_without_being_asked(draw):
    seen = []

    class Watching(FineTune):
        def loss(self, x, y):
            seen.append(x.sum().item())
            return super().loss(x, y)

    scenario = from_tasks([Jittered(draw)], [Jittered(float)])
    learn_tasks(Watching(epochs=2), scenario, device="cpu")
    assert abs(seen[0] - seen[1]) > 0.01  # each epoch is one batch of the same rows
    assert isinstance(scenario.test[0].x, torch.Tensor)


def test_a_rare_transform_is_noticed_and_a_fixed_one_is_held_in_memory():
    rare, fixed = Jittered(lambda: float(random.random() < 1e-4)), Jittered(float)
    held = [isinstance(split_classes(data, fixed, 2).train[0].x, torch.Tensor) for data in (rare, fixed)]
    assert held == [False, True]


def sentences(offset=0):
    """Rows of several lengths. The last token that is not padding tells the class."""
    return [
        {
            "input_ids": [1] * (i % 3) + [2 + i % 2 + offset],
            "attention_mask": [1] * (i % 3 + 1),
            "label": i % 2,
        }
        for i in range(12)
    ]


def tiny_gpt():
    hf = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 8,
        "n_embd": 8,
        "n_layer": 1,
        "n_head": 1,
        "n_positions": 8,
        "initializer_range": 0.3,
    }
    torch.manual_seed(0)
    config = hf.GPT2Config(**sizes, pad_token_id=7, bos_token_id=6, eos_token_id=6)
    return hf.GPT2ForSequenceClassification(config).eval()


@pytest.mark.parametrize("method", ["ewc", "derpp", "adaclair"])
def test_a_tokenisers_dicts_reach_the_network_with_their_mask(method):
    model, sets = tiny_gpt(), [sentences(), sentences(2)]
    model.transformer.requires_grad_(method != "adaclair")
    learner = METHODS[method](network=model, epochs=10, lr=0.03)
    scenario = from_tasks(sets, sets, "domain", lazy=method == "derpp")
    assert learn_tasks(learner, scenario, device="cpu")["accuracy"][0] == [1]
    row = {key: torch.tensor([value]) for key, value in sets[0][0].items() if key != "label"}  # not padded
    logits = learner.net.eval()(**row).logits
    expected = (logits.mean if method == "adaclair" else logits).softmax(1)
    torch.testing.assert_close(learner.predict(scenario.test[0].x[:1]).probabilities, expected)
    torch.testing.assert_close(learner.predict(row).probabilities, expected)


def test_a_kronecker_site_ignores_padding():
    sites = []
    for extra in 0, 3:
        scenario = from_tasks([sentences()], [sentences()], "domain")
        task = replace(scenario.train[0], x=torch.nn.functional.pad(scenario.train[0].x, (0, extra)))
        learner = METHODS["kronecker"](network=tiny_gpt().double(), epochs=1, lr=1e-12)
        learner.start(scenario.problem).learn(task)
        sites.append(learner.site.matrix @ torch.arange(learner.site.matrix.size).double().sin())
    torch.testing.assert_close(*sites)


def test_dicts_come_as_rows_or_as_columns_and_bad_ones_are_named():
    ids, mask = torch.arange(12).view(4, 3), torch.ones(4, 3).bool()
    columns, y = {"input_ids": ids, "attention_mask": mask}, [0, 1, 2, 3]
    rows = [{"input_ids": ids[i], "attention_mask": mask[i], "labels": y[i], "text": "?"} for i in range(4)]
    pairs = [({"input_ids": ids[i], "attention_mask": mask[i]}, y[i]) for i in range(4)]
    for data in (columns, y), columns | {"labels": y}, rows, pairs, Subset(rows, range(4)):
        scenario = split_classes(data, data, 2)
        assert scenario.problem.keys == tuple(columns)
        assert torch.equal(scenario.train[1].x, torch.stack([ids, mask], 1)[2:])
    for bad, message in ([{"input_ids": [1]}], "key 'labels'"), ([rows[0] | {"idx": 0}], "'idx'.*Remove"):
        with pytest.raises(ValueError, match=message):
            from_tasks([bad], [bad])


def test_new_classes_stop_a_method_that_would_lose_them_unless_they_were_asked_for():
    tasks = [(X[t == Y // 2], Y[t == Y // 2]) for t in range(2)]
    for scenario in from_tasks(tasks, tasks), split_classes((X, Y), (X, Y), 2).limited(8):
        with pytest.raises(ValueError, match="AdaCLAIR forgets old classes.*'exact'.*scenario='class'"):
            learn_tasks(AdaCLAIR(), scenario)
        learn_tasks(Replay(epochs=1), scenario, device="cpu")
    learn_tasks(AdaCLAIR(epochs=1), from_tasks(tasks, tasks, "class"), device="cpu")
    learn_tasks(AdaCLAIR(epochs=1), from_tasks([(X, Y)] * 2, [(X, Y)] * 2), device="cpu")  # no class is new


def test_a_lazy_data_set_is_checked_before_training():
    bad = TensorDataset((X / 255).index_fill(0, torch.tensor([40]), torch.nan), Y)
    with pytest.raises(ValueError, match="at example 40, has a NaN"):
        from_tasks([bad], [bad], lazy=True)


@pytest.mark.parametrize("tasks", [1, 3, 10])
def test_every_order_deals_each_class_once(tasks):
    plain, shuffled = (load_benchmark("split-digits", "class", tasks=tasks, order_seed=s) for s in (None, 7))
    order = np.random.RandomState(7).permutation(10)
    dealt = [{shuffled.labels[y] for y in task.y} for task in shuffled.train]
    assert dealt == [set(group) for group in np.array_split(order, tasks)]
    assert plain.labels == list(range(10)) and sum(len(task.y) for task in shuffled.test) == 360


def test_rotation_agrees_with_torchvision():
    from torchvision.transforms.v2 import InterpolationMode, functional

    upright, turned = (task.x for task in load_benchmark("rotated-digits").test[:2])
    assert (functional.rotate(upright, 36, InterpolationMode.BILINEAR).int() - turned).abs().max() <= 1
