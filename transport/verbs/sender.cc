#include <algorithm>
#include <bit>
#include <deque>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/status.h"
#include "transport/verbs/ends.h"
#include "transport/verbs/stripes.h"

namespace rccl::verbs {
namespace {

// A shorter stripe costs more in its completion than it saves on the wire.
constexpr size_t kLeastStripeBytes = 4096;
// How soon the keeper polls for an owner that has posted and then looks away.
constexpr absl::Duration kNeglect = absl::Milliseconds(20);
constexpr absl::Duration kProbeTimeout = absl::Seconds(2);
// A new connection waits so long for its other paths once it has one.
constexpr absl::Duration kStragglerTimeout = absl::Seconds(1);
constexpr absl::Duration kFirstRetry = absl::Milliseconds(50);
constexpr int kMostDoublings = 5;
// The last acknowledgements may come after the news that the receiver has gone.
constexpr absl::Duration kLastWords = absl::Milliseconds(200);
// A path that passes its probe but no data would otherwise be mended for ever.
constexpr size_t kMostFruitlessTries = 8;

class Sender final : public Connection {
 public:
  Sender(Socket line, ConnectionOptions options)
      : Connection(/*sends=*/true, std::move(line), std::move(options)) {}
  ~Sender() override { Stop(); }

 private:
  struct Piece {
    Request* request = nullptr;  // Null for a probe.
    uint32_t offset = 0;
    uint32_t size_bytes = 0;
    Immediate immediate = {};
    Advert::Buffer target = {};
  };

  // The sender's own part of a path.
  struct Flow {
    std::deque<Piece> pieces;  // That are not known to have arrived.
    size_t posted = 0;         // Of those.
    int failures = 0;          // Since it was last up.
    absl::Time retry_at = absl::InfinitePast();
  };

  Flow& FlowOf(const Path& path) {
    flows_.resize(paths_.size());
    return flows_[path.index];
  }

  bool connected() const override {
    const auto settled = [&](const Path& path) {
      return path.state == Path::kUp || !path.fault.empty() ||
             SteadyNow() - path.since > kStragglerTimeout;
    };
    return any_up() && std::ranges::all_of(paths_, settled);
  }

  absl::StatusOr<bool> Begin(Request& request) override {
    if (!gone_.ok()) return false;  // The keeper is about to end the connection.
    const FabricBuffer& message = request.parts[0].buffer;
    std::optional<Credits::Credit> credit;
    if (any_up()) {
      ASSIGN_OR_RETURN(credit, credits_.Take(message));
    }
    if (!credit) {
      RETURN_IF_ERROR(Advance());
      if (!any_up()) return false;
      ASSIGN_OR_RETURN(credit, credits_.Take(message));
      if (!credit) return false;
    }

    const size_t size_bytes = message.bytes.size();
    ChoosePaths(std::max<size_t>(size_bytes / kLeastStripeBytes, 1));
    cuts_.clear();
    for (size_t stripe = 0, at = 0; stripe < chosen_.size(); ++stripe) {
      const size_t end = StripeEnd(size_bytes, speeds_, stripe);
      for (; at < end; at = cuts_.back().second) {
        cuts_.emplace_back(chosen_[stripe], std::min(end, at + max_piece_bytes_));
      }
    }
    if (cuts_.empty()) cuts_.emplace_back(chosen_[0], 0);
    request.unfinished = cuts_.size();
    const Immediate immediate{static_cast<uint32_t>(credit->number % kMaxNetRequests),
                              credit->index, static_cast<uint32_t>(cuts_.size())};
    for (uint32_t at = 0; const auto& [path, end] : cuts_) {
      FlowOf(*path).pieces.push_back({&request, at, end - at, immediate, credit->buffer});
      at = end;
    }
    for (Path* path : chosen_) PostMore(*path);
    if (!std::exchange(tended_, true)) duty().RunBy(SteadyNow() + kNeglect);
    return true;
  }

  // Up to `most` of those that are up, which take turns.
  void ChoosePaths(size_t most) {
    chosen_.clear();
    speeds_.clear();
    for (size_t tried = 0; tried < paths_.size() && chosen_.size() < most; ++tried) {
      Path& path = paths_[turn_++ % paths_.size()];
      if (path.state != Path::kUp) continue;
      chosen_.push_back(&path);
      speeds_.push_back(path.speed_mbit_s);
    }
  }

