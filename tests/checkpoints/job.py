"""A training job that saves, and one that resumes, through Megatron's own calls. Each runs on every rank."""

import contextlib
import dataclasses
import multiprocessing
import re
from pathlib import Path
from unittest import mock

import torch
from torch.distributed.checkpoint import CheckpointException

import mcompat
from mcompat.errors import MCompatError
from mcompat.versions import installed
from tests.checkpoints import architectures, fused_adam
from tests.support import models, training

LAYOUTS = {
    "one": {},
    "dp2": {},
    "tp2": {"tensor_model_parallel_size": 2},
    "pp2": {"pipeline_model_parallel_size": 2},
    "ep2": {"expert_model_parallel_size": 2},
    "dp4": {},
}
FURTHER_STEPS = 2
# The settings of the precision-aware optimizer.
PRECISIONS = {
    "remainders": {},
    "whole": {"store_param_remainders": False},
    "bf16-moments": {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16},
}


@dataclasses.dataclass(frozen=True)
class Job:
    distributed: bool = True
    layout: str = "one"
    bf16: bool = False
    fp16: bool = False
    architecture: str = "llama"
    ffn: int = 60  # so that buckets end in padding
    moe: bool = False
    frozen: str | None = None  # parameters with this in their name do not train
    sgd: bool = False
    fully_parallel: bool = False
    critic: bool = False
    fp32_head: bool = False
    tied: bool = False
    fused: bool = False
    buckets: bool = False
    bucket_size: int = 2000
    decoupled_lr: float | None = None
    steps: int = 2  # before the save
    format: str | None = None
    metadata: tuple = ()
    is_loading: bool = True
    lr: float = 1e-2
    scaled: tuple = ()  # pairs of a part of a parameter's name and a factor for its learning rate
    experts_apart: bool = False  # an optimizer for the experts, as expert parallelism gives them
    te: bool = False  # TransformerEngine's layers
    precision: str | None = None  # a key of PRECISIONS
    offload: float | None = None
    fp8: bool = False
    fp8_recipe: str | None = None

    @property
    def ranks(self):
        return {"one": 1, "dp4": 4}.get(self.layout, 2)

    def runs_on(self, version):
        """Up to 0.13, a step hangs if only some pipeline stages have an optimizer for experts."""
        is_uneven = self.architecture == "deepseek" and self.layout == "pp2" and self.experts_apart
        first = "0.14" if is_uneven else "0.12" if self.offload is not None or self.fp8_recipe else "0.11"
        # From 0.21 only the precision-aware optimizer offloads.
        return version >= first and (self.offload is None or bool(self.precision) or version < "0.21")

    @property
    def runs_here(self):
        return self.runs_on(installed().version)

    @property
    def has_remainders(self):
        return self.precision in ("remainders", "bf16-moments") and self.offload is None


def forking():
    """Megatron's writer spawns a helper process, which would spend seconds importing torch again."""
    return mock.patch("torch.multiprocessing.get_context", lambda method=None: multiprocessing.get_context("fork"))


def _fully_parallel(direction):
    """The strategy with which verl and Megatron's own training loop share the work among data-parallel ranks."""
    from megatron.core import parallel_state
    from megatron.core.dist_checkpointing.strategies import fully_parallel
    from megatron.core.dist_checkpointing.strategies import torch as backend

    inner = getattr(backend, f"TorchDist{direction}ShardedStrategy")
    wrapper = getattr(fully_parallel, f"FullyParallel{direction}StrategyWrapper")
    return wrapper(inner("torch_dist", 1) if direction == "Save" else inner(), parallel_state.get_data_parallel_group())


def _rates(job):
    """Arguments of `get_megatron_optimizer`. One factor is given as releases before 0.16 take it."""
    from megatron.core import optimizer

    if len(job.scaled) == 1:
        ((part, factor),) = job.scaled
        return {"scale_lr_cond": lambda name, _: part in name, "lr_mult": factor}
    if not job.scaled:
        return {}
    own = {optimizer.ParamKey(name=f"*{part}*"): {"max_lr": job.lr * factor} for part, factor in job.scaled}
    return {"config_overrides": {**optimizer.get_standard_config_overrides(optimizer.OptimizerConfig()), **own}}


def _peak_rate(group):
    return float(f"{group['max_lr'] * group['lr_mult']:.12g}")  # the same, whichever way a release spells it


def _offloaded_step(hybrid, main):
    """The count that the part of the optimizer that updates `main` would go on from."""
    hybrid._sync_hdo_param_groups_to_sub_optimizers()  # as each step begins
    for part in hybrid.sub_optimizers:
        for group in part.param_groups:
            if any(main is parameter for parameter in group["params"]):
                return group.get("step") if part is hybrid.gpu_optimizer else part.state[main]["step"]


