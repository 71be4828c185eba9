#include "tools/perf/meter.h"

#include <algorithm>
#include <chrono>
#include <numeric>

#include "base/sizes.h"
#include "base/status.h"
#include "tools/perf/pattern.h"

namespace rccl::perf {
namespace {

using Clock = std::chrono::steady_clock;

double Seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

DataType EncodingOn(const Workspace& workspace, DataType type) {
  if (!workspace.HasFnuzFloats()) return type;
  if (type == DataType::kFloat8E4M3) return DataType::kFloat8E4M3Fnuz;
  return type == DataType::kFloat8E5M2 ? DataType::kFloat8E5M2Fnuz : type;
}

absl::Status Repeat(Action& action, int times) {
  for (int i = 0; i < times; ++i) RETURN_IF_ERROR(action());
  return absl::OkStatus();
}

// From one call of a group to the next, however far a contender shifts them.
size_t PlaceBytes(const Options& options, size_t size_bytes) {
  const size_t shift = std::ranges::max(options.contenders, {}, &ContenderSpec::shift).shift;
  return RoundUp(size_bytes + shift * sizeof(uint64_t), 256);
}

// A group's calls have buffers of their own, as far as those fit in this.
constexpr size_t kGroupBytes = 64 * kMiB;

size_t PlaceCount(const Options& options, size_t size_bytes) {
  return std::clamp<size_t>(kGroupBytes / PlaceBytes(options, size_bytes), 1,
                            options.calls_per_group);
}

double AverageOf(std::span<const double> by_rank, Average average) {
  if (average == Average::kRankZero) return by_rank.front();
  if (average == Average::kFastest) return std::ranges::min(by_rank);
  if (average == Average::kSlowest) return std::ranges::max(by_rank);
  return std::accumulate(by_rank.begin(), by_rank.end(), 0.0) / static_cast<double>(by_rank.size());
}

}  // namespace

int DefaultIterations(Backend backend, size_t size_bytes) {
  return static_cast<int>(backend == Backend::kCpu
                              ? std::clamp<size_t>(16 * kMiB / size_bytes, 2, 500)
                              : std::clamp<size_t>(256 * kMiB / size_bytes, 4, 100));
}

size_t BufferBytes(const Options& options) {
  const size_t largest = PlaceBytes(options, options.sizes_bytes.back());
  return std::max(largest, std::min(largest * options.calls_per_group, kGroupBytes));
}

absl::StatusOr<Cell> Meter::Measure(const Call& call, Mode mode) {
  const size_t size_bytes = CallBytes(call, team_.size());
  const int iterations =
      options_.iterations.value_or(DefaultIterations(workspace_.backend(), size_bytes));
  cell_ = {call, mode, size_bytes, iterations, std::vector<Outcome>(contenders_.size())};
  if (call.in_place && !WorksInPlace(call.collective)) return cell_;

  const absl::Status status = [&] {
    RETURN_IF_ERROR(Prepare());
    for (Entry& entry : entries_) RETURN_IF_ERROR(WarmUp(entry));
    if (mode == Mode::kGraph) {
      for (Entry& entry : entries_) RETURN_IF_ERROR(Capture(entry));
    }
    for (Entry& entry : entries_) RETURN_IF_ERROR(Rehearse(entry));
    for (int turn = 0; turn < options_.turns; ++turn) {
      // Each turn has another contender go first.
      for (size_t i = 0; i < entries_.size(); ++i) {
        RETURN_IF_ERROR(TakeTurn(entries_[(turn + i) % entries_.size()]));
      }
    }
    for (int check = 0; check < CheckCount(); ++check) {
      for (Entry& entry : entries_) RETURN_IF_ERROR(CheckSingleCall(entry));
    }
    return Meet();
  }();
  if (!status.ok()) return WithContext(status, cell_.Describe());
  for (const Entry& entry : entries_) cell_.outcomes[entry.contender] = Combine(entry);
  entries_.clear();
  return cell_;
}

absl::Status Meter::Prepare() {
  const Call& call = cell_.call;
  const DataType encoding = EncodingOn(workspace_, call.type);
  if (loaded_patterns_ != std::pair(encoding, call.op)) {
    RETURN_IF_ERROR(workspace_.LoadPatterns(MakePatterns(encoding, call.op, team_.size())));
    loaded_patterns_ = {encoding, call.op};
  }
  const size_t width = SizeBytes(call.type);

  for (size_t i = 0; i < contenders_.size(); ++i) {
    Contender& contender = *contenders_[i];
    if (!contender.Supports(call)) {
      if (i == 0) return absl::InvalidArgumentError(contender.info().path + " lacks this call");
      continue;
    }
    const ContenderSpec& spec = options_.contenders[i];
    if (call.count <= spec.fewer) continue;
    Call own_call = call;
    own_call.count -= spec.fewer;
    Entry& entry = entries_.emplace_back();
    entry.contender = i;
    entry.layout = LayoutOf(own_call, team_.rank(), team_.size());
    std::byte* const input = call.in_place ? buffers_[i].output : buffers_[i].input;
    for (size_t place = 0; place < PlaceCount(options_, cell_.size_bytes); ++place) {
      const size_t start = place * PlaceBytes(options_, cell_.size_bytes) + spec.shift * width;
      entry.places.push_back({input + start + entry.layout.input_start * width,
                              buffers_[i].output + start + entry.layout.output_start * width,
                              workspace_.stream(), encoding});
    }
    std::vector<Operands> group(options_.calls_per_group);
    for (size_t k = 0; k < group.size(); ++k) group[k] = entry.places[k % entry.places.size()];
    ASSIGN_OR_RETURN(entry.iteration, contender.Bind(own_call, std::move(group)));
    ASSIGN_OR_RETURN(entry.single_call, contender.Bind(own_call, {entry.places[0]}));
    RETURN_IF_ERROR(WriteInput(entry));
  }
  return absl::OkStatus();
}

absl::Status Meter::WarmUp(Entry& entry) {
  RETURN_IF_ERROR(Meet());
  return Repeat(entry.iteration, options_.warmup_iterations);
}

absl::Status Meter::Capture(Entry& entry) {
  RETURN_IF_ERROR(Meet());
  Action batch = [&] { return Repeat(entry.iteration, cell_.iterations); };
  ASSIGN_OR_RETURN(entry.batch_graph, workspace_.Capture(batch));
  if (CheckCount() > 0) {
    ASSIGN_OR_RETURN(entry.single_graph, workspace_.Capture(entry.single_call));
  }
  return absl::OkStatus();
}

// An untimed turn, which also uploads a graph. Out of place its result is known, so that the very
// work that is timed is checked too.
absl::Status Meter::Rehearse(Entry& entry) {
  RETURN_IF_ERROR(Meet());
  RETURN_IF_ERROR(RenewData(entry));
  RETURN_IF_ERROR(RunBatch(entry, 1).status());
  return CheckCount() > 0 && !cell_.call.in_place ? CountWrong(entry, entry.places)
                                                  : absl::OkStatus();
}

absl::Status Meter::TakeTurn(Entry& entry) {
  if (cell_.call.in_place) RETURN_IF_ERROR(WriteInput(entry));
  ASSIGN_OR_RETURN(const double seconds, RunBatch(entry, options_.graph_replays));
  entry.turns_us.push_back(seconds * 1e6 / options_.calls_per_group);
  return absl::OkStatus();
}

// In a batch, a later call would cover up one that delivered stale data.
absl::Status Meter::CheckSingleCall(Entry& entry) {
  RETURN_IF_ERROR(RenewData(entry));
  RETURN_IF_ERROR(Meet());
  RETURN_IF_ERROR(cell_.mode == Mode::kGraph ? entry.single_graph() : entry.single_call());
  RETURN_IF_ERROR(workspace_.Wait());
  return CountWrong(entry, std::span(entry.places).first(1));
}

Outcome Meter::Combine(const Entry& entry) {
  Outcome outcome;
  for (const double& own_us : entry.turns_us) {
    outcome.turns_us.push_back(AverageOf(team_.Gather<double>({&own_us, 1}), options_.average));
  }
  if (CheckCount() > 0) {
    const std::vector<uint64_t> wrong = team_.Gather<uint64_t>({&entry.wrong, 1});
    outcome.wrong = std::accumulate(wrong.begin(), wrong.end(), uint64_t{0});
  }
  return outcome;
}

absl::StatusOr<double> Meter::RunBatch(Entry& entry, int replays) {
  RETURN_IF_ERROR(Meet());
  if (workspace_.backend() == Backend::kCpu) return RunHostBatch(entry);
  team_.Barrier();  // Ranks may have slept in the first barrier; they leave this one together.
  const bool graph = cell_.mode == Mode::kGraph;
  const Clock::time_point start = Clock::now();
  if (graph) {
    RETURN_IF_ERROR(Repeat(entry.batch_graph, replays));
  } else {
    for (int i = 0; i < cell_.iterations; ++i) {
      RETURN_IF_ERROR(entry.iteration());
      if (options_.blocking) RETURN_IF_ERROR(Meet());
    }
  }
  RETURN_IF_ERROR(workspace_.Wait());
  return Seconds(Clock::now() - start) / cell_.iterations / (graph ? replays : 1);
}

// Input that never changed would stay in the caches of the cores that read it, as an application's
// does not. Rewriting it takes time, which the barrier keeps out of every rank's measurement.
absl::StatusOr<double> Meter::RunHostBatch(Entry& entry) {
  Clock::duration total{};
  for (int i = 0; i < cell_.iterations; ++i) {
    RETURN_IF_ERROR(WriteInput(entry));
    team_.Barrier();
    const Clock::time_point start = Clock::now();
    RETURN_IF_ERROR(entry.iteration());
    total += Clock::now() - start;
  }
  return Seconds(total) / cell_.iterations;
}

absl::Status Meter::Meet() {
  RETURN_IF_ERROR(workspace_.Wait());
  team_.Barrier();
  return absl::OkStatus();
}

absl::Status Meter::WriteInput(const Entry& entry) {
  for (const Operands& place : entry.places) {
    RETURN_IF_ERROR(
        RunOn(place.send, {team_.rank(), 0, entry.layout.input_count}, PatternAction::kWrite));
  }
  return absl::OkStatus();
}

absl::Status Meter::RenewData(const Entry& entry) {
  phase_ = (phase_ + 1) % kPeriod;
  RETURN_IF_ERROR(RunOnOutputs(entry.places, entry.layout, PatternAction::kPoison));
  return WriteInput(entry);
}

absl::Status Meter::RunOnOutputs(std::span<const Operands> places, const Layout& layout,
                                 PatternAction action) {
  for (const Operands& place : places) {
    for (const Stretch& stretch : layout.output) {
      RETURN_IF_ERROR(RunOn(place.receive, stretch, action));
    }
  }
  return absl::OkStatus();
}

absl::Status Meter::CountWrong(Entry& entry, std::span<const Operands> places) {
  RETURN_IF_ERROR(RunOnOutputs(places, entry.layout, PatternAction::kCompare));
  ASSIGN_OR_RETURN(const uint64_t wrong, workspace_.TakeWrongCount());
  entry.wrong += wrong;
  return absl::OkStatus();
}

absl::Status Meter::RunOn(std::byte* buffer, const Stretch& stretch, PatternAction action) {
  if (stretch.count == 0) return absl::OkStatus();
  const uint32_t width = SizeBytes(cell_.call.type);
  return workspace_.Run(
      {.action = action,
       .element_bytes = width,
       .pattern = static_cast<uint32_t>(stretch.peer == kReduced ? team_.size() : stretch.peer),
       .phase = static_cast<uint32_t>((phase_ + stretch.peer_offset) % kPeriod),
       .data = buffer + stretch.offset * width,
       .count = stretch.count});
}

}  // namespace rccl::perf
