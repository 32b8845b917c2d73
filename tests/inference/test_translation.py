import json
import os
import shutil
from itertools import chain, cycle, product

import pytest
import torch
from support import build_tiny_model, generate_sentences, run_command, run_script

import minillama
from minillama import UserError
from minillama.device import select_device
from minillama.inference.batch_decoding import BatchDecoder
from minillama.inference.beam_search import beam_search
from minillama.inference.translation import Translator

EOS_ID = 0


def run_beam_search(model, prompts, max_lengths, beams, length_penalty=1.0, fixed_shapes=False):
    device = select_device("cpu", "fp32")
    device.fixed_shapes = fixed_shapes
    decoder = BatchDecoder(model, device, model.config["vocab_size"], prompts, max(max_lengths))
    return beam_search(decoder, max_lengths, [EOS_ID], beams, length_penalty)


@pytest.fixture(scope="module")
def translator(translator_runs):
    return minillama.load(translator_runs[1], device="cpu")


@pytest.mark.parametrize("length_penalty", [0, 1, 2])
@torch.no_grad()
def test_wide_beam_search_matches_exhaustive_search(length_penalty):
    model = build_tiny_model(vocab_size=4, tie_embeddings=False)
    prompts, max_lengths = [[1], [2, 3, 1], [3, 3], [1, 2, 2, 1, 3]], [5, 4, 5, 3]
    hypotheses = run_beam_search(model, prompts, max_lengths, 400, length_penalty)
    for prompt, max_length, best in zip(prompts, max_lengths, hypotheses, strict=True):
        scores = {}
        for tokens in (
            t for length in range(max_length) for t in product([1, 2, 3], repeat=length)
        ):
            ids = torch.tensor([*prompt, *tokens, EOS_ID])
            log_probs = model(ids[None, :-1])[0].log_softmax(-1).gather(1, ids[1:, None])
            scores[tokens] = (
                log_probs[len(prompt) - 1 :].sum().item() / (len(tokens) + 1) ** length_penalty
            )
        assert best.ids == max(scores, key=scores.get)
        assert best.compute_score(length_penalty) == pytest.approx(max(scores.values()), abs=1e-4)


@pytest.mark.parametrize("fixed_shapes", [False, True])
@pytest.mark.parametrize("beams", [1, 3])
def test_batched_beam_search_matches_unbatched(beams, fixed_shapes):
    model = build_tiny_model(vocab_size=30, max_seq_len=20, tie_embeddings=False)
    prompts = [torch.randint(1, 30, (length,)).tolist() for length in (1, 5, 17, 2, 9, 19)]
    max_lengths = [20 - len(prompt) for prompt in prompts]
    expected = [
        run_beam_search(model, [p], [n], beams)[0].ids
        for p, n in zip(prompts, max_lengths, strict=True)
    ]
    batched = run_beam_search(model, prompts, max_lengths, beams, fixed_shapes=fixed_shapes)
    assert [best.ids for best in batched] == expected


@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize(("source", "target"), [("ko", "en"), ("en", "ko"), ("vi", "ko")])
def test_translation_exact_match_exceeds_80_percent(translator, source, target, beams):
    records = generate_sentences(60, seed=1)
    translations = translator.translate(
        [record[source] for record in records], source, target, beams=beams
    )
    assert (
        sum(text == record[target] for text, record in zip(translations, records, strict=True)) > 48
    )


def test_generate_with_direction_matches_translate(translator):
    text = translator.generate("red fox", source="en", target="ko", temperature=0)
    assert text == translator.translate("red fox", "en") == "빨간 여우"


