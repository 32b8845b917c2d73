"""Measure what the code in modeling.py computes, so that no command has to assume a Llama.

Small probe models are built from that code, with fixed weights, and run on a fixed input. Their
logits are the architecture's fingerprint: it does not depend on comments, on the structure of the
code or on any trained weights.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from minillama.console import log_message
from minillama.modeling import KVCache, TextGenerationModel

type Fingerprint = Mapping[str, Sequence[float]]  # by probe

# Saved models hold these probes' results, so a change to a probe needs a migration.
_SHAPE_KEYS = ("num_layers", "num_heads", "num_kv_heads", "hidden_dim", "tie_embeddings")
_PROBE_SHAPES = {
    "deep": (12, 4, 2, 16, True),  # for edits that depend on the layer or the head
    "wide": (1, 1, 1, 128, False),  # on the channel
    "long": (2, 1, 1, 16, False),  # on the position or the distance
    "large": (1, 2, 1, 16, True),  # on the size of an activation, such as a clamp
}
_DEFAULT_GAIN, _LARGE_GAIN = 1.5, 30.0
_PROBE_SETTINGS = {"vocab_size": 61, "ffn_dim": 24, "rope_theta": 1000.0, "norm_eps": 0.01}
_MIN_PROBE_LENGTH, _MAX_PROBE_LENGTH = 64, 8192
_CHECKSUM_LOGIT_COUNT = 61  # at each position
_TOLERANCE = 3e-4  # the checksums are of order 1, and fp32 rounding moves them by about 1e-5

# tests/test_architecture.py derives these from transformers' LlamaForCausalLM.
LLAMA_FINGERPRINT: Fingerprint = {
    "deep": [24416, 2.38402, 1.34956],
    "wide": [90752, -2.74582, 8.76958],
    "long": [
        *(6384, 1.19994, 1.33669, -1.41953, 1.36398, -3.5512, 1.34734, 0.47875, 1.35607),
        *(2.38684, 1.37009, 0.04719, 1.36922, 0.21324, 1.35764, -0.59704, 1.36744),
    ],
    "large": [2944, 1.59464, 1.45955],
}


class Architecture(NamedTuple):
    """A fingerprint, and which optimisations give the result of a plain forward pass."""

    fingerprint: Fingerprint
    is_llama: bool = True
    supports_cache: bool = True
    supports_fixed_shapes: bool = True
    supports_left_padding: bool = True


_architectures: WeakKeyDictionary[TextGenerationModel, Architecture] = WeakKeyDictionary()


def get_architecture(model: TextGenerationModel) -> Architecture:
    if model not in _architectures:
        _architectures[model] = measure_architecture(model.config)
    return _architectures[model]


@contextmanager
def isolate_probes() -> Iterator[None]:
    """Compute in true fp32 on the CPU, whatever the caller's settings and random state."""
    onednn: Any = torch.backends.mkldnn  # which may round fp32 matmuls to bf16
    previous_dtype, was_onednn_enabled = torch.get_default_dtype(), onednn.enabled
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
    ):
        torch.default_generator.manual_seed(0)  # for any random values that an edit draws
        torch.set_default_dtype(torch.float32)
        onednn.enabled = False
        try:
            yield
        finally:
            torch.set_default_dtype(previous_dtype)
            onednn.enabled = was_onednn_enabled


@torch.no_grad()
@isolate_probes()
def measure_architecture(config: Mapping[str, Any]) -> Architecture:
    """Probe TextGenerationModel. Arguments that an edit has added keep their values in `config`."""
    try:
        probes = build_probes(config)
        fingerprint = {name: compute_checksums(probe) for name, probe in probes.items()}
    except Exception as error:  # an edit can need the configured shape, and fail in any way
        log_message(
            f"note: modeling.py is not a plain Llama: a small model fails with {error!r:.200}"
        )
        probes = {"configured shape": build_probe(config)}
        fingerprint = {name: compute_checksums(probe) for name, probe in probes.items()}
    if fingerprints_match(fingerprint, LLAMA_FINGERPRINT):
        return Architecture(fingerprint)

    def matches_forward(compute_logits: Callable[[TextGenerationModel, Tensor], Tensor]) -> bool:
        try:
            for probe in (probes[name] for name in probes.keys() - {"large"}):  # too sensitive
                ids = build_probe_ids(probe.config)
                actual, expected = compute_logits(probe, ids), probe(ids)
                torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0.02)
        except Exception:  # a mismatch, or an edit that cannot be called in this way
            return False
        return True

    return Architecture(
        fingerprint,
        is_llama=False,
        supports_cache=matches_forward(lambda probe, ids: _decode_with_cache(probe, ids, False)),
        supports_fixed_shapes=matches_forward(
            lambda probe, ids: _decode_with_cache(probe, ids, True)
        ),
        supports_left_padding=matches_forward(_forward_left_padded),
    )


