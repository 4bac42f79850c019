"""Minimum Bayes risk decoding against its definitions."""

import functools
import math
import operator
from collections import Counter
from statistics import fmean

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from clair_nb.duality.mbr import (
    draw_models,
    edit_distance,
    edit_similarity,
    expected_utilities,
    mbr,
    sample_tokens,
)
from clair_nb.ivon import IVON

quick = settings(derandomize=True, deadline=None, database=None, max_examples=60)
words = st.text("ab", max_size=4)
sample_lists = st.lists(st.lists(words, min_size=4, max_size=4), min_size=1, max_size=3)


def lopsided(candidate, reference):
    return edit_similarity(candidate, reference) / (1 + len(candidate))


@quick
@given(sample_lists)
def test_scores_equal_the_plain_double_sums(samples):
    pool = sum(samples, [])
    pooled = {y: fmean(lopsided(y, other) for other in pool) for y in pool}
    per_model = {
        y: fmean((y in own) * fmean(lopsided(y, other) for other in own) for own in samples) for y in pool
    }
    assert expected_utilities(samples, lopsided) == pytest.approx(pooled)
    assert expected_utilities(samples, lopsided, "per-model") == pytest.approx(per_model)
    assert expected_utilities([pool], lopsided, "per-model") == pytest.approx(pooled)
    assert mbr(samples, lopsided).mean_utility == pytest.approx(fmean(pooled[y] for y in pool))


@quick
@given(sample_lists, st.sampled_from(["pooled", "per-model"]))
def test_exact_match_is_a_majority_vote(samples, combine):
    votes = Counter(sum(samples, []))
    assert votes[mbr(samples, operator.eq, combine).output] == max(votes.values())


@quick
@given(words, words)
def test_edit_distance_equals_its_recursive_definition(a, b):
    @functools.cache
    def distance(a, b):
        if not a or not b:
            return len(a + b)
        return min(distance(a[1:], b) + 1, distance(a, b[1:]) + 1, distance(a[1:], b[1:]) + (a[0] != b[0]))

    assert edit_distance(a, b) == distance(a, b)


def test_abstains_only_below_the_threshold():
    assert mbr([["", ""], ["b", "c"]], operator.eq, abstain_below=0.5).output == ""
    assert mbr([["", ""], ["b", "c"]], operator.eq, abstain_below=0.51).output is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["cat", "dog"], operator.eq), "one list of outputs per model"),
        (([], operator.eq), "at least one model"),
        (([["a"], []], operator.eq), "at least one output"),
        (([[[1, 2]]], operator.eq), "not a list"),
        (([[torch.ones(1)]], operator.eq), "not a Tensor"),
        (([["a"]], operator.eq, "mean"), "'mean'"),
        (([["a"]], lambda a, b: math.nan), "is nan"),
        (([["a"]], lambda a, b: -1, "per-model"), "at least 0"),
    ],
)
def test_bad_input_is_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        mbr(*arguments)


def test_tokens_follow_the_mean_of_the_probabilities_and_stop_at_any_end():
    p, q = torch.tensor([[0, 0.7, 0.1, 0.2, 0], [0, 0.1, 0.1, 0.2, 0.6]])
    models = [lambda tokens, r=r: r.log().expand(len(tokens), 5) for r in (p, q)]
    start, generator = torch.zeros(5000, 2, dtype=torch.long), torch.Generator().manual_seed(0)
    counts = Counter(sample_tokens(models, start, [3, 4], 1, generator=generator))
    assert {y: n / 5000 for y, n in counts.items()} == pytest.approx(
        {(1,): 0.4, (2,): 0.1, (): 0.5}, abs=0.02
    )
    assert sample_tokens(models, start[:1], 3, 4, greedy=True) == [(1, 1, 1, 1)]
    with pytest.raises(FloatingPointError):
        sample_tokens([lambda tokens: torch.full((1, 5), math.nan)], start[:1], 3, 4)


def test_draws_differ_stay_fixed_and_leave_the_model_alone():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(2, 20), nn.Dropout()), torch.ones(2)
    optimizer, before = IVON(model.parameters(), lr=0.1, ess=10), model[0].weight.clone()
    draws = draw_models(model, optimizer, 2)
    first = next(draws)
    assert torch.equal(model[0].weight, before) and model.training
    assert torch.equal(first(x), first(x)) and not torch.equal(first(x), next(draws)(x))
    with pytest.raises(ValueError, match="none of this model's"):
        list(draw_models(nn.Linear(1, 1), optimizer, 1))
