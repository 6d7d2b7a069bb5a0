"""On 0.16, multi-latent attention wrongly concludes that TransformerEngine is installed.

Without it, Megatron's wrappers of its layers still import, as mock objects. The attention takes that import for proof,
and passes a mock to `isinstance` in its constructor. The patch corrects that one module's `HAVE_TE`, as 0.17 does.
"""

from types import ModuleType

from mcompat.engine import Journal, Patch, custom


def holds_mock(module: ModuleType) -> bool:
    return module.HAVE_TE and not isinstance(module.TELinear, type)


def correct_flag(module: ModuleType, journal: Journal) -> None:
    journal.set(module, "HAVE_TE", False)


PATCH = Patch(
    id="mla-without-te",
    symptom="TypeError: isinstance() arg 2 must be a type, a tuple of types, or a union",
    when={"megatron-core": ">=0.16,<0.17"},
    actions=[custom("megatron.core.transformer.multi_latent_attention", correct_flag, needed=holds_mock)],
)
