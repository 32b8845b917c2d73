import json
import random
import tracemalloc
from collections import Counter
from itertools import repeat

import pytest
from support import SHARED_DATA_DIRECTORY, generate_story, needs_real_text

from minillama.data.readers.gutenberg import strip_boilerplate

START, END = (
    f"*** {word} OF THE PROJECT GUTENBERG EBOOK A TALE ***\n" for word in ("START", "END")
)
LICENCE = (
    "\nUpdated editions will replace the previous one.\n\n"
    + "No warranty.\n" * 1400
    + "subscribe to our email newsletter to hear about new\neBooks.\n"
)


def format_book(body, title="A TALE", licence="The licence\n"):
    return (
        "The Project Gutenberg eBook of A Tale\nTerms of use\n"
        f"*** START OF THE PROJECT GUTENBERG EBOOK {title} ***\n\n"
        f"Produced by volunteers\n\n{body}\n\nEnd of Project Gutenberg's A Tale\n\n"
        f"*** END OF THE PROJECT GUTENBERG EBOOK {title} ***\n{licence}"
    )


def strip_text(text, block_size=1 << 20):
    blocks = (text[start : start + block_size] for start in range(0, len(text), block_size))
    return "".join(strip_boilerplate(blocks, Counter()))


def test_each_body_is_preserved():
    volumes = "One.\n\nEnd of Project Gutenberg's first volume\n\n" + "Two.\n" * 200
    assert strip_text(format_book(volumes)) == volumes
    assert strip_text(format_book("One.\n\nTwo.", "A LONG\nTITLE")) == "One.\n\nTwo.\n"
    assert strip_text(format_book("One.") + format_book("Two.")) == "One.\n\nTwo.\n"


def test_text_around_books_is_preserved_at_any_block_size():
    rng = random.Random(0)
    stories = [generate_story(n, count).strip() + "\n" for n, count in enumerate([1, 100, 4000])]
    for _ in range(20):
        parts, expected = [], []
        for _ in range(rng.randint(1, 4)):
            other, body = rng.choice(["", *stories]), rng.choice(stories[1:])
            book = rng.choice(
                [format_book(body), format_book(body, licence=LICENCE), START + body + END]
            )
            parts += [other, rng.choice(["", "\ufeff"]), book]
            expected += [other, body]
        text = "".join([*parts, stories[0]])
        actual = strip_text(text, rng.choice([3000, 50_000, 1 << 20]))
        assert actual == "\n".join(filter(None, [*expected, stories[0]]))


@pytest.mark.parametrize(
    "text",
    [
        "Project Gutenberg's volunteers type books.\n\nThe Project Gutenberg eBook of Emma is one.",
        f"Project Gutenberg's books are between\n\n{START}\nand\n\n{END}\nwith a licence.\n\n\n",
        f'def strip(text):\n    """Remove all before\n\n    {START}    """\n' + "    pass\n" * 5000,
        f"MARKERS = {[START, END]}\n",
        "Both\nEnd of Project Gutenberg's Emma\nand\n*END*THE SMALL PRINT!\nare old markers.",
    ],
    ids=range(5),
)
def test_text_that_mentions_the_markers_is_unchanged(text):
    assert strip_text(text) == text


RECENT_HEADER = "Project Gutenberg's Emma, by Jane Austen\n\nThis eBook is for the use of anyone\n"
OLD_HEADER = "The Project Gutenberg Etext of Oz\n\nCopyright laws are changing\n"
SMALL_PRINT = "***START**THE SMALL PRINT!\nNo warranty.\n*END*THE SMALL PRINT!\n"


@pytest.mark.parametrize(
    ("truncated_header", "line_count", "header"),
    [
        (RECENT_HEADER, 1, RECENT_HEADER + START),
        (RECENT_HEADER, 1, OLD_HEADER + SMALL_PRINT),
        (RECENT_HEADER, 150, RECENT_HEADER + START),
        (RECENT_HEADER, 150, START),
        (OLD_HEADER, 150, OLD_HEADER + START),
        (OLD_HEADER, 1000, OLD_HEADER * 2 + SMALL_PRINT),
    ],
    ids=range(6),
)
def test_text_after_a_header_with_no_marker_is_preserved(truncated_header, line_count, header):
    kept, body = truncated_header + "A line of a novel.\n" * line_count, "A tale.\n" * 300
    assert strip_text(kept + header + body + END) == f"{kept}\n{body}"


def test_memory_does_not_grow_with_the_text():
    block = format_book("A line of the book.\n" * 2000)
    tracemalloc.start()
    char_count = sum(map(len, strip_boilerplate(repeat(block, 60), Counter())))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert char_count == 60 * 40_001 - 1
    assert peak < char_count / 3


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_removed_bytes_are_counted(read_records, name):
    text = "A novel.\n\n" + format_book("A tale.", licence=LICENCE)
    [document] = read_records(
        name, text if name == "a.txt" else json.dumps(text.replace("\n", "\r\n"))
    )
    assert document.rstrip() == "A novel.\n\nA tale."
    removed = read_records.counts["changes"]["boilerplate_bytes_removed"]
    assert removed == pytest.approx(len(text) - len(document), abs=5)


@needs_real_text
def test_real_books_joined_with_other_text_give_each_body():
    paths = [
        *sorted(SHARED_DATA_DIRECTORY.glob("gutenberg-odd/*.txt")),
        *(SHARED_DATA_DIRECTORY / "gutenberg" / f"{n}.txt" for n in ("tom_sawyer", "frankenstein")),
    ]
    books = [path.read_text("latin-1" if path.stem == "candide" else "utf-8") for path in paths]
    bodies = list(map(strip_text, books))
    assert strip_text("".join(books), 100_000) == "\n".join(bodies)
    note = "Project Gutenberg's next book is good.\n"
    assert strip_text(note.join(["", *books, ""])) == f"\n{note}\n".join(["", *bodies, ""])[1:-1]
