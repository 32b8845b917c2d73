import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    SHARED_DATA_DIRECTORY,
    assert_matches_uninterrupted_run,
    build_fine_tuning_config,
    build_pairs_config,
    generate_story,
    needs_real_text,
    read_log,
    run_command,
    train_until,
    write_config,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

import minillama
from minillama import UserError
from minillama.config_loading import load_config
from minillama.data.batching import IGNORE_INDEX
from minillama.data.tokenization import read_documents
from minillama.tokenizer import Tokenizer
from minillama.training.preparation import prepare_run


def configure_sft(config, records, directory, **train):
    path = directory / "examples.jsonl"
    path.write_text("".join(f"{json.dumps({'prompt': p, 'response': r})}\n" for p, r in records))
    config["sources"] = {"examples": {"files": str(path)}}
    config["data"], config["samples"] = {"validation": 0}, {"max_new_tokens": 4}
    config["train"] |= {"task": "sft"} | train
    return config


def extract_examples(prepared):
    """Return an epoch's examples as (prompt ids, target ids), read back from its batches."""
    batch, examples = prepared.mixture.get_batch(0, prepared.mixture.sequences_per_epoch), []
    for inputs, targets, segments in zip(*batch, strict=True):
        assert (targets[segments == 0] == IGNORE_INDEX).all()
        for segment in range(1, segments.max() + 1):
            ids, labels = inputs[segments == segment], targets[segments == segment]
            target = labels[labels != IGNORE_INDEX].tolist()
            prompt_length = len(ids) - len(target) + 1
            assert (labels[: prompt_length - 1] == IGNORE_INDEX).all()
            assert ids[prompt_length:].tolist() == target[:-1]
            examples.append((ids[:prompt_length].tolist(), target))
    return examples


