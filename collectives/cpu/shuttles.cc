#include "collectives/cpu/shuttles.h"

namespace rccl {
namespace {

std::vector<Shuttles> After(const RegionLayout& ring, const std::vector<Port>& ports,
                            uint32_t size_bytes, const Wiring& wiring) {
  std::vector<Shuttles> shuttles(ports.size());
  for (int link = 0; link < std::ssize(wiring.neighbours()); ++link) {
    if (link == wiring.self()) continue;
    shuttles[link] = {{ports[link].in + ring.size_bytes(), ports[link].out + ring.size_bytes()},
                      size_bytes};
  }
  return shuttles;
}

}  // namespace

std::vector<Shuttles> ShuttlesOfSlots(const Wiring& wiring) {
  return After(wiring.geometry.layout, wiring.ports, wiring.geometry.shuttle_bytes, wiring);
}

std::vector<Shuttles> ShuttlesOfMail(const Wiring& wiring) {
  const Geometry& geometry = wiring.geometry;
  return After(geometry.near_mail, wiring.mail_ports, geometry.mail_shuttle_bytes, wiring);
}

}  // namespace rccl
