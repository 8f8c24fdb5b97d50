"""Run jaxkern beside its peers, and print Markdown tables."""

import argparse
import os
import platform
from importlib.metadata import version
from pathlib import Path

import jax

from experiments.benchmarks import (
    classifier,
    devices,
    family,
    first_calls,
    intervals,
    optimisation,
    reliability,
    ridge,
    scale,
    sparse,
    svm,
    svm_tuning,
    sweep,
    switches,
)
from experiments.benchmarks.datasets import Library

MODULES = (
    first_calls,
    reliability,
    ridge,
    svm,
    svm_tuning,
    family,
    classifier,
    sparse,
    optimisation,
    intervals,
    scale,
    sweep,
    switches,
    devices,
)
TABLES = {name: table for module in MODULES for name, table in module.TABLES.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; by default all")
    parser.add_argument("--data", type=Path, help="a folder of NAME.npz files that hold X and y")
    parser.add_argument("--sets", nargs="+", help="use only the data sets with these names")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(TABLES):
        parser.error(f"unknown tables {sorted(unknown)}: choose from {list(TABLES)}")
    library = Library(arguments.data, arguments.sets)
    print(
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, Python "
        f"{platform.python_version()}, JAX {version('jax')}, scikit-learn {version('scikit-learn')}"
    )
    for name in arguments.tables or TABLES:
        print(f"\n### {name}\n")
        TABLES[name](library)


if __name__ == "__main__":
    main()
