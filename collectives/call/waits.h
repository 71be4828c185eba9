// What a rank's executor did about its peers since it was last asked.
#pragma once

namespace rccl {

struct Waits {
  bool begun = false;      // Any earlier wait is over.
  bool continued = false;  // A wait has gone on.
};

}  // namespace rccl
