"""The training loop: forward, backward, gradient clipping and the optimizer step."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from minillama.config import TrainConfig
from minillama.data.batching import Batch, derive_seed
from minillama.data.token_sampling import Candidates
from minillama.device import Device
from minillama.distributed import SINGLE_PROCESS, ProcessGroup
from minillama.kernels.attention import replace_attention
from minillama.kernels.chunked_loss import backpropagate_chunk
from minillama.kernels.compilation import Wrapper, compile_static, wrap_training_forward
from minillama.kernels.private_ops import apply_foreach
from minillama.kernels.replacement import replace_leaves
from minillama.modeling import TextGenerationModel
from minillama.objective import Objective
from minillama.training.optimizers import LossScaler, build_optimizers


class StepInput(NamedTuple):
    batch: Batch  # this rank's sequences of the global batch
    learning_rate: float
    seed: int  # determines dropout, so that no random state needs saving
    first_sequence: int = 0  # the index of `batch` in the global batch
    candidates: Candidates | None = None  # for a sampled softmax, which only estimates the loss
    is_logged: bool = False  # its loss must be exact


class StepResult(NamedTuple):
    loss: float
    grad_norm: float  # before clipping
    is_applied: bool  # False if either was not finite
    target_count: int  # of all ranks
    learning_rate: float


class Trainer:
    """A model with fp32 weights on its device, and its optimizers."""

    def __init__(
        self,
        model: TextGenerationModel,
        settings: TrainConfig,
        device: Device,
        group: ProcessGroup = SINGLE_PROCESS,
        teachers: Sequence[TextGenerationModel] = (),
    ) -> None:
        self.settings, self.device, self.group = settings, device, group
        for tensor in (t for m in (model, *teachers) for t in m.state_dict().values()):
            group.broadcast(tensor)
        teachers = [teacher.to(device.torch).eval().requires_grad_(False) for teacher in teachers]
        self.model = model.to(device.torch).train()
        self.objective = Objective(self.model, device, teachers, settings.teacher_weight)
        self.weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self.optimizers = build_optimizers(self.weights, settings, device)
        self.loss_scaler = LossScaler(enabled=device.precision == "fp16")
        self.micro_batch_size = _choose_micro_batch_size(model, settings.batch_size, device)
        if settings.softmax_samples and device.sparse_gradients and self.objective.use_chunked_loss:
            model.model.embed_tokens.sparse = True  # a step reads few rows of a large vocabulary
        if device.dropout:
            replace_leaves(model, device.dropout)
        self.wrap_blocks(use_compile=False)

    def train(self, steps: Iterable[StepInput]) -> Iterator[StepResult]:
        """Take one optimizer step for each of `steps`, and yield its result."""
        device, scaler, max_norm = self.device, self.loss_scaler, self.settings.clip
        grads = [torch.zeros_like(weight) for weight in self.weights.values()]
        for weight, grad in zip(self.weights.values(), grads, strict=True):
            weight.grad = grad  # zeroed in place from now on: a CUDA graph holds these addresses

        def backpropagate(is_exact: bool, loss_weight: float, *micro_batch: Tensor) -> Tensor:
            loss = self.objective.compute_loss(*micro_batch, is_exact=is_exact)  # forward
            (loss * loss_weight).backward()
            return loss.detach()

        accumulate_gradients = cache(lambda exact: device.capture(partial(backpropagate, exact)))

        @device.capture
        def update_weights(grad_factor: float, learning_rate: float) -> None:
            apply_foreach("mul_", grads, grad_factor)
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate * group["lr_factor"]
                optimizer.step()
            apply_foreach("zero_", grads)

        uploaded_steps = map(self._upload_step, steps)
        next_step = next(uploaded_steps, None)
        while next_step is not None:
            micro_batches, target_count, learning_rate, is_exact = next_step
            # Every target has the same weight, however it falls into ranks and micro-batches.
            loss_weight = scaler.scale / max(1, target_count)
            losses = []
            for seed, micro_batch in micro_batches:  # gradient accumulation
                device.set_seed(seed)
                losses.append(accumulate_gradients(is_exact)(loss_weight, *micro_batch))
                device.mark_step()
            loss_sum = torch.stack(losses).sum()
            self.group.all_reduce([*grads, loss_sum])
            statistics = torch.stack([loss_sum, torch.nn.utils.get_total_norm(grads)])
            device.mark_step()

            next_step = next(uploaded_steps, None)  # built while an accelerator is still busy
            loss, grad_norm = statistics.tolist()  # the step's only wait for the device
            loss, grad_norm = loss / max(1, target_count), grad_norm / scaler.scale
            if is_finite := math.isfinite(loss + grad_norm):
                clip_factor = max_norm / grad_norm if 0 < max_norm < grad_norm else 1.0
                update_weights(clip_factor / scaler.scale, learning_rate)
            else:
                apply_foreach("zero_", grads)
            device.mark_step()
            scaler.update(is_finite)
            yield StepResult(loss, grad_norm, is_finite, target_count, learning_rate)

    def _upload_step(self, step: StepInput) -> tuple[list[tuple[int, list]], int, float, bool]:
        """Return each micro-batch's seed and tensors, and the other values that a step uses."""
        size = self.micro_batch_size * self.device.chip_count
        micro_batches = [
            (derive_seed(step.seed, step.first_sequence + index * size), micro_batch)
            for index, micro_batch in enumerate(
                self.upload_micro_batches(step.batch, step.candidates, size)
            )
        ]
        target_count = int(self.group.sum([step.batch.num_targets])[0])
        # Capturable AdamW, on XLA, divides by the learning rate.
        learning_rate = step.learning_rate or 1e-30
        return micro_batches, target_count, learning_rate, step.is_logged or not step.candidates

    def upload_micro_batches(
        self, batch: Batch, candidates: Candidates | None, size: int
    ) -> Iterator[list]:
        for index, micro_batch in enumerate(batch.split(size)):
            rows = slice(index * size, (index + 1) * size)
            yield self.objective.upload_batch(
                micro_batch, candidates and candidates.select_rows(rows)
            )

    def wrap_blocks(self, use_compile: bool) -> None:
        """All blocks share one compilation, so the compile time does not grow with depth."""
        model, device = self.model, self.device
        if attention := device.compiled_attention if use_compile else device.eager_attention:
            replace_attention(model, attention, model.max_seq_len)
        compile_function = partial(compile_static, options=device.compile_options)
        compilers: list[Wrapper] = [compile_function] if use_compile else []
        checkpointers: list[Wrapper] = [lambda forward: partial(device.checkpoint, forward)]
        for block in model.model.layers:
            use_checkpointing = self.settings.activation_checkpointing
            wrap_training_forward(block, compilers + checkpointers * use_checkpointing)
        self.objective.cross_entropy.backpropagate = (
            compile_function(backpropagate_chunk) if use_compile else backpropagate_chunk
        )

    def get_optimizer_state(self) -> dict[str, Tensor]:
        """Return the optimizers' tensors, with keys such as "model.norm.weight/exp_avg"."""
        return {
            f"{name}/{kind}": tensor
            for name, weight in self.weights.items()
            for optimizer in self.optimizers
            for kind, tensor in optimizer.state.get(weight, {}).items()
        }

    def load_optimizer_state(self, state: Mapping[str, Tensor]) -> None:
        """Give every rank the main rank's `state`, which is on the CPU."""
        states_by_weight = {
            weight: optimizer.state[weight]
            for optimizer in self.optimizers
            for group in optimizer.param_groups
            for weight in group["params"]
        }
        is_step_on_host = not self.device.get_adamw_options()  # unless fused or capturable
        shapes = self.group.run_on_main(lambda: {key: t.shape for key, t in state.items()})
        for key, shape in shapes.items():
            tensor = state[key] if self.group.is_main else torch.empty(shape)
            self.group.broadcast(tensor)
            name, kind = key.split("/")
            device = "cpu" if kind == "step" and is_step_on_host else self.device.torch
            states_by_weight[self.weights[name]][kind] = tensor.to(device)


def _choose_micro_batch_size(model: TextGenerationModel, batch_size: int, device: Device) -> int:
    """Return the largest divisor of `batch_size` whose activations fit the device's limit."""
    if device.max_activation_bytes is None:
        return batch_size
    config, seq_len = model.config, model.max_seq_len
    per_token = (
        10 * config["hidden_dim"] + 3 * config["ffn_dim"] + config["num_heads"] * seq_len / 2
    )
    sequence_bytes = seq_len * config["num_layers"] * per_token * device.dtype.itemsize
    limit = max(1, min(batch_size, int(device.max_activation_bytes / sequence_bytes)))
    return next(size for size in range(limit, 0, -1) if batch_size % size == 0)
