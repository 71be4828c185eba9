#include "tools/perf/sweep.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <numeric>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/gpu/select_driver.h"
#include "base/status.h"
#include "tools/perf/gpu_workspace.h"
#include "tools/perf/host_workspace.h"
#include "tools/perf/json_report.h"
#include "tools/perf/machine.h"
#include "tools/perf/meter.h"
#include "tools/perf/mpi_contender.h"
#include "tools/perf/nccl_contender.h"
#include "tools/perf/registration.h"
#include "tools/perf/roster.h"
#include "tools/perf/text_report.h"

namespace rccl::perf {
namespace {

// The calls of a collective's table at one size, without their count and placement.
std::vector<Call> Variants(const Options& options, Collective collective, int ranks) {
  const std::vector<Op> ops = Reduces(collective) ? options.ops : std::vector{Op::kNone};
  std::vector<int> roots = {HasRoot(collective) ? options.root : -1};
  if (HasRoot(collective) && options.root == kEveryRoot) {
    roots.resize(ranks);
    std::iota(roots.begin(), roots.end(), 0);
  }
  std::vector<Call> calls;
  for (const DataType type : options.types) {
    for (const Op op : ops) {
      for (const int root : roots) calls.push_back({collective, type, op, root});
    }
  }
  return calls;
}

// At most this many pairs of buffers are on a CPU rank.
size_t BufferPairs(const Options& options) {
  if (options.buffer_kind == BufferKind::kPlain) return 1;
  std::set<std::string_view> files;
  for (const ContenderSpec& spec : options.contenders) {
    if (!spec.is_mpi()) files.insert(spec.path);
  }
  return files.size();
}

// The mistakes that show only once the ranks and their devices are known.
absl::Status CheckFeasible(const Options& options, const Setup& setup) {
  const int ranks = setup.rank_count();
  if (options.root >= ranks) {
    return absl::InvalidArgumentError(
        absl::StrCat("-r ", options.root, ": there are only ", ranks, " ranks"));
  }
  const size_t largest = options.sizes_bytes.back();
  for (const Collective collective : options.collectives) {
    for (const DataType type : options.types) {
      if (CountFor(collective, type, largest, ranks) > 0) continue;
      return absl::InvalidArgumentError(absl::StrCat("-e is too small for ", Label(collective),
                                                     " of ", Label(type), " on ", ranks, " ranks"));
    }
  }
  if (options.placements == std::vector{true} &&
      std::ranges::none_of(options.collectives, WorksInPlace)) {
    return absl::InvalidArgumentError("--placement in: all-to-all does not work in place");
  }
  if (setup.backend != Backend::kCpu) {
    if (std::ranges::none_of(options.contenders, &ContenderSpec::is_mpi)) return absl::OkStatus();
    return absl::InvalidArgumentError("--against mpi compares CPU ranks: set RCCL_DEVICE=cpu");
  }
  if (std::ranges::count(options.modes, Mode::kGraph) > 0) {
    return absl::InvalidArgumentError("graphs need a GPU, and these are CPU ranks");
  }
  const size_t needed = 2 * largest * BufferPairs(options) *
                        std::ranges::count(setup.ranks, HostName(), &RankInfo::host);
  if (needed > PhysicalMemoryBytes()) {
    return absl::InvalidArgumentError(absl::StrCat("-e: the buffers need ", needed >> 20,
                                                   " MiB, and this host has ",
                                                   PhysicalMemoryBytes() >> 20));
  }
  return absl::OkStatus();
}

// Leaves the file as it is, so that a run that fails loses no earlier result.
absl::Status CheckWritable(const std::string& path) {
  const bool existed = access(path.c_str(), F_OK) == 0;
  std::FILE* file = std::fopen(path.c_str(), "ae");
  if (file == nullptr) {
    return absl::InvalidArgumentError(SystemError(errno, "--json " + path).message());
  }
  std::fclose(file);
  if (!existed) unlink(path.c_str());
  return absl::OkStatus();
}

absl::Status WriteFile(const std::string& path, std::string_view text) {
  std::FILE* file = std::fopen(path.c_str(), "we");
  if (file == nullptr) return SystemError(errno, path);
  const bool written = std::fwrite(text.data(), 1, text.size(), file) == text.size();
  return std::fclose(file) == 0 && written ? absl::OkStatus() : SystemError(errno, path);
}

void OnTimeout(int /*signal*/) {
  constexpr std::string_view kMessage = "rccl-perf: the next cell took longer than -T allows\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  _exit(1);
}

class Sweep {
 public:
  Sweep(const Options& options, Team& team) : options_(options), team_(team) {}

  absl::Status Run(std::optional<Backend> device, const Mpi* mpi) {
    const bool writes_json = is_reporter() && !options_.json_path.empty();
    if (writes_json) RETURN_IF_ERROR(CheckWritable(options_.json_path));
    RETURN_IF_ERROR(Start(device, mpi));
    RETURN_IF_ERROR(Print(Preamble(options_, setup_)));
    for (int cycle = 0; cycle < options_.cycles; ++cycle) {
      for (const Collective collective : options_.collectives) {
        for (const Mode mode : options_.modes) RETURN_IF_ERROR(RunTable(collective, mode));
      }
    }
    if (!is_reporter()) return absl::OkStatus();
    const Summary summary = Summarize(cells_, team_.size());
    RETURN_IF_ERROR(Print(Footer(setup_, summary)));
    if (writes_json) {
      RETURN_IF_ERROR(WriteFile(options_.json_path, JsonReport(options_, setup_, cells_)));
    }
    if (summary.wrong == 0) return absl::OkStatus();
    return absl::DataLossError(absl::StrCat(summary.wrong, " values were wrong"));
  }

