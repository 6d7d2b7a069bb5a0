"""megatron-bridge gives None for a parameter with no mapping, and only logs a weight that the checkpoint lacks.

From 0.3 to 0.6 the None crashes the load, and filtering it out leaves the weight unloaded. A missing weight stays
uninitialised memory. 0.8 raises for both, with no way to allow either.

`build_conversion_tasks`, in subclasses too, now never returns None. It leaves out the value head and the parameters
named to `mcompat.declare_unmapped`, by global name on every rank. Any other parameter with no mapping, and any missing
weight that `mcompat.allow_partial_load` does not allow, raises one error. So does a weight in a loaded layer that no
parameter takes, such as Qwen3's attention biases. After either declaration, models are built with their weights
initialised.

It can go when megatron-bridge is strict and can skip parameters by name.
"""

from __future__ import annotations

from typing import Any

from mcompat.engine import Function, Journal, Patch, custom, has_parameter, mentions, wrap
from mcompat.engine.actions import install_wrapper
from mcompat.patches.bridges._targets import MEGATRON_BRIDGE, MODEL_BRIDGE, MODELS, megatron_bridge

_BUILD = "_mcompat_build"
_LOADING = "_mcompat_loading"
_STRICT_UPSTREAM = megatron_bridge(">=0.8")


def skip_declared(original: Function) -> Function:
    from mcompat.patches.bridges.impl.tasks import needing_tasks

    def _megatron_global_param_names_all_pp_ranks(self: Any, *args: Any, **kwargs: Any) -> Any:
        names = needing_tasks(self, original(self, *args, **kwargs))
        if build := getattr(self, _BUILD, None):
            build.names = names
        return names

    return _megatron_global_param_names_all_pp_ranks


def check_weights(original: Function) -> Function:
    from mcompat import weights as declarations
    from mcompat.patches._shadow import attribute
    from mcompat.patches.bridges.impl import tasks

    def build_conversion_tasks(self: Any, hf_pretrained: Any, megatron_model: Any, *args: Any, **kwargs: Any) -> Any:
        built = original(self, hf_pretrained, megatron_model, *args, **kwargs)
        if any(map(tasks.is_empty, built)) and (build := getattr(self, _BUILD, None)) and build.names:
            build.unmapped = tasks.empty_slots(built, build.names)
        missing = tasks.missing_weights(built, hf_pretrained)
        experts = {"experts": tasks.missing_elsewhere(built, hf_pretrained, megatron_model)}
        declarations.reject_missing({**missing, **experts}, getattr(hf_pretrained, "model_name_or_path", ""))
        if not missing:
            return built
        if getattr(self, _LOADING, False):
            if build := getattr(self, _BUILD, None):
                build.whole = built
            return tasks.loadable(built, missing)
        # An export needs these parameters too, and the bridge gives a module only to those that it finds.
        source = hf_pretrained.state.source
        keys = [*source.get_all_keys(), *(name for names in missing.values() for name in names)]
        with attribute(source, "get_all_keys", lambda: keys):
            return original(self, hf_pretrained, megatron_model, *args, **kwargs)

    return build_conversion_tasks


