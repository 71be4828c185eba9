#include "tools/perf/registration.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/status.h"

namespace rccl::perf {
namespace {

constexpr size_t kWindowAlignment = 4096;  // NCCL_WIN_REQUIRED_ALIGNMENT

std::vector<size_t> ChooseAllocators(std::span<const std::unique_ptr<Contender>> contenders,
                                     Backend backend) {
  std::vector<std::string> files;
  std::vector<size_t> allocators;
  for (const std::unique_ptr<Contender>& contender : contenders) {
    files.push_back(contender->info().path);
    const size_t first_mention = std::ranges::find(files, files.back()) - files.begin();
    allocators.push_back(contender->registrar() != nullptr ? first_mention : 0);
  }
  const auto peer = std::ranges::find_if(allocators, [](size_t index) { return index != 0; });
  if (backend != Backend::kCpu && peer != allocators.end()) {
    std::ranges::replace(allocators, size_t{0}, size_t{*peer});
  }
  return allocators;
}

}  // namespace

absl::StatusOr<Registration> Registration::Make(
    std::span<const std::unique_ptr<Contender>> contenders, Backend backend, size_t buffer_bytes,
    Team& team) {
  const size_t size_bytes =
      (buffer_bytes + kWindowAlignment - 1) / kWindowAlignment * kWindowAlignment;
  Registration result;
  result.allocators_ = ChooseAllocators(contenders, backend);
  result.buffers_.resize(contenders.size());
  team.Barrier();
  for (size_t i = 0; i < contenders.size(); ++i) {
    if (result.allocators_[i] != i) continue;
    Registrar& registrar = *contenders[i]->registrar();
    ASSIGN_OR_RETURN(result.buffers_[i].input, result.Allocate(registrar, size_bytes));
    ASSIGN_OR_RETURN(result.buffers_[i].output, result.Allocate(registrar, size_bytes));
  }
  for (size_t i = 0; i < contenders.size(); ++i) {
    const Buffers pair = result.buffers_[result.allocators_[i]];
    result.buffers_[i] = pair;
    Registrar* const registrar = contenders[i]->registrar();
    if (registrar == nullptr) continue;
    for (std::byte* const data : {pair.input, pair.output}) {
      team.Barrier();
      ASSIGN_OR_RETURN(result.undo_.emplace_back(), registrar->Register({data, size_bytes}));
    }
  }
  return result;
}

absl::Status Registration::Release(Team& team) {
  for (; !undo_.empty(); undo_.pop_back()) {
    team.Barrier();  // So that nothing is freed while a peer still has it in a window.
    RETURN_IF_ERROR(undo_.back()());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::byte*> Registration::Allocate(Registrar& registrar, size_t size_bytes) {
  ASSIGN_OR_RETURN(std::byte* const data, registrar.Allocate(size_bytes));
  undo_.emplace_back([&registrar, data] { return registrar.Free(data); });
  return data;
}

}  // namespace rccl::perf
