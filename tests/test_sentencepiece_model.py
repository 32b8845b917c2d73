import io
import json
import random
import sys
import unicodedata
from pathlib import Path

import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from support import (
    SHARED_DATA_DIRECTORY,
    build_tiny_model,
    generate_random_text,
    generate_story,
    needs_real_text,
    train_until,
)
from transformers import AutoTokenizer

import minillama
from minillama import UserError, sentencepiece_model
from minillama.config import TokenizerConfig
from minillama.formats.model_config import load_tokenizer
from minillama.formats.model_directory import save_model

TIED_MODEL = Path(__file__).parent / "cases" / "tied-spaces.model"  # runs of spaces, as in Llama 2
rng = random.Random(0)
TRAINING_TEXTS = [
    *generate_story(0).split("\n\n"),
    *(generate_random_text(rng) for _ in range(300)),
    "aaaaaaa ....... " * 50,
]
TEST_TEXTS = [
    *(generate_random_text(rng) for _ in range(500)),
    *("a" * n + " " * n + "." * n for n in range(20)),
    "<s> <0x41> <unk> <pad>",
    "never seen: ∀ж∃",
]


def train_model(texts=TRAINING_TEXTS, **settings):
    return sentencepiece_model.train(iter(texts), TokenizerConfig(**{"vocab_size": 500} | settings))


def assert_same_ids(serialized, texts):
    reference = sentencepiece.SentencePieceProcessor(model_proto=serialized)
    tokenizer = sentencepiece_model.convert(serialized, {})
    assert tokenizer.vocab_size == len(reference)
    assert tokenizer.encode_batch(texts) == reference.encode(texts)
    return tokenizer


def test_trained_model_matches_sentencepiece_and_round_trips():
    tokenizer = assert_same_ids(train_model(coverage=0.99), TEST_TEXTS)
    for text in [*TEST_TEXTS, "a\n\nb  c\tㅋㅋ m² "]:
        assert tokenizer.decode(tokenizer.encode(text)) == text
        assert "".join(tokenizer.decode_stream(tokenizer.encode(text))) == text


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "bpe"},
        {"model_type": "bpe", "byte_fallback": True, "add_dummy_prefix": False},
        {
            "model_type": "bpe",
            "user_defined_symbols": ["[eos]", "42"],
            "split_by_whitespace": False,
        },
        {"model_type": "unigram"},
        {"model_type": "unigram", "byte_fallback": True, "normalization_rule_name": "identity"},
    ],
)
def test_imported_model_matches_sentencepiece_ids(options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TRAINING_TEXTS),
        model_writer=model,
        vocab_size=450,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    # In a run such as "aaaaa", a unigram model's segmentations tie, and rounding breaks the tie.
    test_texts = (
        TEST_TEXTS[:500] + TEST_TEXTS[-2:] if options["model_type"] == "unigram" else TEST_TEXTS
    )
    if options == {"model_type": "unigram"}:
        # Text that matches a special token is split, which also splits a run of unknown tokens.
        test_texts = [text for text in test_texts if ">" not in text]
    assert_same_ids(model.getvalue(), test_texts)


@needs_real_text
def test_ids_match_on_real_text_in_four_languages():
    files = [
        *SHARED_DATA_DIRECTORY.glob("parallel/ntrex/*.txt"),
        SHARED_DATA_DIRECTORY / "romanian/novels/slavici_mara.txt",
    ]
    lines = [line for path in files for line in path.read_text("utf-8").splitlines()]
    lines = [unicodedata.normalize("NFC", line) for line in lines]
    assert_same_ids(train_model(lines[::2], vocab_size=6000), lines[1::2])


def test_special_ids_and_coverage_follow_config():
    tokenizer = sentencepiece_model.convert(
        train_model(special_ids={"pad_id": 3, "unk_id": 0, "bos_id": -1, "eos_id": 1}), {}
    )
    special_ids = (tokenizer.pad_id, tokenizer.unknown_id, tokenizer.bos_token, tokenizer.eos_id)
    assert special_ids == (3, 0, None, 1)
    for coverage, expected_in_vocab in [(1.0, True), (0.99, False)]:
        assert (
            "ж"
            in sentencepiece_model.convert(
                train_model([*TRAINING_TEXTS, "ж"], coverage=coverage), {}
            ).vocab
        ) == expected_in_vocab


def test_saved_tokenizer_ids_match_transformers(tmp_path):
    tokenizer = sentencepiece_model.convert(train_model(), {})
    save_model(tmp_path, build_tiny_model(vocab_size=tokenizer.vocab_size), tokenizer, {})
    reference = AutoTokenizer.from_pretrained(tmp_path)
    assert reference(TEST_TEXTS).input_ids == tokenizer.encode_batch(TEST_TEXTS)
    assert (reference.pad_token_id, reference.bos_token_id, reference.eos_token_id) == (0, 2, 3)


def test_training_accepts_10_kb_line_and_loading_needs_no_sentencepiece(
    config, text_file, monkeypatch
):
    text_file.write_text("zebra quagga " * 800)
    run = minillama.train(
        config, ["tokenizer.kind=sentencepiece", "sources.story.document=line", "data.validation=0"]
    ).run_dir
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    assert len(minillama.load(run).tokenizer.encode("zebra quagga")) == 2
    with pytest.raises(UserError, match=r"pip install -e .*\[sentencepiece\]"):
        train_model()


