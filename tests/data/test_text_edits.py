"""No held-out passage also occurs in training, and no stock phrase counts as a copy."""

import random
import re
import string
import textwrap

import pytest
from support import SHARED_DATA_DIRECTORY, decode_documents, needs_real_text, prepare_sources

ALPHABETS = {
    "latin": string.ascii_lowercase,
    "cyrillic": "абвгдежзиклмнопрстуßţ",
    "chinese": "的一是不了人我在有他这中大来上国个到说们",
}


def generate_text(seed, word_count, alphabet=string.ascii_lowercase):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices(alphabet, k=rng.randint(2, 8))) for _ in range(word_count))


def measure_leak(corpus, split="validation", unit=r"\w+", length=10):
    """Return the fraction of the held-out n-grams that occur in training."""

    def list_ngrams(split):
        units = [
            re.findall(unit, text.casefold()) for text in decode_documents(corpus, None, split)
        ]
        return [tuple(x[i : i + length]) for x in units for i in range(len(x) - length + 1)]

    trained, held_out = set(list_ngrams("train")), list_ngrams(split)
    return sum(ngram in trained for ngram in held_out) / len(held_out)


def write_files(directory, **texts):
    for name, text in texts.items():
        (directory / f"{name}.txt").write_bytes(text.encode())
    return [str(directory / f"{name}.txt") for name in texts]


@needs_real_text
@pytest.mark.parametrize(
    "edit",
    [
        lambda text: textwrap.fill(text, 55),
        lambda text: text.replace("\n", "  \n"),
        lambda text: text.replace("Van Helsing", "VAN HELSING").replace("Lucy", "LUCY"),
        lambda text: text.replace("Lucy", "Lucinda").replace("Mina", "Wilhelmina"),
        lambda text: text.replace('"', "“").replace("'", "’").replace("--", "—"),
        lambda text: re.sub(r"[^\w\s]", "", text).replace("\n", "\n> "),
    ],
    ids=["rewrapped", "trailing spaces", "recased", "renamed", "typeset", "unpunctuated"],
)
def test_copy_of_a_book_does_not_leak(tmp_path, edit):
    book = (SHARED_DATA_DIRECTORY / "gutenberg" / "dracula.txt").read_text("utf-8")[200_000:350_000]
    files = write_files(tmp_path, a=book, b=edit(book))
    corpus = prepare_sources(tmp_path, {"s": {"files": files}}, "data.validation=0.05")
    assert measure_leak(corpus) < 0.01
    assert corpus.count_tokens("train") > 1.6 * len(book)


@pytest.mark.parametrize("script", ALPHABETS)
@pytest.mark.parametrize("key", ["files", "validation_files", "test_files"])
def test_copy_in_any_script_does_not_leak(tmp_path, script, key):
    text = generate_text(0, 4000, ALPHABETS[script])
    text = text.replace(" ", "") if script == "chinese" else text
    copy = textwrap.fill(text[3000:9000].upper(), 37, subsequent_indent="\N{IDEOGRAPHIC SPACE}")
    original, other = write_files(tmp_path, a=textwrap.fill(text, 60), b=copy)
    source = {"files": [original, other]} if key == "files" else {"files": original, key: other}
    corpus = prepare_sources(tmp_path, {"s": source}, f"data.validation={0.3 * (key == 'files')}")
    split = "test" if key == "test_files" else "validation"
    assert measure_leak(corpus, split, r"\S", 40) < 0.01
    assert 0 < corpus.counts[0]["changes"]["copied_bytes_removed"] < 1.6 * len(copy.encode())


def test_frequent_copies_of_whole_passages_do_not_leak(tmp_path):
    copies = {f"w{width}": textwrap.fill(generate_text(0, 3000), width) for width in range(50, 65)}
    sources = {"s": {"files": write_files(tmp_path, **copies)}}
    assert measure_leak(prepare_sources(tmp_path, sources, "data.validation=0.01")) < 0.01


