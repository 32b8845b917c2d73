"""From a batch to its next-token cross-entropy, for both training and evaluation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minillama.data.batching import IGNORE_INDEX, Batch
from minillama.data.token_sampling import Candidates
from minillama.device import Device
from minillama.kernels.chunked_loss import (
    ChunkedCrossEntropy,
    forward_without_head,
    supports_chunked_loss,
)
from minillama.modeling import TextGenerationModel


class Objective:
    """With teachers, the gradient is that of the KL divergence from their mean distribution, times
    `teacher_weight`, plus the rest of the cross-entropy's. The value is always the cross-entropy.
    """

    def __init__(
        self,
        model: TextGenerationModel,
        device: Device,
        teachers: Sequence[TextGenerationModel] = (),  # frozen, and in eval mode
        teacher_weight: float = 1.0,
    ) -> None:
        self.model, self.device, self.teachers = model, device, teachers
        self.teacher_weight = teacher_weight
        self.use_chunked_loss = all(
            supports_chunked_loss(other)
            and other.config["vocab_size"] == model.config["vocab_size"]
            for other in (model, *teachers)
        )
        self.cross_entropy = ChunkedCrossEntropy(device.loss_chunk_size, device.dtype, IGNORE_INDEX)

    def upload_batch(self, batch: Batch, candidates: Candidates | None = None) -> list[Any]:
        """Return the arguments of `compute_loss`, on the device."""
        device = self.device
        if remainder := len(batch.inputs) % device.chip_count:
            batch = batch.pad_to_size(len(batch.inputs) + device.chip_count - remainder)
        if candidates:
            padding = (0, len(batch.inputs) - len(candidates.ids)), (0, 0)
            ids, log_weights, positions = candidates
            if positions is not None:
                positions = (
                    positions + batch.inputs.shape[1] * np.arange(len(ids))[:, None]
                ).ravel()
            arrays = [positions, np.pad(ids, padding), np.pad(log_weights, padding)]
        else:  # prompts and padding have no loss, so the LM head can skip most of their positions
            multiple = -(-device.loss_chunk_size // 4)  # each size of chunk is compiled once
            arrays = [None if device.fixed_shapes else batch.find_loss_positions(multiple)]
        return [None if array is None else device.upload(array) for array in (*batch, *arrays)]

    def compute_loss(
        self,
        inputs: Tensor,  # (batch, seq_len)
        targets: Tensor,  # (batch, seq_len): the next token, or IGNORE_INDEX
        segments: Tensor | None,  # (batch, seq_len): the example that each token belongs to
        loss_indices: Tensor | None,  # into batch * seq_len, including every target
        *candidates: Tensor,  # the ids and log weights of a sampled softmax
        is_exact: bool = True,  # False: its estimate of the loss is returned
    ) -> Tensor:
        """Return the loss summed over the targets, in nats."""
        model, targets = self.model, targets.flatten()
        with self.device.autocast():
            if not self.use_chunked_loss:  # the definition, for an edited head or a logit cap
                logits = model(inputs, segments=segments).flatten(0, 1).float()
                loss = F.cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction="sum")
                teacher_logits = [t(inputs, segments=segments).flatten(0, 1) for t in self.teachers]
                return self._add_distillation(loss, logits, teacher_logits, targets)
            # Otherwise the same loss, without holding the logits of all tokens at once.
            hidden, *teacher_states = (
                forward_without_head(other, inputs, segments).flatten(0, 1)
                for other in (model, *self.teachers)
            )
        if loss_indices is not None:
            hidden, *teacher_states = (
                x.index_select(0, loss_indices) for x in (hidden, *teacher_states)
            )
            targets = targets[loss_indices]
        if candidates:
            loss = self._estimate_loss([hidden, *teacher_states], targets, *candidates)
            with torch.no_grad():
                value = self.cross_entropy(hidden, model.lm_head, targets) if is_exact else loss
            return _replace_gradient(value, loss)

        def compute_soft_targets(chunk: slice) -> Tensor:
            pairs = zip(self.teachers, teacher_states, strict=True)
            with self.device.autocast():
                return self._mix_teachers([teacher.lm_head(x[chunk]) for teacher, x in pairs])

        soft_targets = compute_soft_targets if self.teachers else None
        return self.cross_entropy(hidden, model.lm_head, targets, soft_targets)

    def _estimate_loss(
        self, states: list[Tensor], targets: Tensor, ids: Tensor, log_weights: Tensor
    ) -> Tensor:
        """A softmax over each sequence's candidates, of which the i-th is its i-th target."""

        def compute_logits(model: TextGenerationModel, hidden: Tensor) -> Tensor:
            hidden = hidden.unflatten(0, (len(ids), -1))  # (batch, seq_len, hidden_dim)
            rows = F.embedding(ids, model.lm_head.weight, sparse=self.device.sparse_gradients)
            with self.device.autocast():
                return torch.baddbmm(log_weights[:, None], hidden, rows.mT)

        logits, *teacher_logits = map(compute_logits, (self.model, *self.teachers), states)
        log_probs = logits.float().log_softmax(-1).diagonal(dim1=1, dim2=2)  # (batch, seq_len)
        losses = log_weights[:, : log_probs.size(1)] - log_probs
        loss = losses.flatten().where(targets != IGNORE_INDEX, 0).sum()
        return self._add_distillation(loss, logits, teacher_logits, targets)

    def _add_distillation(
        self, loss: Tensor, logits: Tensor, teacher_logits: list[Tensor], targets: Tensor
    ) -> Tensor:
        if not teacher_logits:
            return loss
        # Either model may have padded rows, which are no tokens.
        soft_targets = self._mix_teachers(
            [F.pad(x, (0, logits.size(-1) - x.size(-1)), value=-math.inf) for x in teacher_logits]
        )
        losses = -(soft_targets * logits.float().log_softmax(-1)).sum(-1).flatten()
        distillation_loss = losses.where(targets != IGNORE_INDEX, 0).sum()
        return _replace_gradient(loss, distillation_loss + (1 - self.teacher_weight) * loss)

    def _mix_teachers(self, teacher_logits: list[Tensor]) -> Tensor:
        """Return their mean distribution, times `teacher_weight`."""
        first, *others = (logits.float().softmax(-1) for logits in teacher_logits)
        return sum(others, first).mul_(self.teacher_weight / len(teacher_logits))


def _replace_gradient(value: Tensor, source: Tensor) -> Tensor:
    return value.detach() + (source - source.detach())