def test_translate_command_preserves_line_alignment(translator, translator_runs, tmp_path, capsys):
    lines = ["red fox sees owl", "", "owl\u2028river", "  ", "small\x85garden\x0c", "baker paints"]
    (tmp_path / "in.txt").write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    args = ["translate", "--model", translator_runs[1], "--from", "en", "--to", "ko"]
    run_command(capsys, *args, "--input", tmp_path / "in.txt", "--output", tmp_path / "out.txt")
    output = (tmp_path / "out.txt").read_bytes().decode()
    assert output.splitlines() == [translator.translate(line, "en") for line in lines]
    assert [bool(output.splitlines()[index]) for index in (0, 1, 3, 5)] == [
        True,
        False,
        False,
        True,
    ]
    assert run_command(capsys, *args, "red fox").out == "빨간 여우\n"
    piped = run_script("minillama/__main__.py", *args, input="\n".join(lines))
    assert piped.stdout == output


def test_translate_removes_generated_newlines(translator_runs):
    lm = minillama.load(translator_runs[1], device="cpu")
    with torch.no_grad():  # swap the LM head rows of " fox" and the newline token
        (fox,), (newline,) = (
            lm.tokenizer.encode(" fox"),
            lm.tokenizer.encode("\n"),
        )
        head = lm.model.lm_head.weight.clone()
        head[[fox, newline]] = head[[newline, fox]]
        lm.model.lm_head = torch.nn.Linear(*head.shape[::-1], bias=False)
        lm.model.lm_head.weight.copy_(head)
    assert "\n" in lm.generate("빨간 여우 강", source="ko", target="en", temperature=0)
    assert "\n" not in lm.translate("빨간 여우 강", "ko", "en")


def test_truncated_translation_logs_warning(translator, capsys):
    translations = translator.translate(["", "red fox sees owl"], "en", max_new_tokens=2)
    assert translations == ["", "빨간 여우"]
    assert "truncated at the token limit. Lines: 2\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--from", "en", "--to", "vi"], "not trained on en to vi"),
        (["--from", "ko"], "say which direction"),
        (["--from", "en", "--beams", "0"], "beams"),
    ],
)
def test_invalid_input_reports_error_and_preserves_output_file(
    translator_runs, tmp_path, capsys, args, message
):
    (tmp_path / "in.txt").write_text("red fox\n" + "owl " * 70)
    (tmp_path / "out.txt").write_text("existing content")
    files = ["--input", tmp_path / "in.txt", "--output", tmp_path / "out.txt", "--overwrite"]
    captured = run_command(
        capsys, "translate", "--model", translator_runs[1], *files, *args, status=2
    )
    assert message in captured.err
    assert (tmp_path / "out.txt").read_text() == "existing content"


def test_translate_with_base_model_raises(translator_runs):
    with pytest.raises(UserError, match="not trained to translate"):
        minillama.load(translator_runs[0]).translate("red fox", "en", "ko")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp949"])
def test_non_utf8_input_is_rejected(translator_runs, tmp_path, capsys, encoding):
    (tmp_path / "in.txt").write_bytes("fox\n여우\n".encode(encoding))
    args = ["--model", translator_runs[1], "--from", "en", "--input", tmp_path / "in.txt"]
    assert "not UTF-8" in run_command(capsys, "translate", *args, status=2).err


def test_generate_command_reads_prompts_file(trained_run, tmp_path, capsys):
    prompts = ["The fox", "", "The\u2028owl sees the"]
    (tmp_path / "prompts.txt").write_bytes("\n".join(prompts).encode())
    args = ["--model", trained_run, "--prompts", tmp_path / "prompts.txt", "--temperature", 0]
    records = list(map(json.loads, run_command(capsys, "generate", *args).out.splitlines()))
    lm = minillama.load(trained_run)
    expected = [(prompt, lm.generate(prompt, temperature=0)) for prompt in prompts]
    assert [(record["prompt"], record["text"]) for record in records] == expected


@pytest.mark.skipif(os.name != "posix", reason="needs links and named pipes")
def test_translate_command_writes_to_symlink_and_fifo(translator_runs, tmp_path, capsys):
    (tmp_path / "link").symlink_to(tmp_path / "file")
    os.mkfifo(tmp_path / "pipe")
    read_fd = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    for name in ("link", "pipe"):
        args = ["--model", translator_runs[1], "--from", "en", "--output", tmp_path / name]
        run_command(capsys, "translate", *args, "red fox")
    assert os.read(read_fd, 99) == (tmp_path / "file").read_bytes() == "빨간 여우\n".encode()
    os.close(read_fd)