def _whole(weights, main):
    """Main weights that may be remainders: each is the distance from its bf16 weight, in steps of fp32."""
    return (weights.float().view(torch.int32) + main).view(torch.float32) if main.dtype == torch.int16 else main


def _value_error(model, batch):
    output = model(**batch)
    return (output[..., 0] - batch["input_ids"] / 10).square() if output.shape[-1] == 1 else output


class Run:
    def __init__(self, job, scale=1.0):
        """`scale` spoils the first weights of a run that must get its own from a checkpoint."""
        from megatron.core import parallel_state
        from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
        from megatron.core.distributed import finalize_model_grads as finalize
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

        if getattr(Run, "layout", "one") != job.layout or not parallel_state.model_parallel_is_initialized():
            parallel_state.destroy_model_parallel()
            models.initialize(**LAYOUTS[job.layout])
            Run.layout = job.layout
        dtype = torch.bfloat16 if job.bf16 else torch.float16 if job.fp16 else torch.float32
        precision = {"bf16": job.bf16, "fp16": job.fp16, "params_dtype": dtype}
        fields = {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu, "pipeline_dtype": dtype}
        fields["ffn_hidden_size"] = job.ffn
        if job.moe:
            fields.update(num_moe_experts=2, moe_token_dispatcher_type="alltoall", **LAYOUTS[job.layout])
            fields["moe_grouped_gemm"] = job.te
        if job.fp8:
            fields.update(fp8="hybrid", fp8_amax_history_len=4)
        if job.fp8_recipe:
            fields["fp8_recipe"] = job.fp8_recipe
        self.job = job
        self.model = architectures.BUILDERS[job.architecture]({**precision, **fields}, job.tied, job.te)
        self.device = self.model.embedding.word_embeddings.weight.device if self.model.pre_process else "cpu"
        self.model.to(self.device)
        if job.critic:
            mcompat.attach_value_head(self.model)
        for name, parameter in self.model.to(dtype).named_parameters():
            parameter.data.mul_(scale)
            parameter.requires_grad_(not (job.frozen and job.frozen in name))
            if job.experts_apart:
                parameter.allreduce = ".experts." not in name
        if job.fp32_head:
            self.model.output_layer.float()
        self.model.config.finalize_model_grads_func = finalize
        buckets = {"overlap_grad_reduce": True, "bucket_size": job.bucket_size} if job.buckets else {}
        reduction = DistributedDataParallelConfig(
            use_distributed_optimizer=job.distributed, grad_reduce_in_fp32=True, **buckets
        )
        self.ddp = DistributedDataParallel(config=self.model.config, ddp_config=reduction, module=self.model)
        self.model.config.no_sync_func = self.ddp.no_sync
        settings = {"lr": job.lr, "min_lr": 0.0, "decoupled_lr": job.decoupled_lr, **precision}
        settings.update(optimizer="sgd" if job.sgd else "adam", use_distributed_optimizer=job.distributed)
        if job.fp16:  # a scale that grows during the run, so that a lost one shows
            settings.update(initial_loss_scale=4.0, loss_scale_window=1)
        if job.precision:
            settings.update(use_precision_aware_optimizer=True, **PRECISIONS[job.precision])
        if job.offload is not None:
            settings.update(optimizer_cpu_offload=True, optimizer_offload_fraction=job.offload)
        self.optimizer = get_megatron_optimizer(OptimizerConfig(**settings), [self.ddp], **_rates(job))
        self.model.config.grad_scale_func = self.optimizer.scale_loss

    def train(self, first, count):
        losses = []
        for step in range(first, first + count):
            for group in self.optimizer.param_groups:  # as a scheduler would
                group.update(lr=_peak_rate(group) / (1 + step), weight_decay=0.1 * group["wd_mult"])
            losses.append(training.step(self.ddp, self.optimizer, step, self._token_losses))
        return losses

    def _token_losses(self, model, batch):
        copies = 2 if self.job.fp8 else 1  # its matrices need a multiple of 16 tokens
        batch = {name: torch.cat([value] * copies).to(self.device) for name, value in batch.items()}
        return (_value_error if self.job.critic else training.next_token_losses)(model, batch)

    def request(self, **options):
        weights = self.model.sharded_state_dict()
        if self.job.distributed and self.job.format:
            options["sharding_type"] = self.job.format
        if self.job.metadata:
            options["metadata"] = dict(self.job.metadata)
        return {"model": weights, "optimizer": self.optimizer.sharded_state_dict(weights, **options)}

    def save(self, folder, **common):
        from megatron.core import dist_checkpointing

        options = {"content_metadata": dict(self.job.metadata)} if self.job.metadata else {}
        if self.job.fully_parallel:
            options["sharded_strategy"] = _fully_parallel("Save")
        Path(folder).mkdir(parents=True, exist_ok=True)
        with forking():
            dist_checkpointing.save({**self.request(), "iteration": self.job.steps, **common}, str(folder), **options)

    def load(self, folder, **options):
        from megatron.core import dist_checkpointing

        request = self.request(**({"is_loading": True} if self.job.is_loading else {}))
        if self.job.fully_parallel:
            options["sharded_strategy"] = _fully_parallel("Load")
        state = dist_checkpointing.load(request, str(folder), **options)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        return state

    def _held(self):
        """For each parameter that this rank optimizes: the range that it holds, its group, and its state."""
        for optimizer in getattr(self.optimizer, "chained_optimizers", [self.optimizer]):
            inner = optimizer.optimizer
            for index, group in enumerate(inner.param_groups):
                owners = group["params"]
                if self.job.distributed:
                    owners = [*optimizer.model_fp32_groups[index], *optimizer.model_float16_groups[index]]
                elif self.job.bf16 or self.job.fp16:
                    owners = optimizer.float16_groups[index]
                for owner, main in zip(owners, group["params"], strict=True):
                    start = optimizer._get_model_param_range_map(owner)["param"].start if self.job.distributed else 0
                    state = dict(inner.state.get(main, {}))
                    if isinstance(getattr(inner, "param_to_inner_param", None), dict):  # the offloading optimizer
                        state["master_param"] = inner.param_to_inner_param[main]
                        group = {**group, "step": _offloaded_step(inner, state["master_param"])}
                        state.pop("step", None)
                    state["main"] = _whole(main.detach(), state.get("master_param", main))
                    yield owner, slice(start, start + main.numel()), group, state

    def snapshot(self):
        """The step counts, and each parameter's settings, weights and moments, whole whatever the layout."""
        from megatron.core.dist_checkpointing.dict_utils import nested_values

        shardings = {
            id(entry.data): entry for entry in nested_values(self.model.sharded_state_dict()) if hasattr(entry, "key")
        }
        steps, groups, parts = set(), set(), []
        for owner, span, group, state in self._held():
            state["weights"] = owner.detach().view(-1)[span]
            steps.add(int(state.get("step", group.get("step") or 0)))
            settings = group["wd_mult"], _peak_rate(group), group["lr"], group["weight_decay"]
            groups.add((shardings[id(owner)].key, *settings))
            for name in ("main", "weights", *(["momentum_buffer"] if self.job.sgd else ["exp_avg", "exp_avg_sq"])):
                local = torch.full(owner.shape, torch.nan)
                local.view(-1)[span] = state[name].detach().view(-1).cpu() if name in state else 0
                entry = shardings[id(owner)]
                shards = dataclasses.replace(entry, data=local).build() if hasattr(entry, "build") else [entry]
                for shard in shards:
                    values = (local if shard is entry else shard.data)[(None,) * shard.prepend_axis_num]
                    parts.append((f"{name} of {shard.key}", shard.global_shape, shard.global_offset, values.numpy()))
        everyone = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(everyone, (steps, groups, parts))
        tensors = {}
        for key, shape, offset, values in (part for *_, parts in everyone for part in parts):
            values = torch.from_numpy(values)
            whole = tensors.setdefault(key, torch.full(shape, torch.nan))
            box = whole[tuple(slice(start, start + size) for start, size in zip(offset, values.shape, strict=True))]
            box.copy_(torch.where(values.isnan(), box, values))
        steps, groups = (sorted({item for held in everyone for item in held[index]}) for index in (0, 1))
        if self.job.fp16:
            tensors["loss scale"] = self.optimizer.get_loss_scale().clone()
        return {"steps": steps, "groups": groups, "tensors": tensors}

    def fp8_scales(self):
        """What delayed scaling has learnt, for each linear layer."""
        return {
            f"{name}.{side}": [state.scale.tolist(), state.amax_history.tolist()]
            for name, module in self.model.named_modules()
            for side, state in getattr(module, "fp8_meta", {}).items()
            if hasattr(state, "amax_history") and "linear" in name
        }

    def finish(self):
        """The record of a run from the checkpoint's moment on."""
        before, scales = self.snapshot(), self.fp8_scales()
        losses = self.train(self.job.steps, FURTHER_STEPS)
        return {"before": before, "scales": scales, "losses": losses, "after": self.snapshot()}