def test_sft_loss_covers_response_tokens_and_eos(config, tmp_path):
    config["tokenizer"]["vocab_size"] = 258
    configure_sft(
        config, [("abc", "xy")], tmp_path, template="{prompt}", steps=1, batch_size=1, lr=1e-12
    )
    run = minillama.train(config).run_dir
    language_model = minillama.load(run, device="cpu")
    ids = torch.tensor([*language_model.tokenizer.encode("abcxy"), language_model.tokenizer.eos_id])
    expected = F.cross_entropy(language_model.model(ids[None, :-1])[0, 2:], ids[3:])
    assert read_log(run)[0]["tokens"] == 3
    assert read_log(run)[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("template", ["{prompt}", "Q: {prompt} ", "{{{prompt}}}\n[eos]"])
@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_training_token_ids_match_inference_and_transformers(config, tmp_path, template, kind):
    records = [
        ("The ba", "ker sees"),
        ("The fox ", "greets"),
        ("고양", "이"),
        ("a [eos]", "b [eos]"),
    ]
    records += [
        (line[:9], line[9:20]) for line in dict.fromkeys(generate_story(0).split("\n")) if line[20:]
    ]
    config["tokenizer"] |= {"kind": kind, "vocab_size": 340}
    config["model"]["max_seq_len"] = 48
    configure_sft(config, records, tmp_path, template=template, steps=1)
    model_dir = minillama.train(config).model_dir
    language_model, reference_tokenizer = (
        minillama.load(model_dir),
        AutoTokenizer.from_pretrained(model_dir),
    )
    saved = json.loads((model_dir / "config.json").read_text())["prompt_template"]["text"]
    examples = extract_examples(prepare_run(config))
    for prompt, response in records[:4]:
        (ids,) = language_model.tokenizer.encode_prompts([language_model.format_prompt(prompt)])
        assert ids == reference_tokenizer(saved.format(prompt=prompt.strip())).input_ids
        (target,) = [target for prompt_ids, target in examples if prompt_ids == ids][:1]
        assert target.index(language_model.tokenizer.eos_id) == len(target) - 1
        assert (
            language_model.tokenizer.decode(ids + target)
            == language_model.format_prompt(prompt) + response
        )


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_template_fields_give_same_ids_in_training_and_inference(config, tmp_path, capsys, kind):
    template = "{task} [{from}] {input}\n"
    records = [
        {"task": "Say", "from": "a b" * (n % 2), "input": f"{n}" * (n % 3), "output": "ok"}
        for n in range(20)
    ]
    config["tokenizer"] |= {"kind": kind}
    configure_sft(config, [], tmp_path, template=template, steps=1)
    (tmp_path / "examples.jsonl").write_text("\n".join(map(json.dumps, records)))
    model_dir = minillama.train(config).model_dir
    model = minillama.load(model_dir)
    texts = [
        model.format_prompt("Say", fields={"from": r["from"], "input": r["input"]}) for r in records
    ]
    assert texts == [template.format_map(record) for record in records]
    trained = {tuple(ids) for ids, _ in extract_examples(prepare_run(config))}
    assert trained == set(map(tuple, model.tokenizer.encode_prompts(texts)))
    assert not any(
        "\ufdd0" in model.tokenizer.decode([i]) for i in range(model.tokenizer.vocab_size)
    )
    assert "**{'task': 'Hello.', 'from': '', 'input': ''}" in (model_dir / "README.md").read_text()

    options = {"temperature": 0, "max_new_tokens": 4}
    expected = model.generate(texts[1], raw=True, **options)
    assert model.generate("Say", fields={"from": "a b", "input": "1"}, **options) == expected
    arguments = ["--field=from=a b", "--field=input=1", "--temperature=0", "--max-new-tokens=4"]
    output = run_command(capsys, "generate", "Say", f"--model={model_dir}", *arguments).out
    assert output.startswith(texts[1])
    with pytest.raises(UserError, match="no field 'topic', only task, from, input"):
        model.generate("Say", fields={"topic": "a"})


def test_generation_stops_when_eos_is_also_pad(config, tmp_path):
    definition = Tokenizer.train([generate_story(0)], 300).definition.replace("[pad]", "[other]")
    (tmp_path / "tokenizer.json").write_bytes(definition.encode())
    config["tokenizer"] = {"path": str(tmp_path / "tokenizer.json")}
    records = [("The fox", "sees the owl"), ("The river", "no"), ("café", "The sailor\ngreets")]
    run = minillama.train(configure_sft(config, records, tmp_path, steps=80, lr=1e-2)).run_dir
    language_model = minillama.load(run)
    assert language_model.tokenizer.pad_id == language_model.tokenizer.eos_id
    assert language_model.generate([prompt for prompt, _ in records], temperature=0) == [
        r for _, r in records
    ]
    assert language_model.generate("The fox\n", temperature=0, raw=True) == "sees the owl"
    with pytest.raises(UserError, match="shares a context of 32"):
        language_model.generate("?" * 40)


def test_examples_longer_than_context_are_dropped_and_counted(config, tmp_path):
    config["tokenizer"]["vocab_size"] = 258
    records = [("a" * 29, "b"), ("a" * 30, "b"), ("c" * 99, "d"), ("e", "f" * 99)]
    prepared = prepare_run(configure_sft(config, records, tmp_path))
    assert [len(prompt + target) for prompt, target in extract_examples(prepared)] == [32]
    assert (
        prepared.summary["examples"][0] | {"over_the_context": 3, "train": 1}
        == (prepared.summary["examples"][0])
    )
    with pytest.raises(UserError, match="all 3 training examples are longer than the context"):
        prepare_run(configure_sft(config, records[1:], tmp_path))


def test_shared_response_is_not_split_overlap(config, tmp_path):
    records = [(f"is {number} odd?", "yes" if number % 2 else "no") for number in range(400)]
    configure_sft(config, [*records, records[0], ("is 1 odd?", "it is")], tmp_path)["data"][
        "validation"
    ] = 0.2
    counts = prepare_run(config).summary["records"][0]
    assert counts["train"] + counts["validation"] == 401
    assert 50 < counts["validation"] < 110


def test_each_pair_is_an_example_in_each_direction(tmp_path):
    config = build_pairs_config(tmp_path, 300)
    config["data"]["validation"] = 0
    config["train"] |= {"task": "translate", "directions": ["en-ko", "ko-en", "ko-vi"]}
    prepared = prepare_run(config)
    decode = prepared.corpus.tokenizer.decode
    pairs = {
        other: [
            line.split("\t")
            for line in (tmp_path / f"ko-{other}.tsv").read_text("utf-8").splitlines()
        ]
        for other in ("en", "vi")
    }
    expected = [(f"{en}\nen-ko\n", ko) for ko, en in pairs["en"]]
    expected += [(f"{ko}\nko-{code}\n", text) for code in pairs for ko, text in pairs[code]]
    assert sorted((decode(p), decode(t)) for p, t in extract_examples(prepared)) == sorted(expected)


@needs_real_text
def test_real_pairs_pack_with_under_five_percent_padding(tmp_path):
    config = build_pairs_config(tmp_path, 1)
    source = {
        "files": str(SHARED_DATA_DIRECTORY / "parallel/tatoeba/kor.txt"),
        "format": "tsv",
        "columns": [0, 1],
    }
    config["sources"] = {"tatoeba": source | {"languages": ["en", "ko"]}}
    config["model"]["max_seq_len"], config["train"]["task"] = 128, "translate"
    mixture = prepare_run(config).mixture
    assert (mixture.get_batch(0, mixture.sequences_per_epoch).segments == 0).mean() < 0.05


def test_fine_tuning_inherits_base_splits(tmp_path):
    base = build_pairs_config(tmp_path)
    base["data"] = {"validation": 0.005, "test": 0.02}
    minillama.train(base, ["train.steps=1"])
    training_texts = {
        text
        for part in prepare_run(base).corpus.parts["train"]
        for text in read_documents(part.text)
    }
    # Without model.init, this source would be split by its English side, with other fractions.
    source = {"files": base["sources"]["en"]["files"], "languages": ["en", "ko"], "columns": [1, 0]}
    parts = prepare_run(
        build_fine_tuning_config(base) | {"sources": {"reversed": source}}
    ).corpus.parts
    held_out = [
        pair for p in parts["validation"] + parts["test"] for pair in p.examples.pairs.read()
    ]
    assert len(held_out) > 40
    assert not {text for pair in held_out for text in pair} & training_texts


def test_fine_tuning_updates_all_weights_with_new_schedule(translator_runs):
    base, tuned = (minillama.load(run, device="cpu").model.state_dict() for run in translator_runs)
    assert not any(torch.equal(base[name], tuned[name]) for name in base)
    first = read_log(translator_runs[1], required_key="lr")[0]
    assert (first["step"], first["lr"]) == (1, pytest.approx(1e-4))
    prompts = {
        entry["prompt"].split("\n")[1] for entry in read_log(translator_runs[1], "samples.jsonl")
    }
    assert prompts == {"ko-en", "en-ko", "ko-vi", "vi-ko"}


def test_fine_tuning_resume_is_bit_identical(tmp_path):
    base = build_pairs_config(tmp_path, 300)
    minillama.train(base, ["train.steps=1"])
    config = build_fine_tuning_config(base, eval_every=4)
    train_until(5, config)
    with pytest.raises(UserError, match=r"train\.template was"):
        minillama.train(config, ["train.template={target_language} {source}"])
    minillama.train(config)
    assert_matches_uninterrupted_run(config)


def test_example_validation_loss_matches_transformers(translator_runs):
    run = translator_runs[1]
    model, tokenizer = (
        auto_class.from_pretrained(run / "model")
        for auto_class in (AutoModelForCausalLM, AutoTokenizer)
    )
    losses = []
    for part in prepare_run(run / "config.toml").corpus.parts["validation"]:
        for source, target in part.examples.pairs.read():
            prompt = tokenizer(f"{source}\n{'-'.join(part.examples.pairs.direction)}\n").input_ids
            ids = torch.tensor(prompt + tokenizer(target).input_ids + [tokenizer.eos_token_id])
            logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
            losses += F.cross_entropy(logits, ids[len(prompt) :], reduction="none").tolist()
    assert model.config.training_state["val_loss"] == pytest.approx(np.mean(losses), rel=1e-3)


def test_prepare_show_marks_loss_tokens(config, tmp_path, capsys):
    path = write_config(
        configure_sft(config, [("one", "un"), ("three", "trois")], tmp_path), tmp_path / "c"
    )
    printed = run_command(capsys, "prepare", "--config", path, "--show", 1).out
    assert "one\n⟦un⟨[eos]⟩⟧" in printed
    assert "three\n⟦trois⟨[eos]⟩⟧" in printed


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.directions=en-vi"], "have ko-en, en-ko, ko-vi, vi-ko, and not en-vi"),
        (["train.template={source}"], "must contain {target_language}"),
        (["train.template=no text"], "must contain {source}"),
        (["train.template={source.__class__}"], "but not {source.__class__}"),
        (["train.template={source"], "train.template"),
        ([r"train.template={source}\n{target_language}"], r"the literal characters \n"),
        (["train.task=sft"], "takes two columns"),
        (["sources.mono.files=a.txt"], "needs its two languages"),
        (["train.task=pretrain"], "applies only to"),
    ],
)
def test_invalid_task_config_is_refused(overrides, message):
    with pytest.raises(UserError) as raised:
        load_config("dmtllm-translate", overrides)
    assert message in str(raised.value)


def test_two_stage_configs_share_sources():
    for name in ("dmtllm", "pairs"):
        base, tuned = load_config(f"{name}-base"), load_config(f"{name}-translate")
        assert (base.sources, Path(base.run.dir)) == (tuned.sources, Path(tuned.model.init))


def test_base_training_split_is_not_held_out_by_default(tmp_path, capsys):
    base = build_pairs_config(tmp_path)
    minillama.train(base, ["train.steps=1", "data.test=0"])
    assert prepare_run(build_fine_tuning_config(base)).corpus.parts["test"] == []
    assert "warning" not in capsys.readouterr().err
    standalone = shutil.copytree(tmp_path / "runs/base/model", tmp_path / "standalone")
    prepare_run(build_fine_tuning_config(base), ["data.test=0.01", f"model.init={standalone}"])
    assert "did not hold out this run's validation" in capsys.readouterr().err
