#include "transport/verbs/connection.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/log.h"
#include "base/status.h"
#include "transport/socket/wire.h"
#include "transport/verbs/stripes.h"

namespace rccl::verbs {
namespace {

constexpr uint32_t kProtocol = 1;
constexpr uint32_t kPieceDepth = 128;
constexpr uint32_t kLargestPiece = 1 << 30;
constexpr size_t kMaxTextBytes = 512;
// Of a work request's id: its path, its queue, and the low bits of the path's generation.
constexpr int kPathShift = 56;
constexpr int kQueueShift = 55;
constexpr uint32_t kGenerationMask = (1 << 23) - 1;

static_assert(sizeof(Immediate) == sizeof(uint32_t));
static_assert(kMaxNetRequests == 1 << 5 && kMaxGroupBuffers == 1 << 3);

// Another path would end the same way.
bool IsOurFault(ibv_wc_status status) {
  return status == IBV_WC_LOC_LEN_ERR || status == IBV_WC_LOC_PROT_ERR ||
         status == IBV_WC_LOC_ACCESS_ERR || status == IBV_WC_REM_ACCESS_ERR;
}

}  // namespace

Connection::Connection(bool sends, Socket line, ConnectionOptions options)
    : KeptEnd(sends, std::move(line)), options_(std::move(options)), sends_(sends) {}

uint64_t Connection::IdFor(const Path& path, bool receive, uint32_t number) {
  return uint64_t{path.index} << kPathShift | uint64_t{receive} << kQueueShift |
         uint64_t{path.generation & kGenerationMask} << 32 | number;
}

std::string Connection::Describe(const Path& path) const {
  return absl::StrCat(PortOf(path).name(), sends_ ? " to " : " from ", peer_ports_[path.peer_port],
                      " at ", line_.peer());
}

ibv_sge Connection::Cell(const Path& path, uint64_t index) const {
  const size_t cell = size_t{path.index} * advert_depth_ + index % advert_depth_;
  return {reinterpret_cast<uintptr_t>(cells_.data() + cell * sizeof(Advert)), sizeof(Advert),
          cell_regions_[path.port]->lkey};
}

void Connection::SetState(Path& path, Path::State state) {
  paths_up_ += (state == Path::kUp ? 1 : 0) - (path.state == Path::kUp ? 1 : 0);
  path.state = state;
  path.since = SteadyNow();
  pathless_since_ = any_up() ? absl::InfiniteFuture() : std::min(pathless_since_, path.since);
  duty().RunBy(path.since);
}

void Connection::Tell(NoteKind kind, const Path& path) {
  WireWriter writer;
  writer.Put(PathNote{path.index, path.generation, path.pieces,
                      path.pair != nullptr ? path.pair->station() : Station()});
  writer.PutText(
      std::string_view(path.fault).substr(0, kind == kDown || kind == kFenced ? kMaxTextBytes : 0));
  line_.Send(kind, writer.Take());
}

absl::Status Connection::MakePair(Path& path) {
  const QueuePair::Shape shape =
      sends_ ? QueuePair::Shape{piece_depth_, advert_depth_, 0}
             : QueuePair::Shape{advert_depth_, piece_depth_, IBV_ACCESS_REMOTE_WRITE};
  path.pieces = 0;
  ASSIGN_OR_RETURN(path.pair, QueuePair::Make(PortOf(path), completions_[path.port].get(), shape));
  for (uint32_t index = 0; index < shape.receive_depth; ++index) {
    ibv_sge cell = Cell(path, index);
    RETURN_IF_ERROR(path.pair->Receive(IdFor(path, true, index), sends_ ? &cell : nullptr));
  }
  return absl::OkStatus();
}

absl::Status Connection::ConnectPair(Path& path,
                                     const Station& peer) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  Port& port = PortOf(path);
  if (any_up() && path.generation > 1 && SteadyNow() < port.paused_until()) {
    return absl::UnavailableError(port.name() + " has just failed to find a peer");
  }
  std::unique_ptr<QueuePair> pair = std::move(path.pair);
  mutex_.Unlock();
  const absl::Time start = SteadyNow();
  absl::Status status = pair->Connect(peer, delivery_);
  if (const absl::Time end = SteadyNow(); !status.ok()) port.PauseUntil(end + 4 * (end - start));
  mutex_.Lock();
  if (failed()) return absl::CancelledError();
  path.pair = std::move(pair);
  return status;
}

absl::Status Connection::Greet() {
  uint32_t max_piece_bytes = kLargestPiece;
  WireWriter writer;
  writer.Put(kProtocol);
  writer.Put(static_cast<uint32_t>(std::clamp<size_t>(options_.queue_pairs, 1, kMaxPaths)));
  writer.Put<int32_t>(options_.config_class.value_or(-1));
  writer.Put(static_cast<uint32_t>(options_.ports.size()));
  for (size_t i = 0; i < options_.ports.size(); ++i) {
    const Port& port = *options_.ports[i];
    writer.Put<int32_t>(options_.nics[i]);
    writer.Put<uint32_t>(port.speed_mbit_s());
    writer.PutText(port.name());
    max_piece_bytes = std::min(max_piece_bytes, port.max_message_bytes());
    news_seen_.push_back(port.device().news());
  }
  writer.Put(max_piece_bytes);
  max_piece_bytes_ = max_piece_bytes;
  line_.Send(kHello, writer.Take());
  return line_.Watch(duty().watcher());
}

