"""The scanner never imports Megatron, so here its data and its verdicts are held against the real thing."""

import dataclasses
import inspect
import sys
import textwrap
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

from mcompat.engine.actions import load
from mcompat.engine.selection import Selection
from mcompat.errors import UnsupportedError
from mcompat.patches.manifest import PATCHES
from mcompat.scan import api, coverage
from mcompat.scan.findings import scan
from mcompat.scan.sources import Sources
from mcompat.scan.terms import Attr, Class, term_at
from mcompat.scan.values import in_core
from mcompat.versions import installed
from tests.support import models
from tests.support.api_data import compare_with_imported_modules
from tests.support.processes import patched, stock

RELEASE, CORE_PATH = installed().version, installed().path
DEFAULTS = Selection(defaults=True)
# One statement a line. Each works on some releases only.
PROGRAM = """\
from megatron.core.utils import unwrap_model
from megatron.core.utils import get_pg_size
from megatron.core.process_groups_config import ModelCommProcessGroups
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.torch_norm import WrappedTorchNorm
import megatron.core.transformer.moe.router_replay
from megatron.core import parallel_state as mpu; mpu.is_pipeline_first_stage(vp_stage=None)
from megatron.core import mpu; mpu.get_dynamic_data_context_parallel_groups
from megatron.core.enums import ModelType; ModelType.encoder_and_decoder
from megatron.core.transformer import TransformerConfig as C; C(num_layers=1, hidden_size=8, num_attention_heads=1).fp4
from megatron.core.optimizer import OptimizerConfig; OptimizerConfig(optimizer_cpu_offload=False)
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec as f; f(moe_use_legacy_grouped_gemm=False)
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout as L; L("Et|L", 2)
from megatron.core.packed_seq_params import PackedSeqParams; PackedSeqParams(cp_partition_mode=None)
from megatron.core import mpu; mpu.is_pipeline_last_stage(True, None)
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset as f; f(config(), None, 0)
from megatron.core.transformer.transformer_block import get_num_layers_to_build as f; f(config(), None)
from megatron.core.pipeline_parallel import get_forward_backward_func as f; f(1, None)
from megatron.core.utils import scaled_init_method_normal as f; f(0.1, 2, 1.0)
from megatron.core.models.common.embeddings import RotaryEmbedding as R; R(4, 1.0)(8, 0, False, None)
from megatron.core.transformer import TransformerLayer as L; L(config(), layer())(hidden_states=x, attention_mask=None)
"""
# Each is put into a GPT in the place of Megatron's own class, and fits some releases only.
SUBCLASSES = {
    "constructor": """
        from megatron.core.transformer import TransformerLayer
        class Own(TransformerLayer):
            def __init__(self, config, submodules, layer_number=1):
                super().__init__(config, submodules, layer_number)
    """,
    "forward": """
        from megatron.core.transformer.attention import SelfAttention
        class Own(SelfAttention):
            def forward(self, x, attention_mask, inference_context=None, rotary_pos_emb=None, rotary_pos_cos=None,
                        rotary_pos_sin=None, attention_bias=None, packed_seq_params=None, sequence_len_offset=None):
                return x, None
    """,
    "method": """
        from megatron.core.transformer.attention import SelfAttention
        class Own(SelfAttention):
            def get_query_key_value_tensors(self, hidden_states, key_value_states=None):
                return super().get_query_key_value_tensors(hidden_states, key_value_states)
    """,
    "hook": """
        from megatron.core.transformer import TransformerLayer
        class Own(TransformerLayer):
            calls = []
            def _forward_mlp(self, hidden_states, *args, **kwargs):
                self.calls.append(1)
                return hidden_states
    """,
}


def local_spec():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    return get_gpt_layer_local_spec()


def failing_lines():
    models.initialize()
    failing = set()
    for number, line in enumerate(PROGRAM.splitlines(), 1):
        try:
            exec(line, {"config": models.config, "layer": lambda: local_spec().submodules, "x": torch.ones(8, 2, 16)})
        except (ImportError, AttributeError, TypeError, UnsupportedError):
            failing.add(number)
    return failing


