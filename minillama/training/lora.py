"""LoRA: the blocks' matrices are frozen, and a low-rank term is trained beside each."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minillama.formats.locate import ADAPTERS_FILE, FROZEN_FILE
from minillama.formats.tensors import load_tensors, save_tensors
from minillama.modeling import TextGenerationModel

_ALPHA = 32  # with the scale alpha / rank, the best learning rate hardly depends on the rank


class LoraLinear(nn.Module):
    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base, self.scale = base, _ALPHA / rank
        bound = base.in_features**-0.5
        self.lora_a = nn.Parameter(torch.empty(rank, base.in_features).uniform_(-bound, bound))
        self.lora_b = nn.Parameter(torch.zeros(base.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        output = self.base(x)  # (..., out_features)
        low_rank = F.linear(x, self.lora_a).flatten(0, -2)
        update = torch.addmm(output.flatten(0, -2), low_rank, self.lora_b.T, alpha=self.scale)
        return update.view(output.shape)

    @torch.no_grad()
    def build_merged_linear(self) -> nn.Linear:
        base = self.base
        merged = nn.Linear(base.in_features, base.out_features, bias=False, device="meta")
        factors = base.weight.cpu(), self.lora_b.cpu(), self.lora_a.cpu()
        merged.weight, merged.bias = (
            nn.Parameter(torch.addmm(*factors, alpha=self.scale)),
            base.bias,
        )
        return merged


def add_adapters(model: TextGenerationModel, rank: int, trains_embeddings: bool) -> None:
    """New tokens have embeddings to learn, in the LM head too."""
    model.requires_grad_(trains_embeddings)
    for module in (model.model.layers, model.model.norm):
        module.requires_grad_(False)
    for name, module in list(model.model.layers.named_modules()):
        if type(module) is nn.Linear:
            model.model.layers.set_submodule(name, LoraLinear(module, rank))


def _find_adapters(model: nn.Module) -> dict[str, LoraLinear]:
    return {name: m for name, m in model.named_modules() if isinstance(m, LoraLinear)}


@contextmanager
def merge_adapters(model: TextGenerationModel) -> Iterator[None]:
    """Make `model` a plain one, for saving. Its own weights are not changed."""
    adapters = _find_adapters(model)
    try:
        for name, adapter in adapters.items():
            model.set_submodule(name, adapter.build_merged_linear())
        yield
    finally:
        for name, adapter in adapters.items():
            model.set_submodule(name, adapter)


def save_adapters(directory: Path, model: TextGenerationModel) -> None:
    """Resuming needs the frozen matrices too, as subtracting the adapters would round them."""
    adapters, frozen = dict[str, Tensor](), dict[str, Tensor]()
    for name, module in _find_adapters(model).items():
        adapters |= {f"{name}.lora_a": module.lora_a, f"{name}.lora_b": module.lora_b}
        weight = module.base.weight.cpu()  # a published one is usually exact in bf16
        frozen[f"{name}.base.weight"] = (
            half if (half := weight.bfloat16()).eq(weight).all() else weight
        )
    if adapters:
        save_tensors(directory / ADAPTERS_FILE, adapters)
        save_tensors(directory / FROZEN_FILE, frozen)


def restore_adapters(directory: Path, model: TextGenerationModel) -> None:
    """Replace the merged matrices of a checkpoint by their frozen parts and their adapters."""
    for name in (ADAPTERS_FILE, FROZEN_FILE):
        model.load_state_dict(load_tensors(directory / name, memory_mapped=True)[0], strict=False)
