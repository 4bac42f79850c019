"""The `clair-nb` command."""

from .app import main

__all__ = ["main"]
