#!/usr/bin/env bash
# Install a wheel, or the given requirement, beside the dependencies of the given Python. Then run
# the README's first example with it, from outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

[ $# -gt 1 ] || "$python" -m pip wheel -q --no-deps "$root"
"$python" -m pip install -q --no-deps --target site "${2:-$(echo ./*.whl)}"
{
  awk '/^```python/ { inside = 1; next } inside && /^```/ { exit } inside' "$root/README.md"
  echo "assert '/site/jaxkern/' in jk.__file__, jk.__file__"
  echo "jk.save('result.npz', result); jk.plot.history(jk.load('result.npz'))"
} > example.py
MPLBACKEND=Agg PYTHONPATH="$work/site" "$python" example.py
