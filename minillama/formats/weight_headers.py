"""Check a model's shape against its safetensors headers, before any tensor is allocated."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open

from minillama.errors import UserError
from minillama.formats.json_files import parse_json_object, validate_fields

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")
# The RoPE tables are not among the weights. This size is a context of 131,072 at head_dim 128.
_ALLOWED_ROPE_TABLE_SIZE = 2**24
# An edit can drop or factorise any tensor, so its shape bounds the weights only loosely.
_ALLOWED_EDITED_PARAMETERS, _MAX_EDITED_RATIO = 2**26, 16

type Shape = tuple[int, ...]


class _TensorHeader(NamedTuple):
    shape: Shape
    dtype: str


class _ShardIndex(BaseModel, strict=True, defer_build=True):
    weight_map: dict[str, Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=200)]]


def list_weight_files(directory: Path) -> list[Path]:
    file, index = directory / "model.safetensors", directory / "model.safetensors.index.json"
    if file.exists():
        return [file]
    if not index.exists():
        raise UserError(
            f"{directory} has no model.safetensors. Pickled weights, such as pytorch_model.bin, "
            "can hold code and are never read: load and save the model once with transformers."
        )
    names = validate_fields(_ShardIndex, parse_json_object(index), index).weight_map.values()
    shards = sorted({directory / Path(name).name for name in set(names)})
    if missing := next((shard for shard in shards if not shard.is_file()), None):
        raise UserError(f"{index} lists {missing}, which is not a file")
    return shards


@contextmanager
def open_safetensors(path: Path, framework: str) -> Iterator[Any]:
    """Raise OSError if `path` cannot be read, and UserError if its content is invalid."""
    try:
        path.open("rb").close()  # safetensors reports any failure to open as a missing file
        with safe_open(path, framework) as file:
            yield file
    except SafetensorError as error:
        raise UserError(f"cannot read {path}: {error!s:.200}") from None


def check_weight_headers(directory: Path, config: Mapping[str, Any], is_llama: bool) -> None:
    """Refuse a `config` that the weights contradict, or that needs far more memory than they do."""
    headers = {}
    for path in list_weight_files(directory):
        with open_safetensors(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118
                view = file.get_slice(name)
                headers[name] = _TensorHeader(tuple(view.get_shape()), view.get_dtype())
    stored_count = sum(math.prod(header.shape) for header in headers.values())
    find_mismatch = _find_llama_mismatch if is_llama else _find_edited_mismatch
    if mismatch := find_mismatch(config, headers):
        raise UserError(f"the weights in {directory} do not match its config.json: {mismatch}")
    head_dim = config["hidden_dim"] // config["num_heads"]
    max_context = max(_ALLOWED_ROPE_TABLE_SIZE, stored_count) // max(head_dim, 1)
    if config["max_seq_len"] > max_context:
        key = "max_position_embeddings" if is_llama else "model_config.max_seq_len"
        raise UserError(
            f"{directory / 'config.json'} has {key} = {config['max_seq_len']:,}, whose RoPE tables "
            f"would be larger than the weights. Set it to at most {max_context:,}."
        )


def _find_llama_mismatch(
    config: Mapping[str, Any], headers: dict[str, _TensorHeader]
) -> str | None:
    layers = {match[1] for name in headers if (match := re.match(r"model\.layers\.(\d+)\.", name))}
    if len(layers) != config["num_layers"]:
        return (
            f"num_hidden_layers is {config['num_layers']:,}, but they have {len(layers):,} layers"
        )
    if config["tie_embeddings"] and HEAD in headers:  # some hold both tensors, or only the head
        headers = {EMBEDDING: headers[HEAD]} | headers
    for name, (shape, keys) in _list_llama_tensors(config).items():
        if name not in headers:
            if name != HEAD or not config["tie_embeddings"]:
                return f"they have no {name}"
        elif headers[name].shape != shape:
            return f"{name} has shape {headers[name].shape!s:.80}, not {shape}, from {keys}"
        elif headers[name].dtype not in _FLOAT_DTYPES:
            return f"{name} has dtype {headers[name].dtype}; quantised weights are not supported"
    return None


def _find_edited_mismatch(
    config: Mapping[str, Any], headers: dict[str, _TensorHeader]
) -> str | None:
    stored_count = sum(math.prod(header.shape) for header in headers.values())
    count = sum(math.prod(shape) for shape, _ in _list_llama_tensors(config).values())
    if count > max(_ALLOWED_EDITED_PARAMETERS, _MAX_EDITED_RATIO * stored_count):
        return f"model_config gives about {count:,} parameters, but they have {stored_count:,}"
    return None


def _list_llama_tensors(config: Mapping[str, Any]) -> dict[str, tuple[Shape, str]]:
    """Return the shape of each tensor of LlamaForCausalLM, and the keys that determine it."""
    hidden_dim, ffn_dim = config["hidden_dim"], config["ffn_dim"]
    kv_dim = hidden_dim // config["num_heads"] * config["num_kv_heads"]
    embedding = (config["vocab_size"], hidden_dim), "vocab_size and hidden_size"
    norm = (hidden_dim,), "hidden_size"
    square = (hidden_dim, hidden_dim), "hidden_size"
    key_value = (kv_dim, hidden_dim), "num_key_value_heads and num_attention_heads"
    ffn_keys = "intermediate_size and hidden_size"
    layer = {
        "self_attn.q_proj": square,
        "self_attn.k_proj": key_value,
        "self_attn.v_proj": key_value,
        "self_attn.o_proj": square,
        "mlp.gate_proj": ((ffn_dim, hidden_dim), ffn_keys),
        "mlp.up_proj": ((ffn_dim, hidden_dim), ffn_keys),
        "mlp.down_proj": ((hidden_dim, ffn_dim), ffn_keys),
        "input_layernorm": norm,
        "post_attention_layernorm": norm,
    }
    return {EMBEDDING: embedding, HEAD: embedding, "model.norm.weight": norm} | {
        f"model.layers.{index}.{name}.weight": tensor
        for index in range(config["num_layers"])
        for name, tensor in layer.items()
    }
