"""`minillama.load`: from a model's name to a LanguageModel on a device, ready to generate."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from minillama.chat_template import enable_chat
from minillama.console import log_message
from minillama.device import DTYPES, Device, select_device
from minillama.errors import UserError, format_compile_error, is_out_of_memory
from minillama.formats.locate import find_model
from minillama.formats.model_config import read_json_object, read_template
from minillama.formats.model_directory import load_model
from minillama.inference.language_model import LanguageModel
from minillama.kernels.compilation import CompiledDecodeStep
from minillama.kernels.replacement import optimize_for_inference
from minillama.modeling import TextGenerationModel
from minillama.tokenizer import Tokenizer


def load(
    model: str | os.PathLike[str] | None = None,
    *,
    device: str = "auto",
    dtype: str = "fp32",
    compile: bool | Literal["cached"] = False,
) -> LanguageModel:
    """Load a run, a checkpoint, a model directory or a Hugging Face name; by default, the last run.

    dtype: fp32, bf16, fp16, or int8 for the linear layers' weights.
    compile: generate one sequence faster, after compiling once for each shape and dtype.
        "cached" uses only a step that is already compiled, and only in fp32, where it is exact.
    """
    if dtype not in (*DTYPES, "int8"):
        raise UserError(f"unknown dtype {dtype!r}: choose {', '.join(DTYPES)}, int8")
    if compile == "cached" and dtype != "fp32":
        compile = False
    backend = select_device(device, "fp32" if dtype == "int8" else dtype)
    if dequantize := dtype == "int8" and not (compile or backend.eager_int8):
        backend = select_device(device)
    directory = find_model(model)
    network, tokenizer = load_model(directory, memory_mapped=True)  # each weight is copied below
    optimize_for_inference(network, backend.torch, backend.dtype, dtype == "int8", dequantize)
    if compile == "cached":
        step_type, target = backend.compiled_decode_step, backend.describe_compile_target
        compile = step_type is not None and step_type.is_cached(network, target())
    step = _compile_decode_step(network, backend) if compile else None
    with suppress(UserError):  # an invalid chat template does not prevent other uses
        tokenizer = enable_chat(tokenizer) if tokenizer.chat_template else tokenizer
    template, start_ids = read_template(directory), _read_start_ids(directory, tokenizer)
    return LanguageModel(network, tokenizer, backend, template, step, start_ids, directory)


def _read_start_ids(directory: Path, tokenizer: Tokenizer) -> list[int]:
    """A foreign model may declare a BOS that its tokenizer does not prepend."""
    config = read_json_object(directory / "config.json")
    bos_id = config.get("bos_token_id")
    is_declared = isinstance(bos_id, int) and 0 <= bos_id < tokenizer.vocab_size
    if is_declared and not tokenizer.prefix and "model_config" not in config:
        return [config["bos_token_id"]]
    return tokenizer.empty_prompt


def _compile_decode_step(model: TextGenerationModel, device: Device) -> CompiledDecodeStep | None:
    if device.compiled_decode_step is None:
        log_message(f"note: compiling has no effect on generation on {device.kind}")
        return None
    try:
        return device.compiled_decode_step(model, device.describe_compile_target())
    except OSError as error:
        reason = f"the compiled step cannot be cached: {error}"
    except Exception as error:  # tracing an edited model can raise any type
        if is_out_of_memory(error):
            raise
        reason = format_compile_error(error)
    log_message(f"note: generation runs in eager mode, which is slower, because {reason}")
    return None
