# Sourced by the other scripts. It moves to the top of the checkout, and defines how they install things.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
unset PYTHONDONTWRITEBYTECODE  # An installed copy has bytecode, and starts much faster for it.

# use_venv FOLDER SPECIFIER: installs the project, again only after pyproject.toml has changed.
use_venv() {
    local stamp="$1/installed" wanted
    wanted="$PWD $2 $(cksum <pyproject.toml)"
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing Harvester into $1 ..." >&2
        "${PYTHON:-python3}" -c 'import ensurepip' 2>/dev/null || need_programs ensurepip=python3-venv
        "${PYTHON:-python3}" -m venv "$1"
        "$1/bin/python" -m pip install --quiet --editable "$2"
        echo "$wanted" >"$stamp"
    fi
    PATH="$PWD/$1/bin:$PATH"
}

# need_programs PROGRAM=DEBIAN_PACKAGE...
need_programs() {
    local pair missing=() as_root=()
    for pair in "$@"; do
        command -v "${pair%=*}" >/dev/null || missing+=("${pair#*=}")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    if ! command -v apt-get >/dev/null; then
        echo "Install what Debian calls ${missing[*]}, and run this again." >&2
        exit 1
    fi
    echo "Installing ${missing[*]} ..." >&2
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
        "${missing[@]}" >/dev/null
}

# The tests run servers of their own. Debian would also make one and start it, unless it is told not to.
need_postgres() {
    local as_root=() setting=/etc/postgresql-common/createcluster.d/harvester-tests.conf
    if command -v initdb >/dev/null || compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null; then
        return 0
    fi
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    need_programs pg_createcluster=postgresql-common
    echo "create_main_cluster = false" | "${as_root[@]}" install -D -m 644 /dev/stdin "$setting"
    need_programs initdb=postgresql
    "${as_root[@]}" rm "$setting"
}

# Some tests compile programs and extension modules.
need_desktop_tools() {
    need_programs Xvfb=xvfb cc=build-essential dbus-daemon=dbus-daemon
    [[ $(PATH="$PATH:/sbin" ldconfig -p) = *libXss.so.1* ]] || need_programs libXss=libxss1
    "${PYTHON:-python3}" -c 'import os, sys, sysconfig
sys.exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' || need_programs Python.h=python3-dev
}