  // In the same order on every rank, and not before all have finished.
  absl::Status Finish() {
    meter_.reset();
    if (registration_) RETURN_IF_ERROR(registration_->Release(team_));
    for (; !contenders_.empty(); contenders_.pop_back()) team_.Barrier();
    team_.Barrier();
    workspace_.reset();
    return absl::OkStatus();
  }

 private:
  bool is_reporter() const { return team_.rank() == 0; }

  absl::Status Start(std::optional<Backend> device, const Mpi* mpi) {
    ASSIGN_OR_RETURN(gpu::Driver * driver, gpu::SelectDriver(device));
    ASSIGN_OR_RETURN(setup_, TakeRoster(team_, driver));
    RETURN_IF_ERROR(CheckFeasible(options_, setup_));
    ASSIGN_OR_RETURN(workspace_, driver == nullptr
                                     ? MakeHostWorkspace()
                                     : MakeGpuWorkspace(*driver, setup_.ranks[team_.rank()].device,
                                                        team_.size()));
    const bool plain = options_.buffer_kind == BufferKind::kPlain;
    if (plain) RETURN_IF_ERROR(AllocatePlainBuffers());
    for (const ContenderSpec& spec : options_.contenders) {
      team_.Barrier();
      ASSIGN_OR_RETURN(contenders_.emplace_back(), spec.is_mpi()
                                                       ? MakeMpiContender(*mpi, team_)
                                                       : MakeNcclContender(spec, options_, team_));
      setup_.contenders.push_back(contenders_.back()->info());
    }
    if (!plain) RETURN_IF_ERROR(RegisterBuffers());
    meter_ = std::make_unique<Meter>(options_, team_, *workspace_, contenders_, buffers_);
    return absl::OkStatus();
  }

  absl::Status AllocatePlainBuffers() {
    Buffers pair;
    ASSIGN_OR_RETURN(pair.input, workspace_->Allocate(BufferBytes(options_)));
    ASSIGN_OR_RETURN(pair.output, workspace_->Allocate(BufferBytes(options_)));
    buffers_.assign(options_.contenders.size(), pair);
    return absl::OkStatus();
  }

  absl::Status RegisterBuffers() {
    ASSIGN_OR_RETURN(Registration registration,
                     Registration::Make(contenders_, setup_.backend, BufferBytes(options_), team_));
    buffers_ = registration.buffers();
    setup_.allocators = registration.allocators();
    registration_ = std::move(registration);
    return absl::OkStatus();
  }

  absl::Status RunTable(Collective collective, Mode mode) {
    bool has_heading = false;
    for (Call call : Variants(options_, collective, team_.size())) {
      for (const size_t size_bytes : options_.sizes_bytes) {
        call.count = CountFor(collective, call.type, size_bytes, team_.size());
        if (call.count == 0) continue;
        std::vector<Cell> row;
        for (const bool in_place : options_.placements) {
          call.in_place = in_place;
          SetTimeout(options_.timeout_seconds);
          ASSIGN_OR_RETURN(row.emplace_back(), meter_->Measure(call, mode));
          SetTimeout(0);
        }
        if (!is_reporter()) continue;
        if (!std::exchange(has_heading, true)) RETURN_IF_ERROR(Print(TableHeading(row)));
        RETURN_IF_ERROR(Print(TableRow(row, team_.size())));
        cells_.insert(cells_.end(), row.begin(), row.end());
      }
    }
    return absl::OkStatus();
  }

  // One rank watches for all, since a cell ends with a barrier.
  void SetTimeout(int seconds) const {
    if (!is_reporter() || options_.timeout_seconds == 0) return;
    std::signal(SIGALRM, OnTimeout);
    alarm(seconds);
  }

  absl::Status Print(const std::string& text) const {
    if (!is_reporter() || (std::fputs(text.c_str(), stdout) >= 0 && std::fflush(stdout) == 0)) {
      return absl::OkStatus();
    }
    return SystemError(errno, "standard output");
  }

  const Options& options_;
  Team& team_;
  Setup setup_;
  std::unique_ptr<Workspace> workspace_;
  std::vector<std::unique_ptr<Contender>> contenders_;
  std::optional<Registration> registration_;
  std::vector<Buffers> buffers_;  // For each contender.
  std::unique_ptr<Meter> meter_;
  std::vector<Cell> cells_;  // On the reporter.
};

}  // namespace

void RunSweep(const Options& options, std::optional<Backend> device, const Mpi* mpi, Team& team) {
  Sweep sweep(options, team);
  absl::Status status = sweep.Run(device, mpi);
  if (status.ok()) status = sweep.Finish();
  if (absl::IsInvalidArgument(status) || absl::IsDataLoss(status)) team.Fail(status);
  if (!status.ok()) team.Fail(WithContext(status, absl::StrCat("rank ", team.rank())));
}

}  // namespace rccl::perf
