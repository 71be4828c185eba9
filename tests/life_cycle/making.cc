#include "tests/life_cycle/making.h"

#include <algorithm>
#include <utility>

namespace rccl::test {
namespace {

ncclUniqueId ShareId(Participant& me, int maker) {
  ncclUniqueId id = {};
  if (me.index() == maker) Require(ncclGetUniqueId(&id));
  return me.Broadcast(id, maker);
}

}  // namespace

Making Making::Init(Participant& me, const Ranks& members, int id_maker) {
  Making making;
  making.made_.members = members;
  const ncclUniqueId id = ShareId(me, id_maker);
  const int size = making.made_.size();
  const int rank = making.made_.RankOf(me.index());
  if (rank == size) return making;
  making.call_ = [=](ncclComm_t* handle, ncclConfig_t* config) {
    return config == nullptr ? ncclCommInitRank(handle, size, id, rank)
                             : ncclCommInitRankConfig(handle, size, id, rank, config);
  };
  return making;
}

Making Making::Scalable(Participant& me, const Ranks& members, const Ranks& id_makers) {
  Making making;
  making.made_.members = members;
  std::vector<ncclUniqueId> ids(id_makers.size());
  std::ranges::transform(id_makers, ids.begin(), [&](int maker) { return ShareId(me, maker); });
  const int size = making.made_.size();
  const int rank = making.made_.RankOf(me.index());
  if (rank == size) return making;
  making.call_ = [=](ncclComm_t* handle, ncclConfig_t* config) {
    std::vector<ncclUniqueId> lent = ids;  // Only for the call, even if that does not block.
    return ncclCommInitRankScalable(handle, size, rank, static_cast<int>(lent.size()), lent.data(),
                                    config);
  };
  return making;
}

Ranks MembersOfColor(const Comm& parent, const std::vector<int>& colors,
                     const std::vector<int>& keys, int color) {
  if (color == NCCL_SPLIT_NOCOLOR) return {};
  Ranks members = parent.members;
  std::erase_if(members, [&](int member) { return colors[parent.RankOf(member)] != color; });
  std::ranges::sort(members, {}, [&](int member) {
    return std::pair(keys[parent.RankOf(member)], parent.RankOf(member));
  });
  return members;
}

Making Making::Split(const Participant& me, const Comm& parent, const std::vector<int>& colors,
                     const std::vector<int>& keys) {
  Making making;
  if (!parent.Has(me.index())) return making;
  const int color = colors[parent.RankOf(me.index())];
  const int key = keys[parent.RankOf(me.index())];
  making.parent_ = &parent;
  making.made_.members = MembersOfColor(parent, colors, keys, color);
  // A rank without a colour must be given a null handle, not just left with one.
  if (color == NCCL_SPLIT_NOCOLOR) making.made_.handle = parent.handle;
  making.call_ = [=, &parent](ncclComm_t* handle, ncclConfig_t* config) {
    return ncclCommSplit(parent.handle, color, key, handle, config);
  };
  return making;
}

Making Making::Shrink(const Participant& me, const Comm& parent, Ranks excluded, int flags) {
  Making making;
  making.made_.members = parent.members;
  for (const int rank : excluded) std::erase(making.made_.members, parent.members[rank]);
  if (!making.made_.Has(me.index())) return making;
  making.parent_ = &parent;
  making.call_ = [=, &parent](ncclComm_t* handle, ncclConfig_t* config) {
    Ranks lent = excluded;
    const ncclResult_t result = ncclCommShrink(
        parent.handle, lent.data(), static_cast<int>(lent.size()), handle, config, flags);
    Expect(lent == excluded, "the list is left as it was");
    return result;
  };
  return making;
}

Making Making::Grow(Participant& me, const Comm& parent, const Ranks& newcomers, int id_maker,
                    bool all_pass_id) {
  Making making;
  Ranks& members = making.made_.members;
  members = parent.members;
  members.insert(members.end(), newcomers.begin(), newcomers.end());
  ncclUniqueId id = {};
  if (me.index() == id_maker) Require(ncclCommGetUniqueId(parent.handle, &id));
  id = me.Broadcast(id, id_maker);
  if (!making.made_.Has(me.index())) return making;
  const bool is_new = !parent.Has(me.index());
  if (!is_new) making.parent_ = &parent;
  const int size = making.made_.size();
  const int rank = is_new ? making.made_.RankOf(me.index()) : -1;
  const bool passes_id = is_new || all_pass_id || me.index() == id_maker;
  making.call_ = [=, &parent](ncclComm_t* handle, ncclConfig_t* config) {
    return ncclCommGrow(parent.handle, size, passes_id ? &id : nullptr, rank, handle, config);
  };
  return making;
}

ncclResult_t Making::Start(ncclConfig_t* config) {
  if (!has_part()) return ncclSuccess;
  made_.blocking =
      config != nullptr ? config->blocking != 0 : parent_ == nullptr || parent_->blocking;
  return call_(&made_.handle, config);
}

Comm Making::Finish(ncclResult_t returned, Where where) {
  const bool blocks = parent_ != nullptr ? parent_->blocking : made_.blocking;
  if (blocks || returned != ncclInProgress) Require(returned, where);
  if (!has_part()) return made_;
  if (made_.members.empty() != (made_.handle == nullptr)) {
    GiveUp("members, and only they, must have a handle as soon as the call returns", where);
  }
  // A client polls one handle, after which both must be ready.
  const Comm& polled = made_.handle != nullptr || parent_ == nullptr ? made_ : *parent_;
  Require(blocks ? State(polled, where) : StateAfter(ncclInProgress, polled, where), where);
  if (parent_ != nullptr && parent_->handle != nullptr) {
    Expect(State(*parent_, where) != ncclInProgress, "the parent is no longer busy", where);
  }
  return made_;
}

Comm Join(Participant& me, bool blocking, Ranks members, Where where) {
  if (members.empty()) members = me.Everyone();
  ncclConfig_t config = Config(blocking);
  return Making::Init(me, members, members[0]).Make(blocking ? nullptr : &config, where);
}

const char* Name(Way way) {
  constexpr const char* kNames[] = {"init", "scalable init", "split", "shrink", "grow"};
  return kNames[static_cast<int>(way)];
}

Making Prepare(Participant& me, Way way, Comm& parent, bool blocking_parent) {
  const int last = me.count() - 1;
  Ranks members = me.Everyone();
  if (way == Way::kInit) return Making::Init(me, members, last);
  if (way == Way::kScalable) return Making::Scalable(me, members, {last, 0});
  if (way == Way::kGrow) members.pop_back();
  parent = Join(me, blocking_parent, members);
  if (way == Way::kGrow) return Making::Grow(me, parent, {last}, 0);
  if (way == Way::kShrink) return Making::Shrink(me, parent, {last});
  const std::vector<int> zeros(me.count());
  return Making::Split(me, parent, zeros, zeros);
}

}  // namespace rccl::test
