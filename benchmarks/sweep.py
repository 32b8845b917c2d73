"""Train with the automatic settings, and then with each of them changed, in the same time.

    python -m benchmarks.sweep 'gutenberg/*.txt' --minutes 1
    python -m benchmarks.sweep book.txt --minutes 5 --bytes 30e3 --keys train.lr model.hidden_dim

Each of `--keys` is halved and doubled, except that the shape grows or shrinks by a third. The other
settings are left automatic, so they adapt. Every command has empty caches, and is scored on text
that was set aside first.
"""

import argparse
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from benchmarks.scored_text import measure_command, set_text_aside

_KEYS = (
    *("tokenizer.vocab_size", "model.hidden_dim", "model.num_layers", "model.max_seq_len"),
    *("model.tie_embeddings", "model.dropout", "train.batch_size", "train.lr"),
    *("train.weight_decay", "train.token_noise", "train.token_split", "train.softmax_samples"),
)


def list_neighbours(key: str, value: Any) -> list[object]:
    if isinstance(value, bool):
        return [str(not value).lower()]
    if key in ("model.hidden_dim", "model.num_layers"):
        unit = 32 if key == "model.hidden_dim" else 1
        change = unit * max(1, round(value / unit / 3))
        return [size for size in (value - change, value + change) if size]
    if isinstance(value, float):
        return [value / 2, value * 2] if value else [0.05]
    smallest = 258 if key == "tokenizer.vocab_size" else 1  # the bytes and two special tokens
    return [max(smallest, value // 2), value * 2] if value else []


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.sweep",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add = parser.add_argument
    add("paths", nargs="+", help="the text")
    add("--minutes", type=float, required=True, help="of each run")
    add("--keys", nargs="+", default=_KEYS, help="the settings to change (default: twelve)")
    add("--bytes", type=float, help="train on only this much of the text")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        text = set_text_aside(args.paths, Path(directory), args.bytes)
        arguments = [text.training_directory, "--minutes", args.minutes]
        automatic = measure_command(arguments, text)
        settings = tomllib.loads(automatic.config_file.read_text(encoding="utf-8"))
        # An lr with no optimizer would turn the automatic settings off.
        arguments.append(f"train.optimizer={settings['train']['optimizer']}")
        print("| change | from | bits per byte | against automatic |\n|---|---|---|---|")
        print(f"| none | | {automatic.bits_per_byte:.4f} | |", flush=True)
        for key in args.keys:
            table, name = key.split(".")
            for value in list_neighbours(key, chosen := settings[table][name]):
                score = measure_command([*arguments, f"{key}={value}"], text).bits_per_byte
                change = score / automatic.bits_per_byte - 1
                print(f"| {key}={value} | {chosen} | {score:.4f} | {change:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
