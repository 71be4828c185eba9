#!/usr/bin/env bash
# Runs a command in a QEMU guest that has Soft-RoCE devices, as root, with this folder and this
# environment. See docs/rdma.md.
#
# Usage: guest.sh FOLDER prepare          unpack Debian's kernel into FOLDER, and print its release
#        guest.sh FOLDER check            say what is missing, if anything
#        guest.sh FOLDER run COMMAND...   the status is the command's, or 125 if the guest fails
#
# GUEST_SECONDS  after which the command is stopped, with status 124 (default 900)
set -euo pipefail
readonly devices=6 boot_seconds=120

die() {
  echo "guest: $*" >&2
  exit 125
}

need_programs() {
  if ! type -P qemu-system-x86_64 >/dev/null ||
    [[ ! -x /sbin/modprobe || ! -x /sbin/ip || ! -e /etc/libibverbs.d/rxe.driver ]]; then
    die "a Soft-RoCE guest needs Debian's qemu-system-x86, ibverbs-providers, iproute2 and kmod"
  fi
}

# Needs no privilege, and installs nothing.
unpack() (
  rm -rf "$folder/partial"
  mkdir "$folder/partial"
  cd "$folder/partial"
  image=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }') || true
  apt-get -qq -o APT::Sandbox::User="$(id -un)" download "${image:-linux-image-amd64}" busybox-static ||
    die "apt cannot download linux-image-amd64 and busybox-static; try apt-get update"
  for package in ./*.deb; do dpkg-deb -x "$package" root; done
  for top in bin lib; do [[ -e root/$top ]] || ln -s usr/$top root/$top; done
  /sbin/depmod -b root "$(ls root/lib/modules)"
  mv root "$folder/root"
  rm -rf "$folder/partial"
)

# The guest's process 1, once the host's file system is its root.
# shellcheck disable=SC2329
guest_main() {
  set -eo pipefail
  export PATH=/usr/sbin:/usr/bin:/sbin:/bin
  ln -s /proc/self/fd /dev/fd
  ln -s fd/0 /dev/stdin
  ln -s fd/1 /dev/stdout
  ln -s fd/2 /dev/stderr
  mkdir /dev/shm /run/rxe/upper /run/rxe/work
  mount -t tmpfs -o size=90% tmpfs /dev/shm
  chmod 1777 /run/rxe/upper
  mount -t overlay -o lowerdir=/tmp,upperdir=/run/rxe/upper,workdir=/run/rxe/work overlay /tmp
  echo localhost >/proc/sys/kernel/hostname
  modprobe -d "$folder/root" -a crc32_generic rdma_rxe rdma_ucm veth bridge

  # All addresses are local, so accept local sources, and answer ARP only on the right interface.
  local i
  echo 1 | tee /proc/sys/net/{ipv4/conf/all/{accept_local,arp_ignore},ipv6/conf/default/disable_ipv6} >/dev/null
  {
    echo "link set lo up"
    echo "link add switch up type bridge"
    for ((i = 0; i < devices; i++)); do
      echo "link add eth$i mtu 4200 type veth peer name port$i mtu 4200"
      echo "link set port$i master switch up"
      echo "address add 192.0.2.$((i + 1))/24 dev eth$i"
      echo "link set eth$i up"
    done
  } | ip -batch -
  for ((i = 0; i < devices; i++)); do echo "link add rxe$i type rxe netdev eth$i"; done | rdma -b -

  # The pipes let the command reopen /dev/stdout, which a virtio port would refuse. The PID
  # namespace ends whatever the command leaves running.
  local ports=(/dev/vport*) status=0
  ulimit -l unlimited -n 65536
  { unshare --pid --fork --mount-proc timeout --foreground -k 5 "$limit" bash /run/rxe/command \
    </dev/null 2>&1 >&3 3>&- | cat >"${ports[1]}"; } 3>&1 | cat >"${ports[0]}" || status=$?
  echo "$status" >"${ports[2]}"
  echo o >/proc/sysrq-trigger
  sleep infinity
}

# It mounts the host's root, read-only, and hands over to guest_main.
make_initramfs() (
  mkdir -p initramfs/{bin,host,modules,rxe}
  cd initramfs
  cp "$folder/root/bin/busybox" .
  number=100
  /sbin/modprobe -C /dev/null -d "$folder/root" -S "$release" --show-depends \
    -a virtio_pci virtio_console 9pnet_virtio 9p overlay |
    awk '$1 == "insmod" && !seen[$0]++ { print $2 }' |
    while read -r module; do cp "$module" "modules/$((number++))${module##*/}"; done
  cat >init <<'INIT'
#!/busybox sh
set -e
/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mount -t tmpfs tmpfs /host/run
cp -r /rxe /host/run
exec switch_root /host /bin/bash /run/rxe/main
INIT
  chmod +x init
  printf '%s\n' "$(declare -p folder devices limit)" "$(declare -f guest_main)" guest_main >rxe/main
  printf '%s\n' "$job" >rxe/command
  find . | ./busybox cpio -o -H newc >../initrd 2>/dev/null
)

run() {
  limit=${GUEST_SECONDS:-900}
  [[ $limit =~ ^[1-9][0-9]{0,6}$ ]] || die "GUEST_SECONDS takes a positive whole number"
  job=$(
    export -p
    printf 'export TMPDIR=/tmp TEST_TMPDIR=/tmp\ncd %q || exit 125\nexec -- %s' "$PWD" "${*@Q}"
  )
  release=$(ls "$folder/root/lib/modules")
  scratch=$(mktemp -d)
  qemu=
  trap '[[ -z $qemu ]] || kill $qemu 2>/dev/null; wait; rm -rf "$scratch"' EXIT
  cd "$scratch"
  make_initramfs
  local port ports=() status=0
  for port in out err status; do
    ports+=(-chardev "file,id=$port,path=$port" -device "virtserialport,chardev=$port")
  done
  mkfifo out err
  cat out &
  cat err >&2 &
  # Holding the FIFOs open here lets their readers finish even if QEMU fails to start.
  timeout --foreground -k 5 $((limit + boot_seconds)) qemu-system-x86_64 \
    -accel tcg -cpu max -smp 2 -m 3G -nodefaults -nic none -display none -no-reboot \
    -serial file:console -kernel "$folder/root/boot/vmlinuz-$release" -initrd initrd \
    -append "console=ttyS0 quiet panic=-1 mitigations=off" \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    -device virtio-serial "${ports[@]}" 3>out 4>err &
  qemu=$!
  wait $qemu || status=$?
  qemu=
  wait
  [[ ! -s status ]] || exit "$(<status)"
  [[ ! -s console ]] || tail -n 40 console >&2
  ((status != 124)) || exit 124
  die "it stopped before the command had finished"
}

(($# >= 2)) || die "usage: guest.sh FOLDER prepare | check | run COMMAND..."
folder=$1
need_programs
if [[ $2 == prepare ]]; then
  mkdir -p "$folder"
  exec 9>"$folder/lock"
  flock 9
  [[ -d $folder/root ]] || unpack >&2
  exec ls "$folder/root/lib/modules"
fi
[[ -d $folder/root ]] || die "the Soft-RoCE guest has no kernel yet: run ./dev guest true"
[[ $2 == check ]] || run "${@:3}"