def with_its_adam(job):
    from megatron.core.optimizer import distrib_optimizer

    stand_in = (job.fused or job.precision) and not distrib_optimizer.HAVE_APEX_OR_TE
    return fused_adam.in_place_of_the_real_one() if stand_in else contextlib.nullcontext()


def uninterrupted(job, folder=None, **common):
    """Train, save into `folder` if there is one, and train on."""
    with with_its_adam(job):
        run = Run(job)
        run.train(0, job.steps)
        if folder:
            run.save(folder, **common)
        return run.finish()


def resumed(job, folder, **options):
    with with_its_adam(job):
        run = Run(job, scale=0.5)
        assert run.load(folder, **options)["iteration"] == job.steps
        return run.finish()


def started_from_weights(job, folder):
    """A run with a new optimizer, which is what a checkpoint from before the first step must give."""
    from megatron.core import dist_checkpointing

    with with_its_adam(job):
        run = Run(job, scale=0.5)
        state = dist_checkpointing.load({"model": run.model.sharded_state_dict()}, str(folder))
        run.model.load_state_dict(state["model"])
        run.optimizer.reload_model_params()
        return run.finish()


def resumed_or_refused(job, folder):
    """The run's record, or a refusal's text, having checked that the refusal changed nothing. Ranks catch their own."""
    with with_its_adam(job):
        run = Run(job, scale=0.5)
        before = run.snapshot()
        try:
            run.load(folder)
        except (MCompatError, CheckpointException) as error:
            assert_same_state(run.snapshot(), before)
            return f"{type(error).__name__}: {error}"
        return run.finish()


