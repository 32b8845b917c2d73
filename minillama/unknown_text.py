"""Text that a tokenizer has no token for: how it is found, what it costs, and when it is refused.

Such text becomes the unknown token, or a BPE model without one omits it. Either way the model does
not predict it, so a score that counted its bytes for free would be better than the true one.
"""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tokenizers import pre_tokenizers

BYTE_TOKENS = {f"<0x{byte:02X}>" for byte in range(256)}
MAX_COUNTED_SYMBOLS = 1000  # bounds the memory for finding the commonest
PROBE_TOKEN = "\0unknown"
_MAX_RARE_FRACTION = 0.01
_MAX_ALWAYS_RARE_BYTES = 64  # in a short text, a single symbol exceeds the fraction
_NAMED_SYMBOL_COUNT = 5


def count_unknown_bytes(symbols: Iterable[str]) -> int:
    return len("".join(symbols).encode())


def compute_unknown_nats(byte_count: int, symbol_count: int = 1) -> float:
    """Return the cost of spelling unknown symbols out: 8 bits for each byte, and for each end."""
    return (byte_count + symbol_count) * math.log(256)


def is_rare(unknown_byte_count: int, byte_count: int) -> bool:
    return unknown_byte_count <= max(_MAX_RARE_FRACTION * byte_count, _MAX_ALWAYS_RARE_BYTES)


def format_symbols(counts: Mapping[str, int]) -> str:
    commonest = Counter(counts).most_common(_NAMED_SYMBOL_COUNT)
    names = (f"{symbol[:20] + '...' * (len(symbol) > 20)!r} ({n:,})" for symbol, n in commonest)
    return ", ".join(names) + ", ..." * (len(counts) > _NAMED_SYMBOL_COUNT)


def describe_unknown_text(
    name: str, counts: Mapping[str, int], unknown_byte_count: int, byte_count: int
) -> str:
    fraction = unknown_byte_count / max(1, byte_count)
    return (
        f"the tokenizer has no token for {unknown_byte_count:,} bytes ({fraction:.1%}) of {name}. "
        f"The commonest missing symbols are {format_symbols(counts)}"
    )


def covers_all_text(definition: dict[str, Any]) -> bool:
    """Whether a parsed tokenizer.json has a token for every byte."""
    model = definition["model"]
    if model["type"] not in ("BPE", "Unigram") or has_affixes(model):
        return False
    vocab = dict(model["vocab"]).keys()
    if model.get("byte_fallback") and vocab >= BYTE_TOKENS:
        return True
    steps = [
        *flatten_steps(definition["normalizer"], "normalizers"),
        *flatten_steps(definition["pre_tokenizer"], "pretokenizers"),
    ]
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
    return is_byte_level and vocab >= set(pre_tokenizers.ByteLevel.alphabet())


def has_affixes(model: dict[str, Any]) -> bool:
    return bool(model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"))


def flatten_steps(component: dict[str, Any] | None, key: str) -> Iterator[dict[str, Any]]:
    if component and component["type"] == "Sequence":
        for step in component[key]:
            yield from flatten_steps(step, key)
    elif component:
        yield component


def add_probe_token(definition: dict[str, Any]) -> str:
    """Give a tokenizer.json `PROBE_TOKEN` as its unknown token. Its ids are not the model's."""
    model = definition["model"]
    if model["type"] == "Unigram":
        model["unk_id"] = len(model["vocab"])
        model["vocab"].append([PROBE_TOKEN, 0.0])
    else:
        model |= {"unk_token": PROBE_TOKEN, "fuse_unk": True}
        model["vocab"][PROBE_TOKEN] = 2**30
    return json.dumps(definition)
