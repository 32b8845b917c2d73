"""Read a model directory's config and tokenizer, from minillama or transformers, without torch."""

__lazy_modules__ = ["minillama.config"]  # building its schema would delay `generate`

import json
from pathlib import Path
from typing import Annotated, Any

import tokenizers
from pydantic import BaseModel, BeforeValidator, Field

from minillama import sentencepiece_model
from minillama.config import get_added_arguments
from minillama.errors import UserError
from minillama.formats.json_files import parse_json_object, validate_fields
from minillama.formats.migrations import FORMAT_VERSION, IncompatibleRecordError, upgrade_record
from minillama.formats.weight_headers import check_weight_headers
from minillama.template import Template
from minillama.tokenizer import Tokenizer, extend_vocabulary

MODEL_FORMAT_VERSION = 1
MAX_LAYERS, MAX_SEQ_LEN = 2**12, 2**20

TRANSFORMERS_NAMES = {
    "vocab_size": "vocab_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "hidden_dim": "hidden_size",
    "ffn_dim": "intermediate_size",
    "max_seq_len": "max_position_embeddings",
    "tie_embeddings": "tie_word_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
}
_TRANSFORMERS_DEFAULTS = {
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "rope_theta": 10_000.0,
    "rms_norm_eps": 1e-6,
}
# With any of these keys, transformers runs other code, reads other files or computes other logits.
_UNSUPPORTED_KEYS = (
    *("auto_map", "attribute_map", "quantization_config"),
    *("configuration_files", "transformers_weights"),
    *("per_layer_config", "kv_sharing_modes", "text_config", "decoder", "generator"),
)

_Size = Annotated[int, Field(gt=0, lt=2**31)]
_Float32 = Annotated[float, Field(gt=0, lt=1e38)]


class _Schema(BaseModel, strict=True, defer_build=True):
    """The keys that minillama reads from a file. Others are ignored."""


class _Shape(_Schema):
    vocab_size: _Size
    num_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    num_heads: _Size
    num_kv_heads: _Size
    hidden_dim: _Size
    ffn_dim: _Size
    max_seq_len: Annotated[int, Field(gt=0, le=MAX_SEQ_LEN)]
    tie_embeddings: bool
    rope_theta: _Float32
    norm_eps: _Float32


class _LlamaShape(_Shape, alias_generator=TRANSFORMERS_NAMES.__getitem__):
    """The same fields, read by their names in transformers."""


class _AttentionSettings(_Schema):
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}
    layer_types: list[str] = []
    sliding_window: int = MAX_SEQ_LEN
    attention_chunk_size: int = MAX_SEQ_LEN


class _Splitting(_Schema):
    validation: float
    test: float
    pivot: str | None = None
    character_map: dict[str, str] = {}


class _TrainingData(_Schema):
    splitting: _Splitting = Field(default_factory=lambda: _Splitting(validation=0, test=0))


class _TrainingState(_Schema):
    step: int | None = None


class _TrainingMetadata(_Schema):
    """What minillama adds to config.json."""

    format_version: int = MODEL_FORMAT_VERSION
    model_arguments: dict[str, Any] = Field({}, alias="model_config")
    training_state: _TrainingState = Field(default_factory=_TrainingState)
    training_data: _TrainingData = Field(default_factory=_TrainingData)
    architecture_fingerprint: dict[str, list[float]] = {}


class _AddedToken(_Schema):
    """The arguments of `tokenizers.AddedToken`."""

    content: str
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


_Token = Annotated[
    str, BeforeValidator(lambda v: v.get("content", v) if isinstance(v, dict) else v)
]


def _select_default_template(value: Any) -> Any:
    """A model may have a list of named chat templates."""
    for entry in value if isinstance(value, list) else ():
        if isinstance(entry, dict) and entry.get("name") == "default":
            return entry.get("template")
    return "" if isinstance(value, list) else value


class _SpecialTokens(_Schema):
    chat_template: Annotated[str, BeforeValidator(_select_default_template)] = ""
    eos_token: _Token = ""
    bos_token: _Token = ""
    pad_token: _Token = ""
    additional_special_tokens: list[_Token] = []
    added_tokens_decoder: dict[str, _AddedToken] = {}
    eos_token_id: Annotated[list[int], BeforeValidator(lambda v: [v] if type(v) is int else v)] = []
    add_bos_token: bool = True