def fingerprints_match(first: Fingerprint, second: Fingerprint) -> bool:
    """A longer context appends values, so only the common prefix of each probe is compared."""
    return first.keys() == second.keys() and all(
        abs(a - b) <= _TOLERANCE * max(1, abs(a))
        for name in first
        for a, b in zip(first[name], second[name], strict=False)
    )


def build_probe_configs(max_seq_len: int) -> dict[str, dict[str, Any]]:
    """The long probe covers the context, so that it shows any attention window that has effect."""
    long_length = min(
        max(1 << (max_seq_len - 1).bit_length(), _MIN_PROBE_LENGTH), _MAX_PROBE_LENGTH
    )
    return {
        name: dict(zip(_SHAPE_KEYS, shape, strict=True))
        | _PROBE_SETTINGS
        | {"max_seq_len": long_length if name == "long" else _MIN_PROBE_LENGTH}
        for name, shape in _PROBE_SHAPES.items()
    }


def build_probes(config: Mapping[str, Any]) -> dict[str, TextGenerationModel]:
    return {
        name: build_probe({**config, **shape}, _LARGE_GAIN if name == "large" else _DEFAULT_GAIN)
        for name, shape in build_probe_configs(config["max_seq_len"]).items()
    }


@torch.no_grad()
def build_probe(config: Mapping[str, Any], gain: float = _DEFAULT_GAIN) -> TextGenerationModel:
    """Return a model in which each projection scales by about `gain`. Its logits are large."""
    probe = TextGenerationModel(**config).eval()
    generator = np.random.RandomState()  # NumPy guarantees this legacy stream in every release
    for name, weight in probe.named_parameters():
        generator.seed(zlib.crc32(name.encode()))
        noise = torch.as_tensor(generator.standard_normal(weight.shape))
        if weight.ndim < 2:
            weight.copy_(1 + noise / 4)
        elif len(weight) == config["vocab_size"]:
            weight.copy_(2 * noise)
        else:
            weight.copy_(gain * noise / weight.size(-1) ** 0.5)
    return probe


def build_probe_ids(config: Mapping[str, Any]) -> Tensor:
    ids = np.random.RandomState(0).randint(config["vocab_size"], size=config["max_seq_len"])
    return torch.as_tensor(ids, dtype=torch.long)[None]


def compute_checksums(probe: TextGenerationModel) -> list[float]:
    """Return the parameter count, then checksums of the logits."""
    return [probe.num_parameters, *project_logits(probe(build_probe_ids(probe.config))[0])]


def project_logits(logits: Tensor) -> list[float]:
    """Reduce (seq_len, vocab_size) to two values for each range of positions: to 64, 128, 256..."""
    signs = np.random.RandomState(1).choice([-1.0, 1.0], (len(logits), _CHECKSUM_LOGIT_COUNT))
    values, checksums, start = logits[:, : signs.shape[1]].double().numpy(), [], 0
    while start < len(values):
        end = max(_MIN_PROBE_LENGTH, 2 * start)
        part = values[start:end] / 8
        projection = (part * signs[start:end, : part.shape[1]]).sum() / part.size**0.5
        checksums += [round(float(projection), 5), round(float(np.square(part).mean()), 5)]
        start = end
    return checksums


def _decode_with_cache(probe: TextGenerationModel, ids: Tensor, fixed_shapes: bool) -> Tensor:
    """Feed a KV cache in parts, with single tokens near both ends of the context."""
    cache = KVCache(ids.size(1), fixed_shapes)
    parts = ids.tensor_split([2, 3, ids.size(1) - 1], dim=1)
    return torch.cat([probe(part, cache=cache) for part in parts], dim=1)


def _forward_left_padded(probe: TextGenerationModel, ids: Tensor) -> Tensor:
    """Return the logits of the first half as a padded batch gives them, then the rest unpadded."""
    half = ids.size(1) // 2
    segments = torch.arange(ids.size(1))[None] >= ids.size(1) - half
    padded_logits = probe(ids.roll(-half, 1), segments=segments)[:, -half:]
    return torch.cat([padded_logits, probe(ids)[:, half:]], dim=1)
