// Owned completion queues and reliable queue pairs.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "transport/verbs/port.h"

namespace rccl::verbs {

// Calls the library's function that destroys a T.
template <typename T>
using Owned = std::unique_ptr<T, int (*)(T*)>;

absl::StatusOr<Owned<ibv_cq>> MakeCompletionQueue(const Device& device, uint32_t depth);

// What a queue pair needs to know of the one that it connects to. Travels as it is.
struct Station {
  Address address;
  uint16_t unused = 0;
  uint32_t queue_pair = 0;
  uint32_t first_packet = 0;
};

// How packets are marked and repeated.
struct Delivery {
  uint8_t service_level = 0;
  uint8_t traffic_class = 0;
  uint8_t timeout = 14;
  uint8_t retry_count = 6;
};

// Must not outlive its port or its completion queue.
class QueuePair {
 public:
  struct Shape {
    uint32_t send_depth;
    uint32_t receive_depth;
    int remote_rights;  // IBV_ACCESS_ flags.
  };

  // It takes receives at once.
  static absl::StatusOr<std::unique_ptr<QueuePair>> Make(const Port& port, ibv_cq* completions,
                                                         const Shape& shape);

  const Station& station() const { return station_; }
  uint32_t max_inline_bytes() const { return max_inline_bytes_; }

  // May wait a second for a RoCE peer's hardware address.
  absl::Status Connect(const Station& peer, const Delivery& delivery);
  // It then takes no more packets, and its unfinished requests end with an error.
  void Halt();

  absl::Status Send(ibv_send_wr* list);
  // `memory` is null for a write's immediate data.
  absl::Status Receive(uint64_t id, ibv_sge* memory);

 private:
  QueuePair(const Port& port, Owned<ibv_qp> pair) : port_(port), pair_(std::move(pair)) {}
  absl::Status Modify(ibv_qp_attr attributes, int mask, const char* what);

  const Port& port_;
  const Owned<ibv_qp> pair_;
  Station station_;
  uint32_t max_inline_bytes_ = 0;
};

}  // namespace rccl::verbs
