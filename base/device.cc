#include "base/device.h"

namespace rccl {

const char* Name(MemoryKind kind) {
  switch (kind) {
    case MemoryKind::kHost:
      return "host";
    case MemoryKind::kVirtual:
      return "virtual";
    case MemoryKind::kIpc:
      return "IPC";
    case MemoryKind::kPrivate:
      return "private";
    case MemoryKind::kOrdinaryVirtual:
      return "ordinary virtual";
  }
  return "unknown";
}

}  // namespace rccl
