// What a job's body is given: its place among the ranks, its device, and ways to meet the others
// that do not go through the library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/gpu/driver.h"
#include "rccl/rccl.h"
#include "tests/harness/board.h"
#include "tests/harness/device.h"
#include "tests/harness/job.h"
#include "tests/reference/collectives.h"

namespace rccl::test {

// A rank of one communicator.
struct Member {
  ncclComm_t comm = nullptr;
  int rank = 0;
  reference::World world;
  // Batches keep the promise of a symmetric window: the ranks have their buffers at equal offsets.
  // That holds up to a batch's first all-to-all-v, message, or call in place on only some ranks.
  bool symmetric = false;
};

// Belongs to one thread. Any failure ends the job.
class Rank {
 public:
  // `driver` is null on the CPU.
  Rank(const Options& options, const Job& job, Board& board, gpu::Driver* driver, int index);

  const Options& options() const { return options_; }
  int index() const { return index_; }
  int count() const { return job_.rank_count; }
  bool has_own_process() const { return job_.launch == Launch::kProcesses; }
  // The same on all ranks, and different for each test.
  uint64_t seed() const { return seed_; }
  size_t max_bytes() const { return job_.max_bytes != 0 ? job_.max_bytes : options_.max_bytes; }
  // Has room for the buffers of any one call within max_bytes().
  Device& device() const { return *device_; }
  // The device that rank `index` would have, for a thread that drives several.
  std::unique_ptr<Device> MakeDevice(int index) const;

  // Waits for all ranks that have not left.
  void Barrier();
  // Collective. Gives each rank's number.
  std::vector<int64_t> Share(int64_t number);
  // Collective. The last rank and the first take turns to make the id.
  ncclUniqueId ShareId();
  // This rank as a member of a communicator of all ranks that is yet to be made.
  Member Candidate() const;
  // Collective. Makes a communicator of all ranks, on device().
  Member Join(ncclConfig_t* config = nullptr);
  // Collective. Destroys it once no rank has a kernel running that freeing memory could wait for.
  void Destroy(const Member& member);
  // Ends the process at once and successfully, with no word to the library.
  [[noreturn]] void Leave();

 private:
  const Options& options_;
  const Job& job_;
  Board& board_;
  gpu::Driver* driver_;
  int index_;
  uint64_t seed_;
  int ids_shared_ = 0;
  std::unique_ptr<Device> device_;
};

}  // namespace rccl::test
