"""A Llama-style language model. This file needs only torch: copy it into your own project.

    model = TextGenerationModel(**json.load(open("config.json"))["model_config"]).eval()
    model.load_state_dict(safetensors.torch.load_file("model.safetensors"))
    logits = model(ids)  # (batch, seq_len) -> (batch, seq_len, vocab_size)

Parameter names and the RoPE layout are those of transformers' LlamaForCausalLM.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Stores one layer's new keys and values in the KV cache, and returns them after the earlier ones.
CacheUpdate = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        upcast = x.to(torch.promote_types(x.dtype, torch.float32))  # squares overflow float16
        normalized = upcast * torch.rsqrt(upcast.square().mean(-1, keepdim=True) + self.eps)
        return normalized.to(x.dtype) * self.weight


def build_rope_tables(max_seq_len: int, head_dim: int, theta: float) -> tuple[Tensor, Tensor]:
    """Return the cosines and signed sines of the rotation angles, each (max_seq_len, head_dim)."""
    # Late positions need float64 angles, and only the CPU is sure to support float64.
    arange = partial(torch.arange, dtype=torch.float64, device="cpu")
    angles = torch.outer(arange(max_seq_len), theta ** (-arange(0, head_dim, 2) / head_dim))
    cos, sin = angles.cos().float(), angles.sin().float()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding: rotate each pair of channels (i, i + head_dim / 2) of a head."""
    swapped_halves = x.view(*x.shape[:-1], 2, -1).flip(-2).flatten(-2)
    return (x * cos + swapped_halves * sin).to(x.dtype)


class AttentionKernel(nn.Module):
    """softmax(q k^T / sqrt(head_dim)) v, in which each KV head serves a group of query heads."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """mask=None means causal attention, for either a whole sequence or only its last token."""
        batch, num_heads, seq_len, head_dim = q.shape
        num_kv_heads = k.size(1)  # k, v: (batch, num_kv_heads, kv_len, head_dim)
        if mask is not None and mask.is_floating_point():
            mask = mask.to(q.dtype)
        if seq_len == 1 and (mask is None or mask.ndim < 3 or mask.size(-3) == 1):
            # Treat each group of heads as queries of one KV head, so the cache is never copied.
            grouped_q = q.reshape(batch, num_kv_heads, -1, head_dim)
            return F.scaled_dot_product_attention(grouped_q, k, v, mask).reshape(q.shape)
        if num_kv_heads < num_heads:
            k = k.repeat_interleave(num_heads // num_kv_heads, dim=1)
            v = v.repeat_interleave(num_heads // num_kv_heads, dim=1)
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)


class Attention(nn.Module):
    """Grouped-query self-attention with RoPE."""

    def __init__(self, hidden_dim: int, num_heads: int, num_kv_heads: int) -> None:
        super().__init__()
        self.head_dim = hidden_dim // num_heads
        self.q_proj = nn.Linear(hidden_dim, hidden_dim, bias=False)
        self.k_proj = nn.Linear(hidden_dim, num_kv_heads * self.head_dim, bias=False)
        self.v_proj = nn.Linear(hidden_dim, num_kv_heads * self.head_dim, bias=False)
        self.o_proj = nn.Linear(hidden_dim, hidden_dim, bias=False)
        self.kernel = AttentionKernel()

    def forward(
        self,
        x: Tensor,  # (batch, seq_len, hidden_dim)
        cos: Tensor,
        sin: Tensor,
        mask: Tensor | None = None,
        update_cache: CacheUpdate | None = None,
    ) -> Tensor:
        batch, seq_len, _ = x.shape
        head_shape = (batch, seq_len, -1, self.head_dim)
        q = self.q_proj(x).view(head_shape).transpose(1, 2)  # (batch, heads, seq_len, head_dim)
        k = self.k_proj(x).view(head_shape).transpose(1, 2)
        v = self.v_proj(x).view(head_shape).transpose(1, 2)
        q, k = apply_rope(q, cos, sin), apply_rope(k, cos, sin)
        if update_cache is not None:
            k, v = update_cache(k, v)
        return self.o_proj(self.kernel(q, k, v, mask).transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, hidden_dim: int, ffn_dim: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_dim, ffn_dim, bias=False)
        self.up_proj = nn.Linear(hidden_dim, ffn_dim, bias=False)
        self.down_proj = nn.Linear(ffn_dim, hidden_dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, attention: Attention, mlp: SwiGLU, dropout: float, norm_eps: float) -> None:
        super().__init__()
        hidden_dim = attention.q_proj.in_features
        self.input_layernorm = RMSNorm(hidden_dim, norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(hidden_dim, norm_eps)
        self.mlp = mlp
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, *attention_args: Any) -> Tensor:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), *attention_args))
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


class Backbone(nn.Module):
    """Holds the weights that transformers names `model.*`."""

    def __init__(self, embedding: nn.Embedding, blocks: list[Block], norm: RMSNorm) -> None:
        super().__init__()
        self.embed_tokens = embedding
        self.layers = nn.ModuleList(blocks)
        self.norm = norm


class TiedHead(nn.Module):
    """An LM head that reads the embedding's weight. With no parameter, `.to` cannot untie it."""

    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self._embedding = (embedding,)  # in a tuple, it is not registered as a submodule

    @property
    def weight(self) -> Tensor:
        return self._embedding[0].weight  # (vocab_size, hidden_dim)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)


