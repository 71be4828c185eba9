// The last calls that the application made on a rank. Replays of graphs are no calls.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include "collectives/call/call.h"
#include "collectives/call/signature.h"

namespace rccl {

struct PastCall {
  Signature signature;
  uint64_t mark = 0;  // A collective's number, from 1; a message's peer.

  // "collective number 5, ncclAllReduce of ...", "ncclSend of 8 bytes to rank 2".
  std::string Describe() const;
};

// Takes no lock, as it is on every call's path. Relaxed throughout: it guards no data, and a reader
// that races with a call gets at worst one entry that is a mix of two.
class CallHistory {
 public:
  static constexpr uint64_t kLength = 32;

  // The calls of one group, or a lone call, follow this.
  void BeginBatch() { Store(batch_start_, Load(count_)); }
  // A collective that is not empty, a send or a receive; anything else counts as a wait for
  // signals.
  void Add(const Call& call) {
    if (IsCollective(call.collective)) {
      const uint64_t number = Load(collectives_) + 1;
      Store(collectives_, number);
      Add(Signature::Of(call), number);
    } else if (IsMessage(call.collective)) {
      AddMessage(call.collective == Collective::kSendTo, call.size_bytes(), call.root);
    } else {
      Add(Signature::OfWait(), 0);
    }
  }
  void AddMessage(bool sends, uint64_t size_bytes, int peer) {
    Add(Signature::OfMessage(sends, size_bytes), peer);
  }

  uint64_t collectives() const { return Load(collectives_); }
  // Oldest first.
  std::vector<PastCall> Last() const { return Since(0); }
  std::vector<PastCall> LastBatch() const { return Since(Load(batch_start_)); }

 private:
  using Word = std::atomic<uint64_t>;
  struct Entry {
    Word size_bytes, kind, mark;
  };

  static uint64_t Load(const Word& word) { return word.load(std::memory_order_relaxed); }
  static void Store(Word& word, uint64_t value) { word.store(value, std::memory_order_relaxed); }
  void Add(Signature signature, uint64_t mark) {
    const uint64_t count = Load(count_);
    Entry& entry = entries_[count % kLength];
    Store(entry.size_bytes, signature.size_bytes);
    Store(entry.kind, signature.kind);
    Store(entry.mark, mark);
    Store(count_, count + 1);
  }
  std::vector<PastCall> Since(uint64_t first) const;

  Word count_ = 0;
  Word collectives_ = 0;
  Word batch_start_ = 0;
  std::array<Entry, kLength> entries_ = {};
};

}  // namespace rccl
