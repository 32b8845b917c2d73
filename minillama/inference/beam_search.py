"""Beam search over many prompts at once. With one beam, this is greedy decoding."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from minillama.inference.batch_decoding import BatchDecoder
from minillama.kernels.linear import use_packed_weights


class Hypothesis(NamedTuple):
    log_prob: float
    ids: tuple[int, ...]  # without the end-of-text id
    finished: bool = False  # whether the model ended it before the length limit

    def compute_score(self, length_penalty: float) -> float:
        return self.log_prob / (len(self.ids) + self.finished) ** length_penalty


@use_packed_weights()
def beam_search(
    decoder: BatchDecoder,
    max_new_tokens: Sequence[int],  # for each prompt
    stop_ids: Collection[int],
    beams: int,
    length_penalty: float,
    should_stop: Callable[[int, tuple[int, ...]], bool] = lambda prompt, ids: False,
) -> list[Hypothesis]:
    """Return the best hypothesis for each of the decoder's prompts.

    A completed hypothesis keeps its slot in the beam, so the search narrows until all are complete.
    A finished hypothesis ranks above any that the length limit or `should_stop` truncated.
    """
    completed: list[list[Hypothesis]] = [[] for _ in max_new_tokens]
    active = [(prompt, Hypothesis(0.0, ())) for prompt in range(len(max_new_tokens))]
    while active:
        candidates: dict[int, list[tuple[float, int, int]]] = {}
        for parent, top_tokens in enumerate(decoder.compute_top_k(beams)):
            prompt, prefix = active[parent]
            candidates.setdefault(prompt, []).extend(
                (prefix.log_prob + log_prob, parent, token) for log_prob, token in top_tokens
            )

        parents, next_active = [], []
        for prompt, ranked in candidates.items():
            ranked.sort(key=lambda candidate: -candidate[0])
            for log_prob, parent, token in ranked[: beams - len(completed[prompt])]:
                ids = active[parent][1].ids
                if token in stop_ids:
                    completed[prompt].append(Hypothesis(log_prob, ids, finished=True))
                elif len(ids) + 1 == max_new_tokens[prompt] or should_stop(prompt, ids):
                    completed[prompt].append(Hypothesis(log_prob, (*ids, token)))
                else:
                    parents.append(parent)
                    next_active.append((prompt, Hypothesis(log_prob, (*ids, token))))
        if active := next_active:
            decoder.advance(parents, [hypothesis.ids[-1] for _, hypothesis in active])
    return [
        max(hypotheses, key=lambda h: (h.finished, h.compute_score(length_penalty)))
        for hypotheses in completed
    ]
