#!/bin/bash
# Installs what is missing for one of the Makefile's targets, on Debian or Ubuntu. It starts no service.
#
#   install-deps.sh [demo | dist | gpu-kit | lint | test]
#
# Programs come from apt, Python's tools go into target/venv, and cargo-deny into target/cargo-deny.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
PATH=$PATH:/usr/sbin:/sbin

missing=()

fail() {
    echo "install-deps: $*" >&2
    exit 1
}

# need PACKAGE [COMMAND...]: the package is missing if the command fails, or if no program has its name.
need() {
    local package=$1
    shift
    [[ $# -gt 0 ]] || set -- command -v "$package"
    "$@" >/dev/null 2>&1 || missing+=("$package")
}

has_library() {
    ldconfig -p | grep -F "$1"
}

install_packages() {
    [[ ${#missing[@]} -gt 0 ]] || return 0
    command -v apt-get >/dev/null || fail "this host has no apt-get; install what Debian calls: ${missing[*]}"
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    if [[ $EUID != 0 ]]; then
        command -v sudo >/dev/null || fail "as root, run: apt-get install ${missing[*]}"
        apt=(sudo "${apt[@]}")
    fi
    echo "Installing ${missing[*]}"
    "${apt[@]}" update
    "${apt[@]}" install --yes --no-install-recommends "${missing[@]}" >/dev/null
}

install_linters() {
    if ! { cargo fmt --version && cargo clippy --version; } >/dev/null 2>&1; then
        rustup component add rustfmt clippy || fail "install rustfmt and clippy"
    fi
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || fail "the tests need Python 3.11 or later"
    # The copy is made last, so an install that was cut short is made again.
    cmp -s tests/requirements.txt target/venv/requirements.txt && target/venv/bin/pytest --version >/dev/null 2>&1 && return
    echo "Installing Python's tools into target/venv"
    python3 -m venv --clear target/venv
    target/venv/bin/pip install --quiet --disable-pip-version-check --requirement tests/requirements.txt
    cp tests/requirements.txt target/venv/
}

# Debian 12 has no package of it. conda-forge's takes a second, and compiling it takes minutes.
install_cargo_deny() {
    local version=0.19.0 prefix=$PWD/target/cargo-deny
    [[ $("$prefix/bin/cargo-deny" --version 2>/dev/null) != "cargo-deny $version" ]] || return 0
    echo "Installing cargo-deny into target/cargo-deny"
    rm -rf "$prefix"
    if command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --no-deps --override-channels --channel conda-forge --prefix "$prefix" \
            "cargo-deny=$version"
    else
        cargo install --locked --root "$prefix" "cargo-deny@$version"
    fi
}

target=${1:-test}
[[ $target =~ ^(demo|dist|gpu-kit|lint|test)$ ]] || fail "no target is called '$target'; write demo, dist, gpu-kit, lint or test"
command -v cargo >/dev/null || fail "cargo is not in PATH; install Rust first"

need gcc command -v cc
need libc6-dev test -e /usr/include/stdlib.h
need make
need python3
[[ $target == lint || $target == dist ]] || need runc
if [[ $target == gpu-kit ]]; then
    need patchelf
    need glslang-tools command -v glslangValidator
    need libegl-dev test -e /usr/include/EGL/egl.h
    need libopengl-dev test -e /usr/lib/x86_64-linux-gnu/libOpenGL.so
    need libvulkan-dev test -e /usr/include/vulkan/vulkan.h
    need libxext6 has_library libXext.so.6
    need ocl-icd-opencl-dev test -e /usr/lib/x86_64-linux-gnu/libOpenCL.so
fi
if [[ $target == lint || $target == test ]]; then
    need python3-venv python3 -c 'import ensurepip'
    need ca-certificates test -d /etc/ssl/certs
    need shellcheck
fi
if [[ $target == test ]]; then
    need binutils command -v readelf
    need bubblewrap command -v bwrap
    need default-jre-headless command -v java
    need e2fsprogs command -v mke2fs
    need git
    need iproute2 command -v ip
    need libjemalloc2 has_library libjemalloc.so.2
    need libtcmalloc-minimal4 has_library libtcmalloc_minimal.so.4
    need mmdebstrap
    need musl-tools command -v musl-gcc
    need openssl
    need patch
    need qemu-system-x86 command -v qemu-system-x86_64
    need systemd command -v systemd-analyze
    need tmux
    need strace
fi
if [[ $target == dist || $target == test ]]; then
    # The engines and an old glibc are unpacked from Debian's archive, also on Ubuntu.
    ! command -v apt-get >/dev/null || need debian-archive-keyring test -e /usr/share/keyrings/debian-archive-keyring.gpg
fi
install_packages
if [[ $target == lint || $target == test ]]; then
    install_linters
    install_cargo_deny
fi
