# Sourced after setup.sh. It builds the other systems that tests and benchmarks run in, under .venv-systems.
systems="$PWD/.venv-systems"

# need_debian NAME PACKAGE...: a Debian 13 root with these packages. It takes root.
need_debian() {
    local root="$systems/$1"
    shift
    [ "$(cat "$root/installed" 2>/dev/null)" != "$*" ] || return 0
    need_programs debootstrap=debootstrap
    echo "Installing $* into $root ..." >&2
    mkdir -p "$systems"
    [ -e "$root/etc/debian_version" ] || debootstrap --variant=minbase trixie "$root" >/dev/null
    printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$root/usr/sbin/policy-rc.d" # Start no service.
    DEBIAN_FRONTEND=noninteractive unshare --mount --pid --fork --mount-proc --root "$root" \
        apt-get install -qq -y --no-install-recommends "$@" >/dev/null
    echo "$*" >"$root/installed"
}

# Harvester itself beside Dask and scikit-learn, which the other tests must not find.
need_dataflow() {
    (use_venv "$systems/dataflow" ".[dask]")
    "$systems/dataflow/bin/python" -m pip install --quiet numpy scikit-learn
}

need_snakemake() {
    (use_venv "$systems/snakemake" ".[snakemake]")
}

need_wayland_desktops() {
    need_programs mutter=mutter sway=sway wtype=wtype
    # Debian 12's sway has only KDE's idle protocol, and its Wine is too old for programs built with today's Rust.
    need_debian debian systemd systemd-sysv dbus libpam-systemd polkitd python3 python3-venv bubblewrap \
        slirp4netns apparmor sudo python3-apt sway wtype wine wine64
}

# need_libraries NAME UV_FLAG...: Harvester's dependencies, as they are for another system.
need_libraries() {
    local folder="$systems/$1-packages"
    shift
    [ ! "$folder/fetched" -nt pyproject.toml ] || return 0
    rm -rf "$folder"
    uv pip install --quiet --only-binary :all: --link-mode copy --target "$folder" "$@" -r pyproject.toml
    touch "$folder/fetched"
}

need_container() {
    need_programs systemd-nspawn=systemd-container
    need_libraries debian --python-version 3.13
    # The container has no network, so its pip takes the README's and Ansible's packages from here.
    [ ! "$systems/debian-wheels/fetched" -nt pyproject.toml ] || return 0
    python -m pip download --quiet --python-version 3.13 --only-binary :all: --dest "$systems/debian-wheels" \
        . hatchling ansible-core
    touch "$systems/debian-wheels/fetched"
}

# need_conda NAME MICROMAMBA_ARGUMENT...
need_conda() {
    [ ! -e "$systems/$1/conda-meta" ] || return 0
    command -v micromamba >/dev/null || { echo "Install micromamba, and run this again." >&2 && exit 1; }
    micromamba create --quiet --yes --prefix "$systems/$1" --channel conda-forge "${@:2}"
}

need_windows() {
    need_conda windows --platform win-64 python=3.11
    need_libraries windows --python-version 3.11 --python-platform windows
}

need_panel() {
    need_programs xfce4-panel=xfce4-panel xfconf-query=xfconf openbox=openbox xdotool=xdotool import=imagemagick
}

# need_venv NAME PACKAGE...: for the scripts that tests and benchmarks move about.
need_venv() {
    local folder="$systems/$1"
    shift
    [ "$(cat "$folder/installed" 2>/dev/null)" != "$*" ] || return 0
    python -m venv "$folder"
    "$folder/bin/python" -m pip install --quiet "$@"
    echo "$*" >"$folder/installed"
}

need_science() {
    need_venv science numpy scipy pandas matplotlib scikit-learn networkx sympy tqdm click typer h5py charset-normalizer torch==2.13.0
}

need_notebook_wheels() {
    [ ! -e "$systems/notebook-wheels/fetched" ] || return 0
    python -m pip download --quiet --dest "$systems/notebook-wheels" nbclient ipykernel
    touch "$systems/notebook-wheels/fetched"
}

need_model_hub_client() {
    need_venv model-hub huggingface_hub
}

need_pythons() {
    local version
    for version in 3.11 3.12 3.13; do need_conda "python-$version" "python=$version"; done
}

# Harvester itself on conda's Python and on uv's. uv gets its Pythons from GitHub, which not every CI reaches.
need_portable_pythons() {
    need_conda python-3.12 python=3.12
    (PYTHON="$systems/python-3.12/bin/python" use_venv "$systems/on-conda" .)
    local -x UV_PYTHON_INSTALL_DIR="$systems/uv-pythons"
    if UV_HTTP_RETRIES=0 uv python install --quiet --no-bin 3.13 2>/dev/null; then
        (PYTHON="$(uv python find --system --managed-python 3.13)" use_venv "$systems/on-uv" .)
    else
        echo "uv cannot download a Python here, so Harvester is not tested on uv's." >&2
    fi
}

