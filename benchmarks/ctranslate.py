"""Translation beside CTranslate2: a trained translator, and random weights of DMTLLM's shape."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import torch

import minillama
from benchmarks.harness import Benchmark
from benchmarks.shapes import save_shape
from benchmarks.translation import LINE_COUNT, Pairs, load_inputs
from benchmarks.worker import Timer
from minillama.evaluation.translation_metrics import score_outputs
from minillama.inference.translation import Translator

_BATCH_HYPOTHESES = 128  # CTranslate2's lines times beams: the better of 32 and 128 lines
_RANDOM_LINE_COUNT, _RANDOM_NEW_TOKENS = 128, 24  # random weights never end a translation


class _Job(NamedTuple):
    model_directory: Path
    pairs: Pairs
    direction: tuple[str, str]
    beams: int
    max_new_tokens: int | None


def build_benchmarks(args: Namespace) -> Iterator[Benchmark]:
    trained_directory, pairs, direction = load_inputs(args, LINE_COUNT)
    translator = _load_translator(_Job(trained_directory, pairs, direction, 1, None))
    random_directory = args.temp_directory / "dmtllm-translator"
    metadata = {"prompt_template": translator.template.model_dump()}
    save_shape("dmtllm", random_directory, translator.tokenizer, metadata)
    models = {
        "trained": (trained_directory, pairs, None),
        "dmtllm": (random_directory, load_inputs(args, _RANDOM_LINE_COUNT)[1], _RANDOM_NEW_TOKENS),
    }
    for name, (directory, pairs, max_new_tokens) in models.items():
        converted = _convert_model(directory, args.temp_directory / f"{name}-ctranslate2")
        for beams in (1, 4):
            job = _Job(directory, pairs, direction, beams, max_new_tokens)
            implementations = {
                f"minillama, {dtype}": partial(_time_minillama, job, dtype)
                for dtype in ("int8", "fp32")
            }
            for dtype in ("int8", "float32"):
                implementations[f"CTranslate2, {dtype}"] = partial(
                    _time_ctranslate2, job, converted, dtype, _BATCH_HYPOTHESES // beams
                )
            yield Benchmark(f"{name}, {len(pairs):,} lines, beams={beams}", "s", implementations)


def _convert_model(directory: Path, output_directory: Path) -> str:
    from ctranslate2.converters import TransformersConverter

    return TransformersConverter(str(directory)).convert(str(output_directory))


def _load_translator(job: _Job) -> Translator:
    loaded = minillama.load(job.model_directory, device="cpu")
    assert loaded.template is not None
    parts = loaded.model, loaded.tokenizer, loaded.device, loaded.template
    return Translator(*parts, max_new_tokens=job.max_new_tokens)


def _time_minillama(job: _Job, dtype: str, timer: Timer) -> None:
    model = minillama.load(job.model_directory, device="cpu", dtype=dtype)
    options: dict[str, Any] = {
        "beams": job.beams,
        "max_new_tokens": job.max_new_tokens,
        "split_sentences": False,
    }
    _time_calls(lambda lines: model.translate(lines, *job.direction, **options), job, timer)


def _time_ctranslate2(job: _Job, converted: str, dtype: str, batch_size: int, timer: Timer) -> None:
    """Time length-sorted batches, with minillama's tokenizer and output length limits."""
    from ctranslate2 import Generator

    generator = Generator(converted, compute_type=dtype, intra_threads=torch.get_num_threads())
    translator = _load_translator(job)
    tokens = {token_id: token for token, token_id in translator.tokenizer.vocab.items()}

    def translate_lines(lines: list[str]) -> list[str]:
        prompts, outputs = list(translator.encode_prompts(lines, job.direction)), [""] * len(lines)
        order = sorted(range(len(lines)), key=lambda index: len(prompts[index]))
        for batch in batched((i for i in order if translator.fits_context(prompts[i])), batch_size):
            results = generator.generate_batch(
                [[tokens[token_id] for token_id in prompts[index]] for index in batch],
                beam_size=job.beams,
                max_length=max(translator.get_token_limit(lines[i], prompts[i]) for i in batch),
                include_prompt_in_result=False,
            )
            for index, result in zip(batch, results, strict=True):
                outputs[index] = translator.tokenizer.decode(result.sequences_ids[0])
        return outputs

    _time_calls(translate_lines, job, timer)


def _time_calls(translate: Callable[[list[str]], list[str]], job: _Job, timer: Timer) -> None:
    sources, references = map(list, zip(*job.pairs, strict=True))
    if job.max_new_tokens is None:
        scores = score_outputs(sources, references, translate(sources), job.direction[1])
        print(f"chrF {scores['chrf']:.1f}", file=sys.stderr)
    else:
        translate(sources[:8])
    timer.record_iteration(0)
    timer.repeat_call(partial(translate, sources))
