#include "transport/control/links.h"

#include <sys/epoll.h>

#include <algorithm>
#include <utility>
#include <vector>

namespace rccl {
namespace {

// No event tells when a user's descriptors in flight fall below the limit again.
constexpr absl::Duration kDescriptorRetry = absl::Milliseconds(2);

}  // namespace

Links::Links(Acceptor acceptor, const Dialer::Options& dialing, DescriptorPool* pool)
    : acceptor_(std::move(acceptor)), dialing_(dialing), pool_(pool) {}

LinkId Links::Dial(const Endpoint& peer, Lane lane) {
  if (peer.id == self().id) return kSelfLink;
  const LinkId id = next_id_++;
  Link& link = links_[id];
  link.peer = peer.id;
  link.lane = lane;
  Dialer::Options options = dialing_;
  options.watcher.token = id;
  link.dialer.emplace(peer, Introduction{self().id, static_cast<uint64_t>(lane)}, options);
  Connect(id, link);
  return id;
}

void Links::Send(LinkId id, Frame frame) {
  if (id == kSelfLink) {
    events_.push_back({LinkEvent::kFrame, id, Lane::kTeams, self().id, std::move(frame)});
    return;
  }
  const auto found = links_.find(id);
  if (found == links_.end() || !found->second.sending) return;
  Link& link = found->second;
  const bool idle = link.socket.valid() && link.writer.empty();
  link.writer.Queue(std::move(frame));
  if (idle) Write(id, link);
}

void Links::Release(LinkId id) {
  const auto found = links_.find(id);
  if (found == links_.end()) return;
  found->second.released = true;
  if (found->second.socket.valid()) Write(id, found->second);
}

void Links::HangUp(LinkId id) {
  const auto found = links_.find(id);
  if (found == links_.end()) return;
  Link& link = found->second;
  if (!link.socket.valid()) return Close(id, link, absl::UnavailableError("the peer is gone"));
  link.sending = false;
  link.writer = {};
  link.socket.ShutDownSending();
  Write(id, link);
}

void Links::Drop(LinkId id) {
  const auto found = links_.find(id);
  if (found != links_.end()) Close(id, found->second, absl::UnavailableError("the peer is silent"));
}

uint64_t Links::BytesRead(LinkId id) const {
  const auto found = links_.find(id);
  return found != links_.end() ? found->second.reader.bytes_read() : 0;
}

bool Links::IsDialing(LinkId id) const {
  const auto found = links_.find(id);
  return found != links_.end() && !found->second.socket.valid();
}

bool Links::Flushed(LinkId id) const {
  const auto found = links_.find(id);
  if (found == links_.end() || !found->second.sending) return true;
  const Link& link = found->second;
  return link.writer.empty() && (!link.socket.valid() || link.socket.UnsentBytes() == 0);
}

bool Links::AllFlushed() const {
  return std::all_of(links_.begin(), links_.end(),
                     [&](const auto& entry) { return Flushed(entry.first); });
}

void Links::Serve(std::span<const uint64_t> tokens) {
  const absl::Time now = SteadyNow();
  bool callers = acceptor_.next_timer() <= now;
  for (const uint64_t token : tokens) {
    if (token == kAcceptorToken) {
      callers = true;
    } else {
      Advance(token);
    }
  }
  if (callers) AdmitCallers();
  std::vector<LinkId> due;
  for (const auto& [id, time] : timers_) {
    if (time <= now) due.push_back(id);
  }
  for (const LinkId id : due) Advance(id);
}

absl::Time Links::next_timer() const {
  absl::Time next = acceptor_.next_timer();
  for (const auto& [id, time] : timers_) next = std::min(next, time);
  return next;
}

void Links::AdmitCallers() {
  for (Acceptor::Admitted& admitted : acceptor_.Advance()) {
    if (admitted.caller.purpose > static_cast<uint64_t>(Lane::kTeams) ||
        admitted.caller.id == self().id) {
      continue;
    }
    const LinkId id = next_id_++;
    Link& link = links_[id];
    link.peer = admitted.caller.id;
    link.lane = static_cast<Lane>(admitted.caller.purpose);
    link.socket = std::move(admitted.socket);
    events_.push_back({LinkEvent::kAccepted, id, link.lane, link.peer});
    Advance(id);
  }
}

LinkEvent Links::TakeEvent() {
  LinkEvent event = std::move(events_.front());
  events_.pop_front();
  return event;
}

void Links::Advance(LinkId id) {
  const auto found = links_.find(id);
  if (found == links_.end()) return;
  Link& link = found->second;
  if (!link.socket.valid()) return Connect(id, link);
  std::vector<Frame> frames;
  absl::Status status = link.reader.Read(link.socket, *pool_, frames);
  for (Frame& frame : frames) {
    events_.push_back({LinkEvent::kFrame, id, link.lane, link.peer, std::move(frame)});
  }
  if (!status.ok()) return Close(id, link, std::move(status));
  Write(id, link);
}

void Links::Connect(LinkId id, Link& link) {
  if (!link.dialer) return;
  absl::StatusOr<Socket> socket = link.dialer->Advance();
  if (!socket.ok()) return Close(id, link, socket.status());
  if (!socket->valid()) {
    timers_[id] = link.dialer->next_timer();
    return;
  }
  link.dialer.reset();
  link.socket = *std::move(socket);
  Write(id, link);
}

void Links::Write(LinkId id, Link& link) {
  timers_.erase(id);
  absl::Status status = link.writer.Write(link.socket);
  uint32_t events = EPOLLIN;
  if (absl::IsResourceExhausted(status)) {
    timers_[id] = SteadyNow() + kDescriptorRetry;
  } else if (absl::IsUnavailable(status)) {
    // The peer's last frames may still be unread; the link closes when reading reaches the end.
    link.sending = false;
    link.writer = {};
  } else if (!status.ok()) {
    return Close(id, link, std::move(status));
  } else if (!link.writer.empty()) {
    events |= EPOLLOUT;
  }
  if (link.released && link.writer.empty()) {
    return Close(id, link, absl::CancelledError("the link was released"));
  }
  status = link.socket.Watch({dialing_.watcher.poller, id}, events);
  if (!status.ok()) Close(id, link, std::move(status));
}

void Links::Close(LinkId id, const Link& link, absl::Status cause) {
  const bool unanswered = link.dialer && absl::IsUnavailable(cause);
  events_.push_back(
      {LinkEvent::kClosed, id, link.lane, link.peer, {}, std::move(cause), unanswered});
  timers_.erase(id);
  links_.erase(id);
}

}  // namespace rccl
