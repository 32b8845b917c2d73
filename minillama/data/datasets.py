"""Build a corpus's training mixture and evaluation sequences, as the config specifies."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minillama.cache import ensure_cached
from minillama.config import Config
from minillama.data.batching import (
    IGNORE_INDEX,
    Batch,
    FractionalMixture,
    Mixture,
    PackedSequences,
    SequenceSource,
    SlidingWindows,
    stack_sequences,
)
from minillama.data.corpus import Corpus, Part
from minillama.data.packing import Packing, pack_documents, pack_examples
from minillama.errors import UserError
from minillama.tokenizer import Tokenizer


class EvalSplit(NamedTuple):
    sequences: Batch
    num_bytes: int  # of the text that the targets decode to
    unknown_nats: float = 0  # see Score


def build_training_mixture(corpus: Corpus, config: Config) -> Mixture:
    seq_len, tokenizer, parts = config.model.max_seq_len, corpus.tokenizer, corpus.parts["train"]
    sources: list[SequenceSource]
    if config.template or config.data.packing == "documents":
        sources = [_pack_part(part, tokenizer, config) for part in parts]
    elif corpus.count_tokens("train") <= seq_len:
        raise UserError(
            f"the training split has {corpus.count_tokens('train'):,} tokens, and one window needs "
            f"{seq_len + 1:,}. Add text, or decrease model.max_seq_len."
        )
    else:
        stride = config.data.stride or seq_len
        sources = [SlidingWindows(part.ids, seq_len, stride, tokenizer.eos_id) for part in parts]
    weights = [config.sources[part.source].weight for part in parts]
    with_segments = bool(config.template) or not config.data.cross_document_attention
    if not (shares := compute_target_shares(corpus, config)):
        return Mixture(sources, weights, with_segments, config.run.seed)
    # Shares change which targets an epoch has, and not how many.
    target_counts = list(map(count_pass_targets, parts, sources))
    epoch_target_count = math.sumprod(target_counts, weights)
    weights = [
        shares[part.name] * epoch_target_count / target_count
        for part, target_count in zip(parts, target_counts, strict=True)
    ]
    return FractionalMixture(sources, weights, with_segments, config.run.seed)


def compute_target_shares(corpus: Corpus, config: Config) -> dict[str, float]:
    """Return each training part's share of the targets, or nothing if no source has a `share`."""
    # The sources without a share form one group, None, which gets the remainder.
    shares: dict[str | None, float] = {n: s.share for n, s in config.sources.items() if s.share}
    if not shares:
        return {}
    if others := [n for n, s in config.sources.items() if s.has_training_text and not s.share]:
        shares[None] = 1 - sum(shares.values())
    sizes: dict[str | None, dict[str, float]] = {group: {} for group in shares}
    for part in corpus.parts["train"]:
        size = _count_targets(part) * config.sources[part.source].weight
        sizes[part.source if part.source in shares else None][part.name] = size
    for group, share in shares.items():
        if not sizes[group]:
            raise UserError(
                f"sources.{group or others[0]} has no training text left for a share of {share:g}. "
                "Remove the source, or check its filters and train.directions."
            )
    return {
        name: share / sum(shares.values()) * size / sum(sizes[group].values())
        for group, share in shares.items()
        for name, size in sizes[group].items()
    }


def _count_targets(part: Part) -> int:
    if not part.examples:
        return len(part.ids)
    return part.stats["tokens"] + part.stats["examples"] + part.stats.get("later_turns", 0)


def count_pass_targets(part: Part, source: SequenceSource) -> int:
    """Return the number of targets in one pass over `source`, whose windows may overlap."""
    if isinstance(source, SlidingWindows):
        return source.num_sequences * source.seq_len
    return _count_targets(part)


def _pack_part(part: Part, tokenizer: Tokenizer, config: Config) -> PackedSequences:
    seq_len = config.model.max_seq_len

    def write_packing(directory: Path) -> None:
        if part.examples:
            pack_examples(part.examples.sizes[:, 0], seq_len).save(directory)
        else:
            pack_documents(part.ids, seq_len, tokenizer).save(directory)

    key = [part.stats["digest"], tokenizer.fingerprint, seq_len]
    packing = Packing.load(ensure_cached(config.cache_dir / "packings", key, write_packing))
    loss_mask = part.examples.loss_mask if part.examples else None
    return PackedSequences(part.ids, seq_len, packing, tokenizer.pad_id, loss_mask)


def build_eval_splits(
    parts: Sequence[Part], tokenizer: Tokenizer, config: Config, max_tokens: float = math.inf
) -> dict[str, EvalSplit]:
    """Pack each part as in training, sampling documents evenly above `max_tokens`."""
    stride = max(1, math.ceil(sum(len(part.ids) for part in parts) / max_tokens))
    seq_len, eval_splits = config.model.max_seq_len, {}
    for part in parts:
        if part.examples:
            _, loss_mask, sizes = part.examples
            packing = pack_examples(sizes[:, 0], seq_len, stride)
            source = PackedSequences(part.ids, seq_len, packing, tokenizer.pad_id, loss_mask)
            sequences, byte_counts = _stack_all(source, with_segments=True), sizes[:, 1]
        else:
            # Each document begins with an EOS id in `ids`, and with a zero byte in `text`.
            ids, text = np.asarray(part.ids), np.fromfile(part.text, np.uint8)
            document_indices = (ids == tokenizer.eos_id).cumsum(dtype=np.int32) - 1
            byte_counts = np.diff(np.flatnonzero(text == 0), append=len(text)) - 1
            sequences = build_eval_sequences(
                ids[document_indices % stride == 0],
                seq_len,
                tokenizer,
                whole_documents=config.data.packing == "documents",
                with_segments=not config.data.cross_document_attention,
            )
        num_bytes = int(byte_counts[::stride].sum())
        eval_splits[part.name] = EvalSplit(
            sequences, num_bytes, part.compute_unknown_nats(num_bytes)
        )
    return eval_splits


def build_eval_sequences(
    ids: np.ndarray,
    seq_len: int,
    tokenizer: Tokenizer,
    whole_documents: bool = False,
    with_segments: bool = False,
) -> Batch:
    """Return sequences in which each id is a target once, except for EOS and BOS ids."""
    source: SequenceSource
    if whole_documents:
        packing = pack_documents(ids, seq_len, tokenizer)
        source = PackedSequences(ids, seq_len, packing, tokenizer.pad_id)
    else:
        padded_ids = np.pad(ids, (0, -len(ids) % seq_len), constant_values=tokenizer.eos_id)
        source = SlidingWindows(padded_ids, seq_len, seq_len, tokenizer.eos_id)
    sequences = _stack_all(source, with_segments)
    sequences.targets[np.isin(sequences.targets, tokenizer.document_start)] = IGNORE_INDEX
    return sequences


def _stack_all(source: SequenceSource, with_segments: bool) -> Batch:
    indices = range(source.num_sequences)
    return stack_sequences([source.get_sequence(index, 0, with_segments) for index in indices])
