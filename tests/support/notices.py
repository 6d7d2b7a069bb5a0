"""Collect mcompat's own warnings, though this process may have given them before."""

import contextlib
import warnings

from mcompat import MCompatWarning
from mcompat.engine import notices


@contextlib.contextmanager
def said():
    """Yields a list that holds the messages once the block has ended."""
    notices._given.clear()
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(each.message) for each in caught if each.category is MCompatWarning]
