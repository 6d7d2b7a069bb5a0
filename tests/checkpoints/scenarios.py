"""What is saved on one release and resumed on another."""

from dataclasses import replace
from typing import NamedTuple

from tests.checkpoints.job import Job

_ARITHMETIC = ("layout", "fused", "te", "precision", "offload", "experts_apart")


class Scenario(NamedTuple):
    saved: Job
    resumed: Job

    @property
    def tolerance(self):
        """For the steps after the resumption: zero, unless something makes them round differently."""
        saved, resumed = self
        if any(getattr(saved, name) != getattr(resumed, name) for name in _ARITHMETIC):
            return 0.05 if saved.bf16 else 1e-3
        # The releases weight the experts' outputs in different places, and sort decoupled groups differently.
        if saved.moe or saved.decoupled_lr or saved.scaled:
            return 0.05 if saved.bf16 else 1e-4
        return 1e-6 if saved.buckets != resumed.buckets else 0.0  # the ranks' shares of the gradient norm differ


def _scenario(job, **changes):
    return Scenario(job, replace(job, **changes))


PLAIN = Job(distributed=False)
AWARE = Job(bf16=True, fused=True, precision="remainders")
DENSE_FIRST = Job(architecture="deepseek", moe=True, layout="pp2", fused=True, experts_apart=True)
LAYERED_RATES = (("linear_fc2", 0.1), ("linear_proj", 0.01))

# Megatron's default arguments.
DEFAULTS = {
    "plain": _scenario(PLAIN),
    "plain-bf16-moe-critic": _scenario(replace(PLAIN, bf16=True, moe=True, critic=True)),
    "distributed": _scenario(Job(tied=True)),
    "distributed-bf16-moe-critic": _scenario(Job(bf16=True, moe=True, critic=True)),
    "data-parallel-buckets": _scenario(Job(layout="dp2", bf16=True, buckets=True)),
    "data-to-tensor-parallel": _scenario(Job(layout="dp2"), layout="tp2"),
    "tensor-parallel-to-one": _scenario(Job(layout="tp2", critic=True), layout="one"),
    "expert-parallel": _scenario(Job(layout="ep2", moe=True)),
}
OTHERS = {
    "plain-unstepped": _scenario(replace(PLAIN, steps=0)),
    "distributed-unstepped": _scenario(Job(steps=0, bf16=True)),
    "plain-without-is-loading": _scenario(PLAIN, is_loading=False),
    "plain-decoupled-rate": _scenario(replace(PLAIN, decoupled_lr=3e-3)),
    "distributed-decoupled-rate": _scenario(Job(decoupled_lr=3e-3)),
    "fp32-head": _scenario(Job(bf16=True, critic=True, fp32_head=True)),
    "fused": _scenario(Job(fused=True, bf16=True)),
    "fused-data-to-tensor-parallel": _scenario(Job(fused=True, layout="dp2", buckets=True), layout="tp2"),
    "fused-buckets": _scenario(Job(fused=True, bf16=True, format="dp_reshardable")),
    "fused-unstepped": _scenario(Job(fused=True, steps=0)),
    "fused-to-torch": _scenario(replace(PLAIN, fused=True), fused=False),
    "torch-to-fused": _scenario(Job(), fused=True, is_loading=False),
    "into-buckets": _scenario(Job(), format="dp_reshardable"),
    "buckets-to-one": _scenario(Job(layout="dp2", buckets=True, format="dp_reshardable"), layout="one", format=None),
    "buckets-to-buckets": _scenario(Job(layout="dp2", bf16=True, format="dp_reshardable")),
    "buckets-before-a-tied-weight": _scenario(Job(layout="pp2", tied=True, format="dp_reshardable")),
    "buckets-smaller-than-a-share": _scenario(Job(layout="dp2", buckets=True, bucket_size=1, format="dp_reshardable")),
    "gathered": _scenario(Job(layout="dp2", buckets=True, format="dp_zero_gather_scatter"), format=None),
    "gathered-to-gathered": _scenario(Job(format="dp_zero_gather_scatter")),
    "chain-without-is-loading": _scenario(
        Job(layout="ep2", moe=True, fused=True, format="dp_reshardable"), is_loading=False
    ),
    "pipeline": _scenario(Job(layout="pp2", tied=True)),
    "plain-pipeline-critic": _scenario(replace(PLAIN, layout="pp2", bf16=True, critic=True)),
    "plain-tensor-to-data-parallel": _scenario(replace(PLAIN, layout="tp2"), layout="dp2"),
    "experts-joined": _scenario(Job(layout="ep2", moe=True), layout="dp2"),
    "plain-experts-divided": _scenario(replace(PLAIN, layout="dp2", moe=True), layout="ep2"),
    "gpt2-to-tensor-parallel": _scenario(Job(architecture="gpt2", tied=True), layout="tp2"),
    "qwen-to-tensor-parallel": _scenario(Job(architecture="qwen"), layout="tp2"),
    "deepseek": _scenario(Job(architecture="deepseek", moe=True)),
    "plain-deepseek-pipeline": _scenario(replace(PLAIN, architecture="deepseek", moe=True, layout="pp2"), layout="one"),
    "fp16": _scenario(Job(fp16=True)),
    "plain-fp16": _scenario(replace(PLAIN, fp16=True)),
    "frozen": _scenario(Job(bf16=True, frozen="self_attention")),
    "plain-frozen": _scenario(replace(PLAIN, bf16=True, frozen="self_attention")),
    "plain-sgd": _scenario(replace(PLAIN, sgd=True)),
    "plain-sgd-without-is-loading": _scenario(replace(PLAIN, sgd=True, bf16=True), is_loading=False),
    "plain-sgd-unstepped": _scenario(replace(PLAIN, sgd=True, steps=0)),
    "fully-parallel": _scenario(Job(layout="dp2", bf16=True, fully_parallel=True)),
    "remainders": _scenario(AWARE),
    "remainders-without-is-loading": _scenario(replace(AWARE, layout="dp2", buckets=True), is_loading=False),
    "remainders-in-buckets": _scenario(replace(AWARE, format="dp_reshardable")),
    "remainders-gathered": _scenario(replace(AWARE, layout="dp2", format="dp_zero_gather_scatter")),
    "remainders-unstepped": _scenario(replace(AWARE, steps=0)),
    "remainders-to-ordinary": _scenario(AWARE, precision=None),
    "remainders-in-buckets-to-torch": _scenario(replace(AWARE, format="dp_reshardable"), precision=None, fused=False),
    "ordinary-to-remainders": _scenario(replace(AWARE, precision=None), precision="remainders", layout="tp2"),
    "lower-rate": _scenario(Job(scaled=LAYERED_RATES[:1]), lr=1e-3),
    "plain-lower-rates": _scenario(replace(PLAIN, scaled=LAYERED_RATES), lr=1e-3),
    "rate-of-the-last-stage": _scenario(Job(layout="pp2", scaled=(("output_layer", 0.1),)), lr=1e-3),
    "dense-first-stage": _scenario(DENSE_FIRST),
    "dense-first-stage-into-buckets": _scenario(DENSE_FIRST, format="dp_reshardable"),
    "dense-first-stage-from-buckets": _scenario(replace(DENSE_FIRST, format="dp_reshardable"), format=None),
    "dense-first-stage-to-one": _scenario(replace(DENSE_FIRST, fused=False), layout="one"),
}
SCENARIOS = {**DEFAULTS, **OTHERS}

