#include "transport/control/roll_call.h"

#include "transport/socket/wire.h"

namespace rccl {
namespace {

int AskerOf(uint64_t tag) { return static_cast<int>(tag >> 32); }
uint32_t NumberOf(uint64_t tag) { return static_cast<uint32_t>(tag); }

// No true way back has as many hops as the team has ranks, so counting them ends any circle.
SharedBytes EncodeAnswer(int rank, uint32_t hops, std::string_view answer) {
  WireWriter writer;
  writer.Put(static_cast<uint32_t>(rank));
  writer.Put(hops);
  writer.PutText(answer);
  return ShareBytes(writer.Take());
}

}  // namespace

void RollCall::Begin(std::string question) {
  answers_.clear();
  Spread(rank_, static_cast<uint64_t>(rank_) << 32 | (ways_[rank_].number + 1),
         ShareBytes(std::move(question)));
}

void RollCall::OnCall(int from, const Frame& frame) {
  const uint64_t tag = frame.header.tag;
  const int asker = AskerOf(tag);
  if (asker < 0 || asker >= size_ || asker == rank_ || frame.bytes().size() > kMaxRollCallBytes) {
    return;
  }
  if (NumberOf(tag) > ways_[asker].number) {
    Spread(from, tag, ShareBytes(std::string(frame.bytes())));
  }
}

void RollCall::Spread(int from, uint64_t tag, const SharedBytes& question) {
  ways_[AskerOf(tag)] = {NumberOf(tag), from};
  for (const int rank : *neighbours_) {
    if (rank != from) send_(rank, FrameType::kRollCall, question, tag);
  }
  if (!respondent_) return;
  OnAnswer({{.tag = tag}, EncodeAnswer(rank_, 0, respondent_(*question))});
}

void RollCall::OnAnswer(const Frame& frame) {
  const uint64_t tag = frame.header.tag;
  const auto way = ways_.find(AskerOf(tag));
  WireReader reader(frame.bytes());
  const int rank = static_cast<int>(reader.GetAtMost(size_ - 1));
  const uint32_t hops = reader.GetAtMost(size_ - 1);
  const std::string_view answer = reader.GetText(kMaxRollCallBytes);
  if (!reader.done() || way == ways_.end() || way->second.number != NumberOf(tag)) return;
  if (way->first == rank_) {
    answers_[rank] = answer;
  } else {
    send_(way->second.back, FrameType::kAnswer, EncodeAnswer(rank, hops + 1, answer), tag);
  }
}

}  // namespace rccl
