"""Tests that run on each available backend. torch_xla is available if PJRT_DEVICE is set."""

import os
import shutil
import statistics

import numpy as np
import pytest
import torch
from support import (
    build_fine_tuning_config,
    build_pairs_config,
    build_tiny_model,
    count_compilations,
    generate_sentences,
    load_final_weights,
    read_log,
    take_step,
    train_until,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

import minillama
from minillama.config import TrainConfig
from minillama.data.batching import IGNORE_INDEX, Batch
from minillama.device import BACKENDS, Cpu, Device, select_device
from minillama.evaluation.evaluate import evaluate
from minillama.training.trainer import Trainer

needs_xla = pytest.mark.skipif(
    not BACKENDS["xla"].is_available(), reason=BACKENDS["xla"].requirement
)


@pytest.fixture(params=BACKENDS)
def backend(request, config):
    if not BACKENDS[request.param].is_available():
        pytest.skip(f"{request.param} is not available")
    config["run"]["device"] = request.param
    return request.param


def build_cpu_overrides(config, *overrides):
    """Return overrides for a CPU reference run with the same global batch size as `config`."""
    accumulation = select_device(config["run"]["device"]).chip_count
    run_dir = f"run.dir={config['run']['dir']}-cpu"
    return ["run.device=cpu", run_dir, f"train.accumulation={accumulation}", *overrides]


def read_losses(run_dir):
    return [entry.get("loss") or entry["val_loss"] for entry in read_log(run_dir)]


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-4), ("auto", 0.02), ("bf16", 0.02), ("fp16", 0.02)]
)
def test_training_loss_matches_cpu(config, backend, precision, tolerance):
    if backend in ("xla", "tpu") and precision == "fp16":
        pytest.skip(f"{backend} does not support fp16")
    reference = minillama.train(config, build_cpu_overrides(config))
    result = minillama.train(config, [f"run.precision={precision}"])
    assert read_losses(result.run_dir) == pytest.approx(
        read_losses(reference.run_dir), rel=tolerance
    )


def test_dropout_is_deterministic_with_resume_and_activation_checkpointing(config, backend):
    overrides = ["model.dropout=0.2", "train.checkpoint_every=6"]
    run_dir = minillama.train(config, overrides).run_dir
    expected = {name: weight.clone() for name, weight in load_final_weights(run_dir).items()}
    shutil.rmtree(run_dir / "checkpoints" / "step-12")
    minillama.train(config, [*overrides, "train.activation_checkpointing=true"])
    torch.testing.assert_close(load_final_weights(run_dir), expected, rtol=0, atol=1e-4)


def test_generation_matches_cpu(trained_run, backend):
    texts = [
        minillama.load(trained_run, device=name).generate("The", seed=0, max_new_tokens=40)
        for name in (backend, "cpu")
    ]
    assert texts[0] == texts[1]


def test_fine_tuning_matches_cpu_and_keeps_embeddings_tied(backend, tmp_path):
    base_config = build_pairs_config(tmp_path, 300)
    minillama.train(base_config, ["train.steps=1"])
    config = build_fine_tuning_config(base_config, optimizer="muon", eval_every=6)
    config["run"]["device"] = backend
    run_dir = minillama.train(config).run_dir
    reference = minillama.train(config, build_cpu_overrides(config)).run_dir
    assert read_losses(run_dir) == pytest.approx(read_losses(reference), rel=1e-3)
    assert "lm_head.weight" not in load_final_weights(run_dir)
    torch.testing.assert_close(
        load_final_weights(run_dir), load_final_weights(reference), rtol=0, atol=1e-3
    )


def test_checkpoint_resumes_across_devices(config, backend):
    reference = minillama.train(config, build_cpu_overrides(config)).run_dir
    train_until(3, config)
    train_until(7, config, "run.device=cpu")
    assert read_losses(minillama.train(config).run_dir) == pytest.approx(
        read_losses(reference), rel=1e-4
    )


@pytest.mark.parametrize("beams", [1, 3])
def test_translation_matches_cpu(translator_runs, backend, beams):
    lines = [record["en"] for record in generate_sentences(7, seed=1)]
    model, cpu_model = (
        minillama.load(translator_runs[1], device=name) for name in (backend, "cpu")
    )
    assert model.translate(lines, "en", beams=beams) == cpu_model.translate(
        lines, "en", beams=beams
    )


