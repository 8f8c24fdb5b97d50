"""Model files: one .npz of arrays and a JSON manifest, which is read without pickle."""

from jaxkern.storage.files import load, save
from jaxkern.storage.registry import register

__all__ = ["load", "register", "save"]
