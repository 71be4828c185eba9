#include "transport/verbs/queue_pair.h"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "transport/socket/secret.h"

namespace rccl::verbs {
namespace {

constexpr uint32_t kPacketNumbers = 1 << 24;
// A receiver that has no request posted is asked again after 0.64 ms, and for ever.
constexpr uint8_t kNotReadyDelay = 12;
constexpr uint8_t kForEver = 7;

}  // namespace

absl::StatusOr<Owned<ibv_cq>> MakeCompletionQueue(const Device& device, uint32_t depth) {
  const Library& library = device.library();
  ibv_cq* queue = library.create_cq(device.context(), static_cast<int>(depth), nullptr, nullptr, 0);
  if (queue == nullptr) return device.Failure(errno, "making a completion queue");
  return Owned<ibv_cq>(queue, library.destroy_cq);
}

absl::StatusOr<std::unique_ptr<QueuePair>> QueuePair::Make(const Port& port, ibv_cq* completions,
                                                           const Shape& shape) {
  ASSIGN_OR_RETURN(const Address address, port.Locate());
  // At random, so that a packet for an earlier pair of the same number is dropped.
  ASSIGN_OR_RETURN(const uint32_t first_packet, RandomValue<uint32_t>());
  const Device& device = port.device();
  ibv_qp* made = nullptr;
  ibv_qp_init_attr wish{};
  // A device does not tell how much it can take inline.
  for (const uint32_t inline_bytes : {188, 72, 0}) {
    wish.send_cq = wish.recv_cq = completions;
    wish.cap = {shape.send_depth, shape.receive_depth, 1, 1, inline_bytes};
    wish.qp_type = IBV_QPT_RC;
    made = device.library().create_qp(device.domain(), &wish);
    if (made != nullptr) break;
  }
  if (made == nullptr) return device.Failure(errno, "making a queue pair");
  std::unique_ptr<QueuePair> self(new QueuePair(port, {made, device.library().destroy_qp}));
  self->station_ = {.address = address,
                    .queue_pair = made->qp_num,
                    .first_packet = first_packet % kPacketNumbers};
  self->max_inline_bytes_ = wish.cap.max_inline_data;
  ibv_qp_attr start{};
  start.qp_state = IBV_QPS_INIT;
  start.port_num = port.number();
  start.qp_access_flags = shape.remote_rights;
  RETURN_IF_ERROR(self->Modify(start, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
                               "starting a queue pair"));
  return self;
}

absl::Status QueuePair::Modify(ibv_qp_attr attributes, int mask, const char* what) {
  const Device& device = port_.device();
  const int error = device.library().modify_qp(pair_.get(), &attributes, mask | IBV_QP_STATE);
  return error == 0 ? absl::OkStatus() : device.Failure(error, what);
}

absl::Status QueuePair::Connect(const Station& peer, const Delivery& delivery) {
  const Address& own = station_.address;
  if (peer.address.infiniband != own.infiniband) {
    return absl::UnavailableError("one port is InfiniBand and the other Ethernet");
  }
  ibv_qp_attr ready{};
  ready.qp_state = IBV_QPS_RTR;
  ready.path_mtu = static_cast<ibv_mtu>(std::clamp<int>(peer.address.mtu, IBV_MTU_256, own.mtu));
  ready.dest_qp_num = peer.queue_pair;
  ready.rq_psn = peer.first_packet % kPacketNumbers;
  ready.max_dest_rd_atomic = 1;
  ready.min_rnr_timer = kNotReadyDelay;
  ibv_ah_attr& way = ready.ah_attr;
  way.dlid = peer.address.lid;
  way.sl = delivery.service_level;
  way.port_num = port_.number();
  // An InfiniBand GID begins with its subnet's prefix.
  way.is_global = own.needs_routing != 0 || peer.address.needs_routing != 0 ||
                  !std::equal(own.gid.begin(), own.gid.begin() + 8, peer.address.gid.begin());
  way.grh.dgid = std::bit_cast<ibv_gid>(peer.address.gid);
  way.grh.sgid_index = own.gid_index;
  way.grh.hop_limit = 255;
  way.grh.traffic_class = delivery.traffic_class;
  RETURN_IF_ERROR(
      WithContext(Modify(ready,
                         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                         "connecting a queue pair"),
                  absl::StrCat("from ", own.ToString(), " to ", peer.address.ToString())));

  ibv_qp_attr sending{};
  sending.qp_state = IBV_QPS_RTS;
  sending.timeout = delivery.timeout;
  // Soft-RoCE takes 7 to mean for ever.
  sending.retry_cnt =
      std::min<int>(delivery.retry_count, port_.device().pci_path().empty() ? 6 : 7);
  sending.rnr_retry = kForEver;
  sending.sq_psn = station_.first_packet;
  sending.max_rd_atomic = 1;
  return Modify(sending,
                IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                    IBV_QP_MAX_QP_RD_ATOMIC,
                "readying a queue pair to send");
}

void QueuePair::Halt() {
  ibv_qp_attr halted{};
  halted.qp_state = IBV_QPS_ERR;
  Modify(halted, 0, "halting a queue pair").IgnoreError();
}

absl::Status QueuePair::Send(ibv_send_wr* list) {
  ibv_send_wr* refused = nullptr;
  const int error = ibv_post_send(pair_.get(), list, &refused);
  return error == 0 ? absl::OkStatus() : port_.device().Failure(error, "posting a send");
}

absl::Status QueuePair::Receive(uint64_t id, ibv_sge* memory) {
  ibv_recv_wr request{id, nullptr, memory, memory == nullptr ? 0 : 1};
  ibv_recv_wr* refused = nullptr;
  const int error = ibv_post_recv(pair_.get(), &request, &refused);
  return error == 0 ? absl::OkStatus() : port_.device().Failure(error, "posting a receive");
}

}  // namespace rccl::verbs
