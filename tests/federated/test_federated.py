"""The federated engine: exact identities, faulty replies, resuming, and users' own models and data."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, Dataset, StackDataset, TensorDataset

from clair_nb.federated import Client, FedAvg, Server, federate, load_shared_model
from clair_nb.federated.admm import ADMM, FedDyn, FedProx
from clair_nb.federated.bayes import PVI, FedLap, FedLapCov, FedLapFunc
from clair_nb.federated.gauss_newton import gauss_newton
from clair_nb.federated.local_training import LocalTraining
from clair_nb.sites import Site

FIXTURES = Path(__file__).parents[1] / "fixtures"
METHODS = [FedAvg(), FedProx(), ADMM(), FedDyn(), FedLap(), FedLapCov(), PVI(), FedLapFunc()]
every_method = pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
quick = settings(max_examples=10, deadline=None, derandomize=True, database=None)
BRIEF = LocalTraining(epochs=1, batch_size=8, learning_rate=0.01)
D = 4
EYE = torch.eye(D, dtype=torch.float64)


def weights(model):
    return parameters_to_vector(model.parameters()).detach()


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def assert_close(found, expected, tolerance=1e-10):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


# Ridge regression in float64: the engine's server, with clients solved in closed form.


def ridge_problem(seed, sizes=(6, 11, 25)):
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randn(n, D + 1, dtype=torch.float64, generator=generator) for n in sizes]
    data = {str(k): (r[:, :D], r[:, D] + (k + 1) * r[:, 0]) for k, r in enumerate(rows)}
    model = nn.Linear(D, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    return model, data, {name: Site(x.T @ y, x.T @ x) for name, (x, y) in data.items()}


def exact_rounds(method, seed, rounds, absent=lambda t: None):
    """Yield each round's client weights and server weights."""
    model, data, losses = ridge_problem(seed)
    server = Server(model, {name: len(y) for name, (_, y) in data.items()}, method)
    for t in range(rounds):
        replies = {}
        for name, loss in losses.items():
            request = server.request(name)
            precision = request["precision"] if request["precision"].ndim == 2 else request["precision"] * EYE
            w = torch.linalg.solve(loss.precision + precision, loss.shift + request["shift"])
            replies[name] = {"round": request["round"], "weights": w}
            if isinstance(method, FedLapCov):
                symmetric = (loss.precision + loss.precision.T) / 2
                replies[name]["curvature"] = symmetric if method.covariance == "full" else symmetric.diag()
        replies.pop(absent(t), None)
        assert server.update(replies)["left_out"].keys() == losses.keys() - replies.keys()
        yield torch.stack([reply["weights"] for reply in replies.values()]), weights(server.model)


def pooled(seed, delta, fraction=1.0):
    x, y = (torch.cat(parts) for parts in zip(*ridge_problem(seed)[1].values(), strict=True))
    return torch.linalg.solve(delta * EYE + fraction * x.T @ x, fraction * x.T @ y)


@quick
@given(seed=st.integers(0, 999), r=st.floats(0.1, 10), delta=st.floats(0.1, 10))
def test_bayesian_admm_equals_admm_iterate_for_iterate(seed, r, delta):
    losses = list(ridge_problem(seed)[2].values())
    prior, k = Site(torch.zeros(D, dtype=torch.float64), delta * EYE), len(losses)
    q_g, sites, a = prior, [0 * prior] * k, 1 / (1 + k * r)
    for w, w_g in exact_rounds(ADMM(alpha=r * delta, prior_precision=delta), seed, rounds=15):
        means = [(r * q_g + loss - t).mean for loss, t in zip(losses, sites, strict=True)]
        qs = [Site.around(mean, prior.precision) for mean in means]
        sites = [t + r * (q - q_g) for t, q in zip(sites, qs, strict=True)]
        q_g = (1 - a) / k * sum(qs, 0 * prior) + a * sum(sites, prior)
        assert_close(w, torch.stack(means))
        assert_close(w_g, q_g.mean)


