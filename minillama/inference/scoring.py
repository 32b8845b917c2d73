"""Measure texts with a model: their tokens' log-probabilities, and their pooled hidden states."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from minillama.data.tokenization import encode_document
from minillama.device import Device
from minillama.errors import UserError
from minillama.inference.sampling import check_finite
from minillama.kernels.chunked_loss import supports_chunked_loss
from minillama.kernels.linear import use_packed_weights
from minillama.kernels.private_ops import may_have_forward_hooks
from minillama.modeling import TextGenerationModel
from minillama.text_files import batch_by_characters
from minillama.tokenizer import Tokenizer
from minillama.unknown_text import compute_unknown_nats

_MAX_CHARS_PER_ENCODE = 1 << 17  # the tokenizer needs over 100 bytes for each character
_MAX_TOKENS_PER_CHARACTER_RUN = 64  # consecutive tokens that each end inside a character
_MIN_TOKENS_TO_CONFIGURE_RUNTIME = 256
_MAX_LOGITS_WITHOUT_CHUNKING = 1 << 26


@dataclass(frozen=True)
class TextScore:
    log_likelihood: float  # the sum of log_probs, in nats. Both include the cost of unknown text
    tokens: list[str]  # each token's text. A split character belongs to its last token
    log_probs: list[float]
    ids: list[int]


class _Window(NamedTuple):
    """One sequence of a batch: ids[start:end], of which those before `first_output` are context."""

    text_index: int
    start: int
    first_output: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


class Scorer:
    def __init__(
        self,
        model: TextGenerationModel,
        tokenizer: Tokenizer,
        device: Device,
        start_ids: Sequence[int],  # precede each text, so that its first token has a context
    ) -> None:
        self.model, self.tokenizer, self.device = model, tokenizer, device
        self.start_ids = list(start_ids)
        # The device's loss chunk is a token count that keeps it busy.
        token_count = min(device.loss_chunk_size, 4096 * device.chip_count)
        self._max_batch_tokens = 4 * token_count
        self._head_chunk_size = min(token_count, self._count_tokens(16384 * token_count))

    def score_texts(self, texts: Iterable[str], stride: int | None = None) -> Iterator[TextScore]:
        stride = self._resolve_stride(stride)
        for sequences, unknown in self._encode_texts(texts):
            results = self.compute_log_probs(sequences, stride)
            for sequence, result, symbols in zip(sequences, results, unknown, strict=True):
                ids = sequence[len(self.start_ids) :].tolist()
                log_probs = result[len(self.start_ids) - 1 :].tolist()
                check_finite(sum(log_probs))
                tokens = self._decode_tokens(ids)
                log_likelihood = math.fsum(log_probs)
                if symbols:
                    log_likelihood -= self._apply_unknown_text(ids, tokens, log_probs, symbols)
                yield TextScore(log_likelihood, tokens, log_probs, ids)

    def _apply_unknown_text(
        self, ids: list[int], tokens: list[str], log_probs: list[float], symbols: Sequence[str]
    ) -> float:
        """Give each unknown token its symbol's text and cost, in place. Return the total cost."""
        costs = [compute_unknown_nats(len(symbol.encode())) for symbol in symbols]
        indices = [i for i, token_id in enumerate(ids) if token_id == self.tokenizer.unknown_id]
        if len(indices) == len(costs):
            for index, symbol, cost in zip(indices, symbols, costs, strict=True):
                tokens[index] = symbol
                log_probs[index] -= cost
        elif log_probs:  # the tokenizer omits the symbols
            log_probs[-1] -= sum(costs)
        if self.tokenizer.is_word_level:  # the decoder skipped the unknown words and their spaces
            for index in range(1, len(tokens)):
                if not (tokens[index - 1][-1:].isspace() or tokens[index][:1].isspace()):
                    tokens[index] = f" {tokens[index]}"
        return sum(costs)

    def embed_texts(self, texts: Iterable[str], pooling: str, stride: int | None = None) -> Tensor:
        if pooling not in ("mean", "last"):
            raise UserError(f"pooling must be mean or last, not {pooling!r}")
        stride = self._resolve_stride(stride)
        parts = [
            self._pool(sequences, pooling, stride) for sequences, _ in self._encode_texts(texts)
        ]
        empty = np.zeros((0, self.model.config["hidden_dim"]), np.float32)
        return torch.from_numpy(np.concatenate(parts or [empty]))

    def compute_log_probs(self, sequences: Sequence[np.ndarray], stride: int) -> list[np.ndarray]:
        """Return the log-probability of each id but the first, for each sequence."""
        results = [np.empty(len(ids) - 1, np.float32) for ids in sequences]
        windows = [  # the last id is only a target
            window
            for index, ids in enumerate(sequences)
            for window in self._list_windows(index, 0, len(ids) - 1, stride)
        ]
        # A hook on the model, or an edit such as a logit cap, needs the logits of `forward`.
        can_chunk = supports_chunked_loss(self.model) and not may_have_forward_hooks(self.model)
        max_tokens = self._max_batch_tokens
        if not can_chunk:
            max_tokens = min(max_tokens, self._count_tokens(_MAX_LOGITS_WITHOUT_CHUNKING))
        next_ids = [ids[1:] for ids in sequences]
        with self._configure_inference(windows):
            for batch in self._group_windows(windows, max_tokens):
                inputs, output_mask = self._stack_windows(batch, sequences)
                targets, _ = self._stack_windows(batch, next_ids)
                score_batch = self._score_in_chunks if can_chunk else self._score_with_forward
                log_probs = score_batch(self.device.upload(inputs), targets, output_mask)
                for window, row in zip(batch, log_probs, strict=False):
                    outputs = row[window.first_output - window.start : window.length]
                    results[window.text_index][window.first_output : window.end] = outputs
        return results

    def _score_in_chunks(
        self, inputs: Tensor, targets: np.ndarray, output_mask: np.ndarray
    ) -> np.ndarray:
        """Return (batch, seq_len). Unless shapes are fixed, the LM head skips the masked ids."""
        device = self.device
        headless_model = copy.copy(self.model)  # shallow, as another thread may use the model
        vars(headless_model)["lm_head"] = nn.Identity()
        hidden = headless_model(inputs).flatten(0, 1)
        output_mask = output_mask | device.fixed_shapes
        if not output_mask.all():
            indices = torch.from_numpy(np.flatnonzero(output_mask))
            hidden = hidden.index_select(0, indices.to(device.torch))
        target_ids = torch.from_numpy(targets[output_mask]).to(device.torch)
        size = self._head_chunk_size
        chunks = zip(hidden.split(size), target_ids.split(size), strict=True)
        parts = [_select_log_probs(self.model.lm_head(x), ids) for x, ids in chunks]
        log_probs = np.zeros(targets.shape, np.float32)
        log_probs[output_mask] = self._download(torch.cat(parts))
        return log_probs

    def _score_with_forward(
        self, inputs: Tensor, targets: np.ndarray, output_mask: np.ndarray
    ) -> np.ndarray:
        """Return (batch, seq_len). A window whose logits exceed the limit takes several passes."""
        log_probs = np.zeros(targets.shape, np.float32)
        size = self._count_tokens(_MAX_LOGITS_WITHOUT_CHUNKING)
        positions = np.flatnonzero(output_mask.any(0) | self.device.fixed_shapes)
        for part in np.split(positions, range(size, len(positions), size)):
            logits = self.model(inputs, output_indices=torch.from_numpy(part).to(inputs.device))
            target_ids = torch.from_numpy(targets[:, part]).to(inputs.device)
            log_probs[:, part] = self._download(_select_log_probs(logits, target_ids))
        return log_probs

    def _pool(self, sequences: list[np.ndarray], pooling: str, stride: int) -> np.ndarray:
        windows: list[_Window] = []
        for index, ids in enumerate(sequences):
            last = len(ids) - 1
            if pooling == "last" or len(ids) == len(self.start_ids):  # an empty text has no mean
                start = max(0, len(ids) - self.model.max_seq_len)
                windows.append(_Window(index, start, last, len(ids)))
            else:
                windows += self._list_windows(index, len(self.start_ids), len(ids), stride)
        sums = np.zeros((len(sequences), self.model.config["hidden_dim"]))
        counts = np.zeros((len(sequences), 1))
        with self._configure_inference(windows):
            for batch in self._group_windows(windows, self._max_batch_tokens):
                inputs, output_mask = map(self.device.upload, self._stack_windows(batch, sequences))
                hidden = self.model.hidden_states(inputs).float()
                batch_sums = self._download(hidden.where(output_mask[..., None], 0).sum(1))
                for window, row in zip(batch, batch_sums, strict=False):
                    sums[window.text_index] += row
                    counts[window.text_index] += window.end - window.first_output
        check_finite(sums.sum())
        return (sums / counts).astype(np.float32)

    def _list_windows(self, index: int, first_output: int, end: int, stride: int) -> list[_Window]:
        """Cover the positions from `first_output` to `end`, with a window every `stride` ids."""
        windows, start = [], 0
        while first_output < end:
            window_end = min(end, start + self.model.max_seq_len)
            windows.append(_Window(index, start, first_output, window_end))
            start, first_output = start + stride, window_end
        return windows

    def _group_windows(self, windows: list[_Window], max_tokens: int) -> Iterator[list[_Window]]:
        """Yield batches, longest first. One ends where its padding would cost more than a call."""
        batch: list[_Window] = []
        batch_length = padding = 0
        for window in sorted(windows, key=lambda window: -window.length):
            length = self._round_length(window.length)
            padding += batch_length - length
            token_count = self.device.round_size(len(batch) + 1) * batch_length
            if not batch or token_count > max_tokens or padding > max_tokens // 64:
                if batch:
                    yield batch
                batch, batch_length, padding = [], length, 0
            batch.append(window)
        if batch:
            yield batch

    def _stack_windows(
        self, batch: list[_Window], sequences: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and the mask of the output positions, each (batch, seq_len).

        The padding is on the right, where causal attention needs no mask to ignore it.
        """
        size = self.device.round_size(len(batch))
        shape = (size + -size % self.device.chip_count, self._round_length(batch[0].length))
        ids, output_mask = np.zeros(shape, np.int64), np.zeros(shape, bool)
        for row, window in enumerate(batch):
            ids[row, : window.length] = sequences[window.text_index][window.start : window.end]
            output_mask[row, window.first_output - window.start : window.length] = True
        return ids, output_mask

    def _round_length(self, length: int) -> int:
        return min(self.device.round_size(length), self.model.max_seq_len)

    def _count_tokens(self, logit_count: int) -> int:
        return max(1, logit_count // self.model.config["vocab_size"])

    def _resolve_stride(self, stride: int | None) -> int:
        max_seq_len = self.model.max_seq_len
        if stride is not None and not (isinstance(stride, int) and 1 <= stride <= max_seq_len):
            raise UserError(f"stride must be an integer from 1 to {max_seq_len}, not {stride!r}")
        return stride or max(1, max_seq_len // 2)

    def _download(self, tensor: Tensor) -> np.ndarray:
        self.device.mark_step()
        return tensor.cpu().numpy()

    @contextmanager
    def _configure_inference(self, windows: list[_Window]) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.device.no_grad())
            if sum(window.length for window in windows) >= _MIN_TOKENS_TO_CONFIGURE_RUNTIME:
                stack.enter_context(self.device.configure_runtime())
                stack.enter_context(use_packed_weights())
            for module in self.model.modules():
                if module.training:  # as while the caller fine-tunes it
                    module.training = False
                    stack.callback(setattr, module, "training", True)
            yield

    def _encode_texts(
        self, texts: Iterable[str]
    ) -> Iterator[tuple[list[np.ndarray], list[Sequence[str]]]]:
        """Yield a bounded number of texts: their ids after `start_ids`, and unknown symbols."""
        for batch in batch_by_characters(texts, _MAX_CHARS_PER_ENCODE):
            if len(batch[0]) > _MAX_CHARS_PER_ENCODE:  # alone in its batch
                ids, symbols = encode_document(batch[0], self.tokenizer)
                yield [np.concatenate([self.start_ids, ids])], [symbols]
            else:
                encoded = self.tokenizer.encode_checked(batch)
                yield [np.array(self.start_ids + ids) for ids in encoded.ids], encoded.unknown

    def _decode_tokens(self, ids: list[int]) -> list[str]:
        """Return one string for each id. Together they are the decoded text."""
        tokens: list[str] = []
        start = 0  # of the ids that are not yet whole characters
        context: tuple[int, ...] = ()
        for end in range(1, len(ids) + 1):
            span = tuple(ids[start:end])
            text = self._decode_span(span, context)
            can_extend = end < len(ids) and end - start < _MAX_TOKENS_PER_CHARACTER_RUN
            if can_extend and text.endswith("\N{REPLACEMENT CHARACTER}"):
                text = ""
            else:
                start, context = end, self._letter_ids or (span if text else context)
            tokens.append(text)
        return tokens

    @cached_property
    def _letter_ids(self) -> tuple[int, ...]:
        """A decoder may strip the space that begins a text, so later spans are decoded in context.

        A constant letter makes that cacheable. Without one, the context is the previous span.
        """
        tokenizer = self.tokenizer
        has_letter = "a" in tokenizer.vocab and not tokenizer.is_word_level
        return tuple(tokenizer.encode("a")) if has_letter else ()

    @cached_property
    def _decode_span(self) -> Callable[[tuple[int, ...], tuple[int, ...]], str]:
        decode = self.tokenizer.decode

        @lru_cache(maxsize=1 << 17)
        def decode_span(ids: tuple[int, ...], context: tuple[int, ...]) -> str:
            return decode(context + ids)[len(decode(context)) :]

        return decode_span


def _select_log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    """Return log_softmax(logits) at `targets`, in fp32."""
    return logits.log_softmax(-1, torch.float32).gather(-1, targets[..., None])[..., 0]
