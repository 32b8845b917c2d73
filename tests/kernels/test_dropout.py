import pytest
import torch
from torch.testing import assert_close

from minillama.kernels.dropout import MaskDropout


@pytest.mark.parametrize("use_compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_mask_dropout_is_independent_and_unbiased(use_compile):
    torch.manual_seed(0)
    dropout = torch.compile(MaskDropout(0.25)) if use_compile else MaskDropout(0.25)
    x = torch.ones(8, 500, 100, requires_grad=True)
    output = dropout(x)
    assert output.unique().tolist() == pytest.approx([0, 4 / 3])
    assert_close(torch.autograd.grad(output.sum(), x)[0], output)
    is_dropped = (output == 0).flatten(0, 1).float()
    assert (is_dropped.mean(0) - 0.25).abs().max() < 0.03
    assert is_dropped.mean(1).std() == pytest.approx((0.25 * 0.75 / 100) ** 0.5, rel=0.15)
    assert is_dropped.T.corrcoef().triu(1).abs().max() < 0.1
    assert not dropout(x).equal(output)
    assert dropout.eval()(x).equal(x)
