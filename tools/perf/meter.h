// Times and checks one cell for all contenders.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "tools/perf/contender.h"
#include "tools/perf/options.h"
#include "tools/perf/results.h"
#include "tools/perf/team.h"
#include "tools/perf/workspace.h"

namespace rccl::perf {

// The iterations in a turn when -n is absent.
int DefaultIterations(Backend backend, size_t size_bytes);

// What each of a contender's two buffers needs for the sweep.
size_t BufferBytes(const Options& options);

// Ranks that share a GPU can deadlock if one waits in the driver while another's kernel spins for
// it. So every call of a contender comes straight after a barrier that each rank enters with an
// idle stream, and graphs are made and destroyed only between such barriers.
class Meter {
 public:
  // Borrows all its arguments. `buffers` and `options.contenders` have an entry for each contender.
  Meter(const Options& options, Team& team, Workspace& workspace,
        std::span<const std::unique_ptr<Contender>> contenders, std::span<const Buffers> buffers)
      : options_(options),
        team_(team),
        workspace_(workspace),
        contenders_(contenders),
        buffers_(buffers) {}

  // Collective; every rank gets the same cell. After an error the run must end.
  absl::StatusOr<Cell> Measure(const Call& call, Mode mode);

 private:
  // One contender in the current cell, on this rank.
  struct Entry {
    size_t contender = 0;
    Layout layout;
    std::vector<Operands> places;  // Those that a group's calls take in turn.
    Action iteration;
    Action single_call;
    // In graph mode: a turn's iterations, and the single call.
    Action batch_graph;
    Action single_graph;
    std::vector<double> turns_us;
    uint64_t wrong = 0;
  };

  int CheckCount() const { return HasKnownResult(cell_.call) ? options_.checks : 0; }

  absl::Status Prepare();
  absl::Status WarmUp(Entry& entry);
  absl::Status Capture(Entry& entry);
  absl::Status Rehearse(Entry& entry);
  absl::Status TakeTurn(Entry& entry);
  absl::Status CheckSingleCall(Entry& entry);
  Outcome Combine(const Entry& entry);

  // These return the seconds for one iteration.
  absl::StatusOr<double> RunBatch(Entry& entry, int replays);
  absl::StatusOr<double> RunHostBatch(Entry& entry);

  absl::Status Meet();
  absl::Status WriteInput(const Entry& entry);
  // New input, which no earlier call has seen, and poison for output.
  absl::Status RenewData(const Entry& entry);
  absl::Status CountWrong(Entry& entry, std::span<const Operands> places);
  absl::Status RunOnOutputs(std::span<const Operands> places, const Layout& layout,
                            PatternAction action);
  absl::Status RunOn(std::byte* buffer, const Stretch& stretch, PatternAction action);

  const Options& options_;
  Team& team_;
  Workspace& workspace_;
  const std::span<const std::unique_ptr<Contender>> contenders_;
  const std::span<const Buffers> buffers_;

  std::optional<std::pair<DataType, Op>> loaded_patterns_;
  uint32_t phase_ = 0;  // Where in its pattern each rank's input begins.

  Cell cell_;
  std::vector<Entry> entries_;
};

}  // namespace rccl::perf
