#!/bin/sh
# Runs the tests on other versions of torch, each in a virtual environment that is kept for reuse.
#
#   tools/test_versions.sh                          the oldest and the newest that are supported
#   tools/test_versions.sh --short 2.14             only the tests that lean most on torch
#   tools/test_versions.sh 2.11 2.16 -- -k scan     what follows -- goes to pytest
#
# VENVS is where the environments go. PyPI's torch takes several GB for each; to get the CPU builds,
# point PIP_EXTRA_INDEX_URL at PyTorch's CPU index.
set -u
cd "$(dirname "$0")/.." || exit
venvs=${VENVS:-${XDG_CACHE_HOME:-$HOME/.cache}/subgraph_lower-venvs}

short="attention_operator deploying direct_call freezing scan_torch torch_versions"

versions= files=
while [ $# -gt 0 ] && [ "$1" != -- ]; do
  case $1 in
    --short) files=$(printf 'tests/test_%s.py ' $short); shift; continue ;;
    *[!0-9.]* | "") echo "$0: '$1' is not a version such as 2.11" >&2; exit 2 ;;
  esac
  versions="$versions $1"
  shift
done
[ $# -gt 0 ] && shift

failed=
for version in ${versions:-2.11 2.16}; do
  echo "== torch $version"
  python=$venvs/torch-$version/bin/python
  { [ -x "$python" ] || "${PYTHON:-python3}" -m venv "$venvs/torch-$version"; } &&
    "$python" -m pip install --quiet --no-compile "torch==$version.*" hypothesis jsonschema numpy pytest -e . &&
    "$python" -m pytest $files "$@" || failed="$failed $version"
done
[ -z "$failed" ] || { echo "failed on torch$failed" >&2; exit 1; }
