#!/bin/bash
# Process 1 of a node, in new mount, host name and process namespaces. The host sees none of these mounts.
set -euo pipefail
name=$1 folder=$2 programs=$3 address=$4

mount --make-rprivate /
mount --make-rshared /
echo "$name" > /proc/sys/kernel/hostname

mkdir -p "$folder/bin" "$folder/sysctl"
mount --bind "$programs" "$folder/bin"
[[ -e /etc/resolv.conf ]] && mount --bind "$folder/resolv.conf" /etc/resolv.conf
# containerd, the kubelet and the network plugins have fixed paths under these.
for path in /run /var/lib /var/log; do
    mount -t tmpfs tmpfs "$path"
done

# The kubelet would write these to the host's kernel, so it is shown plain files that already hold them.
for setting in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1 vm/panic_on_oom=0 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    key=${setting%=*}
    echo "${setting#*=}" > "$folder/sysctl/${key##*/}"
    mount --bind "$folder/sysctl/${key##*/}" "/proc/sys/$key"
done

rm -f "$folder/containerd.sock"
containerd --config "$folder/containerd.toml" &
until [[ -S $folder/containerd.sock ]]; do
    kill -0 $!
    sleep 0.1
done
# containerd listens before it has recovered its state, and a kubelet that calls in between gives up.
for _ in {1..20}; do
    nice -n -10 "$folder/bin/kubelet" --config "$folder/kubelet.json" --kubeconfig "$folder/kubeconfig" \
        --root-dir "$folder/kubelet" --cert-dir "$folder/certificates" --node-ip "$address" \
        --containerd "$folder/containerd.sock" || sleep 0.5
done &
wait -n
