"""Calls for the contract test, of patches whose own tests need several ranks or a process to themselves."""

from tests.support.examples import example as example
