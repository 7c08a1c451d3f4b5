# Sourced by the other scripts: `use_environment EXTRAS` sets $PYTHON to an interpreter with those extras.
# It makes .venv on first use. TLLM_EXT_PYTHON names an interpreter to take as it is instead, such as a
# TensorRT-LLM container's.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

use_environment() {
  PYTHON=${TLLM_EXT_PYTHON:-$PWD/.venv/bin/python}
  [ -z "${TLLM_EXT_PYTHON:-}" ] || return 0
  local stamp=.venv/installed-$1 wanted
  wanted=$(cat pyproject.toml scripts/constraints.txt | cksum)
  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing the project with its '$1' extra into .venv; this takes a few minutes, once." >&2
    [ -x "$PYTHON" ] || python3 -m venv .venv
    "$PYTHON" -m pip install --quiet --no-compile --constraint scripts/constraints.txt --editable ".[$1]" >&2
    echo "$wanted" >"$stamp"
  fi
  unset PYTHONDONTWRITEBYTECODE  # modules are compiled as they are first imported, which few ever are
  export PATH=$PWD/.venv/bin:$PATH
}
