"""The facts about releases here are those that tests/core/scan holds against the real wheels."""

import pytest

from mcompat.scan.render import spans

CONFIG = "from megatron.core.transformer import TransformerConfig\n"
GPT = "from megatron.core.models.gpt import GPTModel\n"
OPTIMIZER = "from megatron.core.optimizer import get_megatron_optimizer as get\n"
SPECS = "from megatron.core.models.gpt import gpt_layer_specs as specs\n"
LAYER = "from megatron.core.transformer import TransformerLayer as L\n"
SIZES = "num_layers=1, hidden_size=1, num_attention_heads=1"
UNWRAP, VP_STAGE, SOFTMAX = "megatron.core.utils.unwrap_model", "GPTModel(vp_stage)", "TransformerConfig.softmax_type"

BREAKS = [
    ("from megatron.core.utils import unwrap_model", "import", UNWRAP, "0.14-0.21"),
    ("def f():\n from megatron.core.utils import unwrap_model as u\n u(1)", "import", UNWRAP, "0.14-0.21"),
    ("import megatron.core.typed_torch", "import", "megatron.core.typed_torch", "0.16-0.21"),
    ("from megatron.core.typed_torch import *", "import", "megatron.core.typed_torch", "0.16-0.21"),
    ("import importlib\nimportlib.import_module('megatron.core.typed_torch')", "import", None, "0.16-0.21"),
    ("from megatron.core.utils import never_there", "import", None, ""),
    ("import megatron.core.utils\nmegatron.core.utils.unwrap_model(1)", "attribute", UNWRAP, "0.14-0.21"),
    ("from megatron import core\nu = core.utils\nx = [u.unwrap_model]", "attribute", UNWRAP, "0.14-0.21"),
    ("from megatron.core import utils\ngetattr(utils, 'unwrap_model')", "attribute", UNWRAP, "0.14-0.21"),
    ("from megatron.core import mpu\nmpu.is_inside_encoder()", "attribute", None, "0.11-0.13"),
    ("from megatron.core.enums import *\nModelType.encoder_and_decoder", "attribute", None, "0.11-0.16, 0.20-0.21"),
    (CONFIG + "def f(c: 'TransformerConfig | None'):\n return c.softmax_type", "attribute", SOFTMAX, "0.15-0.21"),
    (GPT + "class M(GPTModel):\n def f(self):\n  self.config.softmax_type", "attribute", SOFTMAX, "0.15-0.21"),
    (OPTIMIZER + "get(1, 2, no_weight_decay_cond=None)", "keyword", None, "0.11-0.15"),
    (OPTIMIZER + "import functools\nfunctools.partial(get, no_weight_decay_cond=1)", "keyword", None, "0.11-0.15"),
    (GPT + "def f(a):\n GPTModel(*a, vp_stage=0)", "keyword", VP_STAGE, "0.13-0.21"),
    (GPT + "def f(a):\n k = {}\n k['vp_stage'] = 0\n GPTModel(*a, **k)", "keyword", VP_STAGE, "0.13-0.21"),
    (GPT + "class M(GPTModel): pass\nM(*[], vp_stage=0)", "keyword", VP_STAGE, "0.13-0.21"),
    (
        GPT + "class M(GPTModel):\n def __init__(self, *a):\n  super().__init__(*a, vp_stage=0)",
        *("keyword", VP_STAGE, "0.13-0.21"),
    ),
    (GPT + "def f(m: GPTModel):\n m(1, 2, 3, padding_mask=None)", "keyword", None, "0.16-0.21"),
    (SPECS + "specs.get_gpt_layer_local_spec(moe_use_legacy_grouped_gemm=False)", "keyword", None, "0.11-0.16"),
    (CONFIG + f"TransformerConfig({SIZES}, softmax_type='x')", "field", SOFTMAX, "0.15-0.21"),
    (CONFIG + f"k = dict({SIZES})\nk.update(softmax_type=1)\nTransformerConfig(**k)", "field", SOFTMAX, "0.15-0.21"),
    (CONFIG + f"c = TransformerConfig({SIZES})\nc.softmax_type = 'x'", "field", SOFTMAX, "0.15-0.21"),
    (
        CONFIG + "import dataclasses\ndef f(c: TransformerConfig):\n dataclasses.replace(c, softmax_type=1)",
        *("field", SOFTMAX, "0.15-0.21"),
    ),
    (
        CONFIG + "from dataclasses import dataclass\n@dataclass\nclass C(TransformerConfig):\n own: int = 0\n"
        f"C({SIZES}, own=1, moe_extended_tp=False)",
        *("field", "C.moe_extended_tp", "0.11-0.16"),
    ),
    ("from megatron.core import utils\nutils.get_batch_on_this_cp_rank(1)", "arguments", None, "0.11-0.17"),
    ("from megatron.core import mpu\nmpu.is_pipeline_first_stage(False, 0)", "arguments", None, "0.13-0.21"),
    ("import megatron.core as m\nassert m.__version__ >= '0.13'", "check", "m.__version__ >= '0.13'", "0.13-0.21"),
    (
        "import megatron.core as m\nif m.__version__ < '0.13':\n raise SystemExit",
        *("check", "not (m.__version__ < '0.13')", "0.13-0.21"),
    ),
    (LAYER + "def f(layer: L):\n layer(hidden_states=1)", "keyword", None, "0.11-0.20"),
    (LAYER + "class M(L):\n def f(self):\n  super().forward(hidden_states=1)", "keyword", None, "0.11-0.20"),
    ("from megatron.training.training import should_disable_forward_pre_hook", "import", None, "0.12-0.21"),
    ("from megatron.training.tokenizer import build_tokenizer", "import", None, "0.11-0.16"),
]
HARMLESS = [
    "from megatron.core.transformer.torch_norm import WrappedTorchNorm",  # only a forwarder in 0.21
    "from megatron.core.datasets.helpers import build_sample_idx_int32",  # from a compiled module
    "from megatron.training import get_args\nfrom megatron.bridge import AutoBridge",
    "from megatron.core import utils\ndef f(utils):\n utils.unwrap_model",
    "from megatron.core import utils\n[utils.unwrap_model for utils in []]\nlambda utils: utils.unwrap_model",
    "from megatron.core import utils\nutils = None or 1\nutils.unwrap_model",
    "from megatron.core import utils\ngetattr(utils, 'unwrap_model', None)",
    "from __future__ import annotations\nfrom megatron.core import utils\ndef f(x: utils.WrappedTensor): ...",
    "import typing\nif typing.TYPE_CHECKING:\n from megatron.core.utils import WrappedTensor",
    CONFIG + "def f(c: TransformerConfig):\n return c.added_by_a_framework",
    CONFIG + "class C(TransformerConfig):\n softmax_type = 1\ndef f(c: C):\n c.softmax_type",
    CONFIG + "def f(c: TransformerConfig):\n if not hasattr(c, 'softmax_type'):\n  c.softmax_type = 1",
    CONFIG + f"k = dict({SIZES}, softmax_type=1)\nk.pop('softmax_type')\nTransformerConfig(**k)",
    CONFIG + f"def f(prune):\n k = dict({SIZES}, softmax_type=1)\n prune(k)\n TransformerConfig(**k)",
    GPT + "class M(GPTModel):\n def __init__(self, vp_stage): ...\nM(vp_stage=0)",
    GPT + "from elsewhere import Mixin\nclass M(Mixin, GPTModel): pass\nM(vp_stage=0)",
    GPT + "def f(m: GPTModel):\n m(1, 2, 3, keyword_of_a_subclass=None)",
    "from megatron.core.distributed import DistributedDataParallel as D\ndef f(m: D):\n m.train(), m.load_state_dict",
    "from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner as P\nP().create_global_plan",
    "a = b = None\nclass A:\n def f(self):\n  self.x = self.x.y\n  return self.f().f()",
]


