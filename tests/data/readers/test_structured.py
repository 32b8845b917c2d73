import gzip
import io
import json
import random
import tracemalloc

import pandas
import pyarrow
import pyarrow.parquet
import pytest
from data.helpers import RECORDS, TEXTS, iterate_file, parse_file, read_case
from support import generate_random_text

from minillama import UserError, text_files
from minillama.data.readers import structured


def test_parquet_selects_columns_by_name_index_and_path(read_records):
    stream = io.BytesIO()
    records = [
        record | {"translation": {"ko": f"문장 {record['id']}", "en": record["text"]}}
        for record in RECORDS
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), stream, row_group_size=2)
    assert read_records("a.parquet", stream.getvalue(), min_scores={"Score": 7}) == TEXTS
    assert read_records("a.parquet", stream.getvalue(), columns=1)[:5] == TEXTS
    pairs = read_records(
        "a.parquet",
        stream.getvalue(),
        columns=["translation.ko", "translation.en"],
        languages=["ko", "en"],
    )
    assert pairs[1] == ("문장 1", TEXTS[1])


@pytest.mark.parametrize("depth", [900, 9000, 30_000, 60_000, 500_000])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_deeply_nested_json_gives_short_error_with_location(read_records, name, depth):
    """Between the parser's recursion limit and `repr`'s, a value parses but cannot be printed."""
    lines = ['{"text": "a [ \\" ["}', '{"text": ' + "[" * depth + "]" * depth + "}"]
    content = "\n".join(lines) if name == "a.jsonl" else "[" + ",\n".join(lines) + "]"
    with pytest.raises(
        UserError, match=rf"{name}, (line|record) 2: .*(too deeply|expected text)"
    ) as error:
        read_records(name, content)
    assert len(str(error.value).partition(name)[2]) < 200


KO_EN, SFT = {"languages": ["ko", "en"]}, {"train": {"task": "sft"}}
PAIRS = [("하나", "One"), ("둘", "Two"), ("셋", "Three")]
PAIR_RECORDS = [{"en": en, "ko": ko} for ko, en in PAIRS]


def test_json_lines_named_json_with_translation_field():
    pairs = read_case("json-lines-named-json/train.json", languages=["ro", "en"])
    assert len(pairs) == 30 and pairs[1] == ("Vulpea vede podul.", "The fox sees the bridge.")


@pytest.mark.parametrize("columns", [[], ["ko", "en"], ["data.ko", "data.en"]])
def test_records_under_a_key(columns):
    pairs = read_case("records-under-a-key/pairs.json", columns=columns, **KO_EN)
    assert len(pairs) == 30 and pairs[0] == ("고양이가 잔다.", "The cat sleeps.")


@pytest.mark.parametrize(
    "content",
    [
        *(
            pandas.DataFrame(PAIR_RECORDS).to_json(orient=orient)
            for orient in ("columns", "index", "records", "split", "table")
        ),
        json.dumps(pandas.DataFrame(PAIR_RECORDS).to_dict("list")),
        json.dumps({"tags": ["a", "b"], "result": {"rows": PAIR_RECORDS}}, indent=1),
        json.dumps({"data": PAIRS}),
        json.dumps([["en", "ko"], *(pair[::-1] for pair in PAIRS)]),
        "\n".join(map(json.dumps, [["en", "ko"], *(pair[::-1] for pair in PAIRS)])),
        json.dumps({"range": "A1", "values": [["Korean", "English"], *PAIRS]}),
        json.dumps([["id", "English", "ko-KR"], *([0, en, ko] for ko, en in PAIRS)]),
        "".join(json.dumps(record, indent=1) for record in PAIR_RECORDS),
        "\n".join(map(json.dumps, PAIRS)),
        json.dumps([{"id": 0, "English": en, "kor_Hang": ko} for ko, en in PAIRS]),
        json.dumps([{"translation": {"en-US": en, "ko_KR": ko}} for ko, en in PAIRS]),
    ],
)
def test_json_layouts_give_identical_pairs(tmp_path, content):
    assert parse_file(tmp_path / "a.json", content, **KO_EN) == PAIRS


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        ([["source", "target"], *PAIRS], ["source", "target"]),
        ([["kr", "en"], *PAIRS], ["kr", "en"]),
        ([["ko", "en", *pair] for pair in PAIRS], [2, 3]),
    ],
)
def test_arrays_whose_header_omits_a_language_need_columns(tmp_path, rows, columns):
    with pytest.raises(UserError, match=r"no column 'ko' among .*sources\.s\.columns"):
        parse_file(tmp_path / "a.json", json.dumps(rows), **KO_EN)
    assert parse_file(tmp_path / "a.json", json.dumps(rows), columns=columns, **KO_EN) == PAIRS


