"""The model directory: what minillama saves, and transformers loads as LlamaForCausalLM."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from minillama import modeling
from minillama.architecture import (
    LLAMA_FINGERPRINT,
    Architecture,
    Fingerprint,
    fingerprints_match,
    get_architecture,
    measure_architecture,
)
from minillama.atomic import write_json, write_text
from minillama.console import log_message
from minillama.errors import UserError, is_out_of_memory
from minillama.formats.card import write_model_card
from minillama.formats.model_config import (
    MODEL_FORMAT_VERSION,
    TRANSFORMERS_NAMES,
    load_tokenizer,
    read_json_object,
    read_model_config,
)
from minillama.formats.tensors import load_tensors, save_tensors
from minillama.formats.weight_headers import EMBEDDING, HEAD, list_weight_files
from minillama.modeling import TextGenerationModel
from minillama.tokenizer import Tokenizer

_FINGERPRINT_KEY = "architecture_fingerprint"
# Read at import, since the file may be edited for the next experiment while this one trains.
_MODELING_SOURCE = inspect.getsource(modeling)


def save_model(
    directory: Path,
    model: TextGenerationModel,
    tokenizer: Tokenizer,
    training_state: Mapping[str, Any],  # the step, and any validation scores
    metadata: Mapping[str, Any] = {},  # prompt_template, training_data and base_model
    *,
    previous_card: Path | None = None,
    min_context: int = 0,  # that of a base model, which shorter training sequences do not lower
) -> None:
    """Write a new model directory. Its card keeps the edits in `previous_card`, if that exists."""
    arguments = model.config | {"max_seq_len": max(model.max_seq_len, min_context)}
    # EOS precedes each training document. Declaring it does not add it to a prompt.
    bos_token = tokenizer.bos_token or tokenizer.eos_token
    special_ids = {
        "bos_token_id": tokenizer.empty_prompt[0],
        "eos_token_id": tokenizer.stop_ids if tokenizer.stop_ids[1:] else tokenizer.eos_id,
        "pad_token_id": tokenizer.pad_id,
    }
    config = {
        **_describe_architecture(model, arguments),
        **special_ids,
        "bos_token_id": tokenizer.vocab[bos_token],
        "model_config": arguments,
        "format_version": MODEL_FORMAT_VERSION,
        "training_state": training_state,
        **metadata,
        _FINGERPRINT_KEY: get_architecture(model).fingerprint,
    }
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # the Llama class would override the file
        "bos_token": bos_token,
        "eos_token": tokenizer.eos_token,
        "pad_token": tokenizer.pad_token,
        "split_special_tokens": not tokenizer.chat_template,  # which needs its control tokens
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": arguments["max_seq_len"],
        "padding_side": "left",
    }
    if tokenizer.chat_template:
        tokenizer_config["chat_template"] = tokenizer.chat_template
    write_json(directory / "config.json", config)
    write_json(directory / "generation_config.json", special_ids)
    write_json(directory / "tokenizer_config.json", tokenizer_config)
    write_text(directory / "tokenizer.json", tokenizer.definition)
    write_text(directory / "modeling.py", _MODELING_SOURCE)
    weights = model.state_dict()
    save_tensors(directory / "model.safetensors", weights, tokenizer=tokenizer.fingerprint)
    # Last, so that an edit made while the weights are being written is included.
    card = directory / "README.md"
    write_model_card(card, model, training_state, metadata, previous_card, arguments)


def _describe_architecture(model: TextGenerationModel, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of config.json that tell other programs what the model is."""
    if not get_architecture(model).is_llama:
        return {
            "architectures": ["TextGenerationModel"],
            "model_type": "minillama",
            # LlamaForCausalLM.from_pretrained only warns about model_type, but fails on this.
            "hidden_act": "not a Llama: use the modeling.py in this directory",
        }
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **{theirs: arguments[ours] for ours, theirs in TRANSFORMERS_NAMES.items()},
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        # transformers 4 reads rope_theta and torch_dtype; 5 reads rope_parameters and dtype.
        "rope_parameters": {"rope_type": "default", "rope_theta": model.config["rope_theta"]},
        "torch_dtype": "float32",
        "dtype": "float32",
    }


def load_model(
    directory: Path, memory_mapped: bool = False, **changes: Any
) -> tuple[TextGenerationModel, Tokenizer]:
    """Return the model (on the CPU, in eval mode, its config updated) and its tokenizer."""
    config, weights, tokenizer = _read_directory(directory, memory_mapped)
    with _explain_weight_mismatch(directory):
        with _SkipInitialization():
            model = TextGenerationModel(**config | changes)
        _check_architecture(directory, get_architecture(model))
        _assign_weights(model, weights)
    return model.eval(), tokenizer