class KVCache:
    """The keys and values of earlier tokens, in tensors that are allocated once.

    With `fixed_shapes`, the length is kept in a tensor and each step attends to the whole capacity
    under a mask. That is more arithmetic, but one compiled or captured graph serves every step.
    """

    def __init__(self, capacity: int, fixed_shapes: bool = False) -> None:
        self.capacity, self.fixed_shapes = capacity, fixed_shapes
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}  # (batch, kv_heads, capacity, head_dim)
        self._length: Any = torch.tensor(0) if fixed_shapes else 0

    @property
    def length(self) -> int:
        """The number of tokens stored. Set it to 0 to reuse the cache."""
        return int(self._length) if self.fixed_shapes else self._length

    @length.setter
    def length(self, value: int) -> None:
        self._length = self._length.copy_(torch.tensor(value)) if self.fixed_shapes else value

    def reserve_positions(self, seq_len: int, device: torch.device) -> tuple[Tensor, int]:
        """Return the positions of `seq_len` new tokens, and the number of keys they attend to."""
        if self.fixed_shapes and self._length.device != device:
            self._length = self._length.to(device)
        positions = torch.arange(seq_len, device=device) + self._length
        self._length += seq_len
        return positions, self.capacity if self.fixed_shapes else self._length

    def update(
        self, layer_index: int, positions: Tensor, kv_len: int, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor]:
        if layer_index not in self.layers:
            shape = (k.size(0), k.size(1), self.capacity, k.size(3))
            allocate = k.new_zeros if self.fixed_shapes else k.new_empty  # a mask cannot hide NaN
            self.layers[layer_index] = allocate(shape), allocate(shape)
        keys, values = self.layers[layer_index]
        if keys.size(0) != k.size(0):
            raise ValueError(f"the cache has batch size {len(keys)}, but the input has {len(k)}")
        keys.index_copy_(2, positions, k.to(keys.dtype))
        values.index_copy_(2, positions, v.to(values.dtype))
        return keys.narrow(2, 0, kv_len), values.narrow(2, 0, kv_len)


