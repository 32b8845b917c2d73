"""Every kind of saved model, loaded by transformers in a process without minillama."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from support import build_fine_tuning_config, build_pairs_config, skip_or_fail_in_ci

import minillama

TEXTS = ["red fox", "빨간 여우  [eos] </s> 🦙\n", "Việt , ok"]
SCRIPT = """
import json, os, sys, warnings
sys.modules["minillama"] = None
import torch, transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline
transformers.logging.disable_progress_bar()
results = []
for directory, prompts, snippets in json.load(sys.stdin):
    print("loading", file=sys.stderr)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    model = AutoModelForCausalLM.from_pretrained(directory)
    generator = pipeline("text-generation", directory, device="cpu")
    print("loaded", file=sys.stderr)
    ids = tokenizer(prompts).input_ids
    logits = model(torch.tensor(ids[:1])).logits.tolist()
    options = dict(do_sample=False, max_new_tokens=10, clean_up_tokenization_spaces=False)
    text = generator(prompts[0], **options)
    results.append([ids, logits, text[0]["generated_text"]])
    os.chdir(directory)
    sys.path.insert(0, directory)
    for snippet in snippets:
        exec(snippet, {})
print(json.dumps([transformers.__version__, results]))
"""


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory):
    directories = []
    for kind, tied in [
        ("bpe", True),
        ("bpe", False),
        ("sentencepiece", True),
        ("sentencepiece", False),
    ]:
        base = build_pairs_config(tmp_path_factory.mktemp("model"), 300)
        base["tokenizer"] |= {"kind": kind, "vocab_size": 360}
        base["model"] |= {"tie_embeddings": tied, "rope_theta": 500_000.0, "norm_eps": 1e-3}
        base["train"] |= {"steps": 20, "lr": 1e-2}
        directories += [
            minillama.train(config).model_dir for config in (base, build_fine_tuning_config(base))
        ]
    return directories


@pytest.mark.parametrize("version", ["5", pytest.param("4", marks=pytest.mark.slow)])
@torch.no_grad()
def test_transformers_loads_without_warnings_and_matches_outputs(
    model_directories, tmp_path, version
):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    if version == "4":
        install = [sys.executable, "-m", "pip", "install", "--target", tmp_path, "transformers<5"]
        if subprocess.run(install, capture_output=True).returncode:
            skip_or_fail_in_ci("pip cannot install transformers 4")
        environment["PYTHONPATH"] = str(tmp_path)
    models, jobs = [minillama.load(directory, device="cpu") for directory in model_directories], []
    for directory, model in zip(model_directories, models, strict=True):
        direction = {"source": "en", "target": "ko"} if model.template else {}
        snippets = re.findall(
            r"```python\n(.*?)```", (directory / "README.md").read_text(), re.DOTALL
        )
        assert len(snippets) == 2
        jobs.append(
            [str(directory), [model.format_prompt(t, **direction) for t in TEXTS], snippets]
        )
    process = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", SCRIPT],
        input=json.dumps(jobs),
        capture_output=True,
        encoding="utf-8",
        env=environment,
    )
    assert process.returncode == 0, process.stderr
    # transformers 4 always prints its device.
    assert process.stderr.replace("Device set to use cpu\n", "").count("loading\nloaded") == 8, (
        process.stderr
    )
    loaded_version, results = json.loads(process.stdout.splitlines()[-1])
    assert loaded_version.startswith(version)
    for model, (_, prompts, _), (ids, logits, text) in zip(models, jobs, results, strict=True):
        assert ids == model.tokenizer.encode_prompts(prompts)
        actual = model.model(torch.tensor(ids[:1]))
        torch.testing.assert_close(actual, torch.tensor(logits), rtol=0, atol=1e-4)
        assert text == prompts[0] + model.generate(prompts[0], temperature=0, max_new_tokens=10)


def test_model_card_describes_run_and_omits_paths(model_directories):
    card = ModelCard.load(model_directories[1] / "README.md")
    assert (card.data.language, card.data.library_name) == (["ko", "en", "vi"], "transformers")
    state = json.loads((model_directories[1] / "config.json").read_text())["training_state"]
    for expected in [
        "`en` to `ko`",
        "| hidden_dim | 64 |",
        "| ko | 600 |",
        f"{state['val_loss']:.6g}",
    ]:
        assert expected in card.text
    for name in ("README.md", "config.json"):
        assert model_directories[1].parents[2].name not in (model_directories[1] / name).read_text()


def test_ctranslate2_converts_a_translator_and_gives_its_translations(translator_runs, tmp_path):
    import ctranslate2
    from transformers import AutoTokenizer

    directory = translator_runs[1] / "model"
    ctranslate2.converters.TransformersConverter(str(directory)).convert(
        str(tmp_path / "converted")
    )
    generator, model = ctranslate2.Generator(str(tmp_path / "converted")), minillama.load(directory)
    tokenizer, sources = AutoTokenizer.from_pretrained(directory), ["red fox", "owl sees baker"]
    prompts = [tokenizer.tokenize(f"{source}\nen-ko\n") for source in sources]
    results = generator.generate_batch(prompts, include_prompt_in_result=False)
    assert [tokenizer.decode(r.sequences_ids[0]) for r in results] == model.translate(sources, "en")
