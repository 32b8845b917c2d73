"""BLEU and chrF, from sacrebleu, and counts of empty, copied and truncated outputs."""

import re
from collections.abc import Sequence
from typing import Any

from minillama.console import create_progress_bar
from minillama.errors import import_extra
from minillama.evaluation.results import sample_evenly
from minillama.inference.translation import Translator
from minillama.template import Direction, normalise_text

# These languages do not delimit words with spaces. Korean does, but it attaches particles to
# words, so the default 13a tokenizer finds few exact matches.
_BLEU_TOKENIZERS = {"zh": "zh", "zho": "zh"} | dict.fromkeys(
    ["ko", "kor", "ja", "jpn", "th", "tha", "km", "khm", "lo", "lao", "my", "mya"], "char"
)


def score_outputs(
    sources: Sequence[str], references: Sequence[str], outputs: Sequence[str], language: str
) -> dict[str, Any]:
    """Score `outputs` in `language`, after Unicode and whitespace normalisation."""
    metrics = import_extra("sacrebleu.metrics", "translate")
    sources, references, outputs = (
        [" ".join(normalise_text(text, {}).split()) for text in texts]
        for texts in (sources, references, outputs)
    )
    tokenize = _BLEU_TOKENIZERS.get(re.split("[-_]", language.lower())[0], "13a")
    bleu, chrf = metrics.BLEU(tokenize=tokenize, force=True), metrics.CHRF()
    lines = zip(sources, references, outputs, strict=True)
    return {
        "lines": len(outputs),
        "bleu": bleu.corpus_score(outputs, [references]).score,
        "chrf": chrf.corpus_score(outputs, [references]).score,
        "empty": outputs.count(""),
        "copied": sum(output == source != reference for source, reference, output in lines),
        "bleu_signature": str(bleu.get_signature()),
        "chrf_signature": str(chrf.get_signature()),
    }


def score_translator(
    translator: Translator,
    pairs: Sequence[tuple[str, str]],
    direction: Direction,
    example_count: int,
) -> dict[str, Any]:
    """Translate and score `pairs`. A source that exceeds the context gets an empty output."""
    sources = [source for source, _ in pairs]
    references = [normalise_text(text, translator.template.character_map) for _, text in pairs]
    fits_context = list(map(translator.fits_context, translator.encode_prompts(sources, direction)))
    lines = [source if fits else "" for source, fits in zip(sources, fits_context, strict=True)]
    bar = create_progress_bar("translating", total=len(lines), unit="line", leave=False, delay=1)
    with bar:
        translations = translator.translate(lines, direction, bar.update)
    outputs = [translation.text for translation in translations]
    return {
        "direction": "-".join(direction),
        "beams": translator.beams,
        **score_outputs(sources, references, outputs, direction[1]),
        "unfinished": sum(not translation.finished for translation in translations),
        "too_long": fits_context.count(False),
        "examples": [
            {"source": sources[index], "reference": references[index], "output": outputs[index]}
            for index in sample_evenly(len(pairs), example_count)
        ],
    }
