"""The command `cache`."""

from argparse import ArgumentParser, Namespace


def add_cache_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "path",
        nargs="?",
        metavar="PATH",
        help="a run, a config or a directory (default: the caches of runs/ and compiled kernels)",
    )
    add("--clear", action="store_true", help="delete every entry that no running process uses")
    add(
        "--keep-downloads",
        action="store_true",
        help="with --clear, keep the downloads and the copies of Python objects",
    )


def run_cache(args: Namespace) -> None:
    """Print the size of the cache, or clear it."""
    from tqdm import tqdm

    from minillama.console import log_message, print_result
    from minillama.data.cache_management import (
        clear_cache,
        count_python_records,
        find_caches,
        measure_cache,
    )

    def format_size(byte_count: int) -> str:
        return tqdm.format_sizeof(byte_count, "B") if byte_count else "0B"

    for root in find_caches(args.path):
        total_bytes = sum(usage.byte_count for usage in measure_cache(root))
        copy_count = count_python_records(root)
        if args.clear and (in_use_count := clear_cache(root, args.keep_downloads)):
            log_message(f"note: kept {in_use_count} entries that are in use, and any downloads")
        if deleted_count := copy_count - count_python_records(root):
            log_message(
                f"warning: deleted the only cached copy of {deleted_count:,} Python objects. A run "
                "that used one needs it passed again. --keep-downloads keeps such copies."
            )
        usages = list(measure_cache(root))
        remaining_bytes = sum(usage.byte_count for usage in usages)
        deleted = f" ({format_size(total_bytes - remaining_bytes)} deleted)" if args.clear else ""
        print_result(f"{root}: {format_size(remaining_bytes)}{deleted}")
        for directory, entry_count, byte_count in usages:
            print_result(
                f"  {directory.name:<12}{format_size(byte_count):>8}  entries: {entry_count}"
            )
