"""No training step waits for its device, and CLAIR's compiles as one graph."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from clair_nb.continual.clair import AdaCLAIR, MasCLAIR
from clair_nb.continual.scenarios import from_tasks
from clair_nb.experiments.methods import METHODS


def scenario(kind):
    torch.manual_seed(0)
    pairs = [(torch.rand(8, 1, 8, 8), torch.arange(8) % 2 + 2 * t * (kind == "task")) for t in range(3)]
    return from_tasks(pairs, pairs, kind)


class Waits(TorchDispatchMode):
    """Notes each operation whose result the host can only know by reading a tensor."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        by_number = op is torch.ops.aten.index.Tensor and all(
            i is None or i.dtype != torch.bool for i in args[1]
        )
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags) and not by_number:
            self.found.add(str(op))
        return op(*args, **kwargs or {})


def test_the_watcher_sees_a_wait():
    x = torch.ones(3)
    for wait in (lambda: bool(x.sum()), lambda: x[x > 0], x.nonzero):
        with Waits() as waits:
            wait()
        assert waits.found


def plain(outputs):
    body = [nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*body, nn.Linear(2, outputs))


@pytest.mark.parametrize(
    ("method", "settings"),
    [(name, {}) for name, kind in METHODS.items() if hasattr(kind, "step") and name != "ivon"]
    + [("adaclair", {"variances": "curvature"}), ("masclair", {"network": plain})],
)
def test_no_step_reads_a_tensor(method, settings, monkeypatch):
    monkeypatch.setenv("CLAIR_NB_NATIVE", "0")  # the route that a GPU takes
    tasks, waits, steps = scenario("task"), Waits(), []
    learner = METHODS[method](epochs=1, **settings).start(tasks.problem)
    step = learner.step

    def watched(*arguments):
        with waits:
            steps.append(step(*arguments))
        return steps[-1]

    learner.step = watched
    for task in tasks.train:
        learner.learn(task)
    assert len(steps) == 3 and not waits.found


@pytest.mark.skipif(torch.__version__ < "2.11", reason="older compilers cannot trace `backward`")
@pytest.mark.parametrize(
    "learner", [MasCLAIR(), AdaCLAIR(variances="curvature"), AdaCLAIR(covariance="full")]
)
def test_clairs_step_is_one_graph_up_to_the_optimiser(learner):
    tasks = scenario("domain")
    learner.start(tasks.problem)
    for task in tasks.train[:2]:
        learner.learn(task)
    twin, idle = copy.deepcopy(learner), SimpleNamespace(step=lambda: None)  # PyTorch's own breaks the graph
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        loss = torch.compile(learner.step, fullgraph=True, backend="eager")(idle, task.x, task.y)
    torch.testing.assert_close(loss, twin.step(idle, task.x, task.y))
    for ours, theirs in zip(learner.trained, twin.trained, strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
