#!/usr/bin/env bash
# Builds a Bento that carries a bundle and this checkout of pcir. Run it where pcir is installed.
set -euo pipefail

if [ $# -lt 1 ]; then
  echo "Usage: [EXTRAS=cpu] $0 BUNDLE [options of bentoml build]" >&2
  exit 2
fi
bundle=$1
shift
root=$(cd "$(dirname "$0")/../.." && pwd)
export BENTOML_DO_NOT_TRACK=True

pcir inspect "$bundle" >/dev/null # A damaged bundle is refused now, not at the Bento's start.

# BentoML takes files from one folder only, and pcir is on no package index.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
context=$scratch/src # A requirement under src/wheels is rewritten to the Bento's own copy.
mkdir "$context"
cp -RL "$bundle" "$context/bundle"
cp "$root/deploy/bento/bentofile.yaml" "$root/constraints.txt" "$context"
python -m pip wheel --quiet --no-deps --wheel-dir "$context/wheels" "$root"

cd "$context"
cat >requirements.txt <<END
--constraint $context/constraints.txt
pcir[${EXTRAS:-cpu}] @ file://$(ls "$context"/wheels/*.whl)
END
bentoml build "$@"
