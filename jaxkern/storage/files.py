"""Write and read model files."""

import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from jaxkern.storage.encoding import Encoder, decode
from jaxkern.storage.registry import UnknownTypeError

FORMAT = 1


def save(path: str | os.PathLike[str], obj: Any) -> None:
    """Write a kernel, model, fit, tuning result or estimator to exactly this path.

    An older file there is replaced only once the new one is whole. A fit contains training rows.
    """
    encoder, path = Encoder(), Path(path).resolve()
    manifest = {"jaxkern": FORMAT, "object": encoder.encode(obj), "arrays": len(encoder.arrays)}
    text = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: its folder does not exist.")
    try:
        with partial.open("xb") as file:
            if path.exists():
                partial.chmod(path.stat().st_mode)
            np.savez(file, *encoder.arrays, manifest=text, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Read what `save` wrote. The file cannot make this import or run any code.

    Args:
        like: If the file holds networks, a kernel or model with the same ones, in the same order.
            Their weights are replaced by the file's.
    """
    templates = Encoder()
    templates.encode(like)
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                manifest = json.loads(_read(archive, "manifest").tobytes())
                if (version := manifest["jaxkern"]) > FORMAT:
                    raise UnknownTypeError(
                        f"{path} has format {version}, but this jaxkern reads up to {FORMAT}. "
                        "Upgrade jaxkern."
                    )
                arrays = [_read(archive, f"arr_{number}") for number in range(manifest["arrays"])]
            return decode(manifest["object"], arrays, templates.networks)
        except (UnknownTypeError, MemoryError):
            raise
        except Exception as error:  # Damage can surface as almost anything.
            raise ValueError(f"{path} is damaged, or is not a jaxkern file: {error}") from error


def _read(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # The checksum is verified only at the end.
            raise ValueError(f"{name} is longer than its header says")
    return array
