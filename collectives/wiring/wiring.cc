#include "collectives/wiring/wiring.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/status.h"

namespace rccl {

absl::StatusOr<std::unique_ptr<Wiring>> Wiring::Connect(Team& team, Health& health, Ledger& ledger,
                                                        Placement placement,
                                                        const WiringRequest& request,
                                                        const WaitLimit& limit) {
  auto wiring = std::make_unique<Wiring>(team.rank(), std::move(placement), request.budget);
  wiring->shares_host_memory = std::ranges::count(request.kinds, MemoryKind::kHost) != 0;
  // Before the arena, which no rank gets without all others.
  std::shared_ptr<Lending> lending =
      Lending::Start(team, wiring->neighbours(), ledger.shared_from_this());
  const auto add_registry = [&](bool sharing) {
    wiring->registry =
        std::make_shared<Registry>(std::move(lending), ledger.shared_from_this(), sharing);
    wiring->windows = std::make_unique<Windows>(*wiring->registry, wiring->neighbours(),
                                                wiring->self(), wiring->landing.get());
  };
  if (team.size() == 1) {
    wiring->ports = wiring->mail_ports = {Port{}};
    add_registry(/*sharing=*/false);
    return wiring;
  }
  RETURN_IF_ERROR(wiring->geometry.CheckLimits());
  const RegionLayout& layout = wiring->geometry.layout;
  const size_t mail_offset = wiring->geometry.mail_offset();
  ASSIGN_OR_RETURN(wiring->arena,
                   Arena::Connect(team, ledger,
                                  {.neighbours = wiring->neighbours(),
                                   .layout = layout,
                                   .self_region = wiring->geometry.self_region,
                                   .kinds = request.kinds,
                                   .scratch_bytes = mail_offset - layout.size_bytes(),
                                   .tail_bytes = wiring->geometry.region_bytes() - mail_offset,
                                   .lifetime = Lifetime::kOffload},
                                  limit));
  const MemoryKind kind = wiring->arena.kind();
  Log(LogLevel::kInfo, absl::StrCat("rank ", team.rank(), " reaches the ranks of its host through ",
                                    Name(kind), " memory"));
  const int remote = team.size() - static_cast<int>(wiring->neighbours().size());
  if (remote > 0) {
    const Landing::Writer to_gpu = [owner = ledger.shared_from_this()](
                                       std::byte* to, std::span<const std::byte> data) {
      return owner->device().Write(to, data);
    };
    wiring->landing = Landing::Start(
        team, request.nets, wiring->geometry.far_mail, request.budget.on_gpu ? to_gpu : nullptr,
        [&health](const absl::Status& misuse) { health.Fail(misuse).IgnoreError(); });
  }
  // GPUs that go through the host have not shown that they can map each other.
  add_registry(wiring->neighbours().size() > 1 &&
               (!request.budget.on_gpu || kind != MemoryKind::kHost));
  wiring->ports = wiring->arena.ports();
  for (const Port& port : wiring->ports) {
    const size_t tail = port.in == nullptr ? 0 : mail_offset;
    wiring->mail_ports.push_back({port.in + tail, port.out + tail});
  }

  if (remote == 0) return wiring;
  // A GPU rank has a thread for each way, and it is a receiver that decides on stripes.
  const bool two_way = !request.budget.on_gpu && !request.budget.striped;
  const auto add_pump = [&](const RegionLayout& regions, int count, uint32_t tag,
                            std::vector<Port>& ports) -> absl::Status {
    ASSIGN_OR_RETURN(
        std::unique_ptr<NetPump> pump,
        NetPump::Create(team, request.nets, ledger,
                        {.layout = regions,
                         .port_count = std::min(remote, count),
                         .first_tag = tag,
                         .two_way = two_way,
                         .departed = [&health](int rank) { return health.HasDeparted(rank); },
                         .withdrawn = [&health](int rank) { return health.HasWithdrawn(rank); },
                         .landing = wiring->landing.get(),
                         .peer_timeout = request.peer_timeout}));
    ports.insert(ports.end(), pump->ports().begin(), pump->ports().end());
    wiring->pumps.push_back(std::move(pump));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(
      add_pump(layout, wiring->geometry.spreads.remote_links, kNetHandleTag, wiring->ports));
  RETURN_IF_ERROR(
      add_pump(wiring->geometry.far_mail, kMaxFarQueues, kMailHandleTag, wiring->mail_ports));
  return wiring;
}

absl::StatusOr<NetPump::Activity> Wiring::Pump(NetPump::Side side) const {
  NetPump::Activity most = NetPump::Activity::kIdle;
  for (const std::unique_ptr<NetPump>& pump : pumps) {
    ASSIGN_OR_RETURN(const NetPump::Activity activity, pump->Poll(side));
    most = std::max(most, activity);
  }
  return most;
}

}  // namespace rccl
