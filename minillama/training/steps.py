"""Build a rank's input for each training step, as a pure function of data, seed and index."""

from collections.abc import Iterator
from functools import cached_property
from itertools import count

from minillama.config import Config
from minillama.data.batching import Mixture, derive_seed
from minillama.data.corpus import Corpus
from minillama.data.token_sampling import TokenSampler
from minillama.training.compiling import compile_trainer
from minillama.training.optimizers import Schedule
from minillama.training.trainer import StepInput, Trainer

# The last steps remove the bias that the others leave: they split no tokens, and take more
# softmax samples.
FINAL_SHARE, _FINAL_SAMPLE_FACTOR = 0.1, 8


class StepBuilder:
    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        mixture: Mixture,
        global_batch_size: int,
        trainer: Trainer,
    ) -> None:
        self.mixture, self.global_batch_size, self.trainer = mixture, global_batch_size, trainer
        self._config, self._corpus = config, corpus
        self._shard = trainer.group.get_shard(global_batch_size)
        self._is_translation = config.train.task == "translate"
        # An edited head, such as one with a logit cap, needs the full softmax.
        self.sample_count = config.train.softmax_samples * trainer.objective.use_chunked_loss

    @cached_property
    def _sampler(self) -> TokenSampler:
        parts, vocab_size = self._corpus.parts["train"], self.trainer.model.config["vocab_size"]
        masks = [p.examples.loss_mask for p in parts if p.examples and self._is_translation]
        ids = [part.ids for part in parts]
        return TokenSampler(ids, self._corpus.tokenizer, vocab_size, self._config.run.seed, masks)

    def build_step(self, step: int, schedule: Schedule) -> StepInput:
        is_logged = step + 1 == schedule.steps or (step + 1) % self._config.train.log_every == 0
        inputs = self._build_inputs(step, self._shard, schedule.compute_progress(step))
        return inputs._replace(learning_rate=schedule.get_learning_rate(step), is_logged=is_logged)

    def iterate_timing_steps(self, is_final: bool, size: int | None = None) -> Iterator[StepInput]:
        """Yield steps with a learning rate of 0: of `size` sequences, or of this rank's share."""
        shard = slice(0, size) if size else self._shard
        return (self._build_inputs(step, shard, float(is_final)) for step in count())

    def compile_trainer(self) -> bool:
        step = next(self.iterate_timing_steps(is_final=False))
        return compile_trainer(self.trainer, step.batch, step.candidates)

    def _build_inputs(self, step: int, shard: slice, progress: float) -> StepInput:
        train, candidates = self._config.train, None
        batch = self.mixture.get_batch(step, self.global_batch_size, shard)
        is_noisy, is_final = progress < 1 - train.clean_fraction, progress >= 1 - FINAL_SHARE
        if train.token_split and not is_final:
            batch = self._sampler.split_tokens(batch, train.token_split, step, shard)
        if train.token_noise and is_noisy:
            batch = self._sampler.replace_tokens(batch, train.token_noise, step, shard)
        sample_count = self.sample_count * (_FINAL_SAMPLE_FACTOR if is_final else 1)
        if 0 < sample_count < self._corpus.tokenizer.vocab_size:
            device = self.trainer.device
            skip_prompts = self._is_translation and not (
                device.fixed_shapes or device.captures_graphs
            )
            candidates = self._sampler.draw_candidates(
                batch, sample_count, step, shard, skip_prompts
            )
        seed = derive_seed("dropout", self._config.run.seed, step)
        return StepInput(batch, 0, seed, shard.start, candidates)