@pytest.mark.parametrize("columns", [[], ["messages.text"]])
@pytest.mark.parametrize(
    ("first", "message"), [({"text": ["a", {}]}, "expected text"), ({"id": 0}, "no column 'text'")]
)
def test_malformed_first_record_under_a_key_is_reported(tmp_path, columns, first, message):
    content = json.dumps({"name": "a", "messages": [first, {"text": "b"}]})
    with pytest.raises(UserError, match=f"record 1: {message}"):
        parse_file(tmp_path / "a.json", content, columns=columns)
    assert parse_file(tmp_path / "a.json", content, columns=columns, skip_broken_rows=True) == ["b"]


def test_long_list_of_fields_ends_with_an_ellipsis(tmp_path):
    content = json.dumps({f"evaluation_score_{n}": n for n in range(30)})
    with pytest.raises(UserError, match=r"'evaluation_score_19', \.\.\."):
        parse_file(tmp_path / "a.jsonl", content)


def test_single_object_is_one_record(tmp_path):
    assert parse_file(tmp_path / "a.json", '{"text": "a", "notes": [{"text": "b"}]}') == ["a"]


def test_choice_of_lists_advises_a_path_that_works(tmp_path):
    content = json.dumps({"train": PAIR_RECORDS[:2], "test": PAIR_RECORDS[2:]})
    with pytest.raises(UserError, match=r"'train', 'test'.*columns=") as error:
        parse_file(tmp_path / "a.json", content, **KO_EN)
    columns = json.loads(str(error.value).rpartition("=")[2].rstrip("."))
    assert parse_file(tmp_path / "a.json", content, columns=columns, **KO_EN) == PAIRS[:2]


@pytest.mark.parametrize(
    ("name", "key", "field"),
    [("chat.jsonl", "messages", "content"), ("sharegpt.json", "conversations", "value")],
)
def test_paths_enter_lists(name, key, field):
    name, expected = f"chat-messages/{name}", ("The cat sleeps.", "고양이가 잔다.")
    with pytest.raises(UserError, match=rf"'{key}\.0\.{field}'.*columns") as error:
        read_case(name)
    assert "format" not in str(error.value)
    examples = read_case(name, columns=[f"{key}.0.{field}", f"{key}.-1.{field}"], **SFT)
    assert len(examples) == 30 and examples[0] == expected
    assert read_case(name, columns=f"{key}.{field}")[0] == "\n".join(expected)


@pytest.mark.parametrize("content", ['{"text": "a"}\n[\n', '{\n"a": [\n{"b": 1}]}', '[{"a": 1}]'])
def test_advised_format_does_not_advise_another(tmp_path, content):
    with pytest.raises(UserError, match='format="json"'):
        parse_file(tmp_path / "a.jsonl", content)
    with pytest.raises(UserError) as error:
        parse_file(tmp_path / "a.jsonl", content, format="json")
    assert ".format" not in str(error.value)


def test_number_is_its_text_as_written(tmp_path):
    examples = read_case("numeric-response/number-response.jsonl", **SFT)
    assert examples == [("2+2?", "4"), ("Is it?", "true")]
    texts = ["1.50", "1E3", "-0", "0", "false", "9" * 5000]
    lines = [f'{{"text": {text}}}' for text in texts]
    assert parse_file(tmp_path / "a.jsonl", "\n".join(lines)) == texts
    assert parse_file(tmp_path / "a.json", f"[{','.join(lines)}]") == texts


def test_decimal_setting_does_not_apply_to_json_numbers(read_records):
    content = '{"text": "a", "score": 1.5}\n{"text": "b", "score": 3}'
    assert read_records("a.jsonl", content, decimal=",", max_scores={"score": 2}) == ["a"]


def test_streamed_array_matches_json_module_at_any_block_size(tmp_path, monkeypatch):
    rng = random.Random(0)
    for block_chars in range(1, 40, 3):
        monkeypatch.setattr(text_files, "BLOCK_CHARS", block_chars + 5)
        records = [
            {"n": [rng.random(), None, True], "text": generate_random_text(rng)} for _ in range(20)
        ]
        content = json.dumps(records, indent=rng.choice([None, 2]))
        assert parse_file(tmp_path / "a.json", content) == [record["text"] for record in records]
        with pytest.raises(UserError, match="invalid JSON"):
            parse_file(tmp_path / "a.json", content[: rng.randrange(1, len(content))])


def test_json_array_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "BLOCK_CHARS", 10_000)
    path = tmp_path / "a.json.gz"
    path.write_bytes(gzip.compress(json.dumps([{"text": "a" * 4999}] * 3000, indent=1).encode(), 1))
    tracemalloc.start()
    try:
        assert sum(1 for _ in iterate_file(path)) == 3000
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_oversized_json_object_rejected_before_end_of_file(tmp_path, monkeypatch):
    monkeypatch.setattr(structured, "MAX_RECORD_BYTES", 1000)
    monkeypatch.setattr(structured, "MAX_JSON_VALUE_BYTES", 2_000_000)
    content = gzip.compress(json.dumps({"data": ["a" * 999] * 9000}).encode(), 1) + b"corrupt"
    with pytest.raises(UserError, match=r"a\.json\.gz.*limit is 2 MB\. Save it as JSON Lines"):
        parse_file(tmp_path / "a.json.gz", content)
