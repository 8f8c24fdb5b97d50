"""Write and read model files."""

import contextlib
import json
import math
import os
import stat
import uuid
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from jaxkern.storage.encoding import Encoder, decode
from jaxkern.storage.registry import UnknownTypeError

FORMAT = 2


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
    if path.exists() and not path.is_file():
        raise ValueError(f"Cannot save to {path}: it exists, and is not a regular file.")
    try:
        with partial.open("xb") as file:
            if path.exists():
                _copy_access(path.stat(), partial)
            np.savez(file, *encoder.arrays, manifest=text, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _copy_access(old: os.stat_result, new: Path) -> None:
    """Give the new file to the old one's owner and group, as far as this user may."""
    mode = old.st_mode
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(new, old.st_uid, -1)
        try:
            os.chown(new, -1, old.st_gid)
        except OSError:  # What the old group could do is not meant for another.
            mode &= ~stat.S_IRWXG
    new.chmod(mode)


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
                _check_sizes(archive, os.fstat(file.fileno()).st_size)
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


def _check_sizes(archive: zipfile.ZipFile, size: int) -> None:
    """Members that are compressed, or that overlap, could be far larger than their file."""
    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
        raise ValueError("it is compressed, and save writes no such file")
    if sum(member.file_size for member in archive.infolist()) > size:
        raise ValueError("its members claim more bytes than it has")


def _read(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(info := archive.getinfo(f"{name}.npy")) as member:
        is_short = npy.read_magic(member) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(
            member
        )
        # Reading to exactly the end also verifies the checksum.
        if (
            not dtype.hasobject
            and member.tell() + math.prod(shape) * dtype.itemsize != info.file_size
        ):
            raise ValueError(f"{name} does not have the size that its header says")
        member.seek(0)
        return npy.read_array(member, allow_pickle=False)
