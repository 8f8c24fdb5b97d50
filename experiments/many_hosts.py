"""Fit one model on several hosts. Start this on each of them, with its own `--process`.

    python experiments/many_hosts.py --coordinator 10.0.0.1:4000 --processes 2 --process 0
    python experiments/many_hosts.py --coordinator 10.0.0.1:4000 --processes 2 --process 1

Every host needs the same data, and gets the same fit. JAX's runtime has no authentication, so use
a network that you trust.
"""

import argparse
import json

import jax
import numpy as np

import jaxkern as jk


def predictions(rows):
    X = np.random.default_rng(0).normal(size=(rows, 3))
    y, kernel = np.sin(2 * X[:, 0]), jk.RBF(0.5)
    models = {
        "CG": jk.Ridge(kernel, 0.1, solver=jk.CG(1e-10)),
        "Nystrom": jk.Ridge(kernel, 0.1, solver=jk.Nystrom(100)),
        "SVM": jk.SVMRegressor(kernel, tol=1e-7),
    }
    return {name: model.fit(X, y).predict(X[:5]).tolist() for name, model in models.items()}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--coordinator", required=True, help="address and port of process 0")
    parser.add_argument("--processes", type=int, required=True)
    parser.add_argument("--process", type=int, required=True)
    parser.add_argument("--rows", type=int, default=10_000)
    arguments = parser.parse_args()
    # Left out, these would listen on every interface and ask cloud services for a cluster.
    jax.distributed.initialize(
        coordinator_address=arguments.coordinator,
        coordinator_bind_address=arguments.coordinator,
        num_processes=arguments.processes,
        process_id=arguments.process,
        cluster_detection_method="deactivate",
    )
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("rows",))):
        print(json.dumps(predictions(arguments.rows)))


if __name__ == "__main__":
    main()
