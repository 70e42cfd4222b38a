#!/bin/sh
# Builds and tests the wheel of the last commit, for every Linux that PyTorch's wheels serve. It publishes nothing.
set -eu
cd "$(dirname "$0")/.."
mkdir -p dist
docker run --rm -v "$PWD:/checkout:ro" -v "$PWD/dist:/dist" "quay.io/pypa/manylinux_2_28_$(uname -m)" sh -euc '
  git config --global --add safe.directory "*"
  git clone /checkout /tutti
  cd /tutti
  make PYTHON=/opt/python/cp312-cp312/bin/python test-packaging
  cp dist/*.whl /dist
'
