"""RCL-CPB and L2P, which bring networks of their own."""

import pytest
import torch
from torch import nn

from clair_nb.continual.l2p import L2P, _pretrained
from clair_nb.continual.rcl_cpb import RCLCPB
from clair_nb.continual.scenarios import Problem, from_tasks
from clair_nb.continual.task_loop import learn_tasks

pytestmark = pytest.mark.filterwarnings("ignore:.*forgets old classes")
IMAGES = Problem((1, 8, 8), 4, "class")


def patterns(scenario, tasks=2):
    torch.manual_seed(0)
    centres, y = torch.rand(2 * tasks, 1, 8, 8), torch.arange(32) % 2
    pairs = [
        (centres[y + 2 * t] + 0.02 * torch.randn(32, 1, 8, 8), y + 2 * t * (scenario != "domain"))
        for t in range(tasks)
    ]
    return from_tasks(pairs, pairs, scenario)


@pytest.mark.parametrize("scenario", ["domain", "class", "task"])
def test_a_grown_network_learns_its_task_and_reloads(scenario):
    tasks, settings = patterns(scenario), {"units": 16, "share": 1.9, "prune": 0.1, "epochs": 16, "lr": 0.03}
    learner = RCLCPB(batch_size=16, samples=4, kl_weight=0.01, adaptive_weight=0.01, **settings)
    first, second = learn_tasks(learner, tasks, device="cpu")["accuracy"]
    assert first[0] == second[1] == 1 and (scenario != "task" or second[0] == 1)
    for width, shared, free in learner.kept["units.1"].tolist():
        assert width == 32 - shared - free > 16
    fresh = RCLCPB(samples=4, **settings).start(tasks.problem)
    fresh.load_state_dict(learner.state_dict())
    x = tasks.test[0].x
    assert torch.equal(fresh.predict(x).probabilities, learner.predict(x).probabilities)


def test_only_pruned_weights_start_afresh_and_only_they_are_free_to_move():
    tasks = patterns("domain")
    learner = RCLCPB(units=8, share=0, epochs=1, adaptive_weight=1e9, clip=float("inf")).start(tasks.problem)
    learner.learn(tasks.train[0])
    layer = learner.net[1]
    with torch.no_grad():
        layer.weight[0], layer.log_variance[0] = 0.5, 0.0  # a unit that is all noise
    before, weak = layer.means.detach(), layer.means.abs() < (layer.log_variance / 2).exp()
    learner.fit = lambda optimizer, x, y: RCLCPB.fit(learner, torch.optim.SGD(learner.trained, 0.0), x, y)
    learner.learn(tasks.train[1])
    layer = learner.net[1]
    assert torch.equal(layer.means[:8] != before, weak) and learner.kept["units.1"][0, 2] == 1
    learner.net.zero_grad()
    learner.regularise()  # at the prior's mean there is no pull; a fresh weight is drawn towards N(0, 1)
    expected = 1e9 / 32 * layer.weight.detach()[:8] * weak[:, :-1]
    torch.testing.assert_close(layer.weight.grad[:8], expected)


def test_rcl_cpb_refuses_a_network():
    with pytest.raises(ValueError, match="grows a network of its own"):
        RCLCPB(network=nn.Linear(2, 2))


def from_transformers():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["initializer_range"] = 0.25  # so that a prompt sees the image, as in a trained transformer
    return transformers.ViTModel(transformers.ViTConfig(image_size=112, patch_size=28, **sizes))


@pytest.mark.parametrize(
    ("scenario", "settings"),
    [("class", {}), ("task", {"selected": 0}), ("task", {"network": from_transformers})],
)
def test_l2p_learns_and_no_prediction_depends_on_the_batch(scenario, settings):
    tasks, learner = patterns(scenario), L2P(image_size=56, quick_start=True, lr=0.003, **settings)
    assert learn_tasks(learner, tasks, device="cpu")["accuracy"][0] == [1]
    x = torch.cat([task.x[:3] for task in tasks.test] + [torch.randn(4, 1, 8, 8)])
    alone = torch.cat([learner.predict(row[None]).probabilities for row in x])
    torch.testing.assert_close(learner.predict(x).probabilities, alone, atol=1e-3, rtol=0)
    assert learner.usage(x).sum() == pytest.approx(learner.selected)


@pytest.mark.filterwarnings("ignore:.*did not learn")
def test_an_assigned_task_trains_its_own_prompts_and_draws_their_keys_to_its_queries():
    tasks = patterns("domain")
    learner = L2P(image_size=56, selected=2, assigned=True, lr=0.1).start(tasks.problem)
    for t, task in enumerate(tasks.train):
        before, own = learner.net.prompts.detach().clone(), torch.arange(2) + 2 * t
        cosine = learner.net(task.x, own)[2].mean()
        learner.learn(task)
        assert torch.equal((learner.net.prompts != before).flatten(1).any(1).nonzero()[:, 0], own)
        assert learner.net(task.x, own)[2].mean() > cosine + 0.2


@pytest.mark.parametrize(
    ("settings", "problem", "message"),
    [
        ({"network": nn.Linear(2, 2)}, IMAGES, "needs a vision transformer .* not a Linear"),
        ({"selected": 11}, IMAGES, "selected must be at most pool"),
        ({}, Problem((6,), 2, "domain"), "needs images"),
    ],
)
def test_l2p_names_what_does_not_fit(settings, problem, message):
    with pytest.raises(ValueError, match=message):
        L2P(**settings).start(problem)


def test_a_folder_without_a_backbone_is_named(tmp_path):
    pytest.importorskip("transformers")
    with pytest.raises(OSError, match="Could not load the backbone"):
        _pretrained(str(tmp_path))


@pytest.mark.hub
def test_the_default_backbone_loads_and_learns():
    learner = L2P(image_size=28, length=1, selected=2, epochs=1, quick_start=True)
    assert learn_tasks(learner, patterns("domain", tasks=1), device="cpu")["accuracy"] == [[1]]