absl::Status Connection::HearHello(std::string_view body) {
  WireReader reader(body);
  if (reader.Get<uint32_t>() != kProtocol) {
    return absl::FailedPreconditionError("the other end runs another version of the library");
  }
  const uint32_t queue_pairs = reader.GetAtMost(kMaxPaths);
  const auto peer_class = reader.Get<int32_t>();
  std::set<int> peer_nics;
  std::vector<uint32_t> peer_speeds(reader.GetAtMost(kMaxFusedNics));
  for (uint32_t& speed : peer_speeds) {
    peer_nics.insert(reader.Get<int32_t>());
    speed = std::max(reader.Get<uint32_t>(), 1U);
    peer_ports_.push_back(absl::Utf8SafeCHexEscape(reader.GetText(kMaxTextBytes)));
  }
  max_piece_bytes_ = std::min(max_piece_bytes_, reader.Get<uint32_t>()) / kStripeUnit * kStripeUnit;
  if (!reader.done() || peer_speeds.empty() || max_piece_bytes_ <= kStripeUnit || !paths_.empty()) {
    return Nonsense("a bad hello");
  }

  if (!sends_ && options_.warn_of_rails &&
      peer_nics != std::set(options_.nics.begin(), options_.nics.end())) {
    Log(LogLevel::kWarn,
        absl::StrCat("a connection crosses rails: it has NICs ", absl::StrJoin(options_.nics, ", "),
                     " here, and ", absl::StrJoin(peer_nics, ", "), " at ", line_.peer()));
  }
  const int config_class = std::max(options_.config_class.value_or(peer_class), 0);
  const bool infiniband = options_.ports[0]->infiniband();
  delivery_ = {.service_level = static_cast<uint8_t>(
                   options_.service_level.value_or(infiniband ? std::min(config_class, 15) : 0)),
               .traffic_class = static_cast<uint8_t>(
                   options_.traffic_class.value_or(infiniband ? 0 : std::min(config_class, 255))),
               .timeout = static_cast<uint8_t>(options_.timeout > 31 ? 0 : options_.timeout),
               .retry_count = static_cast<uint8_t>(std::min(options_.retry_count, 7))};
  return LayPaths(peer_speeds,
                  std::clamp<int64_t>(options_.queue_pairs, std::max(queue_pairs, 1U), kMaxPaths));
}

