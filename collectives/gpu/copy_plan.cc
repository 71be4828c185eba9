#include "collectives/gpu/copy_plan.h"

#include <span>

namespace rccl {

std::optional<CopyPlan> CopyPlan::Of(const Call& call, const Windows& windows, int rank,
                                     int ranks) {
  using enum Collective;
  const Collective collective = call.collective;
  const bool by_input = collective == kGather || collective == kAllToAll;
  const bool by_output = collective == kAllGather || FromRoot(collective);
  if ((!by_input && !by_output) || (collective == kAllToAll && call.input == call.output)) {
    return std::nullopt;
  }
  const size_t size = call.size_bytes();
  const std::span<const std::byte> buffer(
      by_input ? call.input : call.output,
      size * (collective == kAllToAll || collective == kAllGather ? ranks : 1));
  const bool is_root = rank == call.root;
  CopyPlan plan{.size_bytes = size};
  if (is_root || !HasRoot(collective)) {
    const Copy own{call.output + (OutputHasBlocks(collective) ? rank * size : 0),
                   call.input + (InputHasBlocks(collective) ? rank * size : 0)};
    if (own.to != own.from) plan.own = own;
  }
  if (collective == kGather || collective == kScatter) plan.root = call.root;
  const bool any_offsets = plan.root == rank && !plan.own;
  const auto window = windows.FindSymmetric(buffer, [&](const Window& candidate, size_t offset) {
    plan.offset = offset;
    return candidate.shared &&
           (any_offsets ? 0 : offset) + buffer.size() <= candidate.least_bytes &&
           candidate.registration->Serves(buffer);
  });
  if (window == nullptr) return std::nullopt;
  plan.window = window->number;
  if (any_offsets) plan.max_offset = window->least_bytes - size;
  // Each rank starts on another peer.
  for (int step = 1; step < ranks; ++step) {
    const int peer = (rank + step) % ranks;
    std::byte* theirs = window->parts[peer].data + (plan.max_offset ? 0 : plan.offset);
    std::optional<Copy> copy;
    if (collective == kAllGather) copy = {call.output + peer * size, theirs + peer * size};
    if (collective == kAllToAll) copy = {call.output + peer * size, theirs + rank * size};
    if (collective == kBroadcast && peer == call.root) copy = {call.output, theirs};
    if (collective == kGather && is_root) copy = {call.output + peer * size, theirs};
    if (collective == kScatter && is_root) copy = {theirs, call.input + peer * size};
    if (copy) plan.copies[plan.copy_count++] = {copy->to, copy->from, peer};
  }
  return plan;
}

}  // namespace rccl
