"""Unpack a GGUF file as a model directory, so that every command can run the exported weights."""

import atexit
import json
import shutil
from functools import cache
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch

from minillama.errors import UserError, import_extra
from minillama.formats.gguf_file import METADATA_KEY
from minillama.formats.gguf_vocabulary import restore_tokenizer
from minillama.formats.model_directory import save_model
from minillama.formats.quantization import resize_weight
from minillama.modeling import TextGenerationModel


def unpack_gguf(path: Path) -> Path:
    """Return a directory that has the weights in fp32, and lasts as long as the process."""
    status = path.stat()
    return _unpack_file(path.resolve(), status.st_mtime_ns, status.st_size)


@cache
def _unpack_file(path: Path, *version: int) -> Path:
    gguf = import_extra("gguf", "gguf")
    try:
        reader = gguf.GGUFReader(path)
        fields = {name: field.contents() for name, field in reader.fields.items()}
    except Exception as error:  # a truncated file fails in any way
        raise UserError(f"cannot read {path} as a GGUF file: {error!s:.200}") from None
    if METADATA_KEY not in fields:
        raise UserError(
            f"{path} was not exported by minillama 0.7.0 or later, so its tokenizer is not known "
            "exactly. Export its model again. llama-quantize's output of such a file is read too."
        )
    try:
        metadata = json.loads(fields[METADATA_KEY])
        tokenizer = restore_tokenizer(metadata["tokenizer"], fields)
        model = _build_model(gguf, reader, fields, metadata["model_config"])
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{path} is damaged: {error!r:.200}") from None
    directory = Path(mkdtemp(prefix="minillama-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    saved = {"prompt_template": metadata["prompt_template"]}
    save_model(directory, model, tokenizer, {}, saved)
    return directory


def _build_model(
    gguf: Any, reader: Any, fields: dict[str, Any], config: dict[str, Any]
) -> TextGenerationModel:
    stored = {
        "hidden_dim": fields["llama.embedding_length"],
        "ffn_dim": fields["llama.feed_forward_length"],
    }
    tensors, head_dim = (
        {t.name: t for t in reader.tensors},
        config["hidden_dim"] // config["num_heads"],
    )
    with torch.random.fork_rng(devices=[]):
        model = TextGenerationModel(**config)
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_layers"])
    for name, target in model.state_dict().items():
        tensor = tensors[name_map.get_name(name, try_suffixes=[".weight"])]
        weight = torch.tensor(gguf.quants.dequantize(tensor.data, tensor.tensor_type))
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # from llama.cpp's RoPE pairs to ours
            weight = weight.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        target.copy_(resize_weight(name, weight, stored, config))
    return model