def read_json_object(path: Path) -> dict[str, Any]:
    """Raise OSError if `path` cannot be read, and UserError if it is invalid or too new."""
    record = parse_json_object(path)
    if isinstance(version := record.get("format_version"), int) and version > FORMAT_VERSION:
        raise IncompatibleRecordError(
            f"{path} has format version {version!s:.20}, and this minillama reads "
            f"up to {FORMAT_VERSION}. Upgrade minillama."
        )
    return record


def read_record(path: Path) -> dict[str, Any]:
    """Read a run.json, upgraded to the current format."""
    return upgrade_record(read_json_object(path), path)


def read_model_config(directory: Path) -> dict[str, Any]:
    """Return TextGenerationModel's arguments, checked against the headers of the weights.

    They exclude dropout, and any argument that it does not accept.
    """
    arguments, is_llama = parse_model_config(directory / "config.json")
    check_weight_headers(directory, arguments, is_llama)
    return arguments


def parse_model_config(path: Path) -> tuple[dict[str, Any], bool]:
    """Return the arguments in a config.json, and whether it describes a Llama."""
    config = read_json_object(path)
    saved = validate_fields(_TrainingMetadata, config, path).model_arguments
    if is_llama := config.get("model_type") != "minillama":
        shape = _read_llama_shape(path, config)
    elif saved:  # an edited architecture
        shape = validate_fields(_Shape, saved, path, "model_config")
    else:
        raise UserError(f"{path} does not specify the model's shape: it has no model_config")
    added_keys = [key for key in saved if key not in (*TRANSFORMERS_NAMES, "dropout")]
    accepted = get_added_arguments() if added_keys else {}
    return shape.model_dump() | {key: saved[key] for key in added_keys if key in accepted}, is_llama


def _read_llama_shape(path: Path, config: dict[str, Any]) -> _Shape:
    _require_values(path, config, is_causal=True)  # transformers reads null as false
    config = _TRANSFORMERS_DEFAULTS | _drop_nulls(config)
    _require_values(path, config, model_type="llama", architectures=["LlamaForCausalLM"])
    non_empty = {key: value for key, value in config.items() if value not in ({}, [])}
    _require_values(path, non_empty, **dict.fromkeys(_UNSUPPORTED_KEYS))

    attention = validate_fields(_AttentionSettings, config, path)
    rope = _drop_nulls(attention.rope_scaling or attention.rope_parameters)
    config |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    config["RoPE scaling"] = rope.get("rope_type", rope.get("type", "default"))
    config["rope_parameters.full_attention"] = rope.get("full_attention")
    config["layer_types"] = min(set(attention.layer_types) - {"full_attention"}, default=None)
    config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
    if config.get("hidden_act") == "swish":
        config["hidden_act"] = "silu"
    shape = validate_fields(_LlamaShape, config, path)
    _require_values(
        path,
        config,
        hidden_act="silu",
        attention_bias=False,
        mlp_bias=False,
        is_encoder_decoder=False,
        layer_types=None,
        head_dim=shape.hidden_dim // shape.num_heads,
        partial_rotary_factor=1,
        **{"RoPE scaling": "default", "rope_parameters.full_attention": None},
    )
    # transformers' KV cache applies a window that layer_types does not override.
    for key in ("sliding_window", "attention_chunk_size"):
        if getattr(attention, key) < shape.max_seq_len and not attention.layer_types:
            _require_values(path, config, **{key: None})
    return shape


def _require_values(path: Path, config: dict[str, Any], **expected: Any) -> None:
    for key, value in expected.items():
        if config.get(key, value) != value:
            raise UserError(
                f"{path} has {key} = {config[key]!r:.80}, which minillama does not support. "
                f"It runs plain Llama models, which have {'none' if value is None else value}."
            )


def _drop_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def read_template(directory: Path) -> Template | None:
    path = directory / "config.json"
    saved = read_json_object(path).get("prompt_template")
    return None if saved is None else validate_fields(Template, saved, path, "prompt_template")


