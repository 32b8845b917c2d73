"""Complete and check the shape that model.prune cuts out of model.init, without torch."""

import math
from collections.abc import Mapping
from typing import Any

from minillama.errors import UserError

PRUNED_KEYS = ("num_layers", "hidden_dim", "num_heads", "num_kv_heads", "ffn_dim")


def resolve_pruned_shape(given: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, int]:
    """An omitted size shrinks with hidden_dim, except the depth. The size of a head stays."""
    if given.keys().isdisjoint(PRUNED_KEYS):
        sizes = ", ".join(f"{key} = {base[key]}" for key in PRUNED_KEYS)
        raise UserError(f"model.prune needs a smaller value for some of model.init's {sizes}")
    if errors := [
        f"model.{key} is {given[key]}, and cannot be cut out of model.init's {base[key]}"
        for key in PRUNED_KEYS
        if given.get(key, 0) > base[key]
    ]:
        raise UserError("\n".join(errors))
    head_dim, group_size = (
        base["hidden_dim"] // base["num_heads"],
        base["num_heads"] // base["num_kv_heads"],
    )
    heads = given.get("num_kv_heads", base["num_kv_heads"]) * group_size
    heads = given.get("num_heads", given.get("hidden_dim", heads * head_dim) // head_dim)
    if (hidden_dim := given.get("hidden_dim", heads * head_dim)) != heads * head_dim:
        raise UserError(
            f"model.hidden_dim is {hidden_dim}, but pruning keeps heads of {head_dim} channels, "
            f"so it must be num_heads x {head_dim}"
        )
    # Each KV head keeps as many of its query heads as the others.
    kv_counts = [
        count
        for count in range(1, base["num_kv_heads"] + 1)
        if heads % count == 0 and heads // count <= group_size
    ]
    ffn_dim = 32 * math.ceil(base["ffn_dim"] * hidden_dim / base["hidden_dim"] / 32)
    shape = {
        "num_layers": given.get("num_layers", base["num_layers"]),
        "hidden_dim": hidden_dim,
        "num_heads": heads,
        "num_kv_heads": given.get("num_kv_heads", min(kv_counts, default=1)),
        "ffn_dim": given.get("ffn_dim", min(ffn_dim, base["ffn_dim"])),
    }
    if shape["num_kv_heads"] not in kv_counts:
        kv_limit = given.get("num_kv_heads", base["num_kv_heads"])
        factors = [kv_limit] if "num_kv_heads" in given else range(1, kv_limit + 1)
        counts = sorted({factor * size for factor in factors for size in range(1, group_size + 1)})
        raise UserError(
            f"model.num_heads is {heads}, which must be equal groups of at most {group_size} heads "
            f"for at most {kv_limit} KV heads. Set num_heads to one of {counts}, and hidden_dim to "
            f"{head_dim} times that."
        )
    return shape
