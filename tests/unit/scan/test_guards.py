import textwrap

import pytest

PRELUDE = """\
import contextlib, dataclasses, importlib.metadata, importlib.util, inspect
import megatron.core
from megatron.core import mpu, utils
from megatron.core.transformer import TransformerConfig
from packaging import version
from mcompat.versions import matches
"""
NEW = "mpu.is_pipeline_first_stage(vp_stage=0)"  # from 0.13
FROM_013 = [
    "version.parse(megatron.core.__version__) >= version.parse('0.13.0rc0')",
    "version.Version(importlib.metadata.version('megatron_core')).minor > 12",
    "version.parse(megatron.core.__version__).release[:2] >= (0, 13)",
    "tuple(int(part) for part in megatron.core.__version__.split('.')[:2]) >= (0, 13)",
    "not megatron.core.__version__.startswith(('0.11', '0.12'))",
    "matches('>=0.13')",
    "hasattr(utils, 'get_pg_size')",
    "getattr(utils, 'get_pg_size', None) is not None",
    "'vp_stage' in inspect.signature(mpu.is_pipeline_first_stage).parameters",
    "inspect.signature(mpu.is_pipeline_first_stage).parameters.get('vp_stage', None) is not None",
    "'use_kitchen' in {field.name for field in dataclasses.fields(TransformerConfig)}",
    "'use_kitchen' in TransformerConfig.__dataclass_fields__",
    "importlib.util.find_spec('megatron.core.energy_monitor') is not None",
]
SHAPES = [
    "if TEST:\n    USE",
    "if not (TEST):\n    pass\nelse:\n    USE",
    "FLAG = TEST\ndef f(other):\n    if other and FLAG:\n        USE",
    "def f():\n    if not (TEST):\n        return\n    USE",
    "def is_new():\n    return TEST\nx = USE if is_new() else None",
    "x = (TEST) and USE",
    "if TEST:\n    def f():\n        USE",
    "FLAG = False\nif TEST:\n    FLAG = True\nif FLAG:\n    USE",
    "class A:\n    def f(self):\n        if self.new:\n            USE\n    def g(self):\n        self.new = TEST",
    "k = {}\nif TEST:\n    k['vp_stage'] = 0\nmpu.is_pipeline_first_stage(**k)",
]


def failing_series(findings, source):
    return sorted({found.release[:4] for found in findings(PRELUDE + textwrap.dedent(source)) if found.kind != "check"})


@pytest.mark.parametrize("test", FROM_013)
def test_a_version_test_is_computed_for_each_release(findings, test):
    assert failing_series(findings, f"if {test}:\n    {NEW}") == []
    assert failing_series(findings, f"if not ({test}):\n    {NEW}") == ["0.11", "0.12"]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_branch_hides_a_use_only_on_the_releases_that_skip_it(findings, shape):
    assert failing_series(findings, shape.replace("USE", NEW).replace("TEST", "matches('>=0.13')")) == []
    assert failing_series(findings, shape.replace("USE", NEW).replace("TEST", "matches('>=0.12')")) == ["0.12"]


@pytest.mark.parametrize(
    "test", ["False", "mpu.get_data_parallel_rank() == 0", "version.parse('2') < version.parse('1')"]
)
def test_a_branch_on_anything_else_hides_nothing(verdicts, test):
    assert verdicts(f"{PRELUDE}if {test}:\n    {NEW}", "0.12") == [(8, "uncovered")]


@pytest.mark.parametrize("test", ["unknown(megatron.core.__version__)", "accepts(mpu.is_pipeline_first_stage, 'x')"])
def test_a_version_test_that_cannot_be_computed_is_a_guard(verdicts, test):
    assert verdicts(f"{PRELUDE}if {test}:\n    {NEW}", "0.12") == [(8, "guarded")]


@pytest.mark.parametrize(
    ("use", "handler", "status"),
    [
        ("from megatron.core.utils import unwrap_model", "except ImportError: pass", "guarded"),
        ("from megatron.core.utils import unwrap_model", "except: pass", "guarded"),
        ("from megatron.core.utils import unwrap_model", "except ModuleNotFoundError: pass", "uncovered"),
        ("from megatron.core.utils import unwrap_model", "except ImportError: raise OSError()", "uncovered"),
        ("from megatron.core.utils import unwrap_model", "finally: pass", "uncovered"),
        ("import megatron.core.typed_torch", "except (OSError, ModuleNotFoundError): pass", "guarded"),
        ("utils.unwrap_model", "except ImportError: pass", "uncovered"),
        ("utils.unwrap_model", "except AttributeError: pass", "guarded"),
        (NEW, "except TypeError: pass", "guarded"),
        (f"def later(): {NEW}", "except TypeError: pass", "uncovered"),
    ],
)
def test_a_handler_guards_only_what_it_would_catch(verdicts, use, handler, status):
    assert verdicts(f"{PRELUDE}try:\n    {use}\n{handler}", "0.12") == [(8, status)]


@pytest.mark.parametrize(("name", "status"), [("a_frameworks_own_flag", "uncovered"), ("use_kitchen", "guarded")])
@pytest.mark.parametrize("test", ["hasattr(config, {!r})", "getattr(config, {!r}, False)"])
def test_an_instance_may_have_more_than_its_class_declares(verdicts, test, name, status):
    source = f"{PRELUDE}def f(config: TransformerConfig):\n    if {test.format(name)}:\n        {NEW}"
    assert verdicts(source, "0.12") == [(9, status)]


def test_suppress_is_a_guard(verdicts):
    assert verdicts(f"{PRELUDE}with contextlib.suppress(TypeError):\n    {NEW}", "0.12") == [(8, "guarded")]


def test_a_fallback_counts_only_where_the_first_choice_fails(verdicts):
    source = """
        try:
            from megatron.core.process_groups_config import ProcessGroupCollection
        except ImportError:
            from megatron.core.process_groups_config import ModelCommProcessGroups
    """
    assert verdicts(source, "0.16") == []
    assert verdicts(source, "0.13") == [(2, "guarded")]
    assert verdicts(source, "0.11") == [(2, "guarded"), (4, "uncovered")]


@pytest.mark.parametrize("test", ["HAVE", "get_pg_size is not None", "get_pg_size"])
def test_the_outcome_of_a_guarded_import_is_a_version_test(verdicts, test):
    source = f"""
        from megatron.core import mpu
        try:
            from megatron.core.utils import get_pg_size
            HAVE = True
        except ImportError:
            HAVE, get_pg_size = False, None
        if {test}:
            {NEW}
            mpu.is_inside_encoder()
    """
    assert verdicts(source, "0.12") == [(3, "guarded")]
    assert verdicts(source, "0.14") == [(9, "uncovered")]


def test_a_name_that_the_program_installs_itself_is_guarded(verdicts):
    source = "if not hasattr(utils, 'unwrap_model'):\n    utils.unwrap_model = print\nutils.unwrap_model(1)"
    assert verdicts(PRELUDE + source, "0.12") == [(9, "guarded")]


def test_a_program_that_refuses_a_release_is_told_so_once(findings):
    (found,) = findings(f"{PRELUDE}if not matches('>=0.13'):\n    raise RuntimeError()\n{NEW}", "0.12")
    assert (found.line, found.kind, found.status) == (7, "check", "uncovered")
