"""torch.compile, applied to a plain model from outside: to its blocks for training, and to its
whole forward pass for decoding one token.
"""

import copy
import inspect
import platform
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from minillama import IMPORT_TIME, modeling
from minillama.architecture import get_architecture
from minillama.cache import ensure_cached, get_kernel_directory, has_intact_entry
from minillama.console import log_message
from minillama.kernels import attention, linear, replacement
from minillama.kernels.private_ops import find_private, may_have_forward_hooks
from minillama.modeling import KVCache, TextGenerationModel

type Options = Mapping[str, str | int | bool]  # of torch's compiler, Inductor
type Wrapper = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]


def compile_static(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, options=_select_known_options(options))


def get_cpu_options() -> Options:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return {}
    return {
        "cpp_wrapper": True,  # one C++ file for a graph, instead of one for each of its kernels
        "cpp.vec_isa_ok": True,  # use the CPU's flags, without a trial build for each
        # Tuned for an AMD CPU, GCC copies an integer vector in two halves, which stalls its load.
        "cpp.march": "native -mtune=skylake-avx512",
    }


def _select_known_options(options: Options) -> dict[str, Any]:
    """An older torch lacks some of them."""
    from torch._inductor import list_options

    return {name: options[name] for name in options.keys() & list_options()}


def wrap_training_forward(module: nn.Module, wrappers: Sequence[Wrapper]) -> None:
    """Set the wrappers of `module.forward`, innermost first. In eval mode they are bypassed."""
    plain_forward = wrapped_forward = type(module).forward.__get__(module)
    for wrap in wrappers:
        wrapped_forward = wrap(wrapped_forward)

    def forward(*args: Any, **kwargs: Any) -> Tensor:
        return (wrapped_forward if module.training else plain_forward)(*args, **kwargs)

    module.forward = forward


class CompiledDecodeStep:
    """model(ids, cache=cache), for one token of one sequence.

    Activations are fp32 whatever the weights' dtype, as converting them costs more than it saves.
    """

    fixed_shapes: bool  # of the cache that it takes
    max_prompt_length = 0  # up to it, a step for each token is faster than one eager prefill

    def __init__(self, model: TextGenerationModel, target: object) -> None:
        """`target` identifies the hardware and the compiler."""
        self._tensors = dict([*model.named_parameters(), *model.named_buffers()])
        self._structure = self._describe_structure(model)
        # A copy that shares the weights, so that the user's model keeps its general kernels.
        self._model = copy.deepcopy(model, {id(t): t for t in self._tensors.values()})
        attention.replace_attention(self._model, attention.DecodeAttention, query_count=1)
        for module in self._model.modules():
            if isinstance(module, nn.Embedding):
                module.register_forward_hook(lambda _, __, output: output.float())

    def __call__(self, ids: Tensor, cache: KVCache) -> Tensor:
        raise NotImplementedError

    @classmethod
    def is_cached(cls, model: TextGenerationModel, target: object) -> bool:
        """Whether it would load at once."""
        return False

    def matches_model(self, model: TextGenerationModel) -> bool:
        """Whether `model` is unchanged since compilation, apart from the values of its weights."""
        is_plain = not model.training and not may_have_forward_hooks(model)
        return is_plain and self._describe_structure(model) == self._structure

    @staticmethod
    def _describe_structure(model: nn.Module) -> list[Any]:
        tensors = [*model.parameters(), *model.buffers()]
        attributes = [
            (name, value)
            for module in model.modules()
            for name, value in [("class", type(module)), *vars(module).items()]
            if callable(value) or isinstance(value, int | float | str)
        ]
        return [*attributes, *((id(t), t.shape, t.dtype, t.device) for t in tensors)]

    def _prefill_example(self, model: TextGenerationModel, capacity: int) -> tuple[Tensor, KVCache]:
        ids = torch.zeros(1, 1, dtype=torch.long, device=model.rope_cos.device)
        model(ids, cache=(cache := KVCache(capacity, self.fixed_shapes)))
        return ids, cache


class JitDecodeStep(CompiledDecodeStep):
    """Compiled in this process, with static shapes, so that a CUDA graph can capture it."""

    fixed_shapes = True

    @torch.inference_mode()
    def __init__(self, model: TextGenerationModel, target: object) -> None:
        super().__init__(model, target)
        if not get_architecture(model).supports_fixed_shapes:
            raise RuntimeError("modeling.py gives other logits with a KV cache of fixed shape")
        log_message("compiling: about a minute the first time, and seconds once cached")
        self._forward = compile_static(self._model, {"coordinate_descent_tuning": True})
        self(*self._prefill_example(model, model.max_seq_len))

    def __call__(self, ids: Tensor, cache: KVCache) -> Tensor:
        return self._forward(ids, cache=cache)


