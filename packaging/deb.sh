#!/bin/bash
# Makes the .deb of the files in STAGE/usr, to which it adds the unit.
#
#   deb.sh STAGE VERSION FOLDER
set -euo pipefail
umask 022

stage=$1 version=$2 out=$3
here=$(dirname "$0")

install -Dm644 -t "$stage/usr/lib/systemd/system" "$here/../configs/systemd/gpuslice.service"
install -D -t "$stage/DEBIAN" "$here"/deb/{postinst,prerm,postrm}
sed -e "s/@VERSION@/$version/" -e "s/@SIZE@/$(du -sk "$stage/usr" | cut -f1)/" "$here/deb/control" >"$stage/DEBIAN/control"
(cd "$stage" && find usr -type f -exec md5sum {} + | sort -k2 >DEBIAN/md5sums)
dpkg-deb --root-owner-group -Zgzip --build "$stage" "$out/gpuslice_${version}_amd64.deb" >/dev/null