def load_tokenizer(directory: Path) -> Tokenizer:
    """Return the directory's tokenizer, with its own BOS and EOS conventions."""
    settings: dict[str, Any] = {}
    for name in ("config", "generation_config", "special_tokens_map", "tokenizer_config"):
        if (path := directory / f"{name}.json").exists():
            fields = validate_fields(_SpecialTokens, _drop_nulls(read_json_object(path)), path)
            settings |= fields.model_dump(exclude_unset=True)
    stop_ids = [token_id for token_id in settings.get("eos_token_id", []) if 0 <= token_id < 2**31]
    try:
        definition = _read_tokenizer_definition(directory, settings)
        eos_token = settings.get("eos_token")
        if not eos_token and stop_ids:
            eos_token = tokenizers.Tokenizer.from_str(definition).id_to_token(stop_ids[0])
        if not eos_token:
            raise UserError(f"{directory} has no eos_token, and no eos_token_id in its vocabulary")
        tokenizer = Tokenizer(definition, eos_token, stop_ids)
        tokenizer.chat_template = _read_chat_template(directory, settings, tokenizer)
        return tokenizer
    except (UserError, OSError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # tokenizers raises a plain Exception, or a PanicException
        raise UserError(f"cannot load the tokenizer in {directory}: {error!r:.200}") from None


def _read_chat_template(
    directory: Path, settings: dict[str, Any], tokenizer: Tokenizer
) -> str | None:
    path = directory / "chat_template.jinja"
    source = path.read_text("utf-8-sig") if path.exists() else settings.get("chat_template", "")
    bos_token = settings.get("bos_token", "")
    if "bos_token" in source and bos_token != (tokenizer.bos_token or tokenizer.eos_token):
        # We declare only a BOS that the tokenizer prepends, and the template must keep its own.
        source = f"{{% set bos_token = {json.dumps(bos_token)} %}}{{{{ '' }}}}{source}"
    return source or None


def _remove_appended_tokens(definition: str) -> str:
    """Remove the post-processor's trailing EOS, which would also be appended to prompts."""

    def trim_template(node: dict[str, Any]) -> dict[str, Any]:
        if node.get("type") == "TemplateProcessing":
            while "SpecialToken" in node["single"][-1]:
                removed.append(node["single"].pop())
        return node

    removed: list[Any] = []
    parsed = json.loads(definition, object_hook=trim_template)
    return json.dumps(parsed, ensure_ascii=False) if removed else definition


def _read_added_tokens(directory: Path, settings: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """Return, by id, the arguments of `tokenizers.AddedToken` for the declared added tokens."""
    path = directory / "added_tokens.json"
    ids = parse_json_object(path) if path.exists() else {}
    tokens: dict[int, Any] = {
        int(token_id): {"content": content} for content, token_id in ids.items()
    }
    tokens |= {int(key): token for key, token in settings.get("added_tokens_decoder", {}).items()}
    special_tokens = [settings.get(f"{role}_token") for role in ("eos", "bos", "pad")]
    special_tokens += settings.get("additional_special_tokens", [])
    for token_id, token in tokens.items():
        token.setdefault("normalized", False)
        if token["content"] in special_tokens or token_id in settings.get("eos_token_id", []):
            token["special"] = True
    # Some models declare a padding token for which they have no embedding.
    config = parse_json_object(directory / "config.json") if tokens else {}
    return {i: token for i, token in tokens.items() if i < config.get("vocab_size", i + 1)}


def _read_tokenizer_definition(directory: Path, settings: dict[str, Any]) -> str:
    sentencepiece_path = directory / "tokenizer.model"
    declared = _read_added_tokens(directory, settings)
    if (directory / "tokenizer.json").exists() or not sentencepiece_path.exists():
        definition = (directory / "tokenizer.json").read_bytes().decode("utf-8-sig")
        present = json.loads(definition).get("added_tokens", []) if declared else []
        if declared.keys() - {token["id"] for token in present}:
            backend = tokenizers.Tokenizer.from_str(definition)
            extend_vocabulary(backend, {i: tokenizers.AddedToken(**t) for i, t in declared.items()})
            definition = backend.to_str()
        return _remove_appended_tokens(definition)
    # A normalised token would get the prefix space, and so match only after a space.
    for token in declared.values():
        token["normalized"] = False
    added_tokens = {i: tokenizers.AddedToken(**token) for i, token in declared.items()}
    is_added = any(token.content == settings.get("eos_token") for token in added_tokens.values())
    converted = sentencepiece_model.convert(
        sentencepiece_path.read_bytes(),
        {},
        settings["eos_token"] if is_added else None,
        str(sentencepiece_path),
        added_tokens,
    )
    backend = tokenizers.Tokenizer.from_str(converted.definition)
    if (bos := converted.bos_token) and settings.get("add_bos_token", True):
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            [bos, "$A"], special_tokens=[(bos, converted.vocab[bos])]
        )
    return backend.to_str()
