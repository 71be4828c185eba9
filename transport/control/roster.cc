#include "transport/control/roster.h"

#include <array>
#include <bit>

#include "absl/strings/str_cat.h"
#include "transport/control/team.h"

namespace rccl {

void PutPlaneInfo(WireWriter& writer, const PlaneInfo& plane) {
  PutEndpoint(writer, plane.endpoint);
  writer.PutText(plane.host);
  writer.Put(plane.process);
}

PlaneInfo GetPlaneInfo(WireReader& reader) {
  constexpr size_t kMaxHostBytes = 255;
  PlaneInfo plane;
  plane.endpoint = GetEndpoint(reader);
  plane.host = reader.GetText(kMaxHostBytes);
  plane.process = reader.Get<uint32_t>();
  return plane;
}

std::string DescribeRank(int rank, const PlaneInfo& plane) {
  return absl::StrCat("rank ", rank, " (host ", plane.host, ", process ", plane.process, ")");
}

void Roster::Add(const PlaneInfo& plane, std::string_view card) {
  const auto [entry, is_new] =
      plane_index_.emplace(plane.endpoint.id, static_cast<uint32_t>(planes_.size()));
  if (is_new) planes_.push_back({plane, {}});
  planes_[entry->second].ranks.push_back(size());
  seats_.push_back({entry->second, std::string(card)});
}

std::vector<int> Roster::RanksOn(PlaneId plane) const {
  const auto entry = plane_index_.find(plane);
  return entry == plane_index_.end() ? std::vector<int>() : planes_[entry->second].ranks;
}

Roster Roster::Subset(std::span<const int> ranks, uint64_t name,
                      std::span<const std::string> cards) const {
  const auto draw = [&](int word) { return KeyedHash(secret_, absl::StrCat(name, " ", word)); };
  Roster subset(draw(0), std::bit_cast<Secret>(std::array{draw(1), draw(2)}));
  for (size_t i = 0; i < ranks.size(); ++i) {
    subset.Add(plane(ranks[i]), cards.empty() ? std::string_view() : cards[i]);
  }
  return subset;
}

std::string Roster::Encode() const {
  WireWriter writer;
  writer.Put(id_);
  writer.Put(secret_);
  writer.Put(static_cast<uint32_t>(planes_.size()));
  for (const Plane& plane : planes_) PutPlaneInfo(writer, plane.info);
  writer.Put(static_cast<uint32_t>(seats_.size()));
  for (const Seat& seat : seats_) {
    writer.Put(seat.plane);
    writer.PutText(seat.card);
  }
  return writer.Take();
}

absl::StatusOr<Roster> Roster::Decode(std::string_view bytes) {
  WireReader reader(bytes);
  const auto id = reader.Get<uint64_t>();
  Roster roster(id, reader.Get<Secret>());
  std::vector<PlaneInfo> planes;
  for (uint32_t left = reader.GetAtMost(kMaxTeamSize); left > 0 && reader.ok(); --left) {
    planes.push_back(GetPlaneInfo(reader));
  }
  for (uint32_t left = reader.GetAtMost(kMaxTeamSize); left > 0 && reader.ok(); --left) {
    const auto plane = reader.Get<uint32_t>();
    const std::string_view card = reader.GetText(kMaxCardBytes);
    reader.Require(plane < planes.size());
    if (reader.ok()) roster.Add(planes[plane], card);
  }
  if (!reader.done()) return absl::InternalError("the list of a team's ranks is malformed");
  return roster;
}

}  // namespace rccl
