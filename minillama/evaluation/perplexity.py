"""Loss, perplexity and bits per byte, with each token scored once."""

import math
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from minillama.console import create_progress_bar
from minillama.data.datasets import EvalSplit, build_eval_sequences
from minillama.data.tokenization import encode_document
from minillama.device import Device
from minillama.distributed import SINGLE_PROCESS, ProcessGroup
from minillama.kernels.linear import use_packed_weights
from minillama.modeling import TextGenerationModel
from minillama.objective import Objective
from minillama.tokenizer import Tokenizer


class Score(NamedTuple):
    nats: float
    tokens: int
    bytes: float
    unknown_nats: float = 0  # for the bytes that no token represents: see unknown_text.py

    @property
    def loss(self) -> float:
        return self.nats / max(1, self.tokens)

    def get_metrics(self) -> dict[str, float]:
        return {
            "loss": self.loss,
            "perplexity": math.exp(self.loss) if self.loss < 700 else math.inf,
            "bits_per_byte": (self.nats + self.unknown_nats) / math.log(2) / self.bytes,
        }


def sum_scores(scores: Iterable[Score]) -> Score:
    return Score(*map(sum, zip(*scores, strict=True)))


@torch.no_grad()
def score_model(
    model: TextGenerationModel,
    split: EvalSplit,
    device: Device,
    batch_size: int,
    group: ProcessGroup = SINGLE_PROCESS,
) -> Score:
    """Score the targets of `split` with a model in eval mode. Each rank takes some batches."""
    objective, nats = Objective(model, device), 0.0
    batch_size = min(batch_size * device.chip_count, len(split.sequences.inputs))
    batches = list(split.sequences.split(batch_size))[group.rank :: group.size]
    bar = create_progress_bar("scoring", iterable=batches, unit="batch", leave=False, delay=2)
    with bar, use_packed_weights():
        for batch in bar:
            batch = batch.pad_to_size(batch_size) if device.fixed_shapes else batch
            loss = objective.compute_loss(*objective.upload_batch(batch))
            device.mark_step()
            nats += loss.item()
    nats = group.sum([nats])[0]
    return Score(nats, split.sequences.num_targets, split.num_bytes, split.unknown_nats)


def build_text_split(text: str, tokenizer: Tokenizer, max_seq_len: int) -> EvalSplit:
    """Cut a text into non-overlapping windows, the first of which begins a document."""
    text = unicodedata.normalize("NFC", text)
    ids = np.concatenate([tokenizer.empty_prompt, encode_document(text, tokenizer)[0]])
    sequences = build_eval_sequences(ids, min(max_seq_len, len(ids)), tokenizer)
    return EvalSplit(sequences, len(text.encode()))
