"""The training and decoding steps can be captured. This needs no GPU.

`ReplayedFunction` stands in for a CUDA graph: it records the operations of one call, and repeats
them on the same tensors. So any Python value that should vary is frozen, and changes the result.
"""

import random
from collections import defaultdict

import numpy as np
import pytest
import torch
from support import build_tiny_model
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from minillama.config import TrainConfig
from minillama.data.batching import Batch
from minillama.device import Cpu
from minillama.inference.generation import generate_ids
from minillama.inference.sampling import Sampler, SamplingOptions
from minillama.training.device_check import verify_device
from minillama.training.trainer import StepInput, Trainer


class ReplayedFunction(TorchDispatchMode):
    def __init__(self, function):
        super().__init__()
        self.function, self.call_count, self.operations = function, 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert "local_scalar" not in str(func), "a graph cannot read a tensor's value"
        result = func(*args, **kwargs or {})
        self.operations.append((func, args, kwargs or {}, result))
        return result

    def __call__(self, *args):
        self.call_count += 1
        inputs = [None if arg is None else torch.as_tensor(arg).clone() for arg in args]
        if self.call_count == 1:
            return self.function(*inputs)
        if self.call_count == 2:
            with self:
                self.inputs, self.output = inputs, self.function(*inputs)
        else:
            self.copy_tensors(self.inputs, inputs)
            with torch.no_grad():
                for func, args, kwargs, result in self.operations:
                    if not func.is_view:
                        self.copy_tensors(result, func(*args, **kwargs))
        return None if self.output is None else self.output.clone()

    @staticmethod
    def copy_tensors(destinations, sources):
        for destination, source in zip(*map(tree_leaves, (destinations, sources)), strict=True):
            if torch.is_tensor(destination) and destination is not source:
                destination.detach().copy_(source)


class ReplayingCpu(Cpu):
    captures_graphs = True

    def set_precision(self, precision):
        super().set_precision(precision)
        self.eager_attention = None  # as on CUDA: the CPU's kernel reads the mask's values

    def capture(self, function):
        if not self.captures_graphs:
            return function
        graphs = defaultdict(lambda: ReplayedFunction(function))
        return lambda *args: graphs[tuple(arg is None for arg in args)](*args)

    def no_grad(self):
        return torch.no_grad()


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_replayed_training_matches_eager(optimizer):
    ids = np.random.default_rng(0).integers(50, size=(6, 4, 17))
    batches = [Batch(step[:, :-1].copy(), step[:, 1:].copy(), step[:, 1:] // 25) for step in ids]
    steps = [StepInput(batch, 1e-3 * (i + 1), seed=i) for i, batch in enumerate(batches)]
    settings = TrainConfig(batch_size=2, optimizer=optimizer, clip=0.5)
    trainers = [
        Trainer(build_tiny_model(dropout=0.2), settings, device("fp32"))
        for device in (ReplayingCpu, Cpu)
    ]
    replayed, eager = ([result.loss for result in t.train(steps)] for t in trainers)
    assert replayed == pytest.approx(eager, rel=1e-5)
    assert_close(*(trainer.model.state_dict() for trainer in trainers), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.5}]
)
def test_replayed_decoding_matches_eager(options):
    model, outputs = build_tiny_model(max_seq_len=40), []
    for device in (ReplayingCpu, Cpu):
        sampler = Sampler(SamplingOptions(**options), random.Random(0), [3], [4, 5, 6])
        outputs.append(list(generate_ids(model, device("fp32"), 45, [1, 2, 3], sampler, 70)))
    assert len(outputs[0]) == 70
    assert outputs[0] == outputs[1]


@pytest.mark.usefixtures("empty_user_cache")
@pytest.mark.parametrize("fault", [None, "stale inputs", "exception"])
def test_device_check_disables_faulty_capture(fault, monkeypatch, capsys):
    if fault:
        replacement = {"stale inputs": lambda *_: None, "exception": None}[fault]
        monkeypatch.setattr(ReplayedFunction, "copy_tensors", staticmethod(replacement))
    device = verify_device(ReplayingCpu("fp32"), TrainConfig(), {})
    assert (device.captures_graphs, device.fused_adamw) == (fault is None, True)
    assert ("not using cpu in fp32 with CUDA graphs" in capsys.readouterr().err) == bool(fault)
