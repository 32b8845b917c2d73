import csv
import io
import random

import pytest
from data.helpers import (
    RECORDS,
    TEXTS,
    format_csv,
    parse_file,
    read_case,
)
from support import (
    decode_documents,
    prepare_sources,
)

from minillama import UserError, text_files


@pytest.mark.parametrize(
    "content",
    [
        f"Fables, second batch\n,,\n{format_csv()},,\n",
        f"sep=;\n{format_csv(delimiter=';')};;\n",
        format_csv(
            [record | {"score": str(record["score"]).replace(".", ",")} for record in RECORDS],
            delimiter=";",
        ),
        format_csv(
            [record | {"score": str(record["score"]).replace(".", ",")} for record in RECORDS]
        ),
        format_csv(quoting=csv.QUOTE_ALL).replace("\n", ",,\n"),
    ],
    ids=["title", "semicolons", "decimal-commas", "quoted-decimal-commas", "empty-columns"],
)
def test_csv_spreadsheet_dialects_give_identical_records(read_records, content):
    assert read_records("a.csv", content, min_scores={"score": 7}) == TEXTS


def test_single_column_csv_preserves_commas(read_records):
    assert read_records("a.csv", 'text\nOne, two\n"a ""b"""\n') == ["One, two", 'a "b"']


def test_tsv_unclosed_quote_does_not_merge_records(read_records):
    records = [(f"문장 {n}", '"opens a quote' if n == 2 else f"Line {n}") for n in range(1, 6)]
    assert (
        read_records(
            "a.tsv", "".join(f"{ko}\t{en}\n" for ko, en in records), languages=["ko", "en"]
        )
        == records
    )


@pytest.mark.parametrize("record", ['강\t"The river ""flows""."', '"강"\t"The river"'])
def test_spreadsheet_quoted_tsv_requires_quoting_setting(tmp_path, record):
    (tmp_path / "a.tsv").write_bytes(record.encode())
    source = {"files": str(tmp_path / "a.tsv"), "languages": ["ko", "en"]}
    with pytest.raises(UserError, match=r"sources\.a\.quoting=true"):
        prepare_sources(tmp_path, {"a": source})
    texts = decode_documents(prepare_sources(tmp_path, {"a": source | {"quoting": True}}))
    assert texts in (["강", 'The river "flows".'], ["강", "The river"])


KO_EN = {"languages": ["ko", "en"]}
PAIRS = [(f"{n}번째 문장입니다.", f"This is sentence {n}.") for n in range(12)]


def format_table(header, row, separator=","):
    rows = [row.format(n=n, ko=ko, en=en) for n, (ko, en) in enumerate(PAIRS)]
    return "\n".join([header, *rows]).replace(",", separator)


def test_header_labels_the_languages():
    pairs = read_case("index-column-pairs/pairs.csv", languages=["en", "ko"])
    assert len(pairs) == 30 and pairs[0] == ("The cat sleeps.", "고양이가 잔다.")
    pairs = read_case("header-language-codes/pairs.tsv", languages=["ro", "en"])
    assert len(pairs) == 30 and pairs[1] == ("Vulpea vede podul.", "The fox sees the bridge.")
    pairs = read_case("header-language-codes/named-header.csv", languages=["en", "fr"])
    assert len(pairs) == 2 and pairs[0] == ("Open the file.", "Ouvrez le fichier.")


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{ko},{en}"),
        ("My pairs", "{ko},{en}"),
        ("My pairs,\n,", "{ko},{en}"),
        ("", "{ko},{en},CC-BY #{n}"),
        ("id,en-US,ko_KR", "{n},{en},{ko}"),
        ("Pairs, batch 2\nEnglish (US), Korean text", "{en},{ko}"),
        ("English,Korean\nko,en", "{ko},{en}"),
        ("source_en,target_ko", "{en},{ko}"),
        ("en_id,ko_id,en_text,ko_text", "{n},9{n},{en},{ko}"),
        ("English,한국어", "{en},{ko}\nEnglish,한국어"),
    ],
)
def test_table_forms_give_identical_pairs(tmp_path, header, row, separator):
    path = tmp_path / ("a.tsv" if separator == "\t" else "a.csv")
    assert parse_file(path, format_table(header, row, separator), **KO_EN) == PAIRS


@pytest.mark.parametrize(
    ("header", "row", "columns"),
    [
        ("source,target", "{en},{ko}", ["target", "source"]),
        ("Englisch,Koreanisch", "{en},{ko}", ["Koreanisch", "Englisch"]),
        ("en,kr", "{en},{ko}", ["kr", "en"]),
        ("en-US,en-GB,ko", "{en},a,{ko}", ["ko", "en-US"]),
        ("id,src,tgt", "{n},{en},{ko}", [2, 1]),
        ("", "{n},{ko},{en}", [1, 2]),
        ("", "{ko},doc_{n},{en}", [0, 2]),
        ("", "eng,kor,{en},{ko}", [3, 2]),
        ("", "news,{ko},{en}", [1, 2]),
        *(
            (f"en_{name},ko_{name},source,target", "{n},9{n},{en},{ko}", ["target", "source"])
            for name in ("id", "no", "hash", "index", "score")
        ),
    ],
)
def test_ambiguous_table_shows_its_first_line(tmp_path, header, row, columns):
    content = format_table(header, row)
    with pytest.raises(UserError, match=r"a\.csv, line [12]: .*sources\.s\.columns") as error:
        parse_file(tmp_path / "a.csv", content, **KO_EN)
    assert all(repr(cell) in str(error.value) for cell in content.strip().split("\n")[0].split(","))
    assert parse_file(tmp_path / "a.csv", content, columns=columns, **KO_EN) == PAIRS


