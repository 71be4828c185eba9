// A group that so far has only a few short messages of one CPU rank, all on the null stream.
#pragma once

#include <memory>

#include "collectives/communicator/communicator.h"
#include "collectives/communicator/share.h"
#include "collectives/cpu/short_message.h"

namespace rccl {

struct ShortExchange {
  // Whether `rank` takes calls, and `message`, whose peer may be anything, is short for it.
  static bool Suits(Communicator& rank, const ShortMessage& message) {
    const CpuExecutor* cpu = rank.engine().cpu();
    return cpu != nullptr && message.peer >= 0 && message.peer < rank.size() &&
           cpu->IsShort(message) && rank.CheckReady().ok() && rank.CheckUsable().ok();
  }

  // After this, neither CopyTo nor sealing `share` allocates.
  static void MakeRoom(Share& share) {
    static_assert(kMostShortMessages <= Bundle::kInlineQueues);
    share.streams.reserve(1);
    share.messages.reserve(kMostShortMessages);
    share.bundles.reserve(1);
  }

  // For an empty `share`.
  void CopyTo(Share& share) const {
    MakeRoom(share);
    share.communicator = communicator;
    share.streams.push_back(nullptr);
    for (const ShortMessage& message : messages) share.messages.push_back(message.ToCall());
  }

  void Clear() {
    communicator.reset();
    messages.clear();
  }

  std::shared_ptr<Communicator> communicator;  // Null if the group is anything else, or empty.
  ShortMessages messages;
};

}  // namespace rccl
