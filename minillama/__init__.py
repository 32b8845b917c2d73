"""Train a small Llama-style model from your own text, and generate from it."""

import time
from importlib import import_module
from typing import TYPE_CHECKING, Any

from minillama.errors import Interrupted, UserError

if TYPE_CHECKING:
    from minillama.evaluation.evaluate import evaluate
    from minillama.inference.loading import load
    from minillama.training.session import train

__version__ = "0.10.0"
__all__ = ["Interrupted", "UserError", "evaluate", "load", "train"]

IMPORT_TIME = time.time()  # a source file modified after it may differ from the code that runs

# Imported on first use, so that `--help` does not import torch.
_LAZY_ATTRIBUTES = {
    "evaluate": "minillama.evaluation.evaluate",
    "load": "minillama.inference.loading",
    "train": "minillama.training.session",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_ATTRIBUTES:
        raise AttributeError(f"module 'minillama' has no attribute {name!r}")
    return getattr(import_module(_LAZY_ATTRIBUTES[name]), name)