  // Only the last write of a batch asks for a completion.
  void PostMore(Path& path) {
    Flow& flow = FlowOf(path);
    const size_t end = std::min<size_t>(flow.pieces.size(), piece_depth_);
    if (path.pair == nullptr || flow.posted == end) return;
    writes_.assign(end - flow.posted, {});
    sources_.resize(writes_.size());
    for (size_t i = 0; i < writes_.size(); ++i) {
      const Piece& piece = flow.pieces[flow.posted++];
      ibv_send_wr& write = writes_[i];
      write.wr_id = IdFor(path, false, static_cast<uint32_t>(path.pieces + flow.posted));
      write.next = flow.posted == end ? nullptr : &writes_[i + 1];
      write.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
      write.send_flags = flow.posted == end ? IBV_SEND_SIGNALED : 0;
      write.imm_data = std::bit_cast<uint32_t>(piece.immediate);
      if (piece.size_bytes == 0) continue;
      const Part& part = piece.request->parts[0];
      sources_[i] = {reinterpret_cast<uintptr_t>(part.buffer.bytes.data() + piece.offset),
                     piece.size_bytes, (*RegionsOf(part))[path.port]->lkey};
      write.sg_list = &sources_[i];
      write.num_sge = 1;
      write.wr.rdma = {piece.target.address + piece.offset, piece.target.keys[path.peer_port]};
      if (piece.size_bytes <= path.pair->max_inline_bytes() &&
          !part.registration()->memory.on_gpu) {
        write.send_flags |= IBV_SEND_INLINE;
      }
    }
    const absl::Status status = path.pair->Send(writes_.data());
    if (!status.ok()) Break(path, std::string(status.message()));
  }

  absl::Status Settle(Path& path, uint64_t more_pieces) {
    Flow& flow = FlowOf(path);
    if (more_pieces > flow.posted) return Nonsense("a wrong count of pieces");
    path.pieces += more_pieces;
    flow.posted -= more_pieces;
    for (; more_pieces > 0; --more_pieces, flow.pieces.pop_front()) {
      if (Request* request = flow.pieces.front().request) {
        --request->unfinished;
        fruitless_tries_ = 0;
      }
    }
    return absl::OkStatus();
  }

  void SpreadStranded() {
    for (; any_up() && !stranded_.empty(); stranded_.pop_front()) {
      ChoosePaths(1);
      FlowOf(*chosen_[0]).pieces.push_back(stranded_.front());
    }
    for (Path& path : paths_) PostMore(path);
  }

