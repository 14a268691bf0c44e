#!/bin/bash
# Unpacks packages of any Debian release into a cache outside the checkout, and prints their folder.
# Nothing is installed, no service starts, and the host's own apt state is not touched.
#
#   unpack-debs.sh RELEASE PACKAGE...
#
# GPUSLICE_TEST_CACHE moves the cache. DEBIAN_MIRROR names the archive; without it, the host's own is used.
set -euo pipefail

release=$1
shift
cache=${GPUSLICE_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/gpuslice-tests}/debian
folder=$cache/$release-$1-$(cksum <<<"$*" | cut -d' ' -f1)

fail() {
    echo "unpack-debs: $*" >&2
    exit 1
}

unpack() {
    local keyring=/usr/share/keyrings/debian-archive-keyring.gpg state=$cache/apt-$release mirror=${DEBIAN_MIRROR:-}
    command -v apt-get >/dev/null || fail "this host has no apt-get"
    [[ -f $keyring ]] || fail "install the package debian-archive-keyring"
    # shellcheck disable=SC2016 # apt expands the name
    [[ $mirror ]] || mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    [[ $mirror ]] || fail "apt knows no Debian archive here; run apt-get update, or set DEBIAN_MIRROR"

    mkdir -p "$state/lists/partial"
    echo "deb [arch=amd64 target=Packages signed-by=$keyring] $mirror $release main" >"$state/sources.list"
    local apt=(apt-get -qq -o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=-
        -o "Dir::State::Lists=$state/lists" -o Dir::State::status=/dev/null -o "Dir::Cache=$state"
        -o "APT::Sandbox::User=$(id -un)")
    # Lists are kept for an hour: older ones may name versions that the archive has dropped.
    if [[ -z $(find "$state" -maxdepth 1 -name updated -mmin -60) ]]; then
        "${apt[@]}" update
        touch "$state/updated"
    fi

    local work=$folder.partial deb link
    rm -rf "$work"
    mkdir -p "$work/root"
    (cd "$work" && "${apt[@]}" download "$@")
    for deb in "$work"/*.deb; do
        dpkg-deb --extract "$deb" "$work/root"
    done
    # An absolute link would lead to the host's file.
    find "$work/root" -lname '/*' | while read -r link; do
        ln -sfn "$(realpath -ms --relative-to="$(dirname "$link")" "$work/root$(readlink "$link")")" "$link"
    done
    mv "$work/root" "$folder"
    rm -rf "$work"
}

mkdir -p "$cache"
exec 9>"$cache/lock"
flock 9
[[ -d $folder ]] || unpack "$@" >&2
echo "$folder"