def test_the_findings_are_the_lines_that_really_fail(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    findings = scan(Sources([str(tmp_path)]), [RELEASE], PATCHES, DEFAULTS).findings
    assert {finding.line for finding in findings} == stock(failing_lines)
    assert {finding.line for finding in findings if finding.status == "uncovered"} == patched(failing_lines)


def failing_subclasses():
    models.initialize()
    failing = set()
    for name, source in SUBCLASSES.items():
        exec(textwrap.dedent(source), names := {})
        spec, own = local_spec(), names["Own"]
        (spec.submodules.self_attention if "SelfAttention" in names else spec).module = own
        try:
            models.gpt(spec=spec)(**models.batch())
            assert getattr(own, "calls", True)
        except (TypeError, AssertionError):
            failing.add(name)
    return failing


def test_the_overrides_found_are_those_that_really_fail(tmp_path):
    for name, source in SUBCLASSES.items():
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
    findings = scan(Sources([str(tmp_path)]), [RELEASE], PATCHES, DEFAULTS).findings
    assert {Path(finding.path).stem for finding in findings} == stock(failing_subclasses)
    uncovered = {Path(finding.path).stem for finding in findings if finding.status == "uncovered"}
    assert uncovered == patched(failing_subclasses)


def test_the_data_has_the_names_and_parameters_of_the_imported_modules():
    wrong, compared = stock(compare_with_imported_modules, "megatron.core")
    assert not wrong, "\n".join(wrong)
    assert compared > 300


class Entered(BaseException):
    """Megatron's own function was reached, so its arguments were accepted."""


def rejects_keyword(location, keyword, companions=()):
    """Many patches hide their keywords from the signature, so make the call, and stop it at Megatron's door."""
    function = load(location)
    signature = inspect.signature(function).parameters.values()
    required = [p for p in signature if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    arguments = {p.name: MagicMock() for p in required if p.name != "self" and not companions}
    owner = load(location.rpartition(".")[0]) if "." in location.partition(":")[2] else None
    instance = []
    if owner and any(p.name == "self" for p in required):
        instance = [object.__new__(owner) if dataclasses.is_dataclass(owner) else MagicMock()]

    def stop(frame, event, _):
        code = frame.f_code
        if code.co_name in (function.__name__, "__post_init__") and code.co_filename.startswith(CORE_PATH):
            raise Entered

    sys.settrace(stop)
    try:
        function(*instance, **{**arguments, **dict.fromkeys([keyword, *companions])})
    except (Entered, Exception) as error:
        unknown = f"keyword argument '{keyword}'" in str(error) or (
            "deprecated" in str(error) and keyword in str(error)
        )
        return isinstance(error, TypeError) and unknown
    finally:
        sys.settrace(None)
    return False


def is_stand_in(value):
    try:
        value() if isinstance(value, type) else None
    except Exception as error:
        return isinstance(error, UnsupportedError)
    return False


def what_the_release_lacks():
    """The manifest's claims that make a difference here, with the cover that a scan would report."""
    data = api.load()
    published = data.world(RELEASE)
    covers = coverage.covers(published, PATCHES, DEFAULTS)
    world = data.world(RELEASE, covers=covers)
    for entry in filter(in_core, covers):
        location, _, keyword = entry.rstrip(")").partition("(")
        term = term_at(location)
        if ":" in keyword:  # a form of call by position, for which PROGRAM has real calls
            continue
        if "models.hybrid" in location and not installed("triton"):  # without it the old names do not import either
            continue
        if keyword:
            callee = published.callee(published.likely(term))
            if callee and not {keyword, f"{keyword}=", "**kwargs"} & set(callee.parameters):
                yield location, keyword, covers[entry].patch, None
            continue
        trail = world.new_trail()
        world.value(term)
        if covers[entry] in trail:
            on_instance = isinstance(term, Attr) and isinstance(world.likely(term.base), Class)
            yield location, "", covers[entry].patch, None if on_instance else any(c.refuses for c in trail if c)


def has(location):
    module, _, path = location.partition(":")
    __import__(module)
    owner, _, name = path.rpartition(".")
    if owner:  # a field may be there only for instances
        return inspect.getattr_static(load(f"{module}:{owner}"), name, has) is not has
    return not path or hasattr(sys.modules[module], name)


def false_claims(claims):
    models.initialize()
    for location, keyword, patch, refuses in claims:
        try:
            if keyword:
                # Some belong to another release's whole calling form, and are accepted only as a part of it.
                form = [claim[1] for claim in claims if (claim[0], claim[2]) == (location, patch)]
                rejected = all(rejects_keyword(location, keyword, others) for others in ((), form))
                fault = rejected and "is rejected"
            elif not has(location):
                fault = "is missing"
            else:
                differs = refuses is not None and ":" in location and is_stand_in(load(location)) != refuses
                fault = differs and ("does not refuse" if refuses else "is a stand-in, but not in `refuses`")
        except ImportError as error:
            fault = f"is missing: {error}"
        if fault:
            yield f"{patch}: {location}{f'({keyword})' if keyword else ''} {fault}"


def list_false_claims(claims):
    return list(false_claims(claims))


@pytest.fixture(scope="module")
def claims():
    return list(what_the_release_lacks())


def test_what_scan_calls_covered_works_with_the_patches(claims):
    wrong = patched(list_false_claims, claims)
    assert not wrong, "\n".join(wrong)


def test_none_of_it_works_without_them(claims):
    failing = {line.split()[1] for line in stock(list_false_claims, claims)}
    assert failing == {location + (keyword and f"({keyword})") for location, keyword, *_ in claims} != set()
