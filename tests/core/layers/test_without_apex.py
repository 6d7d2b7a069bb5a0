import pytest

from mcompat.errors import MCompatWarning, UnsupportedError
from tests.support import models, training
from tests.support.processes import patched, stock


def losses(**fields):
    models.initialize()
    model = models.gpt(models.config(**fields), share_embeddings_and_output_weights=True)
    ddp, optimizer = training.wrap(model)
    return [training.step(ddp, optimizer, seed) for seed in range(2)]


def losses_with_fusion():
    with pytest.warns(MCompatWarning, match="run unfused"):
        return losses(gradient_accumulation_fusion=True)


def test_fusion_falls_back_to_the_same_numbers():
    with pytest.raises(RuntimeError, match="fused_weight_gradient_mlp_cuda"):
        stock(losses, gradient_accumulation_fusion=True)
    assert patched(losses_with_fusion) == stock(losses)


def defer_gradients():
    from megatron.core.tensor_parallel import ColumnParallelLinear

    models.initialize()
    config = models.config(gradient_accumulation_fusion=True)
    config.defer_embedding_wgrad_compute = True
    ColumnParallelLinear(4, 4, config=config, init_method=config.init_method)


def test_deferred_gradients_are_refused():
    with pytest.raises(UnsupportedError, match=r"defer_embedding_wgrad_compute.*apex"):
        patched(defer_gradients)