def test_held_out_sentence_is_cut_out_of_a_paragraph_but_a_short_one_matches_only_whole(tmp_path):
    before, sentence, after = (generate_text(seed, 12) for seed in range(3))
    lines = [f"{before} {sentence.title()} {after}", "He said good morning.", "GOOD  MORNING."]
    train, test = write_files(tmp_path, a="\n".join(lines), b=f"{sentence}\nGood morning.")
    source = {"files": train, "test_files": test, "document": "line"}
    corpus = prepare_sources(tmp_path, {"s": source})
    assert list(map(str.strip, decode_documents(corpus))) == [before, after, lines[1]]


def test_boilerplate_and_stock_phrases_are_not_copies(tmp_path):
    header, phrase = generate_text(0, 60), generate_text(1, 12)
    lines = [f"{header} {generate_text(seed, 4)}" for seed in range(2, 100)]
    lines += [
        f"{generate_text(n, 40)} {phrase} {generate_text(n + 50, 40)}" for n in range(100, 108)
    ]
    source = {"files": write_files(tmp_path, a="\n".join(lines)), "document": "line"}
    corpus = prepare_sources(tmp_path, {"s": source}, "data.validation=0.3")
    held_out = decode_documents(corpus, split="validation")
    assert any(phrase in text for text in held_out) and any(header in text for text in held_out)
    assert sorted(decode_documents(corpus) + held_out) == sorted(lines)


def test_pair_that_nearly_repeats_a_test_sentence_is_removed_whole(tmp_path):
    sentences = [generate_text(seed, 14) for seed in range(8)]
    pairs = [f"{sentences[index]}\t{sentences[index + 4]}" for index in range(4)]
    train, test = write_files(tmp_path, a="\n".join(pairs), b=f"x y z\t{sentences[5].upper()}!")
    source = {"files": train, "test_files": test, "languages": ["ko", "en"], "format": "tsv"}
    overrides = ["train.task=translate", "model.max_seq_len=512"]
    corpus = prepare_sources(tmp_path, {"s": source}, *overrides)
    kept = [set(pair) for pair in corpus.parts["train"][0].examples.pairs.read()]
    assert kept == [set(pairs[index].split("\t")) for index in (0, 2, 3)]
    assert [(c["train"], c["removed"]["held_out_overlap"]) for c in corpus.counts] == [(3, 1)] * 2


@pytest.mark.parametrize("seed", range(3))
def test_each_source_has_held_out_text(tmp_path, seed):
    texts = {"novel": generate_text(seed, 40_000), "note": generate_text(seed + 3, 300), "m": "Hm."}
    novel, note, monitor = write_files(tmp_path, **texts)
    sources = {"a": {"files": novel}, "b": {"files": note}, "c": {"validation_files": monitor}}
    corpus = prepare_sources(tmp_path, sources, "data.validation=0.01")
    assert [part.source for part in corpus.parts["validation"]] == ["a", "b", "c"]
    assert [part.source for part in corpus.parts["train"]] == ["a", "b"]


@pytest.mark.parametrize("document", ["file", "line"])
def test_near_duplicates_are_removed_on_request(tmp_path, document):
    originals = [generate_text(seed, 1500 if document == "file" else 100) for seed in range(6)]
    copies = [f"Preface. {text.upper()[:-20]}" for text in originals[:3]]
    relative = originals[3][: len(originals[3]) // 3] + generate_text(9, len(originals[3]) // 9)
    texts = [*originals, *copies, relative]
    contents = texts if document == "file" else ["\n".join(texts)]
    files = write_files(tmp_path, **{f"{index:02}": text for index, text in enumerate(contents)})
    sources = {"s": {"files": files, "document": document}}
    assert len(decode_documents(prepare_sources(tmp_path, sources))) == len(texts)
    corpus = prepare_sources(tmp_path, sources, "data.near_duplicate_threshold=0.8")
    assert list(map(str.strip, decode_documents(corpus))) == [*originals, relative]
    assert corpus.counts[0]["removed"]["near_duplicate"] >= 3
