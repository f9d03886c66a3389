#!/bin/sh
# Prepares .cache/guest once: Debian's kernel, which has soft-RoCE, and an initramfs that mounts this machine's files.
set -eu
PATH=$PATH:/usr/sbin:/sbin
cd "$(dirname "$0")/../.."
sh tests/support/get-tools.sh qemu-system-x86_64:qemu-system-x86 busybox:busybox-static depmod:kmod \
  ibv_devices:ibverbs-utils ib_write_bw:perftest rdma:iproute2
[ -e /etc/libibverbs.d/rxe.driver ] || sh tests/support/get-tools.sh /etc/libibverbs.d/rxe.driver:ibverbs-providers
guest=$PWD/.cache/guest
[ ! -e "$guest/initramfs" ] || exit 0

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
download() {
  apt-get download -qq "$(apt-cache show --no-all-versions linux-image-amd64 | sed -n 's/^Depends: \([^ ]*\).*/\1/p')"
}
download 2>/dev/null || { apt-get update -qq && download; }
dpkg-deb --extract linux-image-*.deb package
release=$(basename package/lib/modules/*)
depmod --basedir package "$release"

modules="virtio_pci virtio_net 9pnet_virtio 9p crc32_generic ib_uverbs rdma_rxe"
mkdir -p root/bin root/machine "root/lib/modules/$release"
for module in $modules; do
  modprobe --dirname package --set-version "$release" --show-depends "$module" |
    while read -r action file _; do [ "$action" != insmod ] || cp "$file" "root/lib/modules/$release"; done
done
depmod --basedir root "$release" 2>/dev/null
cp "$(command -v busybox)" root/bin
# The kernel passes the arguments after "--" on its command line to init.
cat >root/init <<END
#!/bin/busybox sh
/bin/busybox --install -s /bin
modprobe -a $modules
mount -t 9p -o ro,trans=virtio,cache=loose,msize=262144 machine /machine
mount -t proc proc /machine/proc
mount -t sysfs sysfs /machine/sys
mount -t devtmpfs devtmpfs /machine/dev
mount -t tmpfs tmpfs /machine/run
exec chroot /machine "\$@"
END
chmod +x root/init

mkdir -p "$guest"
cp "package/boot/vmlinuz-$release" "$guest/kernel"
(cd root && find . | busybox cpio -o -H newc) >initramfs 2>/dev/null
mv initramfs "$guest/initramfs"