class AotDecodeStep(CompiledDecodeStep):
    """Compiled ahead of time to a file, which later processes load without importing the compiler.

    The weights are arguments, so models of one shape share the file. The cache's length is a
    dynamic dimension, so a short sequence does not pay for the whole capacity.
    """

    fixed_shapes, max_prompt_length = False, 8

    @torch.no_grad()
    def __init__(self, model: TextGenerationModel, target: object) -> None:
        super().__init__(model, target)
        load_package = find_private("_C._aoti.AOTIModelPackageLoader")
        if load_package is None:
            raise RuntimeError(f"torch {torch.__version__} has no AOTInductor loader")
        self._weights = list(self._tensors.values())
        self._example = self._prefill_example(model, capacity=37)  # the sizes are only hints
        key, build_package = self._build_key(model, target), partial(self._build_package, model)
        self._package = package = ensure_cached(get_kernel_directory(), key, build_package)
        try:
            self._run = load_package(str(package), "model", True, 1, -1).boxed_run
        except RuntimeError:
            package.unlink()
            raise OSError(f"{package} does not load, and will be rebuilt next time") from None

    @classmethod
    def is_cached(cls, model: TextGenerationModel, target: object) -> bool:
        try:
            return has_intact_entry(get_kernel_directory(), cls._build_key(model, target))
        except (OSError, RuntimeError):  # no source files, or no home directory
            return False

    @staticmethod
    def _build_key(model: TextGenerationModel, target: object) -> str:
        tensors = [*model.named_parameters(), *model.named_buffers()]
        layout = [(name, tensor.shape, str(tensor.dtype)) for name, tensor in tensors]
        modules = (modeling, attention, linear, replacement, sys.modules[__name__])
        sources = list(map(inspect.getsource, modules))
        if any(Path(inspect.getfile(module)).stat().st_mtime > IMPORT_TIME for module in modules):
            sources.append(str(IMPORT_TIME))  # no other process may use what this one compiles
        return repr([target, model.config, get_architecture(model).fingerprint, layout, sources])

    def __call__(self, ids: Tensor, cache: KVCache) -> Tensor:
        if not cache.layers:
            for index, pair in self._example[1].layers.items():
                keys, values = (x.new_empty(1, x.size(1), cache.capacity, x.size(3)) for x in pair)
                cache.layers[index] = keys, values
        cache.length += 1
        return self._run(self._flatten_inputs(ids, cache, cache.length))[0]

    def _flatten_inputs(self, ids: Tensor, cache: KVCache, kv_len: int) -> list[Tensor]:
        # An exported program takes only tensors, so kv_len is passed as the size of one.
        cache_tensors = [tensor for pair in cache.layers.values() for tensor in pair]
        return [ids, torch.empty(kv_len), *cache_tensors, *self._weights]

    def _build_package(self, model: TextGenerationModel, path: Path) -> None:
        from torch._inductor import aoti_compile_and_package

        log_message(
            f"compiling into {get_kernel_directory()}: about a minute, once for a shape and dtype"
        )
        ids, example_cache = self._example
        inputs = self._flatten_inputs(ids, example_cache, kv_len=min(19, model.max_seq_len))
        layers, names, traced_model = list(example_cache.layers), list(self._tensors), self._model

        class Program(nn.Module):
            def forward(self, inputs: tuple[Tensor, ...]) -> Tensor:
                ids, kv_range, *tensors = inputs
                cache = KVCache(tensors[0].size(2))
                cache.length = kv_range.size(0) - 1
                cache.layers = {layer: (tensors.pop(0), tensors.pop(0)) for layer in layers}
                weights = dict(zip(names, tensors, strict=True))
                return torch.func.functional_call(traced_model, weights, (ids,), {"cache": cache})

        dynamic = torch.export.Dim.DYNAMIC
        shapes = (None, {0: dynamic}, *[{2: dynamic}] * (2 * len(layers)), *[None] * len(names))
        options: Options = {
            "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-adds
            "realize_reads_threshold": 1,  # or a norm is recomputed for each output channel
            "memory_planning": True,  # one allocation for all intermediate tensors
            "aot_inductor.enable_line_tables": False,
            **get_cpu_options(),
        }
        with warnings.catch_warnings(action="ignore"), path.open("wb") as file:
            arguments = (tuple(tensor.detach() for tensor in inputs),)
            program = torch.export.export(Program(), arguments, dynamic_shapes=(shapes,))
            # Tracing follows one side of a branch on the length, and narrows its range to match.
            kv_len_bounds = next(iter(program.range_constraints.values()))
            if kv_len_bounds.lower > 2 or kv_len_bounds.upper < model.max_seq_len:
                raise RuntimeError("modeling.py branches on the length of the KV cache")
            configs = _select_known_options(options)
            aoti_compile_and_package(program, package_path=file, inductor_configs=configs)
