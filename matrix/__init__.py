"""The nox sessions, one module for each area, and the environments that they run in."""
