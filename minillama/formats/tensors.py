"""Tensor serialisation with safetensors, which, unlike pickle, cannot execute code."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from minillama.formats.weight_headers import open_safetensors


def save_tensors(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    """Write `tensors` deterministically: equal tensors and metadata give identical bytes."""
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    if len({tensor.data_ptr() for tensor in cpu_tensors.values()}) < len(cpu_tensors):
        # An edit shares weights, which safetensors refuses.
        cpu_tensors = {name: tensor.clone() for name, tensor in cpu_tensors.items()}
    try:
        save_file(cpu_tensors, path, {"format": "pt", **metadata})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    # safetensors writes the metadata in random order, and sets owner-only permissions.
    with path.open("rb+") as stream:
        header_size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(header_size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        stream.seek(8)
        stream.write(json.dumps(header, separators=(",", ":")).encode().ljust(header_size))
    shutil.copymode(path.with_name("config.json"), path)


def load_tensors(
    path: Path, memory_mapped: bool = False
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors, on the CPU, and the metadata.

    If `memory_mapped`, Windows cannot replace or delete the file until they are freed.
    """
    with open_safetensors(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if not memory_mapped:
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        return tensors, file.metadata() or {}
