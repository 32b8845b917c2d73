"""The same as `minillama generate`. See `python generate.py --help`."""

import sys

from minillama.cli import main

if __name__ == "__main__":
    sys.exit(main(["generate", *sys.argv[1:]]))
