#!/usr/bin/env bash
# Runs a command in the project's environment, .venv, and creates or updates that first if necessary:
#
#   bash scripts/run.sh lipspline demo
#   bash scripts/run.sh pytest
#
# The interpreter is the one that .python-version names. PYTHON gives its path, if it is not on PATH.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
version=$(<"$root/.python-version")

case ${1:-} in
  "") echo "usage: bash scripts/run.sh COMMAND [ARGUMENT...], such as: lipspline demo" >&2; exit 2 ;;
  pytest) extras="[test]" ;;
  ruff | mypy) extras="[dev]" ;;
  *) extras="" ;;
esac

# In the project's directory, so that pyenv's shims read .python-version too.
has_version() { (cd "$root" && [[ $("$1" --version 2> /dev/null) == "Python $version".* ]]); }

create_venv() {
  for interpreter in ${PYTHON:+"$PYTHON"} "python$version" python3; do
    if has_version "$interpreter"; then
      (cd "$root" && "$interpreter" -m venv --clear "$venv" >&2)
      return
    fi
  done
  echo "Python $version is missing: install it (for example: uv python install $version), or set PYTHON to its path." >&2
  exit 1
}

{ has_version "$venv/bin/python" && [ -x "$venv/bin/pip" ]; } || create_venv

# A copy of pyproject.toml marks a finished installation, so an interrupted or outdated one is repeated.
marker=$venv/installed$extras.toml
if ! cmp -s "$root/pyproject.toml" "$marker"; then
  echo "Installing into $venv; the first time takes a few minutes." >&2
  "$venv/bin/python" -m pip install --quiet --editable "$root$extras" >&2
  cp "$root/pyproject.toml" "$marker"
fi
PATH=$venv/bin:$PATH exec "$@"
