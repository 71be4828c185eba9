// The links that all teams share, by the plane at their other end.
#pragma once

#include <map>
#include <vector>

#include "transport/control/frame.h"
#include "transport/control/links.h"
#include "transport/socket/endpoint.h"

namespace rccl {

// All frames for one plane take one link, and so keep their order. Two planes that dial each other
// at the same moment have two links, one for each direction. Not thread-safe.
class Router {
 public:
  explicit Router(Links* links);

  // Dials on first use. Frames for a plane whose links are closing are dropped.
  void Send(const Endpoint& plane, Frame frame);
  // Drops the frame unless CanSend.
  void SendIfLinked(PlaneId plane, Frame frame);

  // Whether Send would need no new link.
  bool CanSend(PlaneId plane) const;
  // Whether frames that `plane` has written could still be on their way.
  bool MayHear(PlaneId plane) const;
  bool IsDialing(PlaneId plane) const;
  bool Flushed(PlaneId plane) const;

  // The other planes that it has links to, and a number that changes whenever one sends a byte.
  std::map<PlaneId, uint64_t> Traffic() const;
  bool has_others() const { return peers_.size() > 1; }
  void Drop(PlaneId plane);

  // For events of Lane::kTeams. When one link to a plane closes, its others follow.
  void OnAccepted(LinkId link, PlaneId plane);
  // A call that was `unanswered` leaves the plane's other links open: it may only be out of reach.
  void OnClosed(LinkId link, PlaneId plane, bool unanswered);

 private:
  struct Peer {
    std::vector<LinkId> links;  // Never empty. The first is for sending.
    bool closing = false;
  };

  Links* links_;
  std::map<PlaneId, Peer> peers_;
};

}  // namespace rccl
