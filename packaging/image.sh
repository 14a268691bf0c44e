#!/bin/bash
# Packs the image that the Helm chart runs, as an archive that docker, podman and ctr load. It needs no registry and no engine.
#
#   image.sh OUT_FOLDER EXECUTABLES_FOLDER AGENT
#
# The three executables of that folder are only carried: the chart copies them to the node, and they run on the node's glibc.
set -euo pipefail
umask 022

checkout=$(realpath "$(dirname "$0")/..")
out=$(realpath -m "$1")
built=$2
agent=$3
version=$("$built/gpuslice" --version | cut -d' ' -f2)
busybox=$("$checkout/packaging/unpack-debs.sh" bookworm busybox-static)
epoch=${SOURCE_DATE_EPOCH:-$(git -C "$checkout" log -1 --format=%ct 2>/dev/null || date +%s)}

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
root=$stage/root

pack() {
    tar --sort=name --owner=0 --group=0 --numeric-owner --mtime "@$epoch" -c "$@"
}

install -D -t "$root/usr/lib/gpuslice" "$built"/gpuslice{,-runtime,-hook}
install -D -t "$root/bin" "$agent" "$busybox/bin/busybox" "$checkout"/packaging/image/*
for applet in sh cat cmp cp ls mkdir mv nsenter rm sleep touch; do
    ln -s busybox "$root/bin/$applet"
done
ldd "$agent" | grep -o '/[^ ]*' | while read -r library; do
    install -D "$library" "$root$library"
done
install -Dm644 "$checkout/LICENSE" "$root/usr/share/doc/gpuslice/copyright"
for notice in "$busybox/usr/share/doc/busybox-static" /usr/share/doc/{libc6,libgcc-s1}; do
    [[ ! -f $notice/copyright ]] || install -Dm644 -t "$root/usr/share/doc/${notice##*/}" "$notice/copyright"
done

cd "$stage"
pack -C "$root" -f layer.tar .
cat >config.json <<JSON
{"architecture": "amd64", "os": "linux",
 "config": {"Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"], "Cmd": ["gpuslice-agent", "--help"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum layer.tar | cut -d' ' -f1)"]}}
JSON
echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"localhost/gpuslice:$version\"], \"Layers\": [\"layer.tar\"]}]" >manifest.json
mkdir -p "$out"
pack -f "$out/gpuslice-image-$version.tar" config.json layer.tar manifest.json
echo "$out/gpuslice-image-$version.tar"
