"""What lies before the first uncertain weight just runs, and what follows has its rule or is refused."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torchvision import models

from clair_nb.convert import convert
from clair_nb.propagation._following import gaussian_copy, learn_statistics
from clair_nb.propagation.factored import FactoredMoments
from clair_nb.propagation.layers import gaussian_layers, sampling


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(4, 4), nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self, x)


def assert_is_linearised(model, names, *args, **kwargs):
    "No two paths from a weight of `names` may meet."
    model = model.double().eval()
    weights = {name: p for name, p in model.named_parameters() if name.startswith(names)}
    out, expected = convert(model, dict.fromkeys(weights, 1e-8))(*args, **kwargs), model(*args, **kwargs)
    out, expected = getattr(out, "logits", out), getattr(expected, "logits", expected)
    assert_close(out.mean, expected)
    for logit, var in zip(expected.flatten(), out.var.flatten(), strict=True):
        slopes = torch.autograd.grad(logit, list(weights.values()), retain_graph=True)
        assert_close(var, 1e-8 * sum(slope.square().sum() for slope in slopes), rtol=1e-5, atol=0)


def test_a_timm_transformer_runs_under_an_uncertain_head():
    import timm

    model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2, num_classes=3)
    x = torch.randn(2, 3, 32, 32).double()
    assert_is_linearised(model, "head", x)
    with pytest.raises(ValueError, match=r"(?s)`cls_token`.*linearise.*requires_grad_\(False\)"):
        gaussian_copy(model, 1e-4, per_weight=False)
    with pytest.raises(ValueError, match=r"`blocks.0.attn` \(Attention\).*follows an uncertain.*linearise"):
        convert(model, {"patch_embed.proj.weight": 1e-4})(x)


def test_hugging_face_transformers_take_tokens_and_a_mask():
    hf = pytest.importorskip("transformers")
    tokens, mask = torch.randint(1, 30, (2, 6)), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    size = {
        "vocab_size": 30,
        "hidden_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_labels": 3,
    }
    bert = hf.BertForSequenceClassification(hf.BertConfig(**size, intermediate_size=16))
    assert_is_linearised(bert, ("bert.pooler", "classifier"), tokens, attention_mask=mask)
    size |= {"attn_implementation": "eager"} if hf.__version__ < "5" else {}  # else no float64
    gpt = hf.GPT2ForSequenceClassification(hf.GPT2Config(**size, pad_token_id=0))
    assert_is_linearised(gpt, ("transformer.ln_f", "score"), input_ids=tokens * mask, attention_mask=mask)
    with pytest.raises(ValueError, match=r"`transformer.wte` \(Embedding\)"):  # tied to the head
        gaussian_copy(hf.GPT2LMHeadModel(gpt.config), 1e-4, per_weight=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.b(m.a(torch.fft.fft(x).abs()).tanh()),
        lambda m, x: m.b(m.a(x if x.sum() > 0 else -x).relu_()),
        lambda m, x: m.b(m.a(x) * (x > 0)),
        lambda m, x: m.b(x.exp().add_(m.a(input=x))),
    ],
)
def test_what_no_uncertain_weight_reaches_needs_no_rule(function):
    assert_is_linearised(Net(function), ("a", "b"), torch.randn(2, 4).double())


def test_a_frozen_layer_may_have_hooks_or_be_used_twice():
    model, x = Net(lambda m, x: m.b(m.a(m.a(x)))), torch.randn(2, 4).double()
    assert_is_linearised(model, "b", x)
    model.a.register_forward_hook(lambda layer, args, out: out.sin())
    assert_is_linearised(model, "b", x)


def stale_view(m, x):
    out = m.a(x)
    view = out.view(-1, 2)
    out.relu_()
    return view


def stale_base(m, x):
    x = x.clone()
    x[:1].add_(m.a(x[:1] * 2))
    return m.b(x)


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: m.a(x).exp(), "`exp` in `forward`.*linearise"),
        (lambda m, x: m.a(x) * m.b(x), "`mul`.*constant factor"),
        (lambda m, x: 1 / m.a(x), "`div`.*constant factor"),
        (lambda m, x: F.linear(m.a(x), m.b(x)), "`linear`.*constant argument"),
        (lambda m, x: m.a(m.a(x)), r"`a` \(Linear\).*used twice"),
        (lambda m, x: m.b(x @ m.a.weight), "uncertain weights of `a`"),
        (lambda m, x: m.a(x).detach(), "`detach`"),
        (lambda m, x: m.a(x).data, "`data`"),
        (lambda m, x: m.a(x).to(torch.long), "floating-point"),
        (lambda m, x: x if m.a(x).sum(1)[0] else x, "`bool`"),
        (lambda m, x: Doubled.apply(m.a(x)), "custom autograd"),
        (lambda m, x: {m.a(x)}, "No uncertain weight reaches.*set"),
        (stale_view, "since overwritten"),
        (stale_base, "since overwritten"),
    ],
)
def test_variance_is_never_dropped_in_silence(function, message):
    net = gaussian_copy(Net(function), 1e-4, per_weight=False)
    with pytest.raises(ValueError, match=message):
        net(torch.randn(2, 4))
    assert net.a(torch.randn(2, 4)).var.all()  # and the refusal leaves nothing switched on


@torch.no_grad()
def test_the_fused_transformer_layer_does_not_bypass_an_uncertain_one():
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x = torch.randn(2, 3, 8)
    out = convert(block, {"linear2.weight": 1e-4}, example=x)(x)
    assert out.var.all()


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("sampled", [False, True])
def test_batch_norm_trains_as_the_plain_layer_until_it_is_told_to_stop(momentum, sampled):
    norms = [nn.BatchNorm2d(2, momentum=momentum, affine=affine) for affine in (False, True)]
    model = nn.Sequential(norms[0], models.resnet.BasicBlock(2, 2), norms[1], nn.MaxPool2d(2)).double()
    net = gaussian_copy(model, 1e-30, per_weight=False)
    for x in 3 + torch.randn(3, 5, 2, 4, 4).double():
        if sampled:
            with sampling(net):
                out = net(x)
        else:
            out = net(x).mean
        expected = model(x)
        assert_close(out, expected)
        (out.sin().sum() + expected.sin().sum()).backward()
    assert_close(dict(net.named_buffers()), dict(model.named_buffers()))
    for name, p in model.named_parameters():
        assert_close(net.get_parameter(name).grad, p.grad)
    learn_statistics(net, False)
    assert_close(net.train()(x).mean, model.eval()(x))
    assert_close(dict(net.named_buffers()), dict(model.named_buffers()))


def test_a_last_batch_of_one_row_uses_the_running_statistics():
    model, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), torch.randn(1, 4)
    assert_close(gaussian_copy(model, 1e-4, per_weight=False)(x).mean, model.eval()(x))


@pytest.mark.parametrize("front", [nn.Identity(), nn.Mish()])
def test_a_network_from_convert_never_learns_statistics(front):
    net = convert(nn.Sequential(front, nn.Linear(4, 3), nn.BatchNorm1d(3)), 1e-4).train()
    learn_statistics(net, True)
    net(torch.randn(5, 4))
    assert not net.get_buffer("2.running_mean").any()


def test_a_frozen_backbone_stays_as_it_is_and_the_original_is_untouched():
    backbone = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Mish()).requires_grad_(
        False
    )
    model, x = nn.Sequential(backbone, nn.Linear(4, 2)), torch.randn(5, 4)
    state = torch.get_rng_state()
    net = gaussian_copy(model, 1e-4, per_weight=True).train()
    assert_close(net(x).mean, copy.deepcopy(model).eval()(x))
    assert torch.equal(torch.get_rng_state(), state) and backbone.training
    assert net.state_dict().keys() == {*model.state_dict(), "1.log_variance"}
    assert list(gaussian_layers(net)) == ["1"] and type(model[1]) is nn.Linear


def test_a_followed_network_is_copied_pickled_cast_and_reloaded():
    def build():
        return gaussian_copy(
            nn.Sequential(nn.Mish(), nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2)), 0.1, False
        )

    net, fresh, x = build(), build(), torch.randn(5, 4)
    fresh.load_state_dict(net.state_dict())
    for other in (fresh, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert_close(other.double()(x.double()).var.float(), net(x).var)
    with torch.inference_mode():
        assert_close(net(x).var, fresh(x.double()).var.float())


def test_the_full_covariance_starts_at_the_first_uncertain_layer():
    head, x = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2)), torch.randn(5, 4)
    net = gaussian_copy(nn.Sequential(nn.Mish(), head), 1e-3, per_weight=False)
    assert_close(
        net(FactoredMoments.certain(x)).cov, convert(head, 1e-3)(FactoredMoments.certain(F.mish(x))).cov
    )
