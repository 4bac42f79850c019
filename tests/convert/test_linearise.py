"""`linearise`, and the squared gradients behind it, against plain autograd, on other people's networks."""

import copy
import pickle
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from clair_nb import IVON, laplace, linearise
from clair_nb.continual.fisher import fisher_diagonal
from clair_nb.convert import convert
from clair_nb.core._modes import repeatable
from clair_nb.sites import _layer_gradients, _row_gradients, curvature


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def floats(*shape):
    return torch.randn(3, *shape).double()


def tokens():
    return torch.tensor([[1, 2, 1, 0], [3, 3, 3, 5], [6, 4, 0, 0]])


def text():
    return {"input_ids": tokens(), "attention_mask": (tokens() > 0).long()}


class Module(nn.Module):
    """Some layers and parameters, and a function of them."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, x):
        return self.function(self, x)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w):
        ctx.save_for_backward(w)
        return w**3

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0] ** 2


def resnet():
    from timm.models.resnet import BasicBlock, ResNet

    model = ResNet(BasicBlock, (1, 1, 1, 1), 3, channels=(4, 4, 8, 8), zero_init_last=False)
    model(torch.randn(4, 3, 32, 32))  # batch norm gets statistics of its own
    return model, floats(3, 32, 32)


def vit():
    from timm.models.vision_transformer import VisionTransformer

    sizes = {"num_classes": 3, "embed_dim": 8, "depth": 2, "num_heads": 2, "init_values": 0.5}
    return VisionTransformer(8, 4, **sizes), floats(3, 8, 8)


def swin():
    from timm.models.swin_transformer import SwinTransformer

    sizes = {"num_classes": 3, "embed_dim": 4, "depths": (2,), "num_heads": (2,), "window_size": 2}
    return SwinTransformer(8, 2, **sizes), floats(3, 8, 8)


def gpt2():
    hf = pytest.importorskip("transformers")
    sizes = {"vocab_size": 7, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 2}
    sizes = sizes | {"attn_implementation": "eager"} if hf.__version__ < "5" else sizes  # else no float64
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    assert model.lm_head.weight is model.transformer.wte.weight
    return model, text()


def bert():
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = hf.BertConfig(vocab_size=7, max_position_embeddings=4, num_labels=3, **sizes)
    return hf.BertForSequenceClassification(config), text()


def recurrent(kind):
    parts = {"words": nn.Embedding(7, 3), "rnn": kind(3, 4, 2, dropout=0.5), "head": nn.Linear(4, 3)}
    return Module(lambda m, x: m.head(m.rnn(m.words(x.T))[0][-1]), **parts), tokens()


def regressor():
    layers = nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), nn.SiLU(inplace=True), nn.Flatten(), nn.Linear(12, 1)
    return nn.Sequential(*layers), floats(2, 5)


def dense(function, **parts):
    return lambda: (Module(function, a=nn.Linear(3, 3), **copy.deepcopy(parts)), floats(3))


def aliased():
    model = Module(lambda m, x: x @ m.kept[0], w=torch.randn(3, 3).double())
    model.kept = [model.w]
    return model, floats(3)


def sorted_rows(m, x):
    order = x[:, 0].argsort()
    return m.a(x[order])[order.argsort()]


def remembering(m, x):
    m.last = m.a(x)
    return m.last


def packed():
    def last_state(m, x):
        lengths = (x > 0).sum(1)
        return m.rnn(pack_padded_sequence(m.words(x), lengths, True, enforce_sorted=False))[1][0]

    return Module(last_state, words=nn.Embedding(7, 3), rnn=nn.GRU(3, 3)), tokens()


NETWORKS = {
    "resnet": resnet,
    "vit": vit,
    "swin": swin,
    "gpt2": gpt2,
    "bert": bert,
    "lstm": lambda: recurrent(nn.LSTM),
    "gru": lambda: recurrent(nn.GRU),
    "regressor": regressor,
    "encoder": lambda: (nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), floats(2, 4)),
    "transposed": lambda: (
        nn.Sequential(nn.ConvTranspose1d(2, 2, 2), nn.PReLU(), nn.RMSNorm(4)),
        floats(2, 3),
    ),
    "bag": lambda: (nn.EmbeddingBag(7, 3, sparse=True), tokens()),
    "padded": lambda: (nn.Embedding(7, 2, padding_idx=0, sparse=True), tokens()),
    "weight norm": lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), floats(3)),
    "frames": lambda: (Module(lambda m, x: m.c(x[0]).sum(0)[None], c=nn.Conv1d(2, 2, 2)), floats(3, 2, 3)),
    "no batch axis": lambda: (Module(lambda m, x: m.c(x[0])[None], c=nn.Conv1d(2, 2, 2)), floats(2, 3)),
    "in place on a view": lambda: (nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True)), floats(2, 3)),
    "aliased": aliased,
    "twice": dense(lambda m, x: m.a(m.a(x).relu_())),
    "outside": dense(lambda m, x: m.a(x).tanh() @ m.a.weight + m.a.bias),
    "unused": dense(lambda m, x: (m.b(x), m.a(x))[1], b=nn.Linear(3, 3), c=nn.Linear(3, 3)),
    "sorted rows": dense(sorted_rows),
    "branching": dense(lambda m, x: m.a(x) if x.sum() > 0 else m.a(m.a(x))),
    "item": dense(lambda m, x: m.a(x) * x.sum().item()),
    "custom": dense(lambda m, x: F.linear(x, Cube.apply(m.a.weight), m.a.bias)),
    "checkpoint": dense(lambda m, x: checkpoint(lambda x: m.a(x).tanh(), m.a(x), use_reentrant=False)),
    "scalar": dense(lambda m, x: m.a(x.mul_(2)) * m.t, t=torch.tensor(0.5)),
    "remembering": dense(remembering),
    "own vmap": dense(lambda m, x: torch.vmap(m.a)(x[:, None].tanh())[:, 0]),
    "own no_grad": dense(lambda m, x: m.a(torch.no_grad()(m.b)(x)), b=nn.Linear(3, 3)),
    "few positions": lambda: (nn.Sequential(nn.Conv2d(2, 16, 2, 2, 1), nn.Conv2d(16, 4, 2)), floats(2, 3, 3)),
    "packed": packed,
}


def jacobian(model, x):
    """The outputs, and their Jacobian by parameter name, of shape (rows, outputs, weights)."""
    model, outputs, rows = copy.deepcopy(model).eval(), [], []
    parameters = dict(model.named_parameters())
    for i in range(3):
        f = model(**{k: v[[i]] for k, v in x.items()}).logits if isinstance(x, dict) else model(x[[i]])
        outputs.append(f.detach())
        for one in f.flatten():
            parts = torch.autograd.grad(one, parameters.values(), retain_graph=True, materialize_grads=True)
            rows.append([part.to_dense().flatten() for part in parts])
    columns = (torch.stack(column).unflatten(0, (3, -1)) for column in zip(*rows, strict=True))
    return torch.cat(outputs), dict(zip(parameters, columns, strict=True))


def snapshot(model):
    modules = [(dict(vars(m)), dict(m._parameters), len(m._forward_hooks)) for m in model.modules()]
    ids = [[{k: id(v) for k, v in part.items()} for part in each[:2]] + [each[2]] for each in modules]
    values = [(t.tolist(), t.requires_grad, t.grad) for t in (*model.parameters(), *model.buffers())]
    return ids, values


def agrees(model, x):
    model = model.double()
    (f, J), before, given = jacobian(model, x), snapshot(model), copy.deepcopy(x)
    each = {name: torch.rand_like(p) for name, p in model.named_parameters()}
    for posterior, variances in (each, each), (0.5, {n: 0.5 + 0 * v for n, v in each.items()}):
        found = linearise(model, posterior)(x)
        expected = sum(J[name].square() @ variances[name].flatten() for name in J)
        assert_close(found.mean, f, rtol=1e-9, atol=1e-12)
        assert_close(found.var, expected.view(f.shape), rtol=1e-9, atol=1e-12)
    if f.ndim == 3 and isinstance(x, dict):  # curvature leaves out the outputs of padding
        real = x["attention_mask"][..., None].expand(f.shape).reshape(len(f), -1, 1)
        J = {name: j * real for name, j in J.items()}
    for name, h in curvature(model, [(x,)], likelihood="gaussian", probes=None).items():
        assert_close(h.diagonal(), J[name].square().sum((0, 1)), rtol=1e-9, atol=1e-12)
    assert snapshot(model) == before
    assert_close(x, given, rtol=0, atol=0)


@pytest.mark.parametrize("name", NETWORKS)
def test_variance_and_curvature_are_the_jacobians(name):
    agrees(*NETWORKS[name]())


@pytest.mark.parametrize("name", ["regressor", "twice", "padded", "transposed", "gpt2"])
def test_small_blocks_change_nothing(name, monkeypatch):
    monkeypatch.setattr(_layer_gradients, "_BLOCK", 20)
    monkeypatch.setattr(_row_gradients, "_HELD", 40)
    agrees(*NETWORKS[name]())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    dims=st.integers(1, 3),
    size=st.integers(1, 3),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 2),
    groups=st.sampled_from([1, 2]),
    padding=st.sampled_from([0, 1, "same", "valid"]),
    mode=st.sampled_from(["zeros", "circular"]),
)
def test_any_convolution(dims, size, stride, dilation, groups, padding, mode):
    stride = 1 if padding == "same" else stride
    conv = getattr(nn, f"Conv{dims}d")(2, 4, size, stride, padding, dilation, groups, padding_mode=mode)
    agrees(Module(lambda m, x: m.conv(x).sin().flatten(2).sum(2), conv=conv), floats(2, *[5] * dims))


@pytest.mark.parametrize("name", ["resnet", "vit", "swin", "gpt2", "bert", "branching"])
def test_common_networks_take_their_rows_together(name, monkeypatch):
    routes, forward = [], _row_gradients._forward
    monkeypatch.setattr(_row_gradients, "_forward", lambda *a: routes.append(a[4]) or forward(*a))
    model, x = NETWORKS[name]()
    linearise(model.double(), 1.0)(x)
    assert set(routes) == {"together"}


@pytest.mark.parametrize("outputs", [1, 4])
def test_predict_is_the_delta_method_on_the_winner(outputs):
    model, x = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, outputs)).double(), floats(3)
    p, J = jacobian(Module(lambda m, x: F.pad(m.f(x), (int(outputs == 1), 0)).softmax(1), f=model), x)
    with torch.inference_mode():
        found = linearise(model.requires_grad_(False), 0.1).predict(x.clone())
    assert_close(found.probabilities, p)
    assert_close(found.variance, 0.1 * sum(j[range(3), p.argmax(1)].square().sum(1) for j in J.values()))


def test_a_thousand_classes_take_no_more_memory_than_a_few(monkeypatch):
    from clair_nb.experiments.speed import _PeakMemory

    monkeypatch.setattr(_row_gradients, "_HELD", 2**15)
    model, x = nn.Sequential(nn.Linear(50, 50), nn.Linear(50, 1000)), torch.randn(2, 50)
    with _PeakMemory() as memory:
        linearise(model[1], 1.0)(x)
    assert memory.peak < 1e6  # the Jacobian takes 400 MB


def test_inputs_and_outputs_of_every_form():
    layer, a, b = nn.Linear(3, 2), torch.randn(4, 3), torch.randn(4, 3)
    expected = linearise(layer, 0.1)(a + b).var

    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, a, b, scale=1):
            return self.layer(a + b) * scale, None

    two = linearise(Two(), 0.1)
    for found in two(a, b), two((a, b)), two(b=b, a=a, scale=1), two({"a": a, "b": b}):
        assert_close(found.var, expected)
    for wrap in (lambda f: {"logits": f, "loss": 0}), (lambda f: SimpleNamespace(logits=f)), torch.squeeze:
        whole = Module(lambda m, d, wrap=wrap: wrap(m.layer(d["u"] + d["v"])), layer=layer)
        assert_close(linearise(whole, 0.1)({"u": a, "v": b}).var, expected)


def test_every_posterior_that_convert_takes():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    optimizer = IVON(layer.parameters(), 0.1, ess=100)
    for posterior in (
        0.1,
        optimizer,
        optimizer.variances(),
        {"bias": 0.3},
        {},
        laplace(layer, [(x, [0, 1, 0, 1])]),
    ):
        net = pickle.loads(pickle.dumps(linearise(layer, posterior)))
        expected = convert(layer, posterior)(x).var
        assert_close(net(x).var, expected)
        assert_close(net.double()(x.double()).var, expected.double(), rtol=1e-5, atol=1e-7)


def test_half_precision_and_scripted_models():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    expected = linearise(layer, 1e-4)(x).var
    assert_close(
        linearise(copy.deepcopy(layer).bfloat16(), 1e-4)(x.bfloat16()).var, expected, rtol=0.03, atol=0
    )
    with torch.autocast("cpu"):
        assert_close(linearise(layer, 1e-4)(x).var, expected, rtol=0.03, atol=0)
    with warnings.catch_warnings(action="ignore"):  # a recent PyTorch deprecates it
        scripted = torch.jit.script(layer)
    assert_close(linearise(scripted, 1e-4)(x).var, expected)


def test_a_small_variance_survives_half_precision():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    expected = linearise(layer, 1e-8)(x).var
    for net in linearise(copy.deepcopy(layer).half(), 1e-8), linearise(layer, 1e-8).half():
        assert_close(net(x.half()).var, expected, rtol=0.01, atol=0)


@pytest.mark.parametrize(("outputs", "squash"), [(1, nn.Sigmoid()), (3, nn.Softmax(1))])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_final_softmax_or_sigmoid_is_undone(outputs, squash, dtype):
    layer, x, y = nn.Linear(3, outputs).to(dtype), torch.randn(4, 3).to(dtype), torch.tensor([0, 1, 1, 0])
    plain, squashed = nn.Sequential(layer), nn.Sequential(layer, squash)
    assert_close(laplace(squashed, [(x, y)]), laplace(plain, [(x, y)]))
    assert_close(tuple(linearise(squashed, 0.1).predict(x)), tuple(linearise(plain, 0.1).predict(x)))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="the switch is newer")
@pytest.mark.parametrize("precision", ["none", "ieee", "tf32"])
def test_convolutions_run_in_full_float32_whatever_pytorchs_switch_says(precision, monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", precision)
    monkeypatch.setattr(_row_gradients, "repeatable", lambda _: repeatable(torch.device("cuda")))
    flags, seen = torch.backends.cudnn.conv, set()
    model, x = nn.Sequential(nn.Conv1d(1, 3, 2), nn.Flatten()), torch.randn(4, 1, 2)
    model.register_forward_hook(lambda *_: seen.add(flags.fp32_precision))
    before, batches = flags.fp32_precision, [(x, torch.tensor([0, 1, 2, 0]))]
    assert (linearise(model, laplace(model, batches, structure="kronecker"))(x).var > 0).all()
    assert seen == {"ieee"} and flags.fp32_precision == before


def test_a_module_that_fails_on_one_row():
    layers, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.randn(5, 3)
    squeezing = Module(lambda m, x: m.f(x.squeeze()), f=layers)
    assert_close(linearise(squeezing, 0.1)(x).var, linearise(layers, 0.1)(x).var)


def test_a_long_batch_keeps_its_order_and_goes_in_bounded_passes(monkeypatch):
    (model, _), x, lengths = NETWORKS["branching"](), torch.randn(200, 3), []
    net, forward = linearise(model, 0.1), _row_gradients._forward
    expected = torch.cat([net(row).var for row in x.split(1)])
    monkeypatch.setattr(_row_gradients, "_HELD", 40)
    monkeypatch.setattr(_row_gradients, "_forward", lambda *a: lengths.append(len(a[2])) or forward(*a))
    assert_close(net(x).var, expected)
    assert 1 < max(lengths) <= 40


def test_threads_may_share_a_network():
    model, x = dense(lambda m, x: time.sleep(0.002) or m.a(x))()
    net, before = linearise(model.double(), 0.1), snapshot(model)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(net, [x] * 12):
            assert_close(found.var, net(x).var)
    assert snapshot(model) == before


def test_a_nan_shows_in_its_own_row_alone():
    x = torch.randn(3, 3)
    x[1, 0] = torch.nan
    found = linearise(nn.Linear(3, 2), 0.1).predict(x)
    assert found.variance.isnan().tolist() == [False, True, False]


def test_a_converted_network_has_the_curvature_of_its_means():
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3)
    model, x, mask = nn.Sequential(*layers), torch.randn(5, 1, 4, 4), torch.tensor([True, False, True])
    expected = curvature(model, [x], outputs=mask)
    assert_close(curvature(convert(model, 0.1), [x], outputs=mask).diagonal(), expected.diagonal())
    assert not expected["4.bias"].values[1] and expected["4.bias"].values[0]


@pytest.mark.parametrize("name", ["lstm", "gru", "packed", "bag", "vit"])
def test_the_fisher_of_recurrent_embedding_and_attention_modules(name):
    model, x = NETWORKS[name]()
    f, J = jacobian(model.double(), x)
    p, whole = f.softmax(1), torch.cat(list(J.values()), 2)
    expected = torch.einsum("ncw,ncd,ndw->w", whole, p.diag_embed() - p[:, None] * p[..., None], whole) / 3
    assert_close(fisher_diagonal(model, x, as_is=True), expected)


X, LAYER = torch.randn(4, 3), nn.Linear(3, 3)
UNTRACKED = nn.BatchNorm1d(3, track_running_stats=False)
BY_HAND = Module(lambda m, x: F.normalize(m.a(x).exp(), p=1), a=LAYER)  # a softmax that cannot be undone


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linearise(BY_HAND, 1.0).predict(X), "final softmax"),
        (lambda: linearise(UNTRACKED, 1.0), "no running statistics"),
        (lambda: fisher_diagonal(UNTRACKED, X), "no running statistics"),
        (lambda: linearise(LAYER, {"wieght": 1.0}), "no such parameters"),
        (lambda: linearise(LAYER, 1.0)(X[:0]), "at least one row"),
        (lambda: linearise(LAYER, 1.0)(X.numpy()), "ndarray"),
        (lambda: linearise(LAYER, 1.0)(X, X[1:]), r"lengths are \[3, 4\]"),
        (lambda: linearise(LAYER, 1.0)(X[:, :2]), "cannot be multiplied"),
        (lambda: linearise(LAYER, 1.0).predict(X.view(2, 2, 3)), "picks one position"),
        (lambda: linearise(Module(lambda m, x: x.add_(m.a(x)), a=LAYER), 1.0)(X), "in place"),
        (lambda: linearise(Module(lambda m, x: {"a": x, "b": x}, a=LAYER), 1.0)(X), "returns one of them"),
        (lambda: linearise(Module(lambda m, x: m.a(x).argmax(1), a=LAYER), 1.0)(X), "floating-point"),
    ],
)
def test_bad_input_is_named_and_the_model_is_put_back(call, message):
    before = snapshot(LAYER)
    with pytest.raises((ValueError, FloatingPointError, RuntimeError), match=message):
        call()
    assert snapshot(LAYER) == before