def loaded_by_stock(job, folder):
    """The state that Megatron as published gets from a checkpoint, asked for in the format that this records."""
    import numpy
    from megatron.core import dist_checkpointing

    if not hasattr(numpy, "product"):
        numpy.product = numpy.prod  # as in numpy 1, which the releases before 0.16 need
    if job.distributed and hasattr(dist_checkpointing, "load_content_metadata"):
        recorded = dist_checkpointing.load_content_metadata(str(folder)) or {}
        job = dataclasses.replace(job, metadata=(*job.metadata, *recorded.items()))
    with with_its_adam(job):
        run = Run(job, scale=0.5)
        run.load(folder)
        return run.snapshot()


def _under_fused_names(state):
    """Where the model's layers decide whether a norm has a key of its own."""

    def fused(key):
        return re.sub(r"\.(q|kv)_layernorm\.", r".linear_\1_up_proj.layer_norm_", key).replace(
            ".pre_mlp_layernorm.", ".mlp.linear_fc1.layer_norm_"
        )

    groups = sorted((fused(key), *settings) for key, *settings in state["groups"])
    return {**state, "groups": groups, "tensors": {fused(key): value for key, value in state["tensors"].items()}}


def assert_same_state(actual, expected, tolerance=0.0):
    actual, expected = map(_under_fused_names, (actual, expected))
    assert actual["steps"] == expected["steps"]
    assert actual["groups"] == expected["groups"]
    assert actual["tensors"].keys() == expected["tensors"].keys()
    for key, tensor in expected["tensors"].items():
        error = (actual["tensors"][key] - tensor).norm()
        assert error <= tolerance * tensor.norm(), f"{key} is off by {error / tensor.norm():.2g}"


def assert_same_run(actual, expected, tolerance=0.0):
    """What was loaded must be what was saved, bit for bit. `tolerance` applies to the steps after that."""
    assert_same_state(actual["before"], expected["before"])
    assert_same_state(actual["after"], expected["after"], tolerance)
    torch.testing.assert_close(actual["losses"], expected["losses"], rtol=tolerance, atol=0)


def assert_resumed(scenario, actual, expected, tolerance=0.0):
    """As `assert_same_run`, but a remainder cannot hold a whole main weight that lies just between two bf16 values."""
    if scenario.resumed.has_remainders and not scenario.saved.has_remainders:
        tensors = dict(expected["before"]["tensors"])
        for key in (key for key in tensors if key.startswith("main of ")):
            bits, weights = (tensors[name].view(torch.int32) for name in (key, key.replace("main", "weights", 1)))
            tensors[key] = (bits - (bits - weights == 0x8000).int()).view(torch.float32)
        expected = {**expected, "before": {**expected["before"], "tensors": tensors}}
    assert_same_run(actual, expected, max(scenario.tolerance, tolerance))