def test_evaluation_loss_matches_cpu(trained_run, backend):
    actual, expected = (
        evaluate(trained_run, device=name, memorisation=False) for name in (backend, "cpu")
    )
    assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-4)


def test_scores_and_embeddings_match_cpu(trained_run, backend):
    model, cpu_model = (minillama.load(trained_run, device=name) for name in (backend, "cpu"))
    texts = ["", "The fox", "The owl sees the river.", "The baker paints the fox. " * 12]
    for actual, expected in zip(model.score(texts), cpu_model.score(texts), strict=True):
        assert actual.log_probs == pytest.approx(expected.log_probs, abs=1e-3)
    torch.testing.assert_close(model.embed(texts), cpu_model.embed(texts), rtol=0, atol=1e-3)


def test_sampling_during_training_does_not_change_loss(config, backend):
    config["train"] |= {"optimizer": "muon", "steps": 9}
    config["run"]["precision"], config["samples"]["prompts"] = "auto", ["The", "The fox"]
    reference = minillama.train(config, [f"run.dir={config['run']['dir']}-reference"]).run_dir
    run_dir = minillama.train(config, ["train.checkpoint_every=3"]).run_dir
    assert read_losses(run_dir) == pytest.approx(read_losses(reference), rel=0.01)


def test_static_shape_decoding_matches_cpu(translator_runs, backend):
    model, cpu_model = (
        minillama.load(translator_runs[1], device=name) for name in (backend, "cpu")
    )
    if backend == "cpu":
        model.device.fixed_shapes = True
    lines = [record["en"] for record in generate_sentences(11, seed=2)]
    for beams in (1, 3):
        assert model.translate(lines, "en", beams=beams) == cpu_model.translate(
            lines, "en", beams=beams
        )
    model.tokenizer.stop_ids = cpu_model.tokenizer.stop_ids = []
    for prompts in (lines[0], lines[:3]):  # generation exceeds max_seq_len
        options = {"seed": 0, "max_new_tokens": 90, "raw": True}
        assert model.generate(prompts, **options) == cpu_model.generate(prompts, **options)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "int8"])
def test_low_precision_generation_follows_grammar(trained_run, backend, dtype):
    if backend in ("xla", "tpu") and dtype != "bf16":
        pytest.skip(f"{backend} supports only bf16 among these dtypes")
    model = minillama.load(trained_run, device=backend, dtype=dtype)
    words = model.generate("The fox sees", temperature=0, max_new_tokens=12).split()
    assert words[0] == "the"
    assert "The" in words


