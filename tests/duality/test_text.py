"""Sampling from Hugging Face models, checked against their own `generate`."""

import sys

import pytest
import torch

from clair_nb.duality.mbr import draw_models
from clair_nb.duality.text import mbr_text, sample_text
from clair_nb.ivon import IVON

transformers = pytest.importorskip("transformers")
PROMPTS = ["5 6 7 8", "9", "11 4"]


class Numbers:
    """A tokenizer whose words are their own token ids."""

    eos_token_id = 1

    def __call__(self, prompts):
        return {"input_ids": [[int(word) for word in prompt.split()] for prompt in prompts]}

    def decode(self, ids, skip_special_tokens):
        return " ".join(map(str, ids))


def tiny(name, vocabulary=30):
    torch.manual_seed(0)
    shared = {"vocab_size": vocabulary, "eos_token_id": 1, "pad_token_id": 0, "bos_token_id": 2}
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {
        "t5": {
            "d_model": 16,
            "d_kv": 8,
            "d_ff": 16,
            "num_layers": 1,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        },
        "bart": {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in halves.items()}
        | {"d_model": 16},
        "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2},
        "llama": {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        },
    }[name]
    kind = transformers.AutoModelForSeq2SeqLM if name in ("t5", "bart") else transformers.AutoModelForCausalLM
    model = kind.from_config(transformers.AutoConfig.for_model(name, **shared, **sizes))
    model.generation_config.forced_eos_token_id = None
    for p in model.parameters():
        torch.nn.init.normal_(p, std=0.7)
    return model


@pytest.mark.parametrize("name", ["t5", "bart", "gpt2", "llama"])
def test_greedy_padded_batches_equal_generate_on_each_prompt_alone(name):
    model = tiny(name).train()
    ours = sample_text(model, Numbers(), PROMPTS, samples=2, max_length=6, greedy=True)
    assert all(module.training for module in model.modules())
    for prompt, texts in zip(Numbers()(PROMPTS)["input_ids"], ours, strict=True):
        tokens = model.eval().generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0].tolist()
        new = tokens[1 if model.config.is_encoder_decoder else len(prompt) :]
        assert texts == [" ".join(str(token) for token in new if token != 1)] * 2
    assert len({texts[0] for texts in ours}) > 1


def test_the_checkpoints_top_k_does_not_cut_the_samples():
    model = tiny("gpt2", vocabulary=200)
    model.generation_config.top_k = 5
    torch.nn.init.zeros_(model.lm_head.weight)
    assert len(set(sample_text(model, Numbers(), ["5"], samples=600, max_length=1)[0])) > 150


@pytest.mark.parametrize("combine", ["pooled", "per-model", "token-level"])
def test_every_combination_decodes_what_ivon_taught(combine):
    model = tiny("gpt2").eval()
    optimizer = IVON(model.parameters(), lr=0.2, ess=1e4)
    lesson = torch.tensor([[5, 6, 7, 1], [9, 8, 3, 1]])
    for _ in range(80):
        optimizer.step(lambda: model(lesson, labels=lesson).loss.backward())
    decisions = mbr_text(
        draw_models(model, optimizer, 3), Numbers(), ["5", "9"], 4, 5, combine=combine, batch_size=1
    )
    assert [decision.output for decision in decisions] == ["6 7", "8 3"]
    assert mbr_text(model, Numbers(), ["5"], 2, 5, combine=combine, abstain_below=2)[0].output is None


def test_bad_input_is_explained():
    model = tiny("gpt2")
    for models, prompts, message in [
        (model, "5", "list of strings"),
        (model, [""], "no tokens"),
        ([], ["5"], "is empty"),
        (model.transformer, ["5"], "language-model head"),
    ]:
        with pytest.raises(ValueError, match=message):
            mbr_text(models, Numbers(), prompts)


def test_without_the_extra_the_install_command_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"clair_nb\[text\]"):
        sample_text([], Numbers(), PROMPTS)


@pytest.mark.hub
def test_t5_translates_through_its_posterior():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    optimizer = IVON(
        model.decoder.block[-1].parameters(), lr=0, ess=1e5, generator=torch.Generator().manual_seed(0)
    )
    prompts, generator = (
        ["translate English to German: The house is small."],
        torch.Generator().manual_seed(0),
    )
    (decision,) = mbr_text(draw_models(model, optimizer, 2), tokenizer, prompts, 4, 12, generator=generator)
    assert decision.output == "Das Haus ist klein."