# The compilers, interpreters and libraries of the programs in tests/processes/corpus.
need_workloads() {
    need_programs g++=g++ make=make gfortran=gfortran Rscript=r-base-core javac=default-jdk-headless \
        node=nodejs xz=xz-utils
    need_venv workloads numba jax h5py joblib xgboost-cpu tensorboard pandas scikit-learn torch==2.13.0
    need_conda python-3.14 python=3.14
}

need_mpi() {
    need_programs gfortran=gfortran mpirun.openmpi=openmpi-bin mpiexec.mpich=mpich
    # These bring no program to look for.
    dpkg --status libopenmpi-dev libmpich-dev python3-mpi4py >/dev/null 2>&1 ||
        need_programs missing=libopenmpi-dev missing=libmpich-dev missing=python3-mpi4py
    need_conda open-mpi-5 openmpi=5 mpi4py python=3.12
}

need_tensorboard() {
    need_venv tensorboard tensorboard
}

# A registry, a client that pushes to it, and the makings of images with musl or an old GNU C library.
need_image_tools() {
    need_programs docker-registry=docker-registry skopeo=skopeo musl-gcc=musl-tools
    need_conda old-system sysroot_linux-64=2.17 python=3.7
}

# QEMU, with Debian 12's kernel and a static BusyBox to boot it. Those two are unpacked, and not installed.
need_virtual_machine() {
    local folder="$systems/virtual-machine" kernel package
    need_programs qemu-system-x86_64=qemu-system-x86 cpio=cpio
    [ ! -e "$folder/unpacked" ] || return 0
    kernel=$(apt-cache pkgnames linux-image-6.1.0- | grep -E '[0-9]-amd64$' | sort -V | tail -n 1) || {
        echo "apt knows no Linux 6.1. Give it Debian 12's sources, run apt-get update, and run this again." >&2
        exit 1
    }
    echo "Unpacking $kernel into $folder ..." >&2
    rm -rf "$folder"
    mkdir -p "$folder"
    (cd "$folder" && apt-get download -qq "$kernel" busybox-static)
    for package in "$folder"/*.deb; do
        dpkg-deb --extract "$package" "$folder"
        rm "$package"
    done
    touch "$folder/unpacked"
}

# Debian 12's CRIU is too old for recent kernels.
need_criu() {
    need_debian criu criu
}

# Real conda packages, which tests serve on loopback, and pixi to write its own files.
need_conda_packages() {
    local folder="$systems/conda-mirror" wanted="r-base=4.4 gsl python=3.12 six"
    need_conda pixi pixi
    [ "$(cat "$folder/fetched" 2>/dev/null)" != "$wanted" ] || return 0
    python scripts/conda_mirror.py "$folder" $wanted
    echo "$wanted" >"$folder/fetched"
}

# need_unpacked NAME PACKAGE...: these packages, and those of their dependencies that this system lacks. They are
# not installed, so they start no service and put nothing on PATH.
need_unpacked() {
    local folder="$systems/$1" package
    shift
    [ "$(cat "$folder/unpacked" 2>/dev/null)" != "$*" ] || return 0
    echo "Unpacking $* into $folder ..." >&2
    rm -rf "$folder"
    mkdir -p "$folder"
    apt-get install --simulate --reinstall --no-install-recommends "$@" | awk '/^Inst/ { print $2 }' |
        (cd "$folder" && xargs apt-get download -qq -o APT::Sandbox::User=root)
    for package in "$folder"/*.deb; do
        dpkg-deb --extract "$package" "$folder"
        rm "$package"
    done
    echo "$*" >"$folder/unpacked"
}

# The packages' own scripts would make these links.
need_slurm() {
    local daemon
    need_unpacked slurm slurmctld slurmd slurm-client
    for daemon in slurmctld slurmd slurmstepd; do ln -sf "$daemon-wlm" "$systems/slurm/usr/sbin/$daemon"; done
    need_unpacked lmod lmod
    ln -sf lua5.3 "$systems/lmod/usr/bin/lua"
}

need_submitit() {
    need_venv submitit submitit hydra-submitit-launcher
}

need_browser() {
    need_programs chromium=chromium
}

# promtool is unpacked from Prometheus's package. Installing that would start a service.
need_web_tools() {
    local folder="$systems/prometheus"
    need_browser
    need_programs openssl=openssl
    need_venv schemathesis "schemathesis>=4,<5"
    [ ! -x "$folder/usr/bin/promtool" ] || return 0
    rm -rf "$folder"
    mkdir -p "$folder"
    (cd "$folder" && apt-get download -qq prometheus && dpkg-deb --extract ./*.deb . && rm ./*.deb)
}
