"""A storage back end for torch.distributed.checkpoint: safetensors and a JSON table, no pickle.

torch plans which rank writes and reads which slice. Its own back end unpickles the metadata,
which would run any code that a checkpoint holds.
"""

import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from xsagpt.system.files import file_digest, sync

FILE_BYTES = 2**30  # bounds the host memory that a save from a GPU needs


def slice_key(index: Any) -> str:
    """A whole tensor is stored under its name, and a later slice under name@offsets."""
    return f"{index.fqn}@{','.join(map(str, index.offset))}" if any(index.offset) else index.fqn


def finished(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


class Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Path, rank: int) -> None:
        super().__init__(folder)
        self.folder, self.writer_rank = folder, rank
        self.table: dict[str, Any] = {}  # filled on rank 0

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[Any]:
        files, written, results = defaultdict(list), defaultdict[str, int](int), []
        for item in plan.items:
            part = item.index.fqn.split("/")[0]  # weights and optimiser state go in separate files
            name = f"{part}-{self.writer_rank}-{written[part] // FILE_BYTES}.safetensors"
            tensor: Any = planner.resolve_data(item)
            files[name].append((item.index, tensor))
            written[part] += tensor.nbytes
        for name, items in files.items():
            path = self.folder / name
            save_file({slice_key(i): tensor.cpu().contiguous() for i, tensor in items}, path)
            path.chmod(self.folder.stat().st_mode & 0o666)  # safetensors ignores the umask
            sync(path)
            stored = (name, {"bytes": path.stat().st_size, "xxh3_128": file_digest(path)})
            results += [WriteResult(index, tensor.nbytes, stored) for index, tensor in items]
        return finished(results)

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        every = [result for of_rank in results for result in of_rank]
        self.table = {
            "files": dict(result.storage_data for result in every),
            "slices": {slice_key(result.index): result.storage_data[0] for result in every},
            "tensors": {
                name: {
                    "shape": list(tensor.size),
                    "dtype": str(tensor.properties.dtype).removeprefix("torch."),
                    "chunks": [[list(chunk.offsets), list(chunk.sizes)] for chunk in tensor.chunks],
                }
                for name, tensor in metadata.state_dict_metadata.items()
            },
        }


class Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path, table: dict[str, Any]) -> None:
        super().__init__(folder)
        self.folder, self.table = folder, table

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        tensors: dict[str, Any] = {
            name: dcp.TensorStorageMetadata(
                TensorProperties(getattr(torch, tensor["dtype"])),
                torch.Size(tensor["shape"]),
                [dcp.ChunkStorageMetadata(*map(torch.Size, chunk)) for chunk in tensor["chunks"]],
            )
            for name, tensor in self.table["tensors"].items()
        }
        return dcp.Metadata(tensors, storage_data={})

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            key = slice_key(item.storage_index)
            # Opened for each tensor, so that only one is ever resident beside the model.
            with safe_open(self.folder / self.table["slices"][key], "pt") as file:
                source = file.get_tensor(key)
                for dim, start in enumerate(item.storage_offsets):
                    source = source.narrow(dim, start, item.lengths[dim])
                target = planner.resolve_tensor(item).detach()
                planner.commit_tensor(item, target.copy_(source))
        return finished(None)


def run(action: Any, tensors: dict[str, Tensor], **options: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            action(tensors, **options)
        except dcp.CheckpointException as error:  # raised on every rank
            raise OSError(str(next(iter(error.failures.values()))[0])) from error


def write(folder: Path, tensors: dict[str, Tensor], rank: int, group: Any) -> dict[str, Any]:
    """Collective. Returns, on rank 0, the table that `read` needs."""
    writer = Writer(folder, rank)
    run(dcp.save, tensors, storage_writer=writer, process_group=group, no_dist=group is None)
    return writer.table


def read(folder: Path, table: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Fill `tensors` in place, however they are sharded. Needs no other rank."""
    run(dcp.load, tensors, storage_reader=Reader(folder, table), no_dist=True)
