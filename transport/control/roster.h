// Who is in a team, and where.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "transport/control/frame.h"
#include "transport/socket/endpoint.h"
#include "transport/socket/secret.h"
#include "transport/socket/wire.h"

namespace rccl {

struct PlaneInfo {
  Endpoint endpoint;
  std::string host;
  uint32_t process = 0;
};

void PutPlaneInfo(WireWriter& writer, const PlaneInfo& plane);
PlaneInfo GetPlaneInfo(WireReader& reader);

// "rank 3 (host node7, process 4242)".
std::string DescribeRank(int rank, const PlaneInfo& plane);

// A value, and all that a rank needs to take its place in a team: one whose ranks can each work
// it out, as from a parent's, needs no rendezvous.
class Roster {
 public:
  Roster(uint64_t id, const Secret& secret) : id_(id), secret_(secret) {}

  // Adds the next rank.
  void Add(const PlaneInfo& plane, std::string_view card);

  uint64_t id() const { return id_; }
  const Secret& secret() const { return secret_; }
  int size() const { return static_cast<int>(seats_.size()); }
  const PlaneInfo& plane(int rank) const { return planes_[seats_[rank].plane].info; }
  std::string_view card(int rank) const { return seats_[rank].card; }
  std::string Describe(int rank) const { return DescribeRank(rank, plane(rank)); }
  std::vector<int> RanksOn(PlaneId plane) const;

  // The team of `ranks`, in that order, with `cards` if there are any. Its id and secret follow
  // from this one's and `name`.
  Roster Subset(std::span<const int> ranks, uint64_t name,
                std::span<const std::string> cards) const;

  std::string Encode() const;
  static absl::StatusOr<Roster> Decode(std::string_view bytes);

 private:
  struct Plane {
    PlaneInfo info;
    std::vector<int> ranks;
  };
  struct Seat {
    uint32_t plane;
    std::string card;
  };

  uint64_t id_;
  Secret secret_;
  std::vector<Plane> planes_;
  std::map<PlaneId, uint32_t> plane_index_;
  std::vector<Seat> seats_;
};

}  // namespace rccl
