"""Time `mcompat checkpoint convert` beside a plain copy of the same files, and measure its memory.

    python benchmarks/checkpoint_convert.py [--gigabytes 1 10] [--folder SCRATCH]

The source is laid out as 0.13 saves bf16 weights and the distributed optimizer's flattened state from two ranks. It is
converted for 0.21, which rewrites six sevenths of its bytes. Needs torch, and free space for twice the largest size.
"""

from __future__ import annotations

import argparse
import json
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROWS, COLUMNS = 4096, 4096
BYTES_FOR_EACH_ELEMENT = 2 + 3 * 4


def make(folder: Path, parameters: int, rows: int = ROWS, columns: int = COLUMNS) -> None:
    """Written with torch's own classes, one tensor at a time, because Megatron would hold them all in memory."""
    import torch
    from torch.distributed.checkpoint import metadata as types
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    folder.mkdir()
    index = types.Metadata({}, storage_data={})
    index.mcore_data = {}

    def add(key: str, shape: tuple[int, ...], parts: list[tuple[tuple[int, ...], torch.Tensor]]) -> None:
        chunks = [types.ChunkStorageMetadata(torch.Size(offset), part.shape) for offset, part in parts]
        properties = types.TensorProperties(parts[0][1].dtype)
        index.state_dict_metadata[key] = types.TensorStorageMetadata(properties, torch.Size(shape), chunks)
        for rank, (offset, part) in enumerate(parts):
            with open(folder / f"__{rank}_0.distcp", "ab") as file:
                start = file.tell()
                torch.save(part, file)
                where = _StorageInfo(f"__{rank}_0.distcp", start, file.tell() - start)
            index.storage_data[types.MetadataIndex(key, offset, rank)] = where

    weights = torch.randn(rows, columns).bfloat16()
    half = torch.randn(1, 1, rows * columns // 2)
    for number in range(parameters):
        add(f"layer{number}.weight", (rows, columns), [((0, 0), weights)])
        for state in ("fp32_param", "exp_avg", "exp_avg_sq"):
            key = f"optimizer.state.{state}.layer{number}.weight"
            add(key, (1, 1, rows * columns), [((0, 0, 0), half), ((0, 0, half.numel()), half)])
            index.mcore_data[key] = {"nd_reformulated_orig_global_shape": (rows, columns)}
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    torch.save({"optimizer": {"param_state_sharding_type": "fully_sharded_model_space"}}, folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}))


def measure(*command: str | Path) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{command} ended with {process.returncode}")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def compare(scratch: Path, gigabytes: float, repeats: int) -> None:
    source, copy = scratch / "source", scratch / "copy"
    parameters = max(round(gigabytes * 1e9 / (ROWS * COLUMNS * BYTES_FOR_EACH_ELEMENT)), 1)
    # In a process of its own: a child's peak memory starts from its parent's.
    measure(sys.executable, __file__, "--make", source, str(parameters))
    os.sync()
    commands = {
        "cp": ("cp", "-r", "--reflink=never", source, copy),
        "cp, then sync": ("sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync "$1"/*', source, copy),
        "convert": (sys.executable, "-m", "mcompat", "checkpoint", "convert", source, copy, "--to", "0.21"),
    }
    runs: dict[str, list[tuple[float, float, float]]] = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            runs[name].append(measure(*command))
            shutil.rmtree(copy)
    size = sum(path.stat().st_size for path in source.iterdir())
    shutil.rmtree(source)

    medians = {name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in runs.items()}
    print(f"{size / 1e9:.1f} GB, largest tensor {ROWS * COLUMNS * 4 / 1e6:.0f} MB, median of {repeats}")
    for name, (seconds, cpu, _) in medians.items():
        print(f"  {name:14}{seconds:7.2f} s {cpu:7.2f} CPU s   convert takes {medians['convert'][0] / seconds:.2f}x")
    interpreter = measure(sys.executable, "-c", "pass")[2]
    print(f"  peak memory {medians['convert'][2]:.0f} MB, {medians['convert'][2] - interpreter:.0f} MB above Python's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="where to put the files (default: the temporary folder)")
    parser.add_argument("--make", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.make:
        make(Path(args.make[0]), int(args.make[1]))
        return
    for gigabytes in args.gigabytes:
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
            compare(Path(scratch), gigabytes, args.repeats)


if __name__ == "__main__":
    main()