@quick
@given(seed=st.integers(0, 999), rho=st.just(1.0) | st.floats(0.05, 1), delta=st.floats(0.01, 10))
def test_full_sites_give_a_known_fraction_of_the_pooled_likelihood(seed, rho, delta):
    method = FedLapCov(prior_precision=delta, damping=rho, covariance="full")
    for t, (_, w_g) in enumerate(exact_rounds(method, seed, rounds=4), 1):
        assert_close(w_g, pooled(seed, delta, 1 - (1 - rho) ** t))


def test_fedlap_averages_its_clients_by_their_rows():
    for w, w_g in exact_rounds(FedLap(), seed=0, rounds=5):
        assert_close(w_g, torch.tensor([6, 11, 25], dtype=torch.float64) @ w / 42)


@pytest.mark.parametrize("method", [FedLap(prior_precision=10, damping=1 / 3), FedLapCov(prior_precision=10)])
def test_damped_sites_converge_to_the_pooled_solution(method):
    *_, (_, w_g) = exact_rounds(method, seed=0, rounds=200)
    assert_close(w_g, pooled(0, 10), 1e-8)


@pytest.mark.parametrize(
    "method",
    [ADMM(alpha=10, prior_precision=10), FedLap(prior_precision=10), FedLapCov(prior_precision=10)],
    ids=lambda method: type(method).__name__,
)
def test_clients_that_take_turns_to_be_absent_reach_the_same_answer(method):
    *_, (_, w_g) = exact_rounds(method, seed=0, rounds=300, absent=lambda t: str(t % 3))
    assert_close(w_g, pooled(0, 10), 1e-6)


@pytest.mark.parametrize("kind", [FedLapCov, PVI])
def test_real_clients_reach_ridge_in_one_round(kind):
    model, data, _ = ridge_problem(0)
    local = LocalTraining(optimizer="lbfgs", epochs=50, loss="squared-error")
    server = federate(
        model, data, kind(prior_precision=2, damping=1, covariance="full"), rounds=1, local=local
    )
    assert_close(weights(server.model), pooled(0, 2), 1e-6)


# Networks.


@pytest.fixture
def clients():
    torch.manual_seed(0)
    return {
        name: (torch.randn(n, 6), torch.randint(3, (n,))) for name, n in {"a": 9, "b": 17, "c": 12}.items()
    }


@pytest.fixture
def model():
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Dropout(0.2), nn.Linear(5, 3))
    model.register_buffer("scale", torch.tensor(0.1))
    model.register_buffer("count", torch.tensor(2**60 + 1))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    model.register_buffer("flags", torch.tensor([True, False]))
    return model


