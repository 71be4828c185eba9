#include "transport/control/vigil.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "transport/socket/poller.h"

namespace rccl {
namespace {

constexpr uint64_t kAsksForPulse = 1;

}  // namespace

Vigil::Vigil(Router* router, Directory* directory, const LinkOptions& options)
    : router_(router),
      directory_(directory),
      timeout_(options.peer_timeout),
      warn_after_(options.warn_after),
      beat_(std::clamp(std::min(timeout_, warn_after_) / 5, absl::Milliseconds(10),
                       absl::Seconds(2))) {}

void Vigil::OnPulse(PlaneId sender, const Frame& frame) {
  if (frame.header.tag == kAsksForPulse && router_->Flushed(sender)) {
    router_->SendIfLinked(sender, {{.type = FrameType::kPulse}});
  }
}

absl::Time Vigil::next_timer() const {
  return router_->has_others() ? next_beat_ : absl::InfiniteFuture();
}

Vigil::Findings Vigil::Serve() {
  Findings findings;
  const absl::Time now = SteadyNow();
  if (now < next_timer()) return findings;
  next_beat_ = now + beat_;
  std::map<PlaneId, Peer> before = std::exchange(peers_, {});
  for (const auto& [plane, traffic] : router_->Traffic()) {
    const auto known = before.find(plane);
    const bool heard = known == before.end() || known->second.traffic != traffic;
    Peer& peer = peers_[plane] = heard ? Peer{traffic, {}, ""} : std::move(known->second);
    if (!heard) {
      Judge(plane, peer, findings);
    } else if (known != before.end() && !known->second.warned_of.empty()) {
      findings.warnings.push_back(known->second.warned_of + " answers again");
    }
    // Pulses must not pile up behind what a stopped peer does not read.
    if (router_->Flushed(plane) && !router_->IsDialing(plane)) {
      router_->SendIfLinked(plane, {{.type = FrameType::kPulse, .tag = heard ? 0 : kAsksForPulse}});
    }
  }
  return findings;
}

void Vigil::Judge(PlaneId plane, Peer& peer, Findings& findings) {
  const std::optional<std::string> name = directory_->NameRankOn(plane);
  // Links outlive their teams.
  peer.silence = name ? peer.silence + beat_ : absl::ZeroDuration();
  if (!name) return;
  if (peer.silence >= timeout_) {
    directory_->OnSilence(plane, timeout_);
    findings.lost.push_back(plane);
  } else if (peer.silence >= warn_after_ && peer.warned_of.empty()) {
    peer.warned_of = *name;
    findings.warnings.push_back(
        absl::StrCat(*name, " has been silent for ", absl::FormatDuration(warn_after_),
                     ": it is stopped or cut off, which is an error after RCCL_PEER_TIMEOUT=",
                     absl::FormatDuration(timeout_)));
  }
}

}  // namespace rccl