@pytest.mark.parametrize(("source", "kind", "name", "works_on"), BREAKS)
def test_a_use_is_found_on_exactly_the_releases_that_reject_it(findings, source, kind, name, works_on):
    found = findings(source)
    assert {(f.kind, f.status, spans(f.works_on)) for f in found} == {(kind, "uncovered", works_on)}
    assert name is None or {f.name for f in found} == {name}
    assert len(found) + len(found[0].works_on) == 11


@pytest.mark.parametrize("source", HARMLESS)
def test_code_that_runs_on_every_release_has_no_finding(findings, source):
    assert findings(source) == []


def test_each_name_and_keyword_is_reported_on_its_own_line(verdicts):
    source = """
        from megatron.core.utils import (
            divide,
            unwrap_model,
        )
        from megatron.core import mpu
        mpu.is_pipeline_first_stage(
            ignore_virtual=False,
            vp_stage=0,
        )
    """
    assert verdicts(source, "0.12") == [(3, "uncovered"), (8, "uncovered")]


def test_an_argument_that_lands_on_another_parameter_is_found(findings):
    source = """
        from megatron.core import mpu
        def start(use_sharp, context_parallel_size):
            mpu.initialize_model_parallel(1, 1, None, None, use_sharp, context_parallel_size)
    """
    assert findings(source, "0.11") == []
    (found,) = findings(source, "0.12")
    assert "gets use_sharp in the position of pipeline_model_parallel_comm_backend" in found.message


def test_names_classes_and_flags_are_followed_across_files(findings):
    compat = """
        from megatron.core import __version__, mpu
        from megatron.core.models.gpt import GPTModel
        NEW = __version__ >= "0.13"
        class Base(GPTModel): pass
    """
    source = "from package import use"
    use = """
        from .compat import NEW, Base, mpu
        mpu.is_pipeline_first_stage(vp_stage=0)
        Base(*[], vp_stage=0)
        if NEW:
            mpu.is_pipeline_last_stage(vp_stage=0)
    """
    found = findings(source, "0.12", package__compat=compat, package__use=use)
    assert [(f.path.rpartition("/")[2], f.line) for f in found] == [("use.py", 2), ("use.py", 3)]


def test_the_bridge_is_the_one_that_goes_with_the_release(findings):
    found = findings("from megatron.bridge.peft.utils import create_peft")
    assert (spans({f.release for f in found}), spans(found[0].works_on)) == ("0.15-0.17", "0.18-0.21")


def test_a_provider_has_the_fields_of_the_bridge_and_of_the_core(findings):
    source = (
        f"from megatron.bridge.models import GPTModelProvider as P\nP({SIZES}, seq_length=1, moe_extended_tp=False)"
    )
    found = findings(source)
    assert {(f.name, spans(f.works_on)) for f in found} == {("GPTModelProvider.moe_extended_tp", "0.15-0.16")}


def test_a_copy_of_megatron_training_that_is_scanned_stands_for_itself(findings):
    files = {"megatron__training__own": "from megatron.core.utils import never_there\nvalue = 1"}
    found = findings("from megatron.training.own import value", "0.21", **files)
    assert [finding.name for finding in found] == ["megatron.core.utils.never_there"]
