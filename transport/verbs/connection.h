// What both ends of a verbs connection do: agree on paths, watch them, and poll.
//
// A path is a pair of queue pairs between one port of each end. Adverts go back on it, and pieces
// of messages go forth as writes with immediate data. The ends make and mend paths over their line:
//
//   sender:    Offer    a new queue pair, of the path's next generation
//   receiver:  Answer   its own; the sender then proves the path with an empty write
//   sender:    Down     if it finds the path broken
//   receiver:  Fenced   once it has destroyed its queue pair, with how many pieces arrived there
//
// A path keeps order, so that count tells the sender which pieces to send again. After the fence
// none of the others can land, so each arrives exactly once, before its buffer is handed back.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/mapping.h"
#include "transport/fabric/kept_end.h"
#include "transport/verbs/queue_pair.h"

namespace rccl::verbs {

inline constexpr size_t kMaxPaths = 128;

struct ConnectionOptions {
  std::vector<std::shared_ptr<Port>> ports;
  std::vector<int> nics;  // Their numbers in the fabric.
  int queue_pairs = 1;    // For each port.
  int timeout = 0;
  int retry_count = 0;
  std::optional<int> service_level;
  std::optional<int> traffic_class;
  std::optional<int> config_class;  // The sender's, for whichever of those two is unset.
  bool warn_of_rails = false;
  absl::Duration patience;  // With no path.
};

// A write's immediate data. A probe has no pieces.
struct Immediate {
  uint32_t slot : 5;     // The advert's number, modulo kMaxNetRequests.
  uint32_t buffer : 3;   // In the advert.
  uint32_t pieces : 24;  // Of the whole message.
};

class Connection : public KeptEnd {
 protected:
  enum NoteKind : uint8_t { kHello = 1, kOffer, kAnswer, kDown, kFenced, kFarewell };
  // The body of all but kHello. A text may follow.
  struct PathNote {
    uint32_t path = 0;
    uint32_t generation = 0;
    uint64_t pieces = 0;
    Station station = {};
  };

  struct Path {
    enum State : uint8_t { kDown, kOffered, kProbing, kUp, kFencing };

    uint32_t index = 0;
    uint32_t port = 0;
    uint32_t peer_port = 0;
    double speed_mbit_s = 0;  // Its share of its ports'.
    State state = kDown;
    absl::Time since;  // In this state.
    uint32_t generation = 0;
    uint64_t pieces = 0;  // That are known to have arrived in this generation.
    std::unique_ptr<QueuePair> pair = nullptr;
    std::string fault = {};  // Why it last broke.
  };

  // What Pin gives: a region for each port.
  using Regions = std::vector<Device::Region>;

  Connection(bool sends, Socket line, ConnectionOptions options);

  static const Regions* RegionsOf(const Part& part) {
    return part.registration() == nullptr
               ? nullptr
               : static_cast<const Regions*>(part.registration()->pin.get());
  }
  // A work request's. `number` comes back with its completion.
  static uint64_t IdFor(const Path& path, bool receive, uint32_t number);

  Port& PortOf(const Path& path) const { return *options_.ports[path.port]; }
  // "rxe0 port 1 to rxe1 port 1 at 10.0.0.7"
  std::string Describe(const Path& path) const;
  // Each path has advert_depth_ places for adverts.
  ibv_sge Cell(const Path& path, uint64_t index) const;
  void SetState(Path& path, Path::State state);
  bool any_up() const { return paths_up_ > 0; }
  void Tell(NoteKind kind, const Path& path);
  absl::Status MakePair(Path& path);
  // For the keeper: it lets go of the mutex meanwhile. The connection may have failed by then.
  absl::Status ConnectPair(Path& path, const Station& peer);
  absl::Status Poll();

  // `number` is that of IdFor.
  virtual absl::Status OnCompletion(Path& path, bool receive, uint32_t number,
                                    const ibv_wc& done) = 0;
  virtual absl::Status OnNote(NoteKind kind, Path& path, const PathNote& note) = 0;
  // Takes a path with a queue pair out of use.
  virtual void Break(Path& path, std::string fault) = 0;
  // Does what is due for a path, and says when something next is. `news` is of its port.
  virtual absl::Time TendPath(Path& path, bool news) = 0;
  // After the peer has gone: whether anything that it did may yet show.
  virtual bool AwaitsLastWords() = 0;

  absl::Status Advance() override;
  void Sever() override;

  const ConnectionOptions options_;
  uint32_t piece_depth_ = 0;  // Of a path's queues for writes.
  uint32_t advert_depth_ = 0;
  uint32_t max_piece_bytes_ = 0;
  absl::Status gone_;  // Why the line ended.
  absl::Time gone_at_;

 private:
  absl::Status Greet() final;
  absl::StatusOr<std::shared_ptr<void>> Pin(const FabricMemory& memory) final;
  absl::StatusOr<absl::Time> Tend() final;
  absl::Status Hear(const Note& note);
  absl::Status HearHello(std::string_view body);
  absl::Status LayPaths(const std::vector<uint32_t>& peer_speeds, uint32_t queue_pairs);
  absl::Status Dispatch(const ibv_wc& done);

  const bool sends_;
  Delivery delivery_;
  std::vector<std::string> peer_ports_;  // Their names.
  std::vector<uint64_t> news_seen_;      // By port, as the next two are.
  Mapping cells_;
  Regions cell_regions_;
  std::vector<Owned<ibv_cq>> completions_;
  int paths_up_ = 0;
  absl::Time pathless_since_ = absl::InfiniteFuture();

 protected:
  std::vector<Path> paths_;  // Empty until the peer's hello. Last, since it needs the above.
};

}  // namespace rccl::verbs
