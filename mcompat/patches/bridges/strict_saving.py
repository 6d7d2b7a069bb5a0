"""The bridges can leave a whole shard out of a saved folder and return normally, and they write over the old one.

One weight of the source that the model lacks, such as a multi-token prediction layer, is enough to lose its shard.
A save now writes every weight of the model and accounts for every weight of the source, or raises on every rank with
the names. It takes the place of an earlier save only when it is whole. A model with mcompat's value head is saved as
a token classifier with one label. [The bridges' page](bridges.md#saving) has the rules.

It can go when the bridges save strictly and atomically.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from mcompat.engine import Function, Patch, mentions, refuse, signature_of, wrap
from mcompat.patches.bridges._targets import AUTO_BRIDGE, BRIDGE, MBRIDGE, MEGATRON_BRIDGE, megatron_bridge


def for_mbridge(original: Function) -> Function:
    signature = signature_of(original)

    def save_weights(self: Any, models: Any, weights_path: str, *args: Any, **kwargs: Any) -> None:
        from mcompat._together import rank, together
        from mcompat.hf_folder import weight_files
        from mcompat.patches._shadow import attribute
        from mcompat.patches.bridges.impl import classifier, shards, staging

        options = signature.bind(self, models, weights_path, *args, **kwargs).arguments
        config, reader, score = self.hf_config, self.safetensor_io, classifier.score_of(models)
        with staging.staged(weights_path) as folder:
            with together(f"save {weights_path}"), attribute(config, "architectures", _policy_names(config)):
                origin = Path(reader.hf_dir if reader else folder)
                source = shards.Source(origin, (reader.index or weight_files(origin)) if reader else {}, config)
                if rank() == 0:
                    config.save_pretrained(folder)
            stream, source = classifier.with_score(self.export_weights(models), source, score)
            strict, spill = options.get("strict", True), options.get("memory_efficient", False)
            shards.write(stream, folder, source, strict, spill=spill)
            classifier.describe(folder, score)

    return save_weights


def _policy_names(config: Any) -> Any:
    from mcompat.patches.bridges.impl.classifier import as_policy

    return config.architectures and as_policy(config.architectures)


def _write(
    source: Any, config: Any, score: Any, generator: Any, folder: Any, strict: bool = True, **options: Any
) -> Any:
    """In the place of the source's `save_generator`. No closure: 0.2 pickles the source between pipeline stages."""
    from mcompat.patches.bridges.impl import classifier, shards

    prefixes, suffixes, names = (
        tuple(options.get(f"ignored_source_{kind}") or ()) for kind in ("key_prefixes", "key_suffixes", "keys")
    )

    def may_omit(name: str) -> bool:
        return name.startswith(prefixes) or name.endswith(suffixes) or name in names

    origin = shards.Source(Path(source.path), source.key_to_filename_map, config, may_omit)
    stream, origin = classifier.with_score(generator, origin, score)
    every = options.get("save_every_n_ranks", 1) if options.get("distributed_save") else None
    return shards.write(stream, Path(folder), origin, strict, every)


def save_weights(original: Function) -> Function:
    def save_hf_weights(self: Any, model: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        from contextlib import ExitStack

        from mcompat._together import rank
        from mcompat.hf_folder import CONFIG
        from mcompat.patches._shadow import attribute
        from mcompat.patches.bridges.impl import classifier, staging
        from mcompat.patches.bridges.impl.hf_config import config_of

        source = getattr(getattr(self.hf_pretrained, "state", None), "source", None)
        with staging.staged(path) as folder, ExitStack() as shadows:
            score = classifier.score_of(model)
            if hasattr(source, "save_generator"):
                write = partial(_write, source, config_of(self), score)
                shadows.enter_context(attribute(source, "save_generator", write))
            elif score:
                why = "it has no weights to follow. Make the bridge with from_hf_pretrained"
                refuse("Saving a critic through a bridge made from a config", why=why, package="megatron-bridge")
            result = original(self, model, folder, *args, **kwargs)
            if score and rank() == 0 and not (folder / CONFIG).exists():
                config_of(self).save_pretrained(folder)  # a policy's config would not describe these weights
            classifier.describe(folder, score)
        return result

    return save_hf_weights


def save_folder(original: Function) -> Function:
    def save(self: Any, model: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat.patches.bridges.impl import staging

        with staging.staged(path) as folder:
            return original(self, model, folder, *args, **kwargs)

    return save


def save_adapter(original: Function) -> Function:
    def save_hf_adapter(self: Any, model: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        from mcompat._together import unshared
        from mcompat.patches.bridges.impl import staging

        with staging.staged(path) as folder:
            try:
                return original(self, model, folder, *args, **kwargs)
            except Exception as error:  # the other ranks may be waiting at the bridge's own barrier
                raise unshared(error) from error.__cause__

    return save_hf_adapter


_SYMPTOM = "A saved folder lacks a shard, such as the one with lm_head.weight, and the save returned normally"

PATCHES = (
    Patch(
        id="mbridge-strict-saving",
        symptom=_SYMPTOM,
        when=MBRIDGE,
        kind="correction",
        actions=[wrap(f"{BRIDGE}.save_weights", for_mbridge, confirm=mentions("safetensor_io"))],
    ),
    Patch(
        id="megatron-bridge-strict-saving",
        symptom=_SYMPTOM,
        when=MEGATRON_BRIDGE,
        kind="correction",
        actions=[
            wrap(f"{AUTO_BRIDGE}.save_hf_weights", save_weights, confirm=mentions("save_generator")),
            wrap(f"{AUTO_BRIDGE}.save_hf_pretrained", save_folder, confirm=mentions("save_hf_weights")),
            wrap(
                f"{AUTO_BRIDGE}.save_hf_adapter",
                save_adapter,
                confirm=mentions("export_adapter_weights"),
                when=megatron_bridge(">=0.4"),
            ),
        ],
    ),
)