def load_initial_model(directory: Path, **changes: Any) -> TextGenerationModel:
    """Load `model.init`. Edited code may start from the weights of another architecture."""
    config, weights, _ = _read_directory(directory)
    with _explain_weight_mismatch(directory):
        model = TextGenerationModel(**config | changes)
        if _matches_saved(directory, get_architecture(model).fingerprint):
            _assign_weights(model, weights)
            return model
    if get_architecture(model).is_llama:  # unless it is `changes` that turned an edit off
        _check_architecture(directory, measure_architecture(model.config | config))
    shapes = {name: weight.shape for name, weight in model.state_dict().items()}
    shared = {name: weight for name, weight in weights.items() if shapes.get(name) == weight.shape}
    model.load_state_dict(shared, strict=False)
    log_message(
        f"note: modeling.py defines another architecture than that of {directory}. "
        f"{len(shared)} tensors are loaded from it, {len(weights) - len(shared)} are unused, "
        f"and {len(shapes) - len(shared)} are newly initialised."
    )
    return model


def _assign_weights(model: TextGenerationModel, weights: dict[str, torch.Tensor]) -> None:
    tensors = model.state_dict(keep_vars=True)
    if HEAD in tensors and tensors[HEAD] is tensors.get(EMBEDDING):
        weights = weights | {HEAD: weights[EMBEDDING]}
    # Assigning avoids a copy, but would untie any parameters that an edit shares.
    model.load_state_dict(weights, assign=len(set(map(id, tensors.values()))) == len(tensors))


def _matches_saved(directory: Path, fingerprint: Fingerprint) -> bool:
    config = read_json_object(directory / "config.json")
    default: Any = None if config.get("model_type") == "minillama" else LLAMA_FINGERPRINT
    try:
        return fingerprints_match(config.get(_FINGERPRINT_KEY, default), fingerprint)
    except (TypeError, AttributeError):
        raise UserError(f"{directory / 'config.json'} has no valid {_FINGERPRINT_KEY}") from None


def _check_architecture(directory: Path, architecture: Architecture) -> None:
    if _matches_saved(directory, architecture.fingerprint):
        return
    if _matches_saved(directory, LLAMA_FINGERPRINT):
        raise UserError(
            f"{directory} holds a plain Llama, but {modeling.__file__} has been edited to compute "
            "a different architecture. Undo the edit to run these weights, or train the edited "
            "architecture from them in a new run, with model.init."
        )
    current = "a plain Llama" if architecture.is_llama else "a different one"
    raise UserError(
        f"{directory} was trained with an edited architecture, but {modeling.__file__} computes "
        f"{current}: their fingerprints differ. The code that it was trained with is in "
        f"{directory / 'modeling.py'}. If you trust that file, copy it to {modeling.__file__}."
    )


@contextmanager
def _explain_weight_mismatch(directory: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        reason = " ".join(str(error).split())
        raise UserError(
            f"the weights in {directory} do not match its config.json: {reason:.300}"
        ) from None


def _read_directory(
    directory: Path, memory_mapped: bool = False
) -> tuple[dict[str, Any], dict[str, torch.Tensor], Tokenizer]:
    config = read_model_config(directory)
    weights, metadata = load_weights(directory, memory_mapped)
    tokenizer = load_tokenizer(directory)
    # A directory that transformers has saved again records no tokenizer.
    if metadata.get("tokenizer", tokenizer.fingerprint) != tokenizer.fingerprint:
        raise UserError(
            f"{directory / 'tokenizer.json'} is not the tokenizer that these weights were trained "
            "with. Put the original back: each of the run's checkpoints has a copy."
        )
    vocab_size = max([tokenizer.vocab_size, *(token_id + 1 for token_id in tokenizer.prefix)])
    if vocab_size > config["vocab_size"]:
        raise UserError(
            f"the tokenizer in {directory} has {vocab_size:,} tokens, "
            f"and the model only {config['vocab_size']:,}"
        )
    if config["tie_embeddings"] and HEAD in weights:  # some hold both tensors, or only the head
        embedding = weights.setdefault(EMBEDDING, weights[HEAD])
        config["tie_embeddings"] = embedding.equal(weights[HEAD])
        if config["tie_embeddings"]:
            del weights[HEAD]
    return config, weights, tokenizer


def load_weights(
    directory: Path, memory_mapped: bool = False
) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Return the weights of every shard in fp32, and their metadata."""
    weights: dict[str, torch.Tensor] = {}
    metadata: dict[str, str] = {}
    for file in list_weight_files(directory):
        tensors, metadata = load_tensors(file, memory_mapped)
        weights |= {name: t.float() if t.is_floating_point() else t for name, t in tensors.items()}
    if read_json_object(directory / "config.json").get("model_type") != "minillama":
        # Older Llamas hold the RoPE frequencies, which follow from the config.
        weights = {name: t for name, t in weights.items() if "rotary_emb" not in name}
    return weights, metadata


class _SkipInitialization(TorchFunctionMode):
    """Skips drawing random weights that loading would replace, which is most of its time."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.nn.init.normal_, torch.nn.init.kaiming_uniform_):
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(
                tensor, torch.nn.Parameter
            ):  # a buffer may not be among the saved tensors
                return tensor
        return func(*args, **kwargs)
