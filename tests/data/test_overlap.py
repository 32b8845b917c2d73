import random

import pytest

from minillama.data import shingles
from minillama.data.overlap import TextIndex
from minillama.data.text_edits import merge_edits, write_edited_text

ALPHABETS = ["abcdefghijklmnop    \n", "的一是不了人我在有他这中大来上", "аБвГдеёжз🦙 "]


def write_records(path, records):
    path.write_bytes("".join(f"\0{record}" for record in records).encode())
    return path


@pytest.mark.parametrize("alphabet", ALPHABETS)
@pytest.mark.parametrize("sampling_rate", [1, 4])
def test_copies_are_found_across_wrapping_and_blocks(
    tmp_path, monkeypatch, alphabet, sampling_rate
):
    monkeypatch.setattr(shingles, "_BLOCK_BYTES", 700)
    monkeypatch.setattr(shingles, "_MAX_BLOCK_BYTES", 6000)
    rng = random.Random(0)

    def generate_text(length):
        return "x" + "".join(rng.choices(alphabet, k=length)) + "x"

    unseen, copies = ([generate_text(400) for _ in range(20)] for _ in range(2))
    stock_phrase = generate_text(20)
    training = "".join(copy.replace(" ", "\n") + generate_text(300) for copy in copies)
    trained = write_records(tmp_path / "0-0-train.txt", [training + stock_phrase, "Emma\nOlivia"])
    records = [*copies[:10], *map(str.__add__, unseen[:10], copies[10:]), "OLIVIA", "Oliver"]
    records += [text + stock_phrase for text in unseen[10:]]
    held_out = write_records(tmp_path / "0-0-validation.txt", records)

    found = TextIndex.build([held_out], sampling_rate).select_found([trained])
    edits = merge_edits([{held_out.name: [(*span, None) for span in found.find_copies(held_out)]}])
    write_edited_text(tmp_path / "edited", tmp_path, edits)
    remaining = (tmp_path / "edited" / held_out.name).read_bytes().decode().split("\0")[1:]
    assert remaining[10:] == records[21:]
    for actual, expected in zip(remaining[:10], unseen[:10], strict=True):
        assert abs(len(actual) - len(expected)) <= (8 if sampling_rate == 1 else 40)
        assert actual[:350] == expected[:350]


def test_merged_edits_cover_the_union_of_their_spans():
    rng = random.Random(0)
    for _ in range(200):
        starts = [rng.randrange(50) for _ in range(8)]
        edits = [(s, s + rng.randint(1, 9), rng.choice([None, "test"])) for s in starts]
        merged = merge_edits([{"a": edits[:4]}, {"a": edits[4:]}])["a"]
        covered = [offset for start, end, _ in merged for offset in range(start, end)]
        assert covered == sorted({x for start, end, _ in edits for x in range(start, end)})
