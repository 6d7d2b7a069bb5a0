"""The torch backend against TransformerEngine: a packed bf16 training step of a dense and an expert model.

    python benchmarks/backend.py [--optimizer] [--profile] [--cases dense experts]

Needs one GPU, megatron-core 0.14 or later and TransformerEngine. Each backend lives in a process of its own, with the
same config and every fusion on, and the two are timed in turns. A step is forward, loss and backward; `--optimizer`
adds Megatron's DDP, fp32 gradients and Adam.
"""

import argparse
import collections
import itertools
import multiprocessing
import os
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import packed_models as models
import torch

EXPERTS = {"num_moe_experts": 64, "moe_ffn_hidden_size": 768, "moe_router_topk": 8, "moe_grouped_gemm": True}
EXPERTS |= {"moe_token_dispatcher_type": "alltoall", "moe_permute_fusion": True, "moe_router_fusion": True}
FUSIONS = dict.fromkeys(("apply_rope_fusion", "bias_activation_fusion", "bias_dropout_fusion"), True)
FUSIONS |= {"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "te"}
# The model, its sets of 8,192 tokens, and what its config adds.
CASES = {
    "dense": (models.Shape(), 1, {}),
    "dense-long": (models.Shape(), 4, {}),
    "experts": (models.Shape(layers=8, hidden=2048), 1, EXPERTS),
}
BACKENDS = ("transformer-engine", "torch")
steps = []


def start(backend):
    os.environ["MCOMPAT_BACKEND"] = "torch" if backend == "torch" else ""
    warnings.simplefilter("ignore")
    from mcompat._api import apply, backend_in_use

    apply(strict=True)
    assert backend_in_use() == backend, f"{backend} is not available"
    from megatron.core import parallel_state, tensor_parallel

    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def with_optimizer(model, sequences):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    ddp = DistributedDataParallel(model.config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-6, bf16=True, params_dtype=torch.bfloat16), [ddp])
    backward = models.megatron_step(ddp, models.packed(sequences), sequences)

    def step():
        optimizer.zero_grad()
        ddp.zero_grad_buffer()
        backward()
        optimizer.step()

    return step


def prepare(case, optimizer):
    """Returns the peak memory of a step, in GiB."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    shape, sets, fields = CASES[case]
    fields = {**FUSIONS, **fields, "gradient_accumulation_fusion": optimizer}
    model = models.megatron_model(shape, spec_of=lambda config: get_gpt_decoder_block_spec(config, True), **fields)
    sequences = shape.sequences(sets)
    plain = models.megatron_step(model, models.packed(sequences), sequences)
    steps.append(with_optimizer(model, sequences) if optimizer else plain)
    milliseconds(2)
    torch.cuda.reset_peak_memory_stats()
    milliseconds(1)
    torch.cuda.empty_cache()
    return torch.cuda.max_memory_allocated() / 2**30


def milliseconds(count):
    torch.cuda.synchronize()
    begin = time.perf_counter()
    for _ in range(count):
        steps[0]()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - begin) / count


def profile():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        milliseconds(1)
    kernels = [event for event in trace.profiler.kineto_results.events() if event.device_type().name == "CUDA"]
    times, calls = collections.Counter(), collections.Counter(event.name() for event in kernels)
    for event in kernels:
        times[event.name()] += event.duration_ns() / 1e6
    lines = [f"    {ms:6.1f} ms {calls[name]:5} x {name[:150]}" for name, ms in times.most_common(24)]
    waits = collections.Counter()
    for first, second in itertools.pairwise(sorted(kernels, key=lambda event: event.start_ns())):
        waits[second.name()] += (second.start_ns() - first.end_ns()) / 1e6
    lines += [f"    {ms:6.1f} ms idle before {name[:150]}" for name, ms in waits.most_common(6)]
    head = f"    {len(kernels)} launches, card busy for {times.total():.1f} ms and idle for {waits.total():.1f}"
    return "\n".join([head, *lines])


def compare(workers, case, options):
    jobs = [worker.submit(prepare, case, options.optimizer) for worker in workers]
    memory = [job.result() for job in jobs]
    rounds = [[worker.submit(milliseconds, 2).result() for worker in workers] for _ in range(1 + options.rounds)]
    theirs, ours = (statistics.median(times) for times in zip(*rounds[1:], strict=True))
    print(
        f"{case}: torch {ours:.1f} ms, {memory[1]:.2f} GiB; TransformerEngine {theirs:.1f} ms, {memory[0]:.2f} GiB;"
        f" speed {theirs / ours:.2f} times, memory {memory[1] / memory[0]:.3f} times",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--optimizer", action="store_true", help="time DDP and Adam too")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take longest")
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    for case in options.cases:
        # New processes: DDP's hooks keep a model's memory for good, and a profiler slows every later launch.
        workers = [ProcessPoolExecutor(1, context, start, (backend,)) for backend in BACKENDS]
        compare(workers, case, options)
        for backend, worker in zip(BACKENDS, workers, strict=True):
            if options.profile:
                print(f"{case}, {backend}:\n{worker.submit(profile).result()}", flush=True)
            worker.shutdown()


if __name__ == "__main__":
    main()