@every_method
def test_every_method_learns_digits_that_no_client_holds_alone(method):
    torch.manual_seed(0)
    x, y = (torch.tensor(part) for part in load_digits(n_class=6, return_X_y=True))
    clients = [(x[::2][y[::2] // 2 == k] / 16, y[::2][y[::2] // 2 == k]) for k in range(3)]
    network = nn.Sequential(nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 6))
    server = federate(network, clients, method, rounds=15, local=LocalTraining(epochs=3, learning_rate=0.02))
    assert (server.model(x[1::2].float() / 16).argmax(1) == y[1::2]).float().mean() > 0.6  # alone: 1/3


@every_method
def test_resuming_is_exact_and_nothing_else_is_touched(method, model, clients, tmp_path):
    before, random_state, path = copy.deepcopy(model), torch.get_rng_state(), tmp_path / "run.safetensors"
    federate(model, clients, method, rounds=2, local=BRIEF, checkpoint=path)
    resumed = federate(model, clients, method, rounds=3, local=BRIEF, checkpoint=path)
    unbroken = federate(model, dict(reversed(clients.items())), method, rounds=3, local=BRIEF)
    assert_same(resumed.model, unbroken.model)
    assert_same(load_shared_model(model, path), unbroken.model)
    assert resumed.history == unbroken.history
    assert_same(model, before)
    assert model.training and torch.equal(torch.get_rng_state(), random_state)
    assert torch.tensor(1e-30) * 1e-10 != 0  # denormals are back on

    shared = resumed.model
    for name in "scale", "count", "mask", "flags":
        torch.testing.assert_close(getattr(shared, name), getattr(model, name), rtol=0, atol=0)
    counter = shared[1].num_batches_tracked
    assert counter.dtype == torch.int64 and counter.shape == () and counter >= 9
    assert not torch.equal(shared[1].running_mean, model[1].running_mean)


def one_round(model, clients, method):
    server = Server(model, {name: len(y) for name, (_, y) in clients.items()}, method, local=BRIEF)
    members = {name: Client(model, data, method, local=BRIEF) for name, data in clients.items()}
    return server, {name: member.step(server.request(name)) for name, member in members.items()}


@every_method
def test_any_spoilt_tensor_makes_its_client_absent(method, model, clients):
    server, replies = one_round(model, clients, method)
    reference, good = copy.deepcopy(server), replies.pop("a")
    reference.update(replies)
    spoilt = [
        good | {"surprise": torch.zeros(1)},
        good | {"round": torch.tensor(0)},
        None,
        {"weights": [1.0]},
    ]
    for key, tensor in good.items():
        spoilt += [
            {k: t for k, t in good.items() if k != key},
            good | {key: tensor[..., None].repeat_interleave(2, -1)},
        ]
        spoilt += [good | {key: tensor.double()}]
        if tensor.is_floating_point():
            spoilt += [good | {key: torch.full_like(tensor, bad)} for bad in (torch.nan, torch.inf)]
        if key in ("curvature", "labels"):
            spoilt += [good | {key: -tensor}]
    for reply in spoilt:
        trial = copy.deepcopy(server)
        assert set(trial.update(replies | {"a": reply, "stranger": good})["left_out"]) == {"a", "stranger"}
        assert_same(trial.model, reference.model)
        torch.testing.assert_close(trial.request("a"), reference.request("a"), rtol=0, atol=0)


def test_a_round_that_overflows_changes_nothing(model, clients):
    server, replies = one_round(model, clients, FedLap(damping=1))
    for reply in replies.values():
        reply["weights"].fill_(3e38)
    with pytest.raises(FloatingPointError, match="Round 1"):
        server.update(replies)
    assert server.round == 0 and not server.history
    assert_same(server.model, model)


def test_a_diverging_client_is_reported(model, clients):
    clients["b"] = (1e30 * clients["b"][0], clients["b"][1])
    with pytest.warns(RuntimeWarning, match="left out client 'b'.*NaN"):
        server = federate(model, clients, FedAvg(), rounds=1, local=BRIEF)
    assert weights(server.model).isfinite().all()


def test_fedlap_func_without_weight_on_its_inputs_is_fedlap(model, clients):
    lap, off, on = (
        weights(federate(model, clients, method, rounds=3, local=BRIEF).model)
        for method in (FedLap(), FedLapFunc(tau=0), FedLapFunc())
    )
    assert_close(off, lap, 1e-6)
    assert (on - lap).abs().max() > 1e-3


def test_full_covariance_in_float32_survives_a_weak_prior_and_large_inputs(clients):
    clients = {name: (100 * x, y) for name, (x, y) in clients.items()}
    method = FedLapCov(prior_precision=1e-4, covariance="full")
    server = federate(nn.Linear(6, 3), clients, method, rounds=3, local=BRIEF)
    assert not any(record["left_out"] for record in server.history)


def test_arrays_and_datasets_are_the_same_data(model, clients):
    expected = federate(model, clients, FedAvg(), rounds=1, local=BRIEF).model
    for convert in TensorDataset, lambda x, y: (x.double().numpy(), y.numpy().astype(np.uint8)):
        converted = {name: convert(*data) for name, data in clients.items()}
        assert_same(federate(model, converted, FedAvg(), rounds=1, local=BRIEF).model, expected)


def test_tables_with_true_false_columns_and_reversed_arrays_are_data(model, clients):
    x, y = clients["a"]
    x[:, 0] = x[:, 0] > 0
    expected = federate(model, [(x, y)], FedAvg(), rounds=1, local=BRIEF).model
    table = pd.DataFrame(x.numpy()).astype({0: bool}), pd.Series(y.numpy())
    for data in table, (x.flip(0).numpy()[::-1], y.flip(0).numpy()[::-1]):
        assert_same(federate(model, [data], FedAvg(), rounds=1, local=BRIEF).model, expected)


@pytest.mark.parametrize("method", [FedLapCov(), FedLapFunc()], ids=["Cov", "Func"])
def test_a_model_that_works_in_place_leaves_the_data_alone(method, clients):
    before, found = copy.deepcopy(clients), []
    for inplace in False, True:
        torch.manual_seed(0)
        model = nn.Sequential(nn.LeakyReLU(0.5, inplace), nn.Linear(6, 5), nn.LayerNorm(5), nn.Linear(5, 3))
        found.append(federate(model, clients, method, rounds=2, local=BRIEF).model)
    assert_same(*found)
    assert_close(clients, before, 0)


def test_batch_norm_never_gets_a_batch_of_one_unless_the_client_has_one_row(model, clients):
    federate(model, clients, FedAvg(), rounds=1, local=LocalTraining(epochs=1, batch_size=2))
    clients["b"] = tuple(part[:1] for part in clients["b"])
    with pytest.raises(ValueError, match="Client 'b' raised this in round 1. Its rows: 1"):
        federate(model, clients, FedAvg(), rounds=1, local=BRIEF)


def test_evaluate_runs_without_gradients(model, clients):
    x = clients["a"][0]
    server = federate(model, clients, FedAvg(), rounds=1, local=BRIEF, evaluate=lambda m: m(x).numpy().max())
    assert server.history[0]["score"] == server.model(x).max()


class Tokens(nn.Module):
    """Whole-number inputs, a recurrent layer, a frozen parameter and an unused one."""

    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(7, 3), nn.LSTM(3, 4, batch_first=True), nn.Linear(4, 3)
        self.unused = nn.Parameter(torch.ones(2))
        self.head.bias.requires_grad_(False)

    def forward(self, x):
        return self.head(self.rnn(self.embed(x))[0][:, -1])


class Reused(nn.Module):
    """Uses a linear layer's weight a second time, behind the layer's back."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3, bias=False)

    def forward(self, x):
        return self.layer(x).tanh() @ self.layer.weight


def twice():
    layer = nn.Linear(3, 3)
    return nn.Sequential(layer, nn.Tanh(), layer)


@every_method
def test_an_unusual_module_federates(method):
    torch.manual_seed(0)
    model, clients = Tokens(), [(torch.randint(7, (5, 4)), torch.randint(3, (5,))) for _ in range(2)]
    shared = federate(model, clients, method, rounds=2, local=BRIEF).model
    assert torch.equal(shared.head.bias, model.head.bias)
    assert not torch.equal(shared.rnn.weight_hh_l0, model.rnn.weight_hh_l0)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (Tokens, (4,)),
        (Reused, (3,)),
        (lambda: nn.EmbeddingBag(7, 3, sparse=True), (4,)),
        (twice, (3,)),
        (lambda: nn.Sequential(nn.Linear(3, 2), nn.Flatten(), nn.Linear(4, 3)), (2, 3)),
        (lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3)), (3,)),
        (lambda: nn.Sequential(nn.Linear(3, 4, bias=False), nn.Sigmoid(), nn.Linear(4, 3)), (3,)),
    ],
)
def test_gauss_newton_is_the_fisher_information(build, shape):
    torch.manual_seed(0)
    model = build().double()
    x = torch.randn(5, *shape, dtype=torch.float64)
    x[:2] = 0  # rows that say nothing of how the weights are used
    if isinstance(model, Tokens | nn.EmbeddingBag):
        x = torch.randint(7, x.shape)
    before = copy.deepcopy(model)
    diagonal, full = gauss_newton(model, x), gauss_newton(model, x, full=True)
    assert_same(model, before)
    assert all(module.training for module in model.modules())

    fisher, trainable = 0, [p for p in model.parameters() if p.requires_grad]
    for log_p in model.eval()(x).log_softmax(1).flatten():
        g = parameters_to_vector(
            part.to_dense().contiguous()
            for part in torch.autograd.grad(log_p, trainable, retain_graph=True, materialize_grads=True)
        )
        fisher = fisher + log_p.exp().detach() * g.outer(g)
    assert_close(full, fisher)
    assert_close(diagonal, fisher.diag())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x[:0], y[:0]), "at least one row"),
        (lambda x, y: (x, y[1:]), "a target for each"),
        (lambda x, y: (x / 0, y), "NaN or infinity"),
        (lambda x, y: (x[:, :4], y), "cannot take rows of shape"),
        (lambda x, y: (x, y + 70), "classes are 0 to 2"),
        (lambda x, y: (x, y + 0.5), "squared-error"),
        (lambda x, y: (x, ["cat"] * len(x)), "numeric arrays"),
        (lambda x, y: None, "numeric arrays"),
        (lambda x, y: (x, y[:, None]), r"shape \(rows,\).*\(17, 1\)"),
        (lambda x, y: DataLoader(TensorDataset(x, y)), r"pass its \.dataset"),
        (lambda x, y: TensorDataset(x, x[:, 0].sign() + 1, y), "not a tuple of 3"),
        (lambda x, y: StackDataset(x=x, y=y), "under the key 'labels'"),
    ],
)
def test_bad_data_names_its_client(model, clients, spoil, message):
    with pytest.raises(ValueError, match=f"Client 'b'.*{message}"):
        federate(model, clients | {"b": spoil(*clients["b"])}, FedAvg(), rounds=1)


def test_bad_settings_are_named(model, clients, tmp_path):
    once = {"method": FedAvg(), "rounds": 1}
    for mistake, message in [
        (lambda: FedLap(prior_precision=0), "prior_precision"),
        (lambda: FedLapCov(damping=1.5), "damping"),
        (lambda: PVI(covariance="kfac"), "covariance"),
        (lambda: ADMM(alpha=float("nan")), "alpha"),
        (lambda: federate(model, [], FedAvg(), rounds=1), "at least one client"),
        (lambda: federate(model, clients, "fedavg", rounds=1), "^method must be .* such as FedAvg"),
        (lambda: federate(nn.Linear, clients, **once), "^model must be"),
        (lambda: federate(model, clients, **once, local={"epochs": 1}), "^local must be"),
        (lambda: federate(model, clients, **once, seed=1.5), "^seed must be"),
        (lambda: federate(model, clients, **once, evaluate=lambda m: {"loss": 1}), "one number"),
        (lambda: federate(model, clients, **once, checkpoint=tmp_path), "is a folder"),
        (lambda: federate(model, {0: clients["a"]}, **once), "must be a string, not 0"),
        (lambda: federate(model, TensorDataset(*clients["a"]), **once), "not one data set"),
        (lambda: federate(nn.Linear(6, 1), clients, **once), "classes are 0 to 1"),
        (lambda: gauss_newton(nn.BatchNorm1d(6, track_running_stats=False), clients["a"][0]), "no running"),
        (lambda: federate(model, clients, FedAvg(), rounds=0), "rounds"),
        (lambda: Server(nn.ReLU(), {"a": 1}, FedAvg()), "no trainable"),
        (lambda: Server(nn.Linear(100, 100), {"a": 1}, FedLapCov(covariance="full")), "Use the diagonal"),
        (
            lambda: Server(model, {"a": 1}, FedLapFunc(), local=LocalTraining(loss="squared-error")),
            "cross-entropy",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            mistake()


def test_a_checkpoint_refuses_another_federation(model, clients, tmp_path):
    path = tmp_path / "run.safetensors"
    call = {
        "model": model,
        "clients": clients,
        "method": FedLap(),
        "rounds": 2,
        "local": BRIEF,
        "checkpoint": path,
    }
    federate(**call)
    before = path.read_bytes()
    for change, message in [
        ({"method": FedLap(prior_precision=2)}, "method is .* there"),
        ({"seed": 1}, "seed is 0 there and 1 here"),
        ({"local": None}, "local is"),
        ({"model": nn.Linear(6, 3)}, "another model"),
        ({"clients": {"a": clients["a"]}}, "clients is"),
        ({"clients": {name: (x + 1, y) for name, (x, y) in clients.items()}}, "other data"),
        ({"rounds": 1}, "already at round 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            federate(**call | change)
    with pytest.raises(ValueError, match="another model"):
        load_shared_model(nn.Linear(6, 3), path)
    assert path.read_bytes() == before


def kept_federation(method, rounds, checkpoint=None):
    """The run behind the kept checkpoints. It draws no random number that matters."""
    x = torch.arange(24, dtype=torch.float64).view(12, 2).sin()
    y, model = torch.arange(12) % 2, nn.Linear(2, 2).double()
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    local = LocalTraining(optimizer="lbfgs", epochs=50)
    members = {
        "a": Client(model, (x[:5], y[:5]), method, local=local),
        "b": Client(model, (x[5:], y[5:]), method, local=local),
    }
    server = Server(model, {"a": 5, "b": 7}, method, local=local)
    if checkpoint:
        server.restore(checkpoint)
        assert server.round == 2
    while server.round < rounds:
        server.update({name: member.step(server.request(name)) for name, member in members.items()})
    return server


@pytest.mark.parametrize(("name", "method"), [("cov", FedLapCov()), ("func", FedLapFunc())])
def test_version_1_checkpoints_still_resume(name, method):
    resumed = kept_federation(method, 3, FIXTURES / f"federation_{name}_v1.safetensors")
    assert_close(weights(resumed.model), weights(kept_federation(method, 3).model), 1e-5)


@pytest.mark.parametrize("freeze", [lambda norm: norm.requires_grad_(False), nn.Module.eval])
@pytest.mark.parametrize("method", [FedAvg(), FedLapCov(), FedLapFunc()], ids=["Avg", "Cov", "Func"])
def test_a_frozen_batch_norm_keeps_its_statistics(method, freeze, model, clients):
    freeze(model[1])
    shared = federate(model, clients, method, rounds=2, local=BRIEF).model
    assert_close(dict(shared[1].named_buffers()), dict(model[1].named_buffers()), 0)
    assert not torch.equal(shared[0].weight, model[0].weight)


def test_a_model_in_evaluation_mode_trains_as_any_other(model, clients):
    expected = federate(model, clients, FedAvg(), rounds=1, local=BRIEF).model
    assert_same(federate(model.eval(), clients, FedAvg(), rounds=1, local=BRIEF).model, expected)


class Wrapped(nn.Module):
    def __init__(self, inner, ending):
        super().__init__()
        self.inner, self.ending = inner, ending

    def forward(self, x, mask=1):
        return self.ending(self.inner(x * mask))


@pytest.mark.parametrize(
    ("outputs", "ending"),
    [(3, nn.Softmax(1)), (1, nn.Sigmoid()), (3, lambda f: (f.sum(), f)), (3, lambda f: {"logits": f})],
    ids=["softmax", "sigmoid", "tuple", "dict"],
)
@pytest.mark.parametrize("method", [FedLapCov(), FedLapFunc()], ids=["Cov", "Func"])
def test_whatever_follows_the_logits_changes_nothing(method, outputs, ending, clients):
    linear, clients = nn.Linear(6, outputs), [(x, y % 2) for x, y in clients.values()]
    plain, wrapped = (
        weights(federate(model, clients, method, rounds=2, local=BRIEF).model)
        for model in (linear, Wrapped(linear, ending))
    )
    assert_close(wrapped, plain, 1e-5)


def test_a_client_may_hold_dicts(clients):
    (x, y), model = clients["b"], Wrapped(nn.Linear(6, 3), nn.Identity())
    expected = federate(model, [(x * (x > -1), y)], FedLapCov(), rounds=2, local=BRIEF).model
    columns = {"x": x, "mask": x > -1, "labels": y}
    for data in columns, StackDataset(**columns):
        shared = federate(model, [data], FedLapCov(), rounds=2, local=BRIEF).model
        assert_close(weights(shared), weights(expected), 1e-6)
    with pytest.raises(ValueError, match="one array, not a dict"):
        federate(model, [columns], FedLapFunc(), rounds=1)


class Jittered(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, i):
        return np.random.default_rng(np.random.randint(2**31)).normal(size=6), i % 3


def test_a_random_transform_is_drawn_anew_and_still_resumes(tmp_path):
    model, seen, local = nn.Linear(6, 3), [], LocalTraining(epochs=3)
    model.register_forward_pre_hook(lambda layer, x: seen.extend(x[0][:, 0].tolist() * layer.training))
    unbroken = federate(model, [Jittered()], FedAvg(), rounds=2, local=local)
    assert len(set(seen)) == len(seen) == 2 * 3 * 4
    for rounds in (1, 2):
        resumed = federate(
            model, [Jittered()], FedAvg(), rounds=rounds, local=local, checkpoint=tmp_path / "f"
        )
    assert_same(resumed.model, unbroken.model)
