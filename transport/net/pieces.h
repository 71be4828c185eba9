// For networks that take a message in one piece.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

#include "transport/net/net.h"

namespace rccl {

inline size_t SizeOf(NetPieces pieces) {
  size_t size_bytes = 0;
  for (const std::span<std::byte> piece : pieces) size_bytes += piece.size();
  return size_bytes;
}

// Lays `pieces` end to end from `to` on. One that lies there already may only move down.
inline void Pack(NetPieces pieces, std::byte* to) {
  for (const std::span<std::byte> piece : pieces) {
    if (!piece.empty() && piece.data() != to) std::memmove(to, piece.data(), piece.size());
    to += piece.size();
  }
}

// The reverse, as far as `packed` and `pieces` both go.
inline void Unpack(std::span<const std::byte> packed, NetPieces pieces) {
  size_t begin = SizeOf(pieces);
  for (auto piece = pieces.rbegin(); piece != pieces.rend(); ++piece) {
    begin -= piece->size();
    if (begin >= packed.size() || piece->empty() || piece->data() == &packed[begin]) continue;
    std::memmove(piece->data(), &packed[begin], std::min(piece->size(), packed.size() - begin));
  }
}

}  // namespace rccl
