#!/usr/bin/env bash
# Installs the last commit in each way that users do, and runs a training step outside the clone.
# usage: tests/install/run.sh [CASE...]    It compiles for each case, and needs 20 GB of disk.
set -euo pipefail

repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export EMBMODS_BUILD_CACHE=$work/cache TMPDIR=$work

python3 -m venv env
env/bin/pip install --quiet --no-compile torch==2.13.0 numpy build uv
mv env template
uv=$work/template/bin/uv

train() { env/bin/python "$repository/tests/install/train_step.py"; }
pip_install() { env/bin/pip install --quiet "$@"; }
uv_install() { "$uv" pip install --quiet --python env/bin/python "$@"; }
with_versions() {
  rm -rf env
  "$1" -m venv env
  uv_install "torch==$2" numpy
  pip_install ./clone
}

case_folder() { pip_install ./clone; }
case_wheel() { env/bin/pip wheel --quiet --no-deps -w dist ./clone; pip_install dist/*.whl; }
case_sdist() { env/bin/python -m build -q --sdist -o dist clone; pip_install dist/*.tar.gz; }
case_git() { pip_install "git+file://$work/clone"; }
case_uv() { uv_install --no-cache ./clone; }
case_editable() { pip_install --editable ./clone; }
case_upgrade() { pip_install ./clone; train; uv_install "torch==2.14.*"; }
case_oldest() { with_versions "${OLDEST_PYTHON:-python3.10}" "2.11.*"; }
case_newest() { with_versions "${NEWEST_PYTHON:-python3.13}" "2.14.*"; }

for name in ${*:-folder wheel sdist git uv editable upgrade oldest newest}; do
  echo "== $name"
  rm -rf env clone dist cache
  cp -al template env # hard links spare each case a copy of torch
  git clone --quiet "$repository" clone
  "case_$name"
  [[ $name == editable ]] || rm -rf clone
  train
done
