"""Build, load and export through the installed bridge's documented API, and nothing else."""

import functools
import warnings

import torch

import mcompat
from mcompat.versions import installed
from tests.support import models, processes

BRIDGE = "mbridge" if installed("mbridge") else "megatron-bridge"

run = functools.partial(processes.patched, preload=[BRIDGE.replace("-", ".")])


def _without(patch_id, function, *args, **kwargs):
    mcompat.apply(skip=patch_id)
    return function(*args, **kwargs)


def run_without(patch_id, function, *args, **kwargs):
    """As published, a bridge gets nowhere without TransformerEngine, so a symptom is shown with one patch off."""
    return run(_without, patch_id, function, *args, **kwargs)


def start(tp=1, pp=1, vp=None, ep=1, etp=None, cp=1):
    models.initialize(
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=vp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=etp,
        context_parallel_size=cp,
    )


class MBridge:
    def __init__(self, path, **fields):
        from mbridge import AutoBridge

        self.path, self.bridge = path, AutoBridge.from_pretrained(path, dtype=torch.float32)
        self.bridge.set_extra_args(overlap_p2p_comm=False, **fields)

    def build(self, hook=None, load=True):
        callbacks = [hook] if hook else []
        return self.bridge.get_model(self.path if load else None, bf16=False, post_model_creation_callbacks=callbacks)

    def load(self, chunks):
        self.bridge.load_weights(chunks, self.path)

    def stream(self, chunks):
        return self.bridge.export_weights(chunks)


class MegatronBridge:
    def __init__(self, path, **fields):
        from megatron.bridge import AutoBridge

        self.bridge, self.fields = AutoBridge.from_hf_pretrained(path), fields

    def provider(self, load=True):
        from megatron.core import parallel_state as state

        provider = self.bridge.to_megatron_provider(load_weights=load)
        fields = {
            "tensor_model_parallel_size": state.get_tensor_model_parallel_world_size(),
            "sequence_parallel": state.get_tensor_model_parallel_world_size() > 1,
            "pipeline_model_parallel_size": state.get_pipeline_model_parallel_world_size(),
            "virtual_pipeline_model_parallel_size": state.get_virtual_pipeline_model_parallel_world_size(),
            "expert_model_parallel_size": state.get_expert_model_parallel_world_size(),
            "expert_tensor_parallel_size": state.get_expert_tensor_parallel_world_size(),
            "params_dtype": torch.float32,
            "pipeline_dtype": torch.float32,
            "bf16": False,
        }
        for name, value in {**fields, **self.fields}.items():
            setattr(provider, name, value)
        provider.finalize()
        return provider

    def build(self, hook=None, load=True):
        provider = self.provider(load)
        if hook:
            provider.register_pre_wrap_hook(hook, prepend=True)
        return provider.provide_distributed_model(wrap_with_ddp=False)

    def load(self, chunks):
        self.bridge.load_hf_weights(chunks)

    def stream(self, chunks):
        return self.bridge.export_hf_weights(chunks, show_progress=False)


Driver = MBridge if BRIDGE == "mbridge" else MegatronBridge


def export(driver, chunks):
    return [(name, weight.detach().clone()) for name, weight in driver.stream(chunks)]


def forward(chunks, inputs):
    """The output through Megatron's own schedule, with the vocabulary gathered; None before the last stage."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.pipeline_parallel import get_forward_backward_func

    size, length = inputs["input_ids"].shape
    positions = torch.arange(length, device=inputs["input_ids"].device).expand(size, length)
    inputs = {"position_ids": positions, "attention_mask": None, **inputs}

    def collect(output, non_loss_data):
        return output if output.shape[-1] == 1 else tensor_parallel.gather_from_tensor_model_parallel_region(output)

    with torch.no_grad():
        outputs = get_forward_backward_func()(
            forward_step_func=lambda _, model: (model(**inputs), collect),
            data_iterator=[None] * len(chunks),
            model=[chunk.eval() for chunk in chunks],
            num_microbatches=parallel_state.get_pipeline_model_parallel_world_size(),
            seq_length=length,
            micro_batch_size=size,
            forward_only=True,
            collect_non_loss_data=True,
        )
    return outputs[0] if outputs else None


def round_trip(checkpoint, hook=None, **layout):
    start(**layout)
    driver = Driver(checkpoint.path)
    chunks = driver.build(hook)
    return forward(chunks, checkpoint.inputs), export(driver, chunks)


def assert_exported(exported, weights):
    assert {name for name, _ in exported} == set(weights)
    for name, weight in exported:
        assert torch.equal(weight, weights[name]), name


def assert_round_trip(checkpoint, results):
    """`results` has each rank's logits and export."""
    torch.testing.assert_close(results[-1][0], checkpoint.logits, rtol=0, atol=1e-4)
    for _, exported in results:
        assert_exported(exported, checkpoint.weights)


def error_of(function, *args, **kwargs):
    """The error on this rank, returned so that a test can compare the ranks' errors."""
    try:
        function(*args, **kwargs)
    except mcompat.MCompatError as error:
        return f"{type(error).__name__}: {error}"
    return None


def logits(checkpoint, **fields):
    start()
    return forward(Driver(checkpoint.path, **fields).build(), checkpoint.inputs)


def distance(checkpoint, output):
    return (output - checkpoint.logits).abs().max().item()


def as_list(chunks):
    """mbridge hands its callbacks one chunk, and megatron-bridge hands its hooks a list."""
    return chunks if isinstance(chunks, list) else [chunks]


def with_warnings(checkpoint):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return distance(checkpoint, logits(checkpoint)), [str(warning.message) for warning in caught]
