#include "transport/control/router.h"

#include <utility>

namespace rccl {

Router::Router(Links* links) : links_(links) { peers_[links->self().id].links = {kSelfLink}; }

void Router::Send(const Endpoint& plane, Frame frame) {
  if (!peers_.contains(plane.id)) peers_[plane.id].links = {links_->Dial(plane, Lane::kTeams)};
  SendIfLinked(plane.id, std::move(frame));
}

void Router::SendIfLinked(PlaneId plane, Frame frame) {
  if (CanSend(plane)) links_->Send(peers_[plane].links.front(), std::move(frame));
}

bool Router::CanSend(PlaneId plane) const {
  const auto peer = peers_.find(plane);
  return peer != peers_.end() && !peer->second.closing;
}

bool Router::MayHear(PlaneId plane) const {
  if (links_->acceptor().IsGreeting(plane)) return true;
  // The peer cannot have written to a link that we are still dialling.
  const auto peer = peers_.find(plane);
  return peer != peers_.end() && (peer->second.links.size() > 1 || !IsDialing(plane));
}

bool Router::IsDialing(PlaneId plane) const {
  const auto peer = peers_.find(plane);
  return peer != peers_.end() && links_->IsDialing(peer->second.links.front());
}

bool Router::Flushed(PlaneId plane) const {
  const auto peer = peers_.find(plane);
  return peer == peers_.end() || links_->Flushed(peer->second.links.front());
}

std::map<PlaneId, uint64_t> Router::Traffic() const {
  std::map<PlaneId, uint64_t> traffic;
  for (const auto& [plane, peer] : peers_) {
    if (plane == links_->self().id) continue;
    for (const LinkId link : peer.links) traffic[plane] += links_->BytesRead(link);
  }
  return traffic;
}

void Router::Drop(PlaneId plane) {
  const auto peer = peers_.find(plane);
  if (peer == peers_.end()) return;
  for (const LinkId link : peer->second.links) links_->Drop(link);
}

void Router::OnAccepted(LinkId link, PlaneId plane) {
  Peer& peer = peers_[plane];
  peer.links.push_back(link);
  if (peer.closing) links_->HangUp(link);
}

void Router::OnClosed(LinkId link, PlaneId plane, bool unanswered) {
  const auto found = peers_.find(plane);
  if (found == peers_.end()) return;
  Peer& peer = found->second;
  std::erase(peer.links, link);
  if (peer.links.empty()) {
    peers_.erase(found);
  } else if (!unanswered && !std::exchange(peer.closing, true)) {
    for (const LinkId other : peer.links) links_->HangUp(other);
  }
}

}  // namespace rccl
