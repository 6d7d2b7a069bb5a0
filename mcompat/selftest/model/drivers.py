"""Build, load, export and save in fp32 through a bridge's documented API, and nothing else."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import torch

from mcompat._together import rank, together
from mcompat.hf_folder import CONFIG


class MBridge:
    def __init__(self, path: str, trust_remote_code: bool = False, **fields: Any) -> None:
        from mbridge import AutoBridge

        self.path, self.bridge = path, AutoBridge.from_pretrained(path, trust_remote_code, dtype=torch.float32)
        self.bridge.set_extra_args(overlap_p2p_comm=False, **fields)

    def pad_vocabulary(self, ranks: int) -> None:
        self.bridge.make_vocab_size_divisible_by = ranks

    def build(self, hook: Any = None, load: bool = True) -> Any:
        callbacks = [hook] if hook else []
        return self.bridge.get_model(self.path if load else None, bf16=False, post_model_creation_callbacks=callbacks)

    def load(self, chunks: Any) -> None:
        self.bridge.load_weights(chunks, self.path)

    def stream(self, chunks: Any) -> Any:
        return self.bridge.export_weights(chunks)

    def save(self, chunks: Any, path: Path) -> None:
        self.bridge.save_weights(chunks, str(path))


class MegatronBridge:
    def __init__(self, path: str, trust_remote_code: bool = False, **fields: Any) -> None:
        from megatron.bridge import AutoBridge

        self.path, self.fields = path, fields
        self.bridge = AutoBridge.from_hf_pretrained(path, trust_remote_code=trust_remote_code)

    def pad_vocabulary(self, ranks: int) -> None:
        self.fields.update(should_pad_vocab=True)

    def provider(self, load: bool = True) -> Any:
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
            "fp16": False,
        }
        for name, value in {**fields, **self.fields}.items():
            setattr(provider, name, value)
        provider.finalize()
        return provider

    def build(self, hook: Any = None, load: bool = True) -> Any:
        provider = self.provider(load)
        if hook:
            provider.register_pre_wrap_hook(hook, prepend=True)
        return provider.provide_distributed_model(wrap_with_ddp=False)

    def load(self, chunks: Any) -> None:
        self.bridge.load_hf_weights(chunks)

    def stream(self, chunks: Any) -> Any:
        return self.bridge.export_hf_weights(chunks, show_progress=False)

    def save(self, chunks: Any, path: Path) -> None:
        """`save_hf_pretrained` would need a tokenizer as well."""
        self.bridge.save_hf_weights(chunks, path, show_progress=False)
        with together(f"copy {CONFIG}"):
            if rank() == 0 and not (path / CONFIG).exists():
                shutil.copyfile(Path(self.path, CONFIG), path / CONFIG)


DRIVERS: dict[str, Any] = {"mbridge": MBridge, "megatron-bridge": MegatronBridge}


def forward(chunks: Any, inputs: dict[str, Any]) -> Any:
    """The output through Megatron's own schedule, with the vocabulary gathered; None before the last stage."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.pipeline_parallel import get_forward_backward_func

    size, length = inputs["input_ids"].shape
    positions = torch.arange(length, device=inputs["input_ids"].device).expand(size, length)
    inputs = {"position_ids": positions, "attention_mask": None, **inputs}

    def step(_: Any, model: Any) -> Any:
        output = model(**inputs)
        return output[0] if isinstance(output, tuple) else output, collect

    def collect(output: Any, non_loss_data: bool) -> Any:
        return output if output.shape[-1] == 1 else tensor_parallel.gather_from_tensor_model_parallel_region(output)

    with torch.no_grad():
        outputs = get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=[None] * len(chunks),
            model=[chunk.eval() for chunk in chunks],
            num_microbatches=parallel_state.get_pipeline_model_parallel_world_size(),
            seq_length=length,
            micro_batch_size=size,
            forward_only=True,
            collect_non_loss_data=True,
        )
    return outputs[0] if outputs else None
