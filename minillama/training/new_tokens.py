"""Give embeddings to the tokens that a run adds to its base model's vocabulary."""

import torch
import torch.nn.functional as F
from torch import nn

from minillama.chat_template import TURN_END, TURN_START
from minillama.data.vocabulary_extension import list_token_parts
from minillama.modeling import TextGenerationModel
from minillama.tokenizer import Tokenizer


@torch.no_grad()
def initialize_new_tokens(model: TextGenerationModel, base: Tokenizer, extended: Tokenizer) -> None:
    """A new token starts as the mean of its parts, and a turn's marker as the end of a document."""
    parts = list_token_parts(base, extended) if extended.vocab_size > base.vocab_size else {}
    if extended.chat_template and not base.chat_template:
        # A base may have the end marker, though it has never been a target.
        markers = [TURN_END] + [TURN_START] * (TURN_START not in base.vocab)
        parts |= {extended.vocab[marker]: [base.eos_id] for marker in markers}
    if not parts:
        return
    vocab_size = model.config["vocab_size"] = max(model.config["vocab_size"], extended.vocab_size)
    ids = torch.tensor([part for token_parts in parts.values() for part in token_parts])
    offsets = torch.tensor([0, *map(len, parts.values())]).cumsum(0)[:-1]
    for module in (model.model.embed_tokens, model.lm_head):
        if isinstance(module, nn.Embedding | nn.Linear):  # a tied head reads the embedding
            weight = F.pad(module.weight, (0, 0, 0, vocab_size - len(module.weight)))
            weight[list(parts)] = F.embedding_bag(ids, module.weight, offsets, mode="mean")
            module.weight = nn.Parameter(weight)
