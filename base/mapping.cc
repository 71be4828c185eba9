#include "base/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace rccl {
namespace {

// The kernel would accept any size now, and kill the process later.
absl::Status CheckFits(size_t size_bytes) {
  struct sysinfo machine{};
  if (sysinfo(&machine) == 0) {
    const uint64_t total_bytes = (machine.totalram + machine.totalswap) * machine.mem_unit;
    if (size_bytes > total_bytes) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the machine has only ", total_bytes, " bytes of memory"));
    }
  }
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size_bytes > limit.rlim_cur) {
    return absl::ResourceExhaustedError(absl::StrCat("the file size limit (ulimit -f) allows only ",
                                                     limit.rlim_cur, " bytes of shared memory"));
  }
  return absl::OkStatus();
}

absl::Status CheckSealed(int fd, size_t size_bytes) {
  const int seals = fcntl(fd, F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0) {
    return absl::InvalidArgumentError("the descriptor is not a sealed memfd");
  }
  struct stat file{};
  if (fstat(fd, &file) != 0) return SystemError(errno, "fstat of a memfd");
  if (size_bytes == 0 || size_bytes > static_cast<uint64_t>(file.st_size)) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot map ", size_bytes, " bytes of a memfd that has ", file.st_size));
  }
  return absl::OkStatus();
}

}  // namespace

size_t PageBytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

absl::StatusOr<UniqueFd> CreateSealedMemfd(const char* name, size_t size_bytes, bool more_seals) {
  RETURN_IF_ERROR(CheckFits(size_bytes));
  const int created = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (created < 0) return SystemError(errno, "memfd_create");
  UniqueFd fd(created);
  if (ftruncate(fd.get(), static_cast<off_t>(size_bytes)) != 0) {
    return SystemError(errno, "sizing a memfd");
  }
  if (fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | (more_seals ? 0 : F_SEAL_SEAL)) !=
      0) {
    return SystemError(errno, "sealing a memfd");
  }
  return fd;
}

absl::StatusOr<Mapping> Mapping::Make(size_t size_bytes, int flags, int fd) {
  void* address = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, flags, fd, 0);
  if (address == MAP_FAILED) return SystemError(errno, fd < 0 ? "mmap" : "mapping a memfd");
  Mapping mapping;
  mapping.data_ = static_cast<std::byte*>(address);
  mapping.size_bytes_ = size_bytes;
  return mapping;
}

absl::StatusOr<Mapping> Mapping::OfSealedMemfd(int fd, size_t size_bytes) {
  RETURN_IF_ERROR(CheckSealed(fd, size_bytes));
  return Make(size_bytes, MAP_SHARED, fd);
}

absl::StatusOr<Mapping> Mapping::Private(size_t size_bytes) {
  return Make(size_bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

// It can fail only at the kernel's limits, and then the old memory stays until Refill replaces it.
void Mapping::Vacate() {
  std::ignore = mmap(data_, size_bytes_, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
}

absl::Status Mapping::Refill(int fd) {
  RETURN_IF_ERROR(CheckSealed(fd, size_bytes_));
  if (mmap(data_, size_bytes_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) !=
      MAP_FAILED) {
    return absl::OkStatus();
  }
  const int error = errno;
  Vacate();  // The failure may have left a hole.
  return SystemError(error, "mapping a memfd");
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, size_bytes_);
}

}  // namespace rccl
