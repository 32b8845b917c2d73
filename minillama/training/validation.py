"""The validation sequences of a run, and the one score that selects its best weights."""

import hashlib
from collections.abc import Mapping

from minillama.atomic import compute_digest
from minillama.config import Config
from minillama.data.corpus import Corpus
from minillama.data.datasets import build_eval_splits, compute_target_shares
from minillama.device import Device
from minillama.distributed import SINGLE_PROCESS, ProcessGroup
from minillama.evaluation.perplexity import Score, score_model
from minillama.modeling import TextGenerationModel


class Validation:
    """A part counts in proportion to its training tokens, so one with none is only logged."""

    def __init__(self, config: Config, corpus: Corpus) -> None:
        self.config, self._parts = config, corpus.parts["validation"]
        self.splits = build_eval_splits(
            self._parts, corpus.tokenizer, config, config.train.eval_tokens
        )
        sizes = compute_target_shares(corpus, config) or {
            part.name: part.stats["tokens"] * config.sources[part.source].weight
            for part in corpus.parts["train"]
        }
        sizes = {name: size for name, size in sizes.items() if name in self.splits}
        self.shares = {name: size / sum(sizes.values()) for name, size in sizes.items()}

    def score_parts(
        self, model: TextGenerationModel, device: Device, group: ProcessGroup = SINGLE_PROCESS
    ) -> dict[str, Score]:
        batch_size = self.config.train.batch_size
        return {
            name: score_model(model, split, device, batch_size, group)
            for name, split in self.splits.items()
        }

    def combine_losses(self, losses: Mapping[str, float]) -> float:
        return sum(share * losses[name] for name, share in self.shares.items())

    def compute_metrics(self, scores: Mapping[str, Score]) -> dict[str, float]:
        if not self.shares:
            return {}
        loss = self.combine_losses({name: score.loss for name, score in scores.items()})
        bytes_per_token = sum(
            share * scores[name].bytes / max(1, scores[name].tokens)
            for name, share in self.shares.items()
        )
        unknown_nats = self.combine_losses(
            {name: score.unknown_nats / max(1, score.tokens) for name, score in scores.items()}
        )
        metrics = Score(loss, 1, bytes_per_token, unknown_nats).get_metrics()
        return {f"val_{name}": value for name, value in metrics.items()}

    def compute_text_digest(self) -> str | None:
        """Identify the scored text and its weighting, whatever the tokenizer and source names."""
        entries = []
        for part in [part for part in self._parts if part.name in self.shares]:
            with part.text.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            source = self.config.sources[part.source]
            weight = source.weight if len(self.shares) > 1 else 1
            entries.append([digest, self.splits[part.name].num_bytes, weight, bool(part.examples)])
            if source.share and len({other.source for other in self._parts}) > 1:
                entries[-1].append(source.share)
        return compute_digest(sorted(entries)) if entries else None
