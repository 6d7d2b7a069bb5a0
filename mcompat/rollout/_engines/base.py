"""What `sync_weights` and `check_agreement` ask of an engine."""

from __future__ import annotations

import abc
import functools
import inspect
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from mcompat.errors import UnsupportedError
from mcompat.rollout import _layout
from mcompat.versions.locate import installed
from mcompat.versions.table import ENGINE_RELEASES

_layouts: weakref.WeakKeyDictionary[Any, _layout.Layout] = weakref.WeakKeyDictionary()


class Scored(NamedTuple):
    tokens: list[int]  # those given, and then the engine's most likely next token
    log_probs: list[float]  # of each token but the first


class Engine(abc.ABC):
    package: ClassVar[str]
    # The attributes in use, as in "name.name" and "name(keyword, keyword)". Checked before any weight is changed.
    interface: ClassVar[Sequence[str]] = ()
    may_not_tie: ClassVar[bool] = False  # some of its models keep a head of their own, whatever the config says

    config: Any  # Hugging Face's
    dtype: Any
    trust_remote_code = False
    longest: int | None = None  # the most tokens that it scores

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        for use in self.interface:
            path, _, keywords = use.rstrip(")").partition("(")
            try:
                found = functools.reduce(getattr, path.split("."), engine)
                if keywords:
                    inspect.signature(found).bind_partial(**dict.fromkeys(keywords.split(", ")))
            except (AttributeError, TypeError) as error:
                raise self.other_interface(f"{type(engine).__name__}.{use}") from error

    @classmethod
    def other_interface(cls, what: str) -> UnsupportedError:
        found = installed(cls.package)
        return UnsupportedError(
            f"{cls.package} {found and found.version} has no {what}. "
            f"mcompat.rollout is tested with {cls.package} {ENGINE_RELEASES[cls.package]}."
        )

    @property
    def vocabulary(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    def layout(self) -> _layout.Layout:
        if self.engine not in _layouts:
            _layouts[self.engine] = _layout.of_config(self.config, self.trust_remote_code)
        return _layouts[self.engine]

    @abc.abstractmethod
    def begin(self, bucket_bytes: int) -> None:
        """Get ready for an update."""

    @abc.abstractmethod
    def add(self, name: str, weight: Any) -> None:
        """Put a weight in the bucket."""

    @abc.abstractmethod
    def send(self) -> None:
        """Update the engine from the bucket, and empty that."""

    @abc.abstractmethod
    def end(self) -> set[str]:
        """Reset the caches. Returns the engine's own names of the parameters that it reports as not loaded."""

    @abc.abstractmethod
    def score(self, sequences: list[list[int]]) -> list[Scored]:
        """The last log-probability must come by way of the prefix cache, which engines bypass to score a prompt."""
