#!/bin/bash
# Installs a Debian 13 with systemd and a kernel into the test cache, once, and prints its folder. It needs root.
#
# GPUSLICE_TEST_CACHE moves the cache. DEBIAN_MIRROR names the archive; without it, the host's own is used.
set -euo pipefail

# Debian 12's crun is too old for today's Docker, whatever the runtime in front of it.
packages=(systemd systemd-sysv dbus linux-image-cloud-amd64 tiny-initramfs procps crun curl)
cache=${GPUSLICE_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/gpuslice-tests}/guest
folder=$cache/$(cksum <"$0" | cut -d' ' -f1)

install_debian() {
    local mirror=${DEBIAN_MIRROR:-}
    # shellcheck disable=SC2016 # apt expands the name
    [[ $mirror ]] || mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    if [[ -z $mirror ]]; then
        echo "apt knows no Debian archive here; run apt-get update, or set DEBIAN_MIRROR" >&2
        exit 1
    fi
    rm -rf --one-file-system "$folder.partial"
    # The kernel needs no initrd for ext4 on NVMe, so the hooks that make one are left out.
    mmdebstrap --quiet --mode=root --variant=essential --architectures=amd64 --include="${packages[*]}" \
        --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/etc/kernel/postinst.d/*' \
        --dpkgopt='path-exclude=/usr/share/'{locale,doc,man}'/*' --aptopt='Acquire::Languages "none"' \
        trixie "$folder.partial" "deb $mirror trixie main"
    # Each would be run at every `daemon-reload`, and finds nothing to do here.
    rm "$folder.partial"/usr/lib/systemd/system-generators/*
    mv "$folder.partial" "$folder"
}

mkdir -p "$cache"
exec 9>"$cache/lock"
flock 9
[[ -d $folder ]] || install_debian >&2
echo "$folder"
