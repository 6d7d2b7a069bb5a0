"""Packed sequences against stock Megatron and transformers: forward and backward of a Qwen3-0.6B-shaped model.

    python benchmarks/packed.py [--json FILE]

Needs one GPU, megatron-core 0.12 or later and transformers 5. An arrangement that does not fit the card is listed
as such. `MCOMPAT_DEVICE=cpu python benchmarks/packed.py --tiny` only checks that the script runs.
"""

import argparse
import functools
import gc
import json
import os
import statistics
import time
import warnings

import packed_models as models
import torch

import mcompat

SETS = (1, 4)
ON_CPU = os.environ.get("MCOMPAT_DEVICE") == "cpu"


def milliseconds(step, seconds=1.5):
    """The median of at least three runs, after a warm-up. A slow step gets one: it is far from the best anyway."""
    step()
    times = []
    while not times or ((sum(times) < seconds or len(times) < 3) and times[0] < 3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def repeated(function, count):
    """Milliseconds for one call, without a wait for the device between calls."""
    return milliseconds(lambda: [function() is None for _ in range(count)], 0.3) / count


def launches(step):
    """Kernels launched by one step, and the milliseconds for which they keep the card busy."""
    step()
    activity = torch.profiler.ProfilerActivity.CPU if ON_CPU else torch.profiler.ProfilerActivity.CUDA
    with torch.profiler.profile(activities=[activity]) as profile:
        step()
        torch.cuda.synchronize()
    kernels = [event for event in profile.profiler.kineto_results.events() if event.device_type().name == "CUDA"]
    return {"launches": len(kernels), "busy_ms": sum(event.duration_ns() for event in kernels) / 1e6}


def use_patches(on, skip=()):
    mcompat.revert()
    if on:
        mcompat.apply(skip=skip, strict=True)
    elif ON_CPU:
        mcompat.apply(only=["cpu-device"])


def stock_steps(shape):
    use_patches(False)
    model = models.megatron_model(shape)
    for sets in SETS:
        for name in models.ARRANGEMENTS:
            yield sets, name, models.megatron_step(model, models.padded(shape, shape.sequences(sets), name))


def transformers_steps(shape):
    use_patches(False)
    model = models.transformers_model(shape, "sdpa")
    for sets in SETS:
        sequences = shape.sequences(sets)
        for name in models.ARRANGEMENTS:
            yield sets, f"SDPA, {name}", models.transformers_step(model, models.padded(shape, sequences, name))
        # SDPA computes every score of a packed row, so one row for each set is its best.
        yield sets, "SDPA, packed", models.transformers_step(model, models.packed(sequences, sets))
    if not ON_CPU:
        torch._dynamo.config.automatic_dynamic_shapes = False  # a kernel compiled for each size is its best
        model = models.transformers_model(shape, "flex_attention")
        for sets in SETS:
            yield sets, "FlexAttention, packed", models.transformers_step(model, models.packed(shape.sequences(sets)))


def mcompat_steps(shape):
    model = models.megatron_model(shape)
    for sets in SETS:
        sequences = shape.sequences(sets)
        step = models.megatron_step(model, models.packed(sequences), sequences)
        use_patches(True)
        yield sets, "packed", step
        use_patches(True, skip=["packed-fused-rope"])
        yield sets, "packed, without packed-fused-rope", step
        mcompat.apply(only=["fused-attention"])
        name = "one padded batch" if sets == 1 else "two length buckets"
        yield sets, f"fused-attention, {name}", models.megatron_step(model, models.padded(shape, sequences, name))


FAMILIES = {"mcompat": mcompat_steps, "stock Megatron": stock_steps, "transformers": transformers_steps}


def free_memory():
    from megatron.core import parallel_state

    parallel_state.get_global_memory_buffer().buffer.clear()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def time_rows(shape):
    for family, steps in FAMILIES.items():
        for sets, name, step in steps(shape):
            free_memory()
            row = {"sets": sets, "family": family, "name": name}
            try:
                row |= {"ms": milliseconds(step), "gib": torch.cuda.max_memory_allocated() / 2**30}
            except torch.OutOfMemoryError:
                row["ms"] = None
            print(row, flush=True)
            yield row


def best(rows, family, sets):
    fitting = [row for row in rows if (row["family"], row["sets"]) == (family, sets) and row["ms"]]
    return fitting[0] if family == "mcompat" else min(fitting, key=lambda row: row["ms"])


def head_to_head(shape, rows, rounds=5):
    """Time each family's best row again, in turns: the host's speed drifts by more than the ratios can bear."""
    finalists = [
        (row, step)
        for family, steps in FAMILIES.items()
        for sets, name, step in steps(shape)
        if (row := best(rows, family, sets))["name"] == name
    ]
    for last in [False] * rounds + [True]:
        for row, step in finalists:
            use_patches(row["family"] == "mcompat")
            free_memory()
            if last:  # after all timing, because a profiler that has been attached once slows every launch
                row |= launches(step)
            else:
                row.setdefault("rounds", []).append(milliseconds(step, 0.5))


def attention_call(shape, sets):
    """Forward and backward of the patched module, and of the bare operator on the same tensors."""
    use_patches(True)
    sequences = shape.sequences(sets)
    module = models.megatron_model(shape).decoder.layers[0].self_attention.core_attention
    params, tokens = models.packing(sequences), sum(map(len, sequences))
    *inputs, gradient = (
        torch.randn(tokens, heads, shape.channels, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for heads in (shape.heads, shape.groups, shape.groups, shape.heads)
    )
    bounds = (params.cu_seqlens_q, params.cu_seqlens_kv, params.max_seqlen_q, params.max_seqlen_kv)
    calls = {"mcompat": (lambda: module(*inputs, None, packed_seq_params=params), gradient.flatten(1))}
    if not ON_CPU:
        from torch.nn.attention.varlen import varlen_attn

        calls["operator"] = (
            lambda: torch.ops.aten._flash_attention_forward(*inputs, *bounds, 0, True, False)[0],
            gradient,
        )
        grouped = {"enable_gqa": True} if "enable_gqa" in varlen_attn.__kwdefaults__ else {}
        calls["varlen_attn"] = lambda: varlen_attn(*inputs, *bounds, window_size=(-1, 0), **grouped), gradient
    return {
        name: repeated(lambda call=call, seed=seed: torch.autograd.grad(call(), inputs, seed), 50)
        for name, (call, seed) in calls.items()
    }


def precision(shape):
    """Relative errors in bf16, against stock Megatron in fp32 with the same weights, one sequence at a time."""
    sequences = shape.sequences(1)

    def run(model, batches, **extra):
        model.zero_grad()
        logits = []
        for batch in batches:
            logits.append(model(**batch, attention_mask=None, **extra)[0].float())
            torch.nn.functional.cross_entropy(logits[-1], batch["input_ids"][0], reduction="sum").backward()
        return torch.cat(logits).detach(), torch.cat([p.grad.float().flatten() for p in model.parameters()])

    use_patches(False)
    model, exact = models.megatron_model(shape), models.megatron_model(shape, torch.float32)
    exact.load_state_dict(model.state_dict())
    singly = models.padded(shape, sequences, "one by one")
    reference, results = run(exact, singly), {"stock Megatron": run(model, singly)}
    use_patches(True)
    results["mcompat"] = run(model, models.packed(sequences), packed_seq_params=models.packing(sequences))
    return {
        name: {
            part: ((ours - theirs).norm() / theirs.norm()).item()
            for part, ours, theirs in zip(("logits", "gradients"), result, reference, strict=True)
        }
        for name, result in results.items()
    }


def matrix_peak(size):
    left, right = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)
    return 2 * size**3 / repeated(functools.partial(torch.mm, left, right), 10) / 1e9


def report(shape, results):
    print(f"\n{results['setup']}; a large bf16 product runs at {results['peak_tflops']:.0f} TFLOP/s")
    for sets in SETS:
        sequences, rows = shape.sequences(sets), [row for row in results["rows"] if row["sets"] == sets]
        tokens, ours = sum(map(len, sequences)), statistics.median(rows[0]["rounds"])
        print(f"\n{tokens} tokens")
        for row in rows:
            figures = f"{row['ms']:7.1f} ms {row['gib']:6.1f} GiB" if row["ms"] else "out of memory"
            print(f"  {row['family'] + ': ' + row['name']:48} {figures}")
        print("The best of each, in turns:")
        for row in (row for row in rows if "rounds" in row):
            ms = statistics.median(row["rounds"])
            share = shape.operations(sequences) / ms / 1e9 / results["peak_tflops"]
            print(
                f"  {row['family']:15} {ms:6.1f} ms ({min(row['rounds']):.0f} to {max(row['rounds']):.0f}),"
                f" {ms / ours:.2f} times mcompat's, {1e3 * tokens / ms:.0f} tokens/s, {share:.0%} of the peak,"
                f" {row['launches']} launches, card busy for {row['busy_ms']:.0f} ms"
            )
        calls = ", ".join(f"{name} {ms:.3f} ms" for name, ms in results["attention"][sets].items())
        print(f"One attention call, forward and backward: {calls}")
    print("\nRelative bf16 error:")
    for name, errors in results["precision"].items():
        print(f"  {name:15} logits {errors['logits']:.2%}, gradients {errors['gradients']:.2%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", help="also write the figures to this file")
    parser.add_argument("--tiny", action="store_true", help="a toy model, to check the script")
    options = parser.parse_args()
    shape = models.Shape(1, 16, 4, 2, 8, 16, 32, shorten=256) if options.tiny else models.Shape()
    warnings.simplefilter("ignore")
    use_patches(True)
    import megatron.core
    import transformers

    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    megatron.core.parallel_state.initialize_model_parallel()
    versions = ", ".join(f"{module.__name__} {module.__version__}" for module in (torch, megatron.core, transformers))
    results = {"setup": f"{'CPU' if ON_CPU else torch.cuda.get_device_name()}, {versions}"}
    results["peak_tflops"] = matrix_peak(8192 // shape.shorten)
    results["attention"] = {sets: attention_call(shape, sets) for sets in SETS}
    results["precision"] = precision(shape)
    print(results, flush=True)
    results["rows"] = list(time_rows(shape))
    head_to_head(shape, results["rows"])
    report(shape, results)
    if options.json:
        with open(options.json, "w") as file:
            json.dump(results, file, indent=1)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