def check_slots(original: Function) -> Function:
    """Only the outermost call judges, because an override may fill the slots that its base left empty."""
    from mcompat import weights as declarations
    from mcompat.patches._shadow import attribute
    from mcompat.patches.bridges.impl import tasks

    def build_conversion_tasks(self: Any, hf_pretrained: Any, megatron_model: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(self, _BUILD):
            return original(self, hf_pretrained, megatron_model, *args, **kwargs)
        # A provider's hook keeps its bridge, whose names may be those of the last model: the actor's, say.
        vars(self).pop("_cached_param_names", None)
        build = tasks.Build()
        with attribute(self, _BUILD, build):
            built = original(self, hf_pretrained, megatron_model, *args, **kwargs)
        filled = [task for task in built if not tasks.is_empty(task)]
        if len(filled) < len(built) and not build.unmapped:
            names = self._megatron_global_param_names_all_pp_ranks(megatron_model)
            build.unmapped = tasks.empty_slots(built, names)
        declarations.reject_unmapped(set(build.unmapped) - set(map(tasks.name_of, filled)))
        if getattr(self, _LOADING, False):
            tasks.reject_unused([*filled, *build.whole], hf_pretrained)
        return filled

    return build_conversion_tasks


def check_every_class(base: type, journal: Journal) -> None:
    def check(cls: type) -> None:
        if "build_conversion_tasks" in vars(cls):
            install_wrapper(journal, cls, "build_conversion_tasks", check_slots)

    def __init_subclass__(cls: type, /, **kwargs: Any) -> None:
        super(base, cls).__init_subclass__(**kwargs)  # type: ignore[arg-type]
        check(cls)

    classes: list[Any] = [base]
    for cls in classes:
        classes += [subclass for subclass in cls.__subclasses__() if subclass not in classes]
        check(cls)
    journal.set(base, "__init_subclass__", classmethod(__init_subclass__))


def explain_unmapped(original: Function) -> Function:
    from mcompat import weights as declarations
    from mcompat.patches.bridges.impl import tasks

    def _validate_conversion_mappings(
        self: Any, mapping_registry: Any, global_param_names: Any, hf_keys: Any = None
    ) -> Any:
        try:
            # Inside a build, `check_weights` looks for the missing weights.
            return original(self, mapping_registry, global_param_names, None if hasattr(self, _BUILD) else hf_keys)
        except ValueError:
            declarations.reject_unmapped(tasks.without_mapping(self, mapping_registry, global_param_names))
            raise

    return _validate_conversion_mappings


def mark_load(original: Function) -> Function:
    from mcompat.patches._shadow import attribute

    def load_weights_hf_to_megatron(self: Any, *args: Any, **kwargs: Any) -> Any:
        with attribute(self, _LOADING, True):
            return original(self, *args, **kwargs)

    return load_weights_hf_to_megatron


def mark_stream(original: Function) -> Function:
    from mcompat.patches._shadow import attribute

    def stream_weights_hf_to_megatron(
        self: Any, hf_pretrained: Any, megatron_model: Any, conversion_tasks: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if conversion_tasks is None:
            chunks = megatron_model if isinstance(megatron_model, list) else [megatron_model]
            with attribute(self, _LOADING, True):
                conversion_tasks = self.build_conversion_tasks(hf_pretrained, chunks)
        yield from original(self, hf_pretrained, megatron_model, conversion_tasks, *args, **kwargs)

    return stream_weights_hf_to_megatron


def initialize(original: Function) -> Function:
    """The bridge turns initialisation off for a model that it is about to load."""
    from mcompat.weights import any_declared

    def build(*args: Any, **kwargs: Any) -> Any:
        if any_declared():
            config = args[0] if args else kwargs.get("model_provider") or kwargs["model_config"]
            getattr(config, "transformer", config).perform_initialization = True
        return original(*args, **kwargs)

    return build


PATCH = Patch(
    id="megatron-bridge-strict-loading",
    symptom="AttributeError: 'NoneType' object has no attribute 'megatron_module'",
    when=MEGATRON_BRIDGE,
    kind="correction",
    actions=[
        wrap(
            f"{MODEL_BRIDGE}._megatron_global_param_names_all_pp_ranks",
            skip_declared,
            confirm=mentions("_cached_param_names"),
        ),
        wrap(
            f"{MODEL_BRIDGE}.build_conversion_tasks",
            check_weights,
            confirm=mentions("_megatron_global_param_names_all_pp_ranks"),
        ),
        custom(MODEL_BRIDGE, check_every_class, confirm=lambda bridge: hasattr(bridge, "build_conversion_tasks")),
        wrap(
            f"{MODEL_BRIDGE}._validate_conversion_mappings",
            explain_unmapped,
            confirm=mentions("megatron_to_hf_lookup"),
            when=_STRICT_UPSTREAM,
        ),
        wrap(f"{MODEL_BRIDGE}.load_weights_hf_to_megatron", mark_load, confirm=mentions("build_conversion_tasks")),
        wrap(f"{MODEL_BRIDGE}.stream_weights_hf_to_megatron", mark_stream, confirm=mentions("build_conversion_tasks")),
        wrap(f"{MODELS}.model_provider:_create_model", initialize, confirm=has_parameter("model_provider")),
        wrap(
            f"{MODELS}.model_provider:build_distributed_models",
            initialize,
            confirm=has_parameter("model_config"),
            when=_STRICT_UPSTREAM,
        ),
    ],
)
