"""The objective gives the loss and gradients of the model's own `forward`, whatever its edits."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import build_tiny_model
from torch.testing import assert_close

from minillama.data.batching import IGNORE_INDEX, Batch
from minillama.data.token_sampling import TokenSampler
from minillama.device import select_device
from minillama.modeling import TextGenerationModel, TiedHead
from minillama.objective import Objective

FORWARD = TextGenerationModel.forward


def drop_input_tokens(self, ids, **kwargs):
    return FORWARD(self, ids * (torch.rand(ids.shape) < 0.5) if self.training else ids, **kwargs)


def drop_logits(self, *args, **kwargs):
    return F.dropout(FORWARD(self, *args, **kwargs), 0.1, self.training)


@pytest.mark.parametrize(
    ("module", "forward", "is_chunked"),
    [
        (TextGenerationModel, FORWARD, True),
        (TextGenerationModel, drop_input_tokens, True),
        (TextGenerationModel, drop_logits, False),
        (TiedHead, lambda self, x: F.linear(x, self.weight.detach()), False),
    ],
)
def test_loss_and_gradients_match_edited_forward(monkeypatch, module, forward, is_chunked):
    monkeypatch.setattr(module, "forward", forward)
    model, ids = build_tiny_model().train(), np.random.default_rng(0).integers(50, size=(2, 3, 20))
    objective = Objective(model, select_device("cpu", "fp32"))
    assert objective.use_chunked_loss == is_chunked
    inputs, targets, *rest = objective.upload_batch(Batch(*ids))
    torch.manual_seed(0)
    loss = objective.compute_loss(inputs, targets, *rest)
    torch.manual_seed(0)
    expected = F.cross_entropy(model(inputs).mT, targets, reduction="sum")
    assert_close(loss, expected)
    gradients = [torch.autograd.grad(x, list(model.parameters())) for x in (loss, expected)]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("skip_prompts", [False, True])
def test_sampled_softmax_over_whole_vocabulary_matches_full_softmax(skip_prompts):
    model, ids = build_tiny_model().train(), np.random.default_rng(0).integers(50, size=(2, 3, 20))
    ids[1, 0, 12:] = ids[1, 1:, 2:9] = IGNORE_INDEX
    batch, objective = Batch(*ids), Objective(model, select_device("cpu", "fp32"))
    sampler = TokenSampler([ids[0, 0]], None, 50, 0)
    candidates = sampler.draw_candidates(batch, 50, 0, slice(0, 3), skip_prompts)
    assert candidates.ids.shape[1] == 50 + (14 if skip_prompts else 20)
    actual = objective.compute_loss(*objective.upload_batch(batch, candidates), is_exact=False)
    inputs, targets = torch.from_numpy(ids)
    expected = F.cross_entropy(model(inputs).mT, targets, reduction="sum")
    assert_close(actual, expected)
    grads = [torch.autograd.grad(loss, list(model.parameters())) for loss in (actual, expected)]
    assert_close([grad.to_dense() for grad in grads[0]], list(grads[1]), rtol=1e-3, atol=1e-4)
