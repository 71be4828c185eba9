// A control plane's connections to other planes.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "transport/control/descriptor_pool.h"
#include "transport/control/frame.h"
#include "transport/control/frame_stream.h"
#include "transport/socket/acceptor.h"
#include "transport/socket/dialer.h"

namespace rccl {

// Never used twice. Also a link's token in the poller.
using LinkId = uint64_t;
inline constexpr uint64_t kAcceptorToken = 1;
// From a plane to itself: always there, and without a socket.
inline constexpr LinkId kSelfLink = 2;

// A rendezvous has links of its own, which end with it; a team's last as long as both planes.
enum class Lane : uint8_t { kRendezvous, kTeams };

struct LinkEvent {
  enum Kind : uint8_t { kAccepted, kFrame, kClosed } kind;
  LinkId link;
  Lane lane;
  PlaneId peer;
  Frame frame = {};
  absl::Status cause = absl::OkStatus();  // Of kClosed: kUnavailable if the peer is gone.
  bool unanswered = false;                // Of kClosed: nobody was there when it was dialled.
};

// Moves frames, in order on each link. Whatever happens is queued as an event, so nothing here
// calls back. A link that has closed may still be named. Never blocks. Not thread-safe.
class Links {
 public:
  // `acceptor` reports to the poller of `dialing` as kAcceptorToken.
  Links(Acceptor acceptor, const Dialer::Options& dialing, DescriptorPool* pool);

  const Endpoint& self() const { return acceptor_.endpoint(); }
  const Acceptor& acceptor() const { return acceptor_; }

  LinkId Dial(const Endpoint& peer, Lane lane);
  // Writes in this very call if it can, and otherwise when it can.
  void Send(LinkId id, Frame frame);
  // Closes the link once its frames are written.
  void Release(LinkId id);
  // Sends no more. What the peer has sent is still read, and then the link closes.
  void HangUp(LinkId id);
  // Closes it now, as if the peer were gone. What the kernel has taken is still delivered.
  void Drop(LinkId id);

  uint64_t BytesRead(LinkId id) const;
  bool IsDialing(LinkId id) const;
  // Whether all that was sent would arrive even if this process ended now, or never will.
  bool Flushed(LinkId id) const;
  bool AllFlushed() const;

  // Serves the poller's `tokens`, and the timers that are due.
  void Serve(std::span<const uint64_t> tokens);
  absl::Time next_timer() const;
  // Admits or challenges every caller that has spoken by now.
  void AdmitCallers();

  bool HasEvents() const { return !events_.empty(); }
  // Needs HasEvents().
  LinkEvent TakeEvent();

 private:
  struct Link {
    PlaneId peer = 0;
    Lane lane = Lane::kTeams;
    std::optional<Dialer> dialer;  // Until there is a socket.
    Socket socket;
    FrameReader reader;
    FrameWriter writer;
    bool sending = true;
    bool released = false;
  };

  void Advance(LinkId id);
  // Each of these may close the link, after which `link` dangles.
  void Connect(LinkId id, Link& link);
  void Write(LinkId id, Link& link);
  void Close(LinkId id, const Link& link, absl::Status cause);

  Acceptor acceptor_;
  Dialer::Options dialing_;
  DescriptorPool* pool_;
  LinkId next_id_ = kSelfLink + 1;
  std::map<LinkId, Link> links_;
  std::map<LinkId, absl::Time> timers_;
  std::deque<LinkEvent> events_;
};

}  // namespace rccl
