"""Sample records and helpers that several data tests use."""

import csv
import io
import json
from pathlib import Path

from minillama.config_loading import load_config
from minillama.data.corpus import prepare_corpus
from minillama.data.discovery import Source
from minillama.data.readers import read_chunks
from minillama.data.readers.source_file import SourceFile

TEXTS = ["One, two; three.", '"Yes," she said.', "한국어 문장입니다.", "Tiếng Việt", "NA"]
SCORES = [7.5, 9, 8.25, 7, 10]
RECORDS = [
    {"id": n, "text": text, "score": score}
    for n, (text, score) in enumerate([*zip(TEXTS, SCORES, strict=True), ("Poor.", 6.5)])
]


def format_csv(records=RECORDS, header=("id", "text", "score"), **dialect):
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n", **dialect).writerows(
        [header, *(record.values() for record in records)]
    )
    return stream.getvalue()


FILES = {
    "a.csv": format_csv(),
    "a.tsv": "id\ttext\tscore\n"
    + "".join("{id}\t{text}\t{score}\n".format(**record) for record in RECORDS),
    "a.jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
    "a.json": json.dumps(RECORDS, indent=1, ensure_ascii=False) + "\n",
}


def iterate_file(path, train=None, **settings):
    """Yield a file's records as the reader gives them, before cleaning."""
    config = load_config({"sources": {"s": {"files": str(path), **settings}}, "train": train or {}})
    ((_, (file,)),) = Source("s", config).inputs
    for chunk in read_chunks([SourceFile(file, "s", config.sources["s"])], lambda _: None, True):
        texts = chunk().texts
        yield from zip(*texts, strict=True) if texts[1:] else texts[0]


def parse_file(path, content, **settings):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(iterate_file(path, **settings))


def read_case(name, **settings):
    return list(iterate_file(Path(__file__).parents[1] / "cases" / name, **settings))


def generate_pairs(language, numbers):
    return [(f"한국어 문장 {n}", f"{language} sentence {n}") for n in numbers]


def get_removal_counts(counts):
    return {reason: count for reason, count in counts["removed"].items() if count}


def prepare_with_overrides(config, *overrides, tokenizer=None):
    return prepare_corpus(load_config(config, overrides), tokenizer)
