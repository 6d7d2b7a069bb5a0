"""Every error and warning that mcompat raises."""


class MCompatError(Exception):
    """Base class of every mcompat error."""


class UsageError(MCompatError, ValueError):
    """An argument, setting or input is wrong."""


class PatchError(MCompatError, RuntimeError):
    """A patch could not be applied or undone."""


class UnsupportedError(MCompatError, NotImplementedError):
    """The installed release cannot do what was asked, and no exact translation exists."""


class RolloutError(MCompatError, RuntimeError):
    """A rollout engine did not take the trainer's weights, or does not agree with the trainer."""


class MCompatWarning(UserWarning):
    """A patch failed or changed a number, or the installed release is untested."""
