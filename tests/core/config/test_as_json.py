import dataclasses
import json

import pytest

from tests.support import models
from tests.support.examples import example
from tests.support.processes import patched, stock


@example("config-enums-json")
def every_member():
    from megatron.core.transformer import enums

    kinds = [kind for name, kind in vars(enums).items() if "CudaGraph" in name]
    return json.loads(json.dumps([list(kind) for kind in kinds])), [list(kind.__members__) for kind in kinds]


@pytest.mark.core(">=0.16")
def test_the_enums_are_written_by_name():
    written, names = patched(every_member)
    assert written == names != []
    with pytest.raises(TypeError, match="not JSON serializable"):
        stock(every_member)


def write_and_read():
    models.initialize()
    config = models.config()
    fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    read = json.loads(json.dumps({name: value for name, value in fields.items() if "cuda_graph" in name}))
    with pytest.raises(TypeError, match="AttnBackend is not JSON serializable"):
        json.dumps(config.attention_backend)
    return models.config(**read).inference_cuda_graph_scope is config.inference_cuda_graph_scope


@pytest.mark.core(">=0.18")
def test_the_config_takes_back_what_was_written_and_other_types_still_raise():
    assert patched(write_and_read)
