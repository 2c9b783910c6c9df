#!/bin/sh
# Makes a bare Debian or Ubuntu into weft's image: image.sh WEFT.deb
set -eu

apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$1" \
  ca-certificates ibverbs-providers libcap2-bin libfabric1 libnss-wrapper \
  openmpi-bin openssh-client openssh-server
rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*

# This lets a pod's IPC_LOCK reach a user who isn't root, and gives nothing to a pod without it.
# A program that gains it ignores LD_LIBRARY_PATH, so those folders go into the loader's cache.
setcap cap_ipc_lock=p /usr/bin/weft
echo "/usr/lib/weft:${LD_LIBRARY_PATH:-}" | tr : '\n' >/etc/ld.so.conf.d/zz-weft.conf
ldconfig

install -d -m 1777 /work
