"""Compare a run that is doubled in place with one that was planned at that length.

    python -m benchmarks.continuation --config books --steps 500 sources.books.files='books/*.txt'

Under WSD, "before decay" is the alternative that was rejected: to go back to the step at which the
decay began, and to add as many steps from there. That equals a planned run of that total.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import minillama
from minillama.cli.arguments import add_config_arguments, parse_config_arguments
from minillama.config_loading import load_config
from minillama.console import format_table, suppress_messages


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.continuation", description=__doc__)
    add_config_arguments(parser)
    parser.add_argument("--steps", type=int, required=True, help="before doubling")
    parser.add_argument("--seeds", type=int, default=2, help="how many (default: 2)")
    args = parser.parse_intermixed_args()
    config, given_overrides = parse_config_arguments(args)
    train, steps = load_config(config, given_overrides).train, args.steps
    runs = [("planned", "a", 2 * steps), ("half", "b", steps), ("doubled", "b", 2 * steps)]
    if train.schedule == "wsd":
        runs.append(("before decay", "c", round((2 - train.decay_fraction) * steps)))

    scores: dict[str, list[float]] = {name: [] for name, *_ in runs}
    with tempfile.TemporaryDirectory() as directory, suppress_messages():
        for seed in range(args.seeds):
            for name, run_name, total in runs:
                overrides = [*given_overrides, f"train.steps={total}", f"run.seed={seed}"]
                overrides.append(f"run.dir={Path(directory, f'{run_name}-{seed}')}")
                result = minillama.train(config, overrides)
                scores[name].append(result.best["val_bits_per_byte"])
    planned = statistics.mean(scores["planned"])
    rows = [
        {
            "run": name,
            "bits_per_byte": " ".join(f"{value:.4f}" for value in values),
            "against_planned": f"{statistics.mean(values) / planned - 1:+.2%}",
        }
        for name, values in scores.items()
    ]
    print(format_table(rows))


if __name__ == "__main__":
    main()
