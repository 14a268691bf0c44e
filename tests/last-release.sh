#!/bin/bash
# Builds the last release's executables from git's history, once, and links target/last-release to them.
# tests/suites/test_upgrade.py starts containers with them. GPUSLICE_TEST_CACHE moves the cache.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."

# Change this at each release.
commit=de2529548eed413a64d711fa50c703f10aef56ee

executables=(gpuslice gpuslice-runtime gpuslice-hook)
cache=${GPUSLICE_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/gpuslice-tests}/releases

build() {
    # In the cache, so that the result appears whole or not at all.
    work=$(mktemp -d -p "$cache")
    trap 'rm -rf "$work"' EXIT
    mkdir -p "$work/target/release" "$work/executables"
    git archive "$commit" | tar -C "$work" -x
    # Other crates are taken as `make build` left them. Ours are not: cargo goes by the times of their files, and would
    # take today's code for the release's.
    if [[ -d target/release/deps ]]; then
        tar -C target/release --format=posix --exclude='gpuslice*' --exclude='libgpuslice*' -c .fingerprint build deps |
            tar -C "$work/target/release" -x
    fi
    # With the packages of `make build`, those crates get the same features.
    cargo build --manifest-path "$work/Cargo.toml" --target-dir "$work/target" --release --locked \
        --workspace --exclude gpuslice-agent "${executables[@]/#/--bin=}"
    install -t "$work/executables" "${executables[@]/#/$work/target/release/}"
    mv -T "$work/executables" "$cache/$commit"
}

mkdir -p "$cache" target
rm -f target/last-release
exec 9>"$cache/lock"
flock 9
if [[ ! -d $cache/$commit ]]; then
    if ! git cat-file -e "$commit" 2>/dev/null; then
        echo "This checkout lacks commit $commit, so the upgrade cannot be tested; try \`git fetch --unshallow\`." >&2
        exit 0
    fi
    build
fi
ln -s "$(realpath "$cache/$commit")" target/last-release
