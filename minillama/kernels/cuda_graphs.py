"""CUDA graphs. A small model's step is hundreds of short kernels, which one replay launches."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minillama.console import log_message
from minillama.errors import is_out_of_memory


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor | None]
    output: Tensor | None


class GraphedFunction:
    """For each set of input shapes: run `function` eagerly once, then capture and replay it.

    Each call takes effect exactly once. Arguments are tensors, None, or floats, which `function`
    receives as tensors. Any other tensor that it uses must keep its address, and any other Python
    value is frozen at capture.
    """

    def __init__(self, function: Callable[..., Tensor | None], stream: torch.cuda.Stream) -> None:
        self._function, self._stream = function, stream
        self._graphs: dict[tuple[Any, ...], _Graph | None] = {}
        self._pool = torch.cuda.graph_pool_handle()  # shared, as no two replays overlap
        self._can_capture = True

    def __call__(self, *args: Tensor | float | None) -> Tensor | None:
        shapes = tuple(arg.shape if isinstance(arg, Tensor) else arg is None for arg in args)
        if self._can_capture and shapes in self._graphs and self._graphs[shapes] is None:
            self._graphs[shapes] = self._capture(self._allocate_inputs(args))
        if (captured := self._graphs.setdefault(shapes, None)) is None:
            return self._run_eagerly(self._allocate_inputs(args))
        for buffer, arg in zip(captured.inputs, args, strict=True):
            if buffer is not None and arg is not None:
                buffer.copy_(arg) if isinstance(arg, Tensor) else buffer.fill_(arg)
        captured.graph.replay()
        return None if captured.output is None else captured.output.clone()

    def _allocate_inputs(self, args: tuple[Tensor | float | None, ...]) -> list[Tensor | None]:
        def allocate(arg: Tensor | float) -> Tensor:
            if isinstance(arg, Tensor):
                return arg.clone()
            return torch.full((), arg, dtype=torch.float32, device=self._stream.device)

        return [None if arg is None else allocate(arg) for arg in args]

    def _run_eagerly(self, inputs: list[Tensor | None]) -> Tensor | None:
        """Compile, and allocate optimizer state and workspaces, on the stream that will capture."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream), warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*capturable=True")  # the next call is captured
                return self._function(*inputs)
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _capture(self, inputs: list[Tensor | None]) -> _Graph | None:
        graph, generator = (
            torch.cuda.CUDAGraph(),
            torch.cuda.default_generators[self._stream.device.index],
        )
        rng_state = generator.clone_state()
        is_inference = torch.is_inference_mode_enabled()
        try:
            with (
                torch.cuda.stream(torch.cuda.current_stream()),  # a failure would not restore it
                torch.inference_mode(False),  # later graphs update the generator's tensors too
                torch.cuda.graph(graph, self._pool, self._stream, "thread_local"),
                torch.inference_mode(is_inference),
            ):
                output = self._function(*inputs)  # recorded, and not executed
        except RuntimeError as error:  # as when an edited model reads a tensor's value
            generator.graphsafe_set_state(rng_state)  # the old state is still marked as capturing
            cause = error.__context__ or error
            if is_out_of_memory(cause):
                raise cause from None
            reason = str(cause).strip().partition("\n")[0]
            log_message(f"note: CUDA graph capture failed ({reason}); running without a graph")
            self._can_capture = False
            return None
        return _Graph(graph, inputs, output)