// Both ends get the same list.
absl::Status Connection::LayPaths(const std::vector<uint32_t>& peer_speeds, uint32_t queue_pairs) {
  const size_t ports = options_.ports.size();
  const size_t width = std::max(ports, peer_speeds.size());
  std::vector<Path> paths(std::min<size_t>(queue_pairs, kMaxPaths / width) * width);
  std::vector<uint32_t> loads(ports);
  std::vector<uint32_t> peer_loads(peer_speeds.size());
  for (uint32_t index = 0; index < paths.size(); ++index) {
    Path& path = paths[index];
    path.index = index;
    ++loads[path.port = index % ports];
    ++peer_loads[path.peer_port = index % peer_speeds.size()];
  }
  for (Path& path : paths) {
    path.speed_mbit_s = std::min(1.0 * PortOf(path).speed_mbit_s() / loads[path.port],
                                 1.0 * peer_speeds[path.peer_port] / peer_loads[path.peer_port]);
  }

  piece_depth_ = kPieceDepth;
  for (size_t port = 0; port < ports; ++port) {
    const ibv_device_attr& limits = options_.ports[port]->device().limits();
    piece_depth_ = std::min<uint32_t>({piece_depth_, static_cast<uint32_t>(limits.max_qp_wr),
                                       limits.max_cqe / (2 * loads[port])});
    if (piece_depth_ >= 2) continue;
    return absl::ResourceExhaustedError(
        absl::StrCat(options_.ports[port]->name(), " has too small queues for ", loads[port],
                     " queue pairs; lower NCCL_IB_QPS_PER_CONNECTION"));
  }
  advert_depth_ = std::min<uint32_t>(piece_depth_, kMaxNetRequests);
  ASSIGN_OR_RETURN(cells_, Mapping::Private(paths.size() * advert_depth_ * sizeof(Advert)));
  for (size_t port = 0; port < ports; ++port) {
    Device& device = options_.ports[port]->device();
    ASSIGN_OR_RETURN(cell_regions_.emplace_back(),
                     device.RegisterLocal({cells_.data(), cells_.size_bytes()}));
    ASSIGN_OR_RETURN(Owned<ibv_cq> queue,
                     MakeCompletionQueue(device, loads[port] * (piece_depth_ + advert_depth_)));
    completions_.push_back(std::move(queue));
  }
  paths_ = std::move(paths);
  for (Path& path : paths_) SetState(path, Path::kDown);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<void>> Connection::Pin(const FabricMemory& memory) {
  auto regions = std::make_shared<Regions>();
  for (const std::shared_ptr<Port>& port : options_.ports) {
    ASSIGN_OR_RETURN(regions->emplace_back(), port->device().Register(memory));
  }
  return regions;
}

absl::Status Connection::Poll() {
  constexpr int kBatch = 16;
  ibv_wc batch[kBatch];
  for (size_t port = 0; port < completions_.size(); ++port) {
    for (int count = kBatch; count == kBatch;) {
      count = ibv_poll_cq(completions_[port].get(), kBatch, batch);
      if (count < 0) return options_.ports[port]->device().Failure(EIO, "polling for completions");
      for (int i = 0; i < count; ++i) RETURN_IF_ERROR(Dispatch(batch[i]));
    }
  }
  return absl::OkStatus();
}

absl::Status Connection::Dispatch(const ibv_wc& done) {
  Path& path = paths_[done.wr_id >> kPathShift];
  const bool receive = (done.wr_id >> kQueueShift & 1) != 0;
  const auto number = static_cast<uint32_t>(done.wr_id);
  if (path.pair == nullptr || done.wr_id != IdFor(path, receive, number)) return absl::OkStatus();
  if (done.status != IBV_WC_SUCCESS && path.state != Path::kFencing) {
    std::string fault = absl::StrCat("completion status ", done.status, " (",
                                     PortOf(path).device().library().wc_status_str(done.status),
                                     "), vendor error ", done.vendor_err);
    if (IsOurFault(done.status)) {
      return absl::DataLossError(absl::StrCat(Describe(path), ": ", fault));
    }
    Break(path, std::move(fault));
  }
  return path.pair == nullptr ? absl::OkStatus() : OnCompletion(path, receive, number, done);
}

absl::Status Connection::Advance() {
  RETURN_IF_ERROR(Poll());
  if (any_up() || !gone_.ok() || SteadyNow() - pathless_since_ < options_.patience) {
    return absl::OkStatus();
  }
  std::set<std::string> faults;
  for (const Path& path : paths_) {
    faults.insert(
        absl::StrCat(Describe(path), ": ", path.fault.empty() ? "no answer" : path.fault));
  }
  return absl::UnavailableError(absl::StrCat("no RDMA path has worked for ",
                                             absl::FormatDuration(options_.patience), "; ",
                                             absl::StrJoin(faults, "; ")));
}

absl::Status Connection::Hear(const Note& note) {
  if (note.kind == kHello) return HearHello(note.body);
  WireReader reader(note.body);
  const auto about = reader.Get<PathNote>();
  const std::string_view fault = reader.GetText(kMaxTextBytes);
  if (!reader.done() || note.kind > kFarewell || about.path >= paths_.size()) {
    return Nonsense("a bad note");
  }
  Path& path = paths_[about.path];
  if (note.kind != kOffer && about.generation != path.generation) return absl::OkStatus();
  // Whoever noticed first knows the cause.
  if (!fault.empty() && path.state != Path::kFencing) path.fault = absl::Utf8SafeCHexEscape(fault);
  return OnNote(static_cast<NoteKind>(note.kind), path, about);
}

absl::StatusOr<absl::Time> Connection::Tend() {
  RETURN_IF_ERROR(Poll());
  while (gone_.ok() && !failed()) {
    const absl::StatusOr<std::optional<Note>> heard = line_.Receive();
    gone_ = heard.status();
    gone_at_ = SteadyNow();
    const std::optional<Note> note = heard.value_or(std::nullopt);
    if (!note) break;
    RETURN_IF_ERROR(Hear(*note));
  }
  if (failed()) return absl::InfiniteFuture();
  // Hearing may have taken long, and no timeout may go by a stale poll.
  RETURN_IF_ERROR(Poll());
  const absl::Time soon = SteadyNow() + absl::Milliseconds(1);
  if (!gone_.ok()) return AwaitsLastWords() ? absl::StatusOr<absl::Time>(soon) : gone_;

  std::array<bool, kMaxFusedNics> news = {};
  for (size_t port = 0; port < news_seen_.size(); ++port) {
    const uint64_t now = options_.ports[port]->device().news();
    news[port] = std::exchange(news_seen_[port], now) != now;
  }
  absl::Time next = absl::InfiniteFuture();
  for (Path& path : paths_) {
    if (news[path.port] && path.pair != nullptr && path.state != Path::kFencing &&
        !PortOf(path).Has(path.pair->station().address)) {
      Break(path, PortOf(path).name() + " went down or lost its address");
    }
    next = std::min(next, TendPath(path, news[path.port]));
    if (failed()) break;
  }
  return line_.has_unsent() ? soon : next;
}

void Connection::Sever() {
  for (Path& path : paths_) path.pair.reset();
}

}  // namespace rccl::verbs
