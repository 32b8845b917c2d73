"""The same as `minillama train`. See `python train.py --help`."""

import sys

from minillama.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
