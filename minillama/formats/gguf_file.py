"""Export of a model as a single GGUF file, for llama.cpp."""

import io
import json
import os
import re
from pathlib import Path
from typing import IO, Any

import torch

from minillama.console import log_message
from minillama.errors import UserError, import_extra
from minillama.formats.gguf_vocabulary import GgufVocabulary
from minillama.formats.locate import CHECKPOINT_FILES, find_model, list_source_files
from minillama.formats.model_config import read_json_object, read_template
from minillama.formats.model_directory import load_model
from minillama.formats.quantization import BLOCK_SIZE, quantize_q4_0, resize_weight, round_up_widths
from minillama.formats.weight_headers import EMBEDDING, HEAD, list_weight_files
from minillama.output_files import check_output, open_output

FILE_TYPES = {"f32": "ALL_F32", "f16": "MOSTLY_F16", "q8_0": "MOSTLY_Q8_0", "q4_0": "MOSTLY_Q4_0"}
METADATA_KEY = "minillama.metadata"  # what the standard keys lack, for reading the file back


def export_gguf(
    model_name: str | os.PathLike[str] | None,
    path: str | os.PathLike[str],
    dtype: str = "f16",
    overwrite: bool = False,
) -> Path:
    """Write `model_name` to `path` atomically, and return the expanded path."""
    gguf = import_extra("gguf", "gguf")
    if dtype not in FILE_TYPES:
        raise UserError(f"unknown dtype {dtype!r}: choose {', '.join(FILE_TYPES)}")
    target = check_output(path, overwrite)
    model_directory = find_model(model_name)
    if _is_model_file(target, model_directory):
        raise UserError(f"{target} is a file of the model being exported. Name another file.")
    if read_json_object(model_directory / "config.json").get("model_type") == "minillama":
        raise UserError(
            f"{model_directory} has an edited architecture, which is not a Llama, so llama.cpp "
            "would compute other logits from its weights."
        )
    model, tokenizer = load_model(model_directory)
    # Unpadded, an odd hidden_dim would leave nearly every matrix in f16.
    is_padded = dtype == "q4_0" or (dtype == "q8_0" and model.config["hidden_dim"] % BLOCK_SIZE)
    config = round_up_widths(model.config) if is_padded else model.config
    head_dim = model.config["hidden_dim"] // model.config["num_heads"]
    vocabulary = GgufVocabulary(tokenizer, config["vocab_size"])
    template = read_template(model_directory)

    writer = gguf.GGUFWriter(None, "llama")
    writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[dtype]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_seq_len"])
    writer.add_block_count(config["num_layers"])
    writer.add_embedding_length(config["hidden_dim"])
    writer.add_feed_forward_length(config["ffn_dim"])
    writer.add_head_count(config["num_heads"])
    writer.add_head_count_kv(config["num_kv_heads"])
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(float(config["rope_theta"]))
    writer.add_layer_norm_rms_eps(config["norm_eps"])
    vocabulary.write(writer)
    metadata = {
        "model_config": model.config,
        "tokenizer": vocabulary.describe_tokenizer(),
        "prompt_template": template and template.model_dump(),
    }
    writer.add_string(METADATA_KEY, json.dumps(metadata))

    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_layers"])
    for name, weight in model.state_dict().items():
        if re.search(r"[qk]_proj", name):
            weight = _interleave_rope_pairs(weight, head_dim)
        weight = resize_weight(name, weight, model.config, config)
        is_head = name == (EMBEDDING if config["tie_embeddings"] else HEAD)
        tensor_dtype = _select_tensor_dtype(name, weight, dtype, is_head)
        ggml_type = gguf.GGMLQuantizationType[tensor_dtype.upper()]
        if tensor_dtype == "q4_0":
            data = quantize_q4_0(weight)
        else:
            data = gguf.quants.quantize(weight.numpy(), ggml_type)
        gguf_name = name_map.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(gguf_name, data, raw_dtype=ggml_type)

    try:
        with open_output(target, overwrite) as stream:
            _write_to_stream(writer, stream)
    except OSError as error:
        if error.errno is None or error.filename:
            raise
        raise OSError(error.errno, error.strerror, str(target)) from None  # write() names no path
    if vocabulary.normalisation_steps:
        log_message(
            "note: llama.cpp has no normaliser, so its token ids match this model's only on "
            f"normalised text: {'; '.join(vocabulary.normalisation_steps)}."
        )
    if template and template.text:
        log_message(f"note: this model expects the prompt template {template.text!r:.1000}")
    return target


def _write_to_stream(writer: Any, stream: IO[bytes]) -> None:
    """GGUFWriter writes tensors with ndarray.tofile, which seeks and drops the errno."""
    header = io.BytesIO()
    writer.fout, writer.state = [header], type(writer.state).EMPTY
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    stream.write(header.getvalue())
    writer.write_padding(stream, header.tell())
    for info in writer.tensors[0].values():
        stream.write(info.tensor.tobytes())
        writer.write_padding(stream, info.nbytes)


def _interleave_rope_pairs(weight: torch.Tensor, head_dim: int) -> torch.Tensor:
    """Permute `weight` from RoPE pairs (i, i + head_dim / 2) to llama.cpp's (2i, 2i + 1)."""
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


def _select_tensor_dtype(name: str, weight: torch.Tensor, dtype: str, is_head: bool) -> str:
    if weight.ndim == 1 or weight.abs().max() > torch.finfo(torch.float16).max:
        return "f32"
    if dtype.startswith("q") and weight.size(1) % BLOCK_SIZE:
        return "f16"
    # The logits are the most sensitive to rounding. Keys and values are too, and are small.
    return "q8_0" if dtype == "q4_0" and (is_head or re.search("[kv]_proj", name)) else dtype


def _is_model_file(path: Path, directory: Path) -> bool:
    """Whether `path` is one of the model's files, by any link, or would be read as one."""
    patterns = [*CHECKPOINT_FILES, "README.md", "modeling.py"]
    if path.parent.resolve() == directory.resolve() and any(map(path.match, patterns)):
        return True
    files = [file for pattern in patterns for file in directory.glob(pattern) if file.exists()]
    files += list_source_files(directory)
    return path.exists() and any(map(path.samefile, [*files, *list_weight_files(directory)]))