class TextGenerationModel(nn.Module):
    rope_cos: Tensor
    rope_sin: Tensor

    def __init__(
        self,
        *,
        vocab_size: int,
        num_layers: int,
        num_heads: int,
        num_kv_heads: int,
        hidden_dim: int,
        ffn_dim: int,
        max_seq_len: int,
        dropout: float = 0.0,
        tie_embeddings: bool = True,
        rope_theta: float = 10_000.0,
        norm_eps: float = 1e-5,
    ) -> None:
        super().__init__()
        # Every argument, including any that you add: config.json saves them as `model_config`.
        names, _, _, values = inspect.getargvalues(inspect.currentframe())  # type: ignore[arg-type]
        self.config: dict[str, Any] = {name: values[name] for name in names[1:]}
        self.max_seq_len = max_seq_len
        validate_config(self.config)

        embedding, blocks = nn.Embedding(vocab_size, hidden_dim), []
        for _ in range(num_layers):
            attention = Attention(hidden_dim, num_heads, num_kv_heads)
            blocks.append(Block(attention, SwiGLU(hidden_dim, ffn_dim), dropout, norm_eps))
        self.model = Backbone(embedding, blocks, RMSNorm(hidden_dim, norm_eps))
        self.lm_head: Any = (
            TiedHead(embedding) if tie_embeddings else nn.Linear(hidden_dim, vocab_size, bias=False)
        )
        cos, sin = build_rope_tables(max_seq_len, hidden_dim // num_heads, rope_theta)
        self.register_buffer("rope_cos", cos.to(embedding.weight.device), persistent=False)
        self.register_buffer("rope_sin", sin.to(embedding.weight.device), persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # Projections into the residual stream start smaller, so that depth does not inflate it.
        residual_std = 0.02 / math.sqrt(2 * len(self.model.layers))
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                is_residual = name.endswith(("o_proj", "down_proj"))
                nn.init.normal_(module.weight, std=residual_std if is_residual else 0.02)

    @property
    def num_parameters(self) -> int:
        return sum(weight.numel() for weight in self.parameters())

    def forward(
        self,
        ids: Tensor,
        mask: Tensor | None = None,
        *,
        segments: Tensor | None = None,
        cache: KVCache | None = None,
        output_indices: Tensor | None = None,
    ) -> Tensor:
        """Return logits (batch, seq_len, vocab_size) for ids (batch, seq_len).

        ids: may also be float embeddings (batch, seq_len, hidden_dim), such as an encoder's.
        mask: floats (seq_len, kv_len) or (batch, 1, seq_len, kv_len), added to the attention
            scores instead of the causal mask. See create_causal_mask.
        segments: integers (batch, kv_len). A token attends only within its segment, so number
            packed examples 1, 2, 3... and padding 0. A tokenizer's attention_mask is such a tensor.
        cache: holds the earlier tokens and stores these. kv_len counts both.
        output_indices: compute logits only at these indices of seq_len, such as the last.
        """
        hidden = self.hidden_states(ids, mask, segments=segments, cache=cache)
        if output_indices is not None:
            hidden = hidden.index_select(1, output_indices)
        return self.lm_head(hidden)

    def hidden_states(
        self,
        ids: Tensor,
        mask: Tensor | None = None,
        *,
        segments: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """Return the input of the LM head, (batch, seq_len, hidden_dim)."""
        self._validate_inputs(ids, mask, segments, cache)
        seq_len = ids.size(1)
        if cache is None:
            positions, kv_len = torch.arange(seq_len, device=ids.device), seq_len
        else:
            positions, kv_len = cache.reserve_positions(seq_len, ids.device)

        if mask is None:
            mask = self.build_attention_mask(positions, kv_len, segments, cache)
        else:
            mask = F.pad(mask, (0, kv_len - mask.size(-1)), value=-math.inf)

        x = ids if ids.is_floating_point() else self.model.embed_tokens(ids)
        cos, sin = self.rope_cos[positions], self.rope_sin[positions]  # (seq_len, head_dim)
        for index, block in enumerate(self.model.layers):
            update_cache = partial(cache.update, index, positions, kv_len) if cache else None
            x = block(x, cos, sin, mask, update_cache)
        return self.model.norm(x)

    def build_attention_mask(
        self, positions: Tensor, kv_len: int, segments: Tensor | None, cache: KVCache | None
    ) -> Tensor | None:
        """Return booleans (batch or 1, 1, seq_len, kv_len): whether a query attends to a key."""
        # The kernel is faster with no mask. Delete this shortcut if you change the mask below.
        is_last_token = positions.size(0) == 1 and not (cache and cache.fixed_shapes)
        if segments is None and (is_last_token or positions.size(0) == kv_len):
            return None
        distance = positions[:, None] - torch.arange(kv_len, device=positions.device)
        mask = (distance >= 0)[None, None]
        if segments is not None:
            # RoPE depends only on distances, so positions need not restart in each segment.
            segments = F.pad(segments, (0, kv_len - segments.size(1))).to(positions.device)
            mask = mask & (segments[:, None, positions, None] == segments[:, None, None, :])
        return mask

    def _validate_inputs(
        self, ids: Tensor, mask: Tensor | None, segments: Tensor | None, cache: KVCache | None
    ) -> None:
        if ids.is_floating_point():
            if ids.shape[2:] != (self.config["hidden_dim"],) or ids.numel() == 0:
                expected = f"(batch, seq_len, {self.config['hidden_dim']})"
                raise ValueError(f"embeddings must be {expected}, not {tuple(ids.shape)}")
        elif ids.ndim != 2 or ids.numel() == 0:
            raise ValueError(f"ids must be (batch, seq_len) and not empty, not {tuple(ids.shape)}")
        if cache and cache.fixed_shapes:
            return  # reading its length would wait for the device, which a graph cannot do
        batch, seq_len = ids.shape[:2]
        kv_len = seq_len + (cache.length if cache else 0)
        if kv_len > self.max_seq_len:
            raise ValueError(
                f"{kv_len} tokens exceed the context, max_seq_len = {self.max_seq_len}"
            )
        if cache and kv_len > cache.capacity:
            raise ValueError(f"{kv_len} tokens exceed the cache's capacity of {cache.capacity}")
        if segments is not None and segments.shape != (batch, kv_len):
            raise ValueError(f"segments must be {(batch, kv_len)}, not {tuple(segments.shape)}")
        if mask is not None:
            shapes = [(seq_len, kv_len), (1, 1, seq_len, kv_len), (batch, 1, seq_len, kv_len)]
            if segments is not None or not mask.is_floating_point() or mask.shape not in shapes:
                raise ValueError(
                    f"mask must be floats shaped {shapes[0]} or {shapes[2]}; "
                    "for padding or packed examples, pass segments= instead"
                )


def create_causal_mask(
    seq_len: int, device: torch.device | str | None = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return the (seq_len, seq_len) mask to add to attention scores: -inf on later tokens."""
    return torch.full((seq_len, seq_len), -math.inf, device=device, dtype=dtype).triu(1)


def validate_config(config: dict[str, Any]) -> None:
    sizes = ("vocab_size", "num_layers", "num_heads", "num_kv_heads", "hidden_dim", "ffn_dim")
    for name in (*sizes, "max_seq_len", "rope_theta", "norm_eps"):
        if not config[name] > 0:
            raise ValueError(f"{name} must be positive, not {config[name]}")
    validate_heads(config["hidden_dim"], config["num_heads"], config["num_kv_heads"])


def validate_heads(hidden_dim: int, num_heads: int, num_kv_heads: int) -> None:
    if hidden_dim % num_heads:
        raise ValueError(f"hidden_dim ({hidden_dim}) must be divisible by num_heads ({num_heads})")
    if num_heads % num_kv_heads:
        raise ValueError(
            f"num_heads ({num_heads}) must be divisible by num_kv_heads ({num_kv_heads})"
        )
    if hidden_dim // num_heads % 2:
        raise ValueError(
            f"hidden_dim / num_heads ({hidden_dim // num_heads}) must be even, "
            "because RoPE rotates channels in pairs"
        )