def test_generate_rejects_very_long_prompt_without_encoding(translator, monkeypatch):
    def encode_short_texts(texts, *args):
        assert max(map(len, texts)) < 10_000
        return encode_batch(texts, *args)

    encode_batch = translator.tokenizer.encode_batch
    monkeypatch.setattr(translator.tokenizer, "encode_batch", encode_short_texts)
    with pytest.raises(UserError, match="has 2,000,000 characters, and shares a context"):
        translator.generate("owl " * 500_000, source="en")


@pytest.fixture
def translate_to(translator_runs, tmp_path, capsys):
    """Return a function that translates in.txt with a copy of the model, and returns stderr."""
    model_directory = shutil.copytree(translator_runs[1] / "model", tmp_path / "model")
    (tmp_path / "in.txt").write_text("red fox\n")
    args = ["--model", model_directory, "--from", "en", "--input", tmp_path / "in.txt", "--output"]
    return lambda *rest, status=0: run_command(capsys, "translate", *args, *rest, status=status).err


def test_existing_output_is_replaced_only_with_overwrite(translate_to, tmp_path):
    (output := tmp_path / "references.txt").write_text("references")
    assert "--overwrite" in translate_to(output, status=2)
    assert output.read_text() == "references"
    translate_to(output, "--overwrite")
    assert output.read_bytes().decode() == "빨간 여우\n"


@pytest.mark.parametrize("name", ["in.txt", "model/model.safetensors", "model/tokenizer.json"])
def test_input_and_model_files_are_refused_even_with_overwrite(translate_to, tmp_path, name):
    content = (tmp_path / name).read_bytes()
    assert "also an input" in translate_to(tmp_path / name, "--overwrite", status=2)
    assert (tmp_path / name).read_bytes() == content


def test_interrupted_translation_preserves_output_file(translate_to, tmp_path, monkeypatch):
    def search_once(self, prompts, limits):
        if calls:
            raise KeyboardInterrupt
        calls.append(prompts)
        return search(self, prompts, limits)

    calls, search = [], Translator._search
    monkeypatch.setattr(Translator, "_search", search_once)
    monkeypatch.setattr("minillama.inference.documents._LINES_PER_CHUNK", 1)
    (tmp_path / "in.txt").write_text("red fox\nowl\n")
    (output := tmp_path / "out.txt").write_text("existing content")
    translate_to(output, "--overwrite", status=130)
    assert output.read_text() == "existing content"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.txt", "model", "out.txt"]


@pytest.mark.skipif(os.name != "posix", reason="needs /dev/fd")
def test_translation_is_appended_to_log_behind_descriptor(translate_to, tmp_path):
    (tmp_path / "log").write_text("earlier\n")
    with (tmp_path / "log").open("ab") as log:
        translate_to(f"/dev/fd/{log.fileno()}")
    assert (tmp_path / "log").read_bytes().decode() == "earlier\n빨간 여우\n"


@pytest.mark.parametrize("beams", [1, 2])
def test_a_loop_is_stopped_and_kept_once_unless_the_source_repeats_too(translator, beams):
    tokenizer = translator.tokenizer
    model = build_tiny_model(vocab_size=tokenizer.vocab_size, max_seq_len=200).eval()
    start, phrase = tokenizer.encode("red"), tokenizer.encode(" fox sees owl")
    script = []

    def force_next_token(module, inputs, logits):
        logits[..., next(script[0])] += 100
        logits[..., tokenizer.stop_ids] = -100

    model.register_forward_hook(force_next_token)
    looping = Translator(model, tokenizer, translator.device, translator.template, beams, 1, 90)
    results = []
    for source in ("red fox", "owl " * 10):
        script[:] = [chain(start, cycle(phrase))]
        results += looping.translate([source], ("en", "ko"))
    assert results[0] == ("red fox sees owl", False, True)
    assert results[1].text.count("fox") > 8
    assert not results[1].looped