@pytest.mark.parametrize("key", ["menu.item.{}", "open_{}", "open{}", "menu-{}", "menu/{}"])
def test_headerless_table_with_a_key_column_is_rejected(tmp_path, key):
    rows = [
        f"{key.format(letter)},{ko},{en}"
        for letter, (ko, en) in zip("ABCDEFGHIJKL", PAIRS, strict=True)
    ]
    with pytest.raises(UserError, match=rf"line 1: '{key.format('A')}', .*sources\.s\.columns"):
        parse_file(tmp_path / "a.csv", "\n".join(rows), **KO_EN)


def test_glossary_with_a_third_column_is_not_rejected(tmp_path):
    content = "물,water,noun\n엑스선,X-ray,noun\n가다,go,verb\n"
    expected = [("물", "water"), ("엑스선", "X-ray"), ("가다", "go")]
    assert parse_file(tmp_path / "a.csv", content, **KO_EN) == expected


def test_region_may_repeat_its_language(tmp_path):
    content = "nb_NO,id_ID\nVann,Air\n"
    assert parse_file(tmp_path / "a.csv", content, languages=["id", "no"]) == [("Air", "Vann")]


@pytest.mark.parametrize("row", ['"1","Hello."', '"He said "hi" to me"'])
def test_invalid_quoting_advises_a_remedy_that_suits_the_header(tmp_path, row):
    with pytest.raises(UserError, match=r"line 2: .*closing quote.*write\.csv") as error:
        parse_file(tmp_path / "a.csv", f'"text"\n{row}\n')
    assert "\x1f" not in str(error.value) and "quoting=" not in str(error.value)
    with pytest.raises(UserError, match="quoting=false"):
        parse_file(tmp_path / "a.csv", f"text\n{row}\n")
    assert parse_file(tmp_path / "a.csv", f"text\n{row}\n", quoting=False) == [row]


@pytest.mark.parametrize("first", [("Hi", "नमस्ते"), ("Text", "पाठ"), ("1", "एक"), ("It is", "है")])
def test_first_pair_of_words_is_not_a_header(tmp_path, first):
    pairs = [first, ("Water", "पानी"), ("Yes.", "हाँ।")]
    content = "\n".join(map("\t".join, pairs))
    assert parse_file(tmp_path / "a.tsv", content, languages=["en", "hi"]) == pairs


@pytest.mark.parametrize("block_chars", [500, 1 << 20])
def test_late_tsv_quoting_is_rejected(monkeypatch, block_chars):
    monkeypatch.setattr(text_files, "BLOCK_CHARS", block_chars)
    with pytest.raises(UserError, match=r"line 152: .*quoting=true"):
        read_case("quoted-cells/late-quote.tsv", languages=["en", "fr"])
    pairs = read_case("quoted-cells/late-quote.tsv", languages=["en", "fr"], quoting=True)
    assert ('He said "stop" to me.', 'Il m\'a dit "stop".') in pairs


@pytest.mark.parametrize(
    "content",
    [
        'ko\ten\tn\n하나\t"One\nmore"\t1\n',
        '1\t"하나"\t"One"\n2\t"둘"\t"Two"\n',
        '하나\tOne\n둘\tTwo\n"네, 네"\t"Yes, yes"\n아니\t"No, no"\n',
    ],
)
def test_other_tsv_quoting_is_rejected(tmp_path, content):
    with pytest.raises(UserError, match="quoting=true"):
        parse_file(tmp_path / "a.tsv", content, **KO_EN)


def test_spaces_around_quoted_cells_are_ignored(tmp_path):
    pairs = read_case("quoted-cells/space-quote.csv", languages=["en", "fr"])
    assert pairs == [("Open the file.", "Ouvrez le fichier."), ("Thank you.", "Merci beaucoup.")]
    content = 'ko,en\n  a, "Hi" she said\n'
    assert parse_file(tmp_path / "a.csv", content, **KO_EN) == [("  a", ' "Hi" she said')]


def test_random_cells_round_trip_with_and_without_padding(tmp_path):
    rng, stream = random.Random(0), io.StringIO()
    pairs = [
        tuple("a".join("".join(rng.choices('", \n', k=4)) for _ in "12") for _ in "12")
        for _ in range(500)
    ]
    csv.writer(stream).writerows([("ko", "en"), *pairs])
    assert parse_file(tmp_path / "a.csv", stream.getvalue(), **KO_EN) == pairs
    padded = (" , ".join(f'"{cell.replace('"', '""')}"' for cell in pair) for pair in pairs)
    assert parse_file(tmp_path / "a.csv", "\n".join(["ko, en", *padded]), **KO_EN) == pairs
