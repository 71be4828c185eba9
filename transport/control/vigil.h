// Notices processes that are stopped or cut off, whose links stay open.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "transport/control/directory.h"
#include "transport/control/frame.h"
#include "transport/control/link_options.h"
#include "transport/control/router.h"

namespace rccl {

// At each beat a plane sends a pulse to every plane that it has a link to. It asks one that was
// quiet for a pulse in return, since that one's beat may be slower. Silence is counted in beats,
// not by the clock, so a job that is suspended as a whole blames nobody. Not thread-safe.
class Vigil {
 public:
  Vigil(Router* router, Directory* directory, const LinkOptions& options);

  void OnPulse(PlaneId sender, const Frame& frame);

  // A SteadyNow() time.
  absl::Time next_timer() const;
  struct Findings {
    // Their teams have been failed. Once that news is sent, their links are to be dropped.
    std::vector<PlaneId> lost;
    std::vector<std::string> warnings;
  };
  // Beats if it is time.
  Findings Serve();

 private:
  struct Peer {
    uint64_t traffic = 0;
    absl::Duration silence;
    std::string warned_of;  // Its name, from the warning until it is heard again.
  };

  void Judge(PlaneId plane, Peer& peer, Findings& findings);

  Router* router_;
  Directory* directory_;
  const absl::Duration timeout_;
  const absl::Duration warn_after_;
  const absl::Duration beat_;
  absl::Time next_beat_ = absl::InfinitePast();
  std::map<PlaneId, Peer> peers_;
};

}  // namespace rccl
