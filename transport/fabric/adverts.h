// How a receiver tells a sender of its buffers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "transport/fabric/fabric.h"

namespace rccl {

// One receive. A receiver numbers them from 0, and advertises one only if all that are
// kMaxNetRequests or more before it are done.
struct Advert {
  struct Buffer {
    uint64_t address = 0;
    uint32_t size_bytes = 0;
    int32_t tag = 0;
    std::array<uint32_t, kMaxFusedNics> keys = {};  // For each of the receiver's ports.
  };

  // What travels.
  static size_t SizeBytes(size_t count) {
    return offsetof(Advert, buffers) + count * sizeof(Buffer);
  }
  std::string_view bytes() const { return {reinterpret_cast<const char*>(this), SizeBytes(count)}; }

  uint64_t number = 0;
  uint64_t count = 0;
  std::array<Buffer, kMaxGroupBuffers> buffers = {};
};

// The adverts that a sender has not filled yet. They may come in any order, and twice.
class Credits {
 public:
  struct Credit {
    uint64_t number;
    uint32_t index;  // Among the advert's buffers.
    bool alone;      // It has no others.
    Advert::Buffer buffer;
  };

  // Any number, end to end.
  absl::Status Add(std::string_view bytes);
  // Uses up the buffer that `message` goes to. Nothing if there is none yet.
  absl::StatusOr<std::optional<Credit>> Take(const FabricBuffer& message);

 private:
  struct Entry {
    Advert advert;
    uint32_t unfilled = 0;  // A bit for each buffer.
  };

  std::array<Entry, kMaxNetRequests> entries_;
  uint64_t oldest_ = 0;
};

}  // namespace rccl
