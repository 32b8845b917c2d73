"""The benchmarked model shapes. The weights are random, which does not affect speed."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from minillama.formats.model_directory import save_model
from minillama.modeling import TextGenerationModel
from minillama.tokenizer import Tokenizer
from minillama.training.preparation import prepare_run

SOURCES = {"python": {"files": "{stdlib}/[a-d]*.py"}}


class Shape(NamedTuple):
    vocab_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    hidden_dim: int
    ffn_dim: int
    max_seq_len: int
    tie_embeddings: bool

    @property
    def head_parameter_count(self) -> int:
        return self.vocab_size * self.hidden_dim

    @property
    def block_parameter_count(self) -> int:
        attention = 2 * self.hidden_dim * (1 + self.num_kv_heads / self.num_heads)
        return int(self.num_layers * self.hidden_dim * (attention + 3 * self.ffn_dim))

    @property
    def training_flops_per_token(self) -> int:
        """A token attends to half of the context on average."""
        attention = self.num_layers * self.hidden_dim * self.max_seq_len
        return 6 * (self.block_parameter_count + self.head_parameter_count + attention)


SHAPES = {  # name: (shape, training batch size)
    "tiny": (Shape(4096, 4, 4, 2, 192, 512, 256, True), 16),
    "gutenberg": (Shape(10_000, 8, 8, 4, 768, 3072, 512, False), 8),
    "dmtllm": (Shape(48_000, 8, 8, 4, 512, 1376, 1024, True), 8),
    "tf3": (Shape(16_000, 12, 8, 8, 512, 2048, 2048, True), 2),
    "odd": (Shape(7001, 5, 6, 3, 384, 1120, 700, False), 5),  # not used for tuning
}


def save_random_model(name: str, temp_directory: Path) -> Path:
    """Save a model of shape `SHAPES[name]` unless it exists, and return its directory."""
    model_directory = temp_directory / name
    if not model_directory.exists():
        config: dict[str, Any] = {"run": {"dir": temp_directory / "tokenizer"}, "sources": SOURCES}
        config["tokenizer"] = {"vocab_size": min(shape.vocab_size for shape, _ in SHAPES.values())}
        save_shape(name, model_directory, prepare_run(config).corpus.tokenizer)
    return model_directory


def save_shape(
    name: str, directory: Path, tokenizer: Tokenizer, metadata: Mapping[str, Any] = {}
) -> None:
    model = TextGenerationModel(**SHAPES[name][0]._asdict())
    model.lm_head.weight.detach()[tokenizer.eos_id] = 0  # never among the top logits
    directory.mkdir()
    # Add placeholder tokens up to vocab_size, so that minillama samples from all logits.
    definition = json.loads(tokenizer.definition)
    vocab = definition["model"]["vocab"]
    vocab |= {f"word{n}": n for n in range(len(vocab), SHAPES[name][0].vocab_size)}
    save_model(directory, model, Tokenizer(json.dumps(definition)), {}, metadata)
