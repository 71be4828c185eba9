#include "transport/fabric/adverts.h"

#include <cstring>

#include "absl/strings/str_cat.h"
#include "transport/fabric/line.h"
#include "transport/socket/wire.h"

namespace rccl {

static_assert(WireValue<Advert>);

absl::Status Credits::Add(std::string_view bytes) {
  while (!bytes.empty()) {
    WireReader reader(bytes);
    const auto number = reader.Get<uint64_t>();
    const auto count = reader.Get<uint64_t>();
    const size_t size_bytes = Advert::SizeBytes(count);
    if (count < 1 || count > kMaxGroupBuffers || number >= oldest_ + kMaxNetRequests ||
        bytes.size() < size_bytes) {
      return Nonsense("a bad list of buffers");
    }
    if (Entry& entry = entries_[number % kMaxNetRequests];
        number >= oldest_ && entry.unfilled == 0) {
      std::memcpy(static_cast<void*>(&entry.advert), bytes.data(), size_bytes);
      entry.unfilled = (1U << count) - 1;
    }
    bytes.remove_prefix(size_bytes);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Credits::Credit>> Credits::Take(const FabricBuffer& message) {
  Entry& entry = entries_[oldest_ % kMaxNetRequests];
  for (uint32_t index = 0; entry.unfilled >> index != 0; ++index) {
    const Advert::Buffer& buffer = entry.advert.buffers[index];
    if ((entry.unfilled >> index & 1) == 0 || buffer.tag != message.tag) continue;
    if (message.bytes.size() > buffer.size_bytes) {
      return absl::FailedPreconditionError(absl::StrCat("a message of ", message.bytes.size(),
                                                        " bytes came for a buffer of ",
                                                        buffer.size_bytes));
    }
    const Credit credit{oldest_, index, entry.advert.count == 1, buffer};
    entry.unfilled ^= 1U << index;
    if (entry.unfilled == 0) ++oldest_;
    return credit;
  }
  return std::nullopt;
}

}  // namespace rccl
