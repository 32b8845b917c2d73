from data.helpers import generate_pairs, get_removal_counts
from support import decode_documents, generate_story, prepare_sources

from minillama.data.splitting import SPLITS


def test_length_limits_and_deduplication_apply_to_whole_files(write_records, tmp_path):
    repetitive = ["the same line"] * 2000
    files = [
        write_records("a.txt", repetitive),
        write_records("copy.txt", repetitive),
        write_records("short.txt", ["Hi"]),
        write_records("long.txt", [generate_story(0)]),
    ]
    corpus = prepare_sources(
        tmp_path, {"s": {"files": files, "min_chars": 5000, "max_chars": 30_000}}
    )
    assert decode_documents(corpus, "s") == ["the same line\n" * 2000]
    assert get_removal_counts(corpus.counts[0]).keys() == {"duplicate", "too_short", "too_long"}


def test_explicit_splits_unfiltered_and_overlap_removed_from_training(write_records, tmp_path):
    test = [*generate_pairs("en", [1, 2]), ("다른 문장", "en sentence 3"), ("OK", "OK")]
    source = {
        "files": write_records("a.tsv", generate_pairs("en", range(100))),
        "validation_files": write_records("v.tsv", generate_pairs("en", [4, 500])),
        "test_files": write_records("t.tsv", test),
        "languages": ["ko", "en"],
    }
    corpus = prepare_sources(tmp_path, {"s": source}, "data.validation=0.3")
    assert decode_documents(corpus, "s/en", "test") == [english for _, english in test]
    assert get_removal_counts(corpus.counts[0]) == {"held_out_overlap": 4}
    assert [corpus.counts[0][split] for split in SPLITS] == [96, 2, 4]


def test_held_out_lines_removed_from_training_document(write_records, tmp_path):
    lines = [f"This is line number {n} of the book." for n in range(400)]
    corpus = prepare_sources(
        tmp_path,
        {
            "s": {
                "files": write_records("a.txt", lines),
                "validation_files": write_records("v.txt", lines[150:160]),
            }
        },
    )
    assert "".join(decode_documents(corpus, "s")).splitlines() == lines[:150] + lines[160:]
    assert corpus.counts[0]["held_out_lines_removed"] == 10
