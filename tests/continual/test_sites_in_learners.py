"""A learner that is given `sites` keeps what its network knew before the first task."""

import copy
import warnings
from dataclasses import fields

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import resnet18, squeezenet1_1
from torchvision.models.vision_transformer import VisionTransformer

from clair_nb import AdaCLAIR, from_tasks, learn_tasks, remember
from clair_nb.continual.memory import FineTune
from clair_nb.continual.quadratic import EWC
from clair_nb.convert import convert
from clair_nb.core._probes import looks_trained
from clair_nb.experiments.methods import METHODS, make_learner

torch.manual_seed(0)
BASES = torch.linalg.qr(torch.randn(16, 16))[0].split(4)[:2]


def rows(task, n=128):
    """Each task lives in four directions of its own, and the first decides its label.

    The second task also moves along those of the first, with the opposite labels: a shortcut that does harm.
    """
    z = torch.randn(n, 4, generator=torch.Generator().manual_seed(task + n))
    return z @ BASES[task] + z @ BASES[0] * task, ((z[:, 0] > 0) != bool(task)).long()


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
    optimizer, (x, y) = torch.optim.Adam(net.parameters(), 0.01), rows(0)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
    return net.eval(), remember(net, [x])


def new_task(times=1):
    return from_tasks([rows(1)] * times, [rows(1, 200)] * times, "domain")


def old_and_new(method, network, **settings):
    known = {field.name for field in fields(METHODS[method])}
    budget = {"epochs": 20, "batch_size": 32, "lr": 0.1 if method == "ivon" else 0.02, "samples": 2}
    learner = METHODS[method](network=network, **{k: v for k, v in budget.items() if k in known}, **settings)
    learn_tasks(learner, new_task(), device="cpu")
    tests = [rows(task, 200) for task in range(2)]
    return [(learner.predict(x).probabilities.argmax(1) == y).float().mean().item() for x, y in tests]


@pytest.mark.parametrize("method", ["finetune", "ewc", "lwf", "ivon", "masclair", "vcl"])
def test_sites_keep_what_the_network_knew(method, trained):
    net, site = trained
    before = copy.deepcopy(net.state_dict())
    (lost, _), (kept, new) = (old_and_new(method, net, sites=sites) for sites in ([], [site]))
    assert lost < 0.3 and kept > 0.85 and new > 0.9
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_the_strength_is_the_users(trained):
    net, site = trained
    (weak, _), (firm, _) = (old_and_new("ewc", net, sites=[site], site_strength=s) for s in (1e-4, 3.0))
    assert weak + 0.1 < firm


def test_a_run_is_known_by_its_sites_whether_objects_or_files(trained, tmp_path):
    net, site = trained
    site.save(file := tmp_path / "old.safetensors")

    def run(out=None, callback=None, **settings):
        learner = make_learner("ewc", "folder", network=net, epochs=2, lr=0.05, **settings)
        with warnings.catch_warnings(action="ignore"):  # that so short a run learns little
            return learn_tasks(learner, new_task(2), device="cpu", out=out, callback=callback)

    def kill(event):
        if event["task"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "run", kill, sites=[site])
    for other in ([], [remember(net, [rows(1)[0]])]):
        with pytest.raises(ValueError, match="another run .*sites"):
            run(tmp_path / "run", sites=other)
    assert run(tmp_path / "run", sites=str(file)) == run(sites=[site])
    assert EWC(sites=[]).settings() == EWC().settings() and "sites" not in EWC().settings()


def test_bad_sites_are_named(trained):
    with pytest.raises(TypeError, match="remember"):
        EWC(sites=[trained[0]])
    with pytest.raises(ValueError, match="another architecture"):
        learn_tasks(EWC(network=nn.Linear(16, 2), sites=[trained[1]]), new_task(), device="cpu")


@pytest.mark.filterwarnings("error")
def test_only_the_owner_of_an_unprotected_trained_network_is_told(trained):
    (net, site), problem = trained, new_task().problem
    for kind in (EWC, AdaCLAIR):
        with pytest.warns(UserWarning, match=r"sites=\[remember"):
            kind(network=net).start(problem)
    under_a_new_head = nn.Sequential(copy.deepcopy(net).requires_grad_(False), nn.Linear(2, 2))
    for learner in (
        EWC(),
        EWC(network=net, sites=[]),
        EWC(network=net, sites=[site]),
        EWC(network=under_a_new_head),
        FineTune(network=net),
        AdaCLAIR(network=convert(net, 1e-4), pretrained=True),
    ):
        learner.start(problem)


def test_other_peoples_initialisers_are_not_taken_for_training():
    assert not any(map(looks_trained, [resnet18(), squeezenet1_1(), VisionTransformer(8, 4, 1, 2, 8, 16)]))