def build_packed_batch():
    ids = np.random.default_rng(0).integers(50, size=(32, 65))
    targets = np.where(ids[:, 1:] < 15, ids[:, 1:], IGNORE_INDEX)
    return Batch(ids[:, :-1].copy(), targets, np.tile(np.arange(64) // 20, (32, 1)))


def test_train_step_synchronizes_with_host_once(backend):
    read_devices = []

    class HostReadRecorder(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__"):
                read_devices.append(args[0].device)
            return func(*args, **kwargs or {})

    device = select_device(backend)
    if backend == "cpu":  # its own kernel reads the mask, which costs a CPU no synchronization
        device.eager_attention = None
    trainer = Trainer(build_tiny_model(), TrainConfig(batch_size=8), device)
    with HostReadRecorder():
        take_step(trainer, build_packed_batch())
    assert read_devices.count(trainer.model.lm_head.weight.device) == 1


def test_attention_is_causal_and_fused_in_training_and_decoding(backend, translator_runs):
    device = select_device(backend)
    assert device.is_attention_causal()
    if backend not in ("cpu", "cuda"):
        return  # sdpa_kernel has no effect on the other backends
    trainer = Trainer(build_tiny_model(), TrainConfig(), device)
    model = minillama.load(translator_runs[1], device=backend)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        for batch in (build_packed_batch(), build_packed_batch()._replace(segments=None)):
            assert take_step(trainer, batch).target_count == batch.num_targets
        for lines in (["red fox"], ["red fox", "small owl sees river"]):
            assert model.translate(lines, "en")[0] == "빨간 여우"


@needs_xla
def test_xla_training_does_not_recompile_on_variable_length_examples(tmp_path):
    config, counts = build_pairs_config(tmp_path), []
    config["run"]["device"], config["model"]["dropout"] = "xla", 0.1
    config["train"] |= {"task": "translate", "steps": 38, "accumulation": 2, "eval_every": 3}
    minillama.train(
        config, callbacks=[lambda e: "loss" in e and counts.append(count_compilations())]
    )
    assert counts[7] == counts[37] > 0


@needs_xla
def test_xla_sampled_softmax_matches_cpu(config, tmp_path):
    config["train"] |= {"steps": 4, "softmax_samples": 20, "token_noise": 0.1, "token_split": 0.1}
    config["train"]["split_batch"] = True  # the same batch on any number of chips
    runs = [
        minillama.train(config, {"run.device": kind, "run.dir": tmp_path / kind}).run_dir
        for kind in ("xla", "cpu")
    ]
    actual, expected = ([e["loss"] for e in read_log(run, required_key="lr")] for run in runs)
    assert actual == pytest.approx(expected, rel=1e-3)


@needs_xla
def test_xla_decoding_does_not_recompile(trained_run):
    model = minillama.load(trained_run, device="xla")
    counts = [count_compilations() for _ in model.stream("The", max_new_tokens=32, temperature=0)]
    assert len(counts) > 30
    assert counts[1] == counts[-1] > 0


@needs_xla
def test_xla_scoring_does_not_recompile_for_similar_lengths(trained_run):
    model, counts = minillama.load(trained_run, device="xla"), []
    for length in (17, 20, 23, 30):
        texts = ["x" * (length + extra) for extra in (0, 1, length % 2)]
        model.score(texts), model.embed(texts)
        counts.append(count_compilations())
    assert counts[0] == counts[-1] > 0


@needs_xla
def test_xla_multiplies_fp32_at_the_highest_precision():
    device = select_device("xla", "fp32")
    matrix = torch.ones(4, 4, device=device.torch)
    assert "highest" in device.xla._XLAC._get_xla_tensors_hlo([matrix @ matrix])


@needs_xla
def test_xla_timing_excludes_compilation_and_leaves_the_weights(config, monkeypatch):
    """Timing steps have a learning rate of 0, and the first two of them compile."""
    config["run"]["device"], counts, medians = "xla", [], []
    config["train"] = {"minutes": 60, "max_epochs": 0.1, "batch_size": 4, "lr": 1e-3}
    config["samples"]["prompts"] = []
    train, median = Trainer.train, statistics.median

    def count_after_each_step(trainer, steps):
        counts.clear()
        for result in train(trainer, steps):
            counts.append(count_compilations())
            yield result

    def record_median(durations):
        medians.append(counts[-len(durations) - 1 :])
        return median(durations)

    monkeypatch.setattr(Trainer, "train", count_after_each_step)
    monkeypatch.setattr("minillama.training.deadline._LONG_STEP_SECONDS", 0)  # a slow compiler
    monkeypatch.setattr(statistics, "median", record_median)
    run_dir = minillama.train(config).run_dir
    assert len(set(medians[0])) == 1
    assert all(weight.isfinite().all() for weight in load_final_weights(run_dir).values())


@needs_xla
def test_xla_shards_batch_across_devices():
    import torch_xla

    device = select_device("xla")
    assert device.chip_count == int(os.environ.get("CPU_NUM_DEVICES", device.chip_count))
    sharding = torch_xla._XLAC._get_xla_sharding_spec(device.upload(build_packed_batch().inputs))
    assert (f"devices=[{device.chip_count},1]" in sharding) == (device.chip_count > 1)


def test_generic_accelerator_backend_resumes(config, monkeypatch):
    reference = minillama.train(config, build_cpu_overrides(config)).run_dir
    for name in ("fused_adamw", "configure_runtime"):
        monkeypatch.setattr(Cpu, name, getattr(Device, name))
    train_until(5, config)
    assert read_losses(minillama.train(config).run_dir) == pytest.approx(
        read_losses(reference), rel=1e-4
    )
