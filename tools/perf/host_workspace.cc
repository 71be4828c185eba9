#include "tools/perf/host_workspace.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace rccl::perf {
namespace {

struct FreeDeleter {
  void operator()(std::byte* memory) const { std::free(memory); }
};
using Buffer = std::unique_ptr<std::byte, FreeDeleter>;

class HostWorkspace final : public Workspace {
 public:
  Backend backend() const override { return Backend::kCpu; }
  void* stream() override { return nullptr; }
  bool HasFnuzFloats() const override { return false; }

  absl::StatusOr<std::byte*> Allocate(size_t size_bytes) override {
    constexpr size_t kPageBytes = 4096;
    const size_t rounded = (size_bytes + kPageBytes - 1) / kPageBytes * kPageBytes;
    Buffer buffer(static_cast<std::byte*>(std::aligned_alloc(kPageBytes, rounded)));
    if (buffer == nullptr) {
      return absl::ResourceExhaustedError(
          absl::StrCat("no memory for a buffer of ", size_bytes, " bytes"));
    }
    return buffers_.emplace_back(std::move(buffer)).get();
  }

  absl::Status LoadPatterns(std::span<const std::byte> patterns) override {
    patterns_.assign(patterns.begin(), patterns.end());
    return absl::OkStatus();
  }

  absl::Status Run(const PatternJob& job) override {
    const size_t width = job.element_bytes;
    const std::byte* pattern = &patterns_[width * kPeriod * job.pattern];
    for (size_t done = 0, phase = job.phase; done < job.count; phase = 0) {
      const size_t count = std::min(kPeriod - phase, job.count - done);
      RunPiece(job.action, job.data + done * width, pattern + phase * width, count * width, width);
      done += count;
    }
    return absl::OkStatus();
  }

  absl::StatusOr<uint64_t> TakeWrongCount() override { return std::exchange(wrong_, 0); }
  absl::Status Wait() override { return absl::OkStatus(); }

  absl::StatusOr<Action> Capture(Action& /*work*/) override {
    return absl::InvalidArgumentError("graphs need a GPU");
  }

 private:
  void RunPiece(PatternAction action, std::byte* data, const std::byte* pattern, size_t size_bytes,
                size_t width) {
    if (action == PatternAction::kWrite) {
      std::memcpy(data, pattern, size_bytes);
    } else if (action == PatternAction::kPoison) {
      std::transform(pattern, pattern + size_bytes, data, [](std::byte bits) { return ~bits; });
    } else if (std::memcmp(data, pattern, size_bytes) != 0) {
      for (size_t at = 0; at < size_bytes; at += width) {
        wrong_ += std::memcmp(data + at, pattern + at, width) != 0;
      }
    }
  }

  std::vector<Buffer> buffers_;
  std::vector<std::byte> patterns_;
  uint64_t wrong_ = 0;
};

}  // namespace

std::unique_ptr<Workspace> MakeHostWorkspace() { return std::make_unique<HostWorkspace>(); }

}  // namespace rccl::perf