# These need a GPU and TransformerEngine.
TE = Job(te=True, bf16=True, fused=True, ffn=64)
TE_AWARE = replace(TE, precision="remainders")
TE_MODELS = {
    "te": _scenario(TE),
    "te-plain": _scenario(replace(TE, distributed=False)),
    "te-experts": _scenario(replace(TE, moe=True)),
    "te-fp8": _scenario(replace(TE, fp8=True)),
    "te-remainders": _scenario(TE_AWARE),
}
TE_CHANGES = {
    "te-whole": _scenario(replace(TE, precision="whole"), is_loading=False),
    "te-bf16-moments": _scenario(replace(TE, precision="bf16-moments")),
    "te-remainders-in-buckets": _scenario(replace(TE_AWARE, format="dp_reshardable")),
    "te-remainders-to-ordinary": _scenario(TE_AWARE, precision=None),
    "te-ordinary-to-remainders": _scenario(TE, precision="remainders"),
    "te-offloaded": _scenario(replace(TE, offload=0.5)),
    "te-offloaded-whole": _scenario(replace(TE_AWARE, offload=0.5)),
    "te-offloaded-in-buckets": _scenario(replace(TE_AWARE, offload=1.0, format="dp_reshardable"), is_loading=False),
    "te-offloaded-to-remainders": _scenario(replace(TE_AWARE, offload=0.5), offload=None),
    "te-ordinary-to-offloaded": _scenario(TE, offload=0.5, precision="remainders"),
    "te-remainders-to-offloaded": _scenario(TE_AWARE, offload=0.5),
    "te-fp8-experts": _scenario(replace(TE, fp8=True, moe=True)),
    "te-fp8-experts-without-state": _scenario(replace(TE, fp8=True, fp8_recipe="tensorwise", moe=True)),
    "local-to-te": _scenario(replace(TE, te=False, moe=True), te=True),
    "te-to-local": _scenario(replace(TE, moe=True), te=False),
}
WITH_TE = {**TE_MODELS, **TE_CHANGES}