  absl::Status OnCompletion(Path& path, bool receive, uint32_t number,
                            const ibv_wc& done) override {
    if (receive) {
      ibv_sge cell = Cell(path, number);
      RETURN_IF_ERROR(credits_.Add({std::bit_cast<const char*>(cell.addr), done.byte_len}));
      const absl::Status status = path.pair->Receive(done.wr_id, &cell);
      if (!status.ok()) Break(path, std::string(status.message()));
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(Settle(path, static_cast<uint32_t>(number - path.pieces)));
    if (path.state == Path::kUp) {
      PostMore(path);
      return absl::OkStatus();
    }
    SetState(path, Path::kUp);
    if (std::exchange(FlowOf(path).failures, 0) > 0 && PortOf(path).EndTrouble()) {
      Log(LogLevel::kInfo, absl::StrCat("the RDMA path from ", Describe(path), " works again"),
          Subsystem::kNet);
    }
    SpreadStranded();
    return absl::OkStatus();
  }

  absl::Status OnNote(NoteKind kind, Path& path, const PathNote& note) override {
    if (kind == kAnswer) {
      if (path.state == Path::kOffered) Probe(path, note.station);
      return absl::OkStatus();
    }
    if (kind == kFarewell) return Settle(path, std::max(note.pieces, path.pieces) - path.pieces);
    if (kind != kFenced || path.state == Path::kDown) return Nonsense("a note out of turn");
    path.pair.reset();
    RETURN_IF_ERROR(Settle(path, note.pieces - path.pieces));
    Flow& flow = FlowOf(path);
    std::erase_if(flow.pieces, [](const Piece& piece) { return piece.request == nullptr; });
    if (!flow.pieces.empty() && ++fruitless_tries_ > kMostFruitlessTries * paths_.size()) {
      return absl::UnavailableError(
          absl::StrCat("RDMA paths connect but carry no data, as when a "
                       "switch has a smaller MTU; ",
                       Describe(path), ": ", path.fault));
    }
    stranded_.insert(stranded_.end(), flow.pieces.begin(), flow.pieces.end());
    flow.pieces.clear();
    flow.posted = 0;
    Rest(path);
    SpreadStranded();
    return absl::OkStatus();
  }

  void Offer(Path& path) {
    ++path.generation;
    if (const absl::Status status = MakePair(path); !status.ok()) {
      path.pair.reset();
      path.fault = status.message();
      return Rest(path);
    }
    SetState(path, Path::kOffered);
    Tell(kOffer, path);
  }

  void Probe(Path& path, const Station& peer) {
    const absl::Status status = ConnectPair(path, peer);
    if (failed()) return;
    if (!status.ok()) return Break(path, std::string(status.message()));
    SetState(path, Path::kProbing);
    FlowOf(path).pieces.emplace_back();
    PostMore(path);
  }

  void Break(Path& path, std::string fault) override {
    path.pair.reset();
    path.fault = std::move(fault);
    SetState(path, Path::kFencing);
    Tell(kDown, path);
  }

  // Until the next try.
  void Rest(Path& path) {
    SetState(path, Path::kDown);
    Flow& flow = FlowOf(path);
    const int doublings = std::min(flow.failures, any_up() ? kMostDoublings : 2);
    flow.retry_at = path.since + kFirstRetry * (1 << doublings);
    if (flow.failures++ > 0 || !PortOf(path).BeginTrouble()) return;
    Log(LogLevel::kError,
        absl::StrCat("the RDMA path from ", Describe(path), " failed: ", path.fault,
                     "; its data takes any other path until it works again"));
  }

  absl::Time TendPath(Path& path, bool news) override {
    const absl::Time now = SteadyNow();
    if (path.index == 0) tended_ = false;
    if (path.state == Path::kDown && (news || now >= FlowOf(path).retry_at)) Offer(path);
    if (path.state == Path::kDown) return FlowOf(path).retry_at;
    if (path.state != Path::kProbing) {
      const Flow& flow = FlowOf(path);
      if (flow.pieces.empty()) return absl::InfiniteFuture();
      if (path.state == Path::kFencing && now - path.since > options_.patience) {
        Fail(absl::UnavailableError(absl::StrCat(
            "the RDMA path from ", Describe(path), " failed: ", path.fault,
            "; its data cannot take another, since the peer does not answer over TCP. If that "
            "runs over the same port, name another interface in NCCL_SOCKET_IFNAME")));
      }
      tended_ = true;
      return now + (flow.pieces.size() > flow.posted ? absl::Milliseconds(1) : kNeglect);
    }
    const absl::Duration waited = now - path.since;
    if (waited > kProbeTimeout) Break(path, "a first write was not acknowledged");
    return now + waited / 4;
  }

  bool AwaitsLastWords() override {
    return SteadyNow() - gone_at_ < kLastWords &&
           std::ranges::any_of(flows_, [](const Flow& flow) { return flow.posted > 0; });
  }

  Credits credits_;
  std::vector<Flow> flows_;
  std::deque<Piece> stranded_;  // Of broken paths, while none is up.
  size_t turn_ = 0;
  size_t fruitless_tries_ = 0;
  bool tended_ = false;  // Whether the keeper will come by itself.
  // Room that is used again.
  std::vector<Path*> chosen_;
  std::vector<double> speeds_;
  std::vector<std::pair<Path*, uint32_t>> cuts_;  // Each piece's path and end.
  std::vector<ibv_send_wr> writes_;
  std::vector<ibv_sge> sources_;
};

}  // namespace

std::unique_ptr<KeptEnd> MakeSender(Socket line, ConnectionOptions options) {
  return std::make_unique<Sender>(std::move(line), std::move(options));
}

}  // namespace rccl::verbs
