"""Federation on an accelerator: seeded, without float64 there, and never answered by a CPU's result."""

import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from clair_nb.cli import main
from clair_nb.experiments import federated_benchmark, federated_table
from clair_nb.federated import FedAvg, federate
from clair_nb.federated.admm import FedDyn
from clair_nb.federated.bayes import PVI, FedLapCov, FedLapFunc, _plus
from clair_nb.federated.local_training import LocalTraining
from clair_nb.sites import Site

no_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")
accelerators = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("mps", marks=no_mps)]
)
COMMAND = ["federate", "--method", "fedavg", "--split", "homogeneous", "--dataset", "digits", "--rounds", "1"]


class NoDoubles(torch.Tensor):
    """Refuses float64 until it is moved to the CPU, as a tensor on MPS does."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if function is torch.Tensor.cpu or (function is torch.Tensor.to and args[1:] == ("cpu",)):
                return result.as_subclass(torch.Tensor)
            if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
                raise TypeError("float64 on the device")
        return result


@pytest.mark.parametrize("curvature", [torch.ones(3), torch.eye(3)])
def test_pvi_draws_its_weights_without_float64_on_the_device(curvature):
    shift, prior, curvature = (t.as_subclass(NoDoubles) for t in (torch.ones(3), torch.ones(3), curvature))
    with pytest.raises(TypeError):
        shift.double()
    torch.manual_seed(0)
    draws = _plus(Site(shift, 3 * prior), curvature).colour(torch.randn(3, 500).as_subclass(NoDoubles))
    assert float(draws.std()) == pytest.approx(0.5, rel=0.1)


def trained(device, method, dropout=0.0):
    torch.manual_seed(0)
    clients = [(torch.randn(20, 4), torch.arange(20) % 3) for _ in range(2)]
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Dropout(dropout), nn.Linear(5, 3)).to(device)
    torch.seed()  # the device's own generator must not matter
    server = federate(model, clients, method, rounds=2, local=LocalTraining(epochs=2, batch_size=8))
    return nn.utils.parameters_to_vector(server.model.parameters()).detach()


@accelerators
@pytest.mark.parametrize("method", [FedAvg(), FedLapFunc(), PVI(), PVI(covariance="full")], ids=repr)
def test_local_training_repeats(device, method):
    first = trained(device, method, dropout=0.5)
    assert first.device.type == device and torch.equal(first, trained(device, method, dropout=0.5))


@accelerators
@pytest.mark.parametrize("method", [FedAvg(), FedDyn(), FedLapCov()], ids=repr)
def test_an_accelerator_learns_what_the_cpu_learns(device, method):
    assert_close(trained(device, method).cpu(), trained("cpu", method), atol=1e-3, rtol=0)


@accelerators
def test_the_command_trains_on_the_device_that_it_names(device, tmp_path):
    assert main([*COMMAND, "--device", device, "--out", str(tmp_path)]) == 0
    assert json.loads((tmp_path / "result.json").read_text())["environment"]["device"] == device


@pytest.mark.parametrize("command", [COMMAND, ["federate-table", "--dataset", "digits"]])
def test_a_missing_gpu_stops_the_command_at_once(command, tmp_path, capsys):
    assert main([*command, "--device", "cuda:99", "--out", str(tmp_path / "run")]) == 1
    assert "not available" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_cpu_result_does_not_answer_for_a_gpu(tmp_path, capsys, monkeypatch):
    assert main([*COMMAND, "--out", str(tmp_path)]) == 0
    monkeypatch.setattr(federated_benchmark, "pick_device", torch.device)
    assert main([*COMMAND, "--device", "cuda", "--out", str(tmp_path)]) == 1
    assert "device is 'cpu' there" in capsys.readouterr().err


def test_each_kind_of_device_has_its_own_table(tmp_path, monkeypatch):
    def measure(config, data_dir, device):
        return {"accuracy": [0.25 if device == "cpu" else 0.75]}

    monkeypatch.setattr(federated_table, "_measure", measure)
    monkeypatch.setattr(federated_table, "pick_device", torch.device)
    for device in ("cpu", "cuda:1"):
        federated_table.federated_table(tmp_path, seeds=1, rounds=1, dataset="digits", device=device)
    cpu, cuda = ((tmp_path / name).read_text(encoding="utf-8") for name in ("table.md", "table-cuda.md"))
    assert (cpu.count("75.0"), cuda.count("75.0")) == (0, 12) and "Trained on cuda" in cuda