def test_train_with_imported_sentencepiece_model(config, tmp_path):
    path = tmp_path / "mine.model"
    path.write_bytes(b"something else")
    with pytest.raises(UserError, match=r"mine\.model is not a SentencePiece model"):
        minillama.train(config, [f"tokenizer.path={path}"])
    path.write_bytes(train_model())
    tokenizer = minillama.load(
        minillama.train(config, [f"tokenizer.path={path}"]).run_dir
    ).tokenizer
    assert tokenizer.encode("The fox") == sentencepiece.SentencePieceProcessor(str(path)).encode(
        "The fox"
    )


@pytest.mark.parametrize("seed", range(8))
def test_runs_with_tied_scores_match_sentencepiece(seed, capsys):
    rng, proto = random.Random(seed), ModelProto.FromString(TIED_MODEL.read_bytes())
    if seed:  # other lengths in another order, and runs of a second character
        pieces = [p for p in proto.pieces if not p.piece.startswith("▁▁")]
        runs = [c * n for c in "▁." for n in {2, *rng.sample(range(3, 17), rng.randint(1, 14))}]
        score = rng.choice([-1e9, -20.5, 1])
        pieces += [ModelProto.SentencePiece(piece=run, score=score) for run in runs]
        proto = ModelProto(
            pieces=pieces, trainer_spec=proto.trainer_spec, normalizer_spec=proto.normalizer_spec
        )
    texts = [f"{'.' * n}\n{' ' * n}The cat{' ' * n}" for n in range(50)]
    assert_same_ids(proto.SerializeToString(), texts)
    assert not capsys.readouterr().err


def test_ties_that_merge_ranks_cannot_express_are_reported(capsys):
    proto = ModelProto.FromString(TIED_MODEL.read_bytes())
    proto.pieces.extend(ModelProto.SentencePiece(piece=p, score=1) for p in ("xy", "yx"))
    sentencepiece_model.convert(proto.SerializeToString(), {})
    assert "'yx' and 'xy' have the same score" in capsys.readouterr().err


def test_run_resumes_with_merges_that_earlier_release_derived(config, text_file, monkeypatch):
    text_file.write_bytes(b"".join(b" " * (n % 9) + b"The cat %d\n" % n for n in range(300)))
    config["tokenizer"], config["train"]["steps"] = {"path": str(TIED_MODEL)}, 3
    derive_merges = sentencepiece_model.derive_merges
    with monkeypatch.context() as patch:  # 0.4.0 ranked shorter runs first
        patch.setattr(
            sentencepiece_model,
            "derive_merges",
            lambda scores: sorted(derive_merges(scores), key=lambda pair: len("".join(pair))),
        )
        train_until(1, config)
        expected = sentencepiece_model.convert(TIED_MODEL.read_bytes(), {})
    assert (
        expected.definition != sentencepiece_model.convert(TIED_MODEL.read_bytes(), {}).definition
    )
    assert (
        minillama.load(minillama.train(config).run_dir).tokenizer.definition == expected.definition
    )


@pytest.mark.parametrize("tokenizer_file", ["tokenizer.model", "tokenizer.json"])
@pytest.mark.parametrize("declared_in", ["added_tokens.json", "tokenizer_config.json"])
def test_added_tokens_are_loaded_and_match_transformers(tmp_path, tokenizer_file, declared_in):
    serialized = TIED_MODEL.read_bytes()
    definition = sentencepiece_model.convert(serialized, {}).definition.encode()
    (tmp_path / tokenizer_file).write_bytes(definition if "json" in tokenizer_file else serialized)
    ids = {"<think>": 350, "<|im_end|>": 351, "<pad>": 352}  # the last has no embedding
    files = {
        "config.json": {"model_type": "llama", "vocab_size": 352, "eos_token_id": 351},
        "tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer", "eos_token": "<|im_end|>"},
    }
    decoder = {str(i): {"content": text, "special": i > 350} for text, i in ids.items()}
    if declared_in in files:
        files[declared_in]["added_tokens_decoder"] = decoder
    for name, content in ({declared_in: ids} | files).items():
        (tmp_path / name).write_text(json.dumps(content))
    tokenizer, reference = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert (tokenizer.vocab_size, tokenizer.eos_id, reference.eos_token_id) == (352, 351, 351)
    assert tokenizer.encode("The cat<think>") == reference.encode(
        "The cat<think>", add_special_tokens=False
    )
    assert tokenizer.encode("The cat<think>")[-1] == 350
    assert 351 not in tokenizer.encode("<|im_end|>")


def test_added_token_with_unreachable_id_is_refused(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(TIED_MODEL.read_bytes())
    (tmp_path / "config.json").write_text('{"eos_token_id": 2}')
    (tmp_path / "added_tokens.json").write_text('{"<think>": 360}')
    with pytest.raises(UserError, match="'<think>' is declared with id 360, but has id 350"):
        load_tokenizer(tmp_path)


def test_too_small_vocab_size_error_reports_setting():
    with pytest.raises(UserError, match=r"tokenizer\.vocab_size"):
        train_model(vocab_size=260)
